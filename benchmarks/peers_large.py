"""Beside the peers, at 200,000 records.

One person, then 100 people, are erased until their bytes are gone: first with a `user:` scope for
each person, then with shared scopes of about 200 records.
"""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.helpers import Bench, Corpus, Figure, Row, check_result, time_call
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT, filter_rows
from benchmarks.products.comparison import SCRUBBING_PEERS, Ratio, run_in_subprocess
from benchmarks.products.product import Product

_RECORDS_PER_SHARED_SCOPE = 200
_REPETITIONS = 3
_MIN_RATIOS = {"own": (25, 5), "shared": (10, 2)}
"""For each scope layout, the targets for one person and for a batch."""


def run(bench: Bench) -> Iterator[Figure]:
    for layout, min_ratios in _MIN_RATIOS.items():
        figures: list[Figure] = []
        for product in ("Efface", *SCRUBBING_PEERS):
            figures += run_in_subprocess(product, bench, _measure_scrubs, layout)
        yield from figures
        for figure, min_ratio in zip(figures, min_ratios, strict=False):
            work = f"{figure.name} at {_get_record_count(bench):,} records"
            ratio = Ratio(work, figure.name, SCRUBBING_PEERS, "with its clean-up", min_ratio)
            yield from ratio.compute_figures(figures)


def _get_record_count(bench: Bench) -> int:
    return bench.select_size(1000, 200_000)


def _measure_scrubs(product: Product, layout: str) -> list[Figure]:
    """Each process generates the same rows from the seed, which is faster than pickling them."""
    bench, corpus = product.bench, Corpus(product.bench.seed)
    record_count = _get_record_count(bench)
    subjects = corpus.generate_subjects(record_count // RECORDS_PER_SUBJECT)
    scope_count = record_count // _RECORDS_PER_SHARED_SCOPE if layout == "shared" else 0
    scopes = [f"team:{name}" for name in corpus.generate_words(scope_count)]
    rows = corpus.generate_rows(subjects, scopes=scopes)
    figures = []
    with product.start():
        product.load(rows)
        _time_scrub(product, [subjects.pop()], rows)  # A warm-up.
        for batch_size in (1, bench.select_size(5, 100)):
            seconds = statistics.median(
                _time_scrub(product, [subjects.pop() for _ in range(batch_size)], rows)
                for _ in range(_REPETITIONS)
            )
            people = "1 person" if batch_size == 1 else f"{batch_size} people"
            name = f"{people} to `scrubbed`, {layout} scopes"
            figures.append(Figure(name, 1000 * seconds, "ms", column=product.name))
        kept_rows = filter_rows(subjects, rows[:200])
        check_result(all(map(product.read, kept_rows)), "the other records to be readable")
    return figures


def _time_scrub(product: Product, subjects: Sequence[str], rows: Sequence[Row]) -> float:
    sample_rows = filter_rows(subjects, rows)[:RECORDS_PER_SUBJECT]
    check_result(all(map(product.read, sample_rows)), "the records to exist before the erasure")
    product.wait_until_idle()
    seconds, _ = time_call(lambda: product.scrub_many(subjects))
    check_result(not any(map(product.read, sample_rows)), "erased records to be gone")
    return seconds
