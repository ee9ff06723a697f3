"""Erasing a set of people in one transaction, and isolating those who cannot be erased."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from sqlalchemy import Delete, Update
from sqlalchemy.exc import DBAPIError

from efface_stores.people import People, TableCounts
from efface_stores.protocol import StoreError
from efface_stores.sql.catalog import Table
from efface_stores.sql.conditions import iter_conditions
from efface_stores.sql.database import Session
from efface_stores.sql.dialect import RowError
from efface_stores.sql.fields import Expression
from efface_stores.sql.graph import Graph, Node, get_fields
from efface_stores.sql.guards import (
    Detachment,
    PeopleRefused,
    check_ambiguous_ids,
    check_holds,
    check_references,
    refuse_people,
)
from efface_stores.sql.ownership import resolve_rows
from efface_stores.sql.resolution import Resolution
from efface_stores.sql.statements import build_change, build_null_update, iter_memberships
from efface_stores.sql.tally import Tally
from efface_stores.sql.triggers import WriteMonitor, format_names

type Outcomes = dict[str, dict[str, TableCounts | StoreError]]
"""By store name, then by person."""
type OpenGraph = Callable[[], AbstractContextManager[tuple[Session, Graph]]]

_MAX_ROUNDS = 4
_ISOLATION_SECONDS = 20
"""How long one call bisects. People whom it has not reached are retried by the next call."""
_CONCURRENT_WRITES = "other transactions keep changing the rows of this person or their batch"


class _ChangeFailed(Exception):
    def __init__(self, error: RowError) -> None:
        self.error = error


class _RowsChanged(Exception):
    """A statement changed another number of rows than `resolution` has."""

    def __init__(self, resolution: Resolution) -> None:
        self.resolution = resolution


def erase_people(
    open_graph: OpenGraph, people: Mapping[str, People], *, is_preview: bool = False
) -> Outcomes:
    """Erase `people`, who are keyed by store. Raises StoreError if nobody could be erased."""
    outcomes: Outcomes = {store: {} for store in people}

    def record_errors(errors: Mapping[str, StoreError]) -> None:
        for store, store_people in people.items():
            outcomes[store] |= {key: errors[key] for key in errors.keys() & store_people.ids.keys()}

    batches = [list(dict.fromkeys(key for group in people.values() for key in group.ids))]
    deadline, is_any_committed = time.monotonic() + _ISOLATION_SECONDS, False
    next_outdated: Resolution | None = None
    while batches:
        keys, outdated, next_outdated = batches.pop(), next_outdated, None
        try:
            with open_graph() as (session, graph):
                batch = _select_people(people, keys)
                resolution = resolve_rows(session, graph, batch)
                counts = _erase_batch(resolution, outdated, is_preview).get_outcomes()
                if not is_preview:
                    for store, store_counts in counts.items():
                        if record_counts := people[store].record_counts:
                            record_counts(store_counts)
                    _run_change(session, None, session.commit)
        except _RowsChanged as change:
            if outdated and time.monotonic() > deadline:
                record_errors(dict.fromkeys(keys, StoreError(_CONCURRENT_WRITES)))
            else:
                next_outdated = change.resolution
                batches.append(keys)
        except PeopleRefused as refusal:
            record_errors(refusal.errors)
            if remaining := [key for key in keys if key not in refusal.errors]:
                batches.append(remaining)
        except _ChangeFailed as failure:
            if len(keys) <= 1:
                record_errors(dict.fromkeys(keys, failure.error))
            elif time.monotonic() > deadline:
                error = StoreError(f"for this person or another in its batch, {failure.error}")
                record_errors(dict.fromkeys(keys, error))
            else:
                random.shuffle(keys)  # So that the same people are not left over in every call.
                batches += [keys[: len(keys) // 2], keys[len(keys) // 2 :]]
        except StoreError as error:
            if not is_any_committed:
                raise
            record_errors({key: error for batch in (keys, *batches) for key in batch})
            break
        else:
            is_any_committed = True
            for store, store_counts in counts.items():
                outcomes[store] |= store_counts
    return outcomes


def _select_people(people: Mapping[str, People], keys: Collection[str]) -> dict[str, People]:
    return {
        store: replace(group, ids={key: group.ids[key] for key in keys if key in group.ids})
        for store, group in people.items()
    }


def _erase_batch(resolution: Resolution, outdated: Resolution | None, is_preview: bool) -> Tally:
    """Change the rows of `resolution`, without committing.

    Rows are resolved without locks, so each statement verifies that they are still the people's.
    `outdated` is the resolution of an attempt that failed this test. If it equals `resolution`,
    the cause was a trigger or a cascade of this erasure, and not another transaction.
    """
    session, graph, people, tally = (
        resolution.session,
        resolution.graph,
        resolution.people,
        Tally(),
    )
    is_repeat = outdated is not None and outdated.has_same_rows(resolution)
    verifies_rows = not is_repeat and session.dialect.name != "sqlite"  # It has one writer.
    check_ambiguous_ids(resolution)
    for round_index in range(_MAX_ROUNDS):
        tally.add_resolution(resolution, is_first=round_index == 0)
        if not any(map(resolution.get_pending_rows, graph.nodes)):
            break
        check_holds(resolution)
        detachments = check_references(resolution, locks_rows=not is_preview)
        tally.add_detachments(graph, detachments)
        if is_preview:
            return tally
        monitor = WriteMonitor(session, graph)
        surplus_counts = _apply_changes(
            resolution, detachments, monitor, verifies_rows=verifies_rows and round_index == 0
        )
        # A trigger can add rows under new keys, which only a whole new pass finds.
        if not graph.has_triggers and not resolution.has_pending_rows():
            break
        resolution = resolve_rows(session, graph, people, resolution)
        count_copies = partial(_count_copies, resolution, surplus_counts)
        _run_change(session, None, partial(monitor.check_copies, count_copies))
    else:
        _refuse_remaining_people(resolution)
    return tally


def _count_copies(read_back: Resolution, surplus_counts: Counter[Node], node: Node) -> int:
    """Return how many rows that triggers added to `node` are deleted already, or were found."""
    return surplus_counts[node] + read_back.count_rows(node, read_back.rows[node])


def _refuse_remaining_people(resolution: Resolution) -> None:
    graph = resolution.graph
    for node in graph.nodes:
        triggers = node.table.triggers or [t for other in graph.nodes for t in other.table.triggers]
        cause = f"see the trigger {format_names(triggers)}" if triggers else "is there a trigger?"
        refuse_people(
            resolution.get_pending_rows(node).values(),
            f"rows are still there in {node.table.name} after {_MAX_ROUNDS} passes: {cause}",
        )


def _run_change[R](session: Session, table: Table | None, change: Callable[[], R]) -> R:
    """Call `change`. An error that depends on the rows becomes _ChangeFailed."""
    try:
        return change()
    except RowError as error:
        raise _ChangeFailed(error) from None
    except DBAPIError as driver_error:
        cause = session.dialect.convert_error(driver_error.orig)
        message = str(cause)
        if table:
            names = format_names(table.triggers) if "trigger" in message else ""
            message += f" [table {table.name}{f', trigger {names}' if names else ''}]"
        if isinstance(cause, RowError):
            raise _ChangeFailed(RowError(message)) from None
        raise StoreError(message) from None


def _apply_changes(
    resolution: Resolution,
    detachments: Iterable[Detachment],
    monitor: WriteMonitor,
    *,
    verifies_rows: bool,
) -> Counter[Node]:
    """Return how many more rows of each node were changed than `resolution` has."""
    session, graph, dialect = resolution.session, resolution.graph, resolution.session.dialect

    def execute(table: Table, statement: Delete | Update, conditions: Iterable[Expression]) -> int:
        def change() -> int:
            event = "DELETE" if isinstance(statement, Delete) else "UPDATE"
            with monitor.watch_statements(table, event) as row_counts:
                for condition in conditions:
                    result = session.connection.execute(statement.where(condition))
                    row_counts.append(result.rowcount)
            return sum(row_counts)

        return _run_change(session, table, change)

    for detachment in detachments:
        table = graph.catalog.tables[detachment.key.table]
        fields = get_fields(table, detachment.key.columns)
        update = build_null_update(dialect, table, graph.list_detached_columns(detachment.key))
        execute(table, update, iter_memberships(dialect, fields, detachment.values))
    for key in graph.cyclic_keys:
        # PostgreSQL checks a self-reference after the whole statement.
        is_checked_late = key.table == key.referred_table and dialect.name == "postgresql"
        if is_checked_late or (key.is_deferrable and key.on_delete == "NO ACTION"):
            continue
        for node in graph.list_nodes(key.table):
            names = [name for name in key.columns if node.table.columns[name].is_nullable]
            rows = resolution.get_pending_rows(node)
            if names and rows and node.key and not node.masks and not node.is_implied:
                is_set = dialect.build_field(get_fields(node.table, names)[0]).is_not(None)
                update = build_null_update(dialect, node.table, names).where(is_set)
                execute(node.table, update, iter_conditions(resolution, node, rows))
    surplus_counts = Counter[Node]()
    for node in graph.nodes:
        if not node.is_implied and (rows := resolution.get_pending_rows(node)):
            conditions = iter_conditions(resolution, node, rows, checks_owner=verifies_rows)
            row_count = execute(node.table, build_change(dialect, node), conditions)
            expected_count = resolution.count_rows(node, rows)
            if verifies_rows and row_count != expected_count:
                raise _RowsChanged(resolution)
            surplus_counts[node] = max(0, row_count - expected_count)
    _run_change(session, None, monitor.check_deferred_writes)
    return surplus_counts
