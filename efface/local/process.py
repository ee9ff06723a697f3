"""A named background process of a home, which any other process can find and stop."""

import fcntl
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from efface.local import logs
from efface.local.home import prepare_home
from efface.local.state import get_pid_directory, get_process_identity, read_live_pid
from efface_registry.errors import SetupError

START_TIMEOUT_SECONDS = 600
"""Allows for crash recovery or a model download. A process that exits fails immediately."""


class Process:
    stop_signal = signal.SIGTERM
    stop_timeout_seconds: float = 10

    def __init__(self, home: Path, name: str) -> None:
        self.home = home.resolve()
        self.name = name
        self.log = self.home / "logs" / f"{name}.log"
        self._pid_file = get_pid_directory(self.home) / name
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        if self._child and self._child.returncode is None:
            return self._child.pid  # Known even if the home has been deleted, pid file and all.
        return read_live_pid(self._pid_file)

    def launch(self) -> None:
        """Spawn the process without waiting until it is ready."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        return self.pid is not None

    def start(self) -> None:
        """Launch the process unless it is running, and return once it is ready."""
        prepare_home(self.home)
        if not self.pid:
            self.launch()
        try:
            wait_until_ready([self])
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        stop_processes([self])

    def get_exit_code(self) -> int | None:
        """Return the exit code, or None if it is running or this object did not spawn it."""
        return self._child.returncode if self._child else None

    def describe_exit(self) -> str:
        code = self.get_exit_code()
        if code is None:
            return "ended"
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def build_error(self, cause: str) -> SetupError:
        return SetupError(f"{self.name} {cause}. {logs.format_log_tail(self.log)}")

    def _spawn(
        self, command: Sequence[str | Path], *, pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        logs.rotate_log(self.log)
        self._pid_file.parent.mkdir(mode=0o700, exist_ok=True)
        self._pid_file.unlink(missing_ok=True)  # Orphaned children may still hold its lock.
        with self._pid_file.open("x") as pid_file, self.log.open("ab") as log:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            self._child = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno(), *pass_fds],
                start_new_session=True,
                umask=0o077,
                **{"stdin": subprocess.DEVNULL, "cwd": self.home, **options},
            )
            pid_file.write(get_process_identity(self._child.pid))
        threading.Thread(target=self._child.wait, daemon=True).start()  # Reaps the child.

    def _find_process(self) -> psutil.Process | None:
        try:
            return psutil.Process(pid) if (pid := self.pid) else None
        except psutil.NoSuchProcess:
            return None


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def wait_until_ready(
    processes: Sequence[Process], check: Callable[[], None] = lambda: None
) -> None:
    """Raise SetupError if one of `processes` exits or times out. `check` may raise to abort."""
    pending = list(processes)

    def are_all_ready() -> bool:
        check()
        pending[:] = [process for process in pending if not process.is_ready()]
        for process in pending:
            if not process.pid and not process.is_ready():
                raise process.build_error(f"{process.describe_exit()} while starting")
        return not pending

    if not wait_until(are_all_ready, START_TIMEOUT_SECONDS):
        raise pending[0].build_error(f"was not ready after {START_TIMEOUT_SECONDS} seconds")


def stop_processes(
    processes: Sequence[Process], signal_override: signal.Signals | None = None
) -> None:
    """Signal all `processes`, even suspended ones, and kill any that exceed their stop timeout."""
    started_at = time.monotonic()
    trees = {
        process: _list_process_tree(root)
        for process in processes
        if (root := process._find_process())
    }
    for process, tree in trees.items():
        _send_signal(tree[:1], signal_override or process.stop_signal)
        _send_signal(tree, signal.SIGCONT)
    for process, tree in trees.items():
        if not _wait_for_exit(
            tree[:1], started_at + process.stop_timeout_seconds - time.monotonic()
        ):
            _send_signal(tree, signal.SIGKILL)
            if not _wait_for_exit(tree, 30):
                raise process.build_error("could not be stopped")
        if process._child:
            process._child.wait()


def _list_process_tree(parent: psutil.Process) -> list[psutil.Process]:
    try:
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return [parent]


def _send_signal(tree: Sequence[psutil.Process], signal_number: signal.Signals) -> None:
    for process in tree:
        try:
            process.send_signal(signal_number)  # psutil checks that the pid has not been reused.
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            raise SetupError(f"Process {process.pid} belongs to another user.") from None


def _wait_for_exit(tree: Sequence[psutil.Process], timeout: float) -> bool:
    return wait_until(lambda: all(map(_has_exited, tree)), timeout)


def _has_exited(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_python_environment() -> dict[str, str]:
    """Return the environment with an absolute PYTHONPATH, for a child with another cwd."""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths),
    }
