"""Detecting the rows that triggers write, from the server's own counters."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from efface_stores.sql.catalog import Table, Trigger
from efface_stores.sql.database import Session
from efface_stores.sql.dialect import RowError, WriteCounts
from efface_stores.sql.graph import Graph, Node

_NAME = r"""(?:"[^"]+"|`[^`]+`|\[[^]]+]|\w+)"""
_INSERT = re.compile(rf"\b(?:INSERT|REPLACE)\b[\w\s]*?\bINTO\s+(?:{_NAME}\.)?({_NAME})", re.I)
_OTHER_WRITE = re.compile(
    rf"\bDELETE\s+FROM\b|\bUPDATE\s+(?:{_NAME}\.)?{_NAME}(?:\s+\w+){{0,2}}?\s+SET\b|\bCALL\s", re.I
)
_CLOCK_ARGUMENTS = r"(?:\s*'[^']*'\s*,?)*"
_CLOCK = (
    rf"CURRENT_(?:TIMESTAMP|DATE|TIME)|(?:date|time|datetime|julianday|unixepoch|strftime)"
    rf"\s*\({_CLOCK_ARGUMENTS}\)"
)
_TIMESTAMP_BODY = re.compile(
    rf"\s*UPDATE\s+({_NAME})\s+SET\s+{_NAME}\s*=\s*\(?\s*(?:{_CLOCK})\s*\)?\s*"
    rf"WHERE\s+({_NAME})\s*==?\s*(?:NEW|OLD)\.({_NAME})\s*;\s*END\s*",
    re.I,
)


def _is_timestamp_trigger(table: Table, trigger: Trigger) -> bool:
    """Return whether a SQLite trigger only writes the current time to the row that fired it."""
    *_, body = re.split(r"\bBEGIN\b", trigger.definition, maxsplit=1, flags=re.I)
    if not (match := _TIMESTAMP_BODY.fullmatch(body)):
        return False
    table_name, column, source_column = (name.strip('"`[]').lower() for name in match.groups())
    names = [name for name in table.columns if name.lower() == column]
    is_key = table.is_unique(names) if names else column == "rowid"
    return is_key and (table_name, column) == (table.local_name.lower(), source_column)


def list_watched_triggers(graph: Graph, table: Table, event: str) -> list[Trigger]:
    """Return the triggers that `event` on `table` fires, except those that a plan allows."""
    triggers = [trigger for trigger in table.triggers if event in trigger.events]
    if graph.catalog.dialect == "sqlite":  # It cannot assign to NEW, as the others do.
        triggers = [trigger for trigger in triggers if not _is_timestamp_trigger(table, trigger)]
    if not graph.is_complete and event == "DELETE":
        for key in graph.list_cascade_keys(table):
            key_event = "DELETE" if key.on_delete == "CASCADE" else "UPDATE"
            cascaded = graph.catalog.tables[key.table].triggers
            triggers += [trigger for trigger in cascaded if key_event in trigger.events]
    plans = graph.table_plans.get(table.name, ())
    allowed = {name for plan in plans for name in plan.allow_triggers}
    return [trigger for trigger in dict.fromkeys(triggers) if trigger.name not in allowed]


def _list_insert_targets(trigger: Trigger) -> set[str]:
    return {name.strip('"`[]').lower() for name in _INSERT.findall(trigger.definition)}


def writes_outside_plan(graph: Graph, trigger: Trigger) -> bool:
    """Return whether the source of `trigger` has a write that no read-back would cover."""
    covered = {node.table.local_name.lower() for node in graph.nodes}
    return bool(_list_insert_targets(trigger) - covered or _OTHER_WRITE.search(trigger.definition))


def format_names(triggers: Iterable[Trigger]) -> str:
    return " or ".join(dict.fromkeys(trigger.name for trigger in triggers))


class WriteMonitor:
    """Raises RowError if a statement writes more rows than it reports itself.

    An insert into a table of the plan is accepted, and left to the read-back.
    """

    def __init__(self, session: Session, graph: Graph) -> None:
        self._session, self._graph = session, graph
        self._overhead: WriteCounts | None = None
        self._fired: list[Trigger] = []
        self._is_any_allowed = False
        self._copy_count = 0
        self._copy_nodes: set[Node] = set()
        self._copy_triggers: list[Trigger] = []

    def _count_writes(self) -> WriteCounts:
        return self._session.dialect.count_writes(self._session.connection, self._graph.catalog)

    @contextmanager
    def watch_statements(self, table: Table, event: str) -> Iterator[list[int]]:
        """Yield a list, to which the caller appends each statement's own row count."""
        row_counts: list[int] = []
        triggers = list_watched_triggers(self._graph, table, event)
        has_allowed = any(plan.allow_triggers for plan in self._graph.table_plans[table.name])
        self._is_any_allowed |= has_allowed
        self._fired += triggers
        # Counters cannot tell an allowed trigger's writes from another's, so the source decides.
        if has_allowed and not any(writes_outside_plan(self._graph, item) for item in triggers):
            triggers = []
        if not triggers and (has_allowed or not self._session.dialect.hides_triggers):
            yield row_counts
            return
        before = self._count_writes()
        if self._overhead is None:  # On MySQL, reading the counters can increment them.
            first, before = before, self._count_writes()
            self._overhead = before - first
        yield row_counts
        own_keys = [(table.partition_of or table.name, event), (None, event), (None, None)]
        expected: WriteCounts = Counter(dict.fromkeys(own_keys, sum(row_counts)))
        writes = self._count_writes() - before - expected - self._overhead
        if not self._graph.is_complete:
            for key in self._graph.list_cascade_keys(table):
                del writes[key.table, "DELETE"], writes[key.table, "UPDATE"]
        self._check_writes(writes, triggers, f" on {table.name}")

    def check_deferred_writes(self) -> None:
        """Run deferred constraints and triggers, under the same rule."""
        is_watched = self._fired and not self._is_any_allowed
        before = self._count_writes() if is_watched else None
        self._session.dialect.check_deferred_constraints(self._session.connection)
        if before is not None:
            writes = self._count_writes() - before - (self._overhead or Counter())
            self._check_writes(writes, self._fired, "")

    def check_copies(self, count_found_rows: Callable[[Node], int]) -> None:
        """Raise RowError if triggers inserted more rows into deleted tables than were found."""
        if self._copy_count > sum(map(count_found_rows, self._copy_nodes)):
            tables = " or ".join(sorted(node.table.name for node in self._copy_nodes))
            raise RowError(
                f"the trigger {format_names(self._copy_triggers)} inserts rows into {tables} that "
                "its `match` or `join` does not find. Correct those, or use `allow_triggers`"
            )

    def _check_writes(self, writes: WriteCounts, triggers: list[Trigger], location: str) -> None:
        only_inserts_into_plan = bool(triggers) and not any(
            writes_outside_plan(self._graph, trigger) for trigger in triggers
        )
        targets = {name for trigger in triggers for name in _list_insert_targets(trigger)}
        for (table_name, event), row_count in writes.items():
            if table_name is None:
                is_covered = event in ("INSERT", None) and only_inserts_into_plan
                nodes = [n for n in self._graph.nodes if n.table.local_name.lower() in targets]
            else:
                nodes = self._graph.list_nodes(table_name)
                is_covered = event == "INSERT" and bool(nodes)
            if all(node.plan.action == "delete" for node in nodes):
                self._copy_count += row_count
                self._copy_nodes.update(nodes)
                self._copy_triggers += triggers
            if not is_covered:
                name = format_names(triggers) or "that this user cannot see"
                raise RowError(
                    f"the trigger {name}{location} writes to {table_name or 'other rows'}, which "
                    "may copy the person's data or change someone else's. Erase that table too, "
                    "or name the trigger in `allow_triggers`"
                )
