"""Plans bound to a catalogue: one node for each table that can hold a person's rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter

from efface_stores.sql.catalog import Catalog, ForeignKey, Table
from efface_stores.sql.fields import Field, Mask, Row, find_field, format_id
from efface_stores.sql.plan import Join, Match, Plan, PlanError, TablePlan

type Fields = tuple[Field, ...]


@dataclass(frozen=True, eq=False)
class Lookup:
    """A field that holds ids of `id_type`."""

    node: Node
    field: Field
    id_type: str
    is_match: bool
    """False if it is only emitted. It then finds a row only if no other row has the same id."""
    is_identity: bool
    """Whether its value always identifies the row's own person, and so may be followed."""

    def get_id(self, row: Row) -> str | None:
        """Return the id that `row` stores, unless it is NULL, empty or a mask's placeholder."""
        if (value := row[self._index]) is None or value == "":
            return None
        stored = value if type(value) is str else format_id(value)
        return None if self._mask and self._mask.is_placeholder(stored) else stored

    @cached_property
    def _index(self) -> int:
        return self.node.fields.index(self.field)

    @cached_property
    def _mask(self) -> Mask | None:
        return next((mask for mask in self.node.masks if mask.field.name == self.field.name), None)


@dataclass(frozen=True, eq=False)
class Link:
    """A join from the rows of `source` to those of `target`."""

    source: Node
    source_fields: Fields
    target: Node
    fields: Fields
    is_to_parent: bool
    """Whether the source refers to the target, as a customer does to an address."""
    is_shareable: bool
    """Whether another person's rows can lead to the same target rows."""
    has_foreign_key: bool

    @cached_property
    def has_constant_mask(self) -> bool:
        """Whether a masked source row has a constant in place of its join value."""
        return any(
            mask.field in self.source_fields and mask.value is not None and not mask.template
            for mask in self.source.masks
        )

    @property
    def is_text(self) -> bool:
        return [field.kind for field in (*self.source_fields, *self.fields)] == ["text", "text"]


@dataclass(eq=False)
class Node:
    """A row of a node is the values of `fields`, then for a mask whether it is still unmasked."""

    store: str
    plan: TablePlan
    table: Table
    is_implied: bool = False
    """True for a table outside a partial plan, whose rows the schema's own cascade deletes."""
    lookups: list[Lookup] = field(default_factory=list)
    incoming: list[Link] = field(default_factory=list)
    outgoing: list[Link] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    key: Fields = ()
    """The primary key, if the values that found a row are not enough to find it again."""

    @property
    def is_changed(self) -> bool:
        return self.plan.action in ("delete", "mask")

    def is_pending(self, row: Row) -> bool:
        """Return whether an erasure would change `row`."""
        return bool(row[-1]) if self.masks else self.is_changed

    def is_erased(self, row: Row) -> bool:
        """Return whether an earlier erasure evidently masked `row`."""
        return any(mask.is_distinctive for mask in self.masks) and not row[-1]

    def add_fields(self, fields: Iterable[Field]) -> None:
        self.fields = list(dict.fromkeys((*self.fields, *fields)))

    def create_getter(self, fields: Sequence[Field]) -> Callable[[Row], Row]:
        first, *others = map(self.fields.index, fields)
        return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

    def masks_any(self, column_names: Iterable[str]) -> bool:
        return not {mask.field.name for mask in self.masks}.isdisjoint(column_names)

    def is_joined_by(self, key: ForeignKey, parent: Node) -> bool:
        """Return whether every row that refers to a row of `parent` by `key` is in this node."""
        pairs = set(zip(key.columns, key.referred_columns, strict=True))
        return any(
            link.source is parent and not link.is_shareable and _list_pairs(link) == pairs
            for link in self.incoming
        )


def _list_pairs(link: Link) -> set[tuple[str, str]]:
    return set(zip(list_names(link.fields), list_names(link.source_fields), strict=True))


def list_names(fields: Iterable[Field]) -> tuple[str, ...]:
    return tuple(field.name for field in fields)


def get_fields(table: Table, column_names: Iterable[str]) -> Fields:
    return tuple(Field(table.columns[name]) for name in column_names)


class Graph:
    """The plans of the stores that share one database. Raises PlanError if one does not fit."""

    def __init__(self, plans: Mapping[str, Plan], catalog: Catalog) -> None:
        self.plans, self.catalog = plans, catalog
        self.is_complete = any(plan.is_complete for plan in plans.values())
        self.nodes: list[Node] = []
        self.table_plans: dict[str, list[TablePlan]] = {}
        for store, plan in plans.items():
            self._add_plan(store, plan)
        if not self.is_complete:
            self._add_implied_nodes()
        self.cyclic_keys: list[ForeignKey] = []
        """The foreign keys that the order of `nodes`, which is children first, cannot satisfy."""
        self._sort_nodes()
        self.has_triggers = any(node.table.triggers for node in self.nodes)
        for node in self.nodes:
            for key in catalog.list_references(node.table):
                node.add_fields(get_fields(node.table, key.referred_columns))
            if node.lookups or len(node.incoming) > 1 or self.has_triggers or self.cyclic_keys:
                node.key = get_fields(node.table, node.table.primary_key)
                node.add_fields(node.key)

    def list_nodes(self, table_name: str) -> list[Node]:
        return [
            node for node in self.nodes if table_name in (node.table.name, node.table.partition_of)
        ]

    def list_detached_columns(self, key: ForeignKey) -> list[str]:
        plans = self.table_plans.get(key.table, ())
        return [name for name in key.columns if any(name in plan.detach for plan in plans)]

    def list_cascade_keys(self, table: Table) -> list[ForeignKey]:
        """Return the foreign keys by which a change of `table` changes other rows, transitively."""
        keys: list[ForeignKey] = []
        tables = [table]
        while tables:
            for key in self.catalog.list_references(tables.pop()):
                if key not in keys and {key.on_delete, key.on_update} - {"NO ACTION", "RESTRICT"}:
                    keys.append(key)
                    tables += [self.catalog.tables[key.table]] * (key.on_delete == "CASCADE")
        return keys

    def _add_plan(self, store: str, plan: Plan) -> None:
        nodes = {}
        for table_plan in plan.tables:
            table = self.catalog.find_table(table_plan.name)
            if table is None:
                if table_plan.action == "ignore":
                    continue
                raise PlanError(f"there is no such table: {table_plan.name}")
            self.table_plans.setdefault(table.name, []).append(table_plan)
            for name in table_plan.detach:
                _require_field(table, name)
            if table_plan.action != "ignore":
                nodes[table_plan.name] = self._create_node(store, table_plan, table)
        for node in nodes.values():
            for join in node.plan.joins:
                _link_nodes(nodes[join.source_table], node, join)
        self.nodes += nodes.values()

    def _create_node(self, store: str, plan: TablePlan, table: Table) -> Node:
        node = Node(store, plan, table)
        values = {**plan.set_values, **dict.fromkeys(plan.set_null)}
        node.masks = [Mask(_require_field(table, name), value) for name, value in values.items()]
        for match in dict.fromkeys((*plan.matches, *plan.emits)):
            is_identity = match in plan.identities
            id_field = self._get_id_field(table, match)
            node.lookups.append(
                Lookup(node, id_field, match.id_type, match in plan.matches, is_identity)
            )
            node.add_fields([id_field])
        return node

    def _get_id_field(self, table: Table, match: Match) -> Field:
        id_field = replace(_require_field(table, match.column), extract=match.extract)
        if id_field.kind in ("integer", "text", "uuid"):
            return id_field
        if id_field.kind == "binary" and id_field.column.max_length == 16:
            return id_field
        if self.catalog.dialect == "sqlite" and id_field.kind == "other":
            return replace(id_field, as_text=True)
        raise PlanError(
            f"{table.name}.{match.column} is of type {id_field.column.type}: "
            "an id must be text, an integer, a uuid or a JSON member"
        )

    def _add_implied_nodes(self) -> None:
        """Follow the cascades that lead back to a planned table, so that they can be checked."""
        planned_names = set(self.table_plans)
        for parent in self.nodes:  # The list grows.
            for key in self.catalog.list_references(parent.table):
                table = self.catalog.tables[key.table]
                if (
                    parent.plan.action != "delete"
                    or key.on_delete != "CASCADE"
                    or key.table in planned_names
                    or planned_names.isdisjoint(k.table for k in self.list_cascade_keys(table))
                ):
                    continue
                if not self.list_nodes(key.table):
                    plan = TablePlan(key.table, "delete")
                    self.nodes.append(Node(parent.store, plan, table, is_implied=True))
                join = Join(key.columns, parent.table.name, key.referred_columns, exclusive=True)
                _link_nodes(parent, self.list_nodes(key.table)[0], join)

    def _sort_nodes(self) -> None:
        """Order children first. A cycle is broken at keys that can be deferred or set to NULL."""
        remaining, self.nodes = self.nodes, []

        def list_blockers(node: Node) -> list[ForeignKey]:
            names = {other.table.name for other in remaining if other.is_changed}
            keys = self.catalog.list_references(node.table)
            return [key for key in keys if key.table in names and node.is_changed]

        def get_cost(node: Node) -> tuple[int, int]:
            keys = [key for key in list_blockers(node) if key.table != node.table.name]
            if node.plan.action != "delete":
                return 0, len(keys)
            return sum(not self.is_breakable(key) for key in keys), len(keys)

        while remaining:
            ready = [node for node in remaining if get_cost(node) == (0, 0)]
            for node in ready or [min(remaining, key=get_cost)]:
                if node.plan.action == "delete":
                    self.cyclic_keys += list_blockers(node)
                remaining.remove(node)
                self.nodes.append(node)

    def is_breakable(self, key: ForeignKey) -> bool:
        columns = self.catalog.tables[key.table].columns
        return key.is_deferrable or any(columns[name].is_nullable for name in key.columns)


def _require_field(table: Table, name: str) -> Field:
    if (found_field := find_field(table, name)) is None:
        raise PlanError(f"{table.name} has no such column: {name}")
    return found_field


def _has_key(child: Table, columns: Sequence[str], parent: Table) -> bool:
    return any(
        set(key.columns) == set(columns) and key.referred_table == parent.name
        for key in child.foreign_keys
    )


def _link_nodes(source: Node, target: Node, join: Join) -> None:
    source_fields = tuple(_require_field(source.table, name) for name in join.source_columns)
    fields = tuple(_require_field(target.table, name) for name in join.columns)
    is_source_unique = source.table.is_unique(join.source_columns)
    has_key_to_source = _has_key(target.table, join.columns, source.table)
    has_key_to_target = _has_key(source.table, join.source_columns, target.table)
    is_to_parent = not has_key_to_source and (
        has_key_to_target or (target.table.is_unique(join.columns) and not is_source_unique)
    )
    is_shareable = not join.exclusive and (is_to_parent or not is_source_unique)
    has_key = has_key_to_source or has_key_to_target
    link = Link(source, source_fields, target, fields, is_to_parent, is_shareable, has_key)
    source.outgoing.append(link)
    target.incoming.append(link)
    source.add_fields(source_fields)
    target.add_fields(fields)
