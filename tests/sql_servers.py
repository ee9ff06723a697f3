"""Empty PostgreSQL, MariaDB and SQLite databases. Import the fixtures that a test module needs:

    from sql_servers import database, postgres_database  # noqa: F401

Each server starts on first use, and stops when the test process exits.
"""

import atexit
import getpass
import shutil
import subprocess
import tempfile
import time
import uuid
from functools import cache
from pathlib import Path

import pymysql
import pytest
import sqlalchemy

from efface.local.process import stop_processes
from efface.local.servers import Postgres

DIALECTS = ["postgresql", "mysql", "sqlite"]


class SqlDatabase:
    """One database. `url` is as a user would write it, and `run_sql` commits each statement."""

    def __init__(self, dialect, url, data_directory):
        self.dialect, self.url, self.data_directory = dialect, url, data_directory
        driver = {"postgresql": "+psycopg", "mysql": "+pymysql", "sqlite": ""}[dialect]
        self.engine = sqlalchemy.create_engine(
            url.replace("://", f"{driver}://", 1),
            isolation_level="AUTOCOMMIT",
            poolclass=sqlalchemy.NullPool,
        )

    def run_sql(self, *statements):
        """Run `statements`, in which "name" is an identifier, and return the last one's rows."""
        with self.engine.connect() as connection:
            cursor = connection.connection.cursor()
            if self.dialect == "mysql":
                cursor.execute("SET sql_mode = concat(@@sql_mode, ',ANSI_QUOTES')")
            for statement in statements:
                cursor.execute(statement)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else []

    def read_bytes(self):
        paths = (path for path in self.data_directory.rglob("*") if path.is_file())
        return b"".join(path.read_bytes() for path in paths)


def _create_directory():
    directory = Path(tempfile.mkdtemp(prefix="efface-sql-"))
    directory.chmod(0o755)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


@cache
def start_postgres():
    server = Postgres(_create_directory(), {"wal_level": "replica"})
    server.start()
    atexit.register(stop_processes, [server])
    return server


@cache
def start_mariadb():
    """Start MariaDB with no TCP port, and return its directory, which has `socket` and `data`."""
    directory = _create_directory()
    options = ["--no-defaults", f"--datadir={directory}/data", f"--user={getpass.getuser()}"]
    options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=2"]
    install_options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
    subprocess.run(
        ["mariadb-install-db", *options, *install_options], check=True, capture_output=True
    )
    options += [f"--socket={directory}/socket", f"--log-error={directory}/log", "--skip-networking"]
    program = shutil.which("mariadbd") or "/usr/sbin/mariadbd"
    process = subprocess.Popen(
        [program, *options, "--character-set-server=utf8mb4"], stderr=subprocess.DEVNULL
    )
    atexit.register(lambda: (process.kill(), process.wait()))
    deadline = time.monotonic() + 60
    while True:
        try:
            pymysql.connect(unix_socket=f"{directory}/socket", user="root").close()
            return directory
        except pymysql.OperationalError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((directory / "log").read_text()) from None
            time.sleep(0.05)


def create_database(dialect, directory, options=""):
    """Return a new SqlDatabase. SQLite's is in `directory`. `options` follow CREATE DATABASE."""
    name = f"db{uuid.uuid4().hex[:12]}"
    if dialect == "sqlite":
        (directory / name).mkdir()
        (directory / name / "app.db").touch()
        return SqlDatabase(dialect, f"sqlite:///{directory / name}/app.db", directory / name)
    if dialect == "mysql":
        home = start_mariadb()
        server_url, data_directory = f"mysql://root@/?unix_socket={home}/socket", home / "data"
    else:
        server_url, data_directory = start_postgres().url, start_postgres().data_directory
    SqlDatabase(dialect, server_url, data_directory).run_sql(f"CREATE DATABASE {name} {options}")
    address, _, query = server_url.partition("?")
    return SqlDatabase(dialect, f"{address.rpartition('/')[0]}/{name}?{query}", data_directory)


@pytest.fixture(params=DIALECTS)
def database(request, tmp_path):
    """An empty database of each dialect."""
    return create_database(request.param, tmp_path)


@pytest.fixture
def postgres_database(tmp_path):
    return create_database("postgresql", tmp_path)


@pytest.fixture
def mariadb_database(tmp_path):
    return create_database("mysql", tmp_path)


@pytest.fixture
def sqlite_database(tmp_path):
    return create_database("sqlite", tmp_path)
