"""The period of a report, and how each of its requests is classified."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal

from efface_registry.errors import InvalidInput
from efface_registry.repositories.reports import ReportRequest

type DeadlineResult = Literal["met", "missed", "overdue", "running"]

OPEN_OUTCOMES = frozenset({"awaiting_approval", "scheduled", "queued", "fenced", "held"})


@dataclass(frozen=True, slots=True)
class Period:
    """Days in UTC. It includes both `from_date` and `to_date`."""

    from_date: date
    to_date: date

    @property
    def start(self) -> datetime:
        return datetime.combine(self.from_date, time.min, UTC)

    @property
    def end(self) -> datetime:
        """The first instant after the period."""
        return datetime.combine(self.to_date + timedelta(days=1), time.min, UTC)


def parse_period(from_date: object, to_date: object) -> Period:
    """Return the period between two dates or ISO 8601 strings, or raise InvalidInput."""
    period = Period(_parse_date(from_date, "from"), _parse_date(to_date, "to"))
    if period.from_date > period.to_date:
        raise InvalidInput(f"from ({period.from_date}) is after to ({period.to_date})")
    return period


def _parse_date(value: object, parameter: str) -> date:
    if isinstance(value, str):
        with suppress(ValueError):
            value = date.fromisoformat(value.strip())
    if not isinstance(value, date) or isinstance(value, datetime):
        raise InvalidInput(f"{parameter} must be a date without a time, such as 2027-01-31")
    return min(value, date.max - timedelta(days=1))  # `Period.end` adds one day.


def get_outcome(request: ReportRequest) -> str:
    """Return the request's status, `matched_nothing`, or the state of a row that made none."""
    if request.result is None:
        return str(request.state)
    if request.result.matched_nothing and request.result.erased_at:
        return "matched_nothing"
    return request.result.status


def get_deadline_result(request: ReportRequest, today: date) -> DeadlineResult | None:
    """Return whether `request` was erased by the end of its due date. None if it has no clock."""
    if request.clock is None:
        return None
    if request.result and request.result.erased_at:
        is_late = request.result.erased_at.astimezone(UTC).date() > request.clock.due
        return "missed" if is_late else "met"
    return "overdue" if today > request.clock.due else "running"


def get_seconds_to_erase(request: ReportRequest) -> float | None:
    """Return the time from submission to erasure, which includes grace periods and holds."""
    if request.result is None or request.result.erased_at is None:
        return None
    return max(0.0, (request.result.erased_at - request.submitted_at).total_seconds())


def get_days_to_erase(request: ReportRequest) -> int | None:
    """Return the days from the request's `received` date to its erasure."""
    if request.clock is None or request.result is None or request.result.erased_at is None:
        return None
    return max(0, (request.result.erased_at.astimezone(UTC).date() - request.clock.received).days)
