import asyncio
import random
import traceback
import uuid
from datetime import timedelta
from typing import TypedDict

import pytest
from harness import make_canary, wait_until
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp
from langgraph.store.memory import InMemoryStore
from word_embedder import WordEmbedder

import efface
from efface.langgraph import EffaceStore, label, scope_of

LABELS = ["u1", "u10", "U1", "a%", "a_", "é ", "x:y"]
WORDS = ["tea", "coffee", "rain", "jazz", "chess", "oslo", "cats", "bread"]
FILTERS = [
    None,
    {"n": 2},
    {"n": {"$gt": 1, "$lte": 3}},
    {"n": {"$gte": "2"}, "tags": ["a"]},
    {"n": {"$lt": 2}},
    {"deep": {"on": True}},
    {"deep": {"on": {"$ne": True}}},
    {"text": {"$eq": "tea"}},
    {"missing": None},
]


def get_no_subject(namespace, key):
    return None


def get_keys(items):
    return [item.key for item in items]


def get_sorted_contents(items):
    return sorted((item.namespace, item.key, repr(item.value)) for item in items)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:langgraph")
@pytest.mark.parametrize("seed", range(2))
def test_random_operations_give_what_the_in_memory_store_gives(mem, seed):
    rng = random.Random(seed)
    efface_store = EffaceStore(mem, subject=get_no_subject, index=["text"])
    embed = lambda texts: WordEmbedder().embed(texts).tolist()  # noqa: E731
    reference_store = InMemoryStore(index={"dims": 384, "embed": embed, "fields": ["text"]})
    namespaces = [tuple(rng.choices(LABELS[:3]) + rng.choices(LABELS, k=n)) for n in (0, 1, 2) * 4]
    compared = 0
    for _ in range(200):
        item_namespace, key = rng.choice(namespaces), rng.choice("abc")
        prefix = item_namespace[: rng.randint(0, len(item_namespace))]
        match rng.choice(["put"] * 4 + ["delete", "get", "search", "query", "list"]):
            case "put":
                value = {
                    "text": " ".join(rng.choices(WORDS, k=rng.randint(1, 4))),
                    "n": rng.randint(0, 4),
                    "tags": rng.choice([[], ["a"], ["a", "b"]]),
                    "deep": {"on": rng.random() < 0.5},
                }
                index = rng.choice([None, None, None, False])
                reference_store.delete(
                    item_namespace, key
                )  # InMemoryStore would keep the vector of the old value.
                for store in (efface_store, reference_store):
                    store.put(item_namespace, key, value, index)
            case "delete":
                for store in (efface_store, reference_store):
                    store.delete(item_namespace, key)
            case "get":
                actual, expected = (
                    efface_store.get(item_namespace, key),
                    reference_store.get(item_namespace, key),
                )
                assert get_sorted_contents(filter(None, [actual])) == get_sorted_contents(
                    filter(None, [expected])
                )
            case "search":
                options = {"filter": rng.choice(FILTERS), "limit": 100}
                matches = efface_store.search(prefix, **options)
                assert get_sorted_contents(matches) == get_sorted_contents(
                    reference_store.search(prefix, **options)
                )
                assert (
                    efface_store.search(prefix, **options | {"limit": 2, "offset": 1})
                    == matches[1:3]
                )
                compared += len(matches)
            case "query":
                options = {"query": rng.choice(WORDS), "filter": rng.choice(FILTERS)}
                actual, expected = (
                    s.search(prefix, **options, limit=100) for s in (efface_store, reference_store)
                )
                assert get_sorted_contents(actual) == get_sorted_contents(expected)
                scores = [item.score for item in expected]
                assert [item.score for item in actual] == pytest.approx(scores, abs=1e-5)
                page = efface_store.search(prefix, **options, limit=2, offset=1)
                assert [item.score for item in page] == pytest.approx(scores[1:3], abs=1e-5)
                compared += len(actual)
            case "list":
                for empty in [
                    stored_namespace
                    for stored_namespace, items in reference_store._data.items()
                    if not items
                ]:
                    del reference_store._data[empty]  # InMemoryStore lists empty namespaces.
                options = {
                    "prefix": tuple(rng.choice([part, part, "*"]) for part in prefix),
                    "suffix": rng.choice(
                        [None, None, item_namespace[-1:], ("*", item_namespace[-1])]
                    ),
                    "max_depth": rng.choice([None, 1, 2]),
                    "offset": rng.choice([0, 0, 1]),
                    "limit": rng.choice([2, 100]),
                }
                assert efface_store.list_namespaces(**options) == reference_store.list_namespaces(
                    **options
                )
    assert compared > 30


class State(TypedDict, total=False):
    user: str
    said: str
    recalled: list[str]


def test_a_compiled_graph_remembers_until_its_user_is_forgotten(stack, mem):
    def remember(state: State, runtime: Runtime):
        item_namespace = ("memories", label(state["user"]))
        matches = runtime.store.search(item_namespace, query=state["said"], limit=1)
        runtime.store.put(item_namespace, state["said"], {"text": state["said"]})
        return {"recalled": [item.value["text"] for item in matches]}

    async def remember_async(state: State, runtime: Runtime):
        matches = await runtime.store.asearch(
            ("memories", label(state["user"])), query=state["said"]
        )
        return {"recalled": [item.value["text"] for item in matches]}

    store = EffaceStore(efface.AsyncClient(mem), subject=1)
    graph, async_graph = (
        StateGraph(State).add_node("node", node).add_edge(START, "node").compile(store=store)
        for node in (remember, remember_async)
    )
    name, secret = make_canary(), make_canary()
    ana = f"Ana.{name}@Example.com"
    graph.invoke({"user": ana, "said": f"allergic to {secret}"})
    graph.invoke({"user": ana, "said": "lives in Oslo"})
    graph.invoke({"user": "bo", "said": "allergic to cats"})
    assert graph.invoke({"user": ana, "said": "allergic"})["recalled"] == [f"allergic to {secret}"]
    final_state = asyncio.run(async_graph.ainvoke({"user": "bo", "said": "allergic"}))
    assert final_state["recalled"] == ["allergic to cats"]
    assert stack.find_residue(name, secret).keys() == {secret}  # Only the index holds plaintext.
    key_ids = [
        stack.get_key_id(record.generation)
        for scope in mem.scopes()
        for record in mem.records(scope)
        if ana.lower() in record.subjects
    ]

    assert mem.forget_subject(ana.lower(), wait="scrubbed").records == 3
    assert stack.find_residue(name, secret) == {}
    assert [*map(stack.has_key, key_ids)] == [False] * 3
    assert store.list_namespaces() == [("memories", "bo")]
    assert store.get(("memories", label(ana)), "lives in Oslo") is None
    with pytest.raises(efface.MemoryForgotten):
        graph.invoke({"user": ana, "said": "back again"})


@pytest.mark.parametrize("person", ["Ana.Lee@example.com", str(uuid.UUID(int=7)), "ab" * 16])
def test_without_a_mapping_only_addresses_and_uuids_are_subjects(mem, person):
    store = EffaceStore(mem)
    other_namespace = ("memories", label("bo@example.com"))
    for namespace in (
        (label(person),),
        ("memories", label(person)),
        ("orgs", str(uuid.UUID(int=1)), "users", label(f"user:{person}"), "user_preferences"),
        other_namespace,
    ):
        store.put(namespace, "k", {"n": 1})
    assert mem.export("memories")["records"] == []
    assert mem.forget_subject("memories").records == 0
    assert mem.forget_subject(person).records == 3
    assert store.list_namespaces() == [other_namespace]


@pytest.mark.parametrize(
    "namespace",
    [
        ("orgs", "7"),
        ("memories", "ana"),
        ("users",),
        (str(uuid.UUID(int=1)), "ana"),
        ("users", "7", "threads", str(uuid.UUID(int=1))),
        ("ana", "notes", label("bo@example.com")),
    ],
)
def test_without_a_mapping_an_ambiguous_namespace_is_refused(mem, namespace):
    valid_put = PutOp(("memories", label("bo@example.com")), "k", {})
    with pytest.raises(efface.InvalidInput, match="subject=") as raised:
        EffaceStore(mem).batch([valid_put, PutOp(namespace, "k", {})])
    assert "ana" not in str(raised.value)
    assert list(mem.scopes()) == []


def test_a_put_replaces_the_subjects_that_an_earlier_mapping_recorded(mem):
    every_label_store = EffaceStore(mem, subject=lambda namespace, key: namespace)
    for namespace in (("users", "7"), ("orgs", "7")):
        every_label_store.put(namespace, "k", {"n": 1})
    assert mem.preview(subject="7").records == 2

    store = EffaceStore(
        mem,
        subject=lambda item_namespace, key: (
            item_namespace[1] if item_namespace[0] == "users" else None
        ),
    )
    for namespace in store.list_namespaces():
        for item in store.search(namespace):
            store.put(item.namespace, item.key, item.value)
    assert mem.forget_subject("7").records == 1
    assert store.get(("orgs", "7"), "k").value == {"n": 1}
    store.put(("orgs", "7"), "k", {"n": 2})


def test_a_mapping_keeps_a_forget_off_labels_that_are_not_people(mem):
    store = EffaceStore(
        mem, subject=lambda item_namespace, key: key if item_namespace == ("users",) else None
    )
    store.put(("users",), "7", {"name": "Ana"})
    store.put(("orgs", "7"), "7", {"name": "Acme"})
    mem.forget_subject("7")
    assert store.list_namespaces() == [("orgs", "7")]


def test_a_function_that_returns_an_escaped_label_still_names_the_person(mem):
    store = EffaceStore(
        mem, subject=lambda item_namespace, key: item_namespace[1].removeprefix("user-")
    )
    for name in (label("ana@example.com"), f"user-{label('ana@example.com')}", "root@localhost"):
        store.put(("m", name), "k", {"n": 1})
    assert mem.preview(subject="ana@example.com").shared == 0
    assert mem.forget_subject("ana@example.com").records == 2
    assert store.list_namespaces() == [("m", "root@localhost")]


def test_two_cases_of_an_address_are_two_namespaces_and_one_person(mem):
    store = EffaceStore(mem, subject=-1)
    for address in ("ana@example.com", "ANA@example.com"):
        store.put(("m", label(address)), "k", {"as": address})
    assert store.get(("m", label("ana@example.com")), "k").value == {"as": "ana@example.com"}
    assert mem.preview(subject="ana@example.com").shared == 0
    assert mem.forget_subject("Ana@example.com").records == 2


@pytest.mark.parametrize(
    ("subject", "item_namespace"), [(None, ("m", "ana@example_com")), (1, ("ana@example%2Ecom",))]
)
def test_a_put_that_a_forget_would_miss_is_refused(mem, subject, item_namespace):
    with pytest.raises(efface.InvalidInput, match="subject="):
        EffaceStore(mem, subject=subject).put(item_namespace, "k", {})
    assert list(mem.scopes()) == []


def test_an_error_does_not_quote_a_label(mem):
    address = f"{make_canary()}@example.com"
    with pytest.raises(InvalidNamespaceError, match="label") as raised:
        EffaceStore(mem).batch([PutOp((address,), "k", {})])
    assert address not in "".join(traceback.format_exception(raised.value))


def test_delete_is_ordinary_and_created_at_lasts_until_then(mem):
    store = EffaceStore(mem, subject=get_no_subject)
    store.put(("n",), "k", {"v": 1})
    first = store.get(("n",), "k")
    store.put(("n",), "k", {"v": 2})
    second = store.get(("n",), "k")
    assert first.created_at == first.updated_at == second.created_at < second.updated_at
    store.delete(("n",), "k")
    assert store.list_namespaces(prefix=("n",)) == []
    store.put(("n",), "k", {"v": 3})
    assert store.get(("n",), "k").created_at > second.updated_at


def test_a_batch_reads_before_it_writes_and_its_last_put_wins(mem):
    store = EffaceStore(mem, subject=get_no_subject)
    ops = [PutOp(("n",), "a", {"v": 1}), GetOp(("n",), "a"), PutOp(("n",), "a", {"v": 2})]
    ops += [PutOp(("n",), "b", {"v": 1}), PutOp(("n",), "b", None)]
    assert store.batch(ops) == [None] * 5
    assert [(item.key, item.value) for item in store.search(("n",))] == [("a", {"v": 2})]


def test_only_the_indexed_paths_reach_the_indexes(mem):
    store = EffaceStore(mem, subject=get_no_subject)
    store.put(("n",), "all", {"title": "tea", "body": "jazz"})
    store.put(("n",), "title", {"title": "rain", "body": "jazz"}, index=["title"])
    store.put(("n",), "none", {"title": "jazz"}, index=False)
    matches = store.search(("n",), query="jazz")
    assert get_keys(matches) == ["all", "title", "none"]
    assert [item.score for item in matches] == pytest.approx([0.5**0.5, 0, None])
    assert get_keys(mem.search(scope_of(("n",)), "jazz", mode="keyword")) == ["all"]


def test_a_filter_finds_its_match_beyond_the_first_page_and_skips_what_it_cannot_compare(mem):
    store = EffaceStore(mem, subject=get_no_subject, index=["text"])
    store.put(("n",), "rare", {"text": "rain", "day": "2027-01-05"})
    store.batch(PutOp(("n",), str(number), {"text": "tea"}) for number in range(250))
    for query in (None, "tea"):
        matches = store.search(("n",), query=query, filter={"day": {"$gt": "2026-12-31"}}, limit=1)
        assert [(item.key, item.score is None) for item in matches] == [("rare", query is None)]
    with pytest.raises(efface.InvalidInput, match="operators"):
        store.search(("n",), filter={"day": {"$in": []}})


def test_reading_renews_a_ttl_without_a_new_write_unless_told_not_to(mem):
    store = EffaceStore(mem, subject=get_no_subject, ttl={"default_ttl": 5})
    store.put(("n",), "k", {"text": "tea"})
    record = lambda: mem.read(scope_of(("n",)), "k")  # noqa: E731
    first = record()
    assert first.expires_at - first.written_at == timedelta(minutes=5)
    store.get(("n",), "k", refresh_ttl=False)
    store.search(("n",), refresh_ttl=False)
    assert record() == first
    store.get(("n",), "k")
    second = record()
    store.search(("n",), query="tea")
    assert first.expires_at < second.expires_at < record().expires_at
    assert record().generation == first.generation


def test_a_late_renewal_does_not_restore_an_expired_item(mem):
    store = EffaceStore(mem, subject=get_no_subject)
    store.put(("n", "m"), "k", {}, ttl=5)
    generation = mem.write(
        scope_of(("n", "m")), "k", mem.read("langgraph:n.m", "k").value, ttl=0.01
    )
    wait_until(lambda: store.get(("n", "m"), "k", refresh_ttl=False) is None)
    store._tree.extend_ttls({generation: 300.0})
    assert store.get(("n", "m"), "k") is None
    assert store.list_namespaces(prefix=("n",)) == []


def test_a_search_waits_for_its_own_namespaces_alone(stack, mem):
    store = EffaceStore(mem, subject=get_no_subject)
    store.put(("a",), "k", {"text": "tea"})
    mem.sync()
    with stack.pause_processes("embedding_cache"):
        store.put(("b",), "k", {"text": "tea"})
        assert get_keys(store.search(("a",), query="tea")) == ["k"]
        with pytest.raises(efface.Unavailable, match="embedding_cache"):
            mem.sync(0, scopes=[scope_of(("b",))])
    assert store.search(("b",), query="tea")[0].score == pytest.approx(1)


def test_records_that_are_not_items_stay_out_of_the_store(stack, mem):
    store = EffaceStore(mem, subject=get_no_subject)
    store.put(("a", "b"), "k", {})
    mem.write("org:acme", "summary", "v", sources=[("langgraph:a.b", "k")])
    mem.write("langgraph:a.b", "stray", "v")
    assert store.list_namespaces(prefix=("a",)) == store.list_namespaces() == [("a", "b")]
    assert get_keys(store.search(())) == ["k"]
    assert EffaceStore(mem.for_tenant(f"{mem.tenant}-other")).search(("a",)) == []
