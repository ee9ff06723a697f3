"""The result of classifying each row. Only a `Request`'s target is personal; no repr shows it."""

from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum

from efface_registry.deadlines import Law


@dataclass(frozen=True, slots=True)
class Subject:
    """A person, by a normalised id."""

    id: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Key:
    """One key of one scope. A file cannot ask for a whole scope."""

    scope: str = field(repr=False)
    key: str = field(repr=False)


type Target = Subject | Key


class Cause(StrEnum):
    """Why a row was left out. Where several apply, the first of these is reported."""

    HIDDEN = "hidden in the sheet"
    TEST = "test"
    ACCESS = "access request"
    NOT_ERASURE = "not an erasure request"
    DENIED = "denied"
    WITHDRAWN = "withdrawn"
    ON_HOLD = "on hold"
    UNVERIFIED = "unverified"
    PENDING = "pending"
    CHOSEN = "left out by option"


@dataclass(frozen=True, slots=True)
class _Row:
    row: int
    """As a spreadsheet numbers it: from 1, counting titles, the header and empty rows."""
    request_id: str | None
    """The file's own id for the request, unless that would name the person."""


@dataclass(frozen=True, slots=True)
class Request(_Row):
    """A row to erase. Its clock is the earliest among this row and its duplicates."""

    target: Target
    received: date | None
    """None, like `due`, when the file doesn't say."""
    law: Law
    extended: bool
    due: date | None


@dataclass(frozen=True, slots=True)
class LeftOut(_Row):
    cause: Cause


@dataclass(frozen=True, slots=True)
class Duplicate(_Row):
    of_row: int
    """The row of the `Request` that has the same target."""


@dataclass(frozen=True, slots=True)
class BadRow(_Row):
    """A row that may be a request but is invalid, and needs manual review."""

    error: str


type Row = Request | LeftOut | Duplicate | BadRow


@dataclass(frozen=True, slots=True)
class RequestFile:
    rows: list[Row] = field(repr=False)
    """Every row below the header that isn't empty, in order."""
    header_row: int | None
    columns: dict[str, str]
    """For a preview: the label of the column with each role (`subject`, `received`...).
    `sheet` is the sheet that was read, and `ignored` lists the columns with no role."""
    screen_columns: dict[str, str] = field(default_factory=dict, repr=False)
    """As `columns`, with every name quoted. Names may be personal: show them, never log them."""

    @property
    def requests(self) -> list[Request]:
        """The rows to erase. No two have the same target."""
        return [row for row in self.rows if isinstance(row, Request)]
