"""Spreadsheet number formats, which can make a cell display another id than it holds."""

import re

from efface.request_files.ids import ConvertedCell, FormattedCell

# Colours, conditions, locales and padding, none of which displays a character.
_FORMAT_LAYOUT = re.compile(r'\[(?!\$[^-\]])[^\]]*\]|[_*].|""')
_PLAIN_NUMBER_FORMAT = re.compile(r"general|@|(?:[#?,]*[#?])?0?(?:\.[0#?]*)?", re.IGNORECASE)


def is_plain_format(code: str) -> bool:
    """Return whether the format `code` displays a whole number with its own digits only."""
    return _PLAIN_NUMBER_FORMAT.fullmatch(code) is not None


def apply_format(text: str, code: str, reference: str, *, is_text_cell: bool) -> str:
    """Return `text` as the format `code` displays it, or else marked as `Formatted`."""
    sections = [section.strip("\\ ") for section in _FORMAT_LAYOUT.sub("", code).split(";")]
    if isinstance(text, ConvertedCell):
        return text
    if is_text_cell:
        is_unchanged = all(section == "@" for section in sections if "@" in section)
    elif sections[0] and not sections[0].strip("0"):
        return text.zfill(len(sections[0]))
    else:
        is_unchanged = is_plain_format(sections[0])
    return text if is_unchanged else FormattedCell(text, reference)
