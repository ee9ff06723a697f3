"""Paused servers, killed servers and half-open connections.

The time limits are generous: they only distinguish a call that returns from one that hangs.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest
from harness import KEYRING, STORES, wait_until

import efface
from efface_registry.db.connection_timeout import WatchedConnection, time_limit
from efface_registry.db.pool import Database


@contextlib.contextmanager
def suspend_process_tree(pid):
    """Suspend process `pid` and its children for the duration of the block."""
    parent = psutil.Process(pid)
    parent.suspend()
    processes = [parent, *parent.children()]
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def assert_ends_within(max_seconds):
    started_at = time.monotonic()
    yield
    assert time.monotonic() - started_at < max_seconds


@pytest.fixture
def short_probe_intervals(monkeypatch):
    monkeypatch.setattr("efface_registry.db.connection_timeout._MIN_PROBE_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("efface_registry.db.connection_timeout._FAILED_PROBE_GRACE_SECONDS", 1)


@pytest.mark.usefixtures("short_probe_intervals")
def test_a_long_statement_is_not_cancelled_unless_its_caller_set_a_limit(stack):
    with contextlib.closing(Database(stack.settings.database_url)) as database:
        assert database.fetch_value("SELECT 1 FROM pg_sleep(1.5)") == 1
        with assert_ends_within(10), time_limit(0), pytest.raises(efface.Unavailable):
            database.fetch_value("SELECT 1 FROM pg_sleep(60)")
        assert database.fetch_value("SELECT 2") == 2
    assert not stack.run_sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")


@pytest.mark.usefixtures("short_probe_intervals")
def test_a_statement_that_stalls_while_it_is_being_sent_resumes_afterwards(stack, monkeypatch):
    with contextlib.closing(Database(stack.settings.database_url)) as database:
        backend = database.fetch_value("SELECT pg_backend_pid()")
        with contextlib.ExitStack() as pause:
            pause.enter_context(suspend_process_tree(backend))
            # The server resumes at the first probe, when the socket's buffers are already full.
            monkeypatch.setattr(
                WatchedConnection, "_is_statement_running", lambda _: not pause.close()
            )
            assert database.fetch_value("SELECT length(%s::text)", "x" * 20_000_000) == 20_000_000


def test_an_interrupted_statement_is_cancelled_and_its_connection_is_reused(stack):
    def interrupt_when_sleeping():
        wait_until(
            lambda: stack.run_sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        )
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with contextlib.closing(Database(stack.settings.database_url)) as database:
        backend_pid = database.fetch_value("SELECT pg_backend_pid()")
        threading.Thread(target=interrupt_when_sleeping).start()
        with pytest.raises(KeyboardInterrupt):
            database.fetch_value("SELECT 1 FROM pg_sleep(60)")
        assert database.fetch_value("SELECT pg_backend_pid()") == backend_pid


def test_with_postgres_paused_a_wait_ends_at_its_timeout_and_other_calls_fail(stack, mem):
    mem.write("user:ana", "diet", "peanuts")
    with stack.pause_processes("inverted_index"), contextlib.ExitStack() as pause:
        original_notify, postgres = mem.session.notifier.notify_workers, stack.get_pid("postgres")
        # The pause begins between the forget's commit and its wait.
        mem.session.notifier.notify_workers = lambda *_: pause.enter_context(
            suspend_process_tree(postgres)
        )
        with assert_ends_within(5), pytest.raises(efface.CascadeIncomplete) as raised:
            mem.forget_subject("ana", timeout=0.2)
        mem.session.notifier.notify_workers = original_notify
        with assert_ends_within(20), pytest.raises(efface.Unavailable):
            mem.read("user:ben", "diet")
    assert mem.receipt(raised.value.receipt.id, wait="erased").pending == []


def test_with_redis_paused_only_the_first_forget_waits_for_it(stack, mem):
    mem.forget_subject("ana")
    with suspend_process_tree(stack.get_pid("redis")), assert_ends_within(8):
        receipts = [mem.forget_subject(f"person-{n}", wait="fenced") for n in range(20)]
    assert mem.receipt(receipts[-1].id, wait="erased").pending == []


def test_a_paused_search_service_is_an_error_not_a_hang(stack, mem, monkeypatch):
    monkeypatch.setattr("efface_workers.runtime.service_client.TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("efface_workers.runtime.service_client._PROBE_INTERVAL_MILLISECONDS", 100)
    mem.write("org:acme", "menu", "lentil soup")
    mem.sync()
    with (
        suspend_process_tree(stack.get_pid("search")),
        assert_ends_within(15),
        pytest.raises(efface.Unavailable),
    ):
        mem.search("org:acme", "soup")
    assert wait_until(lambda: mem.search("org:acme", "soup"))[0].key == "menu"


def test_a_worker_whose_session_hangs_continues_in_a_new_one(stack, mem):
    worker_pid = stack.get_pid("inverted_index")
    mem.forget_subject("ben", wait="scrubbed")  # A later scrub could terminate the session.
    session_pid = stack.wait_for_instance_lock("inverted_index")
    with contextlib.ExitStack() as pause:
        with stack.pause_processes("inverted_index"):
            idle_query = "SELECT state = 'idle' FROM pg_stat_activity WHERE pid = %s"
            wait_until(lambda: stack.run_sql(idle_query, session_pid)[0][0])
            pause.enter_context(suspend_process_tree(session_pid))
        receipt = mem.forget_subject("ana", wait="fenced")
        log = stack.home / "logs" / "inverted_index.log"
        wait_until(lambda: "Another worker is running" in log.read_text())
    assert mem.receipt(receipt.id, wait="erased").pending == []
    assert stack.get_pid("inverted_index") == worker_pid


def test_a_session_that_the_server_still_keeps_is_ended_by_the_next(stack):
    lock_query = f"SELECT efface.try_lock_instance('{uuid.uuid4()}')"
    with contextlib.closing(Database(stack.settings.database_url)) as database:
        assert database.fetch_value(lock_query)
        with database.connection() as connection:
            half_open_fd = os.dup(connection.fileno())
            # Discard the Terminate message, as a network partition would.
            with open(os.devnull, "w") as null_file:  # noqa: PTH123
                os.dup2(null_file.fileno(), connection.fileno())
            connection.pgconn.finish()
        assert stack.run_sql(lock_query) == [(False,)]
        assert database.fetch_value(lock_query)
        os.close(half_open_fd)


def test_workers_keep_running_across_server_restarts(stack, mem):
    worker_pids = {name: stack.get_pid(name) for name in [*STORES, KEYRING, "scheduler"]}
    for server in ("redis", "postgres"):
        stack.kill(server)
        assert wait_until(lambda: mem.forget_subject(uuid.uuid4().hex)).pending == []
    assert {name: stack.get_pid(name) for name in worker_pids} == worker_pids


@pytest.mark.parametrize("role", ["scheduler", "search"])
def test_sigterm_ends_a_process_cleanly_though_its_broker_is_unreachable(stack, tmp_path, role):
    environment = {
        "EFFACE_DATABASE_URL": stack.settings.database_url,
        "EFFACE_KEYS": str(stack.settings.keys_directory),
        "EFFACE_BROKER_URL": f"redis+socket://{tmp_path}/absent.sock",
        "EFFACE_SEARCH_LISTEN": "127.0.0.1:0",
    }
    log = tmp_path / "log"
    command = [sys.executable, "-m", "efface", "worker", role, "--home", tmp_path]
    with log.open("w") as log_file:
        process = subprocess.Popen(command, env=os.environ | environment, stderr=log_file)
    try:
        ready_path = tmp_path / "run" / "search.ready"
        wait_until(lambda: ready_path.exists() or '"error", "role"' in log.read_text(), 60)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
    finally:
        process.kill()
