"""A schema's references: its foreign keys, and the id columns that have none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from efface_stores.sql.catalog import Column, ForeignKey, Table
from efface_stores.sql.names import get_singular_words, split_words

ID_KINDS = ("integer", "text", "uuid")


@dataclass(frozen=True, eq=False)
class Reference:
    child: Table
    columns: tuple[str, ...]
    parent: Table
    parent_columns: tuple[str, ...]
    key: ForeignKey | None = None
    """None if only the name of the column suggests the reference."""

    @property
    def words(self) -> set[str]:
        return {word for name in self.columns for word in split_words(name)}

    @property
    def nullable_columns(self) -> list[str]:
        return [name for name in self.columns if self.child.columns[name].is_nullable]

    @property
    def label(self) -> str:
        return f"{self.child.name}.{', '.join(self.columns)}"


def list_references(tables: Mapping[str, Table], root: Table) -> list[Reference]:
    """Return the references among `tables`. An ambiguous column name is taken to mean `root`."""
    parents_by_name = defaultdict[str, list[Table]](list)
    for table in tables.values():
        for name in _list_reference_names(table):
            parents_by_name[name].append(table)
    references = []
    for table in tables.values():
        references += [
            Reference(table, key.columns, tables[key.referred_table], key.referred_columns, key)
            for key in table.foreign_keys
            if key.referred_table in tables and len(key.columns) == len(key.referred_columns)
        ]
        declared_names = {name for key in table.foreign_keys for name in key.columns}
        for column in table.columns.values():
            if column.name in declared_names:
                continue
            if parents := list(_iter_parents(column, parents_by_name)):
                parent = max(
                    parents, key=lambda other: (other.schema == table.schema, other is root)
                )
                if parent is not table or (column.name,) != table.primary_key:
                    references.append(Reference(table, (column.name,), parent, parent.primary_key))
    return references


def _list_reference_names(table: Table) -> set[str]:
    """Return the names, without separators, of a column that would refer to `table`."""
    if len(table.primary_key) != 1:
        return set()
    nouns, key_words = get_singular_words(table), split_words(table.primary_key[0])
    stems = {"".join(nouns), "".join(split_words(table.local_name))}
    if nouns[-1] in ("user", "customer"):  # Frameworks add a prefix, as in auth_user.
        stems.add(nouns[-1])
    names = {stem + suffix for stem in stems for suffix in ("id", "".join(key_words))}
    is_abbreviation = len(key_words) > 1 and nouns[-1].startswith(key_words[0])  # cust_no
    is_named_key = key_words[:-1] == nouns[-1:] and len(nouns) == 1
    is_own_name = (is_abbreviation and key_words[0] != nouns[-1]) or is_named_key
    return names | {"".join(key_words)} if is_own_name else names


def _iter_parents(column: Column, parents_by_name: Mapping[str, list[Table]]) -> Iterator[Table]:
    words = split_words(column.name)
    for start in range(len(words)):
        parents = parents_by_name.get("".join(words[start:]), [])
        for parent in parents:
            key_kind = parent.columns[parent.primary_key[0]].kind
            # A prefixed text column, such as stripe_customer_id, holds another system's id.
            is_same_kind = column.kind == key_kind != "text"
            if is_same_kind or (start == 0 and column.kind in (*ID_KINDS, "other")):
                yield parent
        if parents:
            return
