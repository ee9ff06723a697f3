"""Removing deleted rows from a SQLite database's files.

`secure_delete` is not enough: it misses stale copies that page splits left earlier.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from efface_stores.protocol import Residue

_FULL_TEXT_MODULE = re.compile(r"\bUSING\s+fts[345]\b", re.IGNORECASE)
_VIRTUAL_TABLES_SQL = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND rootpage = 0"


def scrub_database(connection: sqlite3.Connection, path: Path) -> Iterator[Residue | None]:
    """Rewrite the database at `path` and empty its WAL. `connection` must be in autocommit mode."""
    connection.execute("PRAGMA busy_timeout = 250")
    for step in (_rewrite_database, _truncate_wal):
        while not _try_step(step, connection):
            text = f"another connection is using {path.name}. The scrub resumes when it finishes"
            yield Residue(text, blocking=True)
        yield None
    journal = path.with_name(f"{path.resolve().name}-journal")
    if journal.exists() and journal.stat().st_size:
        yield Residue(f"bytes may remain in {journal.name}. Do not use journal_mode = PERSIST")


def _try_step(step: Callable[[sqlite3.Connection], bool], connection: sqlite3.Connection) -> bool:
    try:
        return step(connection)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise
        return False


def _rewrite_database(connection: sqlite3.Connection) -> bool:
    """Return whether VACUUM left no free page."""
    connection.execute("PRAGMA secure_delete = ON")
    for name, sql in connection.execute(_VIRTUAL_TABLES_SQL).fetchall():
        if _FULL_TEXT_MODULE.search(sql):  # Its index keeps deleted terms until a merge.
            quoted = '"' + name.replace('"', '""') + '"'
            connection.execute(f"INSERT INTO {quoted} ({quoted}) VALUES ('optimize')")
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_stat4'").fetchall():
        connection.execute("DELETE FROM sqlite_stat4")  # It holds samples of indexed values.
    connection.execute("VACUUM")
    return connection.execute("PRAGMA freelist_count").fetchall() == [(0,)]


def _truncate_wal(connection: sqlite3.Connection) -> bool:
    """Return whether the WAL was emptied. A database that has none reports -1 frames."""
    [(is_busy, frame_count, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    return not is_busy and frame_count <= 0
