"""Making Postgres's processes close the WAL segments that a checkpoint has unlinked.

A process keeps the segment that it last wrote open, and with it the segment's disk blocks, until it
writes again or exits. This module only reads /proc, and acts through SQL.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg

from efface_stores.protocol import Residue

SCRUB_APPLICATION_NAME = "efface scrub"
"""A scrub's session is idle between its steps, so other scrubs must not terminate it."""

_UNLINKED_SEGMENT = re.compile(r".*/([0-9A-F]{24})(\.deleted)? \(deleted\)")
_GRACE_SECONDS = 0.25
_TIMEOUT_SECONDS = 2
_MIN_IDLE_SECONDS = 0.02

# The first commit makes this session write to the current segment. The second is asynchronous and
# fills a page, which wakes the WAL writer to do the same.
_WRITE_WAL_SQL = """
    SELECT set_config('synchronous_commit', %s, true),
        pg_logical_emit_message(true, 'efface', repeat(' ', 8192))
"""
_TERMINATE_IDLE_SESSIONS_SQL = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY (%s) AND usename = current_user AND state = 'idle'
        AND application_name ~ '^efface($| )' AND application_name <> %s
        AND state_change <= clock_timestamp() - make_interval(secs => %s)
"""
_PROCESSES_SQL = """
    SELECT pid, backend_type, coalesce(state_change < now() - interval '1 minute', false)
    FROM pg_stat_activity ORDER BY pid
"""


def release_unlinked_wal(
    connection: psycopg.Connection[Any], last_segment: str
) -> Iterator[Residue | None]:
    """Wait until no process has an unlinked segment up to `last_segment` open, or yield residue.

    Idle Efface sessions are terminated, and reconnect on their next use. These include the
    registry's, if it shares the server. Does nothing if the server's processes are not visible.
    """
    if not _is_server_local(connection):
        return
    started_at = time.monotonic()
    while processes := [
        process
        for process in connection.execute(_PROCESSES_SQL).fetchall()
        if _has_unlinked_segment(process[0], last_segment)
    ]:
        pids, backend_types, is_inactive = zip(*processes, strict=True)
        elapsed_seconds = time.monotonic() - started_at
        if elapsed_seconds > _TIMEOUT_SECONDS:
            yield Residue(
                f"bytes remain in an unlinked WAL segment that Postgres has open (process "
                f"{', '.join(map(str, pids))}). End that session, or wait until it writes again",
                lasting=any(is_inactive),
            )
            return
        # A busy session usually writes again within the grace period, which avoids a reconnection.
        min_idle_seconds = _MIN_IDLE_SECONDS if elapsed_seconds < _GRACE_SECONDS else 0
        connection.execute(
            _TERMINATE_IDLE_SESSIONS_SQL, (list(pids), SCRUB_APPLICATION_NAME, min_idle_seconds)
        )
        if "checkpointer" in backend_types:  # Another process flushed its checkpoint record.
            connection.execute("CHECKPOINT")
        for synchronous_commit in ("local", "off"):
            connection.execute(_WRITE_WAL_SQL, (synchronous_commit,))
        time.sleep(0.002 + elapsed_seconds / 20)
        yield None


def _is_server_local(connection: psycopg.Connection[Any]) -> bool:
    """Return whether /proc has this session's backend, whose title has the client's address."""
    [(pid, client)] = connection.execute(
        """
        SELECT pg_backend_pid(),
            coalesce(host(inet_client_addr()) || '(' || inet_client_port() || ')', '[local]')
        """
    )
    with suppress(OSError):
        return client.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def _has_unlinked_segment(pid: int, last_segment: str) -> bool:
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                segment = _UNLINKED_SEGMENT.fullmatch(str(descriptor.readlink()))
                if segment and segment[1] <= last_segment:
                    return True
    return False
