"""BM25's collection statistics. Clients import this module, so it loads no search library."""

from collections import Counter
from collections.abc import Sequence

import msgspec


class TermStatistics(msgspec.Struct, array_like=True):
    """The statistics of the live entries of some scopes, for one query."""

    entry_count: int
    total_length: int
    entry_counts_by_term: dict[bytes, int]
    """How many entries have each term of the query. A term that none has is omitted."""


def merge_statistics(parts: Sequence[TermStatistics]) -> TermStatistics:
    """Return the statistics of the union of the disjoint scopes that `parts` describe."""
    entry_counts_by_term = Counter[bytes]()
    for part in parts:
        entry_counts_by_term.update(part.entry_counts_by_term)
    return TermStatistics(
        sum(part.entry_count for part in parts),
        sum(part.total_length for part in parts),
        dict(entry_counts_by_term),
    )
