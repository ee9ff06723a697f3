"""One tenant's requests and holds in a period, read in pages."""

import heapq
from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal, NamedTuple

import msgspec

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import Method, RequestStatus, TableRows

PAGE_SIZE = 2000


class RequestClock(msgspec.Struct, array_like=True, frozen=True):
    law: str
    received: date
    due: date
    extended: bool | None


class RequestResult(msgspec.Struct, array_like=True, frozen=True):
    status: RequestStatus
    erased_at: datetime | None
    scrubbed_at: datetime | None
    records: int
    matched_nothing: bool
    was_held: bool
    not_scrubbed: dict[str, Method]
    tables: dict[str, list[TableRows]]
    has_external_copy: bool


class ReportRequest(msgspec.Struct, array_like=True, frozen=True):
    """A single request, or one row of a batch. It has either a `state` or a `result`."""

    submitted_at: datetime
    id: str | None
    batch: str | None
    row: int | None
    ticket_id: str | None
    case: str | None
    kind: str | None
    actor: str | None
    state: (
        Literal["awaiting_approval", "scheduled", "queued", "cancelled", "repeated", "not_run"]
        | None
    )
    clock: RequestClock | None
    result: RequestResult | None


class HoldCounts(NamedTuple):
    reason: str | None
    """None for the totals of all reasons."""
    placed: int
    released: int
    active: int


_PAGE_DECODER = msgspec.json.Decoder(list[ReportRequest])


def iter_requests(
    database: Database, tenant: Digest, start: datetime, end: datetime
) -> Iterator[ReportRequest]:
    """Yield the requests of `tenant` submitted from `start` until before `end`, oldest first."""
    return heapq.merge(
        _iter_pages(database, "get_single_report_page", (tenant, start, end), [0]),
        _iter_pages(database, "get_batch_report_page", (tenant, start, end), [0, 0]),
        key=lambda request: request.submitted_at,
    )


def _iter_pages(
    database: Database, function_name: str, filters: tuple[object, ...], cursor: list[int | None]
) -> Iterator[ReportRequest]:
    while cursor[0] is not None:
        [(page, *cursor)] = database.call_function(function_name, *filters, *cursor, PAGE_SIZE)
        yield from _PAGE_DECODER.decode(page)


def count_earlier_open_requests(database: Database, tenant: Digest, start: datetime) -> int:
    """Count the requests of `tenant` that were submitted before `start` and are not erased."""
    return int(database.call_function_value("count_earlier_open_requests", tenant, start))


def count_holds(
    database: Database, tenant: Digest, start: datetime, end: datetime, max_reasons: int
) -> list[HoldCounts]:
    """Return the totals, and then the counts of the `max_reasons` most used reasons."""
    rows = database.call_function("count_report_holds", tenant, start, end, max_reasons)
    return [HoldCounts(*row) for row in rows]
