"""The statements that read and change one node's table."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date, time
from functools import lru_cache
from itertools import batched

from sqlalchemy import (
    Delete,
    Select,
    Update,
    and_,
    case,
    false,
    func,
    literal_column,
    null,
    or_,
    select,
)

from efface_stores.sql.catalog import Table
from efface_stores.sql.database import MAX_STATEMENT_VALUES
from efface_stores.sql.dialect import Dialect, bind
from efface_stores.sql.fields import RANDOM_MARKER, Expression, Field, Mask, Row
from efface_stores.sql.graph import Node


@lru_cache(maxsize=1024)
def select_node_rows(
    dialect: Dialect, node: Node, *, is_pending_only: bool = False
) -> Select[*Row]:
    outputs = list(map(dialect.build_output, node.fields))
    if node.masks:
        outputs.append(build_unmasked_flag(dialect, node))
    query = select_outputs(dialect, node.table, outputs)
    return query.where(outputs[-1] == 1) if is_pending_only and node.masks else query


def select_outputs(dialect: Dialect, table: Table, outputs: Sequence[Expression]) -> Select[*Row]:
    labels = (output.label(f"efface_{index}") for index, output in enumerate(outputs))
    return select(*labels).select_from(dialect.build_table(table))


def build_unmasked_flag(dialect: Dialect, node: Node) -> Expression:
    """Return 1 for a row that the masks of `node` would change, and otherwise 0."""
    is_masked = and_(*(_build_masked_test(dialect, mask) for mask in node.masks))
    return case((is_masked, literal_column("0")), else_=literal_column("1"))


def _get_value(mask: Mask) -> object:
    is_text = mask.field.path or isinstance(mask.value, date | time)
    return str(mask.value) if is_text else mask.value


def _build_masked_test(dialect: Dialect, mask: Mask) -> Expression:
    test: Expression
    if mask.value is None:
        test = false() if mask.field.path else dialect.build_field(mask.field).is_(None)
    elif mask.template:
        test = dialect.build_template_test(mask.field, *mask.template)
    else:
        test = dialect.build_equality(mask.field, _get_value(mask))
    return or_(~dialect.build_member_test(mask.field), test) if mask.field.path else test


def build_assignments(dialect: Dialect, node: Node) -> dict[str, Expression]:
    """Return the masked value of each masked column of `node`."""
    assignments: dict[str, Expression] = {}
    members: dict[str, list[tuple[Field, Expression | None]]] = {}
    for mask in node.masks:
        value: Expression | None = None
        name = mask.field.column.name
        if mask.template and mask.field.kind == "uuid":  # MariaDB validates version and variant.
            parts = ((RANDOM_MARKER, 6, "4"), ("", 3, "8"), ("", 15, ""))
            value = func.concat(*(dialect.build_random_text(*part) for part in parts))
        elif mask.template:
            value = dialect.build_random_text(*mask.template)
        elif mask.value is not None:
            value = bind(_get_value(mask))
        if mask.field.path:
            members.setdefault(name, []).append((mask.field, value))
        elif value is None:
            assignments[name] = null()
        else:
            assignments[name] = dialect.build_assignment(mask.field, value)
    updates = {name: dialect.build_json_update(changes) for name, changes in members.items()}
    return updates | assignments


def build_change(dialect: Dialect, node: Node) -> Delete | Update:
    """Return the DELETE or UPDATE of `node`, to which the caller adds the rows' condition."""
    if not node.masks:
        return dialect.build_table(node.table).delete()
    assignments = build_assignments(dialect, node)
    update = dialect.build_table(node.table, assignments).update().values(assignments)
    return update if node.key else update.where(build_unmasked_flag(dialect, node) == 1)


def build_null_update(dialect: Dialect, table: Table, column_names: Sequence[str]) -> Update:
    update = dialect.build_table(table, column_names).update()
    return update.values(dict.fromkeys(column_names, null()))


def iter_memberships(
    dialect: Dialect, fields: Sequence[Field], values: Collection[Row]
) -> Iterator[Expression]:
    """Yield conditions that together select the rows whose `fields` have one of `values`."""
    for page in batched(values, MAX_STATEMENT_VALUES, strict=False):
        yield dialect.build_membership(fields, page)
