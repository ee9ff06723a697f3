"""A user's database: its URL, its transactions and its cached catalogue."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from operator import itemgetter
from pathlib import Path

from sqlalchemy import Connection, Engine, Executable, Select, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from efface_stores.protocol import StoreError
from efface_stores.sql.catalog import Catalog
from efface_stores.sql.dialect import Dialect
from efface_stores.sql.fields import Field, Row

MAX_STATEMENT_VALUES = 50_000


def create_dialect(url: str, base_directory: Path | None = None) -> Dialect:
    """Parse `url`, or raise ValueError. A relative SQLite path is in `base_directory`."""
    scheme = re.match(r"([a-z0-9]+)(\+\w+)?://", url := url.strip())
    name = scheme[1] if scheme else "postgresql" if "=" in url else None
    if name in ("postgres", "postgresql"):
        from efface_stores.sql.dialect_postgres import PostgresDialect

        return PostgresDialect(url)
    try:
        parsed = make_url(url)
    except ArgumentError, ValueError:
        name = None
    if name in ("mysql", "mysql2", "mariadb"):
        from efface_stores.sql.dialect_mysql import MySqlDialect

        return MySqlDialect(parsed)
    if name in ("sqlite", "sqlite3") and parsed.database and parsed.database != ":memory:":
        from efface_stores.sql.dialect_sqlite import SqliteDialect

        return SqliteDialect((base_directory or Path()) / Path(parsed.database).expanduser())
    raise ValueError("`url` must be postgresql://…, mysql://…, mariadb://… or sqlite:///PATH")


class Session:
    """One open transaction."""

    def __init__(self, dialect: Dialect, connection: Connection, catalog: Catalog) -> None:
        self.dialect, self.connection, self.catalog = dialect, connection, catalog

    def commit(self) -> None:
        self.connection.exec_driver_sql("COMMIT")

    def read_rows(self, statement: Executable) -> Sequence[Row]:
        """Return the driver's own tuples, which is several times faster than a `Result`."""
        with self.connection.execute(statement) as result:
            return result.cursor.fetchall()

    def convert_values(
        self, fields: Sequence[Field], values: Collection[Row]
    ) -> dict[Row, list[Row]] | None:
        """Map each of `values` that `fields` can hold, in their form, to a list of originals.

        Return None if `values` need no conversion, as is usual for an integer key.
        """
        if len(fields) == 1 and fields[0].kind == "integer":
            numbers = list(map(itemgetter(0), values))
            if set(map(type, numbers)) == {int} and max(numbers) < 2**63:
                return None
        originals: dict[Row, list[Row]] = {}
        for value in values:
            converted = tuple(map(Field.convert_value, fields, value, strict=True))
            if None not in converted and all(
                map(self.dialect.can_hold, fields, converted, strict=True)
            ):
                originals.setdefault(converted, []).append(value)
        return originals

    def find_rows(
        self,
        query: Select[*Row],
        fields: Sequence[Field],
        values: Collection[Row],
        get_value: Callable[[Row], Row],
    ) -> list[tuple[Row, Row, int]]:
        """Run `query` for the rows whose `fields` equal one of `values`, by the database's rules.

        `get_value` extracts `fields` from a row of `query`. Return (value, row, number of
        identical rows) for each distinct row.
        """
        originals = self.convert_values(fields, values)
        known_values = values if originals is None else originals
        results: list[tuple[Row, Row, int]] = []
        pages = list(batched(known_values, MAX_STATEMENT_VALUES, strict=False))
        while pages:
            page = pages.pop()
            rows = Counter(self.read_rows(query.where(self.dialect.build_membership(fields, page))))
            row_values = list(page * len(rows) if len(page) == 1 else map(get_value, rows))
            matches = zip(row_values, rows, rows.values(), strict=True)
            if originals is None:
                results += matches
            elif all(map(originals.__contains__, row_values)):
                results += [
                    (original, row, row_count)
                    for value, row, row_count in matches
                    for original in originals[value]
                ]
            else:  # A collation matched another spelling. Bisect to find whose it is.
                pages += [page[: len(page) // 2], page[len(page) // 2 :]]
        return results


class SqlDatabase:
    """The constructor does no I/O. Every failure is a StoreError without personal data."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._engine: Engine | None = None
        self._cached: tuple[Hashable, Catalog] | None = None

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise self.dialect.convert_error(error.orig) from None
        except self.dialect.driver_error as error:
            raise self.dialect.convert_error(error) from None
        except SQLAlchemyError as error:
            raise StoreError(f"the database cannot be used: {type(error).__name__}") from None

    @contextmanager
    def open_session(
        self, table_names: Collection[str] = (), *, is_write: bool = False
    ) -> Iterator[Session]:
        """Yield a transaction, which is rolled back unless the caller commits it."""
        with self.convert_errors(), self._connect() as connection:
            try:
                self.dialect.begin_transaction(connection, is_write=is_write)
                yield Session(self.dialect, connection, self._get_catalog(connection, table_names))
            finally:
                with suppress(SQLAlchemyError, self.dialect.driver_error):
                    connection.connection.rollback()

    def _connect(self) -> Connection:
        try:
            self._engine = self._engine or self.dialect.create_engine()
            return self._engine.connect()
        except TypeError, ValueError:  # Its text can quote part of a password.
            raise StoreError("`url` has an option that the database driver refuses") from None

    def _get_catalog(self, connection: Connection, table_names: Collection[str]) -> Catalog:
        """Return the same object for as long as the schema is unchanged."""
        version = self.dialect.read_schema_version(connection)
        if self._cached and version is not None and self._cached[0] == version:
            return self._cached[1]
        catalog = self.dialect.read_catalog(connection, table_names)
        if self._cached and self._cached[1] == catalog:
            catalog = self._cached[1]
        self._cached = (version, catalog)
        return catalog

    def close(self) -> None:
        if self._engine is not None:
            self._engine.dispose()


def read_catalog(url: str, table_names: Collection[str] = ()) -> Catalog:
    """Return the schema of the database at `url`.

    On MySQL, other databases are read if `table_names` has one of their tables, as `db.table`.
    Raises ValueError for a bad `url`, and StoreError if the database cannot be read.
    """
    database = SqlDatabase(create_dialect(url))
    try:
        with database.open_session(table_names) as session:
            return session.catalog
    finally:
        database.close()
