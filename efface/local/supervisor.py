"""The process that starts a local stack and restarts any process that exits.

It has no persistent state: a new supervisor adopts the servers that are already running. During
start-up it reports progress to `up` as JSON lines on a pipe.
"""

import contextlib
import json
import logging
import os
import resource
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from efface.local import logs
from efface.local.home import (
    StartedStack,
    compute_settings_digest,
    read_addresses,
    write_addresses,
    write_started_stack,
)
from efface.local.members import SUPERVISOR, Provisioner, Role, stop_members, stop_roles
from efface.local.process import Process, stop_processes, wait_until_ready
from efface.local.servers import Postgres, Redis
from efface.local.sockets import get_socket_directory
from efface.local.state import SERVICE
from efface_registry.config.settings import load_settings
from efface_registry.errors import EffaceError, SetupError
from efface_workers.main import list_roles

POLL_SECONDS = 0.1
STABLE_UPTIME_SECONDS = 10
"""A process with this uptime is not in a crash loop."""
MAX_BACKOFF_SECONDS = 15

log = logging.getLogger("efface.supervisor")


@dataclass
class ProcessMonitor:
    """Restart one process: immediately, or with exponential backoff if it is in a crash loop."""

    process: Process
    launched_at: float
    crash_count: int = 0
    restart_at: float | None = None
    was_ready: bool = True

    def restart_if_exited(self, now: float) -> None:
        logs.rotate_log(self.process.log)
        if self.process.pid:
            self.was_ready = self.was_ready or self.process.is_ready()
            return
        if self.restart_at is None:
            was_stable = now - self.launched_at > STABLE_UPTIME_SECONDS
            self.crash_count = 0 if was_stable else self.crash_count + 1
            backoff = self._get_backoff_seconds()
            self.restart_at = now + backoff
            exit_description = self.process.describe_exit()
            log.warning(
                "%s %s; restarting it in %g s", self.process.name, exit_description, backoff
            )
        if now >= self.restart_at:
            self.launched_at, self.restart_at, self.was_ready = now, None, False
            try:
                self.process.launch()
            except (EffaceError, OSError) as error:
                log.error("%s could not be restarted: %s", self.process.name, error)

    def _get_backoff_seconds(self) -> float:
        if self.crash_count < 3:
            return 0
        # A process that became ready does useful work between crashes, so its backoff is short.
        max_backoff = 1 if self.was_ready else MAX_BACKOFF_SECONDS
        return min(0.25 * 2.0 ** min(self.crash_count - 3, 10), max_backoff)


class Supervisor:
    def __init__(self, home: Path, pipe_fd: int) -> None:
        self._home = home
        self._pipe_fd = pipe_fd
        self._servers: list[Process] = []
        self._roles: list[Process] = []
        self._signal: int | None = None

    def run(self) -> None:
        """SIGTERM stops the stack. SIGUSR1 leaves the servers running, for a successor."""
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(signal_number, lambda received, _: setattr(self, "_signal", received))
        try:
            self._start_processes()
        except (EffaceError, OSError) as error:
            log.error("Could not start: %s", error)
            self._send_message(failure=str(error))
        else:
            log.info("Started")
            self._send_message(ready=True)
            self._monitor_processes()
        finally:
            stop_processes(self._roles)
            if self._signal != signal.SIGUSR1:
                stop_processes(self._servers)
                if self._owns_pid_file() or not self._home.exists():
                    stop_members(self._home)
            log.info("Stopped")

    def _start_processes(self) -> None:
        home = self._home
        self._digest = compute_settings_digest(home)
        stop_roles(home)
        provisioner = Provisioner(home)
        provisioner.launch()
        self._start_servers()

        self._send_message(progress="Preparing the database and the stores")
        provisioner.notify_servers_ready()
        wait_until_ready([provisioner], self._check_signal)

        self._send_message(progress="Starting the workers")
        self._settings = load_settings(home)
        self._roles = [Role(home, name) for name in (SERVICE, *list_roles(self._settings))]
        for role in self._roles:
            role.launch()
        wait_until_ready(self._roles, self._check_signal)
        self._record_started_stack()

    def _record_started_stack(self) -> None:
        names = [process.name for process in self._servers + self._roles]
        write_started_stack(self._home, StartedStack(names, self._digest))

    def _start_servers(self) -> None:
        """Start the servers for which no external URL is set, and publish their addresses."""
        settings, published = load_settings(self._home), read_addresses(self._home)

        def is_managed(setting: str) -> bool:
            return getattr(settings, setting) in (None, published.get(setting))

        servers: dict[str, Postgres | Redis] = {
            "broker_url": Redis(self._home),
            "database_url": Postgres(self._home),
        }
        managed = {setting: server for setting, server in servers.items() if is_managed(setting)}
        stop_processes([server for setting, server in servers.items() if setting not in managed])
        self._servers = list(managed.values())
        for server in self._servers:
            if not server.pid:
                self._send_message(progress=f"Starting {server.name.title()}")
                server.launch()
        wait_until_ready(self._servers, self._check_signal)

        addresses = {setting: server.url for setting, server in managed.items()}
        if is_managed("search_listen"):
            addresses["search_listen"] = f"unix:{get_socket_directory(self._home) / 'search.sock'}"
        write_addresses(self._home, addresses)

    def _monitor_processes(self) -> None:
        monitors = [
            ProcessMonitor(process, time.monotonic()) for process in self._servers + self._roles
        ]
        supervisor = Process(self._home, SUPERVISOR)
        while self._signal is None and self._owns_pid_file():
            self._reconcile_roles(monitors)
            for monitor in monitors:
                monitor.restart_if_exited(time.monotonic())
            logs.rotate_log(supervisor.log)
            time.sleep(POLL_SECONDS)

    def _reconcile_roles(self, monitors: list[ProcessMonitor]) -> None:
        """Start the instances that were added to this home, and stop those that have retired."""
        expected_names = {SERVICE, *list_roles(self._settings)}
        retired = [role for role in self._roles if role.name not in expected_names]
        added = [
            Role(self._home, name) for name in expected_names - {role.name for role in self._roles}
        ]
        if retired or added:
            stop_processes(retired)
            self._roles = [*(role for role in self._roles if role not in retired), *added]
            monitors[:] = [monitor for monitor in monitors if monitor.process not in retired]
            monitors += [ProcessMonitor(role, time.monotonic(), restart_at=0) for role in added]
            with contextlib.suppress(OSError):  # A full disk must not end the supervisor.
                self._record_started_stack()

    def _owns_pid_file(self) -> bool:
        """Return False once the home has been deleted or moved."""
        return Process(self._home, SUPERVISOR).pid == os.getpid()

    def _check_signal(self) -> None:
        if self._signal is not None:
            raise SetupError("The stack was stopped while it was starting.")

    def _send_message(self, **message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # The `up` process may have exited.
            os.write(self._pipe_fd, f"{json.dumps(message)}\n".encode())


if __name__ == "__main__":
    # A core dump would hold what a process had in memory. Every child inherits the limit.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    Supervisor(Path(sys.argv[1]), int(sys.argv[2])).run()
