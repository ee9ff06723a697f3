"""One scope of 100,000 records.

Each person's 20 records are scattered through it.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure, calls, check_result, time_call
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT, filter_rows

_SCOPE = "org:everyone"


def run(bench: Bench) -> Iterator[Figure]:
    corpus, count = bench.corpus, bench.select_size(5, 100)
    own_scope_subjects, subjects = (
        corpus.generate_subjects(count),
        corpus.generate_subjects(bench.select_size(30, 5000)),
    )
    to_scrub, to_forget, remaining_subjects = (
        subjects[:3],
        subjects[3 : 3 + count],
        subjects[3 + count :],
    )
    rows = corpus.generate_rows(subjects, scopes=[_SCOPE])
    with bench.start_stack() as stack:
        stack.load_rows(corpus.generate_rows(own_scope_subjects))
        baseline_ms = calls.time_forgets(stack, own_scope_subjects).median_ms
        yield Figure("One person in a scope of their own to `erased`, median", baseline_ms, "ms")

        yield Figure("Load until searchable", len(rows) / stack.load_rows(rows), "records/s")
        kept_rows = filter_rows(remaining_subjects, rows)[:100]
        for mode in ("keyword", "vector", "hybrid"):
            searches = calls.time_searches(stack, kept_rows, mode)
            yield Figure(f"{mode.capitalize()} search, top 10, median", searches.median_ms, "ms")

        scrubs = calls.time_scrubs(stack, to_scrub)
        yield Figure("One person to `scrubbed`, median", scrubs.median_ms, "ms")
        forgets = calls.time_forgets(stack, to_forget)
        name = "One person to `erased`"
        yield Figure(
            f"{name}, median", forgets.median_ms, "ms", 2 * baseline_ms, basis="2x on their own"
        )
        yield Figure(f"{name}, p99", forgets.p99_ms, "ms")

        seconds, receipt = time_call(lambda: stack.client.forget_scope(_SCOPE, timeout=600))
        check_result(
            calls.is_expected_receipt(receipt, RECORDS_PER_SUBJECT * len(remaining_subjects)),
            "the rest of the scope to be erased",
        )
        yield Figure("The whole scope to `erased`", seconds, "s")
