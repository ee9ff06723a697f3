"""The keyring's directory: the writer's lock, and the atomic creation of the keyring file."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from efface_stores.keyring.errors import KeyringLocked
from efface_stores.keyring.pages import FILE_NAME
from efface_stores.keyring.tree_file import TreeFile, erase_tail
from efface_stores.segments.files import sync_path

LOCK_NAME = "keyring.lock"
TEMP_NAME = "keyring.tmp"


def create_directory(directory: Path) -> None:
    """Durably create `directory` and its missing parents, with mode 0700."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync_path(str(directory.parent))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive lock, after erasing the temporary file of an interrupted creation."""
    owner_pid = os.getpid()
    descriptor = os.open(directory / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KeyringLocked(f"Another writer holds {directory / LOCK_NAME}") from None
        _erase_temp_file(directory)
        sync_path(str(directory))  # The previous holder may have been killed after its rename.
        yield
    finally:
        if os.getpid() == owner_pid:  # Closing alone leaves the lock with any forked child.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def create_keyring_file(directory: Path, keyring_id: bytes, batches: Iterable[bytes]) -> None:
    """Atomically create the file from batches of seed entries. The caller holds the lock."""
    descriptor = os.open(directory / TEMP_NAME, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        TreeFile(descriptor, keyring_id).replace_tree(batches)
        (directory / TEMP_NAME).rename(directory / FILE_NAME)
        sync_path(str(directory))
    finally:
        os.close(descriptor)
        _erase_temp_file(directory)


def erase_keyring(directory: Path) -> None:
    """Overwrite the keyring in `directory` with zeros, and delete it. It is idempotent."""
    if directory.is_dir():
        with lock_directory(directory):
            if (directory / FILE_NAME).exists():
                (directory / FILE_NAME).rename(directory / TEMP_NAME)
                _erase_temp_file(directory)
                sync_path(str(directory))


def _erase_temp_file(directory: Path) -> None:
    temp_path = directory / TEMP_NAME
    if temp_path.exists():
        with temp_path.open("r+b") as temp_file:
            erase_tail(temp_file.fileno(), 0)
        temp_path.unlink()
