import os
import pwd
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile

import kombu
import psutil
import psycopg
import pytest

from efface.local.process import wait_until
from efface.local.servers import Postgres, Redis
from efface.local.sockets import get_socket_directory
from efface.local.stack import stop_stack
from efface.local.state import list_processes
from efface_registry.errors import SetupError


def run_query(server, query):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture(scope="module")
def cold_copy(tmp_path_factory):
    server = Postgres(tmp_path_factory.mktemp("original"))
    server.start()
    try:
        run_query(server, "CREATE TABLE kept AS SELECT 'still here' AS note")
    finally:
        stop_stack(server.home)
    return server.data_directory


@pytest.fixture
def home(tmp_path, cold_copy):
    home = tmp_path / "home"
    shutil.copytree(cold_copy, home / "postgres")
    yield home
    stop_stack(home)
    shutil.rmtree(home)


@pytest.fixture
def postgres(home):
    server = Postgres(home)
    server.start()
    return server


def test_a_cold_copy_starts_with_its_data_and_our_settings(postgres):
    assert run_query(postgres, "SELECT note FROM kept") == "still here"
    assert run_query(postgres, "SELECT current_database()") == "efface"
    expected = {
        "is_superuser": "on",
        "server_encoding": "UTF8",
        "listen_addresses": "",
        "wal_level": "minimal",
        "wal_recycle": "off",
        "fsync": "on",
    }
    assert {name: run_query(postgres, f"SHOW {name}") for name in expected} == expected
    assert stat.S_IMODE(postgres.home.stat().st_mode) == 0o700


def test_alter_system_overrides_our_settings(postgres):
    run_query(postgres, "ALTER SYSTEM SET wal_recycle = on")
    run_query(postgres, "ALTER SYSTEM SET port = 6001")
    postgres.stop()
    assert postgres.pid is None
    postgres.start()
    assert run_query(postgres, "SHOW wal_recycle") == "on"


def test_a_tcp_port_can_be_opened_but_needs_a_password(home):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server = Postgres(home, {"listen_addresses": "127.0.0.1", "port": str(port)})
    server.start()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(f"postgresql://efface@127.0.0.1:{port}/efface")
    run_query(server, "ALTER ROLE efface PASSWORD 'sesame'")
    psycopg.connect(f"postgresql://efface:sesame@127.0.0.1:{port}/efface").close()


def test_failed_statements_leave_no_value_in_the_log(postgres):
    run_query(postgres, "CREATE UNIQUE INDEX ON kept (note)")
    for statement in ("SELECT 'still here'::uuid", "INSERT INTO kept VALUES ('still here')"):
        with pytest.raises(psycopg.Error, match="still here"):
            run_query(postgres, statement)
    postgres.stop()
    assert "ready to accept connections" in postgres.log.read_text()
    assert "still here" not in postgres.log.read_text()


def test_a_bad_setting_fails_with_the_end_of_the_log(home):
    with pytest.raises(SetupError, match=r"(?s)postgres exited with code 1.*wal_level"):
        Postgres(home, {"wal_level": "plenty"}).start()
    assert list_processes(home) == {}


def test_a_directory_that_is_not_a_cluster_is_left_as_it_is(home):
    (home / "postgres" / "PG_VERSION").unlink()
    with pytest.raises(SetupError, match="not a Postgres data directory"):
        Postgres(home).start()
    assert (home / "postgres" / "global" / "pg_control").exists()


def test_data_of_a_version_that_is_not_installed_names_that_version(home):
    (home / "postgres" / "PG_VERSION").write_text("99\n")
    with pytest.raises(SetupError, match=r"needs PostgreSQL 99.*install postgresql.99"):
        Postgres(home).start()


def test_a_crashed_postgres_starts_though_another_process_now_has_its_pid(postgres):
    owner = postgres.data_directory.stat().st_uid
    crashed = postgres.pid
    os.kill(crashed, signal.SIGKILL)
    assert wait_until(lambda: not list_processes(postgres.home), 30)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=owner) as unrelated_process:
        for file in (
            postgres.data_directory / "postmaster.pid",
            postgres.home / "run/pids/postgres",
        ):
            file.write_text(file.read_text().replace(str(crashed), str(unrelated_process.pid), 1))
        Postgres(postgres.home).stop()
        Postgres(postgres.home).start()
        assert run_query(postgres, "SELECT note FROM kept") == "still here"
        assert unrelated_process.poll() is None


def test_a_copy_of_a_running_home_is_separate_from_it(postgres, tmp_path):
    copy = Postgres(tmp_path / "copy")
    run_query(postgres, "CHECKPOINT")
    shutil.copytree(postgres.home, copy.home, ignore=shutil.ignore_patterns("sockets"))
    try:
        assert not stop_stack(copy.home)
        copy.start()
        run_query(copy, "UPDATE kept SET note = 'changed'")
    finally:
        stop_stack(copy.home)
    assert run_query(postgres, "SELECT note FROM kept") == "still here"


def test_both_servers_run_in_a_home_with_a_long_and_odd_path(tmp_path):
    home = tmp_path / ('Zoë\'s "memory" 記憶 100% ' * 6) / "home"
    postgres, redis = Postgres(home), Redis(home)
    try:
        postgres.start()
        redis.start()
        sockets = get_socket_directory(home)
        assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
        assert run_query(postgres, "SELECT 1") == 1
        with kombu.Connection(redis.url) as broker:
            settings = broker.default_channel.client.config_get()
        assert (settings["save"], settings["appendonly"], settings["port"]) == ("", "no", "0")
        assert settings["maxmemory-policy"] == "noeviction"
    finally:
        stop_stack(home)
    assert not sockets.exists()


def test_the_servers_run_for_an_ordinary_user():
    account = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, account.pw_uid, -1)
        output = subprocess.check_output(
            [sys.executable, "-c", AS_ORDINARY_USER, home, str(account.pw_uid)], cwd="/"
        )
    assert output.split() == [b"%d" % account.pw_uid] * 2


# Imports come first, since root's Python may be unreadable to the other user.
AS_ORDINARY_USER = """
import os, pathlib, sys
from efface.local.servers import Postgres, Redis
from efface.local.stack import stop_stack
import psutil

home = pathlib.Path(sys.argv[1])
os.setuid(int(sys.argv[2]))
try:
    for server in (Postgres(home), Redis(home)):
        server.start()
        print(psutil.Process(server.pid).uids().effective)
finally:
    stop_stack(home)
"""


def test_postgres_runs_as_no_account_but_the_caller(postgres):
    other_uids = {account.pw_uid for account in pwd.getpwall()} - {os.geteuid()}
    assert psutil.Process(postgres.pid).uids().effective not in other_uids | {0}
