"""Beside the peers, in shared scopes.

Each subject's 20 records are spread over 25 scopes of about 200 records.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure
from benchmarks.products.comparison import compare_products


def run(bench: Bench) -> Iterator[Figure]:
    scopes = [f"team:{name}" for name in bench.corpus.generate_words(25)]
    rows = bench.corpus.generate_rows(
        bench.corpus.generate_subjects(bench.select_size(20, 250)), scopes=scopes
    )
    yield from compare_products(bench, rows, "shared", budget_seconds=0.5)
