"""An instance's directory: its exclusive writer lock and its change sequence."""

import fcntl
import os
from pathlib import Path

from efface_registry.errors import SetupError


class InstanceDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sequence_path = path / "stamp"
        self.data_path = get_data_directory(path)
        self._lock_descriptor: int | None = None

    def acquire_lock(self) -> None:
        """Take the writer lock, or raise SetupError. Repeat it if the directory was replaced."""
        self.release_lock()
        for directory in (self._path.parent, self._path, self.data_path):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock_descriptor = os.open(self._path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release_lock()
            raise SetupError(f"Another worker is writing to {self._path}") from None

    def release_lock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def read_change_sequence(self) -> int | None:
        """Return the store's change count, or None if absent. A restored copy's is too low."""
        try:
            return int(self._sequence_path.read_bytes()) if self.data_path.is_dir() else None
        except FileNotFoundError, ValueError:
            return None

    def write_change_sequence(self, sequence: int) -> None:
        # Not synced: a lost write only causes a reconciliation.
        descriptor = os.open(self._sequence_path, os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            os.pwrite(descriptor, b"%020d" % sequence, 0)
        finally:
            os.close(descriptor)


def get_data_directory(instance_directory: Path) -> Path:
    return instance_directory / "data"
