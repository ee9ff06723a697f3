"""A segment's term dictionary: a Whoosh hash file, from which terms can be removed in place.

A term's id is the position of its entry in the file. Three choices keep the remaining bytes from
describing a removed term. Entries are in random order. They are padded to a multiple of 8 bytes,
which hides exact lengths. And all 256 buckets share one table, in which the order of the slots
depends only on the terms present: a bucket's size, or a tombstone, would give away part of a hash.
"""

import struct
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import BytesIO
from zlib import crc32

import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore", SyntaxWarning)
    from whoosh.filedb.filetables import HashReader, HashWriter
    from whoosh.filedb.structfile import BufferFile, StructFile
    from whoosh.scoring import bm25
    from whoosh.support.charset import accent_map

__all__ = ["TermsReader", "accent_map", "bm25", "read_term", "remove_terms", "write_terms"]

_CRC_HASH_TYPE = 1
_HEADER_BYTES = 13
_BUCKET_COUNT = 256
_LENGTHS = struct.Struct("!ii")
"""The start of an entry: the lengths of its key and its value."""
_SLOT = struct.Struct("!Iq")
"""A term's hash and position, or zeros."""
_SLOT_TYPE = np.dtype([("hash", ">u4"), ("position", ">i8")])
_BUCKET = struct.Struct("!qi")
"""A table's position and number of slots."""


@lru_cache(maxsize=1024)
def _get_entry_template(key_size: int) -> bytes:
    """Return the format of an entry whose key has `key_size` bytes, and whose value is padding."""
    padding_size = -key_size % 8
    return _LENGTHS.pack(key_size, padding_size).replace(b"%", b"%%") + b"%b" + bytes(padding_size)


class _SingleTableWriter(HashWriter):  # type: ignore[misc]
    def add_terms(self, terms: tuple[bytes, ...]) -> list[int]:
        """Write every entry at once, four times as fast as `add`, and return their positions."""
        key_sizes = list(map(len, terms))
        entry_sizes = _LENGTHS.size + (np.array(key_sizes, np.int64) + 7 & -8)
        self._positions = self.tell() + entry_sizes.cumsum() - entry_sizes
        self._hashes = np.fromiter(map(crc32, terms), np.int64, len(terms))
        self.dbfile.write(b"".join(map(_get_entry_template, key_sizes)) % terms)
        positions: list[int] = self._positions.tolist()
        return positions

    def _write_hashes(self) -> None:
        hashes, positions = self._hashes, self._positions
        slot_count = len(hashes) * 3 // 2 + 1
        home_slots = (hashes >> 8) % slot_count
        order = np.argsort(home_slots << 32 | positions)
        # Linear probing in the order of home slots. Those past the end wrap, and displace others.
        ranks = np.arange(len(order))
        shifts = np.maximum.accumulate(home_slots[order] - ranks)
        wrapped_count = shifts.max(initial=0) + len(order) - slot_count
        slots = (np.maximum(shifts, wrapped_count) + ranks) % slot_count
        table = np.zeros(slot_count, _SLOT_TYPE)
        table["hash"][slots], table["position"][slots] = hashes[order], positions[order]
        self.directory = [(self.dbfile.tell(), slot_count)]
        self.dbfile.write(table.tobytes())

    def _write_directory(self) -> None:
        self.dbfile.write(_BUCKET.pack(*self.directory[0]) * _BUCKET_COUNT)


class _SingleTableReader(HashReader):  # type: ignore[misc]
    def __init__(self, data: bytes) -> None:
        """Whoosh's own constructor reads each bucket, which takes longer than a small search."""
        self.dbfile, self.hashfn = BufferFile(data), crc32
        self.tables = [table := _locate_table(data)] * _BUCKET_COUNT
        self.startofdata, self.endofdata = _HEADER_BYTES, table[0]


def _locate_table(file: bytes | memoryview) -> tuple[int, int]:
    """Return the position and the number of slots of the hash `file`'s one table."""
    extras_size = int.from_bytes(file[-4:])
    return _BUCKET.unpack_from(file, len(file) - 4 - extras_size - _BUCKET.size)


def write_terms(terms: set[bytes]) -> tuple[bytes, dict[bytes, int]]:
    """Return a hash file of `terms`, and the id of each. A set's order is random per process."""
    buffer = BytesIO()
    file = StructFile(buffer)
    file.close = buffer.flush  # Keeps the buffer readable after the writer's close.
    writer, ordered_terms = _SingleTableWriter(file, hashtype=_CRC_HASH_TYPE), tuple(terms)
    term_ids = dict(zip(ordered_terms, writer.add_terms(ordered_terms), strict=True))
    writer.close()
    return buffer.getvalue(), term_ids


def read_term(data: bytes, position: int) -> bytes:
    """Return the key of the entry at `position`. The result is arbitrary if `data` is damaged."""
    start = position + _LENGTHS.size
    return data[start : start + int.from_bytes(data[position : position + 4])]


def remove_terms(file: memoryview, term_ids: Iterable[int]) -> None:
    """Remove `term_ids` from the verified hash `file`, in place."""
    table_start, slot_count = _locate_table(file)
    table_size, slot_size = slot_count * _SLOT.size, _SLOT.size
    table = file[table_start : table_start + table_size]
    read_slot, write_slot = _SLOT.unpack_from, _SLOT.pack_into
    for term_id in term_ids:
        key_size, value_size = _LENGTHS.unpack_from(file, term_id)
        key_start = term_id + _LENGTHS.size
        offset = (crc32(file[key_start : key_start + key_size]) >> 8) * slot_size % table_size
        while read_slot(table, offset)[1] != term_id:
            offset = (offset + slot_size) % table_size
        # Shift back each following entry, up to an empty slot or an entry in its home slot.
        while True:
            next_offset = (offset + slot_size) % table_size
            term_hash, position = read_slot(table, next_offset)
            if not position or (term_hash >> 8) * slot_size % table_size == next_offset:
                break
            write_slot(table, offset, term_hash, position)
            offset = next_offset
        write_slot(table, offset, 0, 0)
        end = key_start + key_size + value_size
        file[term_id:end] = bytes(end - term_id)


class TermsReader:
    """Reads a verified hash file. It only slices its bytes, so threads may share it."""

    def __init__(self, data: bytes) -> None:
        self._reader = _SingleTableReader(data)

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, self._reader.keys())

    def get(self, term: bytes) -> int | None:
        """Return the id of `term`, or None."""
        for value_position, _ in self._reader.ranges_for_key(term):
            return int(value_position) - len(term) - _LENGTHS.size
        return None
