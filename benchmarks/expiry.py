"""The TTL sweep.

Records that expire at one moment, until every store has purged them. No client starts the sweep,
so it is the same for every interface.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure, calls, check_result, time_call
from benchmarks.helpers.corpus import sort_by_subject
from benchmarks.helpers.expiry import (
    TTL_SECONDS,
    count_pending_purges,
    expire_all,
    wait_until_drained,
)


def run(bench: Bench) -> Iterator[Figure]:
    corpus = bench.corpus
    with bench.start_stack() as stack:
        stack.load_rows(kept_rows := corpus.generate_rows(corpus.generate_subjects(2)))
        for subject_count in bench.select_size((1, 5), (5, 100, 1000)):
            rows = sort_by_subject(corpus.generate_rows(corpus.generate_subjects(subject_count)))
            stack.load_rows(row | {"ttl": TTL_SECONDS} for row in rows)
            expire_all(stack)
            seconds, _ = time_call(lambda: wait_until_drained(lambda: count_pending_purges(stack)))
            check_result(not stack.client.audit().findings, "no store to hold an expired record")
            calls.time_searches(stack, kept_rows)
            column = f"{len(rows):,} records"
            yield Figure("From expiry to purged everywhere", seconds, "s", column=column)
            yield Figure("Sweeping", len(rows) / seconds, "records/s", column=column)
