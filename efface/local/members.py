"""The processes of a stack other than Postgres and Redis."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from efface.local.home import get_started_stack_path
from efface.local.one_shot import OneShotProcess
from efface.local.process import Process, get_python_environment, stop_processes
from efface.local.servers import Postgres, Redis
from efface.local.sockets import get_socket_path
from efface.local.state import SERVICE, list_processes
from efface_registry.config.settings import LOCAL_FILE

SUPERVISOR = "supervisor"


class Role(Process):
    """One `efface worker`, or the HTTP service."""

    def __init__(self, home: Path, name: str) -> None:
        super().__init__(home, name)
        self._ready_file = self.home / "run" / f"{name}.ready"

    def launch(self) -> None:
        self._ready_file.unlink(missing_ok=True)
        worker = ["efface", "worker", self.name, "--home"]
        module = ["efface.local.service"] if self.name == SERVICE else worker
        self._spawn([sys.executable, "-m", *module, self.home], env=get_python_environment())

    def is_ready(self) -> bool:
        try:
            return self._ready_file.read_text().strip() == str(self.pid)
        except FileNotFoundError:
            return False


class Provisioner(OneShotProcess):
    """A one-shot process, so that the supervisor never imports the stores or the model."""

    def __init__(self, home: Path) -> None:
        super().__init__(home, "provision")

    def launch(self) -> None:
        """Spawn the process. It imports while the servers start, then waits for a line on stdin."""
        self._spawn_module("efface.local.provisioner", stdin=subprocess.PIPE, bufsize=0)

    def notify_servers_ready(self) -> None:
        if self._child and self._child.stdin:
            with contextlib.suppress(BrokenPipeError), self._child.stdin as pipe:
                pipe.write(b"\n")  # `wait_until_ready` reports an early exit.


class Preflight(OneShotProcess):
    """Checks changed settings, with the workers' environment, before anything is stopped."""

    def __init__(self, home: Path) -> None:
        super().__init__(home, "settings-check")

    def launch(self) -> None:
        self._spawn_module("efface.local.preflight")


def create_process(home: Path, name: str) -> Process:
    if name == "postgres":
        return Postgres(home)
    return Redis(home) if name == "redis" else Role(home, name)


def stop_roles(home: Path) -> None:
    get_started_stack_path(home).unlink(missing_ok=True)
    names = list_processes(home).keys() - {SUPERVISOR, "postgres", "redis"}
    stop_processes([Role(home, name) for name in names])


def stop_members(home: Path) -> None:
    """Stop the roles, then the servers, and remove the published addresses and the sockets."""
    stop_roles(home)
    stop_processes([Postgres(home), Redis(home)])
    (home / LOCAL_FILE).unlink(missing_ok=True)
    shutil.rmtree(get_socket_path(home), ignore_errors=True)
