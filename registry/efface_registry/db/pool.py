"""Connections to Postgres, and errors that cannot quote what was sent."""

import select
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from typing import Any, cast

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from efface_registry.db.connection_timeout import (
    TERMINATION_SQLSTATES,
    QueryTimeout,
    WatchedConnection,
    get_remaining_seconds,
)
from efface_registry.digests import Digest
from efface_registry.errors import EffaceError, InvalidInput, SetupError, Unavailable
from efface_registry.process_local import ProcessLocal

type Row = tuple[Any, ...]
type Connection = psycopg.Connection[Row]

_NETWORK_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_POOL_TIMEOUT_SECONDS = 60
# Regardless of the server's defaults, a fence must be visible and a commit must be durable.
# The other settings make the server end a disconnected client's session, which frees its locks.
_SESSION_SETUP_SQL = """
    SET default_transaction_isolation = 'read committed'; SET synchronous_commit = on;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 10000; SET client_connection_check_interval = 1000
"""
_TERMINATE_BACKEND_SQL = """
    SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity
    WHERE pid = %s AND backend_start <= %s
"""
_MISSING_OBJECT_SQLSTATES = {"3F000", "42P01", "42883"}

_is_verifying = ContextVar("is_verifying", default=False)
_transaction: ContextVar[tuple[Database, WatchedConnection] | None] = ContextVar(
    "transaction", default=None
)


class Unverified(Unavailable):
    """The database has restarted or was restored, and is not served until a worker has compared
    it with the journal. Start the workers (`efface up`). If they are running, see their logs, and
    for a lost journal, `efface ledger replay --help`."""


class LeaseClosed(Unavailable):
    """A scrub or a restart closed the lease of the statement's key ids. Nothing was committed."""


class EncryptionRequired(EffaceError):
    """The statement needs ciphertext that the caller has not computed. Nothing was committed."""


class ScanOutdated(EffaceError):
    """A record was overwritten after a mention scan had read it. Nothing was committed."""


class _Pool:
    """One process's connections."""

    def __init__(self, size: int) -> None:
        self.idle_connections: list[WatchedConnection] = []
        self.orphaned_backends: set[tuple[int, datetime]] = set()
        self.semaphore = threading.BoundedSemaphore(size)

    def discard_connection(self, connection: WatchedConnection) -> None:
        """Close `connection`. If it is broken, the next connection terminates its backend.

        The server may not have noticed the disconnection, and would then keep its locks.
        """
        if connection.closed and connection.backend:
            self.orphaned_backends.add(connection.backend)
        connection.close()


class Database:
    """A thread-safe and fork-safe pool of up to `size` autocommit connections in each process.

    Connections are opened by the caller that needs one, not by a background thread: an outage is
    then reported immediately, with its cause, and ends as soon as the server is back.
    """

    def __init__(self, url: str, *, name: str = "efface", size: int = 16) -> None:
        try:
            url_options = conninfo_to_dict(url)
        except psycopg.Error:
            raise SetupError("database_url is not a Postgres connection string") from None
        if "," in str(url_options.get("host", "")):  # After a failover, any host may be a standby.
            url_options.setdefault("target_session_attrs", "primary")
        self._options: dict[str, Any] = {
            **_NETWORK_DEFAULTS,
            **url_options,
            # A connector's scrub tells Efface's sessions from others by this prefix.
            "application_name": f"{name} {url_options.get('application_name', '')}".rstrip(),
            "client_encoding": "utf8",
        }
        self._size = size
        self._pool = ProcessLocal(lambda: _Pool(size))
        self.on_connect: Callable[[Connection], None] | None = None
        self.on_unverified: Callable[[], None] | None = None
        self.requires_verified = False
        """If true, every query outside `on_unverified` raises Unverified after a restart or a
        restore, until the journal has been replayed. Otherwise only functions that check do."""
        self.read_keys: Callable[[Sequence[int]], list[bytes | None]] = _raise_no_keyring
        """Returns the record key of each key id, or None for a key that is destroyed."""
        self.leased_key_ids: ProcessLocal[deque[int]] = ProcessLocal(deque)
        """The ids that this process has leased and not used."""

    @property
    def direct(self) -> Database:
        """The database itself, whose statements always run, even under an idempotency key."""
        return self

    def open(self) -> WatchedConnection:
        """Open a connection outside the pool, without `on_connect`. The caller closes it."""
        try:
            return WatchedConnection.open_session(self._options, _SESSION_SETUP_SQL)
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]
            raise Unavailable(f"Postgres cannot be reached (`efface up`?): {cause}") from None

    @contextmanager
    def connection(self) -> Iterator[WatchedConnection]:
        """Borrow a pooled connection. Driver errors are converted by `convert_driver_error`."""
        if (transaction := _transaction.get()) and transaction[0] is self:
            try:
                yield transaction[1]
            except psycopg.Error as error:
                raise convert_driver_error(error) from None
            return
        pool = self._pool.get()
        if not pool.semaphore.acquire(blocking=False):
            timeout = get_remaining_seconds(_POOL_TIMEOUT_SECONDS)
            if not pool.semaphore.acquire(timeout=timeout):
                raise Unavailable(
                    f"Connection pool exhausted: {self._size} connections to Postgres "
                    f"were in use for {timeout:.0f} s"
                )
        connection = None
        try:
            connection = self._acquire_connection(pool)
            if self.requires_verified and not (connection.is_verified or _is_verifying.get()):
                # Once for each connection, because a restart or a restore ends them all.
                connection.execute("SELECT efface._require_verified()")
                connection.is_verified = True
            yield connection
        except psycopg.Error as error:
            raise convert_driver_error(error) from None
        finally:
            if pool is self._pool.get():  # Otherwise this process was forked inside the block.
                if connection is not None:
                    if connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                        pool.idle_connections.append(connection)
                    else:
                        pool.discard_connection(connection)
                pool.semaphore.release()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run all of the block's statements in one transaction. The database must be verified."""
        with (
            self.connection() as connection,
            connection.transaction(),
            _transaction.set((self, connection)),
        ):
            yield

    def _acquire_connection(self, pool: _Pool) -> WatchedConnection:
        while True:
            try:
                connection = pool.idle_connections.pop()
            except IndexError:
                break
            if not _is_disconnected(connection):
                return connection
            connection.close()
            pool.discard_connection(connection)
        connection = self.open()
        try:
            for backend in pool.orphaned_backends.copy():
                connection.execute(_TERMINATE_BACKEND_SQL, backend)
                pool.orphaned_backends.discard(backend)
            if self.on_connect:
                self.on_connect(connection)
        except BaseException:
            pool.discard_connection(connection)
            raise
        return connection

    def fetch_rows(self, query: str, *arguments: object) -> list[Row]:
        """Run one statement, which is one transaction."""
        try:
            return self._execute(query, arguments)
        except Unverified:
            if self.on_unverified is None or _is_verifying.get() or _transaction.get():
                raise
        with _is_verifying.set(True):
            self.on_unverified()
        return self._execute(query, arguments)

    def _execute(self, query: str, arguments: Sequence[object]) -> list[Row]:
        retry_count = 0
        while True:
            with self.connection() as connection:
                try:
                    with connection.transaction() if _transaction.get() else nullcontext():
                        return connection.fetch_rows(query, arguments)
                except psycopg.errors.DeadlockDetected:
                    continue  # It was rolled back, and the other transaction has proceeded.
                except psycopg.OperationalError as error:
                    # A connector's scrub terminates idle sessions. Nothing was then committed.
                    is_terminated = (
                        error.sqlstate in TERMINATION_SQLSTATES or connection.has_termination_notice
                    )
                    if not is_terminated or retry_count == self._size or _transaction.get():
                        raise
                    retry_count += 1

    def fetch_value(self, query: str, *arguments: object) -> Any:
        return self.fetch_rows(query, *arguments)[0][0]

    def call_function(self, function_name: str, *arguments: object) -> list[Row]:
        """Call a function of `sql/functions`, and return its rows."""
        query = f"SELECT * FROM {_format_call(function_name, len(arguments))}"
        return self.fetch_rows(query, *map(_adapt_argument, arguments))

    def call_function_value(self, function_name: str, *arguments: object) -> Any:
        return self.call_function(function_name, *arguments)[0][0]

    def call_function_text(self, function_name: str, *arguments: object) -> list[str]:
        query = f"SELECT {_format_call(function_name, len(arguments))}::text"
        return [text for (text,) in self.fetch_rows(query, *map(_adapt_argument, arguments))]

    def call_function_json[T](
        self, result_type: type[T], function_name: str, *arguments: object
    ) -> list[T]:
        texts = self.call_function_text(function_name, *arguments)
        return [msgspec.json.decode(text, type=result_type) for text in texts]

    def close(self) -> None:
        """Close this process's idle connections. The pool remains usable."""
        pool = self._pool.get()
        connections, pool.idle_connections = pool.idle_connections, []
        for connection in connections:
            connection.close()


def _raise_no_keyring(key_ids: Sequence[int]) -> list[bytes | None]:
    raise SetupError("This database connection has no keyring")


@cache
def _format_call(function_name: str, argument_count: int) -> str:
    return f"efface.{function_name}({', '.join(['%s'] * argument_count)})"


def format_array(items: Sequence[int] | Sequence[Digest]) -> str:
    """Format an array literal, ten times faster than the driver. Only for integers and digests."""
    return f"{{{msgspec.json.encode(items)[1:-1].decode()}}}"


def _adapt_argument(argument: object) -> object:
    is_integer_list = type(argument) is list and argument and type(argument[0]) is int
    return format_array(cast(list[int], argument)) if is_integer_list else argument


def _is_disconnected(connection: Connection) -> bool:
    """Return whether the idle `connection` is readable, which means that it was terminated."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))


def convert_driver_error(error: psycopg.Error) -> EffaceError:
    """Convert `error`. Postgres quotes rows and arguments, so only Efface's messages are kept."""
    if isinstance(error, QueryTimeout):
        return Unavailable("Postgres did not answer. The statement may or may not have committed")
    state = error.sqlstate
    if state == "EF001":
        return Unverified()
    if state == "EF002":
        return InvalidInput(error.diag.message_primary)
    if state == "EF003":
        return SetupError(error.diag.message_primary)
    if state == "EF004":
        return LeaseClosed()
    if error.diag.constraint_name == "generations_by_key_id":  # A statement was sent twice.
        return Unavailable("Postgres closed the connection. The statement may have committed")
    if state == "EF005":
        return EncryptionRequired()
    if state == "EF014":
        return ScanOutdated()
    if state in _MISSING_OBJECT_SQLSTATES:
        return SetupError(f"The database lacks Efface's schema ({state}): run `efface migrate`")
    details = filter(None, (type(error).__name__, state, error.diag.constraint_name))
    error_type = Unavailable if isinstance(error, psycopg.OperationalError) else EffaceError
    return error_type(f"Postgres failed: {' '.join(details)}")
