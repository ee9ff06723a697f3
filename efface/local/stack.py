"""Start and stop the local stack."""

import contextlib
import fcntl
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from efface.local.home import (
    compute_settings_digest,
    prepare_home,
    read_started_stack,
    write_addresses,
)
from efface.local.members import SUPERVISOR, Preflight, create_process, stop_members
from efface.local.process import Process, get_python_environment, stop_processes, wait_until
from efface.local.servers import Postgres
from efface.local.state import list_processes
from efface_registry.config.settings import LOCAL_FILE, Settings, load_settings
from efface_registry.errors import SetupError

RECOVERY_TIMEOUT_SECONDS = 10
"""How long a running supervisor may take to restart a process before it is replaced."""


def start_stack(home: Path, report: Callable[[str], None] = lambda step: None) -> None:
    """Create or start the stack in the background, and return when it is healthy.

    `report` is called at each step. Invalid settings leave a running stack as it is. After any
    other failure, nothing is left running.
    """
    home = home.resolve()
    prepare_home(home)
    with _lock_home(home):
        if not list_processes(home):
            (home / LOCAL_FILE).unlink(missing_ok=True)  # From before a crash, or from a copy.
        load_settings(home)  # Validate first: invalid settings must not stop a running stack.
        supervisor = _Supervisor(home)
        if supervisor.is_healthy():
            return
        if list_processes(home):
            report("Checking the settings")
            _run_preflight(home)
        try:
            stop_processes([supervisor], signal.SIGUSR1)
            supervisor.start_and_report(report)
        except BaseException:
            _stop_all(supervisor)
            raise


@contextlib.contextmanager
def run_database_only(home: Path) -> Iterator[Settings]:
    """Stop the stack, and yield settings whose database is running, for a foreground migration."""
    home = home.resolve()
    prepare_home(home)
    with _lock_home(home):
        load_settings(home)
        supervisor = _Supervisor(home)
        _stop_all(supervisor)
        try:
            if load_settings(home).database_url is None:
                (postgres := Postgres(home)).start()
                write_addresses(home, {"database_url": postgres.url})
            yield load_settings(home)
        finally:
            _stop_all(supervisor)


def stop_stack(home: Path) -> bool:
    """Stop the stack, keeping its data. Returns whether any of it was running."""
    home = home.resolve()
    if not (home / "run").is_dir():
        return False
    with _lock_home(home):
        was_running = bool(list_processes(home))
        _stop_all(_Supervisor(home))
        return was_running


class _Supervisor(Process):
    stop_timeout_seconds = 90  # It waits for the roles, and then for Postgres.

    def __init__(self, home: Path) -> None:
        super().__init__(home, SUPERVISOR)

    def is_healthy(self) -> bool:
        """Return whether every process is ready and was started with the current settings."""
        started = read_started_stack(self.home)
        if not (
            self.pid and started and started.settings_digest == compute_settings_digest(self.home)
        ):
            return False
        members = [create_process(self.home, name) for name in started.names]
        wait_until(
            lambda: not self.pid or all(member.is_ready() for member in members),
            RECOVERY_TIMEOUT_SECONDS,
        )
        return all(process.is_ready() for process in (self, *members))

    def start_and_report(self, report: Callable[[str], None]) -> None:
        read_fd, write_fd = os.pipe()
        with os.fdopen(read_fd, "rb") as pipe:
            with os.fdopen(write_fd, "wb"):
                self._spawn(
                    [sys.executable, "-m", "efface.local.supervisor", self.home, str(write_fd)],
                    pass_fds=[write_fd],
                    env=get_python_environment(),
                )
            for message in map(json.loads, pipe):
                if "ready" in message:
                    return
                if "failure" in message:
                    raise SetupError(message["failure"])
                report(message["progress"])
        raise self.build_error(f"{self.describe_exit()} while starting")


def _run_preflight(home: Path) -> None:
    preflight = Preflight(home)
    preflight.stop()  # An interrupted `up` may have left one running.
    try:
        preflight.start()
    except SetupError as error:
        raise SetupError(f"The running stack was not stopped. {error}") from None


def _stop_all(supervisor: _Supervisor) -> None:
    supervisor.stop()
    stop_members(supervisor.home)  # Orphans of a supervisor that was killed.


@contextlib.contextmanager
def _lock_home(home: Path) -> Iterator[None]:
    """Hold an exclusive lock that serialises `up` and `down` on `home`."""
    try:
        lock = (home / "run" / "control.lock").open("a")
    except OSError as error:
        raise SetupError(f"{home} cannot be used as a home: {error.strerror}.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
