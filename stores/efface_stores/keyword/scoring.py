"""BM25 scores of the entries that match a query."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from math import fsum, log
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from efface_stores.keyword.statistics import TermStatistics
from efface_stores.keyword.whoosh_terms import bm25
from efface_stores.segments.reader import Generations, select_top_hits

_B, _K1 = 0.75, 1.2
_NO_ROWS = np.empty(0, np.int64)

type PackedRows = bytes
"""The row (uint16) of each occurrence of a term in one segment, in ascending order."""


class SegmentMatches(NamedTuple):
    generations: Generations
    lengths: NDArray[np.int64]
    postings: dict[bytes, PackedRows]


class QueryMatches:
    """The postings of a query's terms. `statistics` cover only live entries, not purged ones.

    All terms share one set of arrays, since in a small scope each NumPy call costs more than its
    elements do.
    """

    def __init__(self, segments: Sequence[SegmentMatches], exact_terms: set[bytes]) -> None:
        self._segments = segments
        self._exact_terms = exact_terms
        self._lengths = np.concatenate([segment.lengths for segment in segments] or [_NO_ROWS])
        postings_by_term = defaultdict[bytes, list[tuple[int, PackedRows]]](list)
        row_count = 0
        for segment in segments:
            for term, packed in segment.postings.items():
                postings_by_term[term].append((row_count, packed))
            row_count += len(segment.lengths)
        terms = sorted(postings_by_term)
        self.statistics = TermStatistics(row_count, int(self._lengths.sum()), {})
        if terms:
            self._rows, self._frequencies, match_counts = _count_occurrences(
                [postings_by_term[term] for term in terms]
            )
            self.statistics.entry_counts_by_term = dict(zip(terms, match_counts, strict=True))

    def rank_hits(
        self,
        limit: int,
        after: tuple[int, float] | None = None,
        statistics: TermStatistics | None = None,
    ) -> list[tuple[int, float]]:
        """Return up to `limit` generations by descending score, following the hit `after`.

        The score is BM25, and each exact term adds the highest score that BM25 could give. Calls
        with the same `statistics` give comparable scores, on any instance and at any time.
        """
        statistics, match_counts = (
            statistics or self.statistics,
            self.statistics.entry_counts_by_term,
        )
        if not (limit > 0 and match_counts and statistics.entry_counts_by_term):
            return []
        # Unlike Whoosh's own, this weight approaches zero for a word that every entry has.
        idfs = {
            term: log(1 + (statistics.entry_count - match_count + 0.5) / (match_count + 0.5))
            for term, match_count in statistics.entry_counts_by_term.items()
        }

        def repeat_for_rows(term_values: list[float]) -> NDArray[np.float64]:
            return np.array(term_values).repeat(list(match_counts.values()))

        weights = bm25(
            repeat_for_rows([idfs.get(term, 0.0) for term in match_counts]),
            *(self._frequencies, self._lengths[self._rows]),
            *(statistics.total_length / statistics.entry_count, _B, _K1),
        )
        if exact_terms := self._exact_terms & idfs.keys():
            max_score = fsum(idfs.values()) * (_K1 + 1)
            weights += repeat_for_rows([max_score * (term in exact_terms) for term in match_counts])
        scores: NDArray[Any] = np.bincount(self._rows, weights)
        [hits] = (scores > 0).nonzero()
        generations = np.concatenate([segment.generations for segment in self._segments])
        return select_top_hits(generations[hits], scores[hits], limit, after)


def _count_occurrences(
    term_postings: list[list[tuple[int, PackedRows]]],
) -> tuple[NDArray[np.int64], NDArray[np.int64], list[int]]:
    """Return the rows that have each term in turn, its frequency in each, and their counts.

    `term_postings` has, for each term, the first row and the postings of each segment that has it.
    """
    first_rows, packed_rows = zip(*chain.from_iterable(term_postings), strict=True)
    rows = np.array(first_rows).repeat([len(packed) // 2 for packed in packed_rows])
    rows += np.frombuffer(b"".join(packed_rows), np.uint16)
    term_sizes = (sum(len(packed) for _, packed in postings) // 2 for postings in term_postings)
    term_starts = np.array([0, *accumulate(term_sizes)])
    is_boundary = np.empty(len(rows) + 1, np.bool)
    np.not_equal(rows[1:], rows[:-1], out=is_boundary[1:-1])
    is_boundary[term_starts] = True
    [boundaries] = is_boundary.nonzero()
    match_counts = [
        end - start for start, end in pairwise(boundaries.searchsorted(term_starts).tolist())
    ]
    return rows[boundaries[:-1]], boundaries[1:] - boundaries[:-1], match_counts
