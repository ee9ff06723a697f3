"""Searching several scopes as one ranking, and filtering by members of the value."""

import asyncio
import random
from datetime import date

import numpy as np
import pytest
from harness import make_canary

import efface
from efface.client import searching
from efface.client.filters import compile_filter
from efface_registry.repositories import records
from efface_workers.rpc import ranker

SCOPES = [f"team:{number}" for number in range(6)]
MODES = ["keyword", "vector", "hybrid"]
WORDS = ["soup", "bread", "olive", "lentil", "pear", "rice", "salt", "fig"]
RECORD_COUNT = 300
VECTORS = np.random.default_rng(1).standard_normal((RECORD_COUNT + 1, 384), np.float32)


@pytest.fixture(scope="module")
def corpus(stack):
    """A client whose records are spread over SCOPES, and are all in `org:all` as well."""
    rng = random.Random(3)
    texts = [" ".join(["soup", *rng.choices(WORDS, k=rng.randrange(9))]) for _ in VECTORS[1:]]
    with stack.connect("search-corpus") as memory:
        for scopes in SCOPES, ["org:all"]:
            memory.write_many(
                {
                    "scope": scopes[number % len(scopes)],
                    "key": str(number),
                    "value": {"text": text, "number": number, "is_even": number % 2 == 0},
                    "vector": VECTORS[number],
                }
                for number, text in enumerate(texts)
            )
        memory.sync()
        yield memory


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(searching, "_MIN_FILTERED_PAGE_SIZE", 1)
    monkeypatch.setattr(searching, "_MAX_CACHED_VERDICTS", 40)
    monkeypatch.setattr(ranker, "MAX_PAGE_SIZE", 60)
    monkeypatch.setattr(records, "_CANDIDATE_PAGE_BYTES", 2000)


def search_corpus(memory, scope, mode, **options):
    return memory.search(scope, "soup fig", vector=VECTORS[-1], mode=mode, **options)


@pytest.mark.parametrize("mode", MODES)
def test_several_scopes_rank_as_one_scope_with_all_their_records(corpus, mode):
    hits = search_corpus(corpus, [*SCOPES, SCOPES[0], "team:empty"], mode, limit=40)
    expected = search_corpus(corpus, "org:all", mode, limit=40)
    assert len(hits) == 40
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected])
    assert [hit.key for hit in hits] == [hit.key for hit in expected]
    assert [hit.scope for hit in hits] == [SCOPES[int(hit.key) % 6] for hit in hits]
    assert {hit.scope for hit in search_corpus(corpus, SCOPES[:2], mode)} == set(SCOPES[:2])


@pytest.mark.parametrize("mode", ["keyword", "vector"])
@pytest.mark.parametrize("minimum", [0, 270, 297, 300])
def test_a_filter_returns_the_best_matches_however_low_they_rank(
    corpus, small_pages, mode, minimum
):
    expected = [
        hit
        for hit in search_corpus(corpus, SCOPES, mode, limit=RECORD_COUNT)
        if hit.value["number"] >= minimum and hit.value["is_even"]
    ]
    assert len(expected) == (RECORD_COUNT - minimum) // 2
    members = {"number": {"$gte": minimum}, "is_even": True}
    assert search_corpus(corpus, SCOPES, mode, filter=members) == expected[:10]


def test_a_hybrid_search_fuses_the_filtered_rankings(corpus, small_pages):
    members = {"number": {"$lt": 70}}
    expected_scores = {}
    for mode in "keyword", "vector":
        hits = search_corpus(corpus, SCOPES, mode, filter=members, limit=50)
        for rank, hit in enumerate(hits, 61):
            expected_scores[hit.key] = expected_scores.get(hit.key, 0) + 1 / rank
    hits = search_corpus(corpus, SCOPES, "hybrid", filter=members)
    assert [hit.score for hit in hits] == sorted(expected_scores.values(), reverse=True)[:10]
    assert all(hit.score == expected_scores[hit.key] for hit in hits)


@pytest.mark.parametrize("mode", ["keyword", "vector"])
def test_pages_skip_no_record_among_equal_scores(mem, small_pages, mode):
    mem.write_many(
        {"scope": "org:a", "key": str(number), "value": {"text": "soup", "number": number}}
        | {"vector": VECTORS[0]}
        for number in range(150)
    )
    mem.sync()
    for number in range(0, 150, 7):
        hits = search_corpus(mem, "org:a", mode, filter={"number": number}, limit=3)
        assert [hit.key for hit in hits] == [str(number)]


def test_a_forget_and_writes_during_a_filtered_search_neither_leak_nor_hide_a_record(
    mem, small_pages, monkeypatch
):
    def build_row(number):
        value = {"text": "soup " + "rice " * number, "is_match": number % 30 == 0}
        return {"scope": "org:a", "key": str(number), "value": value, "subjects": [f"p{number}"]}

    mem.write_many(map(build_row, range(100)))
    mem.sync()
    send_request = mem.session.searches.send_search_request

    def send_after_changes(url, request):
        if request.after:
            monkeypatch.setattr(mem.session.searches, "send_search_request", send_request)
            mem.forget_subject("p0")
            mem.write_many({"scope": "org:a", "key": f"new{n}", "value": "fig"} for n in range(50))
            mem.sync()
        return send_request(url, request)

    monkeypatch.setattr(mem.session.searches, "send_search_request", send_after_changes)
    hits = mem.search("org:a", "soup", mode="keyword", filter={"is_match": True}, limit=3)
    assert [hit.key for hit in hits] == ["30", "60", "90"]


def test_another_tenant_finds_nothing_in_scopes_of_the_same_names(corpus, mem):
    assert search_corpus(mem, SCOPES, "hybrid") == []
    assert search_corpus(mem, SCOPES, "hybrid", filter={"is_even": True}) == []


def test_the_largest_scope_list_and_query_fit_in_one_search(corpus):
    scopes = [f"team:{number}" for number in range(searching.MAX_SCOPES)]
    query = "fig " * (searching.MAX_QUERY_BYTES // 4)
    assert len(corpus.search(scopes, query, vector=VECTORS[-1])) == 10


def test_the_async_client_and_the_command_line_take_scopes_and_a_filter(stack, corpus):
    members = {"number": {"$lt": 3}}
    expected = corpus.search(SCOPES[:2], "soup", filter=members)
    assert {(hit.scope, hit.key) for hit in expected} == {("team:0", "0"), ("team:1", "1")}
    search = efface.AsyncClient(corpus).search(SCOPES[:2], "soup", filter=members)
    assert asyncio.run(search) == expected
    command = "search", "team:0", "soup", "--scope", "team:1", "--filter"
    hits = stack.run_cli_json(*command, '{"number": {"$lt": 3}}', tenant=corpus.tenant)
    assert [efface.Hit(**hit) for hit in hits] == expected
    assert "team:1" in stack.run_cli(*command, '{"number": 1}', tenant=corpus.tenant).stdout
    assert "--filter is not valid JSON" in stack.run_cli(*command, "{", tenant=corpus.tenant).stderr


@pytest.mark.parametrize(
    ("members", "value", "expected"),
    [
        ({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}}, True),
        ({"a": {"$eq": {"b": 1}}}, {"a": {"b": 1, "c": 2}}, False),
        ({"a": (1, {"$gt": 1})}, {"a": [1, 2]}, True),
        ({"a": [1]}, {"a": [1, 2]}, False),
        ({"a": {"$ne": 1}}, {}, True),
        ({"a": {"$ne": 1}}, "text", False),
        ({"a": {"$gt": 1, "$lte": 2}}, {"a": 2.0}, True),
        ({"a": {"$gt": 2**53}}, {"a": 2**53 + 1}, True),
        ({"a": {"$lt": "2027-01-01"}}, {"a": "2026-12-31"}, True),
        ({"a": {"$lt": 5}}, {"a": None}, False),
    ],
)
def test_a_filter_compares_members(members, value, expected):
    assert compile_filter(members)(value) is expected


SECRET = make_canary()
CYCLE = {}
CYCLE[SECRET] = CYCLE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scope": []}, "1 to 10,000"),
        ({"scope": ["org:a"] * 10_001}, "1 to 10,000"),
        ({"scope": ["org:a", SECRET]}, "scope"),
        ({"scope": ["org:a", ["org:a"]]}, "scope"),
        ({"filter": [SECRET]}, "must be an object"),
        ({"filter": {SECRET: {"$in": [SECRET]}}}, "operators"),
        ({"filter": {"$or": [{"a": SECRET}]}}, "operators"),
        ({"filter": {"$eq": SECRET}}, "member name before an operator"),
        ({"filter": {1: SECRET}}, "not a string"),
        ({"filter": {SECRET: date(2027, 1, 1)}}, "not JSON"),
        ({"filter": {SECRET: {"$gt": float("nan")}}}, "NaN"),
        ({"filter": {SECRET: {"$eq": CYCLE}}}, "64 deep"),
        ({"filter": {SECRET: [0] * 999}}, "1,000 JSON values"),
        ({"filter": {SECRET: "x" * 65_536}}, "65,536 characters"),
    ],
)
def test_invalid_scopes_and_filters_are_refused_without_being_quoted(corpus, arguments, message):
    with pytest.raises(efface.InvalidInput, match=message) as raised:
        corpus.search(**{"scope": "org:a", "query": "soup"} | arguments)
    assert SECRET not in str(raised.value)
