"""Reads an index while another process writes it, and takes no lock that the writer waits for.

The writer commits to the catalog before it overwrites anything. So if a segment fails verification,
either its scope has changed in the catalog and the read is retried, or the segment is damaged.
"""

import threading
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from efface_stores.protocol import StoreCorrupt, StoreError
from efface_stores.segments.catalog import Catalog, CatalogCorrupt, IndexState
from efface_stores.segments.files import DataFiles
from efface_stores.segments.released import list_released_scopes
from efface_stores.segments.scope_cache import ScopeCache
from efface_stores.segments.segment import Segment, SegmentData, decode_segments, read_segment

type Generations = NDArray[np.int64]
type _Group = tuple[Segment, ...]
"""Segments that are parsed and cached together: a scope's buffer segments, or one other."""

_SCOPES_PER_EVICTION = 1000


class IndexRebuilding(StoreError):
    def __init__(self) -> None:
        super().__init__("the index is being converted or rebuilt by its worker")


class Parsed(Protocol):
    size: int
    """An estimate of its maximum memory use, in bytes."""


class SegmentReader[Index: Parsed]:
    """Thread-safe. It caches the results of `parse`, and keeps no file open or mapped."""

    def __init__(
        self, directory: Path, parse: Callable[[list[SegmentData]], Index], cache_bytes: int
    ) -> None:
        self._directory = directory
        self._parse = parse
        self._cache = ScopeCache[Index](cache_bytes)
        self._catalog = Catalog(directory)
        self._catalog_lock = threading.Lock()
        self._unchecked_scopes: list[int] = []

    def release_removed(self) -> None:
        """Evict the changed segments of some more cached scopes. Call it often, from one thread."""
        scopes = self._unchecked_scopes or self._cache.list_scopes()
        self._unchecked_scopes = scopes[_SCOPES_PER_EVICTION:]
        if not (scopes := scopes[:_SCOPES_PER_EVICTION]):
            return
        try:
            _, values = self._read_catalog(scopes)
        except CatalogCorrupt, IndexRebuilding:
            values = dict.fromkeys(scopes, b"")
        for scope, value in values.items():
            self._cache.retain_keys(scope, _group_segments(value), used=False)

    def visit_segments[T](
        self, scopes: int | Collection[int], create_visitor: Callable[[str], Callable[[Index], T]]
    ) -> list[T]:
        """Return a visitor's result for each parsed segment that `scopes` had at one moment.

        `create_visitor` takes the index's kind. A retry keeps the results of unchanged segments,
        so a search of a large scope finishes however busy the writer is.
        """
        scopes = [scopes] if isinstance(scopes, int) else scopes
        results: dict[_Group, T] = {}
        state, values = self._read_catalog(scopes)
        if not any(values.values()):
            return []
        visit = create_visitor(state.kind)
        while True:
            try:
                return self._visit_groups(values, visit, results)
            except StoreCorrupt as error:
                previous_kind, previous_value = state.kind, values[error.scope]
                state, values = self._read_catalog(scopes)
                if values[error.scope] == previous_value:
                    raise
                if state.kind != previous_kind:
                    raise IndexRebuilding from None

    def _visit_groups[T](
        self, values: dict[int, bytes], visit: Callable[[Index], T], results: dict[_Group, T]
    ) -> list[T]:
        all_groups = []
        with closing(DataFiles(self._directory)) as files:
            for scope, value in values.items():
                all_groups += (groups := _group_segments(value))
                self._cache.retain_keys(scope, groups)
                for group in groups:
                    if group in results:
                        continue
                    if (index := self._cache.get(scope, group)) is None:
                        index = self._parse([read_segment(files, scope, item) for item in group])
                        self._cache.add(scope, group, index, index.size)
                    results[group] = visit(index)
        return [results[group] for group in all_groups]

    def _read_catalog(self, scopes: Collection[int]) -> tuple[IndexState, dict[int, bytes]]:
        with self._catalog_lock:
            try:
                self._catalog.read_changes()
            except FileNotFoundError:
                self._catalog = Catalog(self._directory)
                if list_released_scopes(self._directory):
                    raise IndexRebuilding from None
            if self._catalog.state.needs_reconciliation:
                raise IndexRebuilding
            get_value = self._catalog.scopes.get_value
            return self._catalog.state, {scope: get_value(scope) for scope in scopes}


def _group_segments(value: bytes) -> list[_Group]:
    segments = decode_segments(value)
    groups: list[_Group] = [(segment,) for segment in segments if not segment.is_buffer]
    if len(groups) < len(segments):
        groups.append(tuple(segment for segment in segments if segment.is_buffer))
    return groups


def select_top_hits(
    generations: Generations,
    scores: NDArray[np.floating],
    limit: int,
    after: tuple[int, float] | None = None,
) -> list[tuple[int, float]]:
    """Return `limit` hits by descending score, and by descending generation among equals.

    With `after`, a hit of an earlier call, they are the ones that follow it in that order.
    """
    if after:
        is_later = (scores < after[1]) | ((scores == after[1]) & (generations < after[0]))
        generations, scores = generations[is_later], scores[is_later]
    if len(scores) > limit:
        is_candidate = scores >= np.partition(scores, -limit)[-limit]
        generations, scores = generations[is_candidate], scores[is_candidate]
    order = np.lexsort((generations, scores))[::-1][:limit]
    return list(zip(generations[order].tolist(), scores[order].tolist(), strict=True))
