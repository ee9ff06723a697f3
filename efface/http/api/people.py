"""Legal holds, aliases, and the export of a person's data."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import Field, TypeAdapter

from efface.client.exports import ExportStream
from efface.http.api.erasures import Before, IdType, Limit, Waiting, start_and_wait
from efface.http.api.examples import EXPORT
from efface.http.api.strict import Body, Code, create_strict_router, make_example_config
from efface.http.idempotency import Idempotent
from efface.http.quotas import LARGE_RESPONSE_BYTES
from efface.http.state import Admin, Caller, Viewer
from efface.messages import EMPTY_HOLD_WARNING, UNRESOLVED_HOLD_WARNING
from efface_registry.models import Hold, Receipt
from efface_registry.repositories import holds

router = create_strict_router("People")

_ANA = {"subject": "ana@example.com"}


class Person(Body):
    model_config = make_example_config(_ANA)

    subject: str
    id_type: IdType = None


class NewHold(Person):
    model_config = make_example_config(_ANA | {"reason": "LIT-2027-014"})

    reason: Code


class Release(Waiting, NewHold):
    model_config = NewHold.model_config


class Link(Waiting, Person):
    model_config = make_example_config(_ANA | {"alias": "customer-1042"})

    alias: str
    alias_id_type: IdType = None
    confirm: bool = Field(False, description="Needed if one is forgotten: it erases the other.")


@dataclass(frozen=True)
class Opened:
    """The erasure that the call started, if any."""

    receipt: Receipt | None


@dataclass(frozen=True, slots=True)
class PlacedHold(Hold):
    warning: str | None = None
    """Set when the hold protects no known data, or is `unresolved`."""


@dataclass(frozen=True)
class HoldPage:
    items: list[Hold]
    next: int | None


_PLACED_HOLD = TypeAdapter(PlacedHold)
_INCOMPLETE_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"model": Opened, "description": "The erasure is not at the awaited status yet."}
}


def get_hold_page(caller: Caller, before: int | None, limit: int) -> HoldPage:
    items = holds.find_holds(caller.database, caller.tenant, before, limit + 1)
    return HoldPage(items[:limit], items[limit - 1].position if len(items) > limit else None)


@router.post("/holds", name="hold")
async def place_hold(caller: Admin, body: NewHold, idempotency: Idempotent) -> PlacedHold:
    """Keep a person's bytes, whatever would remove them. An erasure still hides them."""
    result = await idempotency.run_once(
        lambda: caller.async_client.hold(body.subject, reason=body.reason, id_type=body.id_type)
    )
    is_empty = result.get("records") == 0 and not result.get("stores")
    warning = EMPTY_HOLD_WARNING if is_empty else None
    if result.get("unresolved"):
        warning = UNRESOLVED_HOLD_WARNING.format(result["unresolved"])
    return _PLACED_HOLD.validate_python(result | {"warning": warning})


@router.get("/holds")
def list_holds(caller: Viewer, before: Before = None, limit: Limit = 50) -> HoldPage:
    """This tenant's holds, newest first. A hold shows its reason, never its subject."""
    return get_hold_page(caller, before, limit)


@router.post("/holds/release", responses=_INCOMPLETE_RESPONSES, name="release")
async def release_hold(
    caller: Admin, body: Release, idempotency: Idempotent, response: Response
) -> Opened:
    """End a hold. What it kept from an erasure is erased now."""
    start = partial(
        caller.async_client.release, body.subject, reason=body.reason, id_type=body.id_type
    )
    return Opened(await start_and_wait(caller, start, body, idempotency, response))


@router.post("/aliases", responses=_INCOMPLETE_RESPONSES, name="link")
async def link_subjects(
    caller: Admin, body: Link, idempotency: Idempotent, response: Response
) -> Opened:
    """Say that two ids are one person, so that an erasure or a hold of either covers both."""
    start = partial(
        caller.async_client.link,
        body.subject,
        body.alias,
        confirm=body.confirm,
        **body.get_sent_fields("id_type", "alias_id_type"),
    )
    return Opened(await start_and_wait(caller, start, body, idempotency, response))


@router.post("/aliases/remove", status_code=204, name="unlink")
async def unlink_subject(caller: Admin, body: Person, idempotency: Idempotent) -> None:
    """Take an id out of its group of aliases."""
    await idempotency.run_once(
        lambda: caller.async_client.unlink(body.subject, id_type=body.id_type)
    )


@router.post(
    "/export",
    response_model=dict[str, Any],
    responses={200: {"content": {"application/json": {"example": EXPORT}}}},
    name="export",
)
async def export_subject(caller: Admin, body: Person) -> Response:
    """Everything held about a person. A record marked `shared` is about someone else too.

    `complete` is false if a connected store is in `incomplete_stores`.
    The response is streamed. If it fails part way, the connection closes before the JSON ends.
    """
    await caller.exchange.reserve_response(LARGE_RESPONSE_BYTES)
    run_bulk = caller.service.run_bulk
    chunks = (await run_bulk(ExportStream, caller.client, body.subject, body.id_type)).iter_json()

    def read_chunk() -> bytes:
        return next(chunks, "").encode()

    async def iter_chunks(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            chunk = await run_bulk(read_chunk)

    # The first chunk is read before the status is sent, so an early failure is a problem response.
    return StreamingResponse(iter_chunks(await run_bulk(read_chunk)), media_type="application/json")
