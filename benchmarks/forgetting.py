"""One forget.

Among 20,000 records, sequential calls, compared with a cascade's lower bound.
"""

from collections.abc import Iterator
from unittest.mock import patch

import psycopg

from benchmarks.helpers import Bench, Figure, Stack, Timings, calls, check_result, sample_latency
from benchmarks.helpers.corpus import filter_rows
from benchmarks.helpers.round_trip import time_bare_round_trips


def run(bench: Bench) -> Iterator[Figure]:
    count = bench.select_size(5, 300)
    subjects = bench.corpus.generate_subjects(bench.select_size(20, 1000))
    rows = bench.corpus.generate_rows(subjects)
    to_scrub, to_forget, remaining_subjects = (
        subjects[:5],
        subjects[5 : 5 + count],
        subjects[5 + count :],
    )
    with bench.start_stack() as stack:
        stack.load_rows(rows)
        scrubs = calls.time_scrubs(stack, to_scrub)
        yield Figure("One person to `scrubbed`, median", scrubs.median_ms, "ms", at_most=1000)
        yield Figure("One person to `scrubbed`, slowest of 5", scrubs.max_ms, "ms")

        baseline = time_bare_round_trips(stack, count)
        yield Figure("A bare commit, three Celery tasks and three acks", baseline.median_ms, "ms")
        yield from _report_latency("One person", calls.time_forgets(stack, to_forget), baseline)
        stack.wait_until_scrubbed(force=True)
        key_forgets = sample_latency(
            lambda row: stack.client.forget(row["scope"], row["key"]),
            filter_rows(remaining_subjects, rows)[:count],
            lambda _, receipt: calls.is_expected_receipt(receipt, 1),
        )
        yield from _report_latency("One key", key_forgets, baseline)
        stack.wait_until_scrubbed(force=True)
        yield from _measure_replays(stack, to_forget)


def _report_latency(label: str, forgets: Timings, baseline: Timings) -> Iterator[Figure]:
    name, median = f"{label} to `erased`", forgets.median_ms
    yield Figure(f"{name}, median", median, "ms", 2.3 * baseline.median_ms, basis="2.3x bare")
    yield Figure(f"{name}, p99", forgets.p99_ms, "ms", 3 * median, basis="3x the median")


def _measure_replays(stack: Stack, forgotten_subjects: list[str]) -> Iterator[Figure]:
    def time_replays() -> Timings:
        return sample_latency(
            stack.client.forget_subject, forgotten_subjects, lambda _, receipt: receipt.replayed
        )

    yield Figure("A replayed forget, median", time_replays().median_ms, "ms")
    execute = psycopg.Cursor.execute
    with patch.object(psycopg.Cursor, "execute", autospec=True, side_effect=execute) as queries:
        time_replays()
    check_result(queries.call_count, "the client's queries to be counted")
    yield Figure(
        "A replayed forget", queries.call_count / len(forgotten_subjects), "query", at_most=1
    )
