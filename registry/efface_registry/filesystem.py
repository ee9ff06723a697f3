"""Durability of file system changes."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Write `data`, or its chunks, to `path` atomically and durably, with mode 0600."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as temp_file:
        temp_file.writelines([data] if isinstance(data, bytes) else data)
        temp_file.flush()
        os.fsync(temp_file.fileno())
        Path(temp_file.name).replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the creation of a file in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
