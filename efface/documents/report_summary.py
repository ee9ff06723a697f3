"""The totals of a period, accumulated in memory that does not grow with its requests."""

from bisect import bisect_right, insort
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

from efface.documents.period import (
    OPEN_OUTCOMES,
    get_days_to_erase,
    get_deadline_result,
    get_outcome,
    get_seconds_to_erase,
)
from efface_registry.repositories.reports import ReportRequest, RequestResult

MAX_LISTED = 50
DURATION_BOUNDS = (60, 3600, 86_400, 7 * 86_400, 30 * 86_400)
"""The upper bound, in seconds, of each bucket of `duration_buckets` but the last."""


@dataclass(slots=True)
class Statistics:
    count: int = 0
    total: float = 0
    maximum: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add_value(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.maximum = max(self.maximum, value)


@dataclass(slots=True)
class RequestList:
    """The `MAX_LISTED` requests with the earliest due dates, of `count` in total."""

    count: int = 0
    requests: list[ReportRequest] = field(default_factory=list)

    def add_request(self, request: ReportRequest) -> None:
        self.count += 1
        insort(self.requests, request, key=lambda item: item.clock.due if item.clock else date.max)
        del self.requests[MAX_LISTED:]


@dataclass(slots=True)
class ReportSummary:
    today: date
    outcomes: Counter[str] = field(default_factory=Counter)
    deadlines: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Requests by law and deadline result. `extended` is counted as a further result."""
    no_clock_count: int = 0
    erased_record_count: int = 0
    duration_buckets: Counter[int] = field(default_factory=Counter)
    seconds_to_erase: Statistics = field(default_factory=Statistics)
    days_to_erase: Statistics = field(default_factory=Statistics)
    released_count: int = 0
    """Requests that a hold delayed, and no longer does."""
    external_copy_count: int = 0
    unscrubbed_stores: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Requests by store and method."""
    retained_rows: Counter[tuple[str, str, str, str]] = field(default_factory=Counter)
    """Rows by store, table, action and reason."""
    open_requests: RequestList = field(default_factory=RequestList)
    late_requests: RequestList = field(default_factory=RequestList)

    def count_deadlines(self, *results: str) -> int:
        return sum(count for (_, result), count in self.deadlines.items() if result in results)

    def add_request(self, request: ReportRequest) -> None:
        outcome, deadline = get_outcome(request), get_deadline_result(request, self.today)
        self.outcomes[outcome] += 1
        if request.clock and deadline:
            self.deadlines[request.clock.law, deadline] += 1
            self.deadlines[request.clock.law, "extended"] += bool(request.clock.extended)
        elif request.result or outcome in OPEN_OUTCOMES:
            self.no_clock_count += 1
        if outcome in OPEN_OUTCOMES:
            self.open_requests.add_request(request)
        if deadline == "missed":
            self.late_requests.add_request(request)
        if (seconds := get_seconds_to_erase(request)) is not None:
            self.seconds_to_erase.add_value(seconds)
            self.duration_buckets[bisect_right(DURATION_BOUNDS, seconds)] += 1
        if (days := get_days_to_erase(request)) is not None:
            self.days_to_erase.add_value(days)
        if request.result:
            self._add_result(request.result)

    def _add_result(self, result: RequestResult) -> None:
        self.erased_record_count += result.records if result.erased_at else 0
        self.released_count += result.was_held and result.status != "held"
        self.external_copy_count += result.has_external_copy
        for store, method in result.not_scrubbed.items():
            self.unscrubbed_stores[store, method] += 1
        for store, tables in result.tables.items():
            for item in tables:
                if item.action != "deleted":
                    key = store, item.table, item.action, item.reason or ""
                    self.retained_rows[key] += item.rows
