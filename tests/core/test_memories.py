import math
import subprocess
import sys
import traceback
from datetime import timedelta

import numpy as np
import pytest
from harness import make_canary, search_keys, wait_until

import efface
from efface_registry.values import encode_vector


@pytest.mark.parametrize(
    "value",
    ["text", None, 0, 1.5, 10**30, False, [], {"a": [1, {"b": "😀"}]}, "x" * 1_000_000],
    ids=lambda value: str(value)[:10],
)
def test_a_value_reads_back_as_it_was_written(mem, value):
    generation = mem.write("user:Ana@Example.com", "k", value, subjects=[" ben "])
    record = mem.read("user:ana@example.com", "k")
    assert (record.value, type(record.value), record.generation) == (value, type(value), generation)
    assert (record.subjects, record.expires_at) == (["ana@example.com", "ben"], None)
    assert "ana" not in repr(record)


def test_only_addresses_and_uuids_ignore_case(mem):
    uuid = "6F9619FF-8B86-D011-B42D-00C04FC964FF"
    for key, subject in enumerate(["Ana@Example.com", uuid, "Jose\u0301", "Ben"]):
        mem.write("org:a", str(key), "text", subjects=[subject])
    batch = mem.forget_subjects([" ANA@example.COM", uuid.lower(), "Jos\u00e9", "ben"])
    assert [receipt.records for receipt in batch] == [1, 1, 1, 0]


def test_a_ttl_comes_from_the_write_else_the_scope_else_the_kind(mem):
    def write_and_get_ttl(scope, **options):
        mem.write(scope, "k", "text", **options)
        record = mem.read(scope, "k")
        return record.expires_at and record.expires_at - record.written_at

    assert write_and_get_ttl("org:a") is None
    assert write_and_get_ttl("session:a") == timedelta(hours=24)
    mem.set_ttl("session:a", 600)
    assert write_and_get_ttl("session:a") == timedelta(minutes=10)
    assert write_and_get_ttl("session:a", ttl=timedelta(days=2)) == timedelta(days=2)
    assert write_and_get_ttl("session:a", ttl=None) is None
    mem.set_ttl("session:a", None)
    assert write_and_get_ttl("session:a") is None
    mem.set_ttl("session:a")
    assert write_and_get_ttl("session:a") == timedelta(hours=24)


def test_an_expired_key_is_unreadable_before_and_after_the_sweep_and_can_be_written(stack, mem):
    generation = mem.write("org:a", "k", "fleeting")
    mem.sync()
    with stack.pause_processes("scheduler"):
        stack.expire_record(generation)
        with pytest.raises(efface.MemoryExpired):
            mem.read("org:a", "k")
        assert mem.search("org:a", "fleeting") == []
    stack.wait_for_sweep(generation)
    with pytest.raises(efface.MemoryExpired):
        mem.read("org:a", "k")
    wait_until(lambda: not any(stack.read_store_generations(mem, "org:a").values()))
    assert mem.write("org:a", "k", "again") > generation


def test_a_short_ttl_expires_automatically(stack, mem):
    stack.wait_for_sweep(mem.write("org:a", "k", "fleeting", ttl=0.05))
    with pytest.raises(efface.MemoryExpired):
        mem.read("org:a", "k")


def test_a_replica_outlives_its_origin_but_not_a_forget_and_overwrites_no_unrelated_record(mem):
    mem.write("user:ana", "diet", "peanuts")
    mem.write("team:k", "taken", "unrelated")
    with pytest.raises(efface.WriteConflict):
        mem.replicate("user:ana", "diet", to="team:k", as_key="taken")
    mem.replicate("user:ana", "diet", to="team:k")
    mem.write("user:ana", "diet", "shellfish")
    assert mem.read("team:k", "diet").value == "peanuts"
    mem.replicate("user:ana", "diet", to="team:k")
    assert mem.delete("user:ana", "diet")
    assert mem.read("team:k", "diet").value == "shellfish"
    mem.sync()
    assert "scope_replica" in mem.forget("user:ana", "diet").cascaded
    assert [record.key for record in mem.records("team:k")] == ["taken"]


def test_after_a_reinstatement_only_a_newer_ticket_writes(mem):
    mem.write("user:ana", "k", "old")
    old_record, old_ticket = mem.read("user:ana", "k"), mem.ticket()
    mem.forget_subject("ana")
    fenced_ticket = mem.ticket()
    mem.reinstate(subject="ana", reason="NEW-CONSENT")
    for ticket in (None, old_ticket, fenced_ticket):
        with pytest.raises(efface.MemoryForgotten, match=r"ticket\(\)"):
            mem.write("user:ana", "k", "queued", ticket=ticket)
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:a", "k", "derived", sources=[old_record], ticket=mem.ticket())
    with pytest.raises(efface.InvalidInput):
        mem.write("user:ana", "k", "made up", ticket=2**62)
    mem.write("user:ana", "k", "new", ticket=mem.ticket())
    assert mem.lookup(subject="ana").reinstated
    repeated = mem.forget_subject("ana")
    assert (repeated.replayed, repeated.records) == (False, 1)


def test_a_forgotten_scope_replaces_the_fences_of_its_keys(stack, mem):
    for key in "abc":
        mem.forget("org:a", key, wait="fenced")
    receipt = mem.forget_scope("org:a")
    fence_query = "SELECT FROM efface.fences WHERE position BETWEEN %s AND %s"
    assert len(stack.run_sql(fence_query, receipt.position - 3, receipt.position)) == 1
    assert mem.lookup(scope="org:a", key="a").receipt.id == receipt.id
    with pytest.raises(efface.InvalidInput, match="reinstate that instead"):
        mem.reinstate(scope="org:a", key="a", reason="R-1")
    ticket = mem.reinstate(scope="org:a", reason="R-1")
    mem.write("org:a", "a", "open again", ticket=ticket)


def test_write_many_reports_refused_rows_and_what_was_derived_from_them(mem):
    mem.write("org:a", "turn", "an older, harmless turn")
    mem.forget_subject("ana")
    filler = [{"scope": "org:b", "key": str(n), "value": n} for n in range(200)]
    derived = {"scope": "org:a", "key": "note", "value": "x", "sources": [["org:a", "turn"]]}
    result = mem.write_many(
        [
            {"scope": "org:a", "key": "turn", "value": "x", "subjects": ["ana"]},
            derived,
            {"scope": "org:a", "key": "typo", "value": "x", "subject": "ana"},
            *filler,
            derived,
        ]
    )
    assert result.written == 200
    assert [(row, type(error).__name__) for row, error in result.refused] == [
        (1, "MemoryForgotten"),
        (2, "MemoryForgotten"),
        (3, "InvalidInput"),
        (204, "MemoryForgotten"),
    ]


def test_words_in_any_script_are_found(mem):
    texts = {"zh": "我对花生过敏", "hi": "मुझे मूंगफली से एलर्जी है", "en": {"who": ["Will"]}}
    for key, text in texts.items():
        mem.write("org:a", key, text)
    mem.write("org:b", "elsewhere", "Will 花生")
    mem.sync()
    for key, query in (("zh", "花生"), ("hi", "मूंगफली"), ("en", "will")):
        assert search_keys(mem, "org:a", query) == [key]
    assert sorted(mem.scopes()) == ["org:a", "org:b"]


def test_a_search_fetches_more_until_it_has_enough_live_hits(stack, mem):
    vectors = np.eye(384, dtype=np.float32)
    mem.write_many(
        {"scope": "org:a", "key": str(n), "value": n, "subjects": ["ana" if n < 90 else "ben"]}
        | {"vector": vectors[0] * (100 - n) + vectors[1] * n}
        for n in range(100)
    )
    mem.sync()
    with stack.pause_processes("embedding_cache"):
        mem.forget_subject("ana", wait="fenced")
        hits = mem.search("org:a", vector=vectors[0], limit=5)
    assert [hit.value for hit in hits] == [90, 91, 92, 93, 94]


def build_nested_list(depth):
    return [build_nested_list(depth - 1)] if depth else "SECRET"


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("scope", {"scope": "SECRET"}),
        ("scope", {"scope": "User:SECRET"}),
        ("scope", {"scope": "org:SECRET\0"}),
        ("key", {"key": " "}),
        ("key", {"key": "SECRET\ud800"}),
        ("key", {"key": "SECRET" * 200}),
        ("key", {"key": 7}),
        ("value", {"value": {"a": ["SECRET\0"]}}),
        ("value", {"value": {"SECRET\udfff": 1}}),
        ("value", {"value": ["SECRET", math.nan]}),
        ("value", {"value": {1: "SECRET"}}),
        ("value", {"value": b"SECRET"}),
        ("value", {"value": "SECRET" * 200_000}),
        ("value", {"value": build_nested_list(65)}),
        ("subjects", {"subjects": "SECRET"}),
        ("subjects", {"subjects": ["SECRET", ""]}),
        ("subjects", {"subjects": [f"SECRET{n}" for n in range(1001)]}),
        ("sources", {"sources": ["SECRET"]}),
        ("sources", {"sources": ("org:SECRET", "ab")}),
        ("sources", {"sources": [("org:SECRET", "unknown")]}),
        ("vector", {"vector": [1.0] * 383}),
        ("vector", {"vector": [math.nan] * 384}),
        ("vector", {"vector": [1e39] * 384}),
        ("vector", {"vector": ["SECRET"] * 384}),
        ("ttl", {"ttl": 0}),
        ("ttl", {"ttl": math.nan}),
        ("ttl", {"ttl": "SECRET"}),
        ("expect", {"expect": "SECRET"}),
    ],
)
def test_bad_input_names_the_field_and_never_its_content(mem, field, arguments):
    generation = mem.write("org:a", "k", "before")
    with pytest.raises(efface.InvalidInput, match=field) as raised:
        mem.write(**{"scope": "org:a", "key": "k", "value": "after"} | arguments)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
    assert [record.generation for record in mem.records("org:a")] == [generation]


def test_lineage_digests_over_the_limit_refuse_the_write_and_none_is_dropped(mem):
    for n in range(21):
        mem.write("org:a", str(n), "x", subjects=[f"{n}-{m}" for m in range(1000)])
    sources = [("org:a", str(n)) for n in range(21)]
    with pytest.raises(efface.InvalidInput, match="20,000"):
        mem.write("org:a", "all", "x", sources=sources)
    mem.write("org:a", "most", "x", sources=sources[:19])
    assert mem.forget_subject("18-999").records == 2


def test_connecting_creates_nothing(tmp_path):
    with pytest.raises(efface.SetupError, match="efface up"):
        efface.connect(tmp_path / "mistyped")
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_digest_key_raises_setup_error(stack, tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "digest.key").write_text("ab" * 32)
    (tmp_path / "efface.toml").write_text(f"database_url = '{stack.settings.database_url}'")
    with pytest.raises(efface.SetupError, match="digest key"):
        efface.connect(tmp_path)


def test_a_schema_from_a_later_release_is_refused(stack):
    stack.run_sql("UPDATE efface.schema_version SET version = version + 100")
    try:
        with pytest.raises(efface.SetupError, match="newer"):
            stack.connect()
    finally:
        stack.run_sql("UPDATE efface.schema_version SET version = version - 100")


def test_a_client_loads_no_index_library_and_no_model(stack):
    program = f"""
import sys, efface
with efface.connect({str(stack.home)!r}, {make_canary()!r}) as mem:
    mem.write("org:a", "k", "text")
    mem.search("org:a", "text")
    mem.forget("org:a", "k")
print(sys.modules.keys() & {{"faiss", "whoosh", "onnxruntime", "numpy", "celery"}})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_chunk_of_new_records_gets_the_same_ttls_as_single_writes(mem):
    mem.set_ttl("org:short", 100)
    mem.set_ttl("session:kept", None)
    cases = [
        ({"scope": "org:short"}, 100),
        ({"scope": "org:short", "ttl": 200}, 200),
        ({"scope": "org:short", "ttl": None}, None),
        ({"scope": "session:kept"}, None),
        ({"scope": "session:default"}, 24 * 3600),
        ({"scope": "org:default"}, None),
    ]
    mem.write_many(
        row | {"key": str(index), "value": index} for index, (row, _) in enumerate(cases)
    )

    for index, (row, expected_seconds) in enumerate(cases):
        record = mem.read(row["scope"], str(index))
        ttl_seconds = record.expires_at and (record.expires_at - record.written_at).total_seconds()
        assert (record.value, ttl_seconds) == (index, expected_seconds)


@pytest.mark.parametrize("number", [float("nan"), float("-inf"), 3e38])
def test_a_float32_array_without_a_finite_length_is_refused(number):
    vector = np.array([0.5, -2, 1e-40], np.float32)
    assert encode_vector(vector, 3) == encode_vector(vector.tolist(), 3)
    vector[1:] = number
    with pytest.raises(efface.InvalidInput, match="finite"):
        encode_vector(vector, 3)
