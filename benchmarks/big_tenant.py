"""Forgetting a large tenant or scope.

Meanwhile, another tenant forgets one person after another, each until `erased`.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, takewhile

import efface
from benchmarks.helpers import Bench, Figure, Stack, calls, check_result, time_call
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT, sort_by_subject

_SCOPE = "org:large"
_PAUSE_SECONDS = 0.1


def run(bench: Bench) -> Iterator[Figure]:
    with bench.start_stack() as stack, efface.connect(stack.home, "other") as other_client:
        other_stack = Stack(stack.home, other_client)
        for kind, record_count, scopes, forget in (
            ("scope", 200_000, [_SCOPE], lambda: stack.client.forget_scope(_SCOPE, timeout=600)),
            ("tenant", 500_000, [], lambda: stack.client.forget_tenant(timeout=600)),
        ):
            subjects = bench.corpus.generate_subjects(
                bench.select_size(500, record_count // RECORDS_PER_SUBJECT)
            )
            for chunk in batched(subjects, 2500, strict=False):
                stack.load_rows(sort_by_subject(bench.corpus.generate_rows(chunk, scopes=scopes)))
            other_subjects = bench.corpus.generate_subjects(bench.select_size(50, 1000))
            other_stack.load_rows(bench.corpus.generate_rows(other_subjects))
            yield from _measure_delay(
                other_stack, other_subjects, forget, kind, len(subjects) * RECORDS_PER_SUBJECT
            )
            stack.wait_until_scrubbed(force=True)


def _measure_delay(
    other_stack: Stack,
    other_subjects: Sequence[str],
    forget: Callable[[], efface.Receipt],
    kind: str,
    record_count: int,
) -> Iterator[Figure]:
    def is_running(_: str) -> bool:
        time.sleep(_PAUSE_SECONDS)
        return not future.done()

    calls.time_forgets(other_stack, other_subjects[:2])
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(time_call, forget)
        timings = calls.time_forgets(
            other_stack, takewhile(is_running, other_subjects[2:]), warm_up=0
        )
        seconds, receipt = future.result()
    check_result(calls.is_expected_receipt(receipt, record_count), f"the {kind} to be erased")
    target = f"{kind} of {record_count:,} records"
    yield Figure(f"A {target} to `erased`", seconds, "s")
    yield Figure(
        f"Another tenant's slowest forget, while a {target} is forgotten",
        timings.max_ms / 1000,
        "s",
        at_most=1,
        note=f"of {len(timings)} forgets",
        is_headline=kind == "tenant",
    )
