"""Jobs that the sender revokes, from a sender with transport options of its own."""

import json
import signal
import sys
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
import redis
from celery import Celery
from deploy.deploy_helpers import Daemon
from harness import QUICK_EMBEDDER, Stack, make_canary, wait_until

from efface.local.process import Process, stop_processes
from efface.local.servers import Redis

TRANSPORT_OPTIONS = {"global_keyprefix": "shop:", "sep": ":", "priority_steps": list(range(10))}
COUNTDOWN_SECONDS = 4
REVOKED = "The task was revoked"


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("broker"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, broker):
    lines = [f'jobs_broker_url = "{broker.url}"', "[jobs_transport_options]"]
    lines += [f"{name} = {json.dumps(value)}" for name, value in TRANSPORT_OPTIONS.items()]
    module_stack = Stack(
        tmp_path_factory.mktemp("revocation"), QUICK_EMBEDDER + "\n".join(lines)
    ).start()
    yield module_stack
    module_stack.stop()


def create_sender(broker, transport_options):
    sender = Celery("shop", broker=broker.url, set_as_current=False)
    sender.conf.broker_transport_options = transport_options
    return sender


@pytest.fixture(scope="module")
def sender(broker):
    with create_sender(broker, TRANSPORT_OPTIONS) as app:
        yield app


@pytest.fixture
def subjects(mem):
    for name in ("ana", "bo", "cy"):
        mem.write(f"user:{name}", "diet", "vegan")


pytestmark = pytest.mark.usefixtures("subjects")


def send_job(sender, mem, subject, **options):
    job = {"subjects": [subject], "tenant": mem.tenant}
    return sender.send_task("efface.forget", kwargs=job, queue="efface.jobs", **options).id


def wait_for_refusal(mem, task_id):
    """The job's refusal, or None once it has been accepted and fenced."""
    [summary] = wait_until(
        lambda: [
            batch for batch in mem.batches() if batch.task == task_id and batch.status != "queued"
        ],
        60,
    )
    return summary.refusal


def wait_for_listeners(stack):
    """Return when both listeners have handled every broadcast that has been sent."""
    query = "SELECT DISTINCT source FROM efface.revocation_coverage WHERE ended_at > %s"
    now = datetime.now(UTC)
    wait_until(lambda: {("jobs",), ("scheduler",)} <= set(stack.run_sql(query, now)))


@contextmanager
def stop_roles(stack, *names):
    with stack.pause_processes("supervisor"):
        stop_processes([Process(stack.home, name) for name in names])
        yield
    for name in names:
        stack.get_pid(name)


def test_a_revoked_job_is_not_run_and_the_others_are(stack, mem, sender):
    private_id, stamp = make_canary(), make_canary()
    mem.write("user:di", "diet", "vegan")
    mem.write("user:ed", "diet", "vegan")
    delay = {"countdown": COUNTDOWN_SECONDS}
    stamps = {"stamped_headers": ["account"], "account": stamp}
    with stack.pause_processes("jobs"):
        revoked = send_job(sender, mem, "ana", **delay)
        stamped = send_job(sender, mem, "cy", **delay, **stamps)
        send_job(sender, mem, "di", **delay, task_id=private_id)
        accepted = send_job(sender, mem, "ed", **delay)
        sender.control.revoke([revoked, private_id])
        sender.control.revoke_by_stamped_headers({"account": stamp})
    assert wait_for_refusal(mem, accepted) is None
    assert wait_for_refusal(mem, revoked) == wait_for_refusal(mem, stamped) == REVOKED
    wait_until(lambda: len(mem.batches()) == 4)
    assert sorted(mem.scopes()) == ["user:ana", "user:bo", "user:cy", "user:di"]
    assert stack.find_residue(private_id, stamp) == {}


def test_remote_control_gets_no_reply_and_cannot_stop_the_worker(stack, mem, sender):
    pid = stack.get_pid("jobs")
    task_id = send_job(sender, mem, "ana", countdown=COUNTDOWN_SECONDS)
    assert sender.control.inspect().scheduled() is None
    sender.control.shutdown()
    assert wait_for_refusal(mem, task_id) is None
    assert (stack.get_pid("jobs"), sorted(mem.scopes())) == (pid, ["user:bo", "user:cy"])


def test_a_revocation_is_honoured_across_a_restart_of_the_worker(stack, mem, sender):
    with stop_roles(stack, "jobs"):
        revoked = [send_job(sender, mem, "ana", countdown=1), send_job(sender, mem, "bo")]
        accepted = send_job(sender, mem, "cy", countdown=1)
        sender.control.revoke(revoked)
    assert [wait_for_refusal(mem, task_id) for task_id in revoked] == [REVOKED, REVOKED]
    assert wait_for_refusal(mem, accepted) is None
    assert sorted(mem.scopes()) == ["user:ana", "user:bo"]


def test_a_received_job_keeps_its_revocation_when_it_is_redelivered(stack, mem, sender):
    count_query = "SELECT count(*) FROM efface.delayed_jobs"
    [(count,)] = stack.run_sql(count_query)
    revoked, accepted = (send_job(sender, mem, name, countdown=8) for name in ("ana", "cy"))
    wait_until(lambda: stack.run_sql(count_query) == [(count + 2,)])
    sender.control.revoke(revoked)
    with stop_roles(stack, "jobs"):
        pass
    assert wait_for_refusal(mem, revoked) == REVOKED
    assert wait_for_refusal(mem, accepted) is None
    assert sorted(mem.scopes()) == ["user:ana", "user:bo"]


def test_a_delayed_job_is_refused_if_its_revocation_could_have_been_missed(stack, mem, sender):
    with stop_roles(stack, "jobs", "scheduler"):
        delayed = send_job(sender, mem, "ana", countdown=1)
        immediate = send_job(sender, mem, "cy")
        sender.control.revoke(delayed)
    assert "may have been revoked" in wait_for_refusal(mem, delayed)
    assert wait_for_refusal(mem, immediate) is None
    assert sorted(mem.scopes()) == ["user:ana", "user:bo"]


def test_the_applications_worker_supplies_missed_revocations(stack, mem, sender, broker, tmp_path):
    (tmp_path / "shop.py").write_text(
        f"from celery import Celery\napp = Celery(broker={broker.url!r})\n"
        f"app.conf.broker_transport_options = {TRANSPORT_OPTIONS!r}\n"
    )
    command = [sys.executable, "-m", "celery", "-A", "shop", "worker", "--pool=solo"]
    peer = Daemon(tmp_path, "peer", [*command, "--without-mingle"], cwd=tmp_path)
    peer.stop_signal = signal.SIGKILL
    peer.start()
    try:
        wait_until(
            lambda: any(statistics["uptime"] > 2 for statistics in get_statistics(sender)), 60
        )
        wait_for_listeners(stack)
        with stop_roles(stack, "jobs", "scheduler"):
            revoked = send_job(sender, mem, "ana", countdown=1)
            accepted = send_job(sender, mem, "cy", countdown=1)
            assert sender.control.revoke(revoked, reply=True, limit=1, timeout=30)
        assert wait_for_refusal(mem, revoked) == REVOKED
        assert wait_for_refusal(mem, accepted) is None
    finally:
        peer.stop()
    assert sorted(mem.scopes()) == ["user:ana", "user:bo"]


def get_statistics(sender):
    return (sender.control.inspect().stats() or {}).values()


def test_a_job_is_read_at_any_of_the_senders_priorities(mem, sender):
    assert wait_for_refusal(mem, send_job(sender, mem, "ana", priority=5)) is None
    assert sorted(mem.scopes()) == ["user:bo", "user:cy"]


def test_doctor_and_status_name_the_queues_that_no_worker_reads(stack, mem, broker):
    wait_for_listeners(stack)
    assert stack.run_cli_json("status")["job_problems"] == []
    with (
        create_sender(broker, {"global_keyprefix": "blog:"}) as other_prefix,
        create_sender(broker, TRANSPORT_OPTIONS | {"sep": "/"}) as other_separator,
    ):
        send_job(other_prefix, mem, "ana")
        send_job(other_separator, mem, "ana", priority=5)
    keys = ["blog:efface.jobs", "shop:efface.jobs/5"]
    try:
        checks = stack.run_cli_json("doctor", code=1)["checks"]
        problems = [check["detail"] for check in checks if check["name"] == "jobs"]
        assert [problem.split("'")[1] for problem in problems] == keys
        assert all("jobs waiting: 1" in problem for problem in problems)
        output = stack.run_cli("status").stdout
        assert [key for key in keys if key in output] == keys
    finally:
        path = broker.url.partition("://")[2].partition("?")[0]
        with redis.Redis(unix_socket_path=path) as client:
            client.delete(*keys)


def test_status_reports_jobs_that_wait_for_a_stopped_worker(stack, mem, sender):
    with stop_roles(stack, "jobs"):
        task_id = send_job(sender, mem, "ana")
        stack.run_sql("DELETE FROM efface.revocation_coverage WHERE source = 'jobs'")
        [problem] = stack.run_cli_json("status")["job_problems"]
        assert "its worker is unresponsive, so the queue is unread (jobs waiting: 1)" in problem
    assert wait_for_refusal(mem, task_id) is None
