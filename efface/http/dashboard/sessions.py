"""Signing in, with a one-time link or a token, and signing out."""

import re
from urllib.parse import parse_qsl

from fastapi import Request, Response

from efface.http.dashboard.forms import Form, create_csrf_router, get_form_text
from efface.http.dashboard.pages import build_url, make_redirect, render_page
from efface.http.state import Service, Viewer
from efface_registry.db.pool import Database
from efface_registry.digests import Digests
from efface_registry.repositories import tokens

_REDIRECT_PATH = re.compile(
    r"/(due|holds|lookup|reports|stores|upload|(requests|batches)(/[0-9a-f-]{36})?)?"
)
_FILTER_NAMES = {"after", "before", "case", "kind", "missed", "period", "reason", "status"}
_FILTER_VALUE = re.compile(r"[A-Za-z0-9._:/#-]{1,64}")

router = create_csrf_router()


def redirect_to_sign_in(request: Request) -> Response:
    url = f"{request.url.path}?{request.url.query}"
    return make_redirect(build_url("/sign-in", next=_filter_redirect_url(url)))


@router.get("/sign-in")
async def show_sign_in_form(request: Request, next: str = "") -> Response:
    # Another site could link here with its own code, and then read what its visitor uploads. So a
    # link signs in without a click only when it was opened from outside the browser.
    opened_directly = request.headers.get("sec-fetch-site") == "none"
    return render_page(
        request,
        "sign_in",
        next=_filter_redirect_url(next),
        automatic=opened_directly,
        failed=False,
    )


@router.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    service: Service = request.app.state.service
    next = _filter_redirect_url(get_form_text(form, "next"))
    secret = get_form_text(form, "secret").rpartition("#")[2].strip()  # A whole link may be pasted.
    if not (session := await service.query_unauthenticated(_open_session, service, secret)):
        return render_page(request, "sign_in", 403, next=next, automatic=False, failed=True)
    public_url = service.session.settings.service_url or ""
    response = make_redirect(next or "/")
    response.set_cookie(
        service.cookie,
        session,
        max_age=tokens.SESSION_SECONDS,
        secure=request.url.scheme == "https" or public_url.startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/sign-out")
async def sign_out(caller: Viewer) -> Response:
    await caller.service.query(tokens.end_session, caller.session_secret or "")
    response = make_redirect("/sign-in")
    response.delete_cookie(caller.service.cookie)
    return response


def _open_session(database: Database, service: Service, secret: str) -> str | None:
    if not (grant := tokens.authenticate(database, secret, "token")):
        return tokens.redeem_link(database, secret)
    tenant = grant.tenant, Digests(service.session.secret, grant.tenant).tenant
    session = tokens.issue_token(
        database, "session", tenant, grant.role, tokens.SESSION_SECONDS, parent=grant.actor
    )
    return session.token


def _filter_redirect_url(url: str) -> str:
    """Return `url` with only its filters if it is a dashboard page, or else "".

    This prevents an open redirect.
    """
    path, _, query = url.partition("?")
    if not _REDIRECT_PATH.fullmatch(path):
        return ""
    filters = {
        name: value.strip()
        for name, value in parse_qsl(query)
        if name in _FILTER_NAMES and _FILTER_VALUE.fullmatch(value.strip())
    }
    return build_url(path, **filters) if filters or path != "/" else ""
