"""Whether a row belongs to someone besides the people of a resolution."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from efface_stores.sql.fields import Row
from efface_stores.sql.graph import Link, Lookup, Node
from efface_stores.sql.resolution import Resolution

type Referrer = tuple[Row, Node | None, Row | None, int]
"""An item of `Resolution.find_referrers`."""


def find_erased_referrers(
    resolution: Resolution, referrers: Iterable[Referrer]
) -> set[tuple[Node, Row]]:
    """Return those of `referrers` that are not the people's, and that earlier erasures left."""
    rows_by_node = defaultdict[Node, set[Row]](set)
    for _, node, row, _ in referrers:
        if node and row and row not in resolution.rows[node]:
            rows_by_node[node].add(row)
    return {
        (node, row)
        for node, rows in rows_by_node.items()
        for row in find_erased_rows(resolution, node, rows)
    }


def find_erased_rows(
    resolution: Resolution, node: Node, rows: Collection[Row], path: tuple[Node, ...] = ()
) -> set[Row]:
    """Return those of `rows` that are masked or retained, and belong to no live person.

    A live row can look masked, since it can have NULL. So the rows that lead to it decide too.
    `path` has the nodes that the recursion came from.
    """
    if not (erased := {row for row in rows if not node.is_pending(row)}):
        return erased
    path, rows_with_parent = (*path, node), set[Row]()
    is_distinctive = any(mask.is_distinctive for mask in node.masks)
    links = [link for link in node.incoming if not link.is_shareable and link.source not in path]
    lookups = [lookup for lookup in node.lookups if lookup.is_match]
    routes: list[Link | Lookup] = [*links, *lookups]
    for route in routes:
        children = set[Row]()
        for source, pairs in _iter_parents(resolution, route, erased, path):
            erased_parents = find_erased_rows(resolution, source, {row for _, row in pairs}, path)
            children.update(child for child, _ in pairs)
            erased -= {child for child, parent in pairs if parent not in erased_parents}
        if isinstance(route, Lookup) and not is_distinctive:
            erased -= {row for row in erased - children if route.get_id(row)}
        rows_with_parent |= children
    if is_distinctive or (node.masks and (links or lookups)):
        return erased
    return erased & rows_with_parent


def _iter_parents(
    resolution: Resolution, route: Link | Lookup, rows: Iterable[Row], path: Collection[Node]
) -> Iterator[tuple[Node, list[tuple[Row, Row]]]]:
    """Yield each node that leads to `rows` by `route`, with its (child, parent) pairs."""
    if isinstance(route, Link):
        get_value = route.target.create_getter(route.fields)
        rows_by_value = defaultdict[Row, list[Row]](list)
        for row in rows:
            rows_by_value[get_value(row)].append(row)
        results = resolution.find_node_rows(route.source, route.source_fields, rows_by_value)
        pairs = [(child, parent) for value, parent, _ in results for child in rows_by_value[value]]
        yield route.source, pairs
        return
    ids = {row: id for row in rows if (id := route.get_id(row))}
    for node in resolution.graph.nodes if ids else ():
        for lookup in node.lookups:
            if lookup.is_identity and lookup.id_type == route.id_type and node not in path:
                holders = resolution.match_ids(lookup, set(ids.values()))
                yield node, [(row, item) for row, id in ids.items() for item in holders.get(id, ())]


def find_joint_rows(resolution: Resolution) -> dict[Node, set[Row]]:
    """Return the people's rows that another person's id or row also leads to, with descendants."""
    joint_rows = {node: _find_rows_of_others(resolution, node) for node in resolution.graph.nodes}
    while additions := [
        (node, rows)
        for node in resolution.graph.nodes
        if (rows := _find_descendants(resolution, node, joint_rows) - joint_rows[node])
    ]:
        for node, rows in additions:
            joint_rows[node] |= rows
    return joint_rows


def _find_rows_of_others(resolution: Resolution, node: Node) -> set[Row]:
    own_rows, rows = resolution.rows[node].keys(), set[Row]()
    for lookup in node.lookups:
        if not lookup.is_identity:
            rows.update(filter(lookup.get_id, own_rows - resolution.lookup_rows[lookup]))
    for link in node.incoming:
        if not link.is_shareable:
            get_value = node.create_getter(link.fields)
            unlinked_rows = own_rows - {row for _, row, _ in resolution.link_rows[link]}
            rows.update(row for row in unlinked_rows if {None, ""}.isdisjoint(get_value(row)))
    return rows


def _find_descendants(
    resolution: Resolution, node: Node, joint_rows: dict[Node, set[Row]]
) -> set[Row]:
    """Return the children of `joint_rows` in `node`, and the rows that only they refer to."""
    children, referred_rows = set[Row](), set[Row]()
    own_rows = set[Row]().union(*(resolution.lookup_rows[lookup] for lookup in node.lookups))
    for link in node.incoming:
        get_value, source_rows = (
            link.source.create_getter(link.source_fields),
            joint_rows[link.source],
        )
        own_values = set(map(get_value, resolution.rows[link.source].keys() - source_rows))
        for value, row, _ in resolution.link_rows[link]:
            if value in own_values:
                own_rows.add(row)
            else:
                (referred_rows if link.is_shareable else children).add(row)
    return children | (referred_rows - own_rows)
