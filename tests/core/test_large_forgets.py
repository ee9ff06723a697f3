"""A forget of a whole tenant or scope must not block the forgets of other tenants."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import STORES, search_keys, wait_until

import efface

FORGETS = {
    "tenant": lambda memory, **options: memory.forget_tenant(**options),
    "scope": lambda memory, **options: memory.forget_scope("org:a", **options),
}
INDEXES = "embedding_cache", "inverted_index"


@pytest.fixture
def other_tenant(mem):
    other = mem.for_tenant(f"other-{uuid.uuid4().hex}", new_tenant=True)
    for subject in ("ben", "cy"):
        other.write("org:a", subject, "cycling", subjects=[subject])
    return other


def lock_contents(connection, generation):
    """Block a forget at its last step that grows with the record count."""
    connection.execute(
        "SELECT FROM efface.contents WHERE generation = %s FOR UPDATE", (generation,)
    )


def split_targets(stack, position):
    """Give each generation its own row of targets, as 1,000 generations have in a large request."""
    stack.run_sql(
        """
        WITH packed AS (DELETE FROM efface.targets WHERE position = %s RETURNING *)
        INSERT INTO efface.targets (position, kind, scopes, generations)
        SELECT position, kind, ARRAY[target.scope], ARRAY[target.generation]
        FROM packed, unnest(scopes, generations) target (scope, generation)
        """,
        position,
    )


@pytest.mark.parametrize("kind", FORGETS)
def test_another_tenant_forgets_while_records_are_being_deleted(stack, mem, other_tenant, kind):
    overwritten = mem.write("org:a", "plan", "first")
    live = mem.write("org:a", "plan", "second")
    held = mem.write("org:a", "evidence", "invoice", subjects=["dee"])
    mem.hold("dee", reason="CASE-1")
    key_ids = [stack.get_key_id(generation) for generation in (overwritten, live, held)]
    with ThreadPoolExecutor(1) as executor, stack.connect_postgres(autocommit=False) as blocker:
        lock_contents(blocker, live)
        large_forget = executor.submit(FORGETS[kind], mem)
        wait_until(lambda: stack.run_sql("SELECT FROM pg_locks WHERE NOT granted"))
        other_receipt = other_tenant.forget_subject("ben", wait="scrubbed")
        assert not large_forget.done()
    receipt = large_forget.result()

    assert receipt.position > other_receipt.position
    assert receipt.fenced_at > other_receipt.fenced_at
    assert (receipt.status, receipt.records, receipt.held) == ("held", 2, 1)
    for key in ("plan", "evidence"):
        with pytest.raises(efface.MemoryForgotten):
            mem.read("org:a", key)
    wait_until(lambda: [*map(stack.has_key, key_ids)] == [False, False, True])
    assert FORGETS[kind](mem).id == receipt.id
    mem.release("dee", reason="CASE-1")
    assert mem.receipt(receipt.id, wait="scrubbed").status == "scrubbed"
    assert not stack.has_key(key_ids[-1])
    assert search_keys(other_tenant, "org:a", "cycling") == ["cy"]
    for table in ("requests", "targets", "held_items", "key_destructions"):
        assert not stack.run_sql(f"SELECT FROM efface.{table} WHERE position < 0")


def test_a_forget_that_is_interrupted_before_its_ledger_entry_changes_nothing(stack, mem):
    generation = mem.write("org:a", "plan", "kept")
    position = mem.ticket()
    with ThreadPoolExecutor(1) as executor, stack.connect_postgres(autocommit=False) as blocker:
        blocker.execute("SELECT efface._lock_ledger()")
        large_forget = executor.submit(mem.forget_tenant)
        cancel_query = """
            SELECT pg_cancel_backend(pid) FROM pg_stat_activity
            WHERE wait_event = 'advisory' AND query LIKE %s
        """
        wait_until(lambda: stack.run_sql(cancel_query, "%FROM efface.forget(%"))
        assert isinstance(large_forget.exception(), efface.EffaceError)

    assert (mem.read("org:a", "plan").generation, mem.ticket()) == (generation, position)
    assert mem.forget_tenant(wait="scrubbed").records == 1


def test_a_later_forget_overtakes_a_request_whose_targets_are_paged(stack, mem, other_tenant):
    mem.write_many({"scope": f"org:{n % 3}", "key": str(n), "value": "text"} for n in range(30))
    mem.sync()
    other_tenant.sync()
    with stack.pause_processes(*STORES):
        receipt = mem.forget_tenant(wait="fenced")
        split_targets(stack, receipt.position)
        other_receipt = other_tenant.forget_subject("ben", wait="fenced")

    acks = {ack.store: ack for ack in mem.receipt(receipt.id, wait="scrubbed").stores}
    other_acks = {ack.store: ack for ack in other_tenant.receipt(other_receipt.id, "erased").stores}
    for store in INDEXES:
        assert acks[store].removed == 30
        assert other_acks[store].at < acks[store].at
    for scope in ("org:0", "org:1", "org:2"):
        assert not any(stack.read_store_generations(mem, scope).values())
    assert search_keys(other_tenant, "org:a", "cycling") == ["cy"]


def test_a_paged_request_finishes_after_its_worker_is_killed(stack, mem, other_tenant):
    mem.write_many({"scope": "org:a", "key": str(n), "value": "text"} for n in range(20))
    mem.sync()
    other_tenant.sync()
    backend_pid = stack.wait_for_instance_lock("inverted_index")
    backend_query = "SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s"
    with stack.connect_postgres(autocommit=False) as blocker:
        with stack.pause_processes(*STORES):
            receipt = mem.forget_tenant(wait="fenced")
            split_targets(stack, receipt.position)
            blocker.execute(
                "SELECT FROM efface.requests WHERE position = %s FOR UPDATE", (receipt.position,)
            )
        wait_until(lambda: stack.run_sql(backend_query, backend_pid) == [("Lock",)])
        stack.kill("inverted_index")  # It has purged every page, and has not acked.
        wait_until(lambda: not stack.run_sql(backend_query, backend_pid))
        assert "inverted_index" in mem.receipt(receipt.id).pending

    assert mem.receipt(receipt.id, wait="scrubbed").records == 20
    assert not any(stack.read_store_generations(mem, "org:a").values())
    assert sorted(search_keys(other_tenant, "org:a", "cycling")) == ["ben", "cy"]
