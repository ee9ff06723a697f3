"""A connection that distinguishes a long statement from an unresponsive server.

No fixed timeout suits both a read and a tenant's forget, and TCP keepalives are answered even for
a suspended server. So while a statement is slow, a second connection probes whether it is running.
"""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from math import ceil, inf
from typing import Any, Self

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import ConnectionTimeout

from efface_registry.errors import SetupError

_MIN_PROBE_INTERVAL_SECONDS = 2.0
_MAX_PROBE_INTERVAL_SECONDS = 8.0
_FAILED_PROBE_GRACE_SECONDS = 2.0
_DEADLINE_GRACE_SECONDS = 1.0
_POOLER_CHECK_COUNT = 4
_SHARED_SESSIONS_MESSAGE = (
    "A pooler in front of Postgres shares server sessions between its clients. Efface needs its "
    "own, for durable commits and for the lock that gives each store one writer. Set PgBouncer's "
    "pool_mode = session for this database, or connect to Postgres directly"
)

TERMINATION_SQLSTATES = {"57P01", "57P05"}

_deadline = ContextVar("deadline", default=inf)


class QueryTimeout(psycopg.OperationalError):
    """The connection was closed after a timeout. Its statement may still have committed."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Time out the block's queries after `seconds` and a grace period, even if they are active."""
    deadline = time.monotonic() + seconds + _DEADLINE_GRACE_SECONDS
    token = _deadline.set(min(_deadline.get(), deadline))
    try:
        yield
    finally:
        _deadline.reset(token)


def get_remaining_seconds(max_seconds: float) -> float:
    """Return the time until the enclosing `time_limit` expires, up to `max_seconds`."""
    return max(0, min(max_seconds, _deadline.get() - time.monotonic()))


class WatchedConnection(psycopg.Connection[tuple[Any, ...]]):
    backend: tuple[int, datetime] | None = None
    """The server process's id, and a time at which it was running. None behind a pooler."""
    is_verified = False
    """Whether this connection has found the database verified against the journal."""
    has_termination_notice = False
    """Whether the server's notice of termination arrived together with an earlier result."""
    _probe_options: dict[str, Any] | None = None

    @classmethod
    def open_session(cls, options: dict[str, Any], setup_sql: str) -> Self:
        """Connect with `options`, and run `setup_sql`.

        Raises SetupError if a pooler shares the server session with other clients.
        """
        connection = cls._open_connection(options)
        try:
            [(backend_pid, now)] = connection.execute("SELECT pg_backend_pid(), now()")
            if backend_pid == connection.info.backend_pid:
                connection.backend = backend_pid, now
            elif not connection._has_dedicated_backend(backend_pid, options):
                raise SetupError(_SHARED_SESSIONS_MESSAGE)
            # After the check, because SET would otherwise change another client's session.
            connection.execute(setup_sql.encode())
        except BaseException:
            connection.close()
            raise
        connection._probe_options = options
        reference = weakref.ref(connection)

        def record_termination(notice: psycopg.errors.Diagnostic) -> None:
            if notice.sqlstate in TERMINATION_SQLSTATES and (terminated := reference()):
                terminated.has_termination_notice = True

        connection.add_notice_handler(record_termination)
        return connection

    def _has_dedicated_backend(self, backend_pid: int, options: dict[str, Any]) -> bool:
        """Return whether a pooler reserves the process `backend_pid` for this connection.

        A pooler does not report its mode. But when two connections alternate, one that pools by
        transaction either assigns this process to the second, or another process to the first.
        The first runs two queries in a row, because a round robin over two idle processes would
        otherwise give each connection the same one every time.
        """
        with self._open_connection(options) as second_connection:
            return all(
                second_connection._fetch_backend_pid() != backend_pid
                and self._fetch_backend_pid() == self._fetch_backend_pid() == backend_pid
                for _ in range(_POOLER_CHECK_COUNT)
            )

    def _fetch_backend_pid(self) -> int:
        [(backend_pid,)] = self.execute("SELECT pg_backend_pid()", prepare=False)
        return int(backend_pid)

    @classmethod
    def _open_connection(cls, options: dict[str, Any]) -> Self:
        if not (timeout := get_remaining_seconds(int(options["connect_timeout"]) or 3600)):
            raise QueryTimeout("the time limit expired before the connection was opened")
        options = {**options, "connect_timeout": ceil(timeout)}
        return cls.connect(autocommit=True, **options)

    def fetch_rows(self, query: str, arguments: Sequence[object]) -> list[tuple[Any, ...]]:
        """Run `query` on a cursor that is cached for it, and so reuses the driver's adapters."""
        if (cached := self._cursors.get(query)) is None:
            cached = self._cursors[query] = query.encode(), self.cursor(binary=True)
        encoded_query, cursor = cached
        cursor.execute(encoded_query, arguments or None)
        rows = cursor.fetchall() if cursor.rownumber is not None else []
        if cursor.pgresult:
            cursor.pgresult.clear()
        return rows

    @cached_property
    def _cursors(self) -> dict[str, tuple[bytes, psycopg.Cursor[tuple[Any, ...]]]]:
        return {}

    def wait[T](self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        """Run the driver's operation `gen`, under the watchdog unless it has its own `timeout`."""
        if timeout is not None:
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(self._watch_operation(gen), interval)
        except QueryTimeout:
            self.pgconn.finish()
            raise

    def _watch_operation[T](self, operation: PQGen[T]) -> PQGen[T]:
        """Delegate to `operation`, and raise QueryTimeout if the server is not running it.

        The driver resumes this generator at least once in each `interval` of `wait`.
        """
        probe_interval, probe_failed = _MIN_PROBE_INTERVAL_SECONDS, False
        probe_at = min(time.monotonic() + probe_interval, deadline := _deadline.get())
        try:
            awaited_events = next(operation)
            while True:
                # After Ctrl-C the driver resumes with None, which `operation` does not accept.
                awaited_events = operation.send((yield awaited_events) or 0)
                if (now := time.monotonic()) < probe_at:
                    continue
                if probe_failed or now >= deadline:
                    raise QueryTimeout("the server did not respond")
                # A grace period follows a failed probe, because the result may be in transit.
                probe_failed = not self._is_statement_running()
                probe_interval = min(2 * probe_interval, _MAX_PROBE_INTERVAL_SECONDS)
                delay = _FAILED_PROBE_GRACE_SECONDS if probe_failed else probe_interval
                probe_at = min(time.monotonic() + delay, deadline)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _is_statement_running(self) -> bool:
        if self._probe_options is None:  # Probes and session setup run only trivial statements.
            return False
        # A refusal, such as "too many connections", also shows that the server is running.
        with suppress(psycopg.Error):
            try:
                with self._open_connection(self._probe_options) as probe:
                    cursor = probe.execute(
                        "SELECT FROM pg_stat_activity WHERE pid = %s AND state !~ '^idle'",
                        (self.backend[0] if self.backend else 0,),
                    )
                    return self.backend is None or cursor.rowcount > 0
            except ConnectionTimeout, QueryTimeout:
                return False
        return True
