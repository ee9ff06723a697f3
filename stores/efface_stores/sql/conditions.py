"""The SQL conditions that select the rows of a resolution."""

from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter

from sqlalchemy import and_, false, or_

from efface_stores.sql.dialect import Dialect
from efface_stores.sql.fields import Expression, Row
from efface_stores.sql.graph import Fields, Node
from efface_stores.sql.resolution import Resolution
from efface_stores.sql.statements import iter_memberships


def iter_conditions(
    resolution: Resolution, node: Node, rows: Collection[Row], *, checks_owner: bool = False
) -> Iterator[Expression]:
    """Yield conditions that together select exactly `rows`.

    With `checks_owner`, they omit a row that no longer has an id or join value that found one.
    """
    dialect = resolution.session.dialect
    keys = set(map(node.create_getter(node.key), rows)) if node.key else set()
    if not keys or any(None in key for key in keys):  # SQLite allows NULL in a primary key.
        for fields, values, is_bytewise in _iter_routes(resolution, node, rows):
            for condition in iter_memberships(dialect, fields, values):
                if is_bytewise:
                    yield and_(condition, *_iter_tests(dialect, fields, values, is_bytewise))
                else:
                    yield condition
    elif checks_owner:
        routes = _iter_routes(resolution, node, rows)
        is_owned = or_(
            false(), *(test for route in routes for test in _iter_tests(dialect, *route))
        )
        # IS TRUE keeps the planner on the primary key.
        for condition in iter_memberships(dialect, node.key, keys):
            yield and_(condition, is_owned.self_group().is_(True))
    else:
        yield from iter_memberships(dialect, node.key, keys)


def _iter_routes(
    resolution: Resolution, node: Node, rows: Collection[Row]
) -> Iterator[tuple[Fields, set[Row], bool]]:
    """Yield the fields and values that found `rows`, and whether a collation must not apply."""
    for link in node.incoming:
        link_rows: Iterable[Row] = rows
        if node.lookups or len(node.incoming) > 1:  # Another route may have found some rows.
            link_rows = filter(rows.__contains__, map(itemgetter(1), resolution.link_rows[link]))
        if values := set(map(node.create_getter(link.fields), link_rows)):
            yield link.fields, values, link in resolution.bytewise_links
    for lookup in node.lookups:
        fields, lookup_rows = (lookup.field,), resolution.lookup_rows[lookup].intersection(rows)
        if ids := set(map(node.create_getter(fields), lookup_rows)):
            yield fields, ids, lookup.field.kind == "text"


def _iter_tests(
    dialect: Dialect, fields: Fields, values: Collection[Row], is_bytewise: bool
) -> Iterable[Expression]:
    if is_bytewise:
        return [dialect.build_bytewise_membership(fields[0], [text for (text,) in values])]
    return iter_memberships(dialect, fields, values)
