"""Through PgBouncer: session pooling works, and any other mode is refused."""

import os
import secrets
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from deploy_helpers import (
    LOOPBACK,
    Daemon,
    TcpPostgres,
    find_files_containing,
    find_free_ports,
    find_program,
)
from harness import QUICK_EMBEDDER, Stack, make_canary, search_keys

import efface
from efface_registry.db.pool import Database

PASSWORD = secrets.token_hex()
CONFIGURATION = """
[databases]
session = {server} pool_mode=session pool_size=60
transaction = {server} pool_mode=transaction pool_size=5
statement = {server} pool_mode=statement pool_size=5

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = {directory}/users.txt
admin_users = efface
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    postgres = TcpPostgres(tmp_path_factory.mktemp("pooled"))
    postgres.start()
    postgres.execute_as_admin(f"ALTER ROLE efface PASSWORD '{PASSWORD}'")
    yield postgres
    postgres.stop()


@pytest.fixture(scope="module")
def get_pooler_url(server):
    """Yield a function that returns the database's URL for a PgBouncer pool mode."""
    [port] = find_free_ports(1)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        target = f"host={LOOPBACK} port={server.port} dbname=efface"
        (directory / "users.txt").write_text(f'"efface" "{PASSWORD}"\n')
        (directory / "pgbouncer.ini").write_text(
            CONFIGURATION.format(server=target, host=LOOPBACK, port=port, directory=directory)
        )
        user = None
        if os.geteuid() == 0:  # PgBouncer refuses to run as root.
            os.chown(directory, user := 65_534, -1)
        command = [find_program("pgbouncer"), directory / "pgbouncer.ini"]
        pooler = Daemon(server.home, "pgbouncer", command, port, user=user, cwd=directory)
        pooler.start()
        yield lambda mode: f"postgresql://efface:{PASSWORD}@{LOOPBACK}:{port}/{mode}"
        pooler.stop()


@pytest.fixture(scope="module")
def stack(get_pooler_url, tmp_path_factory):
    settings = f"{QUICK_EMBEDDER}database_url = '{get_pooler_url('session')}'"
    pooled = Stack(tmp_path_factory.mktemp("home"), settings).start()
    yield pooled
    pooled.stop()


def make_home(stack, directory, url):
    """Return a home in `directory` that shares the keys and broker of `stack`, and uses `url`."""
    extra_settings = f"broker_url = '{stack.settings.broker_url}'\nkeys = '{stack.home / 'keys'}'"
    return Stack(directory, f"{QUICK_EMBEDDER}database_url = '{url}'\n{extra_settings}")


def test_in_session_mode_a_forget_is_scrubbed(server, stack, mem):
    generation = mem.write("org:a", "ana", word := make_canary(), subjects=["ana"])
    mem.write("org:a", "ben", retained_canary := make_canary(), subjects=["ben"])
    mem.sync()
    server.execute_as_admin("CHECKPOINT")
    key_id = stack.get_key_id(generation)
    assert stack.has_key(key_id)
    assert stack.find_residue(word)
    assert mem.forget_subject("ana", wait="scrubbed").records == 1
    assert not stack.has_key(key_id)
    assert (find_files_containing(server.data_directory, word), stack.find_residue(word)) == (
        set(),
        {},
    )
    assert search_keys(mem, "org:a", retained_canary) == ["ben"]


def test_in_session_mode_a_store_has_one_writer_and_its_lock_ends_with_it(stack, mem):
    stack.wait_for_instance_lock("inverted_index")
    with stack.connect_postgres() as second_writer:
        locking = second_writer.execute("SELECT efface.try_lock_instance('inverted_index')")
        assert locking.fetchone() == (False,)
    stack.kill("inverted_index")
    assert "inverted_index" in mem.forget_subject("cy").skipped


@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_other_modes_are_refused_to_clients_and_leave_no_setting_behind(
    stack, get_pooler_url, tmp_path, mode
):
    with pytest.raises(efface.SetupError, match="pool_mode = session"):
        make_home(stack, tmp_path, get_pooler_url(mode)).connect()
    with psycopg.connect(get_pooler_url(mode), autocommit=True) as other_connection:
        changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'commit|tcp'"
        assert other_connection.execute(changed).fetchall() == []


@pytest.mark.parametrize("command", ["migrate", "worker inverted_index", "doctor --json"])
def test_commands_fail_in_transaction_mode_and_name_the_remedy(
    stack, get_pooler_url, tmp_path, command
):
    completed = make_home(stack, tmp_path, get_pooler_url("transaction")).run_cli(*command.split())
    assert completed.returncode == 1
    assert "pool_mode = session" in completed.stdout + completed.stderr


@pytest.mark.parametrize("round_robin", [0, 1])
def test_transaction_mode_is_detected_in_a_busy_pool(get_pooler_url, round_robin):
    with psycopg.connect(get_pooler_url("pgbouncer"), autocommit=True) as console:
        console.pgconn.exec_(b"SET server_round_robin = %d" % round_robin)
        config_result = console.pgconn.exec_(b"SHOW CONFIG")
        config = {
            config_result.get_value(n, 0): config_result.get_value(n, 1)
            for n in range(config_result.ntuples)
        }
        assert int(config[b"server_round_robin"]) == round_robin
    stop = threading.Event()

    def run_competing_queries():
        with psycopg.connect(get_pooler_url("transaction"), autocommit=True) as other_connection:
            while not stop.is_set():
                other_connection.execute("SELECT pg_sleep(0.001)", prepare=False)

    competing_threads = [threading.Thread(target=run_competing_queries) for _ in range(3)]
    for other_connection in competing_threads:
        other_connection.start()
    try:
        with closing(Database(get_pooler_url("transaction"))) as database:
            for _ in range(20):
                with pytest.raises(efface.SetupError, match="pool_mode = session"):
                    database.open()
    finally:
        stop.set()
        for other_connection in competing_threads:
            other_connection.join()
