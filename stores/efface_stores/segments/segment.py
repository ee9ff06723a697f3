"""A segment: some rows of one scope, in one extent of a data file.

    head   each row's generation (int64), then each row's end offset in the body (uint32)
    body   each row's CRC-32 and payload, then anything that the format adds

Each row has its own checksum, which is zeroed with it. So no checksum of erased bytes remains to
test a guess against, and a redaction that is in progress or interrupted invalidates no other row.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from zlib import crc32

import msgspec

from efface_stores.protocol import Entry, StoreCorrupt
from efface_stores.segments.files import DataFiles, Extent

CHECKSUM_BYTES = 4
_HEAD_BYTES_PER_ROW = 12

type Row = tuple[int, bytes]
"""A generation and its payload."""


class Segment(msgspec.Struct, array_like=True, frozen=True, gc=False, omit_defaults=True):
    """A segment's record in the catalog."""

    file_id: int
    offset: int
    size: int
    row_count: int
    weight: int
    """The row count, with large rows counted several times. It determines merges."""
    min_generation: int
    max_generation: int
    head_checksum: int
    is_buffer: bool
    """Whether it is in the lowest tier, in which every format stores plain rows."""
    purged: bytes = b""
    """A bitmap of the purged rows."""
    unredacted: bytes = b""
    """A bitmap of the purged rows that are not yet durably overwritten with zeros."""

    @property
    def extent(self) -> Extent:
        return self.file_id, self.offset, self.size

    @property
    def head_size(self) -> int:
        return _HEAD_BYTES_PER_ROW * self.row_count

    @property
    def live_count(self) -> int:
        return self.row_count - decode_bitmap(self.purged).bit_count()

    def list_live_rows(self) -> Sequence[int]:
        if not self.purged:
            return range(self.row_count)
        return list_set_bits(~decode_bitmap(self.purged) & ((1 << self.row_count) - 1))


_segments_decoder = msgspec.msgpack.Decoder(list[Segment])


def decode_segments(value: bytes) -> list[Segment]:
    return _segments_decoder.decode(value) if value else []


def encode_segments(segments: Sequence[Segment]) -> bytes:
    return msgspec.msgpack.encode(segments) if segments else b""


def decode_bitmap(bitmap: bytes) -> int:
    return int.from_bytes(bitmap, "little")


def encode_bitmap(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def list_set_bits(bits: int) -> list[int]:
    indexes = []
    while bits:
        indexes.append(index := bits.bit_length() - 1)
        bits ^= 1 << index
    return indexes[::-1]


def compute_row_checksum(generation: int, payload: bytes) -> bytes:
    return crc32(payload, generation & 0xFFFFFFFF | 1).to_bytes(CHECKSUM_BYTES, "little")


def compute_head_checksum(scope: int, head: bytes) -> int:
    return crc32(head, scope & 0xFFFFFFFF)


def encode_head(rows: Sequence[Row], encoded_rows: Sequence[bytes]) -> bytes:
    if len(rows) == 1:  # The usual case under single writes.
        return struct.pack("=qI", rows[0][0], len(encoded_rows[0]))
    generations = array("q", [generation for generation, _ in rows])
    return generations.tobytes() + array("I", accumulate(map(len, encoded_rows))).tobytes()


class SegmentData(NamedTuple):
    """What was read of a segment. The head is verified, and the body is not."""

    scope: int
    segment: Segment
    generations: array[int]
    offsets: array[int]
    """Row `n` is `body[offsets[n] : offsets[n + 1]]`."""
    body: bytes


def read_segment(
    files: DataFiles, scope: int, segment: Segment, *, with_body: bool = True
) -> SegmentData:
    """Read `segment`, or raise StoreCorrupt if its head fails verification."""
    head_size, generations_size = segment.head_size, 8 * segment.row_count
    data = files.read_bytes(
        segment.file_id, segment.offset, segment.size if with_body else head_size
    )
    if compute_head_checksum(scope, data[:head_size]) != segment.head_checksum:
        raise StoreCorrupt(scope)
    generations = array("q", data[:generations_size])
    offsets = array("I", b"\0\0\0\0" + data[generations_size:head_size])
    return SegmentData(scope, segment, generations, offsets, data[head_size:])


class SegmentFormat:
    """Plain rows. A subclass defines the payloads, and may encode large segments differently."""

    kind: str
    tier_weights: tuple[int, ...]
    """Ascending. A scope's segments that are lighter than one of these merge when they total it."""
    max_weight: int
    bytes_per_weight: int

    def encode_entries(self, entries: Sequence[Entry]) -> list[bytes]:
        """Return the payload of each of `entries`, or raise StoreError if one cannot be stored."""
        raise NotImplementedError

    def encode_rows(self, rows: Sequence[Row], *, is_buffer: bool) -> tuple[list[bytes], bytes]:
        """Return the stored form of each of `rows`, and the bytes that follow the last."""
        return [compute_row_checksum(*row) + row[1] for row in rows], b""

    def decode_rows(self, data: SegmentData) -> list[Row]:
        """Return the live rows, or raise StoreCorrupt if one fails its checksum."""
        scope, segment, generations, offsets, body = data
        rows = []
        for index in segment.list_live_rows():
            start = offsets[index] + CHECKSUM_BYTES
            row = generations[index], body[start : offsets[index + 1]]
            if compute_row_checksum(*row) != body[offsets[index] : start]:
                raise StoreCorrupt(scope)
            rows.append(row)
        return rows

    def verify_body(self, data: SegmentData) -> None:
        """Raise StoreCorrupt if the live rows cannot be read."""
        self.decode_rows(data)

    def redact_segment(self, files: DataFiles, scope: int, segment: Segment) -> bool:
        """Zero the unredacted rows in place, or return False if `segment` must be rewritten."""
        offsets = read_segment(files, scope, segment, with_body=False).offsets
        body_offset = segment.offset + segment.head_size
        for index in list_set_bits(decode_bitmap(segment.unredacted)):
            zeros = bytes(offsets[index + 1] - offsets[index])
            files.write_bytes(segment.file_id, body_offset + offsets[index], zeros)
        return True
