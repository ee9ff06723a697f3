"""Durable writes, and the data files that contain an index's segments."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

DATA_SUFFIX = ".segments"
_ZEROS = memoryview(bytes(1 << 18))
_PAGE_BYTES = 4096
_MIN_DEALLOCATED_BYTES = 1 << 14

type Extent = tuple[int, int, int]
"""A data file's id, an offset and a size in bytes."""


@contextmanager
def open_descriptor(path: str | Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_path(path: str) -> None:
    with open_descriptor(path) as descriptor:
        os.fsync(descriptor)


def write_fully(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    while (written_count := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = memoryview(data)[written_count:], offset + written_count


def _merge_extents(extents: Iterable[Extent]) -> list[Extent]:
    """Sort `extents`, and join those that are adjacent."""
    merged: list[Extent] = []
    for file_id, offset, size in sorted(extents):
        if merged and (last := merged[-1])[0] == file_id and last[1] + last[2] == offset:
            merged[-1] = file_id, last[1], last[2] + size
        else:
            merged.append((file_id, offset, size))
    return merged


class DataFiles:
    """Access to the data files in `directory`. Descriptors stay open only until `close`."""

    def __init__(self, directory: Path, flags: int = os.O_RDONLY) -> None:
        self._directory = directory
        self._flags = flags
        self._descriptors: dict[int, int] = {}
        self._unsynced_ids: set[int] = set()

    def get_path(self, file_id: int) -> str:
        return f"{self._directory}/{file_id:08x}{DATA_SUFFIX}"

    def get_size(self, file_id: int) -> int:
        return os.fstat(self._open_file(file_id)).st_size

    def create_file(self) -> int:
        """Durably create an empty data file, and return its id."""
        file_id = int.from_bytes(os.urandom(4))
        with open_descriptor(self.get_path(file_id), os.O_CREAT | os.O_EXCL | os.O_WRONLY):
            sync_path(str(self._directory))
        return file_id

    def read_bytes(self, file_id: int, offset: int, size: int) -> bytes:
        """Return `size` bytes. Any that the file lacks are zeros, which fail their checksum."""
        try:
            return os.pread(self._open_file(file_id), size, offset).ljust(size, b"\0")
        except FileNotFoundError:
            return bytes(size)

    def write_bytes(self, file_id: int, offset: int, data: bytes | bytearray | memoryview) -> None:
        self._unsynced_ids.add(file_id)
        write_fully(self._open_file(file_id), data, offset)

    def write_changes(self, file_id: int, offset: int, old: bytes, new: memoryview) -> None:
        """Replace `old`, which is at `offset`, with `new`. Write only the pages that differ."""
        boundaries = [
            0,
            *range(_PAGE_BYTES - offset % _PAGE_BYTES, len(new), _PAGE_BYTES),
            len(new),
        ]
        changed_pages = [
            (file_id, start, end - start)
            for start, end in pairwise(boundaries)
            if not old.startswith(new[start:end], start)
        ]
        for _, start, size in _merge_extents(changed_pages):
            self.write_bytes(file_id, offset + start, new[start : start + size])

    def zero_extents(self, extents: Iterable[Extent]) -> None:
        for file_id, start, size in _merge_extents(extents):
            end = start + size
            for offset in range(start, end, len(_ZEROS)):
                self.write_bytes(file_id, offset, _ZEROS[: end - offset])

    def deallocate_extents(self, extents: Iterable[Extent]) -> None:
        """Free the disk blocks of long runs of zeroed `extents`, where the file system can."""
        if (advice := getattr(mmap, "MADV_REMOVE", None)) is None:
            return
        for file_id, start, extent_size in _merge_extents(extents):
            offset, end = start + -start % mmap.PAGESIZE, start + extent_size
            if (size := end - end % mmap.PAGESIZE - offset) >= _MIN_DEALLOCATED_BYTES:
                descriptor = self._open_file(file_id)
                with suppress(OSError), mmap.mmap(descriptor, size, offset=offset) as mapping:
                    mapping.madvise(advice)

    def truncate_file(self, file_id: int, size: int) -> None:
        self._unsynced_ids.add(file_id)
        os.ftruncate(self._open_file(file_id), size)

    def sync_files(self) -> None:
        while self._unsynced_ids:
            os.fsync(self._open_file(self._unsynced_ids.pop()))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _open_file(self, file_id: int) -> int:
        if (descriptor := self._descriptors.get(file_id)) is None:
            descriptor = os.open(self.get_path(file_id), self._flags, 0o600)
            self._descriptors[file_id] = descriptor
        return descriptor
