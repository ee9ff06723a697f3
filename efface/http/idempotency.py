"""Idempotency keys: a repeated call returns the first call's result and has no further effect."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException, Request, Response
from pydantic import TypeAdapter

from efface.http.state import Caller, Service
from efface_registry.db.pool import Database
from efface_registry.errors import (
    EffaceError,
    InvalidInput,
    MemoryForgotten,
    MemoryNotFound,
    WriteConflict,
)
from efface_registry.repositories import erasures, idempotency
from efface_registry.repositories.idempotency import Claim

_REJECTION_ERRORS = InvalidInput, MemoryForgotten, MemoryNotFound, WriteConflict

_KEY_HEADER = Header(
    min_length=1,
    max_length=255,
    description="Repeat a call with the same key, within 24 hours, to get its first result.",
    examples=["0b6f7c1e-5d0a-4a57-9d0b-2f1c8f0e4b11"],
)
_JSON_ADAPTER: TypeAdapter[Any] = TypeAdapter(Any)


class Idempotency:
    def __init__(self, request: Request, response: Response, key: str | None) -> None:
        self._request = request
        self._response = response
        self.key = key
        self.is_retry = False
        """Whether an earlier call with this key had already taken effect."""

    async def run_once(self, action: Callable[[], Awaitable[Any]], body: str | None = None) -> Any:
        """Run `action` at most once per key, and return its result as JSON data.

        The result is stored, so it must not contain personal data. `body` identifies the call's
        arguments if the request's body has been consumed.
        """
        if self.key is None:
            return _JSON_ADAPTER.dump_python(await action(), mode="json")
        caller: Caller = self._request.state.caller
        service = caller.service
        body = (await self._request.body()).decode("latin-1") if body is None else body
        key = service.sign("idempotency key", caller.tenant, self.key)
        call = service.sign("call", key, self._request.scope["path"], body)
        claim = await service.query(
            idempotency.claim_key, key, call, service.failed_attempts.get(key)
        )
        if isinstance(claim, Claim) or claim.result:
            service.failed_attempts.pop(key, None)
        if not isinstance(claim, Claim):
            return self._replay(claim.is_same_call, claim.result)
        if claim.statements:
            self._mark_retry()
        try:
            with caller.client.run_exactly_once(claim):
                result = _JSON_ADAPTER.dump_python(await action(), mode="json")
        except BaseException as error:
            is_refused = isinstance(error, _REJECTION_ERRORS) and not claim.statements
            await _end_attempt(service, claim, idempotency.release_key, is_refused)
            raise
        await _end_attempt(service, claim, idempotency.store_result, result)
        return result

    async def require_not_reinstated(self, positions: list[int]) -> None:
        """Refuse a retry of the erasures at `positions` if one of their targets was reinstated.

        The first receipt would not cover data written since, and a second erasure would destroy it.
        """
        caller: Caller = self._request.state.caller
        if await caller.service.query(erasures.is_reinstated_since, caller.tenant, positions):
            raise HTTPException(
                409,
                "A target was reinstated after the erasure with this Idempotency-Key. Nothing was "
                "erased now: send a new key to erase what has been written since",
            )

    def _mark_retry(self) -> None:
        self.is_retry = True
        self._response.headers["Idempotent-Replayed"] = "true"

    def _replay(self, is_same_call: bool | None, stored_result: list[Any] | None) -> Any:
        if is_same_call is False:
            raise HTTPException(422, "This Idempotency-Key was used for a different call")
        if stored_result is None:
            raise WriteConflict("A call with this Idempotency-Key is still running. Try again")
        self._mark_retry()
        return stored_result[0]


async def _end_attempt[T](
    service: Service, claim: Claim, record_outcome: Callable[[Database, Claim, T], None], outcome: T
) -> None:
    """If Postgres fails here, a retry continues from the statements that were recorded."""
    try:
        await service.query(record_outcome, claim, outcome)
    except EffaceError:
        service.failed_attempts[claim.key] = claim.attempt


async def _create_idempotency(
    request: Request, response: Response, idempotency_key: Annotated[str | None, _KEY_HEADER] = None
) -> Idempotency:
    return Idempotency(request, response, idempotency_key)


Idempotent = Annotated[Idempotency, Depends(_create_idempotency)]
