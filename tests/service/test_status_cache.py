"""Under a large backlog, the overview and the metrics read counts that the service has cached."""

from datetime import UTC, datetime, timedelta

from harness import wait_until

from efface_registry.repositories import clocks, status


def test_cached_counts_equal_the_exact_ones_and_end_with_the_backlog(new_stack):
    stack, today = new_stack().start(), datetime.now(UTC).date()
    # A lower threshold makes 30 requests a large backlog.
    stack.run_sql(
        """
        CREATE OR REPLACE FUNCTION efface._get_max_live_count() RETURNS integer
        LANGUAGE sql IMMUTABLE AS 'SELECT 10'
        """
    )
    with stack.connect("large") as mem:
        database, small = mem.session.database, mem.for_tenant("small", new_tenant=True)

        def read_cached_status():
            return status.read_status(database, allows_cache=True)

        with stack.pause_processes("inverted_index"):
            small.forget_subject("ana", wait="fenced", received=today - timedelta(60))
            mem.forget_subjects([f"id-{n}" for n in range(29)], wait="fenced", received=today)
            wait_until(lambda: (s := read_cached_status()).counted_at and s.deadlines.running == 30)
            cached, exact = read_cached_status(), mem.status()
            assert (cached.deadlines, exact.counted_at) == (exact.deadlines, None)
            assert (cached.deadlines.overdue, cached.deadlines.missed) == (1, 1)
            store = cached.stores["inverted_index"]
            assert (store.pending, store.oldest_pending) == (30, cached.watermark + 1)
            for client, running_count in ((mem, 29), (small, 1)):
                tenant = client._digests.tenant
                tenant_status = status.read_tenant_status(database, tenant, allows_cache=True)
                assert tenant_status.deadlines.running == running_count
                assert clocks.list_due(database, tenant, 5, cached=True) == client.due(5)
        wait_until(lambda: not (s := read_cached_status()).counted_at and not s.deadlines.running)
