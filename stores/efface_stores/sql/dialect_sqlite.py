"""SQLite, through the standard library. Each transaction opens the file anew."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import sqlalchemy
from sqlalchemy import Connection, Engine, and_, func, literal_column, not_, select, tuple_

from efface_stores.protocol import Residue, StoreError
from efface_stores.sql.catalog import Catalog, Table
from efface_stores.sql.catalog_sqlite import read_sqlite_catalog
from efface_stores.sql.dialect import (
    IRREGULAR_CHARACTER,
    Dialect,
    RowError,
    WriteCounts,
    bind,
    has_index_with,
)
from efface_stores.sql.fields import Expression, Field, Row
from efface_stores.sql.sqlite_scrub import scrub_database

_BUSY_TIMEOUT_SECONDS = 2
_IRREGULAR_GLOB = f"'*{IRREGULAR_CHARACTER}*'"
_MESSAGES_BY_CODE = {
    sqlite3.SQLITE_BUSY: "another connection holds a lock on the database",
    sqlite3.SQLITE_CANTOPEN: "the database file does not exist, or cannot be opened",
    sqlite3.SQLITE_READONLY: "the database file is read-only",
    sqlite3.SQLITE_NOTADB: "the file is not a SQLite database",
    sqlite3.SQLITE_CORRUPT: "the database file is damaged",
    sqlite3.SQLITE_FULL: "the disk is full",
}


class SqliteDialect(Dialect):
    name = "sqlite"
    driver_error = sqlite3.Error

    def __init__(self, path: Path) -> None:
        self.path = self.group_key = path.absolute()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_TIMEOUT_SECONDS
        )
        connection.isolation_level = None
        connection.text_factory = lambda content: content.decode(errors="replace")
        return connection

    def create_engine(self) -> Engine:
        return sqlalchemy.create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=sqlalchemy.NullPool,
            isolation_level="AUTOCOMMIT",
            paramstyle="named",  # The conversion to `?` would also rewrite quoted names.
            hide_parameters=True,
        )

    def begin_transaction(self, connection: Connection, *, is_write: bool) -> None:
        statements = ["BEGIN"]
        if is_write:
            settings = ("foreign_keys = ON", "secure_delete = ON", "synchronous = FULL")
            statements = [f"PRAGMA {setting}" for setting in settings]
            statements += ["BEGIN IMMEDIATE", "PRAGMA defer_foreign_keys = ON"]
        for statement in statements:
            connection.exec_driver_sql(statement)

    def read_catalog(self, connection: Connection, table_names: Collection[str]) -> Catalog:
        return read_sqlite_catalog(connection)

    def read_schema_version(self, connection: Connection) -> Hashable:
        return tuple(connection.exec_driver_sql("SELECT sql FROM sqlite_master").scalars())

    def count_writes(self, connection: Connection, catalog: Catalog) -> WriteCounts:
        total = connection.exec_driver_sql("SELECT total_changes()").scalar_one()
        return Counter({(None, None): total})

    def convert_error(self, error: sqlite3.Error) -> StoreError:
        code, name = getattr(error, "sqlite_errorcode", 0), getattr(error, "sqlite_errorname", "")
        if code == sqlite3.SQLITE_CONSTRAINT_TRIGGER:
            return RowError(f"a trigger refuses the change ({name})")
        if isinstance(error, sqlite3.IntegrityError):  # Its text has only names from the schema.
            return RowError(f"the table refuses the change: {error}")
        return StoreError(f"{_MESSAGES_BY_CODE.get(code & 0xFF, type(error).__name__)} ({name})")

    def format_table(self, table: Table) -> str:
        return self.quote_name(table.local_name)

    def build_membership(self, fields: Sequence[Field], values: Sequence[Row]) -> Expression:
        """The values are one JSON parameter, since the number of parameters is limited."""
        is_composite = len(fields) > 1
        document = json.dumps(
            values if is_composite else [row[0] for row in values],
            default=lambda blob: {"hex": blob.hex()},
        )
        outputs: list[Expression] = []
        for index in range(len(fields)):
            sql = f"value ->> {index}" if is_composite else "+value"
            if any(type(row[index]) is bytes for row in values):
                path = f"'$[{index}].hex'" if is_composite else "'$.hex'"
                member = f"CASE WHEN type IN ('array', 'object') THEN value ->> {path} END"
                sql = f"coalesce(unhex({member}), {sql})"
            outputs.append(literal_column(sql))
        rows = select(*outputs).select_from(func.json_each(bind(document)))
        return tuple_(*map(self.build_field, fields)).in_(rows)

    def build_bytewise_membership(self, field: Field, values: Sequence[str]) -> Expression:
        return self.build_field(field).collate("BINARY").in_(_select_texts(values))

    def build_candidate_conditions(
        self, table: Table, field: Field, lowered_ids: Sequence[str]
    ) -> list[Expression]:
        text = self.build_field(field)
        is_irregular = text.bool_op("GLOB")(literal_column(_IRREGULAR_GLOB))
        is_listed = func.lower(text).in_(_select_texts(lowered_ids))
        # The range lets the planner choose the partial index, which has no other constraint.
        is_text = text >= literal_column("''")
        return [and_(is_listed, not_(is_irregular)), and_(is_irregular, is_text)]

    def list_missing_match_indexes(self, table: Table, field: Field) -> list[str]:
        text, statements = self.format_field(field), []
        if not has_index_with(table, field, "lower(", is_partial=False):
            statements.append(self.format_index(table, f"{field.name}_lower", f"lower({text})"))
        if not has_index_with(table, field, IRREGULAR_CHARACTER, is_partial=True):
            predicate = f"{text} GLOB {_IRREGULAR_GLOB}"
            statements.append(self.format_index(table, f"{field.name}_irregular", text, predicate))
        return statements

    def _format_document(self, field: Field) -> str:
        """Return the column as JSON text, which is NULL if it is neither JSON nor JSONB."""
        name = self.quote_name(field.column.name)
        text = self.format_text_cast(name)
        return (
            f"CASE WHEN json_valid({text}) THEN {text} "
            f"WHEN json_valid({name}, 8) THEN json({name}) END"
        )

    def _format_path(self, field: Field) -> str:
        steps = (json.dumps(step, ensure_ascii=False) for step in field.path)
        return self.quote_text(".".join(("$", *steps)))

    def format_member(self, field: Field) -> str:
        arguments = f"{self._format_document(field)}, {self._format_path(field)}"
        return self.format_text_cast(f"json_extract({arguments})")

    def build_member_test(self, field: Field) -> Expression:
        arguments = f"{self._format_document(field)}, {self._format_path(field)}"
        return literal_column(f"json_type({arguments})").is_not(None)

    def build_json_update(self, changes: Sequence[tuple[Field, Expression | None]]) -> Expression:
        original = self.build_field(Field(changes[0][0].column))
        document: Expression = literal_column(self._format_document(changes[0][0]))
        for field, value in changes:
            path: Expression = literal_column(self._format_path(field))
            document = (
                func.json_remove(document, path)
                if value is None
                else func.json_replace(document, path, value)
            )
        in_original_type = sqlalchemy.case(
            (func.typeof(original) != "blob", document),
            (func.json_valid(original, 8) == 1, func.jsonb(document)),
            else_=sqlalchemy.cast(document, sqlalchemy.BLOB),
        )
        return func.coalesce(in_original_type, original)

    def build_random_text(self, prefix: str, digit_count: int, suffix: str) -> Expression:
        digits = func.substr(literal_column("lower(hex(randomblob(16)))"), 1, digit_count)
        return func.printf("%s%s%s", prefix, digits, suffix)

    def scrub_tables(self, tables: Sequence[Table], *, again: bool) -> Iterator[Residue | None]:
        with closing(self._connect()) as connection:
            yield from scrub_database(connection, self.path)


def _select_texts(values: Sequence[str]) -> sqlalchemy.Select[str]:
    return select(literal_column("value")).select_from(func.json_each(bind(json.dumps(values))))
