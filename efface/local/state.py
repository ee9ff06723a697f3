"""Find the running processes of a home.

Each process inherits a lock on its pid file. The kernel releases the lock when the process exits,
so a pid left by a crash, a reboot or a copy of the home is never reported as live.
"""

import fcntl
from pathlib import Path

SERVICE = "service"


def list_processes(home: Path) -> dict[str, int]:
    """Return the pid of each live process of the local stack, by name."""
    files = sorted(get_pid_directory(home).glob("*"))
    return {file.name: pid for file in files if (pid := read_live_pid(file))}


def get_local_url(home: Path) -> str | None:
    """Return the URL of the stack's HTTP service, or None if it is not running."""
    try:
        url = get_url_path(home).read_text()
    except FileNotFoundError:
        return None
    return url if url and read_live_pid(get_pid_directory(home) / SERVICE) else None


def get_url_path(home: Path) -> Path:
    return home / "run" / "service.url"


def get_pid_directory(home: Path) -> Path:
    return home / "run" / "pids"


def read_live_pid(pid_file: Path) -> int | None:
    try:
        with pid_file.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                recorded = file.read()
            else:
                return None
    except FileNotFoundError:
        return None
    pid = recorded.partition(" ")[0]
    return int(pid) if pid and recorded == get_process_identity(int(pid)) else None


def get_process_identity(pid: int) -> str:
    """Return `pid` and, on Linux, its start time: a process's children can keep its lock."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return f"{pid} unknown\n"
    return f"{pid} {'ended' if state == b'Z' else int(fields[18])}\n"
