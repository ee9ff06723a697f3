"""The questions that a file can raise, and the options that answer them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from efface_registry.deadlines import Law
from efface_registry.errors import InvalidInput

_MAX_EXCERPT_LENGTH = 100


class DateOrder(StrEnum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Options that resolve ambiguities in a file.

    Messages call the field `date_order` `--date-order`, and so on, so the command line must use
    these names. A tuple is an option that can be repeated. A column or a sheet is given by its
    name or by its number, counted from 1.
    """

    column: str | None = None
    """The column that holds the person's id."""
    ticket_column: str | None = None
    """The column that holds the file's own id for each request."""
    date_column: str | None = None
    """The column that says when a request was received."""
    ignore_column: tuple[str, ...] = ()
    """Columns to read as if they were not there."""
    accept: tuple[str, ...] = ()
    """Unknown or pending types, statuses and flags that let a row be erased. Each is the value
    itself, or a cell that holds it: `r7c5` means the value of row 7, throughout column 5.
    `row-1` and `sheet-name` accept a title that may oppose the erasure."""
    leave_out: tuple[str, ...] = ()
    """Values, written as for `accept`, that keep a row from being erased."""
    date_order: DateOrder | None = None
    """How to read a date such as 01/02/2027."""
    law: Law | None = None
    """The law of rows that name none, or an unknown one. Rows that name none default to GDPR."""
    sheet: str | None = None
    """The sheet of a workbook."""
    header_row: int | None = None
    """The row of column names, or 0 if there is none. Rows above it are never requests."""
    separator: str | None = None
    """One character, `tab`, or `none` for a list with one id on each line."""
    encoding: str | None = None
    """The text encoding, by any name that Python knows."""


@dataclass(frozen=True, slots=True)
class Choice:
    """One answer: set the `Options` field `option` to `value`, or add `value` if it is a tuple."""

    option: str
    value: str | int
    label: str = ""
    """What the value stands for, where it doesn't say so itself. Never personal."""
    file_text: str = field(default="", repr=False, compare=False)
    """The sheet name, column name or cell that `value` refers to. It may be personal, so it is
    only for the operator's screen: no message or repr includes it."""

    def __str__(self) -> str:
        return self.format_option()

    def format_option(self, *, on_screen: bool = False) -> str:
        """Return the command-line option, followed by `file_text` if `on_screen`."""
        value = f'"{self.value}"' if set(str(self.value)) & set(" ;|#?") else self.value
        flag = f"--{self.option.replace('_', '-')} {value}"
        excerpt = f'"{self.excerpt}"' if on_screen and self.excerpt else ""
        notes = ": ".join(filter(None, (excerpt, self.label)))
        return f"{flag} ({notes})" if notes else flag

    @property
    def excerpt(self) -> str:
        """`file_text` on one short line, or nothing if it only repeats `value`."""
        text = "" if self.file_text == self.value else " ".join(self.file_text.split())
        return text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}..."


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    choices: tuple[Choice, ...]

    def __str__(self) -> str:
        return f"{self.text} Choose: {' or '.join(map(str, self.choices))}."


class Ambiguous(InvalidInput):
    """The file can be read in more than one way. Read it again with an answer to each question.

    `questions` has them all. `question` and `choices` are those of the first.
    """

    def __init__(
        self, question: str, choices: Iterable[Choice], further: Iterable[Question] = ()
    ) -> None:
        self.question = question
        self.choices = tuple(choices)
        self.questions = (Question(question, self.choices), *further)
        super().__init__("\n".join(map(str, self.questions)))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A task queue may store a pickled exception, so `file_text` is dropped.
        first, *further = (
            Question(
                question.text, tuple(replace(choice, file_text="") for choice in question.choices)
            )
            for question in self.questions
        )
        return type(self), (first.text, first.choices, further)
