"""The values that a plan names in a row: a column, a JSON member or a custom expression."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement

from efface_stores.sql.catalog import Column, ColumnKind, Table
from efface_stores.sql.plan import RANDOM, MaskValue

type Expression = ColumnElement[Any]
type Row = tuple[Any, ...]

RANDOM_MARKER = "efface"
"""Valid hexadecimal. It distinguishes a `{random}` mask from a real token of the same length."""
MIN_RANDOM_DIGITS = 8

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}", re.IGNORECASE)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Field:
    column: Column
    path: tuple[str, ...] = ()
    extract: Callable[[Expression, str], Expression] | None = None
    as_text: bool = False

    @property
    def name(self) -> str:
        return ".".join((self.column.name, *self.path))

    @cached_property
    def kind(self) -> ColumnKind:
        return "text" if self.path or self.extract or self.as_text else self.column.kind

    @property
    def is_plain(self) -> bool:
        return not (self.path or self.extract or self.as_text)

    def convert_value(self, value: Any) -> Any:
        """Return `value` as this field would hold it, or None if it cannot."""
        if value is None:
            return None
        if self.kind == "integer":
            return int(value) if _INTEGER.fullmatch(str(value)) else None
        if self.kind == "text":
            return format_id(value)
        if self.kind == "uuid":
            return str(uuid.UUID(text)) if _UUID.fullmatch(text := format_id(value)) else None
        # MySQL would compare these pairs of types as numbers, for which '5abc' = '05' = 5.
        if self.kind == "binary" and isinstance(value, str | int):
            return uuid.UUID(text).bytes if _UUID.fullmatch(text := str(value)) else text.encode()
        if self.kind == "number" and isinstance(value, str):
            return value if _DECIMAL.fullmatch(value) else None
        return value


def format_id(value: object) -> str:
    """Return the text form of a stored id. Sixteen bytes are a UUID."""
    if isinstance(value, bytes):
        return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.decode(errors="replace")
    return str(value)


def find_field(table: Table, name: str) -> Field | None:
    """Return the column `name` of `table`, or else the JSON member `column.member`."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        column, path = table.columns.get(".".join(parts[:length])), tuple(parts[length:])
        if column and (not path or column.kind in ("json", "text", "binary", "other")):
            return Field(column, path)
    return None


@dataclass(frozen=True)
class Mask:
    """The replacement of one field. A `value` of None is NULL, or removes a JSON member."""

    field: Field
    value: MaskValue | None

    @cached_property
    def template(self) -> tuple[str, int, str] | None:
        """For a value with `{random}`: the prefix, the number of random digits and the suffix."""
        if not isinstance(self.value, str) or RANDOM not in self.value:
            return None
        prefix, _, suffix = self.value.partition(RANDOM)
        max_length = None if self.field.path else self.field.column.max_length
        digit_count = min(32, (max_length or 10**6) - len(prefix + suffix))
        if digit_count >= 20 or len(prefix + suffix) < 4:
            return prefix + RANDOM_MARKER, digit_count - len(RANDOM_MARKER), suffix
        return prefix, digit_count, suffix

    def is_placeholder(self, stored: str) -> bool:
        """Return whether this mask could have written `stored`, which then identifies nobody."""
        if self.template is None:
            return self.value is not None and stored == str(self.value)
        prefix, digit_count, suffix = self.template
        text = stored.replace("-", "") if self.field.kind == "uuid" else stored
        return (
            len(text) == len(prefix) + digit_count + len(suffix)
            and text.startswith(prefix)
            and text.endswith(suffix)
            and not text[len(prefix) :][:digit_count].strip("0123456789abcdef")
        )

    @property
    def is_distinctive(self) -> bool:
        """Whether it shows that a row was erased. Live rows also have NULL, '', 0 or no member."""
        return isinstance(self.value, str) and bool(self.value.strip()) and not self.field.path
