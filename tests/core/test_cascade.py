"""Known failure modes of erasure. Each test also checks that a second subject's record remains."""

import base64
import json

import pytest
import redis
from harness import ANY_VECTOR, STORES, compute_scope_number, make_canary, search_keys, wait_until

import efface
from efface.local.servers import Redis
from efface_stores.keyword.inverted_index import InvertedIndex
from efface_stores.protocol import Entry


@pytest.fixture
def two_people(mem):
    mem.write("org:a", "ana", "Ana likes tea", subjects=["ana"])
    mem.write("org:a", "ben", "Ben likes tea", subjects=["ben"])
    mem.sync()
    yield
    assert mem.read("org:a", "ben").value == "Ben likes tea"
    for mode in ("keyword", "vector", "hybrid"):
        assert "ben" in search_keys(mem, "org:a", "tea", mode)


pytestmark = pytest.mark.usefixtures("two_people")


def connect_broker(stack):
    path = Redis(stack.home).url.removeprefix("redis+socket://").partition("?")[0]
    return redis.Redis(unix_socket_path=path)


def test_a_receipt_reports_each_stores_outcome(mem):
    receipt = mem.forget_subject("ana")
    assert (receipt.status, receipt.reason, receipt.records) in [
        (status, "live", 1) for status in ("erased", "scrubbed")
    ]
    assert receipt.cascaded == ["embedding_cache", "inverted_index"]
    assert (receipt.skipped, receipt.pending, receipt.replayed) == (["scope_replica"], [], False)
    assert mem.status().watermark >= receipt.position


def test_a_forget_without_matches_still_reaches_every_store_and_still_fences(mem):
    receipt = mem.forget_subject("nobody")
    assert (receipt.reason, receipt.records, receipt.skipped) == ("absent", 0, STORES)
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:a", "new", "text", subjects=["nobody"])


def test_a_repeated_forget_returns_the_first_receipt(mem):
    first, repeated = mem.forget_subject("ana"), mem.forget_subject(" ana ")
    assert (repeated.id, repeated.records, repeated.replayed) == (first.id, 1, True)


def test_one_forget_erases_every_page_of_a_subjects_records(stack, mem):
    vector = [1.0] * 384
    rows = (
        {"scope": f"org:{n % 3}", "key": str(n), "value": "x", "subjects": ["cy"], "vector": vector}
        for n in range(2501)
    )
    assert mem.write_many(rows).written == 2501
    mem.sync()
    receipt = mem.forget_subject("cy")
    assert [receipt.records, *(store_result.removed for store_result in receipt.stores)] == [
        2501
    ] * 3 + [0]
    for n in range(3):
        assert stack.read_store_generations(mem, f"org:{n}") == {store: set() for store in STORES}


def test_a_summary_of_two_subjects_is_erased_with_either_and_can_be_written_again(mem):
    sources = [mem.read("org:a", "ana"), ("org:a", "ben")]
    mem.write("org:b", "summary", "Both like tea", sources=sources)
    mem.write("org:c", "digest", "Tea is popular", sources=[("org:b", "summary")])
    assert mem.preview(subject="ana") == efface.Preview(3, 2, 0, 2, 0, False, False, {})

    assert mem.forget_subject("ana").records == 3
    for address in (("org:b", "summary"), ("org:c", "digest")):
        with pytest.raises(efface.MemoryNotFound):
            mem.read(*address)
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:b", "summary", "Both like tea", sources=sources)
    mem.write("org:b", "summary", "Ben likes tea", sources=[("org:a", "ben")])


def test_a_forget_follows_lineage_through_an_expired_record(stack, mem):
    intermediate = mem.write("session:s", "middle", "tea", sources=[("org:a", "ana")])
    stack.expire_record(intermediate)
    stack.wait_for_sweep(intermediate)
    mem.write("org:b", "end", "tea", sources=[("session:s", "middle")])
    assert mem.forget("org:a", "ana").records == 2
    assert list(mem.records("org:b")) == []


def test_with_a_worker_stopped_nothing_is_served_and_the_watermark_waits(stack, mem):
    with stack.pause_processes("inverted_index"):
        with pytest.raises(efface.CascadeIncomplete, match="inverted_index") as raised:
            mem.forget_subject("ana", timeout=0.3)
        receipt = raised.value.receipt
        wait_until(lambda: mem.receipt(receipt.id).pending == ["inverted_index"])
        assert mem.receipt(receipt.id).status == "fenced"
        assert mem.status().watermark < receipt.position
        assert len(stack.read_store_generations(mem, "org:a")["inverted_index"]) == 2
        with pytest.raises(efface.MemoryNotFound):
            mem.read("org:a", "ana")
        assert [hit.key for hit in mem.search("org:a", "Ana tea", limit=1)] == ["ben"]
        stack.kill("inverted_index")
    wait_until(lambda: mem.status().watermark >= receipt.position)
    assert "inverted_index" in mem.receipt(receipt.id).cascaded


def test_a_request_finishes_though_the_broker_loses_its_messages(stack, mem):
    with stack.pause_processes("scheduler", *STORES):
        # A consumer paused during a blocking pop would still receive the message.
        connect_broker(stack).client_kill_filter(_type="normal", skipme=True)
        receipt = mem.for_tenant(mem.tenant).forget_subject("ana", wait="fenced")
        connect_broker(stack).flushall()
    assert mem.receipt(receipt.id, wait="erased").records == 1


def test_messages_hold_a_store_name_and_a_position_and_nothing_else(stack, mem):
    subject = make_canary()
    mem.write(f"user:{subject}", subject, subject)
    with stack.pause_processes("scope_replica"):
        receipt = mem.forget_subject(subject, wait="fenced")
        queue = "efface:efface.scope_replica"
        messages = wait_until(lambda: connect_broker(stack).lrange(queue, 0, -1))
    for message in messages:
        (name, position), *other_fields = json.loads(base64.b64decode(json.loads(message)["body"]))
        assert (name, other_fields) == ("scope_replica", [{}, {}])
        assert position <= receipt.position
        assert subject.encode() not in message


def test_an_entry_indexed_under_a_wrong_generation_is_purged(stack, mem):
    canary, scope_number = make_canary(), compute_scope_number(mem, "org:a")
    generation = mem.write("org:a", "cy", canary, subjects=["cy"])
    mem.sync()
    with stack.pause_processes("inverted_index"):
        index = InvertedIndex(stack.get_data_directory("inverted_index"))
        index.purge({scope_number: [generation]})
        index.add([Entry(7, scope_number, "", canary, ANY_VECTOR)])
        stack.kill("inverted_index")
    mem.forget_subject("cy")
    assert 7 not in stack.read_store_generations(mem, "org:a")["inverted_index"]
    mem.forget_subject("cy", wait="scrubbed")
    assert stack.find_residue(canary) == {}


def test_a_store_that_joins_later_is_in_every_later_cascade(stack, mem):
    stack.run_sql("SELECT efface.register_instance('late', 'late', 'index', false)")
    try:
        with pytest.raises(efface.CascadeIncomplete, match="late has not answered") as raised:
            mem.forget_subject("ana", timeout=0.3)
        assert mem.status().watermark < raised.value.receipt.position
    finally:
        stack.run_sql(
            """
            WITH late AS (DELETE FROM efface.instances WHERE name = 'late' RETURNING id),
                slots AS (DELETE FROM efface.slot_assignments USING late WHERE instance = id)
            SELECT efface._insert_acks(id, ARRAY[position], '{0}', NULL)
            FROM late JOIN efface.outbox ON instance = id
            """
        )
        stack.run_sql(
            "DELETE FROM efface.acks WHERE instance NOT IN (SELECT id FROM efface.instances)"
        )


def test_a_text_that_cannot_be_embedded_blocks_no_other_and_is_not_dropped(stack, mem):
    rows = [{"scope": "org:p", "key": str(n), "value": f"note {n}"} for n in range(20)]
    rows[7]["value"] = f"poison {(canary := make_canary())}"
    mem.write_many(rows)
    try:
        wait_until(lambda: len(search_keys(mem, "org:p", "note", "vector")) == 19)
        # An entry is searchable before its task is deleted from the backlog.
        wait_until(lambda: mem.status().stores["embedding_cache"].to_index <= 1)
        store = wait_until(lambda: (s := mem.status().stores["embedding_cache"]).failing and s)
        assert store.to_index == 1
        assert canary not in store.last_error
    finally:
        mem.forget("org:p", "7", wait="scrubbed")
    mem.sync()
    assert stack.find_residue(canary) == {}


def test_a_batch_returns_a_receipt_for_each_id_in_order(mem):
    batch = list(mem.forget_subjects(["nobody", "ana", " ana"]))
    assert [(receipt.records, receipt.replayed) for receipt in batch] == [
        (0, False),
        (1, False),
        (1, True),
    ]


@pytest.mark.parametrize(
    "forget",
    [
        lambda mem: mem.forget_subject(""),
        lambda mem: mem.forget_subject(" \t\u200b"),
        lambda mem: mem.forget_subject(None),
        lambda mem: mem.forget("org:a", ""),
        lambda mem: mem.forget("org:a", None),
        lambda mem: mem.forget_scope(""),
        lambda mem: mem.forget_scope("user: "),
        lambda mem: mem.forget_subjects([]),
        lambda mem: mem.forget_subjects("ben"),
        lambda mem: mem.forget_subjects(["ben", ""]),
        lambda mem: mem.forget_subject("ben", wait="soon"),
        lambda mem: mem.preview(),
        lambda mem: mem.delete_scope(""),
        lambda mem: mem.for_tenant(" "),
    ],
)
def test_a_blank_or_empty_selector_changes_nothing(mem, forget):
    position = mem.ticket()
    with pytest.raises(efface.InvalidInput):
        forget(mem)
    assert mem.ticket() == position


def test_tenants_are_isolated_and_a_forget_must_name_one(stack, mem):
    other = mem.for_tenant(f"{mem.tenant}-other")
    other.write("user:ben", "k", "another Ben")
    receipt = other.forget_tenant()
    assert receipt.records == 1
    with pytest.raises(efface.MemoryNotFound):
        mem.receipt(receipt.id)
    with (
        stack.connect() as default_client,
        pytest.raises(efface.InvalidInput, match="name the tenant"),
    ):
        default_client.forget_subject("ben")
