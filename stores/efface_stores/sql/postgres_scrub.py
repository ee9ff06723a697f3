"""Removing a connected table's deleted rows from its Postgres server's files.

DELETE leaves the bytes in the table, its TOAST and index files, and the WAL. Each step
verifies its result, because VACUUM FULL and CHECKPOINT also succeed when they remove nothing.
Only the server changes its files: any that SQL cannot remove is reported as residue.
"""

import time
from collections.abc import Iterator
from typing import Any

import psycopg

from efface_stores.protocol import Residue
from efface_stores.sql.postgres_open_wal import SCRUB_APPLICATION_NAME, release_unlinked_wal

type Steps = Iterator[Residue | None]

# Readers and writers queue behind a rewrite that waits for its lock, hence lock_timeout.
_SESSION_SETUP_SQL = f"""
    SET lock_timeout = '20ms'; SET statement_timeout = 0;
    SET application_name = '{SCRUB_APPLICATION_NAME}';
    SELECT set_config(name, '0', false) FROM pg_settings
    WHERE name IN ('transaction_timeout', 'idle_session_timeout')
"""
_GRACE_SECONDS = 0.25
"""How long a step retries before it reports blocking residue."""
_POLL_SECONDS = 0.002
_TEMPORARY_FILES_SQL = "SELECT name FROM pg_ls_tmpdir() WHERE modification < %s"
_WAL_SEGMENTS_SQL = "SELECT name FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$' ORDER BY name"
_REQUIRED_FUNCTIONS = (
    "pg_switch_wal()",
    "pg_ls_waldir()",
    "pg_ls_tmpdir()",
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
)

# VACUUM FULL retains a deleted row for a snapshot in this database, or a writer in any database.
_OLDER_TRANSACTIONS_SQL = """
    SELECT 'an older transaction (process ' || pid || ') can still see the deleted rows. '
        || 'The scrub resumes when it ends'
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        AND (age(backend_xid) >= age(%(xid)s::xid) OR age(backend_xmin) >= age(%(xid)s::xid)
            AND coalesce(datname = current_database(), true))
    UNION ALL
    SELECT 'a prepared transaction can still see the deleted rows. Commit it or roll it back'
    FROM pg_prepared_xacts WHERE age(transaction) >= age(%(xid)s::xid)
    UNION ALL
    SELECT 'replication slot ' || slot_name || ' can still see the deleted rows. '
        || 'Let it catch up, or drop it'
    FROM pg_replication_slots WHERE age(xmin) >= age(%(xid)s::xid)
"""
_EXTERNAL_COPIES_SQL = """
    SELECT 'the WAL archive' WHERE current_setting('archive_mode') <> 'off'
    UNION ALL
    SELECT 'the WAL kept for replication slot ' || slot_name || ', and its reader''s copy'
    FROM pg_replication_slots
    UNION ALL
    SELECT 'the WAL of a standby that streams from this server'
    WHERE EXISTS (SELECT FROM pg_stat_replication)
"""
_OBSTACLES_SQL = """
    SELECT 'the WAL, since wal_recycle is on and old segments are kept for reuse. '
        || 'Set wal_recycle = off'
    WHERE current_setting('wal_recycle')::boolean
    UNION ALL
    SELECT 'the WAL that wal_keep_size keeps. Set wal_keep_size = 0'
    WHERE current_setting('wal_keep_size') <> '0'
    UNION ALL
    SELECT 'the WAL, since this role may not checkpoint. GRANT pg_checkpoint TO '
        || quote_ident(current_user)
    WHERE NOT pg_has_role('pg_checkpoint', 'USAGE')
    UNION ALL
    SELECT 'the WAL and leftover files, which this role may not switch or list. '
        || 'GRANT EXECUTE ON FUNCTION ' || string_agg(name, ', ') || ' TO '
        || quote_ident(current_user)
    FROM unnest(%(functions)s::text[]) name WHERE NOT has_function_privilege(name, 'EXECUTE')
    HAVING count(*) > 0
"""
# A parent's statistics sample the rows of its partitions, so ancestors are listed too.
_RELATIONS_SQL = """
    WITH RECURSIVE descendants (oid) AS (
        SELECT unnest(%(tables)s::text[])::regclass::oid
        UNION SELECT inhrelid FROM pg_inherits JOIN descendants ON inhparent = oid
    ), ancestors (oid) AS (
        SELECT oid FROM descendants
        UNION SELECT inhparent FROM pg_inherits JOIN ancestors ON inhrelid = oid
    )
    SELECT oid::regclass::text, relkind, oid IN (SELECT oid FROM descendants)
    FROM pg_class JOIN ancestors USING (oid) ORDER BY oid
"""
_DELETE_STATISTICS_SQL = """
    DELETE FROM pg_statistic WHERE starelid = %(table)s::regclass OR starelid IN (
        SELECT indexrelid FROM pg_index WHERE indrelid = %(table)s::regclass)
"""
_EXTENDED_STATISTICS_SQL = """
    SELECT 1 FROM pg_statistic_ext WHERE stxrelid = ANY (%s::text[]::regclass[])
"""
_RETENTION_CAUSE_SQL = """
    SELECT CASE
        WHEN current_setting('summarize_wal', true) = 'on'
            THEN 'summarize_wal is on, and the summarizer has yet to read them'
        WHEN current_setting('archive_mode') <> 'off' THEN 'they have yet to be archived'
        WHEN EXISTS (SELECT FROM pg_replication_slots) THEN 'a replication slot still needs them'
        ELSE 'is a backup running?' END
"""
# A crash during a rewrite leaves a partial copy whose filenode is not in pg_class.
# The query also matches the files of a table whose creation has not committed.
_ORPHANED_FILES_SQL = """
    WITH unreferenced AS MATERIALIZED (
        SELECT directory || name AS path
        FROM regexp_replace(pg_relation_filepath('pg_class'), '[0-9]+$', '') directory,
            pg_ls_dir(directory, true, false) name
        WHERE substring(name FROM '^[0-9]+')::oid NOT IN (
            SELECT coalesce(pg_relation_filenode(oid), 0) FROM pg_class)
    )
    SELECT path FROM unreferenced WHERE (pg_stat_file(path, true)).size > 0
"""


def find_obstacles(connection: psycopg.Connection[Any]) -> list[Residue]:
    """Return the settings and missing privileges that prevent a scrub, and the external copies."""
    obstacles = connection.execute(_OBSTACLES_SQL, {"functions": list(_REQUIRED_FUNCTIONS)})
    return [Residue(f"bytes remain in {cause}", lasting=True) for (cause,) in obstacles] + [
        Residue(f"bytes remain in {copy}", lasting=True, external=True)
        for (copy,) in connection.execute(_EXTERNAL_COPIES_SQL)
    ]


def scrub_tables(connection: psycopg.Connection[Any], tables: list[str], *, again: bool) -> Steps:
    """Remove the old rows of the quoted `tables`, of their partitions, and of their statistics."""
    connection.execute(_SESSION_SETUP_SQL)
    relations = connection.execute(_RELATIONS_SQL, {"tables": tables}).fetchall()
    names = [name for name, _, _ in relations]
    is_superuser = connection.info.parameter_status("is_superuser") == "on"
    if is_superuser and not again:
        yield from _rebuild_statistics(connection, names)
    scrub = PostgresScrub(connection)
    if not again:
        yield from scrub.wait_for_older_transactions()
        for name, kind, holds_rows in relations:
            if kind == "r" and holds_rows:
                yield from scrub.rewrite_table(name)
        if is_superuser:
            yield from scrub.rewrite_table("pg_catalog.pg_statistic")
    for name, kind, _ in relations:
        if kind not in ("r", "p"):
            yield Residue(f"bytes remain behind {name}, which is not a table", lasting=True)
    if not is_superuser:
        text = "bytes may remain in pg_statistic, which only a superuser may clear"
        yield Residue(text, lasting=True)
    if connection.execute(_EXTENDED_STATISTICS_SQL, (names,)).fetchall():
        yield Residue("bytes may remain in the table's extended statistics", lasting=True)
    yield from scrub.scrub_server_files()


def _rebuild_statistics(connection: psycopg.Connection[Any], tables: list[str]) -> Steps:
    """Delete the statistics of `tables`, then ANALYZE: it keeps an empty table's samples."""
    for table in tables:
        while True:
            try:
                with connection.transaction():
                    connection.execute(_DELETE_STATISTICS_SQL, {"table": table})
                    connection.execute(f"ANALYZE {table}".encode())
                break
            except psycopg.errors.LockNotAvailable:
                yield _make_lock_residue(table)


def _make_lock_residue(table: str) -> Residue:
    text = f"another transaction holds a lock on {table}. The scrub resumes when it ends"
    return Residue(text, blocking=True)


class PostgresScrub:
    """One scrub of rows whose deletion has committed. It needs exclusive use of `connection`."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        residue = find_obstacles(connection)
        self._external_copies = [item for item in residue if item.external]
        self._obstacles = [item for item in residue if not item.external]
        self._orphan_candidates = (
            set() if self._obstacles else set(self._fetch_column(_ORPHANED_FILES_SQL))
        )
        [(self._xid, self._started_at)] = connection.execute(
            "SELECT xid(pg_current_xact_id())::text, now()"
        )

    def wait_for_older_transactions(self) -> Steps:
        grace_deadline = time.monotonic() + _GRACE_SECONDS
        while blockers := self._fetch_column(_OLDER_TRANSACTIONS_SQL, {"xid": self._xid}):
            if time.monotonic() < grace_deadline:
                time.sleep(_POLL_SECONDS)
                yield None
            else:
                yield Residue(blockers[0], blocking=True)

    def rewrite_table(self, table: str) -> Steps:
        """Copy the live rows of `table` to new files. Older transactions must have ended."""
        grace_deadline = time.monotonic() + _GRACE_SECONDS
        while residue := self._try_rewrite_table(table):
            yield residue if residue.lasting or time.monotonic() > grace_deadline else None
        yield None

    def _try_rewrite_table(self, table: str) -> Residue | None:
        [(name, old_filenode, is_owner)] = self._connection.execute(
            """
            SELECT oid::regclass::text, relfilenode, pg_has_role(relowner, 'USAGE')
            FROM pg_class WHERE oid = %s::regclass
            """,
            (table,),
        )
        if not is_owner:
            text = f"bytes remain in {name}, which only its owner may rewrite. Connect as the owner"
            return Residue(text, lasting=True, blocking=True)
        try:
            self._connection.execute(f"VACUUM FULL {name}".encode(), prepare=False)
        except psycopg.errors.LockNotAvailable:
            return _make_lock_residue(name)
        # relfrozenxid is the oldest transaction for which VACUUM FULL retained rows.
        [is_rewritten] = self._fetch_column(
            """
            SELECT relfilenode <> %s AND age(relfrozenxid) < age(%s::xid)
            FROM pg_class WHERE oid = %s::regclass
            """,
            (old_filenode, self._xid, table),
        )
        text = f"the rewrite of {name} retained deleted rows for an older transaction"
        return None if is_rewritten else Residue(text, blocking=True)

    def scrub_server_files(self) -> Steps:
        """Remove the old WAL, and yield the residue in WAL, orphaned and temporary files."""
        yield from self._external_copies
        if self._obstacles:
            yield from self._obstacles
            return
        old_segments = self._fetch_column(_WAL_SEGMENTS_SQL)
        if not self._remove_wal_segments(old_segments):
            [cause] = self._fetch_column(_RETENTION_CAUSE_SQL)
            yield Residue(f"old WAL segments remain after a checkpoint: {cause}")
        yield from release_unlinked_wal(self._connection, last_segment=old_segments[-1])
        yield from self._report_orphaned_files()
        if self._fetch_column(_TEMPORARY_FILES_SQL, (self._started_at,)):
            yield Residue(
                "temporary files from before the deletion remain. Postgres removes them when "
                "their query ends, or when it restarts"
            )

    def _remove_wal_segments(self, segments: list[str]) -> bool:
        """Switch past `segments` and checkpoint. Return whether all of them were removed."""
        # Segments after the current one may have been recycled, with their old contents.
        for _ in segments:
            # pg_switch_wal does nothing in an empty segment, so write a commit record first.
            self._connection.execute("SELECT pg_current_xact_id()")
            if self._fetch_column("SELECT pg_walfile_name(pg_switch_wal())")[0] >= segments[-1]:
                break
        # An archiver, a standby or the WAL summarizer needs a moment to pass the switch.
        for delay_seconds in (0, 0.05, _GRACE_SECONDS):
            time.sleep(delay_seconds)
            self._connection.execute("SELECT pg_current_xact_id()")
            self._connection.execute("CHECKPOINT")
            if set(segments).isdisjoint(self._fetch_column(_WAL_SEGMENTS_SQL)):
                return True
        return False

    def _report_orphaned_files(self) -> Steps:
        """Report the files that belong to no relation, both before and after older transactions."""
        if not self._orphan_candidates:
            return
        yield from self.wait_for_older_transactions()
        if paths := self._orphan_candidates.intersection(self._fetch_column(_ORPHANED_FILES_SQL)):
            yield Residue(
                "bytes may remain in files that a crash left and no table uses. "
                f"Delete them from the server's data directory: {' '.join(sorted(paths))}",
                lasting=True,
            )

    def _fetch_column(self, query: str, arguments: Any = None) -> list[Any]:
        return [row[0] for row in self._connection.execute(query.encode(), arguments)]
