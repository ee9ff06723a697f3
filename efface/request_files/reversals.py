"""Rows that deny, withdraw or hold an erasure which another row of the file requests."""

import re
from datetime import date
from typing import NamedTuple

from efface.request_files import dates
from efface.request_files import vocabulary as known
from efface.request_files.columns import Columns
from efface.request_files.rows import Cause, Key, Request, Subject, Target
from efface.request_files.table import Line, Table
from efface.request_files.topics import Topic, find_topics
from efface_registry.identifiers import get_scope_subject

_SEQUENTIAL_ID = re.compile(r"(\D*)(\d+)")


class _Reversal(NamedTuple):
    """Ordered so that a request that supersedes the greatest reversal supersedes them all."""

    is_final: bool
    """No later request supersedes it: it is a hold, or has no request id."""
    day: date
    """`date.max` if the row has no readable date."""
    id_prefix: str
    id_number: int
    row: int


class ReversalIndex:
    """The reversals of a file by target. Every `target` argument must be canonical."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self._columns = columns
        self._decision_date_columns = [
            index
            for index, name in enumerate(table.names)
            if known.extract_words(name) & known.DECISION_DATE or Topic.REFUSAL in find_topics(name)
        ]
        self._latest: dict[Target, _Reversal] = {}
        self._rows_by_request: dict[tuple[str | None, Target], int] = {}

    def __bool__(self) -> bool:
        return bool(self._latest)

    def add_reversal(
        self, line: Line, request_id: str | None, target: Target, cause: Cause
    ) -> None:
        is_final = cause is Cause.ON_HOLD or request_id is None
        reversal = _Reversal(is_final, self._parse_day(line), *_split_id(request_id), line.row)
        self._latest[target] = max(reversal, self._latest.get(target, reversal))
        self._rows_by_request[request_id, target] = line.row

    def find_error(self, request: Request, target: Target) -> str | None:
        """Return the error of `request` if another row reverses it, or else None."""
        if request.request_id and (row := self._rows_by_request.get((request.request_id, target))):
            return f"Row {row} says that the same request is denied, withdrawn or on hold."
        targets = [target]
        if isinstance(target, Key) and (subject := get_scope_subject(target.scope)):
            targets.append(Subject(subject))
        for reversal in filter(None, map(self._latest.get, targets)):
            if not self._supersedes(request, reversal):
                return (
                    f"Row {reversal.row} says that an erasure of the same person or record is "
                    "denied, withdrawn or on hold."
                )
        return None

    def _supersedes(self, request: Request, reversal: _Reversal) -> bool:
        if reversal.is_final or request.request_id is None:
            return False
        if self._columns.received is not None or reversal.day != date.max:
            return request.received is not None and request.received > reversal.day
        prefix, number = _split_id(request.request_id)
        is_later_id = prefix == reversal.id_prefix and number > reversal.id_number >= 0
        return is_later_id and request.row > reversal.row

    def _parse_day(self, line: Line) -> date:
        """Return the latest day on which `line` can have been received or decided."""
        received, order = self._columns.received, self._columns.date_order
        days: list[date] = []
        if received is not None:
            candidates = dates.parse_dates(line.cells[received])
            if not candidates:
                return date.max
            days += [candidates[order]] if order in candidates else candidates.values()
        for column in self._decision_date_columns:
            days += dates.parse_dates(line.cells[column]).values()
        return max(days, default=date.max)


def _split_id(request_id: str | None) -> tuple[str, int]:
    """Return the prefix and number of an id such as `T-17`. The number is -1 for other ids."""
    match = _SEQUENTIAL_ID.fullmatch(request_id or "")
    return (match[1], int(match[2])) if match else ("", -1)
