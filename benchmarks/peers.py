"""Beside the peers.

Each subject has 20 records in its own `user:` scope, written in a shuffled order with vectors.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure
from benchmarks.products.comparison import compare_products


def run(bench: Bench) -> Iterator[Figure]:
    rows = bench.corpus.generate_rows(bench.corpus.generate_subjects(bench.select_size(20, 1000)))
    yield from compare_products(
        bench, rows, "own", budget_seconds=1.5, mem0_subject_count=bench.select_size(10, 50)
    )
