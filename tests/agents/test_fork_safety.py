"""Clients that are created and used before a fork, and then used in both processes."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil
import pytest
from celery import Celery
from fork_app import exercise_clients, write_user_records
from harness import wait_until

import efface
from efface.langgraph import EffaceStore

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

TIMEOUT_SECONDS = 60
CALL_COUNT = 8


@pytest.fixture
def clients(mem):
    write_user_records(mem)
    clients = mem, efface.AsyncClient(mem), EffaceStore(mem, subject=1)
    exercise_clients(*clients, 0)
    return clients


def fork_child(function, *arguments):
    """Call `function` in a child, which exits with 0 if it returns and is killed if it hangs."""
    if pid := os.fork():
        return pid
    exit_code = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(TIMEOUT_SECONDS)
        function(*arguments)
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def get_socket_inodes():
    descriptors = {connection.fd for connection in psutil.Process().net_connections("all")}
    return {os.fstat(descriptor).st_ino for descriptor in descriptors}


def test_children_and_their_parent_each_get_their_own_results(clients):
    pids = [fork_child(exercise_clients, *clients, index) for index in range(1, CALL_COUNT)]
    try:
        exercise_clients(*clients, 0)
    finally:
        exit_codes = [wait_for_exit_code(pid) for pid in pids]
    assert exit_codes == [0] * len(pids)


def test_a_child_that_closes_its_client_leaves_the_parents_connections_open(clients, mem):
    def close_client():
        inherited_sockets = get_socket_inodes()
        mem.close()
        gc.collect()
        assert get_socket_inodes() == inherited_sockets

    gc.collect()
    backend_pid = mem.session.database.fetch_value("SELECT pg_backend_pid()")
    assert wait_for_exit_code(fork_child(close_client)) == 0
    assert mem.session.database.fetch_value("SELECT pg_backend_pid()") == backend_pid
    exercise_clients(*clients, 1)


def test_a_child_does_not_wait_for_connections_that_its_parent_has_borrowed(clients, mem):
    with contextlib.ExitStack() as borrowed:
        connections = [borrowed.enter_context(mem.session.database.connection()) for _ in range(16)]
        connections[0].execute("BEGIN")

        def use_clients_and_unwind():
            exercise_clients(*clients, 1)
            borrowed.close()

        assert wait_for_exit_code(fork_child(use_clients_and_unwind)) == 0
        assert connections[0].execute("COMMIT").statusmessage == "COMMIT"


def test_a_child_does_not_wait_for_a_thread_that_was_publishing_at_the_fork(clients, mem):
    publishing, forked = threading.Event(), threading.Event()

    def yield_instances_after_fork():
        publishing.set()
        forked.wait()
        yield "primary"

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(mem.session.notifier.notify_workers, yield_instances_after_fork())
        try:
            assert publishing.wait(TIMEOUT_SECONDS)
            pid = fork_child(exercise_clients, *clients, 1)
        finally:
            forked.set()
        assert future.result()
    assert wait_for_exit_code(pid) == 0


def test_a_child_gets_notifications_and_does_not_call_its_parents_subscribers(mem):
    subscriber_pids = set()
    mem.session.listener.subscribe(lambda: subscriber_pids.add(os.getpid()))
    wait_until(lambda: subscriber_pids)

    def wait_for_notification():
        notifications = threading.Semaphore(0)
        mem.session.listener.subscribe(notifications.release)
        notifications.acquire()  # The listener has connected.
        mem.session.database.fetch_rows("SELECT pg_notify('efface_progress', '')")
        notifications.acquire()
        assert subscriber_pids == {os.getppid()}

    assert wait_for_exit_code(fork_child(wait_for_notification)) == 0


def stop_process_group(process):
    process.terminate()
    try:
        process.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


@pytest.fixture
def start_server(stack, mem, tmp_path):
    """Return a function that runs a Python module in the environment that `fork_app` reads."""
    write_user_records(mem)
    environment = os.environ | {
        "EFFACE_HOME": str(stack.home),
        "FORK_APP_TENANT": mem.tenant,
        "FORK_APP_BROKER": stack.settings.broker_url,
        "FORK_APP_RESULTS": f"file://{tmp_path}",
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    with contextlib.ExitStack() as cleanup:

        def start_module(*arguments, **options):
            command = [sys.executable, "-m", *arguments]
            process = subprocess.Popen(
                command, env=environment, cwd=Path(__file__).parent, process_group=0, **options
            )
            cleanup.callback(stop_process_group, process)

        yield start_module


def assert_forked_workers_ran(results):
    """Each result is the pid that imported the application, and the pid that served the call."""
    [import_pid] = {import_pid for import_pid, _ in results}
    worker_pids = {worker_pid for _, worker_pid in results}
    assert import_pid not in worker_pids
    assert len(worker_pids) >= CALL_COUNT // 2


def test_gunicorn_workers_use_a_preloaded_client(start_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # Workers exit every two requests, which runs their finalizers while others are working.
        start_server(
            *("gunicorn", "--preload", "--workers=2", "--max-requests=2", "--no-control-socket"),
            *(f"--bind=fd://{listener.fileno()}", "fork_app:wsgi_app"),
            pass_fds=[listener.fileno()],
        )

    def send_request(index):
        response = httpx2.get(f"{url}/{index}", timeout=TIMEOUT_SECONDS, trust_env=False)
        return response.raise_for_status().json()

    with ThreadPoolExecutor(4) as executor:
        assert_forked_workers_ran(list(executor.map(send_request, range(CALL_COUNT))))


def test_celery_prefork_children_use_a_client_from_the_main_process(
    start_server, stack, mem, tmp_path
):
    start_server(
        *("celery", "--app=fork_app:celery_app", "--quiet", "worker", "--pool=prefork"),
        *("--concurrency=2", "--max-tasks-per-child=2"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    )
    broker_url, backend_url = stack.settings.broker_url, f"file://{tmp_path}"
    with Celery(broker=broker_url, backend=backend_url, set_as_current=False) as app:
        tasks = [
            app.send_task("exercise_clients", [index], queue=mem.tenant)
            for index in range(CALL_COUNT)
        ]
        assert_forked_workers_ran([task.get(TIMEOUT_SECONDS, interval=0.05) for task in tasks])
