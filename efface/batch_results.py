"""The result of every row of a batch, by the file's own ticket id."""

import csv
import heapq
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, groupby

from efface.request_files import Duplicate, Outcome, Request, RequestFile
from efface.request_files.report import escape_cell, get_outcome
from efface.request_files.ticket_ids import select_storable_ticket_ids
from efface_registry.models import RowOutcome, RowResult
from efface_registry.repositories.batches import FileRow

MATCHED_NOTHING = "matched nothing"
HAS_NEW_DATA = "has new data"
NOT_RUN_AGAIN = "an earlier request covers this row, so it is not run again"
NEW_DATA = Outcome(HAS_NEW_DATA, detail=f"{NOT_RUN_AGAIN}; --repeat erases the new data")

_COLUMNS = ("row", "ticket_id", "result", "detail", "records", "receipt", "due")
_CSV_CHUNK_ROWS = 1000


def get_row_outcome(row: RowOutcome) -> Outcome:
    result, detail = str(row.status), "asked before" if row.replayed else ""
    if row.has_data:
        return replace(NEW_DATA, receipt=row.request or "")
    if row.reinstated:
        result, detail = "reinstated", "forgotten, then reinstated; the reinstatement stands"
    elif row.matched_nothing and row.status != "fenced":  # A store may yet find something.
        result = MATCHED_NOTHING
    elif row.earlier_request and row.status != "fenced":
        detail = f"nothing was left after the earlier request {row.earlier_request}"
        if row.replayed:
            return Outcome(result, None, row.earlier_request, "asked before")
    elif row.entries:
        detail = "; ".join(filter(None, (detail, f"entries in connected stores: {row.entries}")))
    return Outcome(result, row.records if row.request else None, row.request or "", detail)


def make_file_rows(file: RequestFile) -> list[FileRow]:
    """Return what the registry keeps of `file`, besides its requests."""
    ticket_ids, file_rows = select_storable_ticket_ids(file), []
    for row in file.rows:
        ticket_id = ticket_ids.get(row.row)
        if not isinstance(row, Request):
            outcome = get_outcome(row, {})
            of_row = row.of_row if isinstance(row, Duplicate) else None
            file_rows.append(FileRow(row.row, ticket_id, outcome.result, outcome.detail, of_row))
        elif ticket_id:
            file_rows.append(FileRow(row.row, ticket_id))
    return file_rows


def merge_results(
    file_rows: Iterable[FileRow], outcomes: Iterable[RowOutcome]
) -> Iterator[RowResult]:
    """Join `file_rows` and `outcomes`, which are both in row order, by row number."""
    merged: Iterator[FileRow | RowOutcome] = heapq.merge(file_rows, outcomes, key=_get_row_number)
    for number, group in groupby(merged, _get_row_number):
        parts = list(group)
        first, last = parts[0], parts[-1]
        ticket_id = first.ticket_id if isinstance(first, FileRow) else None
        if isinstance(last, FileRow):
            result, detail = last.result or "", last.detail or ""
            yield RowResult(number, ticket_id, result, detail, None, last.request, None)
        else:
            outcome = get_row_outcome(last)
            yield RowResult(
                *(number, ticket_id, outcome.result, outcome.detail),
                *(outcome.records, outcome.receipt or None, last.due),
            )


def _get_row_number(row: FileRow | RowOutcome) -> int:
    return row.row


def iter_results_csv(results: Iterable[RowResult]) -> Iterator[str]:
    """Yield `results` as chunks of CSV, in which a spreadsheet evaluates no cell."""
    yield "\ufeff" + ",".join(_COLUMNS) + "\r\n"  # Without the mark, Excel doesn't read UTF-8.
    for chunk in batched(results, _CSV_CHUNK_ROWS, strict=False):
        buffer = io.StringIO()
        csv.writer(buffer).writerows(
            (
                row.row,
                *map(escape_cell, (row.ticket_id or "", row.result, row.detail)),
                *(row.records, row.receipt, row.due),
            )
            for row in chunk
        )
        yield buffer.getvalue()
