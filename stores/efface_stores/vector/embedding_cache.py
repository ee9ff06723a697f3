"""The embedding cache: exact cosine search with FAISS.

A row's payload is its vector as it was given, so that a residue scan can find those bytes.
"""

import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from efface_stores.protocol import Entry, StoreCorrupt, StoreError
from efface_stores.segments import released
from efface_stores.segments.reader import Generations, SegmentReader, select_top_hits
from efface_stores.segments.segment import SegmentData, SegmentFormat
from efface_stores.segments.store import SegmentStore, check_kind

# Read when the libraries load. Thread pools only slow such small jobs, and hang after a fork.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import faiss

_CACHE_BYTES = 160_000_000
_SEGMENT_OVERHEAD = 500
_CONVERSION_SCOPE_COUNT = 1000
_CONVERSION_BATCH_BYTES = 8 << 20

type Vectors = NDArray[np.float32]


class EmbeddingCache(SegmentStore):
    """Opening it converts any segments of release 0.1.0 in `directory`."""

    def __init__(self, directory: Path, dimension: int) -> None:
        super().__init__(directory, _VectorFormat(dimension))
        released.remove_released_scopes(directory, [])
        batch_size = _CONVERSION_BATCH_BYTES // (4 * dimension + _SEGMENT_OVERHEAD)
        all_scopes = released.list_released_scopes(directory)
        for scopes in batched(all_scopes, _CONVERSION_SCOPE_COUNT, strict=False):
            entries = _read_released_entries(directory, scopes, self._format.kind)
            for batch in batched(entries, batch_size, strict=False):
                self.add(batch)
            released.remove_released_scopes(directory, scopes)


class VectorSearch:
    """A thread-safe reader, which may run concurrently with a writer in another process."""

    def __init__(self, directory: Path, dimension: int) -> None:
        self._format = _VectorFormat(dimension)
        self._reader = SegmentReader(
            directory, lambda segments: _Index(self._format, segments), _CACHE_BYTES
        )
        self.release_removed = self._reader.release_removed

    def search(
        self,
        scopes: int | Collection[int],
        vector: bytes,
        limit: int,
        after: tuple[int, float] | None = None,
    ) -> list[tuple[int, float]]:
        """Return up to `limit` generations of `scopes`, one or several, by descending cosine.

        A zero vector scores 0. `after` is the last hit of the previous page.
        """
        query = self._format.decode_vectors([vector]).astype(np.float64)
        if limit < 1:
            return []
        unit_query = (query / (math.sqrt(np.vdot(query, query)) or 1)).astype(np.float32)
        faiss.omp_set_num_threads(1)  # The setting belongs to the calling thread.

        def create_visitor(kind: str) -> Callable[[_Index], tuple[Generations, Vectors]]:
            check_kind(kind, self._format.kind)
            return lambda index: index.find_nearest(unit_query, None if after else limit)

        if not (results := self._reader.visit_segments(scopes, create_visitor)):
            return []
        generations, scores = (
            results[0] if len(results) == 1 else map(np.concatenate, zip(*results, strict=True))
        )
        return select_top_hits(generations, scores, limit, after)


class _VectorFormat(SegmentFormat):
    tier_weights = 32, 512
    max_weight = 2048
    bytes_per_weight = 2048

    def __init__(self, dimension: int) -> None:
        self.kind = f"vectors of {dimension} dimensions"
        self.dimension = dimension

    def decode_vectors(self, payloads: Sequence[bytes]) -> Vectors:
        if set(map(len, payloads)) - {4 * self.dimension}:
            raise StoreError(f"a vector does not have {self.dimension} dimensions")
        vectors = np.frombuffer(b"".join(payloads), "<f4").reshape(-1, self.dimension)
        if not np.isfinite(vectors).all():
            raise StoreError("a vector holds NaN or infinity")
        return vectors

    def encode_entries(self, entries: Sequence[Entry]) -> list[bytes]:
        payloads = [entry.vector or b"" for entry in entries]
        self.decode_vectors(payloads)
        return payloads


class _Index:
    """The live vectors of some segments, scaled to unit length."""

    def __init__(self, vector_format: _VectorFormat, segments: list[SegmentData]) -> None:
        rows = [row for data in segments for row in vector_format.decode_rows(data)]
        generations, payloads = zip(*rows, strict=True)
        self._generations = np.array(generations, np.int64)
        self._vectors = np.frombuffer(bytearray().join(payloads), "<f4").reshape(len(rows), -1)
        _normalise_vectors(self._vectors)
        self.size = _SEGMENT_OVERHEAD * (len(segments) + 1) + self._vectors.nbytes + 8 * len(rows)

    def find_nearest(self, query: Vectors, limit: int | None) -> tuple[Generations, Vectors]:
        """Return at least the `limit` nearest rows and all that tie with them, or all for None."""
        row_count = len(self._generations)
        result_count = row_count if limit is None else min(limit + 1, row_count)
        scores, rows = faiss.knn(query, self._vectors, result_count, faiss.METRIC_INNER_PRODUCT)
        cosines = np.maximum(np.minimum(scores[0], 1), -1)
        if result_count < row_count and cosines[-1] == cosines[-2]:
            return self.find_nearest(query, None)
        return self._generations[rows[0]], cosines


def _read_released_entries(directory: Path, scopes: Sequence[int], kind: str) -> Iterator[Entry]:
    """Skip what is damaged: the reconciliation that follows a conversion indexes it again."""
    for scope in scopes:
        with suppress(StoreCorrupt):
            for rows, body in released.read_released_segments(directory, scope, kind):
                id_map: Any = faiss.deserialize_index(np.frombuffer(body, np.uint8))
                vectors = id_map.index.reconstruct_n(0, id_map.ntotal)
                for generation, row in rows.items():
                    yield Entry(generation, scope, "", "", vectors[row].tobytes())


def _normalise_vectors(vectors: Vectors) -> None:
    # In double precision, since the square of a float32 can overflow or underflow.
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    vectors /= np.where(norms > 0, norms, 1)[:, np.newaxis]
