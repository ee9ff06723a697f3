"""mem0's SQLite file on the SQL engine: its `history`, and the id in a message's scope."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import TableClause, case, func, null, or_, select

from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import Session, SqlDatabase
from efface_stores.sql.dialect_sqlite import SqliteDialect
from efface_stores.sql.fields import Expression, Field
from efface_stores.sql.plan import Match, Plan, TablePlan
from efface_stores.sql.statements import iter_memberships

MEMORY_ID_TYPE = "memory_id"

_PERSONAL_COLUMNS = ("old_memory", "new_memory", "actor_id")


class HistoryTable(PlanConnector):
    """`history`, whose rows name a memory and no person."""

    def __init__(self, path: Path) -> None:
        self.database = SqlDatabase(SqliteDialect(path))

    @property
    def scrubs(self) -> bool:
        return True

    def get_plan(self) -> Plan:
        table = TablePlan("history", "delete", (Match("memory_id", MEMORY_ID_TYPE),))
        return Plan((table,), is_complete=False)

    def has_any_memory(self, memory_ids: Collection[object]) -> bool:
        """Return whether a row belongs to one of `memory_ids`."""
        with self._open_graph({"": self}) as (session, _):
            table = session.catalog.tables["history"]
            query = select(1).select_from(session.dialect.build_table(table, ())).limit(1)
            fields = (Field(table.columns["memory_id"]),)
            values = {(str(memory_id),) for memory_id in memory_ids}
            conditions = iter_memberships(session.dialect, fields, values)
            return any(session.read_rows(query.where(condition)) for condition in conditions)

    def count_deleted_rows(self) -> dict[str, int]:
        """Return, by id, how many rows hold text of each memory that the application deleted."""
        with self._open_graph({"": self}) as (session, _):
            table, is_deleted = _build_deleted_test(session)
            query = select(table.c.memory_id, func.count()).where(is_deleted)
            rows = session.read_rows(query.group_by(table.c.memory_id))
            return {memory_id: int(row_count) for memory_id, row_count in rows}

    def mask_deleted_rows(self) -> None:
        """Clear the text in the rows that `count_deleted_rows` counts, and keep their events."""
        with self.database.open_session(is_write=True) as session:
            table, is_deleted = _build_deleted_test(session)
            update = table.update().values(dict.fromkeys(_PERSONAL_COLUMNS, null()))
            session.connection.execute(update.where(is_deleted))
            session.commit()


def _build_deleted_test(session: Session) -> tuple[TableClause, Expression]:
    """Absence from the collection is no evidence: several collections can share one file."""
    table = session.dialect.build_table(
        session.catalog.tables["history"], ("memory_id", "is_deleted", *_PERSONAL_COLUMNS)
    )
    events = table.alias("events")
    deleted_ids = select(events.c.memory_id).where(events.c.is_deleted == 1)
    has_text = or_(*(table.c[name].is_not(None) for name in _PERSONAL_COLUMNS))
    return table, table.c.memory_id.in_(deleted_ids) & has_text


@dataclass(frozen=True)
class ScopeExtractor:
    """Builds the value of `key` in a `session_scope` such as `agent_id=a&user_id=u`."""

    key: str

    def __call__(self, scope: Expression, dialect_name: str) -> Expression:
        padded, prefix = func.printf("&%s&", scope), f"&{self.key}="
        start = func.instr(padded, prefix)
        rest = func.substr(padded, start + len(prefix))
        value: Expression = func.substr(rest, 1, func.instr(rest, "&") - 1)
        for escape, character in (("%3D", "="), ("%26", "&"), ("%25", "%")):
            value = func.replace(value, escape, character)
        return case((start > 0, value))
