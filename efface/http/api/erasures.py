"""Forgetting one person, key, scope or tenant, and following the request."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from fastapi import Query, Response
from pydantic import BaseModel, Field, model_validator

from efface.client.waiting import is_reached_or_held
from efface.http.api.memories import Ticket
from efface.http.api.strict import (
    FAIL_FAST,
    Body,
    Code,
    Stage,
    Timeout,
    create_strict_router,
    make_example_config,
    make_validation_error,
)
from efface.http.idempotency import Idempotency, Idempotent
from efface.http.quotas import LARGE_RESPONSE_BYTES
from efface.http.state import Admin, Caller, Eraser, Viewer
from efface_registry.deadlines import Clock
from efface_registry.errors import CascadeIncomplete, InvalidInput
from efface_registry.models import (
    MAX_POSITION,
    Preview,
    Reason,
    Receipt,
    RequestKind,
    RequestStatus,
)
from efface_registry.repositories import activity

MAX_PAGE = 200
CERTIFICATE_MEDIA_TYPE = "application/jose"
_UNCANCELLABLE_WAIT_SECONDS = 0.05
"""Most erasures finish within this time, which saves a second query for the receipt."""

router = create_strict_router("Erasures")

_ANA = {"subject": "ana@example.com"}
_SELECTORS = ("subject", "scope", "key", "whole_scope", "whole_tenant")

INCOMPLETE_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"model": Receipt, "description": "It is fenced, but not at the awaited status yet."}
}
CERTIFICATE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {CERTIFICATE_MEDIA_TYPE: {"schema": {"type": "string"}}}}
}
Before = Annotated[int | None, Query(ge=1, le=MAX_POSITION, description="The last page's `next`.")]
Terms = Annotated[
    list[str], FAIL_FAST, Field(description="Names or other text that counts as a mention.")
]
IdType = Annotated[
    str | None, Field(description="The type of the id, such as `customer_id`, if not the default.")
]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


class Target(Body):
    """Either `subject`, or `scope` and `key`, or `whole_scope`."""

    model_config = make_example_config(_ANA, {"scope": "org:acme", "key": "catering"})

    subject: str | None = None
    id_type: IdType = None
    scope: str | None = None
    key: str | None = None
    whole_scope: str | None = Field(None, description="Every key in this scope.")

    @model_validator(mode="after")
    def _require_one_target(self) -> Self:
        """JSON writers drop a key that is undefined, so a scope alone must not mean all of it."""
        selectors = self.get_sent_fields(*_SELECTORS)
        if None in selectors.values() or sorted(selectors) not in (
            *(["subject"], ["key", "scope"], ["whole_scope"], ["whole_tenant"]),
        ):
            raise make_validation_error(
                "Name one target: subject, or scope and key, or whole_scope"
            )
        if self.id_type is not None and self.subject is None:
            raise make_validation_error("id_type needs subject")
        return self

    def get_selector(self) -> dict[str, Any]:
        return {
            name.removeprefix("whole_"): text
            for name, text in self.get_sent_fields(*_SELECTORS, "id_type").items()
        }


class AnyTarget(Target):
    whole_tenant: str | None = Field(None, description="The token's own tenant, by name. Admin.")

    def is_tenant_of(self, caller: Caller) -> bool:
        if self.whole_tenant is None:
            return False
        caller.require("admin")
        if self.whole_tenant != caller.grant.tenant:
            raise InvalidInput("whole_tenant must be the name of this token's tenant")
        return True


class Waiting(Body):
    wait: Stage = Field("erased", description="The status to wait for.")
    timeout: Timeout = 60


class Case(Waiting):
    case: Code | None = None
    received: str | None = Field(None, description="The day it arrived. It starts a legal clock.")
    law: Literal["gdpr", "ccpa"] | None = None

    def get_case_fields(self) -> dict[str, Any]:
        return self.get_sent_fields("case", "received", "law")


class Erasure(Case, AnyTarget):
    """Either `subject`, or `scope` and `key`, or `whole_scope`, or `whole_tenant`."""

    model_config = make_example_config(
        _ANA | {"case": "DSR-2041", "received": "2027-01-31", "wait": "scrubbed"},
        {"whole_scope": "session:4711", "wait": "fenced"},
    )

    include_mentions: bool = Field(False, description="Also erase the records that name `subject`.")
    terms: Terms = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_subject_for_mentions(self) -> Self:
        if self.subject is None and (self.include_mentions or self.terms):
            raise make_validation_error("include_mentions and terms need subject")
        return self


class Reinstatement(AnyTarget):
    model_config = make_example_config(_ANA | {"reason": "SIGNUP-77"})

    reason: Code


class Confirmation(Body):
    model_config = make_example_config({"store": "crm", "removed": 2})

    store: str
    removed: int = Field(0, description="How many entries it removed.")


class Lookup(BaseModel):
    forgotten: bool
    reinstated: bool = False
    receipt: Receipt | None = None


@router.post("/erasures", responses=INCOMPLETE_RESPONSES, name="forget")
async def create_erasure(
    caller: Eraser, body: Erasure, idempotency: Idempotent, response: Response
) -> Receipt:
    """Forget permanently. 200 once the receipt has the status in `wait`, else 202."""
    client, target = caller.async_client, body.get_selector()
    method: Callable[..., Awaitable[Receipt]]
    if body.is_tenant_of(caller):
        method = client.forget_tenant
    elif "subject" in target:
        method = partial(
            client.forget_subject,
            target["subject"],
            **body.get_sent_fields("include_mentions", "terms", "id_type"),
        )
    else:
        method = partial(client.forget if "key" in target else client.forget_scope, **target)
    receipt = await start_and_wait(
        caller, partial(method, **body.get_case_fields()), body, idempotency, response
    )
    assert receipt is not None
    response.headers["Location"] = f"/v1/erasures/{receipt.id}"
    return receipt


async def start_and_wait(
    caller: Caller,
    start: Callable[..., Awaitable[Receipt | None]],
    body: Waiting,
    idempotency: Idempotency,
    response: Response,
) -> Receipt | None:
    """Call `start`, which may create a request, and wait for it to reach `body.wait`."""
    if idempotency.key is None:
        timeout = min(body.timeout, _UNCANCELLABLE_WAIT_SECONDS)
        if (receipt := await _get_latest_receipt(start(wait=body.wait, timeout=timeout))) is None:
            return None
        if not is_reached_or_held(receipt, body.wait) and timeout < body.timeout:
            latest = await _wait_for_receipt(caller, receipt.id, body.wait, body.timeout - timeout)
            receipt = replace(latest, replayed=receipt.replayed)
    else:
        # Only the fence is idempotent. A retry waits again, and returns the current receipt.
        async def fence_target() -> tuple[str, bool] | None:
            fenced = await start(wait="fenced")
            return (fenced.id, fenced.replayed) if fenced else None

        if (stored_result := await idempotency.run_once(fence_target)) is None:
            return None
        receipt = await _wait_for_receipt(caller, stored_result[0], body.wait, body.timeout)
        receipt = replace(receipt, replayed=stored_result[1])
        if idempotency.is_retry:
            await idempotency.require_not_reinstated([receipt.position])
    if not receipt.has_reached(body.wait):
        response.status_code = 202
    return receipt


async def _wait_for_receipt(
    caller: Caller, id: str, stage: Stage | None, timeout: float
) -> Receipt:
    """Wait up to `timeout` for `stage`, unless the peer disconnects. The erasure continues."""
    pending_receipt = caller.async_client.receipt(id, stage, timeout=timeout)
    return await _get_latest_receipt(caller.exchange.cancel_on_disconnect(pending_receipt))


async def _get_latest_receipt[R: Receipt | None](pending_receipt: Awaitable[R]) -> R | Receipt:
    """Await `pending_receipt`. On timeout, return the incomplete receipt instead of raising."""
    try:
        return await pending_receipt
    except CascadeIncomplete as incomplete:
        return incomplete.receipt


@router.post("/erasures/preview", name="preview")
async def preview_erasure(caller: Eraser, body: Target) -> Preview:
    """What an erasure would remove. Nothing changes."""
    return await caller.async_client.preview(**body.get_selector())


@router.post("/erasures/lookup", name="lookup")
async def look_up_erasure(caller: Viewer, body: Target) -> Lookup:
    """Whether and when something was forgotten."""
    if forgotten := await caller.async_client.lookup(**body.get_selector()):
        return Lookup(forgotten=True, reinstated=forgotten.reinstated, receipt=forgotten.receipt)
    return Lookup(forgotten=False)


@router.get("/erasures")
def list_erasures(
    caller: Viewer,
    status: RequestStatus | None = None,
    reason: Reason | None = None,
    kind: RequestKind | None = None,
    case: str | None = None,
    search: Annotated[
        str | None, Query(description="A case, or the start of a request's or batch's id.")
    ] = None,
    missed: Annotated[bool, Query(description="Only those not erased by their due date.")] = False,
    before: Before = None,
    limit: Limit = 50,
) -> activity.ReceiptPage:
    """This tenant's requests, newest first. Go on until `next` is null: a page can be short."""
    return activity.find_requests(
        *(caller.database, caller.tenant),
        status=status,
        reason=reason,
        kind=kind,
        case=case,
        search=search,
        missed=missed,
        before=before,
        limit=limit,
    )


@router.get("/erasures/{id}", responses=INCOMPLETE_RESPONSES, name="receipt")
async def get_receipt(
    caller: Viewer, id: str, response: Response, wait: Stage | None = None, timeout: Timeout = 60
) -> Receipt:
    """A request's status. Without `wait` it returns at once: 200 if it is erased, else 202."""
    receipt = await _wait_for_receipt(caller, id, wait, timeout)
    if not receipt.has_reached(wait or "erased"):
        response.status_code = 202
    return receipt


@router.get(
    "/erasures/{id}/certificate",
    response_class=Response,
    responses=CERTIFICATE_RESPONSES,
    name="certificate",
)
async def get_certificate(caller: Viewer, id: str) -> Response:
    """A compact JWS that `efface verify` checks offline. 409 until the request is finished."""
    await caller.exchange.reserve_response(LARGE_RESPONSE_BYTES)
    certificate = await caller.service.run_bulk(caller.client.certificate, id)
    return Response(certificate, media_type=CERTIFICATE_MEDIA_TYPE)


@router.get("/erasures/{id}/clock", name="clock")
async def get_clock(caller: Viewer, id: str) -> Clock | None:
    """A request's legal clock. Null if it was given no `received`."""
    return await caller.async_client.clock(id)


@router.post("/erasures/{id}/extend", name="extend")
async def extend_deadline(caller: Eraser, id: str) -> Clock:
    """Record that the person was told of the one extension that the law allows."""
    return await caller.async_client.extend(id)


@router.post("/erasures/{id}/confirm", name="confirm")
async def confirm_purge(caller: Eraser, id: str, body: Confirmation) -> Receipt:
    """Confirm that a connected store has been purged, after its webhook returned 202."""
    return await caller.async_client.confirm(body.store, id, removed=body.removed)


@router.post("/reinstatements", name="reinstate")
async def reinstate_target(caller: Admin, body: Reinstatement, idempotency: Idempotent) -> Ticket:
    """Let something forgotten be written again, by writes with this ticket or a later one."""
    client = caller.async_client
    reinstate = client.reinstate_tenant
    if not body.is_tenant_of(caller):
        reinstate = partial(client.reinstate, **body.get_selector())
    return Ticket(ticket=await idempotency.run_once(lambda: reinstate(reason=body.reason)))
