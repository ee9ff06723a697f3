"""The reasons not to change a person's rows: holds, and references from other rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from efface_stores.people import TypedId
from efface_stores.protocol import StoreError
from efface_stores.sql.catalog import ForeignKey
from efface_stores.sql.conditions import iter_conditions
from efface_stores.sql.graph import Graph, Node, get_fields
from efface_stores.sql.other_owners import find_erased_referrers
from efface_stores.sql.resolution import Owners, OwnersByRow, Resolution, add_owners, merge_owners
from efface_stores.sql.statements import select_outputs

BLOCKING_ACTIONS = ("NO ACTION", "RESTRICT")


class PeopleRefused(Exception):
    """Some people cannot be erased. The transaction is rolled back, and repeated without them."""

    def __init__(self, errors: dict[str, StoreError]) -> None:
        super().__init__(f"{len(errors)} people cannot be erased")
        self.errors = errors


@dataclass(frozen=True)
class Detachment:
    """The rows that refer by `key` to one of `values`, and that are to be set to NULL."""

    key: ForeignKey
    values: OwnersByRow
    row_counts: list[tuple[Owners, int]]


def refuse_people(owners: Iterable[Owners], message: str) -> None:
    if keys := frozenset[str]().union(*owners):
        raise PeopleRefused(dict.fromkeys(keys, StoreError(message)))


def check_ambiguous_ids(resolution: Resolution) -> None:
    """Refuse people who would otherwise be reported as having no rows."""
    for key, lookup in resolution.ambiguous.items():
        if not any(key in owners for owners in resolution.rows[lookup.node].values()):
            refuse_people(
                [frozenset([key])],
                f"several rows of {lookup.node.table.name} hold this {lookup.id_type}, so it may "
                f"identify several people. Put {lookup.field.name} in `match` to erase them all",
            )


def check_holds(
    resolution: Resolution, other_rows: Mapping[Node, OwnersByRow] | None = None
) -> None:
    """Refuse people with a row that holds, or descends from a row that holds, a held id.

    With `other_rows`, check those instead: other people's rows that the erasure would change.
    """
    if not any(people.may_have_holds() for people in resolution.people.values()):
        return
    ids_by_store = defaultdict[str, dict[TypedId, Owners]](dict)
    visited = defaultdict[Node, OwnersByRow](dict)
    start_rows = other_rows or resolution.rows
    work = [(node, rows, bool(other_rows)) for node, rows in start_rows.items() if rows]
    while work:
        node, rows, is_outside = work.pop()
        for lookup in node.lookups:
            ids = ids_by_store[node.store]
            for row, owners in rows.items():
                if stored := lookup.get_id(row):
                    add_owners(ids, TypedId(lookup.id_type, stored), owners)
        if not is_outside and len(node.incoming) + len(node.lookups) < 2:
            continue
        for link in node.incoming:  # The row may also belong to someone else, by another join.
            values = resolution.get_values(node, link.fields, rows)
            known = resolution.link_values[link]
            values = {value: owners for value, owners in values.items() if value not in known}
            parents: OwnersByRow = {}
            for value, row, _ in resolution.find_node_rows(link.source, link.source_fields, values):
                add_owners(parents, row, values[value])
            if changed := merge_owners(visited[link.source], parents):
                work.append((link.source, changed, True))
    for store, ids in ids_by_store.items():
        held_ids = resolution.people[store].find_held(ids.keys())
        refuse_people(
            (ids[typed_id] for typed_id in held_ids),
            "a row that refers to them belongs to someone who is under a legal hold"
            if other_rows
            else "a row of theirs also identifies someone who is under a legal hold",
        )


def get_referential_action(node: Node, key: ForeignKey) -> str | None:
    """Return what changing a row of `node` does to rows that refer to it by `key`, if anything."""
    if node.plan.action == "delete":
        return key.on_delete
    return key.on_update if node.masks_any(key.referred_columns) else None


def is_released(child: Node, key: ForeignKey, node: Node) -> bool:
    """Return whether a person's own row of `child` lets its row of `node` be changed."""
    action = get_referential_action(node, key)
    follows_parent = action not in BLOCKING_ACTIONS and bool(node.masks or action != "CASCADE")
    return child.plan.action == "delete" or child.masks_any(key.columns) or follows_parent


def is_left_to_schema(graph: Graph, node: Node, key: ForeignKey) -> bool:
    """Return whether `key` acts as declared, because a partial plan does not cover its rows."""
    if graph.is_complete or graph.list_detached_columns(key):
        return False
    deletes_rows = node.plan.action == "delete" and key.on_delete == "CASCADE"
    is_blocking = get_referential_action(node, key) in BLOCKING_ACTIONS
    return not (graph.list_nodes(key.table) and (deletes_rows or is_blocking))


def get_checked_action(graph: Graph, node: Node, key: ForeignKey) -> str | None:
    """Return the referential action of `key`, if it could reach a row that is not the person's."""
    if is_left_to_schema(graph, node, key) or any(
        child.is_joined_by(key, node) and is_released(child, key, node)
        for child in graph.list_nodes(key.table)
    ):
        return None
    return get_referential_action(node, key)


def check_references(resolution: Resolution, *, locks_rows: bool) -> list[Detachment]:
    """Refuse people whose change a foreign key would block, or would carry to another row."""
    graph, detachments = resolution.graph, []
    detached_rows = defaultdict[Node, OwnersByRow](dict)
    for node in graph.nodes:
        rows, is_locked = resolution.get_pending_rows(node), not locks_rows
        for key in graph.catalog.list_references(node.table) if rows else ():
            if (action := get_checked_action(graph, node, key)) is None:
                continue
            if not is_locked and action not in BLOCKING_ACTIONS:
                _lock_rows(resolution, node, rows)
                is_locked = True
            values = resolution.get_values(node, get_fields(node.table, key.referred_columns), rows)
            table = graph.catalog.tables[key.table]
            referrers = resolution.find_referrers(table, get_fields(table, key.columns), values)
            released = [item for item in referrers if item[1] and is_released(item[1], key, node)]
            erased = find_erased_referrers(resolution, released)
            blockers = [
                (value, row_count)
                for value, child, row, row_count in referrers
                if (child, row) not in erased
                and not (child and row in resolution.rows[child] and is_released(child, key, node))
            ]
            if blockers and graph.list_detached_columns(key):
                row_counts = [(values[value], row_count) for value, row_count in blockers]
                detached = {value: values[value] for value, _ in blockers}
                detachments.append(Detachment(key, detached, row_counts))
                for value, child, row, _ in referrers:
                    if child and row and row not in resolution.rows[child]:
                        add_owners(detached_rows[child], row, values[value])
            else:
                message = f"{_describe(key, action)}. {describe_remedy(graph, node, key)}"
                refuse_people((values[value] for value, _ in blockers), message)
    if detached_rows:
        check_holds(resolution, detached_rows)
    return detachments


def _lock_rows(resolution: Resolution, node: Node, rows: OwnersByRow) -> None:
    """Keep new references to `rows` from appearing between the check and the cascade."""
    session = resolution.session
    query = select_outputs(
        session.dialect, node.table, [session.dialect.build_output(node.fields[0])]
    )
    for condition in iter_conditions(resolution, node, rows):
        session.read_rows(query.where(condition).with_for_update())


def _describe(key: ForeignKey, action: str) -> str:
    effect = (
        "blocks it"
        if action in BLOCKING_ACTIONS
        else f"would change a row that must stay ({action})"
    )
    return f"the foreign key {key.name} of {key.table} {effect}"


def describe_remedy(graph: Graph, node: Node, key: ForeignKey) -> str:
    """Return how to change the plan, so that `key` does not stop the change of `node`."""
    columns = graph.catalog.tables[key.table].columns
    if nullable_names := [name for name in key.columns if columns[name].is_nullable]:
        return f"Erase those rows too, or put {nullable_names[0]} in that table's `detach`"
    kept_names = ", ".join(key.referred_columns)
    return (
        f"{key.columns[0]} is NOT NULL, so delete those rows too, "
        f"or mask {node.table.name} with {kept_names} in `keep`"
    )
