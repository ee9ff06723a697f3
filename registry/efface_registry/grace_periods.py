"""Grace periods: the delay between accepting a batch and fencing its first row."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta

from efface_registry.deadlines import compute_due_date
from efface_registry.errors import InvalidInput

type GracePeriod = timedelta | float | str
"""A timedelta, a number of seconds, or text such as `90s`, `15m`, `12h`, `7d` or `2w`."""

_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_grace_period(grace_period: object) -> float:
    """Return `grace_period` in seconds, with 0 for None. Raises InvalidInput."""
    match grace_period:
        case None:
            return 0
        case timedelta() if grace_period >= timedelta():
            return grace_period.total_seconds()
        case int() | float() if not isinstance(grace_period, bool) and grace_period >= 0:
            return grace_period
        case str() if grace_period.strip() == "0":
            return 0
        case str() if duration := _DURATION.fullmatch(grace_period.strip()):
            return float(duration[1]) * _UNIT_SECONDS[duration[2]]
    raise InvalidInput("grace_period must be a duration with a unit, such as 90s, 15m, 12h or 7d")


def get_first_due_date(due_dates: Iterable[date | None]) -> date:
    """Return the earliest of `due_dates`. None stands for a GDPR request received today."""
    default = compute_due_date(datetime.now(UTC).date())
    return min((due or default for due in due_dates), default=default)


def get_max_grace_seconds(due: date) -> float:
    """Return the longest grace period that leaves the last hour of the day `due`, in UTC."""
    return max(0, (datetime.combine(due, time(23), UTC) - datetime.now(UTC)).total_seconds())


def check_grace_period(grace_period: object, due_dates: Iterable[date | None]) -> float | None:
    """Return `grace_period` in seconds, or None if it is None or zero.

    Raises InvalidInput if it is invalid, or would end after the first of `due_dates`.
    """
    if not (seconds := parse_grace_period(grace_period)):
        return None
    dates = set(due_dates)
    if seconds > get_max_grace_seconds(due := get_first_due_date(dates)):
        message = f"grace_period would end past the legal deadline, {due}, so nothing was scheduled"
        if due not in dates:
            message += ". A request with no received date counts as received today, under the GDPR"
        raise InvalidInput(message)
    return seconds
