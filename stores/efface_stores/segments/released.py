"""Reading and removing the segments of release 0.1.0 (format 1), for their conversion.

<scope>/<random>.seg    a frame, a head and a body
<scope>/purged          a frame, and a JSON line of purged generations for each purge
<scope>.discarded/      a scope that has no live entries
"""

import shutil
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from zlib import crc32

import msgspec

from efface_stores.protocol import StoreCorrupt
from efface_stores.segments.files import sync_path

_DISCARDED_SUFFIX = ".discarded"
_FRAME = struct.Struct("<4sIIIQI")
"""The magic and the version, then the size and CRC-32 of the head, and those of the body."""


class _Head(msgspec.Struct, array_like=True):
    scope: int
    kind: str
    generations: bytes
    replaces: tuple[str, ...]


def list_released_scopes(directory: Path) -> list[int]:
    return [int(path.name) for path in directory.glob("[0-9]*") if path.name.isdecimal()]


def read_released_segments(
    directory: Path, scope: int, kind: str
) -> Iterator[tuple[dict[int, int], bytes]]:
    """Yield the row of each live generation, and the body, for each current segment of `scope`.

    Raises StoreCorrupt if a file is damaged, or does not contain `kind`.
    """
    scope_directory = directory / str(scope)
    purged: set[tuple[str, int]] = set()
    if (purged_path := scope_directory / "purged").exists():
        lines, _ = _read_file(purged_path, scope, with_body=False)
        for line in msgspec.json.Decoder(dict[str, bytes]).decode_lines(lines):
            purged.update((name, number) for name in line for number in array("q", line[name]))
    heads = {
        path: msgspec.msgpack.decode(_read_file(path, scope, with_body=False)[0], type=_Head)
        for path in scope_directory.glob("*.seg")
    }
    replaced_names = {name for head in heads.values() for name in head.replaces}
    for path, head in heads.items():
        if (head.scope, head.kind) != (scope, kind):
            raise StoreCorrupt(scope)
        if path.name not in replaced_names:
            rows = {
                generation: row
                for row, generation in enumerate(array("q", head.generations))
                if (path.name, generation) not in purged
            }
            yield rows, _read_file(path, scope, with_body=True)[1]


def remove_released_scopes(directory: Path, scopes: Sequence[int]) -> None:
    """Durably remove `scopes`, and every discarded scope.

    A rename comes first, so that an interruption cannot leave segments without their purge marks.
    """
    for scope in scopes:
        (directory / str(scope)).replace(directory / f"{scope}.converted{_DISCARDED_SUFFIX}")
    if discarded_paths := list(directory.glob(f"*{_DISCARDED_SUFFIX}")):
        sync_path(str(directory))
        for path in discarded_paths:
            shutil.rmtree(path)
        sync_path(str(directory))


def _read_file(path: Path, scope: int, *, with_body: bool) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        frame = file.read(_FRAME.size).ljust(_FRAME.size, b"\0")
        magic, version, head_size, head_checksum, body_size, body_checksum = _FRAME.unpack(frame)
        expected_size = _FRAME.size + head_size + body_size
        if (magic, version, expected_size) != (b"EFSG", 1, path.stat().st_size):
            raise StoreCorrupt(scope)
        head, body = file.read(head_size), file.read(body_size if with_body else 0)
    if crc32(head) != head_checksum or (with_body and crc32(body) != body_checksum):
        raise StoreCorrupt(scope)
    return head, body
