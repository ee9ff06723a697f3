"""Parquet footers as Thrift structs, so that a rewrite can keep what pyarrow cannot express.

Fields are addressed by their ids in parquet.thrift. Unknown fields survive a round trip.
"""

import io
import os
from typing import IO, Any

import pyarrow.parquet as pq

from efface_stores.protocol import StoreError

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
# FileMetaData
VERSION, SCHEMA, ROW_COUNT, ROW_GROUPS, KEY_VALUES = range(1, 6)
# RowGroup
COLUMNS, GROUP_BYTES, GROUP_ROW_COUNT = range(1, 4)
# ColumnChunk
FILE_PATH, COLUMN_METADATA = 1, 3
# SchemaElement and ColumnMetaData
PHYSICAL_TYPE = 1

_MAX_FOOTER_BYTES = 256 * 2**20


class Struct(dict[int, Any]):
    """Values by field id. A list's value is a Python list."""

    def __init__(self) -> None:
        super().__init__()
        self.types: dict[int, tuple[int, int]] = {}
        """Each field's Thrift type, and its element type if it is a list."""

    def set_field(self, field_id: int, thrift_type: int, value: object) -> None:
        self[field_id], self.types[field_id] = value, (thrift_type, 0)

    def copy_field(self, field_id: int, source: Struct) -> None:
        """Give the field its value in `source`, or remove it if `source` lacks it."""
        self.pop(field_id, None)
        if field_id in source:
            self[field_id], self.types[field_id] = source[field_id], source.types[field_id]


def locate_footer(file: IO[bytes]) -> tuple[int, int]:
    """Return the offset and length of the footer of `file`."""
    end = file.seek(-8, os.SEEK_END)
    length = int.from_bytes(file.read(4), "little")
    if length > min(end, _MAX_FOOTER_BYTES):
        raise StoreError("a Parquet footer is damaged, or larger than 256 MiB")
    return end - length, length


def read_footer(file: IO[bytes]) -> Struct:
    offset, length = locate_footer(file)
    file.seek(offset)
    return _read_struct(io.BytesIO(file.read(length)))


def encode_footer(footer: Struct) -> bytes:
    """Return `footer` with its length and magic number, as it ends a file."""
    output = bytearray()
    _write_struct(output, footer)
    return bytes(output) + len(output).to_bytes(4, "little") + MAGIC


def to_file_metadata(footer: Struct) -> Any:
    return pq.read_metadata(io.BytesIO(MAGIC + encode_footer(footer)))


def _read_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift


def _read_value(stream: io.BytesIO, thrift_type: int) -> Any:
    if I16 <= thrift_type <= I64:
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if thrift_type == BINARY:
        return stream.read(_read_varint(stream))
    if thrift_type == STRUCT:
        return _read_struct(stream)
    if thrift_type in (TRUE, FALSE, BYTE, DOUBLE):
        return stream.read(8 if thrift_type == DOUBLE else 1)
    raise StoreError(f"a Parquet footer has the unsupported Thrift type {thrift_type}")


def _read_struct(stream: io.BytesIO) -> Struct:
    struct, field_id = Struct(), 0
    while header := stream.read(1)[0]:
        delta, thrift_type = divmod(header, 16)
        field_id = field_id + delta if delta else _read_value(stream, I16)
        element_type = 0
        if thrift_type in (LIST, SET):
            size, element_type = divmod(stream.read(1)[0], 16)
            size = _read_varint(stream) if size == 15 else size
            struct[field_id] = [_read_value(stream, element_type) for _ in range(size)]
        else:  # A boolean field's value is its type.
            struct[field_id] = None if thrift_type <= FALSE else _read_value(stream, thrift_type)
        struct.types[field_id] = thrift_type, element_type
    return struct


def _write_varint(output: bytearray, value: int) -> None:
    while value > 0x7F:
        output.append(value & 0x7F | 0x80)
        value >>= 7
    output.append(value)


def _write_value(output: bytearray, thrift_type: int, value: Any) -> None:
    if I16 <= thrift_type <= I64:
        _write_varint(output, (value << 1) ^ (value >> 63))
    elif thrift_type == STRUCT:
        _write_struct(output, value)
    else:
        if thrift_type == BINARY:
            _write_varint(output, len(value))
        output += value


def _write_struct(output: bytearray, struct: Struct) -> None:
    previous_id = 0
    for field_id, value in sorted(struct.items()):
        thrift_type, element_type = struct.types[field_id]
        if 0 < field_id - previous_id < 16:
            output.append((field_id - previous_id) << 4 | thrift_type)
        else:
            output.append(thrift_type)
            _write_value(output, I16, field_id)
        previous_id = field_id
        if thrift_type in (LIST, SET):
            output.append(min(len(value), 15) << 4 | element_type)
            if len(value) >= 15:
                _write_varint(output, len(value))
            for element in value:
                _write_value(output, element_type, element)
        elif thrift_type > FALSE:
            _write_value(output, thrift_type, value)
    output.append(0)
