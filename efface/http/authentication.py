"""Middleware that authenticates each request before any of its body is read."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from efface.http.exchange import Exchange
from efface.http.problems import is_expected
from efface.http.quotas import Quotas
from efface.http.state import Caller, Service
from efface_registry.errors import Unavailable
from efface_registry.repositories import ledger, tokens

MAX_JSON_BYTES = 16 * 2**20
MAX_UPLOAD_BYTES = 64 * 2**20
MAX_FORM_BYTES = 64 * 2**10
MAX_OPEN_CALLS = 500

PROBE_PATHS = ("/healthz", "/readyz")
API_PREFIX = "/v1/"
UPLOAD_PATH = "/upload"

_SECURITY_HEADERS = {
    b"content-security-policy": b"default-src 'none'; script-src 'self'; style-src 'self'; "
    b"img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    b"frame-ancestors 'none'",
    b"referrer-policy": b"same-origin",
    b"x-content-type-options": b"nosniff",
}

type ErrorHandler = Callable[[Request, Exception], Awaitable[Response]]

log = logging.getLogger("efface.access")


class AuthenticationMiddleware:
    """Requires a token on every path not exempted here, so new routes are protected by default."""

    def __init__(self, app: ASGIApp, service: Service, handle_error: ErrorHandler) -> None:
        self._app = app
        self._service = service
        self._handle_error = handle_error
        self._open_calls: Counter[str] = Counter()
        self._quotas = Quotas()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started_at = Request(scope), time.monotonic()
        path, status = scope["path"], 0
        is_static = path.startswith("/static/")
        exchange = Exchange(receive, send, self._quotas)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                caching = b"cache-control", b"no-cache" if is_static else b"no-store"
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS.items(), caching]
            await exchange.send(message)

        request.state.caller = None
        try:
            with exchange:
                if not is_static and path not in (*PROBE_PATHS, "/sign-in"):
                    caller = request.state.caller = await self._authenticate(request, exchange)
                    exchange.token = caller.grant.actor
                    exchange.enter_context(self._count_open_call(exchange.token))
                declared_bytes = int(request.headers.get("content-length", 0))
                exchange.limit_body(_get_max_body_bytes(path), declared_bytes)
                await self._app(scope, exchange.receive, send_with_headers)
        except ClientDisconnect:
            return None
        except (Exception, asyncio.CancelledError) as error:
            response = await self._handle_error(request, await self._find_cause(error))
            if not status:
                await response(scope, receive, send_with_headers)
        is_routine = is_static or path in PROBE_PATHS or "efface-refresh" in request.headers
        if status >= 400 or not is_routine:
            _log_call(request, status, time.monotonic() - started_at)
        return None

    async def _find_cause(self, error: BaseException) -> Exception:
        if not isinstance(error, Exception):  # Only a server that is stopping cancels a call.
            return Unavailable("The service is stopping. The call may have taken effect")
        if not is_expected(error):  # A restore that starts during a call can cause any error.
            try:
                await self._service.query_unauthenticated(ledger.get_head)
            except Unavailable as outage:
                return outage
        return error

    @contextmanager
    def _count_open_call(self, token: str) -> Iterator[None]:
        """Enforce MAX_OPEN_CALLS for `token`, so that one caller cannot starve the others."""
        if self._open_calls[token] >= MAX_OPEN_CALLS:
            raise HTTPException(429, f"A token can have at most {MAX_OPEN_CALLS} calls open")
        self._open_calls[token] += 1
        try:
            yield
        finally:
            self._open_calls[token] -= 1
            if not self._open_calls[token]:
                del self._open_calls[token]

    async def _authenticate(self, request: Request, exchange: Exchange) -> Caller:
        service, query = self._service, self._service.query_unauthenticated
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if grant := await query(tokens.authenticate, secret.strip(), "token"):
                return Caller(service, grant, None, exchange)
            raise HTTPException(401, "This token is unknown, expired or revoked")
        # The API ignores cookies, which prevents cross-site request forgery.
        cookie = (
            None
            if request.scope["path"].startswith(API_PREFIX)
            else request.cookies.get(service.cookie)
        )
        if cookie and (grant := await query(tokens.authenticate, cookie, "session")):
            return Caller(service, grant, cookie, exchange)
        raise HTTPException(
            401, "Send a token as `Authorization: Bearer TOKEN`. `efface token create` makes one"
        )


def _get_max_body_bytes(path: str) -> int:
    if path == UPLOAD_PATH:
        return MAX_UPLOAD_BYTES
    return MAX_JSON_BYTES if path.startswith(API_PREFIX) else MAX_FORM_BYTES


def _log_call(request: Request, status: int, seconds: float) -> None:
    """Log the route pattern. The path and the query string may contain personal data."""
    caller = request.state.caller
    fields = {
        "method": request.method,
        "route": getattr(request.scope.get("route"), "path", None),
        "status": status,
        "ms": round(seconds * 1000, 1),
        "token": caller and caller.grant.actor,
    }
    log.info("Answered", extra={"fields": fields})
