"""Choosing the tables that may hold a person, and the route by which each is reached."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from efface_stores.sql import names
from efface_stores.sql.catalog import Catalog, Column, Table
from efface_stores.sql.references import ID_KINDS, Reference, list_references

_SECOND_PERSON_WORDS = names.ROLE_WORDS | names.COUNTERPARTY_WORDS


@dataclass
class Route:
    """How the person's rows of `table` are found."""

    table: Table
    matches: dict[str, str] = field(default_factory=dict)
    emits: dict[str, str] = field(default_factory=dict)
    owners: list[Reference] = field(default_factory=list)
    """References from this table to the person's rows."""
    referrers: list[Reference] = field(default_factory=list)
    """References from the person's rows to this table, whose rows others may share."""


class Traversal:
    """The routes from `root`, whose `column_name` identifies a person, in order of discovery."""

    def __init__(self, catalog: Catalog, root: Table, column_name: str) -> None:
        self.root = root
        self.tables = {
            name: table
            for name, table in catalog.tables.items()
            if table.needs_decision and table.kind != "materialized view"
        }
        self.outgoing = defaultdict[str, list[Reference]](list)
        self.incoming = defaultdict[str, list[Reference]](list)
        for reference in list_references(self.tables, root):
            self.outgoing[reference.child.name].append(reference)
            self.incoming[reference.parent.name].append(reference)
        root_route = _create_root_route(root, column_name)
        self.routes = {root.name: root_route}
        self._owned = {root.name}
        """The tables whose children are followed."""

        self._add_same_person_tables()
        self._add_children(lambda reference: reference.words.isdisjoint(names.AUTHOR_WORDS))
        # Other people's rows depend on these too, as on a product that the person once created.
        self.shared_names = self._find_ancestors()
        self._add_children(lambda reference: reference.child.name not in self.shared_names)
        self._add_matches()
        self._add_children(lambda reference: reference.child.name not in self.shared_names)
        self._add_alternative_owners()
        self._add_details()

    def _add_same_person_tables(self) -> None:
        """Follow one-to-one references to another table of people, such as customer to user."""
        for reference in self.outgoing[self.root.name]:
            parent = reference.parent
            nouns = {names.get_noun(parent)} & (names.PERSON_NOUNS - names.STAFF_NOUNS)
            is_one_to_one = self.root.is_unique(reference.columns)
            if nouns & reference.words and is_one_to_one and parent is not self.root:
                self.routes[parent.name] = Route(parent, referrers=[reference])
                self._owned.add(parent.name)

    def _is_ownership(self, reference: Reference) -> bool:
        """Return whether a row belongs to the owner of the row to which `reference` leads."""
        child, parent, words = reference.child, reference.parent, reference.words
        if child is parent or child is self.root or parent.name not in self._owned:
            return False
        if words & names.ROLE_WORDS and not words & names.AUTHOR_WORDS:
            return False
        noun, parent_noun = names.get_noun(child), names.get_noun(parent)
        others = [other for other in self.outgoing[child.name] if other is not reference]
        if parent_noun in names.STAFF_NOUNS and not child.is_unique(reference.columns):
            owners = [other.parent for other in others if other.words.isdisjoint(names.ROLE_WORDS)]
            if {noun, *map(names.get_noun, owners)} & (names.PERSON_NOUNS - names.STAFF_NOUNS):
                return False  # A customer's rental is not the clerk's.
        if noun in names.PERSON_NOUNS:
            is_named_after_root = parent is self.root and parent_noun in words
            is_plain = is_named_after_root and words.isdisjoint(names.AUTHOR_WORDS)
            return is_plain or child.is_unique(reference.columns)
        if words & names.COUNTERPARTY_WORDS and any(other.parent is parent for other in others):
            return all(
                column.kind in ("integer", "uuid", "date") for column in child.columns.values()
            )
        return True

    def _add_children(self, is_allowed: Callable[[Reference], bool]) -> None:
        """Add tables breadth first, each by its shortest routes.

        A comment is thus reached by its author, and not by the post that it is under.
        """
        while True:
            owners_by_table = defaultdict[str, list[Reference]](list)
            for name in self.routes:
                for reference in self.incoming[name]:
                    is_new = reference.child.name not in self.routes
                    if is_new and self._is_ownership(reference) and is_allowed(reference):
                        owners_by_table[reference.child.name].append(reference)
            # A table with an author column waits for the pass that follows that column.
            additions = {
                name: _choose_owners(owners, self.root)
                for name, owners in owners_by_table.items()
                if all(map(is_allowed, direct := self._list_direct_owners(name)))
                or any(owner in direct for owner in owners)
                or names.get_noun(self.tables[name]) not in names.CONTRIBUTION_NOUNS
            }
            if not additions:
                return
            for name, owners in additions.items():
                self.routes[name] = Route(self.tables[name], owners=owners)
                self._owned.add(name)

    def _list_direct_owners(self, name: str) -> list[Reference]:
        references = self.outgoing[name]
        return [
            item for item in references if item.parent is self.root and self._is_ownership(item)
        ]

    def _find_ancestors(self) -> set[str]:
        ancestors, pending = set[str](), list(self.routes)
        while pending:
            for reference in self.outgoing[pending.pop()]:
                if (name := reference.parent.name) not in ancestors:
                    ancestors.add(name)
                    pending.append(name)
        # People contribute to each other's posts, but a post still has one author.
        return {
            name
            for name in ancestors - self.routes.keys()
            if names.get_noun(self.tables[name]) not in names.CONTRIBUTION_NOUNS
        }

    def _find_id_type(self, column: Column) -> str | None:
        """Return the type of the root's id that `column` holds, if its name suggests one."""
        root_route = self.routes[self.root.name]
        if names.is_email(column):
            return "email" if "email" in root_route.emits.values() else None
        is_generic = column.name.lower() in names.GENERIC_KEY_NAMES or column.name.lower() == "name"
        if column.kind not in ID_KINDS or is_generic or column.name not in root_route.matches:
            return None
        return root_route.matches[column.name]

    def _add_matches(self) -> None:
        for name, table in self.tables.items():
            route = self.routes.get(name)
            excluded_words = names.ROLE_WORDS
            if route:  # Only a row that can lack an owner, such as a guest's order.
                excluded_words = _SECOND_PERSON_WORDS
                owners = [owner for owner in route.owners if owner.parent is self.root]
                if not owners or not all(owner.nullable_columns for owner in owners):
                    continue
            elif name in self.shared_names or names.get_noun(table) in names.PERSON_NOUNS:
                continue
            key_names = {name for item in self.outgoing[name] for name in item.columns}
            matches = {
                column.name: id_type
                for column in table.columns.values()
                if column.name not in key_names
                and (id_type := self._find_id_type(column))
                and excluded_words.isdisjoint(names.split_words(column.name))
            }
            if matches:
                self.routes.setdefault(name, Route(table)).matches = matches
                self._owned.add(name)

    def _add_alternative_owners(self) -> None:
        """Add the longer routes of each table in which the shortest ones can be NULL."""
        for name, route in self.routes.items():
            if not route.owners or not all(owner.nullable_columns for owner in route.owners):
                continue
            if names.get_noun(route.table) not in names.CONTRIBUTION_NOUNS:
                route.owners += [
                    reference
                    for reference in self.outgoing[name]
                    if reference not in route.owners
                    and self._is_ownership(reference)
                    and names.get_noun(reference.parent) not in names.DETAIL_NOUNS
                    and reference.words.isdisjoint(names.AUTHOR_WORDS)
                    and all(
                        item.parent is not route.table
                        for item in self.outgoing[reference.parent.name]
                    )
                ]

    def _add_details(self) -> None:
        """Follow references to tables such as `address`, but not back out to their other users."""
        pending = list(self.routes)
        for name in pending:  # The list grows.
            for reference in self.outgoing[name]:
                parent = reference.parent
                if parent.name in self._owned or parent is reference.child:
                    continue
                if self._is_detail(reference):
                    pending += [parent.name] * (parent.name not in self.routes)
                    self.routes.setdefault(parent.name, Route(parent)).referrers.append(reference)

    def _is_detail(self, reference: Reference) -> bool:
        noun = names.get_noun(reference.parent)
        return noun in names.DETAIL_NOUNS or (
            noun not in names.PERSON_NOUNS
            and reference.child is self.root
            and self.root.is_unique(reference.columns)
            and any(map(names.is_personal, reference.parent.columns.values()))
        )


def _create_root_route(root: Table, column_name: str) -> Route:
    matches = {column_name: names.get_id_type(root, root.columns[column_name])}
    route = Route(root, matches, emits=dict(matches))
    columns = [column for column in root.columns.values() if names.is_email(column)]
    columns = sorted(columns, key=lambda column: len(names.split_words(column.name)))[:1]
    if len(root.primary_key) == 1 and root.columns[root.primary_key[0]].kind in ID_KINDS:
        columns.insert(0, root.columns[root.primary_key[0]])
    for column in columns:
        id_type = names.get_id_type(root, column)
        is_own = _SECOND_PERSON_WORDS.isdisjoint(names.split_words(column.name))
        if is_own and id_type not in route.emits.values():
            route.emits[column.name] = id_type
    return route


def _choose_owners(owners: list[Reference], root: Table) -> list[Reference]:
    """Prefer the root, and then the table that the child is named after, as in order_item."""
    child_words = names.get_singular_words(owners[0].child)
    return (
        [owner for owner in owners if owner.parent is root]
        or [owner for owner in owners if names.get_noun(owner.parent) in child_words[:-1]]
        or owners
    )
