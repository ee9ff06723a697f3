"""Expiring many records at once, and waiting for the sweep."""

import time
from collections.abc import Callable

from benchmarks.helpers.bench import Stack
from benchmarks.helpers.timing import check_result

TTL_SECONDS = 86_400


def expire_all(stack: Stack) -> None:
    """Expire every record that has a TTL. No TTL set at write time could align them like this."""
    stack.fetch_rows("UPDATE efface.records SET expires_at = now() WHERE expires_at IS NOT NULL")


def count_pending_purges(stack: Stack) -> int:
    unswept = stack.fetch_rows("SELECT FROM efface.records WHERE expires_at <= now() LIMIT 1")
    return len(unswept) + sum(store.to_purge for store in stack.client.status().stores.values())


def wait_until_drained(count_pending: Callable[[], int]) -> None:
    """Poll `count_pending` until it is 0. Polling competes for CPU, so the interval grows."""
    start_time = time.monotonic()
    while count_pending():
        elapsed_seconds = time.monotonic() - start_time
        check_result(elapsed_seconds < 1800, "the backlog to drain within 1,800 s")
        time.sleep(min(0.5, 0.01 + elapsed_seconds / 20))
