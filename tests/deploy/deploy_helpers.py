"""Servers as an operator would run them: apart from Efface's home, and reached over TCP."""

import contextlib
import os
import shutil
import signal
import socket
from pathlib import Path

import psycopg
from harness import wait_until

from efface.local.process import Process
from efface.local.servers import Postgres

LOOPBACK = "127.0.0.1"


def find_free_ports(count):
    with contextlib.ExitStack() as exit_stack:
        sockets = [
            exit_stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def find_program(name, *directories):
    """Return the path of executable `name`, searching `directories`, PATH and /usr/sbin."""
    path = shutil.which(
        name, path=os.pathsep.join([*directories, *os.get_exec_path(), "/usr/sbin"])
    )
    assert path, f"{name} is missing: `make test` installs it"
    return path


def find_files_containing(directory: Path, text):
    """Return the relative paths of the files under `directory` that contain `text`."""
    paths = set()
    for path in directory.rglob("*", recurse_symlinks=True):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and text.encode() in path.read_bytes():
                paths.add(str(path.relative_to(directory)))
    return paths


class Daemon(Process):
    """Runs `command`, logging to `directory/logs`. With `port`, it is ready once it listens."""

    def __init__(self, directory, name, command, port=None, **options):
        super().__init__(directory, name)
        self.port = port
        self._command, self._options = command, options

    def launch(self):
        self._spawn(self._command, **self._options)

    def is_ready(self):
        if self.port is None:
            return True
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def kill(self):
        if pid := self.pid:
            os.killpg(pid, signal.SIGKILL)
            wait_until(lambda: not self.pid and not (self.port and self.is_ready()))


class TcpPostgres(Postgres):
    def __init__(self, directory, settings={}):  # noqa: B006
        [self.port] = find_free_ports(1)
        defaults = {"shared_buffers": "32MB", "listen_addresses": LOOPBACK, "port": str(self.port)}
        super().__init__(directory, defaults | settings)

    def execute_as_admin(self, *statements):
        """Run statements as the superuser, and return the last one's rows."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursors = [connection.execute(statement) for statement in statements]
            return cursors[-1].fetchall() if cursors[-1].description else []
