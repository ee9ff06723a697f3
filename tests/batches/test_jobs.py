"""Forgets that arrive by queue, or with an application's own transaction."""

import base64
import hmac
import json
import os
import signal
import threading
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
import redis
from celery import Celery
from harness import QUICK_EMBEDDER, Stack, make_canary, wait_until

import efface
from efface.local.servers import Redis

SECRET = os.urandom(32)


class CallbackHandler(BaseHTTPRequestHandler):
    """The application's endpoint. It checks signatures as docs/how-to/jobs.md says."""

    def do_POST(self):
        body, headers = self.rfile.read(int(self.headers["content-length"])), self.headers
        signed_content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        expected = b"v1," + base64.b64encode(hmac.digest(SECRET, signed_content, "sha256"))
        if headers["webhook-signature"].encode() != expected:
            status = 401
        else:
            status = 503 if self.server.is_down else 204
        self.server.calls.append((status, headers["webhook-id"], json.loads(body)))
        self.send_response(status)
        if status == 503 and self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), CallbackHandler) as server:
        server.calls, server.is_down, server.retry_after = [], False, None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """The application's broker, separate from Efface's."""
    home = tmp_path_factory.mktemp("broker")
    for directory in ("logs", "run"):
        (home / directory).mkdir()
    server = Redis(home)
    server.launch()
    wait_until(server.is_ready)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, broker, endpoint):
    settings = f"""
        jobs_broker_url = "{broker.url}"
        callback_url = "http://127.0.0.1:{endpoint.server_port}/erasures"
        callback_secret = "whsec_{base64.b64encode(SECRET).decode()}"
    """
    module_stack = Stack(tmp_path_factory.mktemp("jobs"), QUICK_EMBEDDER + settings).start()
    yield module_stack
    module_stack.stop()


@pytest.fixture(scope="module")
def app(broker):
    with Celery("shop", broker=broker.url, set_as_current=False) as shop:
        yield shop


@pytest.fixture
def send_job(app, mem):
    def send_job(**job):
        job = {"tenant": mem.tenant} | job
        return app.send_task("efface.forget", kwargs=job, queue="efface.jobs").id

    return send_job


@pytest.fixture
def queue(broker):
    with redis.Redis(unix_socket_path=broker.url.partition("://")[2].partition("?")[0]) as client:
        yield client


def wait_for_callbacks(endpoint, field, value, status=204):
    def find_callbacks():
        return [
            (id, event)
            for response_status, id, event in endpoint.calls
            if response_status == status and event["data"][field] == value
        ]

    return wait_until(find_callbacks)


def test_a_job_erases_people_and_keys_and_calls_back(stack, mem, send_job, endpoint, queue):
    subject, key = make_canary(), make_canary()
    mem.write(f"user:{subject}", "diet", "vegan")
    mem.write("org:acme", "call", "they spoke")
    mem.write("user:bo", "diet", "kept")
    task = send_job(
        subjects=[subject],
        keys=[["org:acme", "call"]],
        idempotency_key=key,
        case="DSR-1",
        received="2027-01-31",
    )
    [(id, event)] = wait_for_callbacks(endpoint, "task", task)
    assert (event["type"], event["data"]["id"]) == ("erasure.finished", id)
    assert [event["data"][name] for name in ("status", "records", "case")] == [
        "scrubbed",
        2,
        "DSR-1",
    ]
    assert [str(row.due) for row in mem.batch(id).outcomes()] == ["2027-02-28"] * 2
    assert list(mem.scopes()) == ["user:bo"]
    assert subject not in json.dumps(event)
    assert stack.find_residue(subject, key) == {}
    assert not queue.exists("efface.jobs", "efface.unacked")


def test_a_job_that_is_sent_again_runs_once(mem, send_job, endpoint):
    mem.write("user:bo", "diet", "kept")
    wait_for_callbacks(endpoint, "task", send_job(subjects=["ana"], idempotency_key="ticket-1"))
    send_job(subjects=["ana"], idempotency_key="ticket-1")
    [(_, event)] = wait_for_callbacks(
        endpoint, "task", send_job(subjects=["bo"], idempotency_key="ticket-1")
    )
    assert (event["type"], "other people" in event["data"]["refusal"]) == ("erasure.refused", True)
    assert list(mem.scopes()) == ["user:bo"]
    assert [batch.status for batch in mem.batches()] == ["refused", "scrubbed"]


def test_after_a_reinstatement_a_new_task_runs_and_a_redelivery_does_not(
    mem, app, send_job, endpoint
):
    job = {"subjects": ["ana"], "idempotency_key": "account-7", "tenant": mem.tenant}
    wait_for_callbacks(endpoint, "task", first_task_id := send_job(**job))
    mem.write("user:ana", "diet", "new", ticket=mem.reinstate(subject="ana", reason="BACK"))
    mem.write("user:bo", "diet", "kept")
    app.send_task("efface.forget", kwargs=job, queue="efface.jobs", task_id=first_task_id)
    wait_for_callbacks(endpoint, "task", send_job(subjects=["cy"]))
    assert sorted(mem.scopes()) == ["user:ana", "user:bo"]
    wait_for_callbacks(endpoint, "task", send_job(**job))
    assert list(mem.scopes()) == ["user:bo"]


def test_the_digest_form_sends_no_identifier_through_the_broker(stack, mem, send_job, endpoint):
    subject = f"{make_canary()}@example.com"
    mem.write(f"user:{subject}", "diet", "vegan")
    digest = stack.run_cli_json("digest", "--subject", subject.upper(), tenant=mem.tenant)["digest"]
    assert (digest, subject in digest) == (mem.digest(subject), False)
    [(_, event)] = wait_for_callbacks(endpoint, "task", send_job(digests=[digest]))
    assert event["data"]["records"] == 1
    with pytest.raises(efface.MemoryForgotten):
        mem.read(f"user:{subject}", "diet")


def test_a_bad_job_is_refused_whole_and_called_back(stack, mem, send_job, endpoint):
    subject = make_canary()
    mem.write("user:ana", "diet", "kept")
    jobs = [
        {},
        {"subjects": []},
        {"subjects": subject},
        {"subjects": ["ana", " "]},
        {"subjects": ["ana"], subject: "an unknown argument"},
        {"subjects": ["ana"], "received": subject},
        {"subjects": ["ana"], "received": "0001-01-01T00:00:00"},
        {"subjects": ["ana"], "case": f"{subject} is suing"},
        {"keys": [["user:ana", ""]]},
        {"keys": ["user:ana"]},
        {"digests": [subject]},
        {"digests": [mem.for_tenant("another").digest("ana")]},
        {"subjects": ["ana"], "tenant": None},
    ]
    for task in [send_job(**job) for job in jobs]:
        [(_, event)] = wait_for_callbacks(endpoint, "task", task)
        assert (event["type"], event["data"]["status"]) == ("erasure.refused", "refused")
    assert mem.read("user:ana", "diet").value == "kept"
    assert stack.find_residue(subject) == {}
    url = f"{stack.run_cli_json('status')['url']}/v1/batches/{mem.batches()[0].id}"
    token = {"Authorization": f"Bearer {mem.create_token('viewer').token}"}
    response_status = httpx2.get(url, headers=token, trust_env=False)
    assert (response_status.status_code, "erased nothing" in response_status.text) == (422, True)


def test_a_job_for_a_tenant_without_data_is_refused_and_blocks_nothing(mem, send_job, endpoint):
    mem.write("user:ana", "diet", "vegan")
    mem.write("user:bo", "diet", "kept")
    misspelt = send_job(subjects=["bo"], tenant=f"{mem.tenant}-misspelt")
    [(_, event)] = wait_for_callbacks(endpoint, "task", misspelt)
    assert event["type"] == "erasure.refused"
    wait_for_callbacks(endpoint, "task", send_job(subjects=["ana"]))
    assert list(mem.scopes()) == ["user:bo"]


def test_a_message_that_is_not_a_job_is_counted_and_blocks_nothing(
    stack, mem, app, send_job, endpoint
):
    subject, initial_refused_count = make_canary(), mem.status().intake.refused_jobs
    app.send_task("efface.froget", kwargs={"subjects": [subject]}, queue="efface.jobs")
    app.send_task("efface.forget", [subject], queue="efface.jobs")
    app.send_task("efface.forget", [subject], queue="efface.jobs", serializer="pickle")
    wait_for_callbacks(endpoint, "task", send_job(subjects=["ana"]))
    assert mem.status().intake.refused_jobs == initial_refused_count + 3
    assert stack.find_residue(subject) == {}


def test_a_job_that_expired_in_the_queue_is_called_back_as_refused(mem, app, endpoint):
    job = {"subjects": ["ana"], "tenant": mem.tenant}
    expired_at = datetime.now(UTC) - timedelta(minutes=1)
    task = app.send_task("efface.forget", kwargs=job, queue="efface.jobs", expires=expired_at).id
    [(id, event)] = wait_for_callbacks(endpoint, "task", task)
    assert event["type"] == "erasure.refused"
    assert "expired" in mem.batch(id).summary().refusal


def test_a_callback_is_retried_until_it_is_accepted(stack, mem, send_job, endpoint):
    endpoint.is_down = True
    try:
        [(id, _), *_] = wait_for_callbacks(
            endpoint, "task", task := send_job(subjects=["ana"]), status=503
        )
        assert "503" in wait_until(lambda: mem.batch(id).summary().callback_error)
        assert mem.status().intake.callbacks_owed
        assert "undelivered. The webhook answered 503" in str(stack.run_cli_json("doctor", code=1))
    finally:
        endpoint.is_down = False
    assert [callback_id for callback_id, _ in wait_for_callbacks(endpoint, "task", task)] == [id]
    wait_until(lambda: mem.batch(id).summary().callback_error is None)


def test_a_callback_is_not_repeated_before_retry_after(stack, mem, send_job, endpoint):
    endpoint.is_down, endpoint.retry_after = True, "4"
    try:
        sent_at = datetime.now(UTC)
        [(id, _)] = wait_for_callbacks(
            endpoint, "task", task := send_job(subjects=["ana"]), status=503
        )
    finally:
        endpoint.is_down, endpoint.retry_after = False, None
    query = "SELECT callback_at FROM efface.batches WHERE id = %s AND callback_error IS NOT NULL"
    [(retry_at,)] = wait_until(lambda: stack.run_sql(query, id))
    assert retry_at > sent_at + timedelta(seconds=3.9)
    wait_for_callbacks(endpoint, "task", task)


def test_a_job_stays_in_the_broker_until_it_is_fenced(stack, mem, send_job, endpoint, queue):
    mem.write("user:ana", "diet", "vegan")
    stack.run_sql("ALTER FUNCTION efface.stage_batch RENAME TO out_of_order")
    try:
        task = send_job(subjects=["ana"])
        wait_until(lambda: "A job is waiting" in (stack.home / "logs/jobs.log").read_text())
        assert queue.hlen("efface.unacked") == 1
        os.kill(original_pid := stack.get_pid("jobs"), signal.SIGTERM)
        wait_until(lambda: stack.get_pid("jobs") != original_pid)
    finally:
        stack.run_sql("ALTER FUNCTION efface.out_of_order RENAME TO stage_batch")
    [(_, event)] = wait_for_callbacks(endpoint, "task", task)
    assert event["data"]["records"] == 1


def test_a_forget_commits_or_rolls_back_with_the_applications_transaction(stack, mem, endpoint):
    subject, role = make_canary(), f"shop_{uuid.uuid4().hex}"
    mem.write(f"user:{subject}", "diet", "vegan")
    stack.run_sql(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA efface TO {role}")
    with stack.connect_postgres(autocommit=False, user=role) as connection:
        connection.execute("SET default_transaction_isolation = serializable")
        connection.commit()
        rolled_back_id = mem.enqueue_forget(connection, [subject])
        connection.rollback()
        with pytest.raises(efface.MemoryNotFound):
            mem.batch(rolled_back_id)

        id = mem.enqueue_forget(connection, [subject], idempotency_key="account-7")
        assert mem.enqueue_forget(connection, [subject], idempotency_key="account-7") == id
        # The open transaction blocks no write and no other forget.
        mem.write(f"user:{subject}", "late", "text")
        mem.forget_subject("bo")
        assert mem.read(f"user:{subject}", "diet").value == "vegan"
    [(_, event)] = wait_for_callbacks(endpoint, "id", id)
    assert [event["data"][name] for name in ("source", "status", "records")] == [
        *("transaction", "scrubbed", 2)
    ]
    assert stack.find_residue(subject) == {}


def test_a_job_is_scheduled_cancelled_sent_again_and_started(mem, send_job, endpoint):
    for subject in ("ana", "bo"):
        mem.write(f"user:{subject}", "diet", "vegan")

    def wait_for_event(task_id, event_type):
        def find_events():
            calls = wait_for_callbacks(endpoint, "task", task_id)
            return [(id, event["data"]) for id, event in calls if event["type"] == event_type]

        return wait_until(find_events)[0]

    job = {"subjects": ["ana"], "idempotency_key": "account-7", "grace_period": "7d"}
    first_task_id = send_job(**job)
    scheduled_id, _ = wait_for_event(first_task_id, "erasure.scheduled")
    wait_for_event(send_job(action="approve", idempotency_key="account-7"), "erasure.refused")
    send_job(action="cancel", idempotency_key="account-7")
    cancelled_id, summary = wait_for_event(first_task_id, "erasure.cancelled")
    assert (summary["cancelled"], summary["cancelled_by"]) == (1, "job")
    assert cancelled_id != scheduled_id
    assert mem.lookup(subject="ana") is None

    second_task_id = send_job(**job)
    send_job(action="start", idempotency_key="account-7")
    assert wait_for_event(second_task_id, "erasure.finished")[1]["records"] == 1
    assert mem.read("user:bo", "diet").value == "vegan"
