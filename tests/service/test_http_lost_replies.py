"""A call with an idempotency key runs once, wherever its connection to Postgres fails."""

from contextlib import closing, contextmanager

import psycopg
import pytest
from harness import make_canary
from http_helpers import ANA, BEN, DIET, assert_problem
from starlette.testclient import TestClient

from efface.http.app import create_app
from efface.http.state import Service
from efface_registry.db.pool import Database
from efface_registry.errors import Unavailable


class FaultyService:
    """The service in this process, with a hook on its connections to Postgres."""

    def __init__(self, client, monkeypatch):
        self._client = client
        self._monkeypatch = monkeypatch

    def post(self, path, body):
        return self._client.post(path, json=body, headers={"Idempotency-Key": "k1"})

    def post_with_fault(self, path, body, routine, *, committed=True, outage=False, error=None):
        """Fail the first statement that calls `routine`. With `outage`, fail all later ones too."""
        connect, run = Database.connection, psycopg.Cursor.execute
        faulty, failed = [], []

        def run_statement(cursor, query, *arguments, **options):
            if f"efface.{routine}(" in str(query) and not faulty:
                faulty.append(cursor.connection)
                if not committed:
                    raise Unavailable
            return run(cursor, query, *arguments, **options)

        @contextmanager
        def open_connection(database):
            if outage and failed:
                raise Unavailable
            with connect(database) as connection:
                yield connection
            if committed and connection in faulty and not failed:
                failed.append(connection)
                raise error or Unavailable

        with self._monkeypatch.context() as patch:
            patch.setattr(psycopg.Cursor, "execute", run_statement)
            patch.setattr(Database, "connection", open_connection)
            assert assert_problem(self.post(path, body), 503)["retryable"]
        assert faulty


@pytest.fixture
def service(stack, mem, monkeypatch):
    mem.write(f"user:{BEN}", "diet", "vegan")
    headers = {"Authorization": f"Bearer {mem.create_token('admin').token}"}
    with closing(Service(stack.settings)) as state:
        yield FaultyService(TestClient(create_app(state), headers=headers), monkeypatch)
    assert mem.read(f"user:{BEN}", "diet").value == "vegan"


@pytest.mark.parametrize("outage", [False, True])
def test_a_committed_write_is_not_repeated(service, mem, outage):
    body = DIET | {"value": "first"}
    service.post_with_fault("/v1/memories", body, "write", outage=outage)
    generation = mem.read(**DIET).generation
    mem.write(**DIET, value="later")
    assert_problem(service.post("/v1/memories", DIET | {"value": "another call"}), 422)
    assert service.post("/v1/memories", body).json() == {"generation": generation}
    assert mem.read(**DIET).value == "later"


def test_a_write_that_did_not_commit_runs_on_retry(service, mem):
    body = DIET | {"value": "first"}
    service.post_with_fault("/v1/memories", body, "write", committed=False)
    assert list(mem.records(DIET["scope"])) == []
    assert service.post("/v1/memories", body).status_code == 200
    assert mem.read(**DIET).value == "first"


def test_a_batch_of_writes_resumes_after_its_committed_rows(service, mem):
    body = {"rows": [{"scope": "org:acme", "key": str(i), "value": "first"} for i in range(200)]}
    service.post_with_fault("/v1/memories/batch", body, "write")
    assert 0 < len(list(mem.records("org:acme"))) < 200
    mem.write("org:acme", "0", "later")
    assert service.post("/v1/memories/batch", body).json() == {"written": 200, "refused": []}
    assert len(list(mem.records("org:acme"))) == 200
    assert mem.read("org:acme", "0").value == "later"


def test_a_committed_delete_spares_a_later_write(service, mem):
    mem.write(**DIET, value="first")
    service.post_with_fault("/v1/memories/delete", DIET, "delete_key")
    mem.write(**DIET, value="later")
    assert service.post("/v1/memories/delete", DIET).json() == {"deleted": True}
    assert mem.read(**DIET).value == "later"


def test_a_committed_erasure_is_not_repeated_after_a_reinstatement(service, mem):
    service.post_with_fault("/v1/erasures", {"subject": ANA}, "forget")
    mem.write(**DIET, value="later", ticket=mem.reinstate(subject=ANA, reason="BACK-1"))
    assert_problem(service.post("/v1/erasures", {"subject": ANA}), 409)
    assert mem.read(**DIET).value == "later"


def test_a_committed_batch_of_erasures_is_not_submitted_again(service, mem):
    service.post_with_fault("/v1/batches", {"ids": [ANA]}, "stage_batch")
    batch_id = service.post("/v1/batches", {"ids": [ANA]}).json()["id"]
    assert [summary.id for summary in mem.batches()] == [batch_id]


def test_a_committed_hold_and_release_return_their_first_results(service, stack, mem):
    body = {"subject": ANA, "reason": "LIT-1"}
    service.post_with_fault("/v1/holds", body, "hold")
    assert service.post("/v1/holds", body).json()["position"] == mem.holds()[0].position
    stack.run_sql("UPDATE efface.idempotency_keys SET expires_at = now()")
    service.post_with_fault("/v1/holds/release", body, "release")
    mem.hold(ANA, reason="LIT-1")
    assert service.post("/v1/holds/release", body).json() == {"receipt": None}
    assert len(mem.holds()) == 1


def test_recorded_statements_hold_no_personal_data(service, stack, mem):
    mem.write(**DIET, value=(secret := make_canary()))
    service.post_with_fault("/v1/memories/replicate", DIET | {"to": "org:acme"}, "write")
    recorded = stack.run_sql(
        "SELECT value FROM efface.idempotency_keys, jsonb_each_text(statements)"
    )
    assert recorded
    for (rows,) in recorded:
        assert secret.encode() not in bytes.fromhex(rows)
        assert ANA.encode() not in bytes.fromhex(rows)


def test_an_unexpected_error_during_an_outage_is_a_503(service):
    body = DIET | {"value": "first"}
    service.post_with_fault("/v1/memories", body, "write", outage=True, error=ValueError())
