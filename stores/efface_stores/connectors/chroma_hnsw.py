"""The files of a Chroma vector index, read and written in chunks.

hnswlib only marks a deleted element, and searches still traverse it. Removing it could disconnect
the graph, so it stays, with the vector of a live neighbour in place of its own.
"""

import os
import shutil
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from efface_stores.connectors.ownership import copy_file_ownership
from efface_stores.protocol import StoreError
from efface_stores.segments.files import sync_path

_HEADER = struct.Struct("<iQQQQQQiIQQQdQ")
_FORMAT_VERSION = 1
_ELEMENTS, _NORMS, _ID_MAP = "data_level0.bin", "length.bin", "index_metadata.pickle"
_NORM_SIZE = 4
_DELETE_MARK = 1
_CHUNK_BYTES = 2**22
_PICKLE_ARGUMENT_SIZES = {
    **dict.fromkeys((b"}", b"(", b"u", b"N", b"."), 0),
    b"\x80": 1,
    b"K": 1,
    b"M": 2,
    b"J": 4,
}


class UnsupportedIndex(StoreError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is not in the format of Chroma 1.x. Copy the collection to a new directory "
            "with a current Chroma, or connect it with scrub = false"
        )


def _read_layout(index_path: Path) -> tuple[int, np.dtype[Any]]:
    """Return the number of elements in the index, and the record type of one element."""
    header_path = index_path / "header.bin"
    header = header_path.read_bytes()
    if len(header) != _HEADER.size:
        raise UnsupportedIndex(header_path)
    version, _, _, count, size, label_offset, vector_offset, *_ = _HEADER.unpack(header)
    if version != _FORMAT_VERSION or size != label_offset + 8:
        raise UnsupportedIndex(header_path)
    return count, np.dtype(
        [
            ("link_count", "<u2"),
            ("flags", "<u2"),
            ("links", "<u4", (vector_offset // 4 - 1,)),
            ("vector", "<u4", ((label_offset - vector_offset) // 4,)),
            ("label", "<u8"),
        ]
    )


def has_elements(index_path: Path) -> bool:
    return (index_path / "header.bin").exists() and _read_layout(index_path)[0] > 0


def copy_index(source: Path, target: Path, deleted_ids: Collection[str]) -> None:
    """Durably copy the index to the new directory `target`, without any deleted entry's data.

    `deleted_ids` are the entries whose deletion the index has not applied yet.
    """
    target.mkdir(0o700)
    for path in source.iterdir():
        if path.name != _ID_MAP:
            shutil.copyfile(path, target / path.name)
    if not (source / _ID_MAP).exists():
        raise UnsupportedIndex(source)
    labels = np.array(_copy_id_map(source / _ID_MAP, target / _ID_MAP, deleted_ids), np.uint64)
    with (target / _ELEMENTS).open("r+b", 0) as file, (target / _NORMS).open("r+b", 0) as norms:
        elements = _Elements(file, *_read_layout(target))
        donors = _select_donors(elements, labels)
        _overwrite_deleted(elements, norms, donors)
        _verify_deleted(elements, labels, donors)
    for path in (*target.iterdir(), target):
        copy_file_ownership(path, (source / path.relative_to(target)).stat())
        sync_path(str(path))


def clear_unused_bytes(index_path: Path, *, keep_norms: bool) -> None:
    """Zero the bytes that Chroma never reads. Only a cosine index reads its norms."""
    if not (index_path / "header.bin").exists():
        return
    count, element_type = _read_layout(index_path)
    used_sizes = {_ELEMENTS: element_type.itemsize, _NORMS: _NORM_SIZE if keep_norms else 0}
    for name, size in used_sizes.items():
        with (index_path / name).open("r+b", 0) as file:
            offset = count * size
            while chunk := os.pread(file.fileno(), _CHUNK_BYTES, offset):
                if chunk != (zeros := bytes(len(chunk))):
                    os.pwrite(file.fileno(), zeros, offset)
                    os.fsync(file.fileno())
                offset += len(chunk)


class _Elements:
    def __init__(self, file: BinaryIO, count: int, element_type: np.dtype[Any]) -> None:
        self.count, self._descriptor, self._type = count, file.fileno(), element_type

    def read_range(self, start: int, count: int) -> NDArray[Any]:
        size = self._type.itemsize
        data = os.pread(self._descriptor, count * size, start * size)
        if len(data) != count * size:
            raise StoreError(f"{_ELEMENTS} has fewer than the {self.count} elements in its header")
        return np.frombuffer(bytearray(data), self._type)

    def read_vector(self, index: int) -> NDArray[Any]:
        vector: NDArray[Any] = self.read_range(index, 1)["vector"][0]
        return vector

    def write_range(self, start: int, elements: NDArray[Any]) -> None:
        os.pwrite(self._descriptor, elements.tobytes(), start * self._type.itemsize)

    def iter_chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        step = max(1, _CHUNK_BYTES // self._type.itemsize)
        for start in range(0, self.count, step):
            yield start, self.read_range(start, min(step, self.count - start))


def _is_deleted(chunk: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = (chunk["flags"] & _DELETE_MARK > 0) | np.isin(chunk["label"], labels)
    return mask


def _select_donors(elements: _Elements, labels: NDArray[Any]) -> NDArray[np.int32]:
    """Return, for each element, a live element near it: itself if live, or -1 if none exists."""
    donors = np.arange(elements.count, dtype=np.int32)
    for start, chunk in elements.iter_chunks():
        donors[start : start + len(chunk)][_is_deleted(chunk, labels)] = -1
    first_live = donors.argmax()
    # Each pass reaches the elements that are one more link away from a live one.
    has_progress = True
    while has_progress and donors.min() < 0:
        has_progress = False
        for start, chunk in elements.iter_chunks():
            indexes = np.flatnonzero(donors[start : start + len(chunk)] < 0)
            links = chunk["links"][indexes]
            is_link = np.arange(links.shape[1]) < chunk["link_count"][indexes, None]
            candidates = np.where(is_link, donors[np.where(is_link, links, 0)], -1)
            donors[start + indexes] = selected = candidates.max(axis=1)
            has_progress |= bool((selected >= 0).any())
    donors[donors < 0] = donors[first_live]
    return donors


def _list_deleted(start: int, count: int, donors: NDArray[np.int32]) -> list[tuple[int, int]]:
    """Return the offset from `start`, and the donor, of each deleted element in that range."""
    offsets = np.flatnonzero(donors[start : start + count] != np.arange(start, start + count))
    return list(zip(offsets.tolist(), donors[start + offsets].tolist(), strict=True))


def _overwrite_deleted(elements: _Elements, norms: BinaryIO, donors: NDArray[np.int32]) -> None:
    """Every scrub overwrites all deleted elements, since an earlier donor may now be deleted."""
    for start, chunk in elements.iter_chunks():
        for offset, donor in (deleted := _list_deleted(start, len(chunk), donors)):
            chunk["flags"][offset] |= _DELETE_MARK
            chunk["vector"][offset] = elements.read_vector(donor) if donor >= 0 else 0
            os.pwrite(norms.fileno(), struct.pack("<f", 1), (start + offset) * _NORM_SIZE)
        if deleted:
            elements.write_range(start, chunk)


def _verify_deleted(elements: _Elements, labels: NDArray[Any], donors: NDArray[np.int32]) -> None:
    for start, chunk in elements.iter_chunks():
        for offset in np.flatnonzero(_is_deleted(chunk, labels)).tolist():
            donor, vector = int(donors[start + offset]), chunk["vector"][offset].tobytes()
            expected = elements.read_vector(donor).tobytes() if donor >= 0 else bytes(len(vector))
            if donor == start + offset or vector != expected:
                raise StoreError("a deleted vector is still in the rewritten index")


def _copy_id_map(source: Path, target: Path, deleted_ids: Collection[str]) -> list[int]:
    """Copy the pickle without the items of `deleted_ids`, and return their labels.

    It is a dictionary of scalars and flat dictionaries. It is parsed, and never unpickled.
    """
    encoded_ids = {entry_id.encode() for entry_id in deleted_ids}
    labels, depth, key = set(), 0, b""
    with source.open("rb") as reader, target.open("wb") as writer:
        while opcode := reader.read(1):
            if opcode == b"X":
                size = reader.read(4)
                token = opcode + size + reader.read(int.from_bytes(size, "little"))
            elif opcode == b"\x8a":
                token = opcode + (size := reader.read(1)) + reader.read(size[0])
            elif opcode in _PICKLE_ARGUMENT_SIZES:
                token = opcode + reader.read(_PICKLE_ARGUMENT_SIZES[opcode])
            else:
                raise UnsupportedIndex(source)
            if opcode in b"(u":
                depth += 1 if opcode == b"(" else -1
                writer.write(token)
            elif depth < 2:
                writer.write(token)
                if opcode == b"X":
                    map_name = token[5:]
            elif not key:
                key = token
            else:
                text, number = (token, key) if opcode == b"X" else (key, token)
                if text[5:] not in encoded_ids:
                    writer.write(key + token)
                elif map_name != b"id_to_seq_id":
                    start = 2 if number.startswith(b"\x8a") else 1
                    labels.add(int.from_bytes(number[start:], "little"))
                key = b""
    return list(labels)
