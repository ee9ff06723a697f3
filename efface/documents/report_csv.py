"""The report of a period as CSV: one line for each request."""

import csv
import io
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from itertools import batched

from efface.documents.period import (
    get_days_to_erase,
    get_deadline_result,
    get_outcome,
    get_seconds_to_erase,
)
from efface.request_files.report import escape_cell
from efface_registry.repositories.reports import ReportRequest, RequestResult

COLUMNS = (
    *("submitted_at", "request", "batch", "row", "ticket_id", "case", "kind", "actor", "outcome"),
    *("law", "received", "due", "extended", "deadline", "days_to_erase", "seconds_to_erase"),
    *("erased_at", "scrubbed_at", "records", "hold", "not_scrubbed", "retained", "external_copy"),
)
_CHUNK_ROWS = 250
_NO_CLOCK = (None,) * 4
_NO_RESULT = (None,) * 7


def iter_report_csv(requests: Iterable[ReportRequest], today: date) -> Iterator[bytes]:
    """Yield `requests` as chunks of UTF-8 CSV, in which a spreadsheet evaluates no cell."""
    yield (",".join(COLUMNS) + "\r\n").encode("utf-8-sig")  # Excel needs the byte order mark.
    for chunk in batched(requests, _CHUNK_ROWS, strict=False):
        buffer = io.StringIO()
        csv.writer(buffer).writerows(_format_request(request, today) for request in chunk)
        yield buffer.getvalue().encode()


def _format_request(request: ReportRequest, today: date) -> tuple[object, ...]:
    clock, seconds = request.clock, get_seconds_to_erase(request)
    return (
        *(_format_timestamp(request.submitted_at), request.id, request.batch, request.row),
        *(text and escape_cell(text) for text in (request.ticket_id, request.case)),
        *(request.kind, request.actor and escape_cell(request.actor), get_outcome(request)),
        *(
            (clock.law, clock.received, clock.due, _format_flag(clock.extended))
            if clock
            else _NO_CLOCK
        ),
        *(get_deadline_result(request, today), get_days_to_erase(request)),
        None if seconds is None else f"{seconds:.3f}",
        *(_format_result(request.result) if request.result else _NO_RESULT),
    )


def _format_result(result: RequestResult) -> tuple[object, ...]:
    not_scrubbed = " | ".join(f"{store}: {method}" for store, method in result.not_scrubbed.items())
    retained = " | ".join(
        f"{store}.{item.table}: {item.rows} {item.action}"
        + (f" ({item.reason})" if item.reason else "")
        for store, tables in result.tables.items()
        for item in tables
        if item.action != "deleted"
    )
    return (
        *(_format_timestamp(result.erased_at), _format_timestamp(result.scrubbed_at)),
        result.records,
        "active" if result.status == "held" else "released" if result.was_held else None,
        *(text and escape_cell(text) for text in (not_scrubbed, retained)),
        _format_flag(result.has_external_copy),
    )


def _format_timestamp(value: datetime | None) -> str | None:
    return None if value is None else value.astimezone(UTC).isoformat()[:19] + "Z"


def _format_flag(value: bool | None) -> str:
    return "yes" if value else "no"
