"""Previews and reports of a request file, shared by the command line and the dashboard.

```python
file = apply_received_date(read_requests(data, name, options), received)
counts, preview = count_rows(file), memory.preview_batch(file)  # Show these to confirm.
batch = memory.submit_batch(file)
batch.wait("scrubbed")
write_report(out, file, results(batch))
```
"""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import date

from efface.batch_results import HAS_NEW_DATA as HAS_NEW_DATA
from efface.batch_results import MATCHED_NOTHING as MATCHED_NOTHING
from efface.batch_results import NEW_DATA, NOT_RUN_AGAIN
from efface.batch_results import get_row_outcome as get_row_outcome
from efface.client.batches import Batch, BatchPreview
from efface.request_files import BadRow, Cause, Duplicate, LeftOut, Outcome, Request, RequestFile
from efface_registry.deadlines import get_current_date, start_clock
from efface_registry.grace_periods import get_first_due_date, get_max_grace_seconds

_HEADINGS = {"sheet": "Read from", "ignored": "Ignored"}


@dataclass(frozen=True, slots=True)
class RowCounts:
    """Counts of a file's rows, computed without the database. They hold no personal data."""

    requests: int
    duplicates: int
    left_out: dict[Cause, int]
    errors: list[BadRow]
    first_due: date | None
    future_rows: list[int]
    """Requests received after today, which is accepted until the end of the month."""


def count_rows(file: RequestFile) -> RowCounts:
    requests, today = file.requests, get_current_date()
    return RowCounts(
        requests=len(requests),
        duplicates=sum(isinstance(row, Duplicate) for row in file.rows),
        left_out=dict(Counter(row.cause for row in file.rows if isinstance(row, LeftOut))),
        errors=[row for row in file.rows if isinstance(row, BadRow)],
        first_due=min((request.due for request in requests if request.due), default=None),
        future_rows=[
            request.row for request in requests if request.received and request.received > today
        ],
    )


def get_max_grace_period(file: RequestFile) -> float:
    """Return the longest `grace_period` of `file` in seconds, which is 0 if a row is overdue."""
    return get_max_grace_seconds(get_first_due_date(request.due for request in file.requests))


def label_columns(columns: dict[str, str]) -> dict[str, str]:
    """Return `RequestFile.columns` keyed by the headings that a preview shows."""
    return {_HEADINGS.get(role, f"Read as {role}"): text for role, text in columns.items()}


def apply_received_date(file: RequestFile, received: date | str | None) -> RequestFile:
    """Return `file` with `received`, and the resulting due date, on each undated request."""
    rows = list(file.rows)
    for index, row in enumerate(rows if received is not None else ()):
        undated = isinstance(row, Request) and not row.received and row
        if undated and (clock := start_clock(received, undated.law, undated.extended)):
            rows[index] = replace(undated, received=clock.received, due=clock.due)
    return replace(file, rows=rows)


def reaches_connected_stores(preview: BatchPreview) -> bool:
    """Return whether the batch may erase entries of connected stores."""
    return any(count.entries != 0 for count in preview.connected.values())


def has_uncounted_stores(preview: BatchPreview) -> bool:
    """Return whether a row in `matched_nothing` may yet have entries in a connected store."""
    return any(count.entries is None for count in preview.connected.values())


def forecast_outcomes(file: RequestFile, preview: BatchPreview) -> dict[int, Outcome]:
    """Return the expected outcome of each request by row number, for the report of a dry run."""
    unmatched, forgotten = Outcome("would match nothing"), Outcome("already forgotten")
    if reaches_connected_stores(preview):
        forgotten = Outcome("would ask connected stores", detail="already forgotten in Efface")
    if has_uncounted_stores(preview):
        unmatched = Outcome("would ask connected stores", detail="none of Efface's records match")
    return (
        dict.fromkeys((request.row for request in file.requests), Outcome("would erase"))
        | dict.fromkeys(preview.matched_nothing, unmatched)
        | dict.fromkeys(preview.already_forgotten, forgotten)
        | dict.fromkeys(preview.on_hold, Outcome("would be held"))
        | dict.fromkeys(preview.covered, Outcome("already forgotten", detail=NOT_RUN_AGAIN))
        | dict.fromkeys(preview.covered_with_data, NEW_DATA)
    )


def results(batch: Batch) -> dict[int, Outcome]:
    """Return the current outcome of each request in `batch` by row number, for `write_report`."""
    return {row.row: get_row_outcome(row) for row in batch.outcomes()}
