import uuid
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from http.client import HTTPConnection

import pytest
from harness import wait_until
from http_helpers import ANA, DIET, assert_problem, get_example_body, get_operations

from efface.http.authentication import MAX_OPEN_CALLS

PROBES = {"GET /healthz", "GET /readyz"}
# Written out, and not read from the schema, so that a change of role has to be made twice.
ROUTES_BY_ROLE = {
    "viewer": {
        *("GET /metrics", "GET /v1/status", "GET /v1/due", "GET /v1/public-key", "GET /v1/holds"),
        *("GET /v1/erasures", "GET /v1/erasures/{id}", "GET /v1/erasures/{id}/certificate"),
        *("GET /v1/erasures/{id}/clock", "POST /v1/erasures/lookup"),
        *("GET /v1/batches", "GET /v1/batches/{id}", "GET /v1/batches/{id}/rows"),
        *("GET /v1/batches/{id}/certificate", "GET /v1/report.csv", "GET /v1/report.pdf"),
        *("GET /v1/erasures/{id}/certificate.pdf", "GET /v1/batches/{id}/certificate.pdf"),
        *("GET /v1/batches/{id}/results", "GET /v1/batches/{id}/results.csv"),
    },
    "writer": {
        *("POST /v1/memories", "POST /v1/memories/batch", "POST /v1/memories/read"),
        *("POST /v1/memories/replicate", "POST /v1/memories/delete", "POST /v1/search"),
        *("POST /v1/scopes/delete", "POST /v1/scopes/ttl", "POST /v1/sync", "GET /v1/ticket"),
        *("POST /v1/references", "POST /v1/references/remove"),
    },
    "eraser": {
        *("POST /v1/erasures", "POST /v1/erasures/preview", "POST /v1/erasures/{id}/extend"),
        *("POST /v1/batches", "POST /v1/batches/preview", "POST /v1/erasures/{id}/confirm"),
        *("POST /v1/batches/single", "POST /v1/batches/{id}/cancel", "POST /v1/mentions"),
        *("POST /v1/batches/{id}/approve", "POST /v1/batches/{id}/start"),
    },
    "admin": {
        *("POST /v1/holds", "POST /v1/holds/release", "POST /v1/reinstatements"),
        *("POST /v1/aliases", "POST /v1/aliases/remove", "POST /v1/export"),
        *("GET /v1/stores", "POST /v1/stores/reapply", "POST /v1/stores/reapply/preview"),
        *("POST /v1/stores/confirm-removal", "POST /v1/stores/check-plans"),
    },
}
ALL = set().union(*ROUTES_BY_ROLE.values())


def call_operation(api, schema, name, id=None):
    method, path = name.split()
    body = get_example_body(schema, get_operations(schema)[name])
    return api.request(method, path.format(id=id or uuid.uuid4()), json=body)


def test_the_schema_states_the_role_of_every_route(schema):
    declared_security = {
        name: operation["security"] for name, operation in get_operations(schema).items()
    }
    expected_security = {
        name: [{"token": [role]}] for role, names in ROUTES_BY_ROLE.items() for name in names
    }
    assert declared_security == expected_security | {name: [] for name in PROBES}


@pytest.mark.parametrize("role", ROUTES_BY_ROLE)
def test_each_role_against_each_route(make_api, schema, role):
    api = make_api(role)
    allowed = ALL if role == "admin" else ROUTES_BY_ROLE["viewer"] | ROUTES_BY_ROLE[role]
    statuses = {name: call_operation(api, schema, name).status_code for name in sorted(ALL)}
    assert {name for name, status in statuses.items() if status != 403} == allowed
    assert not {name for name, status in statuses.items() if status == 401 or status >= 500}


def test_only_the_probes_need_no_token(make_api, schema):
    anonymous_api = make_api(None)
    for name in ALL:
        assert_problem(call_operation(anonymous_api, schema, name), 401)
    assert anonymous_api.get("/v1/status").headers["www-authenticate"] == "Bearer"
    anonymous_api.request_problem("/openapi.json", 401)
    anonymous_api.request_problem("/v1/no-such-route", 401)
    assert (
        anonymous_api.request_json("/healthz")
        == anonymous_api.request_json("/readyz")
        == {"status": "ok"}
    )


def test_a_revoked_or_expired_token_stops_at_once(make_api, mem, stack):
    revoked, expired, valid = (make_api("viewer") for _ in range(3))
    for api in (revoked, expired, valid):
        api.request_json("/v1/due")
    mem.revoke_token(revoked.token.id)
    stack.run_sql("UPDATE efface.tokens SET expires_at = now() WHERE id = %s", expired.token.id)
    revoked.request_problem("/v1/due", 401)
    expired.request_problem("/v1/due", 401)
    valid.request_json("/v1/due")


def test_a_token_with_too_many_calls_open_is_refused_and_others_are_not(make_api):
    saturated, other = make_api("writer"), make_api("writer")
    with ExitStack() as opened:
        for _ in range(MAX_OPEN_CALLS):  # Each request waits for its body.
            connection = opened.enter_context(
                closing(HTTPConnection(saturated.base_url.netloc.decode()))
            )
            headers = {**saturated.headers, "content-length": "2", "expect": "100-continue"}
            connection.request("POST", "/v1/search", headers=headers)
            assert b" 100 " in connection.sock.recv(100)
        error_response = saturated.get("/v1/due")
        assert assert_problem(error_response, 429)["retryable"]
        assert error_response.headers["retry-after"] == "1"
        other.request_json("/v1/due")
    wait_until(lambda: saturated.get("/v1/due").status_code == 200)


def test_a_partial_token_is_rejected(api, mem):
    link = mem.sign_in_link("").partition("#")[2]
    for secret in (api.token.token[:-4], api.token.id, link, "x"):
        assert_problem(api.get("/v1/due", headers={"Authorization": f"Bearer {secret}"}), 401)


def test_a_tokens_secret_is_kept_nowhere(api, stack):
    api.request_json("/v1/due")
    assert stack.find_residue(api.token.token, api.token.id).keys() == {api.token.id}


def test_a_tenant_neither_sees_nor_touches_anothers_data(api, other_tenant_api):
    api.request_json("/v1/memories", **DIET, value="peanuts")
    api.request_json("/v1/sync", 204, timeout=60)
    search = {"scope": DIET["scope"], "query": "peanuts"}
    other_tenant_api.request_problem("/v1/memories/read", 404, **DIET)
    other_tenant_api.request_problem("/v1/memories/replicate", 404, **DIET, to="org:theirs")
    copy = other_tenant_api.send_json(
        "/v1/memories", {"scope": "a:b", "key": "k", "value": 1, "sources": [DIET]}
    )
    assert copy.is_client_error
    assert other_tenant_api.request_json("/v1/search", **search)["hits"] == []
    assert other_tenant_api.request_json("/v1/export", subject=ANA)["records"] == []
    assert other_tenant_api.request_json("/v1/erasures/preview", subject=ANA)["records"] == 0
    assert other_tenant_api.request_json("/v1/batches/preview", ids=[ANA])["records"] == 0
    assert other_tenant_api.request_json("/v1/memories/delete", **DIET) == {"deleted": False}
    assert other_tenant_api.request_json("/v1/scopes/delete", scope=DIET["scope"]) == {"records": 0}
    assert other_tenant_api.request_json("/v1/erasures", subject=ANA)["records"] == 0
    assert [hit["value"] for hit in api.request_json("/v1/search", **search)["hits"]] == ["peanuts"]


def test_a_tenant_neither_sees_nor_touches_anothers_requests(api, other_tenant_api, schema):
    today = datetime.now(UTC).date().isoformat()
    api.request_json("/v1/memories", **DIET, value="peanuts")
    api.request_json("/v1/holds", subject=ANA, reason="LIT-1")
    api.request_json("/v1/erasures", 202, subject=ANA, received=today)
    batch = api.request_json(
        "/v1/batches", ids=["carl"], received=today, wait="scrubbed", case="C-1"
    )["id"]
    request = api.request_json(f"/v1/batches/{batch}/rows")["items"][0]["request"]

    for name in (name for name in ALL if "{id}" in name):
        id = batch if "/batches/" in name else request
        # This stack has no connected store to confirm.
        expected_own, other = (422, 422) if name.endswith("/confirm") else (200, 404)
        assert call_operation(api, schema, name, id).status_code == expected_own
        unknown = call_operation(other_tenant_api, schema, name).json()
        assert assert_problem(call_operation(other_tenant_api, schema, name, id), other) == unknown
    filters = ("", "?status=held", "?reason=absent", "?case=C-1")
    for path in ("batches", "holds", "due", *(f"erasures{query}" for query in filters)):
        assert api.request_json(f"/v1/{path}")["items"]
        assert other_tenant_api.request_json(f"/v1/{path}")["items"] == []
    assert other_tenant_api.request_json("/v1/erasures/lookup", subject=ANA)["forgotten"] is False
    other_tenant_api.request_problem(f"/v1/batches?before={batch}", 422)
    other_tenant_api.request_problem("/v1/holds/release", 422, subject=ANA, reason="LIT-1")
    other_tenant_api.request_problem("/v1/reinstatements", 422, subject=ANA, reason="BACK-1")
    for caller, expected_own in ((api, 1), (other_tenant_api, 0)):
        status = caller.request_json("/v1/status")
        assert (status["holds"], status["deadlines"]["running"]) == (expected_own, expected_own)
    api.request_json("/v1/holds/release", subject=ANA, reason="LIT-1")
