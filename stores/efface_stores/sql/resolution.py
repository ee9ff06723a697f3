"""Finding all rows and ids of a set of people, without changing anything."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import compress
from operator import itemgetter

from efface_stores.people import People
from efface_stores.protocol import Selection
from efface_stores.sql.catalog import Table
from efface_stores.sql.database import Session
from efface_stores.sql.fields import Row
from efface_stores.sql.graph import Fields, Graph, Link, Lookup, Node
from efface_stores.sql.statements import iter_memberships, select_node_rows, select_outputs

type Owners = frozenset[str]
"""The keys of the people to whom a row or value belongs."""
type OwnersByRow = dict[Row, Owners]
type IdSpace = tuple[str, str]
"""A store's name and an id type."""


def merge_owners[K](target: dict[K, Owners], additions: Mapping[K, Owners]) -> dict[K, Owners]:
    """Add `additions` to `target`, and return the entries of `target` that changed."""
    if target.keys().isdisjoint(additions):
        target.update(additions)
        return dict(additions)
    changed = {}
    for key, owners in additions.items():
        previous = target.get(key)
        if previous is None or not owners <= previous:
            target[key] = changed[key] = owners if previous is None else owners | previous
    return changed


def add_owners[K](target: dict[K, Owners], key: K, owners: Owners) -> None:
    if (previous := target.setdefault(key, owners)) is not owners:
        target[key] = previous | owners


class Resolution:
    """One pass over the graph, from the people's ids to a fixed point."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        people: Mapping[str, People],
        blocked: Mapping[Link, Collection[Row]],
    ) -> None:
        self.session, self.graph, self.people, self.blocked = session, graph, people, blocked
        self.rows: dict[Node, OwnersByRow] = {node: {} for node in graph.nodes}
        self.shared_rows: dict[Node, OwnersByRow] = {node: {} for node in graph.nodes}
        self.duplicate_counts: dict[Node, dict[Row, int]] = {node: {} for node in graph.nodes}
        """For a row that stands for several rows of its table: their number, less one."""
        self.ids = defaultdict[IdSpace, dict[str, Owners]](dict)
        self.link_values = defaultdict[Link, OwnersByRow](dict)
        self.link_rows = defaultdict[Link, list[tuple[Row, Row, int]]](list)
        """The (source value, row, count) results of each link."""
        self.bytewise_links: set[Link] = set()
        """The links whose target's collation also matches another source row's value."""
        self.lookup_rows = defaultdict[Lookup, set[Row]](set)
        self.ambiguous: dict[str, Lookup] = {}
        """People with an id that several rows hold in a column that is only emitted."""
        self.collects_ids = False
        """Whether to establish emitted ids that no other table of the graph needs."""
        self._unmasked_rows: dict[Node, OwnersByRow] = {}
        self._selections: dict[tuple[str, frozenset[str]], Selection] = {}
        self._pending_ids = defaultdict[Lookup, dict[str, Owners]](dict)
        self._pending_values = defaultdict[Link, OwnersByRow](dict)
        self._candidates = defaultdict[Lookup, dict[str, Owners]](dict)
        self._lookups = defaultdict[IdSpace, list[Lookup]](list)
        for node in graph.nodes:
            for lookup in node.lookups:
                self._lookups[node.store, lookup.id_type].append(lookup)

    def add_ids(
        self, space: IdSpace, ids: Mapping[str, Owners], origin: Lookup | None = None
    ) -> None:
        changed = merge_owners(self.ids[space], ids)
        for lookup in self._lookups[space]:
            if changed and lookup is not origin:
                merge_owners(self._pending_ids[lookup], changed)

    def add_previous(self, previous: Resolution) -> None:
        """Start from every id, join value and primary key of `previous`, to read a change back."""
        for space, ids in previous.ids.items():
            self.add_ids(space, ids)
        for link, values in previous.link_values.items():
            self._add_link_values(link, values)
        for node in self.graph.nodes:
            if node.key and node.is_changed:
                keys = previous.get_values(node, node.key, previous.get_pending_rows(node))
                self._add_rows(node, self._find_owned_rows(node, node.key, keys)[0])

    def has_pending_rows(self) -> bool:
        """Read every changed table back: by id, by join value and by primary key."""
        session, dialect = self.session, self.session.dialect
        for node in self.graph.nodes:
            if not node.is_changed:
                continue
            for lookup in node.lookups:
                ids = self.ids[node.store, lookup.id_type]
                if ids and self.match_ids(lookup, ids, is_pending_only=True):
                    return True
            searches: list[tuple[Fields, Collection[Row]]] = []
            for link in node.incoming:
                values, blocked = self.link_values[link], self.blocked.get(link)
                searches.append((link.fields, values.keys() - blocked if blocked else values))
            if node.key:
                searches.append((node.key, set(map(node.create_getter(node.key), self.rows[node]))))
            query = select_node_rows(dialect, node, is_pending_only=True)
            for fields, keys in searches:
                if session.find_rows(query, fields, keys, node.create_getter(fields)):
                    return True
        return False

    def run(self) -> None:
        while True:
            if self._pending_ids:
                self._follow_ids(*self._pending_ids.popitem())
            elif self._pending_values:
                link = next(iter(self._pending_values))
                self._follow_link(link, self._pending_values.pop(link))
            elif not self._accept_candidates():
                return

    def has_same_rows(self, other: Resolution) -> bool:
        return (self.rows, self.duplicate_counts) == (other.rows, other.duplicate_counts)

    def get_pending_rows(self, node: Node) -> OwnersByRow:
        """Return the rows of `node` that an erasure has yet to change."""
        rows = self.rows[node]
        if not node.masks:
            return rows if node.is_changed else {}
        if node not in self._unmasked_rows:
            self._unmasked_rows[node] = dict(compress(rows.items(), map(itemgetter(-1), rows)))
        return self._unmasked_rows[node]

    def count_rows(self, node: Node, rows: Collection[Row]) -> int:
        """Return the number of rows in the table that `rows` stand for."""
        duplicate_counts = self.duplicate_counts[node].items()
        return len(rows) + sum(row_count for row, row_count in duplicate_counts if row in rows)

    def get_values(self, node: Node, fields: Fields, rows: OwnersByRow) -> OwnersByRow:
        """Return the owners of each value without a NULL that `rows` have in `fields`."""
        values = dict(zip(map(node.create_getter(fields), rows), rows.values(), strict=True))
        if len(values) < len(rows):
            get_value = node.create_getter(fields)
            for row, owners in rows.items():
                add_owners(values, get_value(row), owners)
        if len(fields) == 1:
            values.pop((None,), None)
            return values
        return {value: owners for value, owners in values.items() if None not in value}

    def find_node_rows(
        self, node: Node, fields: Fields, values: Collection[Row]
    ) -> list[tuple[Row, Row, int]]:
        query = select_node_rows(self.session.dialect, node)
        return self.session.find_rows(query, fields, values, node.create_getter(fields))

    def find_referrers(
        self, table: Table, fields: Fields, values: Collection[Row]
    ) -> list[tuple[Row, Node | None, Row | None, int]]:
        """Return (value, node, row, count) for the rows of `table` that have one of `values`.

        `row` is in the form of `node`, which is None if the table has no node.
        """
        session, nodes = self.session, self.graph.list_nodes(table.name)
        outputs = list(map(session.dialect.build_output, fields))
        if not nodes:
            query = select_outputs(session.dialect, table, outputs)
            results = session.find_rows(query, fields, values, tuple)
            return [(value, None, None, row_count) for value, _, row_count in results]
        queries = [select_node_rows(session.dialect, node) for node in nodes]
        outputs += [label.element for query in queries for label in query.selected_columns]
        query = select_outputs(session.dialect, table, outputs)
        get_value = itemgetter(slice(len(fields)))
        referrers: list[tuple[Row, Node | None, Row | None, int]] = []
        for value, combined_row, row_count in session.find_rows(query, fields, values, get_value):
            start, choices = len(fields), []
            for node in nodes:
                end = start + len(node.fields) + bool(node.masks)
                choices.append((node, combined_row[start:end]))
                start = end
            node, row = max(
                choices,
                key=lambda pair: (pair[1] in self.rows[pair[0]], pair[0].plan.action == "delete"),
            )
            referrers.append((value, node, row, row_count))
        return referrers

    def match_ids(
        self, lookup: Lookup, ids: Collection[str], *, is_pending_only: bool = False
    ) -> dict[str, dict[Row, int]]:
        """Return the rows that hold each of `ids` in the field of `lookup`."""
        session, node, field = self.session, lookup.node, lookup.field
        query = select_node_rows(session.dialect, node, is_pending_only=is_pending_only)
        matches = defaultdict[str, dict[Row, int]](dict)
        if field.kind != "text":
            keys, get_key = [(id,) for id in ids], node.create_getter([field])
            for (id,), row, row_count in session.find_rows(query, (field,), keys, get_key):
                if lookup.get_id(row) is not None:
                    matches[id][row] = row_count
            return matches
        if (selection := self._selections.get(cache_key := (node.store, frozenset(ids)))) is None:
            selection = self.people[node.store].create_selection(cache_key[1])
            self._selections[cache_key] = selection
        if selection.exact:
            values = session.convert_values((field,), [(text,) for text in selection.spellings])
            conditions = list(iter_memberships(session.dialect, (field,), values or ()))
        else:
            lowered = [text.lower() for text in selection.spellings if text.isascii()]
            conditions = session.dialect.build_candidate_conditions(node.table, field, lowered)
        for condition in conditions:
            for row, row_count in Counter(session.read_rows(query.where(condition))).items():
                if (stored := lookup.get_id(row)) and (id := selection.match(stored)):
                    matches[id][row] = row_count
        return matches

    def _follow_ids(self, lookup: Lookup, ids: Mapping[str, Owners]) -> None:
        rows: OwnersByRow = {}
        for id, holders in self.match_ids(lookup, ids).items():
            if not lookup.is_match and sum(holders.values()) > 1:
                if any(map(lookup.node.is_pending, holders)):
                    self.ambiguous |= dict.fromkeys(ids[id], lookup)
                continue
            for row, row_count in holders.items():
                add_owners(rows, row, ids[id])
                if row_count > 1:
                    self.duplicate_counts[lookup.node][row] = row_count - 1
        self.lookup_rows[lookup].update(rows)
        self._add_rows(lookup.node, rows, lookup)

    def _find_owned_rows(
        self, node: Node, fields: Fields, values: OwnersByRow, link: Link | None = None
    ) -> tuple[OwnersByRow, list[tuple[Row, Row, int]]]:
        results = self.find_node_rows(node, fields, values)
        if link and link.is_text and not link.is_shareable:
            results = self._drop_other_spellings(link, results)
        rows = {row: values[value] for value, row, _ in results}
        if len(rows) < len(results):
            for value, row, _ in results:
                add_owners(rows, row, values[value])
        self.duplicate_counts[node] |= {row: count - 1 for _, row, count in results if count > 1}
        return rows, results

    def _follow_link(self, link: Link, values: OwnersByRow) -> None:
        node = link.target
        if blocked := self.blocked.get(link):
            shared_values = {value: values.pop(value) for value in values.keys() & blocked}
            shared_rows, results = self._find_owned_rows(node, link.fields, shared_values)
            merge_owners(self.shared_rows[node], shared_rows)
            self.link_rows[link] += results
        rows, results = self._find_owned_rows(node, link.fields, values, link)
        self.link_rows[link] += results
        self._add_rows(node, rows)

    def _drop_other_spellings(
        self, link: Link, results: list[tuple[Row, Row, int]]
    ) -> list[tuple[Row, Row, int]]:
        """Drop the rows that only a collation matched, if another source row has their value."""
        get_value = link.target.create_getter(link.fields)
        get_source_value = link.source.create_getter(link.source_fields)
        spellings = {get_value(row) for value, row, _ in results if get_value(row) != value}
        taken_values = {
            value
            for value, row, _ in self.find_node_rows(link.source, link.source_fields, spellings)
            if get_source_value(row) == value
        }
        if not taken_values:
            return results
        self.bytewise_links.add(link)
        return [
            (value, row, row_count)
            for value, row, row_count in results
            if get_value(row) == value or get_value(row) not in taken_values
        ]

    def _add_link_values(self, link: Link, values: OwnersByRow) -> None:
        if changed := merge_owners(self.link_values[link], values):
            merge_owners(self._pending_values[link], changed)

    def _add_rows(self, node: Node, rows: OwnersByRow, origin: Lookup | None = None) -> None:
        if not (changed := merge_owners(self.rows[node], rows)):
            return
        self._unmasked_rows.pop(node, None)
        values_by_fields: dict[Fields, OwnersByRow] = {}
        for link in node.outgoing:
            if (fields := link.source_fields) not in values_by_fields:
                values_by_fields[fields] = self.get_values(node, fields, changed)
            values = values_by_fields[fields]
            if link.has_constant_mask:  # The constant is not the person's value.
                unmasked_rows = {row: owners for row, owners in changed.items() if row[-1]}
                values = self.get_values(node, fields, unmasked_rows)
            if ("",) in values and not link.has_foreign_key:  # Frameworks store '' for no value.
                values = {value: owners for value, owners in values.items() if value != ("",)}
            self._add_link_values(link, values)
        for lookup in node.lookups:
            is_needed = self.collects_ids or len(self._lookups[node.store, lookup.id_type]) > 1
            if lookup.is_identity and is_needed and lookup is not origin:
                self._add_candidates(lookup, changed)

    def _add_candidates(self, lookup: Lookup, rows: OwnersByRow) -> None:
        normalise = self.people[lookup.node.store].create_selection(frozenset()).normalise
        known = self.ids[lookup.node.store, lookup.id_type]
        for row, owners in rows.items():
            id = lookup.get_id(row)
            if id and normalise and lookup.field.kind == "text":
                id = normalise(id)
            if id and not owners <= known.get(id, frozenset()):
                add_owners(self._candidates[lookup], id, owners)

    def _find_id_owners(self, node: Node, holders: Collection[Row], owners: Owners) -> Owners:
        """Return those of `owners` for whom the id in the rows `holders` is to be followed.

        An id of several people is followed only if none of them stays, or is under a hold.
        """
        rows, people = self.rows[node], self.people[node.store]
        if any(row not in rows and not node.is_erased(row) for row in holders):
            return frozenset()
        if sole_owners := owners.intersection(*(rows[row] for row in holders if row in rows)):
            return sole_owners
        ids = {typed_id for key in owners for typed_id in people.ids[key]}
        return frozenset() if people.find_held(ids) else owners

    def _accept_candidates(self) -> bool:
        """Follow each emitted id that only its owners' rows hold. Return whether there was one."""
        is_any_accepted = False
        for lookup, candidates in self._candidates.items():
            node, accepted = lookup.node, dict(candidates)
            is_unique = lookup.field.kind != "text" and node.table.is_unique([lookup.field.name])
            if candidates and not is_unique:
                for id, holders in self.match_ids(lookup, candidates).items():
                    accepted[id] = self._find_id_owners(node, holders, candidates[id])
                accepted = {id: owners for id, owners in accepted.items() if owners}
            for id in accepted:
                del candidates[id]
            self.add_ids((node.store, lookup.id_type), accepted, lookup)
            is_any_accepted |= bool(accepted)
        return is_any_accepted
