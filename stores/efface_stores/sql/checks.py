"""Comparing a plan with the live schema: drift, and whatever would stop or slow an erasure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from efface_stores.sql.catalog import ForeignKey, Table
from efface_stores.sql.dialect import Dialect, has_index_on
from efface_stores.sql.fields import MIN_RANDOM_DIGITS, Mask, find_field
from efface_stores.sql.graph import Fields, Graph, Node, get_fields, list_names
from efface_stores.sql.guards import (
    BLOCKING_ACTIONS,
    describe_remedy,
    get_referential_action,
    is_left_to_schema,
    is_released,
)
from efface_stores.sql.names import may_hold_people
from efface_stores.sql.references import list_references
from efface_stores.sql.triggers import format_names, list_watched_triggers, writes_outside_plan

type Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One result of `check_plan`. It holds only names from the schema and the plan."""

    severity: Severity
    kind: Literal["plan", "drift", "constraint", "trigger", "rights", "index"]
    table: str | None
    message: str
    statement: str | None = None
    """For a missing index: the SQL that creates it."""
    blocks_erasure: bool = False
    """Whether every request stays open until it is fixed."""


def check_schema(graph: Graph) -> list[Finding]:
    """Return the findings that follow from the catalogue alone, except missing indexes."""
    findings = list(_find_drift(graph))
    for node in graph.nodes:
        if node.is_changed and not node.is_implied:
            findings += _check_table(graph, node)
            for mask in node.masks:
                if message := check_mask(node, mask):
                    findings.append(Finding("error", "constraint", node.table.name, message))
            for key in graph.catalog.list_references(node.table):
                findings += _check_reference(graph, node, key)
    for name, plans in graph.table_plans.items():
        columns = graph.catalog.tables[name].columns
        for column in (column for plan in plans for column in plan.detach):
            if column not in columns or not columns[column].is_nullable:
                message = f"cannot detach {name}.{column}: it is not a nullable column"
                findings.append(Finding("error", "constraint", name, message))
    return findings


def _find_drift(graph: Graph) -> Iterator[Finding]:
    if not graph.is_complete:
        return
    for table in graph.catalog.tables.values():
        if table.needs_decision and table.name not in graph.table_plans:
            message = f"the table {table.name} is not in the plan. Give it an `action`"
            blocks_erasure = may_hold_people(table) or _is_reachable(graph, table)
            yield Finding("error", "drift", table.name, message, None, blocks_erasure)
    for plan in graph.plans.values():
        for table_plan in plan.tables:
            if graph.catalog.find_table(table_plan.name) is None:
                message = f"the ignored table {table_plan.name} does not exist"
                yield Finding("warning", "drift", table_plan.name, message)
    for node in graph.nodes:
        if not (node.masks or node.plan.keep) or not graph.plans[node.store].is_complete:
            continue
        table, decided = node.table, {mask.field.column.name for mask in node.masks}
        for name in node.plan.keep:
            if kept := find_field(table, name):
                decided.add(kept.column.name)
            else:
                message = f"`keep` names {table.name}.{name}, which does not exist"
                yield Finding("warning", "drift", table.name, message)
        for column in table.columns.values():
            if column.name not in decided and not column.is_generated:
                message = (
                    f"the column {table.name}.{column.name} is not in the plan. "
                    "Put it in `set`, `set_null` or `keep`"
                )
                yield Finding("error", "drift", table.name, message, blocks_erasure=True)


def _is_reachable(graph: Graph, table: Table) -> bool:
    """Return whether a foreign key, or a column's name, connects `table` to a person's row."""
    id_names = {"email"}
    for node in graph.nodes:
        id_names |= {name for item in node.lookups for name in (item.field.name, item.id_type)}
        id_names |= {name for link in node.incoming for name in list_names(link.fields)}
    tables = {node.table.name: node.table for node in graph.nodes} | {table.name: table}
    references = list_references(tables, table)
    return (
        any(graph.list_nodes(key.referred_table) for key in table.foreign_keys)
        or any(item.child is table and item.parent is not table for item in references)
        or any(graph.list_nodes(key.table) for key in graph.catalog.list_references(table))
        or not (id_names - {"id"}).isdisjoint(map(str.lower, table.columns))
    )


def _check_table(graph: Graph, node: Node) -> Iterator[Finding]:
    table, event = node.table, "UPDATE" if node.masks else "DELETE"
    triggers = list_watched_triggers(graph, table, event)
    obstacle = None
    if table.kind == "view" and triggers:
        obstacle = (
            f"is a view whose trigger or rule {format_names(triggers)} may only hide the rows. "
            "Name the table behind it"
        )
    elif table.kind == "materialized view":
        obstacle = "is a materialized view, whose rows cannot be changed. Refresh it, and ignore it"
    elif not table.is_transactional:
        obstacle = "has a storage engine without transactions. Convert it to InnoDB"
    elif table.keeps_history:
        obstacle = "is system-versioned, so the server keeps its old rows"
    if obstacle:
        kind: Literal["trigger", "plan"] = "trigger" if triggers else "plan"
        yield Finding("error", kind, table.name, f"{table.name} {obstacle}", blocks_erasure=True)
        return
    for trigger in triggers:
        prefix = f"the trigger {trigger.name} on {table.name}"
        if writes_outside_plan(graph, trigger):
            message = f"{prefix} writes other rows. Erase that table too, or use `allow_triggers`"
            severity: Severity = "error" if graph.is_complete else "warning"
            yield Finding(severity, "trigger", table.name, message)
        elif any(word in trigger.definition.upper() for word in ("RAISE", "SIGNAL")):
            yield Finding("warning", "trigger", table.name, f"{prefix} can refuse a change")


def check_mask(node: Node, mask: Mask) -> str | None:
    """Return why the column's declaration refuses `mask`, or None."""
    column, name = mask.field.column, f"{node.table.name}.{mask.field.name}"
    if column.is_generated:
        return f"cannot mask {name}: the column is generated"
    if mask.field.path:
        return None
    if mask.value is None:
        return None if column.is_nullable else f"cannot set {name} to NULL: the column is NOT NULL"
    if mask.template:
        if column.kind not in ("text", "uuid", "other"):
            return f"cannot set {name} to a random text: it is of type {column.type}"
        if mask.template[1] < MIN_RANDOM_DIGITS:
            return f"{name} is too short for its mask: it holds {column.max_length} characters"
        return None
    if column.kind == "text" and len(str(mask.value)) > (column.max_length or 10**9):
        return f"{name} is too short for its mask: it holds {column.max_length} characters"
    constants = [m.field.name for m in node.masks if m.value is not None and not m.template]
    unique_keys = [node.table.primary_key] + [
        (column.name,)
        if index.columns == (None,) and column.name in index.definition.partition("(")[2]
        else index.columns
        for index in node.table.indexes
        if index.is_unique and not index.is_partial
    ]
    if any(column.name in key and set(key) <= set(constants) for key in unique_keys):
        return f"{name} is unique, so a second person cannot get the same mask. Use {{random}}"
    return None


def _check_reference(graph: Graph, node: Node, key: ForeignKey) -> Iterator[Finding]:
    action, children = get_referential_action(node, key), graph.list_nodes(key.table)
    if action is None or graph.list_detached_columns(key):
        return
    prefix = f"the foreign key {key.name} of {key.table}"
    is_self_reference = key.table == key.referred_table
    if key in graph.cyclic_keys and not graph.is_breakable(key) and not is_self_reference:
        message = f"{prefix} is in a cycle, and is neither nullable nor deferrable"
        yield Finding("error", "constraint", key.table, message)
    joined = [child for child in children if child.is_joined_by(key, node)]
    joined += [
        link.source
        for link in node.incoming
        if link.source.table.name == key.table and list_names(link.source_fields) == key.columns
    ]
    if any(is_released(child, key, node) for child in joined):
        return
    if not joined and not node.lookups and all(link.is_to_parent for link in node.incoming):
        return  # Such a reference makes the row shared.
    if action not in BLOCKING_ACTIONS and is_left_to_schema(graph, node, key):
        return
    is_certain = graph.is_complete and bool(joined or not children)
    message = (
        f"{prefix} stops the erasure of anyone whose row of {node.table.name} it refers to. "
        f"{describe_remedy(graph, node, key)}"
    )
    yield Finding("error" if is_certain else "warning", "constraint", key.table, message)


def find_missing_indexes(graph: Graph, dialect: Dialect, *, is_exact: bool) -> list[Finding]:
    """Return a warning for each lookup that scans its table. `is_exact` is `Selection.exact`."""
    statements: dict[str, tuple[Table, Fields]] = {}

    def require_index(table: Table, fields: Fields) -> None:
        names = list_names(fields)
        has_expression = any(
            field.path and all(step in index.definition for step in field.path)
            for field in fields
            for index in table.indexes
        )
        if not has_index_on(table, names) and not has_expression:
            keys = ", ".join(
                sql if field.is_plain else f"({sql})"
                for field, sql in zip(fields, map(dialect.format_field, fields), strict=True)
            )
            statements[dialect.format_index(table, "_".join(names), keys)] = (table, fields)

    for node in graph.nodes:
        for lookup in node.lookups:
            fields = (lookup.field,)
            if lookup.field.extract:
                continue
            if lookup.field.kind == "text" and not is_exact:
                for statement in dialect.list_missing_match_indexes(node.table, lookup.field):
                    statements[statement] = (node.table, fields)
            if lookup.field.kind != "text" or is_exact or not node.key:
                require_index(node.table, fields)
        for link in node.incoming:
            require_index(node.table, link.fields)
            if link.is_shareable:
                require_index(link.source.table, link.source_fields)
        can_be_shared = any(link.is_to_parent for link in node.incoming)
        for key in graph.catalog.list_references(node.table):
            if can_be_shared or get_referential_action(node, key):
                table = graph.catalog.tables[key.table]
                require_index(table, get_fields(table, key.columns))
    return [
        Finding(
            "warning",
            "index",
            table.name,
            f"each erasure scans {table.name} for {', '.join(list_names(fields))}",
            statement,
        )
        for statement, (table, fields) in statements.items()
        if table.kind not in ("view", "foreign")
    ]
