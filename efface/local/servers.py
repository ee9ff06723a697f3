"""A private Postgres and a private Redis, on unix sockets."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import psutil

from efface.local.accounts import transfer_ownership
from efface.local.process import Process
from efface.local.programs import find_postgres, find_redis
from efface.local.sockets import get_socket_directory, get_socket_path
from efface_registry.errors import SetupError
from efface_stores.segments.files import sync_path

POSTGRES_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "unix_socket_permissions": "0700",
    "timezone": "UTC",
    "log_timezone": "UTC",
    "shared_buffers": "512MB",
    "max_connections": "200",
    "max_locks_per_transaction": "256",
    "jit": "off",
    "wal_level": "minimal",
    "max_wal_senders": "0",
    # Old WAL is deleted rather than reused: that of schema 5 holds plaintext.
    "wal_recycle": "off",
    "wal_init_zero": "off",
    # An error's own message can quote a value, so errors and warnings go to the client alone.
    "log_min_messages": "log",
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
    "log_parameter_max_length": "0",
    "log_parameter_max_length_on_error": "0",
    "log_checkpoints": "off",
    "log_autovacuum_min_duration": "-1",
}
REDIS_SETTINGS = {
    "port": "0",
    "unixsocketperm": "700",
    "save": "",
    "appendonly": "no",
    "maxmemory-policy": "noeviction",
    "crash-log-enabled": "no",
    "loglevel": "warning",
}
_INCLUDE = (
    "include 'efface.conf'  # Settings below this line, and ALTER SYSTEM, go over Efface's.\n"
)


class Postgres(Process):
    """A server with its data in `home/postgres`. `overrides` take precedence over the defaults.

    The superuser `efface` needs no password on the socket. Over TCP, every role needs one.
    """

    stop_signal = signal.SIGINT  # Fast shutdown: does not wait for clients to disconnect.
    stop_timeout_seconds = 60

    def __init__(self, home: Path, overrides: Mapping[str, str] = {}) -> None:
        super().__init__(home, "postgres")
        self.data_directory = (self.home / "postgres").resolve()
        self._settings = {**POSTGRES_SETTINGS, **overrides}
        self._socket_directory = get_socket_path(self.home) / "postgres"

    @property
    def url(self) -> str:
        port = self._read_pid_file_line(3) or self._settings["port"]
        url = f"postgresql://efface@/efface?host={self._socket_directory}&port={port}"
        if os.geteuid() != 0 and not self._socket_directory.is_relative_to(self.home):
            # After a reboot, anyone could make a directory of that name in /tmp and listen there.
            url += f"&requirepeer={quote(pwd.getpwuid(os.geteuid()).pw_name)}"
        return url

    def launch(self) -> None:
        if not self.data_directory.exists() or not any(self.data_directory.iterdir()):
            self._create_cluster()
        bin_directory = find_postgres(self._read_major_version())
        self._clear_stale_locks()
        self._write_config()
        with transfer_ownership(self.data_directory, self._socket_directory) as (
            (data, sockets),
            options,
        ):
            self._spawn([bin_directory / "postgres", "-D", data, "-k", sockets], **options)

    def is_ready(self) -> bool:
        return self._read_pid_file_line(7) in {"ready", "standby"} and self._read_pid_file_line(
            0
        ) == str(self.pid)

    def _read_pid_file_line(self, index: int) -> str:
        """Return line `index` of postmaster.pid: 0 is the pid, 3 the port and 7 the status."""
        try:
            lines = (self.data_directory / "postmaster.pid").read_bytes().splitlines()
            return lines[index].decode(errors="replace").strip()
        except OSError, IndexError:
            return ""

    def _create_cluster(self) -> None:
        """Run initdb in a temporary directory: an interruption must leave no partial cluster."""
        bin_directory = find_postgres()
        temp_directory = self.data_directory.with_name(f"{self.data_directory.name}.new")
        shutil.rmtree(temp_directory, ignore_errors=True)
        temp_directory.mkdir()
        initdb = "-U efface -E UTF8 --locale=C --auth-local=trust --auth-host=scram-sha-256"
        try:
            with (
                transfer_ownership(temp_directory, named_account=True) as ((data,), options),
                self.log.open("ab") as log,
            ):
                options |= {"stdout": subprocess.DEVNULL, "stderr": log, "check": True}
                subprocess.run([bin_directory / "initdb", "-D", data, *initdb.split()], **options)
                subprocess.run(
                    [
                        bin_directory / "postgres",
                        "--single",
                        "-D",
                        data,
                        "--exit_on_error=on",
                        "postgres",
                    ],
                    input=b"CREATE DATABASE efface\n",
                    **options,
                )
            (temp_directory / "postgresql.conf").write_text(_INCLUDE)
            temp_directory.rename(self.data_directory)
            sync_path(str(self.data_directory.parent))
        except subprocess.CalledProcessError:
            raise self.build_error("could not create its data directory") from None
        finally:
            shutil.rmtree(temp_directory, ignore_errors=True)

    def _read_major_version(self) -> int:
        try:
            return int((self.data_directory / "PG_VERSION").read_text().partition(".")[0])
        except FileNotFoundError, ValueError:
            raise SetupError(
                f"{self.data_directory} is not a Postgres data directory: no valid PG_VERSION."
            ) from None

    def _clear_stale_locks(self) -> None:
        """Remove lock files, which Postgres would treat as live if their pid has been reused."""
        with contextlib.suppress(ValueError, OSError, psutil.Error):
            owner = psutil.Process(int(self._read_pid_file_line(0)))
            if owner.name() == "postgres" and self.data_directory.samefile(owner.cwd()):
                raise SetupError(
                    f"A Postgres that Efface did not start (pid {owner.pid}) is using "
                    f"{self.data_directory}. Stop it first."
                )
        (self.data_directory / "postmaster.pid").unlink(missing_ok=True)
        shutil.rmtree(
            get_socket_directory(self.home) / self._socket_directory.name, ignore_errors=True
        )
        self._socket_directory.mkdir()

    def _write_config(self) -> None:
        quoted = {
            name: str(value).replace("\\", "\\\\").replace("'", "''")
            for name, value in self._settings.items()
        }
        lines = "".join(f"{name} = '{value}'\n" for name, value in quoted.items())
        (self.data_directory / "efface.conf").write_text(f"# Rewritten at every start.\n{lines}")
        config_path = self.data_directory / "postgresql.conf"
        with config_path.open("a+b") as file:
            file.seek(0)
            if b"'efface.conf'" not in file.read():
                file.write(f"\n{_INCLUDE}".encode())


class Redis(Process):
    """A broker without persistence: its messages only notify the workers."""

    def __init__(self, home: Path) -> None:
        super().__init__(home, "redis")
        self._socket = get_socket_path(self.home) / "redis.sock"

    @property
    def url(self) -> str:
        return f"redis+socket://{self._socket}"

    def launch(self) -> None:
        settings = REDIS_SETTINGS | {"unixsocket": str(self._socket)}
        options = [
            argument for name, value in settings.items() for argument in (f"--{name}", value)
        ]
        self._spawn([find_redis(), *options], cwd=get_socket_directory(self.home))

    def is_ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            return self.pid is not None and probe.connect_ex(str(self._socket)) == 0
