"""MySQL and MariaDB, through PyMySQL."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pymysql
import sqlalchemy
from sqlalchemy import URL, Connection, Engine, func, literal_column, or_

from efface_stores.protocol import Residue, StoreError
from efface_stores.sql.catalog import Catalog, Table
from efface_stores.sql.catalog_mysql import read_mysql_catalog
from efface_stores.sql.dialect import (
    IRREGULAR_CHARACTER,
    Dialect,
    RowError,
    WriteCounts,
    bind,
    has_index_on,
)
from efface_stores.sql.fields import Expression, Field, Row

# MySQL has no SET LOCAL. Its poolers track session variables for each client.
_SESSION_SQL = """
    SET innodb_lock_wait_timeout = 2, lock_wait_timeout = 2, foreign_key_checks = 1,
        sql_safe_updates = 0, sql_select_limit = 18446744073709551615,
        sql_mode = 'STRICT_ALL_TABLES'
"""
_WRITES_SQL = """
    SHOW SESSION STATUS WHERE variable_name IN ('Handler_write', 'Handler_update', 'Handler_delete')
"""
_EVENTS = {"Handler_write": "INSERT", "Handler_update": "UPDATE", "Handler_delete": "DELETE"}
_UNREACHABLE = "MySQL cannot be reached, or refuses the login"
_MESSAGES_BY_CODE = {
    **dict.fromkeys((1044, 1045, 1049, 2002, 2003, 2006, 2013), _UNREACHABLE),
    **dict.fromkeys((1142, 1143, 1227), "this user lacks a right on the table"),
    **dict.fromkeys((1205, 1213), "another transaction holds a lock on the table or its rows"),
    **dict.fromkeys((1290, 1792), "the server is read-only"),
    1146: "there is no such table",
    1054: "the table has no such column",
}
_ROW_ERROR_CODES = {1048, 1062, 1264, 1265, 1292, 1366, 1406, 1451, 1452, 3819, 4025}
_CONSTRAINT_NAME = re.compile(r"(?:CONSTRAINT `|^Check constraint '|^Column ')([^`']+)")


class MySqlDialect(Dialect):
    name = "mysql"
    driver_error = pymysql.Error
    hides_triggers = True

    def __init__(self, url: URL) -> None:
        if not url.database:
            raise ValueError("`url` must name a database, as in mysql://user@host/database")
        self._url = url.set(drivername="mysql+pymysql").update_query_dict({"charset": "utf8mb4"})
        self.group_key = self._url.set(port=url.port or 3306)

    def create_engine(self) -> Engine:
        return sqlalchemy.create_engine(
            self._url,
            connect_args={"connect_timeout": 5, "read_timeout": 3600, "init_command": _SESSION_SQL},
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            hide_parameters=True,
        )

    def begin_transaction(self, connection: Connection, *, is_write: bool) -> None:
        if is_write and connection.exec_driver_sql("SELECT @@read_only").scalar() not in (0, "OFF"):
            raise StoreError(_MESSAGES_BY_CODE[1290])
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql("BEGIN")

    def read_catalog(self, connection: Connection, table_names: Collection[str]) -> Catalog:
        return read_mysql_catalog(connection, table_names)

    def count_writes(self, connection: Connection, catalog: Catalog) -> WriteCounts:
        rows = connection.exec_driver_sql(_WRITES_SQL)
        return Counter({(None, _EVENTS[name]): int(value) for name, value in rows})

    def convert_error(self, error: pymysql.Error) -> StoreError:
        code, text = (*error.args, 0, "")[:2]
        if code in _MESSAGES_BY_CODE:
            return StoreError(f"{_MESSAGES_BY_CODE[code]} ({code})")
        if code in _ROW_ERROR_CODES:
            name = None if code in (1062, 1292, 1366) else _CONSTRAINT_NAME.search(str(text))
            cause = name[1] if name else type(error).__name__
            return RowError(f"the table refuses the change: {cause} ({code})")
        if isinstance(error, pymysql.InterfaceError):
            return StoreError(_UNREACHABLE)
        # A trigger's SIGNAL can set any error number.
        return RowError(f"a trigger or the server refuses the statement ({code})")

    def quote_name(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def quote_text(self, text: str) -> str:
        return super().quote_text(text.replace("\\", "\\\\"))

    def format_text_cast(self, sql: str) -> str:
        return f"CONVERT({sql} USING utf8mb4)"

    def can_hold(self, field: Field, value: object) -> bool:
        return isinstance(value, int) or super().can_hold(field, value)

    def build_hexadecimal_test(self, text: Expression) -> Expression:
        return text.bool_op("NOT REGEXP")(bind("[^0-9a-f]"))

    def build_membership(self, fields: Sequence[Field], values: Sequence[Row]) -> Expression:
        if len(fields) > 1:
            return func.ROW(*map(self.build_field, fields)).bool_op("IN")(bind(tuple(values)))
        return self.build_field(fields[0]).bool_op("IN")(bind(tuple(row[0] for row in values)))

    def build_bytewise_membership(self, field: Field, values: Sequence[str]) -> Expression:
        text = sqlalchemy.cast(self.build_field(field), sqlalchemy.CHAR)
        return text.collate("utf8mb4_bin").bool_op("IN")(bind(tuple(values)))

    def build_candidate_conditions(
        self, table: Table, field: Field, lowered_ids: Sequence[str]
    ) -> list[Expression]:
        text = self.build_field(field)
        pattern: Expression = literal_column(self.quote_text(f"(?-i){IRREGULAR_CHARACTER}"))
        is_irregular: Expression = text.bool_op("REGEXP")(pattern)
        if (key_column := _get_key_column(field)) in table.columns:
            keys = bind(("", *lowered_ids))
            return [literal_column(self.quote_name(key_column)).bool_op("IN")(keys)]
        lowered = func.lower(sqlalchemy.cast(text, sqlalchemy.CHAR))
        is_listed = lowered.bool_op("IN")(bind(("", *lowered_ids)))
        return [or_(is_irregular, is_listed)]

    def list_missing_match_indexes(self, table: Table, field: Field) -> list[str]:
        """There are no partial indexes, so a virtual column is '' for every irregular value."""
        if has_index_on(table, [key_column := _get_key_column(field)]):
            return []
        text, name = self.format_field(field), self.quote_name(key_column)
        pattern = self.quote_text(f"(?-i){IRREGULAR_CHARACTER}")
        key = f"IF({text} REGEXP {pattern} OR CHAR_LENGTH({text}) > 255, '', "
        key += f"LOWER({self.format_text_cast(text)}))"
        column = f"{name} VARCHAR(255) CHARACTER SET ascii AS ({key}) VIRTUAL INVISIBLE"
        add_column = f"ALTER TABLE {self.format_table(table)} ADD COLUMN {column}; "
        return [add_column + self.format_index(table, key_column, name)]

    def _format_document(self, field: Field) -> str:
        name = self.quote_name(field.column.name)
        return self.format_text_cast(name) if field.column.kind == "binary" else name

    def _format_path(self, field: Field) -> str:
        steps = (json.dumps(step, ensure_ascii=False) for step in field.path)
        return self.quote_text(".".join(("$", *steps)))

    def format_member(self, field: Field) -> str:
        return f"JSON_VALUE({self._format_document(field)}, {self._format_path(field)})"

    def build_member_test(self, field: Field) -> Expression:
        arguments = f"{self._format_document(field)}, {self._format_path(field)}"
        return literal_column(f"JSON_EXTRACT({arguments})").is_not(None)

    def build_json_update(self, changes: Sequence[tuple[Field, Expression | None]]) -> Expression:
        original: Expression = literal_column(self._format_document(changes[0][0]))
        document = original
        for field, value in changes:
            path: Expression = literal_column(self._format_path(field))
            is_removal = value is None
            document = (
                func.json_remove(document, path)
                if is_removal
                else func.json_replace(document, path, value)
            )
        return func.coalesce(document, original)  # MariaDB returns NULL for invalid JSON.

    def build_random_text(self, prefix: str, digit_count: int, suffix: str) -> Expression:
        digits = func.substr(literal_column("MD5(CONCAT(UUID(), RAND()))"), 1, digit_count)
        return func.concat(prefix, digits, suffix)

    def find_scrub_obstacles(self, connection: Connection) -> list[Residue]:
        residue = [
            Residue(
                "bytes may remain in InnoDB's redo and undo logs until the server reuses them. "
                "No statement clears or reads them",
                lasting=True,
                external=True,
            )
        ]
        if connection.exec_driver_sql("SELECT @@log_bin").scalar():
            text = "bytes remain in the binary log, and in any replica's files"
            residue.append(Residue(text, lasting=True, external=True))
        return residue

    def scrub_tables(self, tables: Sequence[Table], *, again: bool) -> Iterator[Residue | None]:
        engine = self.create_engine()
        try:
            with engine.connect() as connection:
                for table in () if again else tables:
                    while residue := self._rebuild_table(connection, table):
                        yield residue
                    yield None
                yield from self.find_scrub_obstacles(connection)
        finally:
            engine.dispose()

    def _rebuild_table(self, connection: Connection, table: Table) -> Residue | None:
        """Copy the live rows of `table` to a new file. A copy keeps no delete-marked row."""
        name = self.format_table(table).replace("%", "%%")
        if not connection.exec_driver_sql("SELECT @@innodb_file_per_table").scalar():
            text = "bytes remain in the system tablespace. Set innodb_file_per_table = ON"
            return Residue(text, lasting=True, blocking=True)
        try:
            connection.exec_driver_sql(f"ALTER TABLE {name} FORCE, ALGORITHM = COPY", ())
        except sqlalchemy.exc.DBAPIError as error:
            original: Any = error.orig
            text = f"{table.name} cannot be rebuilt: {self.convert_error(original)}"
            return Residue(text, lasting=original.args[0] not in (1205, 1213), blocking=True)
        return None


def _get_key_column(field: Field) -> str:
    return f"efface_key_{field.name}"[:64]
