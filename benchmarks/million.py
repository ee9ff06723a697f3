"""Growing to 1,000,000 records.

One stack is measured at the usual size, at ten times that, and at a million. Most people's records
are loaded together, to save time. The records of forgotten subjects are spread over the whole load.
"""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.helpers import (
    Bench,
    Corpus,
    Figure,
    Row,
    Stack,
    calls,
    check_result,
    sample_latency,
    time_call,
)
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT, build_query, sort_by_subject
from benchmarks.helpers.memory import PeakMemory

_SCRUB_COUNT = 9
_LOAD_BUDGET_SECONDS = 420


@dataclass
class _Cohort:
    """New subjects. Only a sample of their rows stays in memory."""

    corpus: Corpus
    subjects: list[str]
    forget_count: int
    kept_rows: list[Row] = field(default_factory=list)
    neighbour_rows: list[Row] = field(default_factory=list)
    """Rows that were written right after those of `busy_scrub_subjects`."""

    def __post_init__(self) -> None:
        people = iter(self.subjects)
        self.idle_scrub_subjects, self.busy_scrub_subjects, self.to_forget = (
            list(itertools.islice(people, count))
            for count in (_SCRUB_COUNT, _SCRUB_COUNT, self.forget_count)
        )
        self._kept_subjects = list(people)

    def load_into(self, stack: Stack) -> tuple[int, float]:
        """Return the record count and the seconds. Past the budget, it skips the kept subjects."""
        record_count, seconds = 0, 0.0
        for part in range(RECORDS_PER_SUBJECT):
            kept_subjects = (
                self._kept_subjects[part::RECORDS_PER_SUBJECT]
                if seconds < _LOAD_BUDGET_SECONDS
                else []
            )
            other_rows = sort_by_subject(self.corpus.generate_rows(kept_subjects))
            self.kept_rows += map(_copy_row, self.corpus.shuffle(other_rows)[:15])
            self.neighbour_rows += map(_copy_row, other_rows[:1])
            rows = [
                *self.corpus.generate_rows(
                    self.to_forget + self.idle_scrub_subjects, per_subject=1
                ),
                *self.corpus.generate_rows(self.busy_scrub_subjects, per_subject=1),
                *other_rows,
            ]
            seconds += stack.load_rows(rows)
            record_count += len(rows)
        return record_count, seconds


def _copy_row(row: Row) -> Row:
    """Copy the vector, since as a view it would keep its whole batch in memory."""
    return row | {"vector": row["vector"].copy()}


def run(bench: Bench) -> Iterator[Figure]:
    sizes = bench.select_size((800, 1600, 2400), (20_000, 200_000, 1_000_000))
    stored_count = 0
    medians_ms: dict[str, list[float]] = {"erased": [], "scrubbed": []}
    with bench.start_stack() as stack, PeakMemory(stack.home) as memory:
        for size in sizes:
            subjects = bench.corpus.generate_subjects((size - stored_count) // RECORDS_PER_SUBJECT)
            cohort = _Cohort(bench.corpus, subjects, forget_count=bench.select_size(4, 200))
            is_last = size == sizes[-1]

            loaded_count, seconds = cohort.load_into(stack)
            stored_count += loaded_count
            column = f"{stored_count:,} records"
            yield Figure(
                "Load until searchable", loaded_count / seconds, "records/s", column=column
            )
            if stored_count < size:
                note = f"the load was cut short after {_LOAD_BUDGET_SECONDS} s"
                yield Figure(
                    "Size", stored_count, "records", at_least=size, column=column, note=note
                )
            kept_rows = bench.corpus.shuffle(cohort.kept_rows)[:300]
            yield Figure(
                "A read, median", calls.time_reads(stack, kept_rows).median_ms, "ms", column=column
            )
            search_ms = calls.time_searches(stack, kept_rows).median_ms
            yield Figure("Hybrid search, top 10, median", search_ms, "ms", column=column)
            hits = stack.client.search(kept_rows[0]["scope"], build_query(kept_rows[0]))
            check_result(hits, "a search by text alone, which brings the model into memory")

            scrub_ms = calls.time_scrubs(stack, cohort.idle_scrub_subjects).median_ms
            medians_ms["scrubbed"].append(scrub_ms)
            yield Figure("One person to `scrubbed`, median", scrub_ms, "ms", column=column)
            for call, stall_ms in _measure_stalls(stack, cohort).items():
                yield Figure(f"Longest {call} during scrubs", stall_ms, "ms", 100, column=column)

            forgets = calls.time_forgets(stack, cohort.to_forget)
            medians_ms["erased"].append(forgets.median_ms)
            name = "One person to `erased`"
            yield Figure(f"{name}, median", forgets.median_ms, "ms", column=column)
            yield Figure(f"{name}, p99", forgets.p99_ms, "ms", column=column)
            seconds, _ = time_call(lambda: stack.wait_until_scrubbed(force=True))
            yield Figure("Then all of those to `scrubbed`", seconds, "s", column=column)

            limit = 1500 if is_last else None
            name = "Peak memory, Postgres aside"
            yield Figure(name, memory.megabytes, "MB", limit, column=column)
            stored_count -= RECORDS_PER_SUBJECT * (2 * _SCRUB_COUNT + cohort.forget_count)

        for stage, (first_ms, *_, last_ms) in medians_ms.items():
            yield Figure(
                f"One person to `{stage}` at {column}",
                last_ms / first_ms,
                "times as long",
                at_most=1.5,
                baseline=f"{sizes[0]:,} records",
                is_headline=True,
            )
        status_timings = sample_latency(
            stack.run_command, ["status"] * 3, lambda _, status: status["stores"]
        )
        yield Figure("`efface status`", status_timings.median_ms, "ms", at_most=400)
        stack.run_command("down")
        seconds, _ = time_call(lambda: stack.run_command("up"))
        calls.time_searches(stack, kept_rows[:5])
        yield Figure("`efface up` on this home", seconds, "s", at_most=5)
        seconds, audit = time_call(stack.client.audit)
        check_result(not audit.findings, "a clean audit")
        yield Figure("An audit", seconds, "s")
        name = "Peak memory with that audit"
        yield Figure(name, memory.megabytes, "MB", at_most=1500, note=memory.breakdown)


def _measure_stalls(stack: Stack, cohort: _Cohort) -> dict[str, float]:
    """Return the longest read and write, in ms, while scrubs run."""
    for subject in cohort.busy_scrub_subjects:  # These keys neighbour those of the new writes.
        stack.load_rows(cohort.corpus.generate_rows([subject], per_subject=1))
    new_row = cohort.corpus.generate_rows(cohort.corpus.generate_subjects(1), per_subject=1)[0]
    stop_event = threading.Event()

    def iterate_until_stopped(rows: Iterator[Row]) -> Iterator[Row]:
        return itertools.takewhile(lambda _: not stop_event.is_set(), rows)

    with ThreadPoolExecutor() as threads:
        reads = threads.submit(
            calls.time_reads, stack, iterate_until_stopped(itertools.cycle(cohort.neighbour_rows))
        )
        writes = threads.submit(
            sample_latency,
            lambda row: stack.client.write(**row),
            iterate_until_stopped(new_row | {"key": str(number)} for number in itertools.count()),
            lambda _, generation: generation > 0,
        )
        try:
            calls.time_scrubs(stack, cohort.busy_scrub_subjects, RECORDS_PER_SUBJECT + 1)
        finally:
            stop_event.set()
    stack.client.forget_scope(new_row["scope"], wait="scrubbed", timeout=600)
    return {"read": reads.result().max_ms, "write": writes.result().max_ms}
