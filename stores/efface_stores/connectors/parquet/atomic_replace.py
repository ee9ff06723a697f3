"""Replace a file that an application may write at any moment, with no lock in common.

The new file is exchanged with the original, which is then inspected. If the application wrote it
meanwhile, or has it open for writing, it is moved back. The temporary file's name records enough
for `recover_temp_file` to make the same decision after a crash.
"""

import ctypes
import errno
import fcntl
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from efface_stores.connectors.ownership import copy_file_ownership
from efface_stores.protocol import StoreError
from efface_stores.segments.files import sync_path

TEMP_NAME = re.compile(r"\.(?P<name>.+?)(\.(?P<old>\w+)\.(?P<new>\w+)\.efface-swap|\.efface-temp)")
CONCURRENT_WRITE_ERROR = "the application wrote a Parquet file during the purge, or has it open"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def get_file_version(file_stat: os.stat_result) -> str:
    """Return a value that a write changes, and a rename does not."""
    return f"{file_stat.st_ino:x}_{file_stat.st_size:x}_{file_stat.st_mtime_ns:x}"


def replace_file(path: Path, version: str, write: Callable[[IO[bytes]], None]) -> None:
    """Replace `path` with what `write` writes. Raise StoreError if it is no longer at `version`."""
    temp_path = path.with_name(f".{path.name}.efface-temp")
    try:
        with temp_path.open("x+b") as output:
            try:
                copy_file_ownership(temp_path, path.stat())
            except StoreError:  # Its message has the path, which may hold an id.
                raise StoreError("the worker's user cannot keep a file's owner and group") from None
            _copy_extended_attributes(path, temp_path)
            write(output)
            output.flush()
            os.fsync(output.fileno())
        new_version = get_file_version(temp_path.stat())
        if not _is_unchanged(path, version):
            raise StoreError(CONCURRENT_WRITE_ERROR)
        # Hadoop rejects a file whose checksum file is stale, and accepts one that has none.
        path.with_name(f".{path.name}.crc").unlink(missing_ok=True)
        swap_path = path.with_name(f".{path.name}.{version}.{new_version}.efface-swap")
        temp_path.rename(swap_path)
    finally:
        temp_path.unlink(missing_ok=True)
    try:
        _exchange_files(swap_path, path)
    finally:
        is_restored = recover_temp_file(swap_path)
    if is_restored:
        raise StoreError(CONCURRENT_WRITE_ERROR)


def recover_temp_file(temp_path: Path) -> bool:
    """Delete `temp_path`, or move it back if it has the application's write. Return True if so."""
    parts = TEMP_NAME.fullmatch(temp_path.name)
    assert parts
    path, is_restored = temp_path.with_name(parts["name"]), False
    with suppress(FileNotFoundError):
        is_restored = (
            parts["new"] == get_file_version(path.stat())  # Otherwise `path` is the later write.
            and not _is_unchanged(temp_path, parts["old"])
        )
    if is_restored:
        temp_path.replace(path)
    else:
        temp_path.unlink(missing_ok=True)
    sync_path(str(path.parent))
    return is_restored


def _is_unchanged(path: Path, version: str) -> bool:
    """Return whether `path` is at `version`, and no process has it open for writing."""
    with path.open("rb") as file:
        if sys.platform == "linux":
            try:
                # A writer that opens a leased file signals its holder. SIGURG is ignored.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return False
            except OSError:
                pass  # The file system has no leases.
        return get_file_version(os.fstat(file.fileno())) == version


def _exchange_files(source: Path, target: Path) -> None:
    """Swap two files atomically, or else rename `source` over `target`."""
    if renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None):
        if renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise OSError(code, os.strerror(code))
    source.replace(target)


def _copy_extended_attributes(source: Path, target: Path) -> None:
    """These include POSIX access control lists."""
    if sys.platform == "linux":
        try:
            for name in os.listxattr(source):
                os.setxattr(target, name, os.getxattr(source, name))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
