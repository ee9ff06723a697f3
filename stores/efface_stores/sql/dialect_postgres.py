"""PostgreSQL, through psycopg. Every setting is local to its transaction, so poolers are safe."""

import json
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import psycopg
import sqlalchemy
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, Engine, and_, cast, func, literal_column, or_, select, tuple_
from sqlalchemy.types import Text, UserDefinedType

from efface_stores.protocol import Residue, StoreError
from efface_stores.sql.catalog import Catalog, Table
from efface_stores.sql.catalog_postgres import VERSION_SQL, read_postgres_catalog
from efface_stores.sql.dialect import (
    IRREGULAR_CHARACTER,
    WRAPPER_PATTERN,
    Dialect,
    RowError,
    WriteCounts,
    bind,
    has_index_with,
)
from efface_stores.sql.fields import Expression, Field, Row
from efface_stores.sql.postgres_scrub import find_obstacles, scrub_tables

_NETWORK_OPTIONS = {"connect_timeout": 5, "tcp_user_timeout": 30_000}
# A scrub identifies Efface's sessions by application_name.
_FORCED_OPTIONS = {"client_encoding": "utf8", "application_name": "efface"}
# With row_security off, a policy that would hide rows is an error, not an empty result.
_BEGIN_SQL = """
    BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '10min';
    SET LOCAL row_security = off; SET LOCAL lock_timeout = '2s'; SET LOCAL jit = off;
    SET LOCAL synchronous_commit = on; SET LOCAL standard_conforming_strings = on;
    SET LOCAL idle_in_transaction_session_timeout = '10min'; SET LOCAL extra_float_digits = 3;
    SET CONSTRAINTS ALL DEFERRED
"""
_READ_ONLY_SQL = """
    SELECT current_setting('transaction_read_only')::bool,
        CASE WHEN current_setting('transaction_timeout', true) <> '0'
            THEN set_config('transaction_timeout', '0', true) END
"""
_WRITES_SQL = """
    SELECT current_setting('track_counts')::bool, nspname, relname,
        pg_stat_get_xact_tuples_inserted(c.oid), pg_stat_get_xact_tuples_updated(c.oid),
        pg_stat_get_xact_tuples_deleted(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND c.oid >= 16384 AND relpersistence <> 't'
"""
_MESSAGES_BY_SQLSTATE = {
    "42P01": "there is no such table",
    "42703": "the table has no such column",
    "42501": "this role lacks a right on the table, or row security hides rows from it",
    "55P03": "another transaction holds a lock on the table or its rows",
    "25006": "the server is read-only",
}
_ROW_ERROR_CLASSES = ("09", "21", "22", "23", "27", "2F", "38", "39", "44", "P0")
_FUNCTION_NAME = re.compile(r"^PL/pgSQL function (.+?)\(", re.MULTILINE)


class _NamedType(UserDefinedType[Any]):
    """A type whose SQL comes from the server's catalogue."""

    cache_ok = True

    def __init__(self, sql: str) -> None:
        self.sql = sql

    def get_col_spec(self, **_: Any) -> str:
        return self.sql.replace("%", "%%")


class PostgresDialect(Dialect):
    name = "postgresql"
    driver_error = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            options = conninfo_to_dict(re.sub(r"^postgres(ql)?\+\w+:", "postgresql:", url))
        except psycopg.Error:
            options = {}
        if not options:  # libpq would connect to the default server.
            raise ValueError("`url` is not a Postgres connection string")
        self._options: dict[str, Any] = _NETWORK_OPTIONS | options | _FORCED_OPTIONS
        self.group_key = tuple(sorted(({"port": "5432"} | options).items()))

    def _connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)

    def create_engine(self) -> Engine:
        return sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            hide_parameters=True,
            use_native_hstore=False,
        )

    def begin_transaction(self, connection: Connection, *, is_write: bool) -> None:
        connection.exec_driver_sql(_BEGIN_SQL)
        if connection.exec_driver_sql(_READ_ONLY_SQL).scalar() and is_write:
            raise StoreError(_MESSAGES_BY_SQLSTATE["25006"])

    def read_catalog(self, connection: Connection, table_names: Collection[str]) -> Catalog:
        return read_postgres_catalog(connection)

    def read_schema_version(self, connection: Connection) -> Hashable:
        return str(connection.exec_driver_sql(VERSION_SQL).scalar())

    def check_deferred_constraints(self, connection: Connection) -> None:
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")

    def count_writes(self, connection: Connection, catalog: Catalog) -> WriteCounts:
        counts: WriteCounts = Counter()
        for is_tracked, schema, name, *row_counts in connection.exec_driver_sql(_WRITES_SQL):
            if not is_tracked:
                raise StoreError("what triggers write cannot be verified: set track_counts = on")
            table = catalog.tables.get(name := catalog.format_name(schema, name))
            for event, row_count in zip(("INSERT", "UPDATE", "DELETE"), row_counts, strict=True):
                counts[(table and table.partition_of) or name, event] += row_count
        return counts

    def convert_error(self, error: psycopg.Error) -> StoreError:
        state, diagnostics = error.sqlstate or "", error.diag
        if not state and isinstance(error, psycopg.OperationalError):
            return StoreError("Postgres cannot be reached, or refuses the login")
        if diagnostics.source_function == "exec_stmt_raise":
            functions = _FUNCTION_NAME.findall(diagnostics.context or "") or ["of the table"]
            return RowError(f"the trigger function {functions[-1]} refuses the change ({state})")
        if isinstance(error, errors.ForeignKeyViolation | errors.RestrictViolation):
            return RowError(
                f"the foreign key {diagnostics.constraint_name} of {diagnostics.table_name} "
                "blocks it. Erase that table's rows too, or remove them"
            )
        if isinstance(error, errors.NotNullViolation) and diagnostics.column_name:
            column = f"{diagnostics.table_name}.{diagnostics.column_name}"
            return RowError(f"cannot set {column} to NULL: the column is NOT NULL ({state})")
        if state.startswith(_ROW_ERROR_CLASSES):
            cause = diagnostics.constraint_name or diagnostics.column_name or type(error).__name__
            return RowError(f"the table refuses the change: {cause} ({state})")
        return StoreError(f"{_MESSAGES_BY_SQLSTATE.get(state, type(error).__name__)} ({state})")

    def build_output(self, field: Field) -> Expression:
        expression = self.build_field(field)
        return expression if field.kind in ("integer", "binary") else cast(expression, Text)

    def build_text(self, field: Field) -> Expression:
        return cast(self.build_field(field), Text)

    def build_membership(self, fields: Sequence[Field], values: Sequence[Row]) -> Expression:
        arrays = [
            _build_array(list(map(itemgetter(index), values)), _get_array_type(field))
            for index, field in enumerate(fields)
        ]
        if len(fields) > 1:
            return tuple_(*map(self.build_field, fields)).in_(select(*map(func.unnest, arrays)))
        # An extension's operator may be outside the search path.
        schema, _, type_name = _get_array_type(fields[0]).rpartition(".")
        is_citext = type_name == "citext"
        operator = f"OPERATOR({schema}.=)" if is_citext else "="
        return self.build_field(fields[0]).bool_op(operator)(func.any(arrays[0]))

    def build_bytewise_membership(self, field: Field, values: Sequence[str]) -> Expression:
        return _build_text_membership(self.build_text(field).collate("C"), values)

    def build_candidate_conditions(
        self, table: Table, field: Field, lowered_ids: Sequence[str]
    ) -> list[Expression]:
        text = self.build_text(field)
        bytewise = text.collate("C")
        is_irregular = bytewise.bool_op("~")(literal_column(self.quote_text(IRREGULAR_CHARACTER)))
        lowered = func.lower(bytewise if _has_dotless_i(field) else text)
        return [
            or_(
                _build_text_membership(lowered, lowered_ids),
                and_(is_irregular, bytewise.bool_op("~")(bind(WRAPPER_PATTERN)).is_(True)),
            )
        ]

    def list_missing_match_indexes(self, table: Table, field: Field) -> list[str]:
        text = f"({self.format_field(field)})::text"
        bytewise = f'{text} COLLATE "C"'
        statements = []
        if not has_index_with(table, field, "lower(", is_partial=False):
            key = f"lower({bytewise if _has_dotless_i(field) else text})"
            statements.append(self.format_index(table, f"{field.name}_lower", key))
        if not has_index_with(table, field, IRREGULAR_CHARACTER, is_partial=True):
            predicate = f"{bytewise} ~ {self.quote_text(IRREGULAR_CHARACTER)}"
            label = f"{field.name}_irregular"
            statements.append(self.format_index(table, label, f"({text})", predicate))
        return statements

    def _format_document(self, field: Field) -> str:
        name = self.quote_name(field.column.name)
        if field.column.kind == "binary":
            return f"convert_from({name}, 'UTF8')::jsonb"
        return name if field.column.kind == "json" else f"{name}::jsonb"

    def format_member(self, field: Field) -> str:
        *parents, member = map(self.quote_text, field.path)
        return f"({' -> '.join((self._format_document(field), *parents))} ->> {member})"

    def build_member_test(self, field: Field) -> Expression:
        steps = (self._format_document(field), *map(self.quote_text, field.path))
        return literal_column(f"({' -> '.join(steps)})").is_not(None)

    def build_json_update(self, changes: Sequence[tuple[Field, Expression | None]]) -> Expression:
        first = changes[0][0]
        document: Expression = literal_column(f"{self._format_document(first)}::jsonb")
        for field, value in changes:
            path = _build_array(field.path, "text")
            if value is None:
                document = document.op("#-")(path).self_group()
            else:
                member = func.to_jsonb(cast(value, Text))
                document = func.jsonb_set(document, path, member, sqlalchemy.false())
        if first.column.kind == "binary":
            return func.convert_to(cast(document, Text), literal_column("'UTF8'"))
        return self.build_assignment(Field(first.column), document)

    def build_random_text(self, prefix: str, digit_count: int, suffix: str) -> Expression:
        digits = func.substr(literal_column("md5(gen_random_uuid()::text)"), 1, digit_count)
        return func.concat(prefix, digits, suffix)

    def build_assignment(self, field: Field, value: Expression) -> Expression:
        # A cast to the declared type would truncate a value that is too long.
        is_text = field.kind == "text"
        return cast(value, Text if is_text else _NamedType(field.column.type))

    def build_equality(self, field: Field, value: object) -> Expression:
        return self.build_text(field) == cast(self.build_assignment(field, bind(value)), Text)

    def find_scrub_obstacles(self, connection: Connection) -> list[Residue]:
        driver_connection: Any = connection.connection.driver_connection
        return find_obstacles(driver_connection)

    def scrub_tables(self, tables: Sequence[Table], *, again: bool) -> Iterator[Residue | None]:
        with self._connect() as connection:
            yield from scrub_tables(connection, list(map(self.format_table, tables)), again=again)


def _has_dotless_i(field: Field) -> bool:
    """Return whether the collation is Turkish or Azeri, in which `lower('I')` is not `i`."""
    return bool(re.match(r"(tr|az)([-_]|$)|Turkish|Azer", field.column.collation or ""))


def _build_text_membership(text: Expression, values: Sequence[str]) -> Expression:
    return text.bool_op("=")(func.any(_build_array(values, "text")))


def _get_array_type(field: Field) -> str:
    if field.kind == "integer":
        return "int8"
    return field.column.base_type if field.is_plain else "text"


def _build_array(values: Sequence[Any], element_type: str) -> Expression:
    """Return an array literal, which is many times faster than psycopg's list adapter."""
    if element_type == "int8":
        literal = json.dumps(values, separators=(",", ":"))[1:-1]
    else:
        texts = (f"\\x{value.hex()}" if type(value) is bytes else str(value) for value in values)
        escaped = "\0".join(texts).replace("\\", "\\\\").replace('"', '\\"')  # No id holds a NUL.
        literal = '"' + escaped.replace("\0", '","') + '"' if values else ""
    return cast(bind(f"{{{literal}}}"), _NamedType(f"{element_type}[]"))
