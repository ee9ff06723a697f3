"""The `scope_replica` store: copies of replicated records, in Postgres.

Each entry's value is the primary's ciphertext, so a scrub has nothing to remove here: the keyring
destroys the key.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg

from efface_stores.protocol import Entry, Residue, StoreError

_FORMAT_VERSION = 2
_ADMIN_SHUTDOWN_SQLSTATE = "57P01"

_CREATE_SCHEMA_SQL = """
    DROP SCHEMA IF EXISTS {schema} CASCADE;
    CREATE SCHEMA {schema};
    CREATE TABLE {schema}.format AS SELECT {version} AS version;
    CREATE TABLE {schema}.replicas (
        generation bigint PRIMARY KEY, scope_number bigint NOT NULL, ciphertext text NOT NULL
    );
    CREATE INDEX ON {schema}.replicas (scope_number);
    ALTER TABLE {schema}.replicas
        ALTER ciphertext SET STORAGE EXTERNAL, ALTER ciphertext SET STATISTICS 0
"""
# A plan that is cached while the table is empty must still use the indexes when it has grown.
# A connector's scrub identifies Efface's sessions by application_name.
_SESSION_SETUP_SQL = """
    SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET application_name = 'efface replica writer'
"""
_WRITER_LOCK_SQL = "SELECT pg_advisory_lock(1162233360, hashtext(%s))"


def get_schema_name(instance: str) -> str:
    return f"efface_{instance.replace('-', '_')}"


def build_value_query(instance: str) -> str:
    """Return the query for one generation's ciphertext. It fails on a table of format 1."""
    return f"SELECT ciphertext FROM {get_schema_name(instance)}.replicas WHERE generation = %s"


class ScopeReplica:
    def __init__(self, connect: Callable[[], psycopg.Connection[Any]], instance: str) -> None:
        self._connect = connect
        self._schema = get_schema_name(instance)
        self._connection: psycopg.Connection[Any] | None = None
        self._is_terminated = False

    def add(self, entries: Sequence[Entry]) -> None:
        self._fetch_column(
            """
            INSERT INTO {schema}.replicas
            SELECT * FROM unnest(%b::bigint[], %b::bigint[], %b::text[]) ON CONFLICT DO NOTHING
            """,
            [entry.generation for entry in entries],
            [entry.scope for entry in entries],
            [entry.value for entry in entries],
        )

    def purge(self, targets: Mapping[int, Collection[int]]) -> set[int]:
        generations = [str(generation) for scope in targets for generation in targets[scope]]
        if not generations:
            return set()
        array_literal = f"{{{','.join(generations)}}}"
        from_clause = "FROM {schema}.replicas WHERE generation = ANY (%s::bigint[])"
        removed = self._fetch_column(f"DELETE {from_clause} RETURNING generation", array_literal)
        if removed and self._fetch_column(f"SELECT generation {from_clause}", array_literal):
            raise StoreError("replicas remain after their deletion")
        return set(removed)

    def drop(self, scope: int) -> None:
        self._fetch_column("DELETE FROM {schema}.replicas WHERE scope_number = %s", scope)

    def scopes(self) -> Iterable[int]:
        return self._fetch_column("SELECT DISTINCT scope_number FROM {schema}.replicas")

    def generations(self, scope: int) -> Sequence[int]:
        query = "SELECT generation FROM {schema}.replicas WHERE scope_number = %s"
        return self._fetch_column(query, scope)

    def scrub(self, scopes: Collection[int]) -> Iterable[Residue | None]:
        return ()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _execute_statement(self, query: str, arguments: Any) -> psycopg.Cursor[Any]:
        """Run a statement, on a new connection if the idle one was terminated."""
        if self._connection is not None and not self._connection.closed:
            try:
                return self._connection.execute(query.encode(), arguments)
            except psycopg.OperationalError as error:
                # Only a termination shows that the statement was not committed.
                if error.sqlstate != _ADMIN_SHUTDOWN_SQLSTATE and not self._is_terminated:
                    raise
            self._connection.close()
        self._connection, self._is_terminated = self._open_connection(), False
        self._connection.add_notice_handler(self._record_termination)
        return self._connection.execute(query.encode(), arguments)

    def _record_termination(self, notice: psycopg.errors.Diagnostic) -> None:
        """libpq reports the error as a notice if it arrives with the previous result."""
        self._is_terminated |= notice.sqlstate == _ADMIN_SHUTDOWN_SQLSTATE

    def _fetch_column(self, query: str, *arguments: object) -> list[Any]:
        cursor = self._execute_statement(query.format(schema=self._schema), arguments)
        return [row[0] for row in cursor] if cursor.rownumber is not None else []

    def _open_connection(self) -> psycopg.Connection[Any]:
        connection = self._connect()
        try:
            connection.execute(_SESSION_SETUP_SQL)
            self._wait_for_earlier_writers(connection)
            self._prepare_schema(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _wait_for_earlier_writers(self, connection: psycopg.Connection[Any]) -> None:
        """An insert sent on a lost connection could otherwise commit after its purge was acked."""
        try:
            with connection.transaction():
                connection.execute("SET LOCAL lock_timeout = '1s'")
                connection.execute(_WRITER_LOCK_SQL, (self._schema,))
        except psycopg.errors.LockNotAvailable:
            raise StoreError("an earlier writer's session has not ended yet") from None

    def _prepare_schema(self, connection: psycopg.Connection[Any]) -> None:
        """Create the schema, unless it has the current format."""
        version = None
        if connection.execute(
            "SELECT FROM pg_namespace WHERE nspname = %s", (self._schema,)
        ).rowcount:
            [(version,)] = connection.execute(f"SELECT version FROM {self._schema}.format".encode())
            if version > _FORMAT_VERSION:
                raise StoreError(f"the replicas are in format {version}, from a newer Efface")
            if version < _FORMAT_VERSION:
                self._remove_plaintext(connection)
        if version != _FORMAT_VERSION:
            statements = _CREATE_SCHEMA_SQL.format(schema=self._schema, version=_FORMAT_VERSION)
            connection.execute(statements.encode())

    def _remove_plaintext(self, connection: psycopg.Connection[Any]) -> None:
        """Drop the table of format 1 and its WAL. The registry's migration schedules the refill.

        The version is not changed yet, so an interrupted call is repeated.
        """
        connection.execute(f"DROP TABLE IF EXISTS {self._schema}.replicas".encode())
        with suppress(psycopg.errors.InsufficientPrivilege):  # The role may lack these grants.
            connection.execute("SELECT pg_switch_wal()")
            connection.execute("CHECKPOINT")
