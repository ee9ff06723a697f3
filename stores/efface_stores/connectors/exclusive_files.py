"""Detect other users of a file, and exchange directories atomically."""

import ctypes
import fcntl
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from efface_stores.protocol import StoreError

_AT_FDCWD = -100
_EXCHANGE_FLAG = 2
"""RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS."""


def is_any_file_open(paths: Collection[Path]) -> bool:
    """Return whether any process, this one included, has one of `paths` open.

    Do not pass a file on which this process holds a POSIX lock: closing a descriptor releases it.
    """
    if sys.platform == "linux":
        # The descriptors of this process are checked first, to preserve their locks.
        return _is_open_in(psutil.Process(), paths) or not all(map(_try_lease, paths))
    return any(_is_open_in(process, paths) for process in psutil.process_iter())


def wait_until_closed(paths: Collection[Path], timeout: float = 0.5) -> bool:
    """Return whether all of `paths` are closed within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while is_any_file_open(paths):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _is_open_in(process: psutil.Process, paths: Collection[Path]) -> bool:
    with suppress(psutil.Error):
        open_paths = {file.path for file in process.open_files()}
        return any(str(path.resolve()) in open_paths for path in paths)
    return False


if sys.platform == "linux":

    def _try_lease(path: Path) -> bool:
        """Linux grants a write lease only if no other descriptor is open, in any container."""
        with path.open("rb") as file:
            # A lease break sends SIGIO by default, which would terminate this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except BlockingIOError:
                return False
            except OSError as error:
                raise StoreError(
                    f"cannot determine whether {path} is open: {error.strerror}. Run this store's "
                    "worker as the file's owner, on a local file system"
                ) from None
        return True


def exchange_directories(first: Path, second: Path) -> None:
    """Swap the names of two directories in one step."""
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        status = libc.renamex_np(bytes(first), bytes(second), _EXCHANGE_FLAG)
    else:
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE_FLAG)
    if status:
        cause = os.strerror(ctypes.get_errno())
        raise StoreError(f"cannot replace {second} atomically: {cause}")
