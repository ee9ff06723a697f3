import re
from contextlib import closing

import msgspec
import pytest
from dashboard_helpers import get_field_value, get_page_text
from harness import make_canary
from starlette.testclient import TestClient

from efface.http import dashboard
from efface.http.app import create_app
from efface.http.state import Service
from efface_registry.models import ROLES

ERASERS, ADMINS = ("eraser", "admin"), ("admin",)
ALLOWED = {
    "GET /": ROLES,
    "GET /requests": ROLES,
    "GET /requests/{id}": ROLES,
    "GET /requests/{id}/certificate": ROLES,
    "POST /requests/{id}/extend": ERASERS,
    "GET /due": ROLES,
    "GET /public-key": ROLES,
    "GET /batches": ROLES,
    "GET /batches/{id}": ROLES,
    "GET /batches/{id}/certificate": ROLES,
    "GET /lookup": ROLES,
    "POST /lookup": ROLES,
    "GET /holds": ROLES,
    "POST /holds": ADMINS,
    "POST /holds/{position}/release": ADMINS,
    "GET /requests/{id}/certificate.pdf": ROLES,
    "GET /batches/{id}/certificate.pdf": ROLES,
    "GET /batches/{id}/results.csv": ROLES,
    "POST /batches/{id}/approve": ERASERS,
    "POST /batches/{id}/start": ERASERS,
    "POST /batches/{id}/cancel": ERASERS,
    "POST /lookup/erase": ERASERS,
    "POST /lookup/export": ADMINS,
    "POST /lookup/link": ADMINS,
    "POST /lookup/reinstate": ADMINS,
    "GET /stores": ROLES,
    "POST /stores/reapply/preview": ADMINS,
    "POST /stores/reapply": ADMINS,
    "GET /reports": ROLES,
    "GET /reports/download": ROLES,
    "GET /upload": ERASERS,
    "POST /upload": ERASERS,
    "POST /sign-out": ROLES,
}
# `call_route` sends these no target, store or hold of the caller's, so they refuse its input.
INCOMPLETE = re.compile("POST /(lookup/|stores/|holds/)")
POSTS = [route for route in ALLOWED if route.startswith("POST")]


@pytest.fixture(scope="module")
def owner(stack):
    """A tenant with a finished batch, a hold and a running clock."""
    with stack.connect(make_canary()) as memory:
        memory.write("user:held", "diet", "No peanuts")
        memory.hold("held", reason="OWN-HOLD")
        held_receipt = memory.forget_subject("held", case="OWN-CASE", received="2026-01-05")
        batch = memory.forget_subjects(["ana"], wait="scrubbed", received="2026-01-05")
        yield (
            memory,
            {"requests": next(iter(batch)).id, "batches": batch.id, "held": held_receipt.id},
        )
        memory.release("held", reason="OWN-HOLD")


def call_route(dashboard_client, route, ids, headers=None, **fields):
    method, path = route.split()
    path = path.format(id=ids.get(path.split("/")[1]), position=2**62)
    if method == "GET":
        period = {"from": "2020-01-01", "to": "2999-01-01", "format": "csv"}
        return dashboard_client.get(path, params=period if path.endswith("download") else None)
    form = {"subject": "ben", "reason": "LIT-1", "understood": "on"} | fields
    files = {"file": ("ids.csv", "email\nben@example.com")} if path == "/upload" else None
    return dashboard_client.post(path, data=form, files=files, headers=headers)


def test_the_table_names_every_route():
    routes = [route for part in dashboard.ROUTE_MODULES for route in part.router.routes]
    served = {f"{method} {route.path}" for route in routes for method in route.methods}
    assert served == {*ALLOWED, "GET /sign-in", "POST /sign-in"}


@pytest.mark.parametrize("role", ROLES)
def test_each_role_against_each_page(make_client, owner, role):
    memory, ids = owner
    dashboard_client = make_client(role, memory)
    csrf = dashboard_client.csrf
    for route, roles in ALLOWED.items():
        status = call_route(dashboard_client, route, ids, csrf=csrf).status_code
        allowed_statuses = (422,) if INCOMPLETE.match(route) else (200, 303)
        assert status in (allowed_statuses if role in roles else (403,)), route


def test_without_a_session_each_page_asks_for_one(make_client, owner):
    dashboard_client = make_client(None)
    for route in ALLOWED:
        assert (
            call_route(dashboard_client, route, owner[1]).headers["location"].startswith("/sign-in")
        ), route
    assert dashboard_client.get("/", headers={"accept": "*/*"}).status_code == 401


def test_another_tenant_sees_nothing_on_any_page(make_client, owner):
    memory, ids = owner
    secrets = [memory.tenant, "OWN-", *(id[:8] for id in ids.values())]
    other_tenant_client = make_client("admin")
    csrf = other_tenant_client.csrf
    for route in ALLOWED:
        response = call_route(
            other_tenant_client, route, ids, csrf=csrf, subject="held", reason="LIT-2"
        )
        assert (response.status_code == 404) == ("{id}" in route), route
        assert not [secret for secret in secrets if secret in response.text], route
    release_path = f"/holds/{memory.holds()[0].position}/release"
    assert make_client().submit(release_path, understood="yes").status_code == 422
    target = make_client("admin", memory).look_up("held")
    assert make_client().submit("/lookup/export", target=target).status_code == 422
    assert "OWN-HOLD" in [hold.reason for hold in memory.holds()]
    assert "ticket or id" not in make_client().get_text(f"/requests?case={ids['batches']}")
    for query in ("case=OWN-CASE", f"case={ids['held']}", "status=held"):
        assert "No request matches" in make_client().get_text(f"/requests?{query}")
        assert (
            ids["held"]
            in make_client("viewer", memory).get(f"/requests?{query}", follow_redirects=True).text
        )


def test_a_watermark_held_by_another_tenant_names_only_the_store(stack, mem, make_client, owner):
    dashboard_client = make_client("viewer", owner[0])
    with stack.pause_processes("scope_replica"):
        receipt = mem.forget_subject("ana", wait="fenced")
        overview = dashboard_client.get_text("/")
    assert "Held by another tenant's request, waiting for" in overview
    assert "scope_replica" in overview.partition("Scrub watermark")[0]
    assert receipt.id[:8] not in overview


def test_a_form_needs_its_own_session_and_origin(make_client, mem):
    dashboard_client = make_client()
    batch = mem.forget_subjects(["cho"], grace_period="1d")
    ids = {"requests": mem.forget_subject("ana", received="2026-01-05").id, "batches": batch.id}
    own_csrf = dashboard_client.csrf
    for headers, csrf in [
        (None, ""),
        (None, "é"),
        (None, make_client().csrf),
        ({"sec-fetch-site": "same-site"}, own_csrf),
        ({"origin": "http://127.0.0.1:1"}, own_csrf),
        ({"origin": "null"}, own_csrf),
    ]:
        for route in POSTS:
            response = call_route(dashboard_client, route, ids, headers, csrf=csrf)
            assert response.status_code == 403, route
    assert (mem.holds(), batch.summary().status) == ([], "scheduled")
    same_origin = {"origin": str(dashboard_client.base_url).rstrip("/")}
    for route in POSTS:
        response = call_route(dashboard_client, route, ids, same_origin, csrf=own_csrf)
        assert response.status_code != 403, route


def test_a_link_signs_in_once_with_its_role(make_client, mem):
    link, first = mem.sign_in_link("http://localhost", "viewer"), make_client(None)
    cookie = first.sign_in(link).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert f"{mem.tenant} Viewer" in first.get_text("/")
    assert "did not sign you in" in get_page_text(make_client(None).sign_in(link))


def test_behind_a_proxy_the_public_address_is_the_origin_and_the_cookie_is_secure(stack, mem):
    public = "https://efface.example.com"
    with closing(Service(msgspec.structs.replace(stack.settings, service_url=public))) as service:
        client = TestClient(create_app(service), headers={"origin": public}, follow_redirects=False)
        response = client.post("/sign-in", data={"secret": mem.sign_in_link(public)})
    assert "; Secure" in response.headers["set-cookie"]


def test_another_site_cannot_sign_a_browser_in(make_client, mem):
    dashboard_client, secret = make_client(None), mem.create_token("admin").token
    foreign = {"sec-fetch-site": "cross-site"}
    assert (
        dashboard_client.post("/sign-in", data={"secret": secret}, headers=foreign).status_code
        == 403
    )
    assert "data-automatic" not in dashboard_client.get("/sign-in", headers=foreign).text
    assert (
        "data-automatic"
        in dashboard_client.get("/sign-in", headers={"sec-fetch-site": "none"}).text
    )


def test_a_sign_in_returns_only_to_the_dashboards_own_pages(make_client, mem):
    dashboard_client, secret = make_client(None), mem.create_token("viewer").token
    assert (
        get_field_value(dashboard_client.get("/holds", follow_redirects=True), "next") == "/holds"
    )
    for next_path, expected_path in {
        "/holds": "/holds",
        "//example.com": "/",
        "/holds/../x": "/",
        "/?period=hour": "/?period=hour",
        "/requests?status=held&case=ana@example.com&subject=ana": "/requests?status=held",
    }.items():
        assert dashboard_client.sign_in(secret, next=next_path).headers["location"] == expected_path


def test_a_session_ends_at_sign_out_at_its_expiry_and_with_its_token(stack, make_client, mem):
    token, dashboard_client = mem.create_token("viewer"), make_client(None)
    expire = "UPDATE efface.tokens SET expires_at = now() WHERE parent = %s"
    for end in (
        lambda: dashboard_client.submit("/sign-out"),
        lambda: stack.run_sql(expire, token.id),
        lambda: mem.revoke_token(token.id),
    ):
        cookie = {
            "cookie": dashboard_client.sign_in(token.token).headers["set-cookie"].partition(";")[0]
        }
        assert dashboard_client.get("/", headers=cookie).status_code == 200
        end()
        assert dashboard_client.get("/", headers=cookie).status_code == 303
