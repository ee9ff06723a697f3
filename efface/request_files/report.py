"""The report on a batch: one result a row, and nothing that names a person."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TextIO

from efface.request_files.rows import BadRow, Duplicate, LeftOut, Request, RequestFile, Row

_COLUMNS = ("row", "request_id", "result", "detail", "records", "receipt", "received", "law", "due")

# A spreadsheet leaves these alone. Anything else it may run, round, or turn into a date.
_SPREADSHEET_SAFE = re.compile(
    r"[1-9]\d{0,10}$|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$"
    r"|(?!true$|false$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d)[^\W\d]",
    re.IGNORECASE,
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_INNER_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[\s"]*[=+@-])')


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of a `Request`. No field may hold personal data."""

    result: str
    """Such as a receipt's status, or "matched nothing"."""
    records: int | None = None
    receipt: str = ""
    detail: str = ""


_NOT_RUN = Outcome("not run")


def write_report(out: TextIO, file: RequestFile, outcomes: Mapping[int, Outcome]) -> None:
    """Write CSV to `out`, which was opened as UTF-8 with `newline=""`.

    `outcomes` is keyed by `Request.row`. A request without one is reported as "not run".
    """
    out.write("\ufeff")  # Without it, Excel doesn't read UTF-8.
    writer = csv.writer(out)
    writer.writerow(_COLUMNS)
    for row in file.rows:
        outcome = get_outcome(row, outcomes)
        writer.writerow(
            (
                row.row,
                *map(escape_cell, (row.request_id or "", outcome.result, outcome.detail)),
                outcome.records,
                escape_cell(outcome.receipt),
                *((row.received, row.law, row.due) if isinstance(row, Request) else ("", "", "")),
            )
        )


def get_outcome(row: Row, outcomes: Mapping[int, Outcome]) -> Outcome:
    match row:
        case Request():
            return outcomes.get(row.row, _NOT_RUN)
        case Duplicate():
            receipt = outcomes.get(row.of_row, _NOT_RUN).receipt
            return Outcome("duplicate", receipt=receipt, detail=f"of row {row.of_row}")
        case LeftOut():
            return Outcome("left out", detail=row.cause)
        case BadRow():
            return Outcome("error", detail=row.error)


def escape_cell(cell: str) -> str:
    cell = _INNER_FORMULA.sub("'", cell)
    return cell if not cell or _SPREADSHEET_SAFE.match(cell) else f"'{cell}"
