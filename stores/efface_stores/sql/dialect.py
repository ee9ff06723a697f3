"""What the engine needs from a database, and the SQL that all three dialects share."""

import codecs
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar

import sqlalchemy
from sqlalchemy import Connection, Engine, TableClause, and_, bindparam, func, literal_column
from sqlalchemy.sql import quoted_name
from sqlalchemy.types import NullType

from efface_stores.protocol import Residue, StoreError
from efface_stores.sql.catalog import Catalog, Table
from efface_stores.sql.fields import Expression, Field, Row

type WriteCounts = Counter[tuple[str | None, str | None]]
"""Rows written, by table name and by INSERT, UPDATE or DELETE. None where the server cannot say."""

IRREGULAR_CHARACTER = "[^0-9A-Za-z@._+=/|#-]"
"""A stored id without such a character has no wrapper, so it differs from its normal form only by
ASCII case. The others are few, and `Selection.match` decides on each."""
WRAPPER_PATTERN = "[^!-~]|@|%40|.{32}"
"""Only addresses and UUIDs have wrappers. Any other id can only be padded or decomposed."""


class RowError(StoreError):
    """A failure that depends on the rows that were changed, so that other people can succeed."""


def bind(value: object) -> Expression:
    """Return a parameter that reaches the driver unconverted."""
    return bindparam(None, value, type_=NullType())


class Dialect(ABC):
    """One database. The constructor parses the URL, and does no I/O."""

    name: ClassVar[str]
    driver_error: ClassVar[type[Exception]]
    group_key: Hashable
    hides_triggers: ClassVar[bool] = False
    """Whether the catalogue can omit a trigger that fires."""

    @abstractmethod
    def create_engine(self) -> Engine: ...

    @abstractmethod
    def begin_transaction(self, connection: Connection, *, is_write: bool) -> None:
        """Begin, or raise StoreError if the server is read-only and so may be behind."""

    @abstractmethod
    def read_catalog(self, connection: Connection, table_names: Collection[str]) -> Catalog: ...

    def read_schema_version(self, connection: Connection) -> Hashable | None:
        """Return a value that changes with the schema, or None if there is no cheap one."""
        return None

    def check_deferred_constraints(self, connection: Connection) -> None:  # noqa: B027
        """Run what would otherwise run at the commit, and defer later checks again."""

    @abstractmethod
    def count_writes(self, connection: Connection, catalog: Catalog) -> WriteCounts:
        """Return counters that grow with each row that this connection writes."""

    @abstractmethod
    def convert_error(self, error: Any) -> StoreError:
        """Describe the driver's `error` without its text, which can quote rows."""

    @abstractmethod
    def build_membership(self, fields: Sequence[Field], values: Sequence[Row]) -> Expression:
        """Return the condition that `fields` equal one of `values`, which is not empty."""

    @abstractmethod
    def build_bytewise_membership(self, field: Field, values: Sequence[str]) -> Expression:
        """As `build_membership`, whatever the collation. It need not use an index."""

    @abstractmethod
    def build_candidate_conditions(
        self, table: Table, field: Field, lowered_ids: Sequence[str]
    ) -> list[Expression]:
        """Return disjoint conditions for rows that have one of the ASCII `lowered_ids` in any
        case, or that have an irregular value."""

    @abstractmethod
    def list_missing_match_indexes(self, table: Table, field: Field) -> list[str]:
        """Return the DDL that `build_candidate_conditions` needs to avoid a scan."""

    @abstractmethod
    def format_member(self, field: Field) -> str:
        """Return the SQL for a JSON member as text."""

    @abstractmethod
    def build_member_test(self, field: Field) -> Expression:
        """Return the condition that a JSON member exists."""

    @abstractmethod
    def build_json_update(self, changes: Sequence[tuple[Field, Expression | None]]) -> Expression:
        """Return one column with its existing members replaced, or removed for None."""

    @abstractmethod
    def build_random_text(self, prefix: str, digit_count: int, suffix: str) -> Expression: ...

    def find_scrub_obstacles(self, connection: Connection) -> list[Residue]:
        return []

    @abstractmethod
    def scrub_tables(self, tables: Sequence[Table], *, again: bool) -> Iterable[Residue | None]:
        """Remove the bytes of the old rows of `tables`, as `Connector.remove_bytes` does."""

    def quote_name(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def quote_text(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def format_table(self, table: Table) -> str:
        return ".".join(map(self.quote_name, filter(None, (table.schema, table.local_name))))

    def format_text_cast(self, sql: str) -> str:
        return f"CAST({sql} AS TEXT)"

    def format_field(self, field: Field) -> str:
        if field.path:
            return self.format_member(field)
        name = self.quote_name(field.column.name)
        return self.format_text_cast(name) if field.as_text else name

    def format_index(self, table: Table, label: str, keys: str, predicate: str = "") -> str:
        name = self.quote_name(f"{table.local_name[:24]}_{label[-30:]}_idx")
        where = f" WHERE {predicate}" if predicate else ""
        return f"CREATE INDEX {name} ON {self.format_table(table)} ({keys}){where};"

    def build_table(self, table: Table, column_names: Iterable[str] = ()) -> TableClause:
        columns: list[sqlalchemy.ColumnClause[Any]] = [
            sqlalchemy.column(quoted_name(name, quote=True)) for name in column_names
        ]
        schema = quoted_name(table.schema, quote=True) if table.schema else None
        return sqlalchemy.table(quoted_name(table.local_name, quote=True), *columns, schema=schema)

    def build_field(self, field: Field) -> Expression:
        expression: Expression = literal_column(self.format_field(field))
        return field.extract(expression, self.name) if field.extract else expression

    def build_output(self, field: Field) -> Expression:
        """Return `field` in a form that `build_membership` accepts unchanged."""
        return self.build_field(field)

    def build_text(self, field: Field) -> Expression:
        if field.kind == "text":
            return self.build_field(field)
        return literal_column(self.format_text_cast(self.format_field(field)))

    def build_assignment(self, field: Field, value: Expression) -> Expression:
        """Return `value` in the type of `field`."""
        return value

    def build_equality(self, field: Field, value: object) -> Expression:
        is_text = field.kind in ("text", "json")
        if is_text and not isinstance(value, bool):
            return self.build_text(field) == bind(str(value))
        return self.build_field(field) == bind(value)

    def build_template_test(
        self, field: Field, prefix: str, digit_count: int, suffix: str
    ) -> Expression:
        """Return the condition that `field` has the form of `build_random_text`."""
        text = self.build_text(field)
        if field.kind == "uuid":
            text = func.replace(text, "-", "")
        suffix_start = len(prefix) + digit_count + 1
        digits = func.substr(text, len(prefix) + 1, max(digit_count, 0))
        return and_(
            func.substr(text, 1, len(prefix)) == bind(prefix),
            self.build_hexadecimal_test(digits),
            func.substr(text, suffix_start - 1, 1) != bind(""),
            func.substr(text, suffix_start) == bind(suffix),
        )

    def build_hexadecimal_test(self, text: Expression) -> Expression:
        return func.ltrim(text, bind("0123456789abcdef")) == bind("")

    def can_hold(self, field: Field, value: object) -> bool:
        """Return whether `value` can be compared with `field` without an error."""
        if isinstance(value, int):
            return -(2**63) <= value < 2**63
        if not isinstance(value, str) or value.isascii():
            return True
        if field.column.encoding in ("utf8", "utf8mb3"):
            return max(value) <= "\uffff"
        try:
            value.encode(_find_codec(field.column.encoding))
        except UnicodeEncodeError:
            return False
        return True


@cache
def _find_codec(encoding: str | None) -> str:
    name = "cp1252" if encoding == "latin1" else (encoding or "utf8").replace("WIN", "cp")
    try:
        return codecs.lookup(name).name
    except LookupError:
        return "utf8"


def has_index_on(table: Table, column_names: Collection[str]) -> bool:
    """Return whether a full index of `table` starts with one of `column_names`."""
    return any(index.columns[0] in column_names for index in table.indexes if not index.is_partial)


def has_index_with(table: Table, field: Field, fragment: str, *, is_partial: bool) -> bool:
    """Return whether the definition of an index has `fragment` and the names of `field`."""
    for index in table.indexes:
        definition = index.definition.lower()
        body = definition.partition(" where ")[2] if is_partial else definition.partition("(")[2]
        names = (field.column.name.replace('"', '""'), *field.path, fragment)
        if index.is_partial == is_partial and all(name.lower() in body for name in names):
            return is_partial or index.columns[0] is None
    return False
