"""Keeping a purge's row counts in the registry from before its commit until its ack."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from efface_registry.db.pool import Database
from efface_registry.models import TableRows
from efface_registry.repositories import connectors
from efface_registry.repositories.cascade import PendingWork
from efface_registry.repositories.connectors import PendingRequest, PurgeAttempt, PurgeResult
from efface_stores.people import TableCounts


class AttemptLog:
    """One attempt of the instance in `work` at `requests`. Its methods take request ids."""

    def __init__(
        self, database: Database, work: PendingWork, requests: Sequence[PendingRequest]
    ) -> None:
        self._database, self._work, self.id = database, work, str(uuid.uuid4())
        self._positions = {request.id: request.position for request in requests}
        self._earlier = defaultdict[int, list[Sequence[TableRows]]](list)
        self._results: dict[tuple[object, ...], PurgeResult] = {}

    def record_start(self, request_ids: Collection[str]) -> None:
        for earlier in connectors.list_attempts(self._database, self._work):
            for position in earlier.positions:
                self._earlier[position].append(earlier.tables or ())
        attempt = PurgeAttempt([self._positions[key] for key in request_ids])
        connectors.record_attempts(self._database, self._work, self.id, [attempt])

    def record_counts(self, counts: Mapping[str, TableCounts]) -> None:
        attempts: dict[int, PurgeAttempt] = {}
        for request_id, request_counts in counts.items():
            tables = self._convert_counts(request_counts).tables
            if (attempt := attempts.get(id(tables))) is None:
                attempt = attempts[id(tables)] = PurgeAttempt([], tables)
            attempt.positions.append(self._positions[request_id])
        connectors.record_attempts(self._database, self._work, self.id, [*attempts.values()])

    def create_result(self, request_id: str, counts: TableCounts) -> PurgeResult:
        """Return the result for `counts`, which the caller must not modify.

        An earlier attempt may or may not have committed. So this one counted either none of its
        changed rows or all of them, and the larger count is right in both cases.
        """
        result = self._convert_counts(counts)
        if not self.has_earlier_attempt(request_id):
            return result
        attempts = (*self._earlier[self._positions[request_id]], result.tables)
        items = sorted((item for tables in attempts for item in tables), key=lambda item: item.rows)
        return _create_result({(item.table, item.action): item for item in items}.values())

    def has_earlier_attempt(self, request_id: str) -> bool:
        return self._positions[request_id] in self._earlier

    def _convert_counts(self, counts: TableCounts) -> PurgeResult:
        """Many people have equal counts, and share one result."""
        if (result := self._results.get(key := tuple(counts))) is None:
            result = self._results[key] = _create_result(
                TableRows(item.table, item.action, item.rows, item.reason) for item in counts
            )
        return result


def _create_result(items: Iterable[TableRows]) -> PurgeResult:
    tables = sorted(
        (item for item in items if item.rows), key=lambda item: (item.table, item.action)
    )
    removed_count = sum(item.rows for item in tables if item.action in ("deleted", "masked"))
    return PurgeResult(removed_count, method=_get_method(tables), tables=tables)


def _get_method(tables: Sequence[TableRows]) -> str | None:
    """Return the weakest treatment in `tables`, so that no row that remains counts as deleted."""
    actions = {item.action for item in tables}
    if "shared" in actions:
        actions.add("deleted" if "deleted" in actions else "retained")
    return next((action for action in ("masked", "retained", "deleted") if action in actions), None)
