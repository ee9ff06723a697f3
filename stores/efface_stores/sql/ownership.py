"""Deciding which of the rows that a person's ids lead to are theirs alone."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from efface_stores.people import People
from efface_stores.sql.catalog import Table
from efface_stores.sql.database import Session
from efface_stores.sql.fields import Row
from efface_stores.sql.graph import Fields, Graph, Link, Lookup, get_fields
from efface_stores.sql.other_owners import find_erased_referrers
from efface_stores.sql.resolution import IdSpace, Owners, Resolution, add_owners


def resolve_rows(
    session: Session,
    graph: Graph,
    people: Mapping[str, People],
    previous: Resolution | None = None,
    *,
    collects_ids: bool = False,
) -> Resolution:
    """Return the rows of `people`, who are keyed by store. `previous` is an earlier result."""
    blocked = {link: set(values) for link, values in previous.blocked.items()} if previous else {}
    while True:
        resolution = Resolution(session, graph, people, blocked)
        resolution.collects_ids = collects_ids
        if previous:
            resolution.add_previous(previous)
        else:
            _add_given_ids(resolution, drops_reused=not collects_ids)
        resolution.run()
        if previous and not any(map(resolution.get_pending_rows, graph.nodes)):
            return resolution
        shared = {
            link: values
            for node in graph.nodes
            for link in node.incoming
            if link.is_shareable and (values := _find_shared_values(resolution, link))
        }
        if not shared:
            return resolution
        for link, values in shared.items():
            blocked.setdefault(link, set()).update(values)


def _add_given_ids(resolution: Resolution, *, drops_reused: bool) -> None:
    given = defaultdict[IdSpace, dict[str, Owners]](dict)
    for store, people in resolution.people.items():
        for key, typed_ids in people.ids.items():
            owners = frozenset([key])
            for id_type, value in typed_ids:
                add_owners(given[store, id_type], value, owners)
    for node in resolution.graph.nodes if drops_reused else ():
        for lookup in node.lookups:
            if lookup.field.column.reuses_values and not lookup.is_match and not node.masks:
                _drop_reused_ids(resolution, lookup, given)
    for space, ids in given.items():
        resolution.add_ids(space, ids)


def _drop_reused_ids(
    resolution: Resolution, lookup: Lookup, given: defaultdict[IdSpace, dict[str, Owners]]
) -> None:
    """Drop each emitted rowid whose row contradicts the person's other ids.

    An erasure that is repeated after its commit must not take the row's successor.
    """
    node = lookup.node
    people, ids = resolution.people[node.store], given[node.store, lookup.id_type]
    for id, holders in resolution.match_ids(lookup, ids).items():
        verdicts = []
        for other in node.lookups:
            values = frozenset(
                value
                for key in ids[id]
                for id_type, value in people.ids[key]
                if id_type == other.id_type
            )
            stored = other.get_id(next(iter(holders)))
            if other.is_match and other.is_identity and values and stored:
                verdicts.append(people.create_selection(values).match(stored) is not None)
        if verdicts and not any(verdicts):
            del ids[id]


def _find_shared_values(resolution: Resolution, link: Link) -> set[Row]:
    """Return the values of `link` whose rows someone else's row also refers to."""
    results = [
        result
        for result in resolution.link_rows[link]
        if result[0] not in resolution.blocked.get(link, ())
    ]
    if not results:
        return set()
    node, shared = link.target, set()
    if not link.source.table.is_unique(field.name for field in link.source_fields):
        values = {value for value, _, _ in results}
        shared = _find_outsiders(resolution, link.source.table, link.source_fields, values)
    for table, fields, referred_fields in _list_other_references(resolution, link):
        get_value = node.create_getter(referred_fields)
        values = {get_value(row) for _, row, _ in results}
        outsiders = _find_outsiders(resolution, table, fields, values)
        shared |= {value for value, row, _ in results if get_value(row) in outsiders}
    return shared


def _list_other_references(
    resolution: Resolution, link: Link
) -> list[tuple[Table, Fields, Fields]]:
    if not link.is_to_parent:
        return []
    node, tables = link.target, resolution.graph.catalog.tables
    references = {
        (other.source.table.name, other.source_fields): other.fields
        for other in node.incoming
        if other.is_to_parent
    }
    for key in resolution.graph.catalog.list_references(node.table):
        if not any(
            child.is_joined_by(key, node) for child in resolution.graph.list_nodes(key.table)
        ):
            fields = get_fields(tables[key.table], key.columns)
            references[key.table, fields] = get_fields(node.table, key.referred_columns)
    if not link.source.table.is_unique(field.name for field in link.source_fields):
        del references[link.source.table.name, link.source_fields]  # The caller checked it.
    return [(tables[name], fields, referred) for (name, fields), referred in references.items()]


def _find_outsiders(
    resolution: Resolution, table: Table, fields: Fields, values: Collection[Row]
) -> set[Row]:
    """Return those of `values` that are in a row of `table` that another, live person has."""
    referrers = resolution.find_referrers(table, fields, values)
    erased = find_erased_referrers(resolution, referrers)
    return {
        value
        for value, node, row, _ in referrers
        if node is None or (row not in resolution.rows[node] and (node, row) not in erased)
    }
