"""Parse the date on which a request was received."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone

from efface.request_files.options import DateOrder
from efface.request_files.vocabulary import normalise_phrase

_TIME = r"(?:[ T,]+\d{1,2}[:h.]\d\d.{0,30})?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})[./-](\d\d?)[./-](\d\d?){_TIME}")
# With hyphens a short year could come first, as in 27-01-31.
_YEAR_LAST = re.compile(rf"(\d\d?)[./-] ?(\d\d?)(?:[./-] ?(\d{{4}})|[./](\d\d)){_TIME}")
_DAY_MONTH = re.compile(r"(?:[a-z]+ )?(?P<day>\d\d?)[a-z]{0,2} (?:de )?(?P<month>[a-z]{3,}) ")
_MONTH_DAY = re.compile(r"(?:[a-z]+ )?(?P<month>[a-z]{3,}) (?P<day>\d\d?)[a-z]{0,2} ")
_YEAR = re.compile(r"(?:de )?(\d{4}|\d\d)(?: |$)")
_MONTH_PREFIXES = [
    ("jan", "ene", "gen"),
    ("feb", "fev"),
    ("mar", "maa", "mrt", "mrz"),
    ("apr", "avr", "abr"),
    ("may", "mai", "mag", "mei", "maj"),
    ("jun", "juin", "giu"),
    ("jul", "juil", "lug"),
    ("aug", "aou", "ago"),
    ("sep", "set"),
    ("oct", "okt", "ott", "out"),
    ("nov",),
    ("dec", "dez", "dic"),
]
_UNIX_TIME = re.compile(r"(\d{10})(?:\d{3}|\.\d+)?")
_EXCEL_SERIAL = re.compile(r"(\d{5})(?:[.,](\d+))?")
_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d(?:[.,]\d+)?)?\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*"
    r"\(?(?P<utc>z\b|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?",
    re.IGNORECASE,
)
_EXCEL_EPOCH = date(1899, 12, 30)
_PLAUSIBLE_YEARS = range(2000, 2100)
_MAX_DATE_LENGTH = 64


def parse_dates(cell: str) -> dict[DateOrder | None, date]:
    """Return each date that `cell` can mean, keyed by the order it assumes, or by None."""
    text = cell.strip()
    if len(text) > _MAX_DATE_LENGTH:
        return {}
    candidates: dict[DateOrder | None, date | None]
    if numeric := _YEAR_LAST.fullmatch(text):
        first, second, year = numeric[1], numeric[2], numeric[3] or numeric[4]
        candidates = {
            DateOrder.DAY_FIRST: _make_date(year, second, first),
            DateOrder.MONTH_FIRST: _make_date(year, first, second),
        }
    else:
        candidates = {
            None: _parse_numeric_date(text) or _parse_iso_date(text) or _parse_written_date(text)
        }
    return {order: day for order, day in candidates.items() if day and day.year in _PLAUSIBLE_YEARS}


def infer_date_order(cell: str) -> DateOrder | None:
    """Return the order of day and month if `cell` is valid in only one order."""
    candidates = parse_dates(cell) if _YEAR_LAST.fullmatch(cell.strip()) else {}
    return next(iter(candidates)) if len(candidates) == 1 else None


def attach_time(day: date, cell: str, *, is_utc: bool) -> date:
    """Return `day` as an aware datetime if `cell` gives a time and a zone, and else unchanged.

    `is_utc` says that a time without a zone is in UTC.
    """
    text = cell.strip()
    if unix := _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(int(unix[1]), UTC)
    if is_utc and (serial := _EXCEL_SERIAL.fullmatch(text)) and serial[2]:
        return datetime.combine(day, time(), UTC) + timedelta(days=float(f"0.{serial[2]}"))
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return moment
    time_match = _TIME_OF_DAY.search(text)
    if not time_match or not (is_utc or time_match["utc"] or time_match["sign"]):
        return day
    hour = int(time_match["hour"])
    if time_match["half"]:
        hour = hour % 12 + 12 * (time_match["half"].lower() == "p")
    offset = timedelta(hours=int(time_match["hours"] or 0), minutes=int(time_match["minutes"] or 0))
    try:
        zone = timezone(-offset if time_match["sign"] == "-" else offset)
        return datetime.combine(day, time(hour, int(time_match["minute"])), zone)
    except ValueError:
        return day


def _make_date(year: str, month: str | int, day: str) -> date | None:
    try:
        return date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day))
    except ValueError:
        return None


def _parse_numeric_date(text: str) -> date | None:
    if serial := _EXCEL_SERIAL.fullmatch(text):
        return _EXCEL_EPOCH + timedelta(days=int(serial[1]))
    if unix := _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(int(unix[1]), UTC).date()
    return None


def _parse_iso_date(text: str) -> date | None:
    try:
        return datetime.fromisoformat(text).date()
    except ValueError:
        loose = _YEAR_FIRST.fullmatch(text)
        return _make_date(loose[1], loose[2], loose[3]) if loose else None


def _parse_written_date(text: str) -> date | None:
    plain = normalise_phrase(text)
    start = _DAY_MONTH.match(plain) or _MONTH_DAY.match(plain)
    if start and (year := _YEAR.match(plain, start.end())):
        for month, prefixes in enumerate(_MONTH_PREFIXES, 1):
            if start["month"].startswith(prefixes):
                return _make_date(year[1], month, start["day"])
    return None
