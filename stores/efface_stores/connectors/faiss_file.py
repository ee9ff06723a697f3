"""A connector for the application's FAISS index file, which a purge replaces atomically."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from efface_stores.connectors.ownership import copy_file_ownership, require_owner
from efface_stores.protocol import Connector, ExportedEntry, Purged, Selection, StoreError
from efface_stores.segments.files import sync_path

type Ids = NDArray[np.int64]

_PAGE_SIZE = 10_000
_SUPPORTED_TYPES_HINT = "Use IndexIDMap2 over a flat index, or an IVF index with its own ids"
# Subclasses are excluded: some, such as IndexFlatL2Panorama, keep a removed vector's bytes.
_FLAT_TYPES = {"IndexFlat", "IndexFlatL2", "IndexFlatIP"}
_QUANTISER_TYPES = {"IndexScalarQuantizer", "IndexPQ"}
_IVF_TYPES = {"IndexIVFFlat", "IndexIVFScalarQuantizer", "IndexIVFPQ"}


@dataclass
class FaissFile(Connector):
    path: Path
    scrub: bool = True
    """The file that a purge writes has no trace of a vector, unless the index was trained."""

    def __post_init__(self) -> None:
        self._validated_version: tuple[int, int, int] | None = None

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        if _get_file_version(self._stat_file()) != self._validated_version:
            self._read_index()
        require_owner(self.path)

    def count(self, selection: Selection) -> int:
        return len(_select_ids(self._read_index()[1], selection))

    def purge(self, selection: Selection) -> Purged:
        with self._lock_file():
            self._temp_path.unlink(missing_ok=True)  # A crash may have left old vectors.
            original_stat = self._stat_file()
            index, ids = self._read_index()
            matches = _select_ids(ids, selection)
            if len(matches):
                index.remove_ids(np.unique(matches))
                self._replace_file(index, ids[~np.isin(ids, matches)], original_stat)
        return {str(id): count for id, count in Counter(matches.tolist()).items()}

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        index, ids = self._read_index()
        positions = np.flatnonzero(np.isin(ids, _select_ids(ids, selection))).tolist()
        for position, vector in zip(positions, _reconstruct_vectors(index, positions), strict=True):
            yield ExportedEntry(None, {"id": int(ids[position]), "vector": vector.tolist()})

    def iter_ids(self) -> Iterator[list[str]]:
        ids = self._read_index()[1]
        for start in range(0, len(ids), _PAGE_SIZE):
            yield list(map(str, ids[start : start + _PAGE_SIZE].tolist()))

    @property
    def _resolved_path(self) -> Path:
        return self.path.resolve()

    @property
    def _temp_path(self) -> Path:
        return self._resolved_path.with_name(f".{self._resolved_path.name}.efface")

    def _stat_file(self) -> os.stat_result:
        try:
            return self._resolved_path.stat()
        except OSError as error:
            raise StoreError(f"{self.path} cannot be read: {error.strerror}") from None

    def _read_index(self) -> tuple[Any, Ids]:
        version = _get_file_version(self._stat_file())
        try:
            index = faiss.read_index(str(self._resolved_path))
        except RuntimeError:
            raise StoreError(
                f"{self.path} is not a FAISS index of floats, or is being written"
            ) from None
        ids = self._list_ids(index)
        self._validated_version = version
        return index, ids

    def _list_ids(self, index: Any) -> Ids:
        """Return the ids in `index`. Raise StoreError if its type does not support safe removal."""
        if type(index) in (faiss.IndexIDMap, faiss.IndexIDMap2):
            inner = faiss.downcast_index(index.index)
            if isinstance(inner, faiss.IndexIVF):
                raise _make_unsupported_error(
                    inner, "under an id map returns wrong ids after a removal"
                )
            if type(inner).__name__ not in _FLAT_TYPES | _QUANTISER_TYPES:
                raise _make_unsupported_error(inner, "cannot remove vectors safely")
            is_trained = type(inner).__name__ not in _FLAT_TYPES
            ids: Ids = faiss.vector_to_array(index.id_map)
        elif isinstance(index, faiss.IndexIVF):
            is_trained, ids = True, _list_ivf_ids(index)
        elif isinstance(index, faiss.IndexFlatCodes):
            raise _make_unsupported_error(
                index, "has no ids, and a removal renumbers the other vectors"
            )
        else:
            raise _make_unsupported_error(index, "cannot remove vectors safely")
        if is_trained and self.scrub:
            raise StoreError(
                "the index was trained, and what it learnt can keep a vector's bytes. Connect it "
                "with scrub = false, which its certificates will state"
            )
        return ids

    def _replace_file(self, index: Any, kept_ids: Ids, original_stat: os.stat_result) -> None:
        """Write and verify a temporary file: FAISS overwrites a path in place, and can fail
        silently.
        """
        if original_stat.st_nlink > 1:
            raise StoreError(f"{self.path} has another hard link, which would keep the vectors")
        try:
            with self._temp_path.open("xb") as temp_file:
                copy_file_ownership(self._temp_path, original_stat)
                writer = faiss.PyCallbackIOWriter(temp_file.write)  # type: ignore[attr-defined]
                faiss.write_index(index, writer)
                temp_file.flush()
                os.fsync(temp_file.fileno())
            # mmap avoids loading the vectors again. No other process can truncate this file.
            written = faiss.read_index(str(self._temp_path), faiss.IO_FLAG_MMAP_IFC)
            if not np.array_equal(np.sort(self._list_ids(written)), np.sort(kept_ids)):
                raise StoreError("the new file does not hold just the other vectors")
            if _get_file_version(self._stat_file()) != _get_file_version(original_stat):
                raise StoreError("the application rewrote the file during the purge")
            self._temp_path.replace(self._resolved_path)
        finally:
            self._temp_path.unlink(missing_ok=True)
        sync_path(str(self._resolved_path.parent))

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Hold `<path>.lock`, which the application must hold from its read until its write."""
        index_stat = self._stat_file()
        path = self._resolved_path.with_name(f"{self._resolved_path.name}.lock")
        is_new = not path.exists()
        with path.open("a") as lock:
            if is_new:
                copy_file_ownership(path, index_stat)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"the application holds {path.name}") from None
            yield


def _list_ivf_ids(index: Any) -> Ids:
    if isinstance(index, faiss.IndexIVFFlatDedup):  # type: ignore[attr-defined]
        raise _make_unsupported_error(index, "keeps ids outside its lists")
    if type(index).__name__ not in _IVF_TYPES:
        raise _make_unsupported_error(index, "cannot remove vectors safely")
    lists = faiss.downcast_InvertedLists(index.invlists)
    if type(lists) is not faiss.ArrayInvertedLists:
        raise _make_unsupported_error(
            index, "with lists of this kind cannot be rewritten as one file"
        )
    if index.direct_map.type == faiss.DirectMap.Array:  # type: ignore[attr-defined]
        raise _make_unsupported_error(
            index, "with an array for its direct map cannot remove vectors"
        )
    sizes = ((list_index, lists.list_size(list_index)) for list_index in range(index.nlist))
    parts = [
        faiss.rev_swig_ptr(lists.get_ids(list_index), size) for list_index, size in sizes if size
    ]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _reconstruct_vectors(index: Any, positions: list[int]) -> Iterator[NDArray[np.float32]]:
    """Yield the vectors at `positions` in the result of `_list_ids`."""
    if not isinstance(index, faiss.IndexIVF):
        yield from map(index.index.reconstruct, positions)
        return
    list_starts = np.cumsum([0, *map(index.get_list_size, range(index.nlist))])
    for position in positions:
        list_index = int(np.searchsorted(list_starts, position, side="right")) - 1
        offset = position - int(list_starts[list_index])
        vector = np.empty(index.d, np.float32)
        index.reconstruct_from_offset(list_index, offset, faiss.swig_ptr(vector))
        yield vector


def _select_ids(ids: Ids, selection: Selection) -> Ids:
    return ids[np.isin(ids, np.fromiter(selection.integers(), np.int64))]


def _get_file_version(file_stat: os.stat_result) -> tuple[int, int, int]:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns


def _make_unsupported_error(index: Any, reason: str) -> StoreError:
    return StoreError(f"{type(index).__name__} {reason}. {_SUPPORTED_TYPES_HINT}")
