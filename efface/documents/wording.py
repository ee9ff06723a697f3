"""Counts, dates and lists in the English of the documents."""

from collections.abc import Sequence
from datetime import UTC, date, datetime

# Not `%B`, which follows the locale of the application.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_date(value: date | str) -> str:
    """Format a date, or the UTC date of a datetime or an ISO 8601 timestamp."""
    day = datetime.fromisoformat(value) if isinstance(value, str) else value
    if isinstance(day, datetime) and day.tzinfo:
        day = day.astimezone(UTC)
    return f"{day.day} {_MONTHS[day.month - 1]} {day.year}"


def format_time(value: datetime | str) -> str:
    instant = datetime.fromisoformat(value) if isinstance(value, str) else value
    return f"{format_date(instant)}, {instant.astimezone(UTC):%H:%M} UTC"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return "under a second"


def format_names(names: Sequence[str], max_count: int | None) -> str:
    """Join `names` as in a sentence. Those after the first `max_count` are only counted."""
    items = list(names[:max_count])
    if len(items) < len(names):
        items.append(f"{len(names) - len(items):,} more")
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
