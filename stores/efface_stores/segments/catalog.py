"""The catalog: where each scope's segments are, and which of their rows are purged.

The file is a header and a log of frames, each with a CRC-32 that continues the previous one's. The
first frame is a snapshot, and each later frame is a change. The header gives the log's committed
length. It is written after the frame's fsync, so a log that is shorter than that is damaged, and
not merely torn. The catalog contains no text or vector, and no checksum of one.
"""

import os
import struct
from pathlib import Path
from zlib import crc32

import msgspec

from efface_stores.protocol import StoreError
from efface_stores.segments.files import Extent, open_descriptor, sync_path, write_fully
from efface_stores.segments.scope_map import ScopeMap
from efface_stores.segments.segment import Segment, decode_segments

CATALOG_NAME = "catalog"
_MAGIC = b"EFIX\x02\0\0\0"
_HEADER = struct.Struct("<8sQII")
"""The magic and format, the committed length, the last frame's CRC, and the CRC of those three."""
_FRAME = struct.Struct("<II")
"""The payload's size and CRC."""
_MIN_CHECKPOINT_BYTES = 1 << 20


class CatalogCorrupt(StoreError):
    def __init__(self) -> None:
        super().__init__("the index's catalog is damaged")


class IndexState(msgspec.Struct, array_like=True, frozen=True):
    kind: str = ""
    """What the rows contain. Rows of different kinds are never mixed."""
    file_sizes: tuple[tuple[int, int], ...] = ()
    """The id and committed size of each data file. Segments are appended to the last."""
    segment_bytes: int = 0
    """The total size of the scopes' segments."""
    needs_reconciliation: bool = False
    """Whether entries may have been lost, so that the index must be compared with the primary."""


class Change(msgspec.Struct, array_like=True):
    state: IndexState
    scopes: dict[int, bytes] = {}
    """The encoded segments of each changed scope."""
    added_garbage: list[Extent] = []
    removed_garbage: list[Extent] = []
    snapshot: tuple[bytes, bytes, bytes] | None = None


_encoder = msgspec.msgpack.Encoder()
_decode_change = msgspec.msgpack.Decoder(Change).decode


class Catalog:
    """The catalog of `directory`, in memory. Not thread-safe. Only one process may write it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = str(directory / CATALOG_NAME)
        self.state = IndexState()
        self.scopes = ScopeMap()
        self.garbage: set[Extent] = set()
        """The extents of removed segments that are not yet durably overwritten with zeros."""
        self._length = self._snapshot_length = self._checksum = 0

    def get_segments(self, scope: int) -> list[Segment]:
        return decode_segments(self.scopes.get_value(scope))

    def is_current(self) -> bool:
        """Return whether the file has the header and the size that this object last saw."""
        try:
            with open_descriptor(self._path) as descriptor:
                has_same_size = os.fstat(descriptor).st_size == self._length
                return has_same_size and _read_header(descriptor) == (self._length, self._checksum)
        except FileNotFoundError, CatalogCorrupt:
            return False

    def is_intact(self) -> bool:
        """Return whether every frame that this object has applied is still valid in the file."""
        try:
            with open_descriptor(self._path) as descriptor:
                log = os.pread(descriptor, self._length - _HEADER.size, _HEADER.size)
        except FileNotFoundError:
            return False
        return _split_frames(log, 0)[1] == self._checksum

    def read_changes(self) -> None:
        """Apply the frames committed since the last call.

        Raises FileNotFoundError or CatalogCorrupt, and then changes nothing.
        """
        with open_descriptor(self._path) as descriptor:
            header = _read_header(descriptor)
            if header == (self._length, self._checksum):
                return
            if header and 0 < self._length < header[0]:
                log = os.pread(descriptor, header[0] - self._length, self._length)
                payloads, checksum = _split_frames(log, self._checksum)
                if checksum == header[1]:
                    self._apply_frames(payloads, checksum)
                    return
            self._load_log(descriptor, header, header[0] if header else None)

    def load_file(self) -> None:
        """Read every valid frame, even past the committed length. Raises as `read_changes` does."""
        with open_descriptor(self._path) as descriptor:
            self._load_log(descriptor, _read_header(descriptor), None)

    def commit_change(self, change: Change) -> None:
        """Durably append `change`, and apply it as it is read back from the file."""
        frame, checksum = _encode_frame(change, self._checksum)
        with open_descriptor(self._path, os.O_WRONLY) as descriptor:
            write_fully(descriptor, frame, self._length)
            os.fsync(descriptor)
            write_fully(descriptor, _encode_header(self._length + len(frame), checksum), 0)
        self.read_changes()
        if self._checksum != checksum:
            raise StoreError("the index's catalog lacks a change that was written to it")
        if self._length > 2 * self._snapshot_length + _MIN_CHECKPOINT_BYTES:
            self.write_checkpoint(self.state)

    def write_checkpoint(self, state: IndexState) -> None:
        """Durably replace the file with one snapshot, which has `state`."""
        arrays = self.scopes.build_arrays()
        self.scopes = ScopeMap(*arrays)  # Frees the old arrays before the new ones are copied.
        frame, checksum = _encode_frame(Change(state, {}, list(self.garbage), [], arrays), 0)
        temp_path = Path(f"{self._path}.tmp")
        with open_descriptor(temp_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            write_fully(descriptor, _encode_header(_HEADER.size + len(frame), checksum), 0)
            write_fully(descriptor, frame, _HEADER.size)
            os.fsync(descriptor)
        temp_path.replace(self._path)
        sync_path(str(self._directory))
        self.state = state
        self._length = self._snapshot_length = _HEADER.size + len(frame)
        self._checksum = checksum

    def _load_log(self, descriptor: int, header: tuple[int, int] | None, end: int | None) -> None:
        log_size = max(0, (end or os.fstat(descriptor).st_size) - _HEADER.size)
        payloads, checksum = _split_frames(os.pread(descriptor, log_size, _HEADER.size), 0)
        length = _HEADER.size + sum(_FRAME.size + len(payload) for payload in payloads)
        # A header that is being written fails its CRC. The frames must then fill the file.
        if not payloads or length < (header[0] if header else _HEADER.size + log_size):
            raise CatalogCorrupt
        self._length = _HEADER.size
        self._snapshot_length = _HEADER.size + _FRAME.size + len(payloads[0])
        self._apply_frames(payloads, checksum)

    def _apply_frames(self, payloads: list[memoryview], checksum: int) -> None:
        for payload in payloads:
            self._apply_change(_decode_change(payload))
            self._length += _FRAME.size + len(payload)
        self._checksum = checksum

    def _apply_change(self, change: Change) -> None:
        if change.snapshot:
            self.scopes, self.garbage = ScopeMap(*change.snapshot), set()
        self.state = change.state
        self.scopes.changes.update(change.scopes)
        self.garbage.update(change.added_garbage)
        self.garbage.difference_update(change.removed_garbage)


def _encode_header(length: int, checksum: int) -> bytes:
    fields = _HEADER.pack(_MAGIC, length, checksum, 0)[:-4]
    return fields + crc32(fields).to_bytes(4, "little")


def _read_header(descriptor: int) -> tuple[int, int] | None:
    """Return the committed length and the last frame's CRC, or None if they fail their own."""
    header = os.pread(descriptor, _HEADER.size, 0)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise CatalogCorrupt
    _, length, checksum, header_checksum = _HEADER.unpack(header)
    return (length, checksum) if crc32(header[:-4]) == header_checksum else None


def _encode_frame(change: Change, previous_checksum: int) -> tuple[bytearray, int]:
    frame = bytearray(_FRAME.size)
    _encoder.encode_into(change, frame, _FRAME.size)
    checksum = crc32(memoryview(frame)[_FRAME.size :], previous_checksum)
    _FRAME.pack_into(frame, 0, len(frame) - _FRAME.size, checksum)
    return frame, checksum


def _split_frames(log: bytes, checksum: int) -> tuple[list[memoryview], int]:
    """Return the payloads before the first invalid frame of `log`, and the last one's CRC."""
    payloads, remainder = [], memoryview(log)
    while len(remainder) > _FRAME.size:
        size, expected_checksum = _FRAME.unpack_from(remainder)
        payload = remainder[_FRAME.size : _FRAME.size + size]
        if not size or crc32(payload, checksum) != expected_checksum:
            break
        payloads.append(payload)
        checksum, remainder = expected_checksum, remainder[_FRAME.size + size :]
    return payloads, checksum
