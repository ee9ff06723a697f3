"""Race conditions, each forced with a lock or a hook."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from harness import STORES, make_canary, search_keys, wait_until

import efface
from efface_registry.digests import Digests

EMPTY_STORES = {store: set() for store in STORES}


@pytest.fixture
def run_in_background():
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit


def forget_in_transaction(connection, memory, subject):
    """Forget `subject` on `connection` without committing, and return the ledger position."""
    digests = Digests(memory.session.secret, memory.tenant)
    query = "SELECT * FROM efface.forget(%s, true, 'forget_subject', %s, NULL, NULL, NULL, NULL)"
    return connection.execute(
        query, (digests.tenant, [digests.digest_subject(subject)])
    ).fetchone()[0]


def test_a_write_that_spans_expiry_and_forget_is_refused_permanently(stack, mem):
    generation = mem.write("org:a", "plan", "first")
    mem.write("org:a", "kept", "other")
    stack.expire_record(generation)
    stack.wait_for_sweep(generation)
    with pytest.raises(efface.MemoryExpired) as expired:
        mem.write("org:a", "plan", "second", expect=generation)
    assert expired.value.retryable

    assert mem.forget("org:a", "plan").reason == "ttl_expired"
    for expect in (generation, None):
        with pytest.raises(efface.MemoryForgotten) as refused:
            mem.write("org:a", "plan", "second", expect=expect)
        assert not refused.value.retryable
    assert mem.read("org:a", "kept").value == "other"


def test_a_late_sweep_removes_neither_a_fence_nor_a_newer_write(stack, mem):
    forgotten = mem.write("org:a", "forgotten", "old")
    replaced = mem.write("org:a", "replaced", "old")
    mem.forget("org:a", "forgotten", wait="scrubbed")
    mem.write("org:a", "replaced", "new")

    stack.run_sql("SELECT efface._retire_generations(%s, 'expired')", [forgotten, replaced])
    generation_query = "SELECT FROM efface.generations WHERE id = %s"
    wait_until(
        lambda: (
            stack.run_sql("SELECT efface.collect_tombstones(0, 100000)")
            and not stack.run_sql(generation_query, forgotten)
        )
    )

    assert mem.read("org:a", "replaced").value == "new"
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:a", "forgotten", "back again")


def test_a_forget_of_an_expired_record_still_empties_every_store(stack, mem):
    origin = mem.write("user:ana", "diet", "peanuts")
    replica = mem.replicate("user:ana", "diet", to="team:kitchen")
    mem.sync()
    with stack.pause_processes(*STORES):
        for generation in (origin, replica):
            stack.expire_record(generation)
            stack.wait_for_sweep(generation)
        receipt = mem.forget_subject("ana", wait="fenced")
        assert (receipt.reason, receipt.records, receipt.pending) == ("ttl_expired", 0, STORES)
        assert stack.read_store_generations(mem, "team:kitchen") == {
            store: {replica} for store in STORES
        }

    assert mem.receipt(receipt.id, wait="erased").cascaded == STORES
    assert stack.read_store_generations(mem, "team:kitchen") == EMPTY_STORES
    assert stack.read_store_generations(mem, "user:ana") == EMPTY_STORES


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_a_write_that_waited_for_a_forget_sees_its_fence(stack, mem, run_in_background, isolation):
    stack.run_sql(f"ALTER DATABASE efface SET default_transaction_isolation = '{isolation}'")
    try:
        writer = stack.connect(mem.tenant)
    finally:
        stack.run_sql("ALTER DATABASE efface RESET default_transaction_isolation")
    with writer, stack.connect_postgres(autocommit=False) as forget_connection:
        forget_in_transaction(forget_connection, mem, "ana")
        write = run_in_background(writer.write, "user:ana", "late", "text")
        stack.wait_until_blocked()
        forget_connection.commit()
        with pytest.raises(efface.MemoryForgotten):
            write.result()


def test_the_registry_refuses_a_transaction_whose_snapshot_could_miss_a_fence(stack, mem):
    with stack.connect_postgres(autocommit=False) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with pytest.raises(psycopg.Error, match="READ COMMITTED"):
            forget_in_transaction(connection, mem, "ana")


def test_a_forget_that_waited_for_a_write_erases_it(stack, mem, run_in_background):
    key = Digests(mem.session.secret, mem.tenant).digest_key("user:ana", "early")
    with stack.connect_postgres(autocommit=False) as blocking_connection:
        # The write acquires the tenant lock, then blocks on the key lock.
        blocking_connection.execute("SELECT efface._lock_keys(%s)", ([key],))
        write = run_in_background(mem.write, "user:ana", "early", "text")
        stack.wait_until_blocked()
        forget = run_in_background(mem.forget_subject, "ana")
        waiting_locks_query = "SELECT FROM pg_locks WHERE NOT granted AND locktype = 'advisory'"
        wait_until(lambda: len(stack.run_sql(waiting_locks_query)) == 2)
    assert write.result() > 0
    assert forget.result().records == 1
    assert list(mem.records("user:ana")) == []


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_positions_are_committed_in_order_and_without_gaps(stack, mem, run_in_background, ending):
    other = mem.for_tenant(f"other-{uuid.uuid4().hex}", new_tenant=True)
    with stack.connect_postgres(autocommit=False) as open_connection:
        first = forget_in_transaction(open_connection, mem, "ana")
        second = run_in_background(other.forget_subject, "ben")
        stack.wait_until_blocked()
        assert mem.status().watermark < first
        getattr(open_connection, ending)()
    assert second.result().position == first + (ending == "commit")
    wait_until(lambda: mem.status().watermark >= second.result().position)


def test_indexing_that_finishes_after_the_purge_leaves_no_vector(stack, mem):
    gate = f"gate{uuid.uuid4().int}"
    mem.sync()
    try:
        rows = [("ana", f"{gate} {make_canary()}"), ("ben", "cycling")]
        mem.write_many(
            {"scope": "org:a", "key": subject, "value": text, "subjects": [subject]}
            for subject, text in rows
        )
        wait_until((stack.home / f"{gate}.reached").exists)
        assert "embedding_cache" in mem.forget_subject("ana").skipped
    finally:
        (stack.home / f"{gate}.open").touch()
    mem.sync()
    kept_generation = mem.read("org:a", "ben").generation
    assert stack.read_store_generations(mem, "org:a")["embedding_cache"] == {kept_generation}


def test_a_forget_is_not_erased_while_an_overlapping_one_has_yet_to_purge_its_records(stack, mem):
    mem.write("org:a", "both", "shared secret", subjects=["ana", "ben"])
    kept_generation = mem.write("org:a", "kept", "shared too", subjects=["cy"])
    mem.sync()
    with stack.pause_processes("inverted_index"):
        first = mem.forget_subject("ana", wait="fenced")
        second = mem.forget_subject("ben", wait="fenced")
        # The first request is never retried, so the second must purge the record.
        stack.run_sql(
            "UPDATE efface.outbox SET retry_at = 'infinity' WHERE position = %s", first.position
        )
    try:
        assert (first.records, second.records) == (1, 0)
        assert "inverted_index" in mem.receipt(second.id, wait="erased").cascaded
        assert stack.read_store_generations(mem, "org:a")["inverted_index"] == {kept_generation}
        assert mem.receipt(first.id).status == "fenced"
        assert mem.status().watermark < first.position
    finally:
        stack.run_sql(
            "UPDATE efface.outbox SET retry_at = now() WHERE position = %s", first.position
        )
    mem.receipt(first.id, wait="erased")
    assert search_keys(mem, "org:a", "shared") == ["kept"]


def test_of_many_writes_that_expect_one_generation_exactly_one_commits(mem, run_in_background):
    generation = mem.write("org:a", "counter", 0)
    attempts = [
        run_in_background(mem.write, "org:a", "counter", n, expect=generation) for n in range(8)
    ]
    errors = [type(attempt.exception()) for attempt in attempts]
    assert errors.count(efface.WriteConflict) == 7
    assert mem.read("org:a", "counter").value == errors.index(type(None))
