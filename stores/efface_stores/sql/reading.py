"""Reading a person's rows for an export, and listing the stored ids for an audit."""

from collections.abc import Collection, Iterator
from itertools import batched

from sqlalchemy import false, or_, true, tuple_

from efface_stores.people import People, TypedId
from efface_stores.protocol import ExportedEntry
from efface_stores.sql.catalog import ForeignKey
from efface_stores.sql.conditions import iter_conditions
from efface_stores.sql.database import Session
from efface_stores.sql.dialect import Dialect
from efface_stores.sql.fields import Expression, Field, Row
from efface_stores.sql.graph import Graph, Node, get_fields, list_names
from efface_stores.sql.other_owners import find_erased_rows, find_joint_rows
from efface_stores.sql.ownership import resolve_rows
from efface_stores.sql.resolution import Resolution
from efface_stores.sql.statements import build_unmasked_flag, select_node_rows, select_outputs

_PAGE_SIZE = 10_000


def iter_entries(resolution: Resolution) -> Iterator[ExportedEntry]:
    session, dialect = resolution.session, resolution.session.dialect
    joint_rows = find_joint_rows(resolution)
    for node in reversed(resolution.graph.nodes):
        own_rows = resolution.rows[node].keys()
        if node.is_implied or not (rows := own_rows | resolution.shared_rows[node].keys()):
            continue
        fields = [
            Field(column)
            for column in node.table.columns.values()
            if not (column.is_generated and column.name.startswith("efface_key_"))
        ]
        # A driver cannot represent every date, such as PostgreSQL's `infinity`.
        outputs = [
            dialect.build_field(field)
            if field.kind in ("boolean", "number", "json")
            else dialect.build_output(field)
            for field in fields
        ]
        outputs += [label.element for label in select_node_rows(dialect, node).selected_columns]
        query = select_outputs(dialect, node.table, outputs)
        condition = or_(false(), *iter_conditions(resolution, node, rows))
        own_keys = _get_own_keys(resolution, node)
        for combined_row in session.read_rows(query.where(condition)):
            data = dict(zip(list_names(fields), combined_row, strict=False))
            row = combined_row[len(fields) :]
            is_shared = row in joint_rows[node] or row not in own_rows
            for key, own_values in own_keys.items():
                value = tuple(data[name] for name in key.columns)
                is_shared |= None not in value and value not in own_values
            yield ExportedEntry(node.plan.name, data, is_shared)


def _get_own_keys(resolution: Resolution, node: Node) -> dict[ForeignKey, set[Row]]:
    """Return the people's values for each foreign key from `node` to a table of people."""
    if any(lookup.is_identity for lookup in node.lookups):
        return {}  # A person's own row is theirs, whoever invited them.
    return {
        key: set(
            map(
                parent.create_getter(get_fields(parent.table, key.referred_columns)),
                resolution.rows[parent],
            )
        )
        for key in node.table.foreign_keys
        for parent in resolution.graph.list_nodes(key.referred_table)
        if any(lookup.is_identity for lookup in parent.lookups)
        and not node.is_joined_by(key, parent)
    }


def iter_stored_ids(session: Session, graph: Graph) -> Iterator[list[TypedId]]:
    dialect = session.dialect
    for node in graph.nodes:
        if not node.lookups:
            continue
        query, is_pending = select_node_rows(dialect, node), _build_pending_test(dialect, node)
        pending_query = query.where(is_pending).execution_options(yield_per=_PAGE_SIZE)
        with session.connection.execute(pending_query) as result:
            for rows in result.partitions():
                yield [typed_id for row in rows for typed_id in _list_ids(node, tuple(row))]
        if node.masks and any(link.is_shareable for item in graph.nodes for link in item.incoming):
            may_be_pending = _build_pending_test(dialect, node, follows_shareable=True)
            query = query.where(build_unmasked_flag(dialect, node) == 0, may_be_pending)
            for page in batched(session.read_rows(query), _PAGE_SIZE, strict=False):
                yield _list_unfinished_ids(session, graph, node, page)


def _list_ids(node: Node, row: Row) -> list[TypedId]:
    return [TypedId(item.id_type, stored) for item in node.lookups if (stored := item.get_id(row))]


def _list_unfinished_ids(
    session: Session, graph: Graph, node: Node, rows: Collection[Row]
) -> list[TypedId]:
    """Return the ids in those of the masked `rows` that lead to a row which is no longer shared."""
    nobody = {store: People({}) for store in graph.plans}
    erased_rows = find_erased_rows(Resolution(session, graph, nobody, {}), node, rows)
    ids = {str(index): frozenset(_list_ids(node, row)) for index, row in enumerate(erased_rows)}
    resolution = resolve_rows(session, graph, nobody | {node.store: People(ids)})
    keys = set[str]().union(
        *(owners for item in graph.nodes for owners in resolution.get_pending_rows(item).values())
    )
    return [typed_id for key in keys for typed_id in ids[key]]


def _build_pending_test(
    dialect: Dialect, node: Node, path: tuple[Node, ...] = (), *, follows_shareable: bool = False
) -> Expression:
    """Return the condition that an erasure would change a row of `node`, or a descendant."""
    if node.plan.action == "delete":
        return true()
    tests = [build_unmasked_flag(dialect, node) == 1] if node.masks else []
    for link in node.outgoing:
        if (link.is_shareable and not follows_shareable) or link.target in (*path, node):
            continue
        kinds = [[field.kind for field in fields] for fields in (link.source_fields, link.fields)]
        build = dialect.build_field if kinds[0] == kinds[1] else dialect.build_text
        children = select_outputs(dialect, link.target.table, list(map(build, link.fields)))
        children = children.where(
            _build_pending_test(
                dialect, link.target, (*path, node), follows_shareable=follows_shareable
            )
        )
        tests.append(tuple_(*map(build, link.source_fields)).in_(children.correlate(None)))
    return or_(false(), *tests)
