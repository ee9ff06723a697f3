"""The logs of the local stack's processes."""

import contextlib
import os
from pathlib import Path

MAX_BYTES = 4 * 1024 * 1024


def rotate_log(log_path: Path) -> None:
    """Move the tail of a log over `MAX_BYTES` to `<name>.log.1`. The writer must use O_APPEND."""
    with contextlib.suppress(OSError):  # A full disk must not stop the supervisor.
        if log_path.stat().st_size > MAX_BYTES:
            tail = _read_tail(log_path, MAX_BYTES)
            os.truncate(log_path, 0)
            log_path.with_suffix(".log.1").write_bytes(tail)


def format_log_tail(log_path: Path, line_count: int = 15) -> str:
    """Return the last `line_count` lines of `log_path`, formatted for an error message."""
    text = _read_tail(log_path, 8192).decode(errors="replace") if log_path.exists() else ""
    last_lines = "".join(f"\n  {line}" for line in text.splitlines()[-line_count:])
    return f"The last lines of {log_path}:{last_lines}" if last_lines else f"{log_path} is empty."


def _read_tail(log_path: Path, byte_count: int) -> bytes:
    with log_path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - byte_count))
        return file.read(byte_count)
