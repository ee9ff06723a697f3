"""Parse and validate the id in a cell."""

import re
from typing import Self

from efface_registry.errors import InvalidInput
from efface_registry.identifiers import is_email_address, normalise_subject, unwrap_subject

COMMENT_ERROR = "The row looks like a comment."

_TEXT_FORMULA = re.compile(r'="([^"]*)"')
_NUMBER_OR_DATE = re.compile(r"\d[\d.,/:TZ +-]*")
_MANGLED_NUMBER = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d+|\d+[.,]00?|\d{1,3}(?:,\d{3})+|'\d+")
_SPREADSHEET_ERROR = re.compile(r"#+|#N/A|#[A-Z/0]+[!?]")
_PLACEHOLDERS = {"n/a", "null", "none", "nan", "undefined", "unknown", "-", "--", "?", "\\n"}
_UNREADABLE = re.compile("[\x00-\x1f\x7f\ufffd\u200b\u2060\ufeff]")


class ConvertedCell(str):
    """A cell that the file holds as a date, a fraction, a list or the like: never an id."""

    __slots__ = ()


class FormattedCell(ConvertedCell):
    """A cell whose number format displays other text than its value, as `C-124` for 124."""

    reference: str

    def __new__(cls, value: str, reference: str) -> Self:
        cell = super().__new__(cls, value)
        cell.reference = reference
        return cell


def is_address(cell: str) -> bool:
    return "@" in cell and is_email_address(_unwrap_cell(cell))


def looks_like_data(cell: str) -> bool:
    """Return whether `cell` is an address, a number or a date, and so not a column name."""
    return "@" in cell or bool(_NUMBER_OR_DATE.fullmatch(cell.strip()))


def could_be_data(cell: str) -> bool:
    """Return whether `cell` resembles an id more than a title or a column name."""
    text = cell.strip()
    has_number = " " not in text and any(map(str.isdigit, text))
    return has_number or is_address(text) or looks_like_data(text)


def read_id(cell: str, *, exact: bool, must_be_address: bool) -> str:
    """Return the normalised id in `cell`, or raise an InvalidInput that does not quote it."""
    check_intact(cell, "id", exact=exact)
    text = _unwrap_cell(cell)
    if not text or text.casefold() in _PLACEHOLDERS:
        raise InvalidInput("The row has no id.")
    if _UNREADABLE.search(text):
        raise InvalidInput("The id holds a line break or another unreadable character.")
    if (
        not exact
        and "#" in cell
        and (cell.lstrip().startswith("# ") or _is_commented_address(cell))
    ):
        raise InvalidInput(COMMENT_ERROR)
    if not is_email_address(text):
        if must_be_address:
            raise InvalidInput("The id is not one e-mail address.")
        if "@" in text[1:] and not exact and set(text) & set(' ,;"<>'):
            raise InvalidInput("The id has other text beside an e-mail address.")
    return normalise_subject(text, "The id")


def check_intact(cell: str, field: str, *, exact: bool) -> None:
    """Raise InvalidInput if `cell` was converted or reformatted: it may now be another id."""
    if isinstance(cell, FormattedCell):
        raise InvalidInput(
            f"The number format of cell {cell.reference} displays another {field} than the cell "
            "holds. Enter it as text."
        )
    if isinstance(cell, ConvertedCell):
        raise InvalidInput(f"The {field} is neither text nor a plain whole number.")
    text = cell.strip()
    if not exact and (_MANGLED_NUMBER.fullmatch(text) or _SPREADSHEET_ERROR.fullmatch(text)):
        raise InvalidInput(f"A spreadsheet seems to have changed the {field}. Export it as text.")


def has_comment_prefix(cell: str) -> bool:
    text = cell.strip()
    return text.startswith("#") and not _SPREADSHEET_ERROR.fullmatch(text)


def _is_commented_address(cell: str) -> bool:
    return "@" in cell and has_comment_prefix(cell)


def _unwrap_cell(cell: str) -> str:
    formula = _TEXT_FORMULA.fullmatch(cell.strip())
    return unwrap_subject(formula[1] if formula else cell)
