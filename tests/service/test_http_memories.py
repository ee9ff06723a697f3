import pytest
from http_helpers import ANA, BEN, DIET, assert_problem

import efface
from efface.http.api.memories import MAX_ROWS
from efface.http.authentication import MAX_JSON_BYTES

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize("value", [None, 0, 2**80, 0.1, "<b>é\U0001f600", {"a": [1, {"b": None}]}])
def test_a_value_reads_back_as_it_was_written(api, mem, value):
    written = api.request_json("/v1/memories", **DIET, value=value)
    record = api.request_json("/v1/memories/read", **DIET)
    assert (record["value"], record["generation"]) == (value, written["generation"])
    assert mem.read(**DIET).value == value


def test_absent_expired_conflicting_and_forgotten_are_distinguished(api, stack):
    assert api.request_problem("/v1/memories/read", 404, **DIET)["error"] == "MemoryNotFound"
    first = api.request_json("/v1/memories", **DIET, value=1)["generation"]
    second = api.request_json("/v1/memories", **DIET, value=2, expect=first)["generation"]
    assert api.request_problem("/v1/memories", 409, **DIET, value=3, expect=first)["retryable"]
    stack.expire_record(second)
    assert api.request_problem("/v1/memories/read", 404, **DIET)["error"] == "MemoryExpired"
    api.request_json("/v1/erasures", subject=ANA)
    assert api.request_problem("/v1/memories/read", 410, **DIET)["error"] == "MemoryForgotten"
    assert not api.request_problem("/v1/memories", 410, **DIET, value=4)["retryable"]


def test_a_null_ttl_is_never_and_one_left_out_is_the_scopes(api):
    def write_and_get_expiry(**ttl):
        api.request_json("/v1/memories", scope="session:1", key="k", value=1, **ttl)
        return api.request_json("/v1/memories/read", scope="session:1", key="k")["expires_at"]

    assert write_and_get_expiry(ttl=None) is None
    assert write_and_get_expiry(ttl=600) < write_and_get_expiry()
    api.request_json("/v1/scopes/ttl", 204, scope="session:1", ttl=None)
    assert write_and_get_expiry() is None
    api.request_json("/v1/scopes/ttl", 204, scope="session:1")
    assert write_and_get_expiry() is not None


def test_an_erasure_follows_sources_and_replicas_and_spares_the_rest(api, mem):
    generation = api.request_json("/v1/memories", **DIET, value="peanuts")["generation"]
    pair = list(DIET.values())
    forms = [DIET, DIET | {"generation": generation}, pair, [*pair, generation]]
    for number, source in enumerate(forms):
        api.request_json(
            "/v1/memories", scope="org:acme", key=f"k{number}", value="menu", sources=[source]
        )
    api.request_json("/v1/memories/replicate", **DIET, to="org:acme")
    api.request_json("/v1/memories", scope="org:acme", key="other", value="menu", subjects=[BEN])
    api.request_json("/v1/sync", 204, scopes=["org:acme"])
    assert (
        len(api.request_json("/v1/search", scope="org:acme", query="menu", mode="keyword")["hits"])
        == 5
    )

    assert api.request_json("/v1/erasures", subject=ANA)["records"] == 6
    hits = api.request_json("/v1/search", scope="org:acme", query="menu")["hits"]
    assert [(hit["key"], hit["value"]) for hit in hits] == [("other", "menu")]


def test_deleting_leaves_a_key_writable(api):
    api.request_json("/v1/memories", **DIET, value=1)
    assert api.request_json("/v1/memories/delete", **DIET) == {"deleted": True}
    assert api.request_json("/v1/memories/delete", **DIET) == {"deleted": False}
    api.request_json("/v1/memories", **DIET, value=2)
    assert api.request_json("/v1/scopes/delete", scope=DIET["scope"]) == {"records": 1}


def test_a_refused_row_does_not_stop_the_rest(api, mem):
    mem.forget_subject(ANA, wait="fenced")
    valid_row = {"scope": "org:acme", "key": "k", "value": 1}
    result = api.request_json(
        "/v1/memories/batch", rows=[DIET | {"value": 1}, valid_row | {"key": " "}, valid_row]
    )
    assert result["written"] == 1
    assert [(refusal["row"], refusal["status"]) for refusal in result["refused"]] == [
        (1, 410),
        (2, 422),
    ]


def test_a_misspelt_subject_stores_nothing(api, mem):
    row = {"scope": "org:acme", "key": "k", "value": 1}
    assert "subjects" in api.request_problem("/v1/memories", 422, **row, subject=ANA)["detail"]
    api.request_problem("/v1/memories/batch", 422, rows=[row, row | {"subject": ANA}])
    with pytest.raises(efface.MemoryNotFound):
        mem.read("org:acme", "k")


@pytest.mark.parametrize(
    ("value", "status"),
    [
        pytest.param(b"NaN", 422, id="NaN"),
        pytest.param(b"1e999", 422, id="infinity"),
        pytest.param(b'"\\u0000"', 422, id="NUL"),
        pytest.param(b'"\\ud800"', 422, id="surrogate"),
        pytest.param(b'{"a": 1, "a": 2}', 422, id="repeated field"),
        pytest.param(b"[", 422, id="cut short"),
        pytest.param(b'"\xff"', 400, id="not UTF-8"),
        pytest.param(b"9" * 5000, 400, id="long number"),
        pytest.param(b"[" * 500_000 + b"]" * 500_000, 400, id="deep"),
    ],
)
def test_invalid_json_is_refused(api, value, status):
    body = b'{"scope": "org:acme", "key": "k", "value": %b}' % value
    assert_problem(api.post("/v1/memories", content=body, headers=JSON), status)


def test_a_body_without_its_content_type_gets_a_specific_error(api):
    refusal = assert_problem(api.post("/v1/memories/read", content=b"{}"), 422)
    assert "Content-Type" in refusal["detail"]


def test_limits_hold_whether_or_not_a_length_is_declared(api):
    assert (
        "1000"
        in api.request_problem(
            "/v1/memories/batch", 422, rows=[DIET | {"value": 1}] * (MAX_ROWS + 1)
        )["detail"]
    )
    body = b" " * (MAX_JSON_BYTES + 1)
    assert_problem(api.post("/v1/memories", content=body, headers=JSON), 413)
    assert_problem(api.post("/v1/memories", content=iter([body]), headers=JSON), 413)


@pytest.mark.parametrize("path", ["/v1/memories", "/v1/memories/batch"])
def test_an_overwrite_keeps_the_subjects_unless_it_names_some(api, mem, path):
    for key, lineage in {"kept": {}, "reset": {"subjects": []}}.items():
        mem.write("org:acme", key, "first", subjects=["ana"])
        row = {"scope": "org:acme", "key": key, "value": "edited", **lineage}
        api.request_json(path, **{"rows": [row]} if path.endswith("batch") else row)
    mem.forget_subject("ana")
    assert [record.key for record in mem.records("org:acme")] == ["reset"]


def test_a_search_takes_several_scopes_and_a_filter(api, mem):
    for scope in "org:a", "org:b", "org:c":
        for year in 2025, 2026:
            mem.write(scope, str(year), {"text": "lentil soup", "year": year})
    mem.sync()
    body = {"scope": ["org:a", "org:b"], "query": "soup", "filter": {"year": {"$gt": 2025}}}
    hits = api.request_json("/v1/search", **body)["hits"]
    assert {(hit["scope"], hit["key"]) for hit in hits} == {("org:a", "2026"), ("org:b", "2026")}
    api.request_problem("/v1/search", 422, **body | {"filter": {"year": {"$in": [1]}}})
    for scope in [], ["org:a", 1], None:
        problem = api.request_problem("/v1/search", 422, **body | {"scope": scope})
        assert problem["detail"] == (
            "scope: Input should be a string, or a list of 1 to 10,000 strings"
        )
