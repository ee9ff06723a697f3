from concurrent.futures import ThreadPoolExecutor

import pytest
from http_helpers import ANA, BEN, DIET, assert_problem

WRITE = DIET | {"value": "peanuts"}


def test_a_repeated_write_does_not_undo_a_later_one(api, mem):
    first = api.send_json("/v1/memories", WRITE, "k1")
    mem.write(**DIET, value="later")
    repeated = api.send_json("/v1/memories", WRITE, "k1")
    assert repeated.json() == first.json()
    assert "idempotent-replayed" not in first.headers
    assert repeated.headers["idempotent-replayed"] == "true"
    assert mem.read(**DIET).value == "later"


@pytest.mark.parametrize(
    ("path", "body", "target"),
    [
        ("/v1/erasures", {"subject": ANA}, {"subject": ANA}),
        ("/v1/erasures", DIET, DIET),
        ("/v1/batches", {"ids": ["cy", ANA]}, {"subject": ANA}),
    ],
)
def test_a_repeated_erasure_is_refused_after_a_reinstatement(api, mem, path, body, target):
    mem.write(f"user:{BEN}", "diet", "vegan")
    first = api.send_json(path, body, "k1").json()
    mem.forget_subject("di", wait="fenced")
    mem.reinstate(subject="di", reason="BACK-0")
    assert api.send_json(path, body, "k1").json()["id"] == first["id"]

    mem.write(**WRITE, ticket=mem.reinstate(**target, reason="BACK-1"))
    assert not assert_problem(api.send_json(path, body, "k1"), 409)["retryable"]
    assert mem.read(**DIET).value == "peanuts"

    assert api.send_json(path, body, "k2").json()["id"] != first["id"]
    api.request_problem("/v1/memories/read", 410, **DIET)
    assert mem.read(f"user:{BEN}", "diet").value == "vegan"


def test_a_repeat_gets_the_receipt_as_it_is_now(api, mem, stack):
    body = {"subject": ANA, "timeout": 0}
    with stack.pause_processes("inverted_index"):
        first = api.send_json("/v1/erasures", body, "k1")
    mem.receipt(first.json()["id"], "erased")
    repeated = api.send_json("/v1/erasures", body, "k1")
    assert (first.status_code, repeated.status_code) == (202, 200)


def test_a_key_is_for_one_call_of_one_tenant(api, other_tenant_api, mem):
    own_response = api.send_json("/v1/erasures", {"subject": ANA}, "k1")
    assert_problem(api.send_json("/v1/erasures", {"subject": BEN}, "k1"), 422)
    assert mem.lookup(subject=BEN) is None
    other_response = other_tenant_api.send_json("/v1/erasures", {"subject": ANA}, "k1")
    assert other_response.json()["id"] != own_response.json()["id"]


def test_a_refused_call_does_not_consume_its_key(api, mem):
    copy = DIET | {"to": "org:acme"}
    assert_problem(api.send_json("/v1/memories/replicate", copy, "k1"), 404)
    mem.write(**WRITE)
    assert api.send_json("/v1/memories/replicate", copy, "k1").status_code == 200


def test_a_key_expires(api, stack):
    first = api.send_json("/v1/memories", WRITE, "k1").json()
    stack.run_sql("UPDATE efface.idempotency_keys SET expires_at = now()")
    assert api.send_json("/v1/memories", WRITE, "k1").json()["generation"] > first["generation"]


def test_a_repeat_does_not_run_concurrently_with_the_first_call(api, stack):
    hold = {"subject": ANA, "reason": "LIT-1"}
    with ThreadPoolExecutor() as threads, stack.connect_postgres(autocommit=False) as blocker:
        blocker.execute("SELECT efface._lock_ledger()")
        first = threads.submit(api.send_json, "/v1/holds", hold, "k1")
        stack.wait_until_blocked()
        assert assert_problem(api.send_json("/v1/holds", hold, "k1"), 409)["retryable"]
    assert api.send_json("/v1/holds", hold, "k1").json() == first.result().json()
    assert len(api.request_json("/v1/holds")["items"]) == 1
