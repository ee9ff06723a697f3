"""Behind a backlog of 100,000.

Forgets are timed only while the stores still have writes to index, or expiries to purge.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil

from benchmarks.helpers import Bench, Figure, Stack, calls, check_result, time_call
from benchmarks.helpers.corpus import sort_by_subject
from benchmarks.helpers.expiry import (
    TTL_SECONDS,
    count_pending_purges,
    expire_all,
    wait_until_drained,
)
from efface.local.state import list_processes

_PAUSE_SECONDS = 0.02


def run(bench: Bench) -> Iterator[Figure]:
    corpus, count = bench.corpus, bench.select_size(5, 150)
    write_phase_subjects, expiry_phase_subjects = (
        corpus.generate_subjects(count),
        corpus.generate_subjects(count),
    )
    rows = sort_by_subject(
        corpus.generate_rows(corpus.generate_subjects(bench.select_size(100, 5000)))
    )
    with bench.start_stack() as stack:
        stack.load_rows(corpus.generate_rows(write_phase_subjects + expiry_phase_subjects))
        with _pause_stores(stack):
            seconds, result = time_call(
                lambda: stack.client.write_many(row | {"ttl": TTL_SECONDS} for row in rows)
            )
        check_result(result.written == len(rows), "every row to be written")
        yield Figure("Writing, with the stores paused", len(rows) / seconds, "records/s")

        def count_pending_writes() -> int:
            return sum(store.to_index for store in stack.client.status().stores.values())

        yield from _measure_behind_backlog(
            "writes", len(rows), count_pending_writes, stack, write_phase_subjects
        )
        calls.time_searches(stack, rows[-20:])

        expire_all(stack)
        yield from _measure_behind_backlog(
            "expiries", len(rows), lambda: count_pending_purges(stack), stack, expiry_phase_subjects
        )
        check_result(not stack.client.audit().findings, "the stores to agree with the registry")


def _measure_behind_backlog(
    backlog_name: str,
    backlog_size: int,
    count_pending: Callable[[], int],
    stack: Stack,
    subjects: list[str],
) -> Iterator[Figure]:
    def iterate_while_pending() -> Iterator[str]:
        for number, subject in enumerate(subjects):
            if number % 10 == 0 and not count_pending():
                return
            yield subject
            time.sleep(_PAUSE_SECONDS)

    start_time = time.monotonic()
    forgets = calls.time_forgets(stack, iterate_while_pending(), warm_up=0)
    name, note = f"One person to `erased` behind {backlog_name}", f"of {len(forgets)} forgets"
    yield Figure(f"{name}, median", forgets.median_ms, "ms")
    yield Figure(f"{name}, p99", forgets.p99_ms, "ms", at_most=100, note=note)
    wait_until_drained(count_pending)
    yield Figure(
        f"Working off the {backlog_name}",
        backlog_size / (time.monotonic() - start_time),
        "records/s",
    )


@contextmanager
def _pause_stores(stack: Stack) -> Iterator[None]:
    """Suspend the store workers, so that the backlog reaches its full size."""
    pids = list_processes(stack.home)
    with ExitStack() as cleanup:
        for name in stack.client.status().stores:
            worker = psutil.Process(pids[name])
            worker.suspend()
            cleanup.callback(worker.resume)
        yield
