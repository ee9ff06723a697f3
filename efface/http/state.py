"""The per-process state of the service, and the authenticated caller."""

import hmac
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Concatenate
from uuid import UUID

from fastapi import Depends, HTTPException, Request

from efface.client.asynchronous import AsyncClient
from efface.client.session import Session
from efface.client.threads import run_in_executor
from efface.http.client import CallClient
from efface.http.exchange import Exchange
from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.digests import Digest, Digests
from efface_registry.errors import EffaceError, Unavailable
from efface_registry.models import Grant, Role
from efface_workers.runtime.context import Context

_QUERY_THREADS = 4
ROUTE_THREADS = 12
"""For routes that are not coroutines. With the query threads, they fill one connection pool."""

log = logging.getLogger("efface.service")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.session = Session(settings)
        # Tokens, probes and lists have a separate connection pool, so that they and forgets
        # never block each other.
        self._context = Context(settings, "efface service")
        self.database = self._context.database
        self._query_executor = ThreadPoolExecutor(_QUERY_THREADS, "efface-service")
        self._bulk_executor = ThreadPoolExecutor(2, "efface-bulk")
        self.failed_attempts: dict[str, UUID] = {}
        """By idempotency key, the attempts whose end could not be recorded in Postgres."""
        # Browsers share cookies between the ports of a host, and so between two local homes.
        self.cookie = f"efface_{self.sign('cookie')[:8]}"

    async def query[**P, R](
        self,
        function: Callable[Concatenate[Database, P], R],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> R:
        """Run a short query that waits for no lock."""
        return await run_in_executor(
            self._query_executor, function, self.database, *arguments, **options
        )

    async def query_unauthenticated[**P, R](
        self,
        function: Callable[Concatenate[Database, P], R],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> R:
        """Like `query`, for an unauthenticated caller: errors omit the database's address."""
        try:
            return await self.query(function, *arguments, **options)
        except EffaceError as error:
            log.warning("The database cannot be served: %s", error)
            raise Unavailable("The database cannot be served. The log says why") from None

    async def run_bulk[**P, R](
        self, function: Callable[P, R], *arguments: P.args, **options: P.kwargs
    ) -> R:
        """Run a slow `function` in a pool separate from that of single reads and forgets."""
        return await run_in_executor(self._bulk_executor, function, *arguments, **options)

    def sign(self, purpose: str, *parts: str) -> str:
        """Return an HMAC of `purpose` and `parts`, equal in all processes of the installation."""
        message = repr(("service", purpose, *parts)).encode()
        return hmac.digest(self.session.secret, message, "sha256")[:16].hex()

    def close(self) -> None:
        self._context.close()
        self.session.close()


@dataclass
class Caller:
    service: Service
    grant: Grant
    session_secret: str | None
    """The session cookie, or None if the caller authenticated with a bearer token."""
    exchange: Exchange

    @cached_property
    def client(self) -> CallClient:
        return CallClient(self.service.session, self.grant.tenant, self.grant.actor)

    @cached_property
    def async_client(self) -> AsyncClient:
        return AsyncClient(self.client)

    @property
    def database(self) -> Database:
        return self.service.database

    @cached_property
    def tenant(self) -> Digest:
        return Digests(self.service.session.secret, self.grant.tenant).tenant

    def require(self, role: Role) -> None:
        if not self.grant.allows(role):
            required_roles = role if role == "admin" else f"{role} or admin"
            raise HTTPException(403, f"This needs the role {required_roles}, not {self.grant.role}")


@dataclass(frozen=True)
class RoleRequirement:
    role: Role

    async def __call__(self, request: Request) -> Caller:
        caller: Caller = request.state.caller
        caller.require(self.role)
        return caller


Viewer = Annotated[Caller, Depends(RoleRequirement("viewer"))]
Writer = Annotated[Caller, Depends(RoleRequirement("writer"))]
Eraser = Annotated[Caller, Depends(RoleRequirement("eraser"))]
Admin = Annotated[Caller, Depends(RoleRequirement("admin"))]
