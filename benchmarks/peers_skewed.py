"""Beside the peers, with skewed scope sizes.

The nth of 250 shared scopes has 1/n as many records as the largest.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure
from benchmarks.products.comparison import compare_products


def run(bench: Bench) -> Iterator[Figure]:
    corpus, count = bench.corpus, bench.select_size(20, 250)
    names = corpus.generate_words(count)
    scopes = [f"team:{names[rank]}" for rank in corpus.draw_zipf(count, 100 * count)]
    rows = corpus.generate_rows(corpus.generate_subjects(count), scopes=scopes)
    yield from compare_products(bench, rows, "skewed", budget_seconds=0.5)
