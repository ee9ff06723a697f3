"""Legal deadlines for responding to an erasure request."""

import calendar
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from enum import StrEnum

from efface_registry.errors import InvalidInput

_EASTERNMOST_ZONE = timezone(timedelta(hours=14))
# Standard time all year: during daylight saving time, it errs early by one hour.
_CALIFORNIA = timezone(timedelta(hours=-8))


class Law(StrEnum):
    GDPR = "gdpr"
    CCPA = "ccpa"


def compute_due_date(received: date, law: Law = Law.GDPR, extended: bool = False) -> date:
    """Return the last day for a response to a request that arrived on `received`.

    GDPR gives one calendar month, or three when extended. CCPA gives 45 days, or 90. A deadline
    on a weekend or holiday is not moved to the next working day, so it is never too late.
    """
    match Law(law):
        case Law.GDPR:
            return _add_months(received, 3 if extended else 1)
        case Law.CCPA:
            return received + timedelta(days=90 if extended else 45)


def get_current_date() -> date:
    """Return today's date in the time zone that is furthest ahead."""
    return datetime.now(_EASTERNMOST_ZONE).date()


def get_received_date(received: date, law: Law) -> date:
    """Return the earliest date on which `received` falls, so that a deadline is never late.

    An aware datetime is read in its own zone, in UTC and, under the CCPA, in California.
    """
    if not isinstance(received, datetime):
        return received
    if received.tzinfo is None:
        return received.date()
    zones = (received.tzinfo, UTC, _CALIFORNIA) if law is Law.CCPA else (received.tzinfo, UTC)
    return min(received.astimezone(zone).date() for zone in zones)


def check_received(received: date, field: str = "received") -> date:
    """Return `received`, or raise InvalidInput naming `field` if it is after the current month."""
    today = get_current_date()
    if (received.year, received.month) > (today.year, today.month):
        raise InvalidInput(f"{field} is in the future, after the end of the current month")
    return received


def _add_months(start: date, months: int) -> date:
    years, month_index = divmod(start.month - 1 + months, 12)
    year, month = start.year + years, month_index + 1
    _, last_day = calendar.monthrange(year, month)
    return date(year, month, min(start.day, last_day))


@dataclass(frozen=True, slots=True)
class Clock:
    received: date
    law: Law
    extended: bool
    due: date
    extended_late: bool = False
    """The extension was recorded after `due` had passed, so it did not move `due`."""


def start_clock(received: object, law: object = None, extended: bool = False) -> Clock | None:
    """Return the clock for a caller's `received` and `law`, or None without `received`."""
    if received is None:
        if law is not None:
            raise InvalidInput("law needs received, the day on which the request arrived")
        return None
    if isinstance(received, str):
        with suppress(ValueError):
            received = datetime.fromisoformat(received.strip())
    if not isinstance(received, date) or not 1970 <= received.year < 9000:
        raise InvalidInput("received must be a date, such as 2027-01-31")
    name = Law.GDPR if law is None else str(law).strip().lower()
    if name not in Law:
        raise InvalidInput("law must be gdpr or ccpa")
    day = check_received(get_received_date(received, Law(name)))
    return Clock(day, Law(name), extended, compute_due_date(day, Law(name), extended))
