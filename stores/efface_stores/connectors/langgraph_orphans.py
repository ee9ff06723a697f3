"""LangGraph's orphan rows: the blobs and writes of threads that have no checkpoint.

They name no person. A run leaves them if it fails or is interrupted after its thread was erased.
Any new thread also has them until its first checkpoint is saved, which has no time limit.
"""

from time import sleep

from sqlalchemy import TableClause, exists, func, select

from efface_stores.connectors.langgraph_plan import THREAD_TABLES
from efface_stores.sql.database import Session, SqlDatabase
from efface_stores.sql.fields import Expression, Field
from efface_stores.sql.statements import iter_memberships

_DELAY_SECONDS = 2.0
"""How long to wait for a new thread's first checkpoint."""

type RowCounts = dict[str, dict[str, int]]
"""Numbers of rows, by table and thread id."""


class OrphanRows:
    def __init__(self, database: SqlDatabase) -> None:
        self._database = database
        self._known_thread_hashes: set[int] = set()

    def count_rows(self) -> RowCounts:
        """Count the rows of the threads that have had no checkpoint for `_DELAY_SECONDS`."""
        counts = self._read_counts()
        hashes = _hash_threads(counts)
        if not hashes <= self._known_thread_hashes:
            sleep(_DELAY_SECONDS)
            counts = self._read_counts(hashes)
        self._known_thread_hashes = _hash_threads(counts)
        return counts

    def delete_rows(self) -> None:
        """Delete the rows that `count_rows` counts, unless their thread now has a checkpoint."""
        if not (counts := self.count_rows()):
            return
        with self._database.open_session(is_write=True) as session:
            for name, threads in counts.items():
                table, is_orphan = _build_orphan_test(session, name)
                fields = (Field(session.catalog.tables[name].columns["thread_id"]),)
                values = {(thread_id,) for thread_id in threads}
                for condition in iter_memberships(session.dialect, fields, values):
                    session.connection.execute(table.delete().where(condition, is_orphan))
            session.commit()
        self._known_thread_hashes = set()

    def _read_counts(self, thread_hashes: set[int] | None = None) -> RowCounts:
        counts: RowCounts = {}
        with self._database.open_session() as session:
            names = session.catalog.tables.keys()
            for name in names & THREAD_TABLES if "checkpoints" in names else ():
                table, is_orphan = _build_orphan_test(session, name)
                query = select(table.c.thread_id, func.count()).where(is_orphan)
                for thread_id, row_count in session.read_rows(query.group_by(table.c.thread_id)):
                    if thread_hashes is None or hash(thread_id) in thread_hashes:
                        counts.setdefault(name, {})[thread_id] = row_count
        return counts


def _hash_threads(counts: RowCounts) -> set[int]:
    """A thread's id can be personal data, so only its hash is kept between calls."""
    return {hash(thread_id) for threads in counts.values() for thread_id in threads}


def _build_orphan_test(session: Session, name: str) -> tuple[TableClause, Expression]:
    """Return the table `name`, and the condition that a row's thread has no checkpoint."""
    table, checkpoints = (
        session.dialect.build_table(session.catalog.tables[table_name], ("thread_id",))
        for table_name in (name, "checkpoints")
    )
    return table, ~exists().where(checkpoints.c.thread_id == table.c.thread_id).correlate(table)
