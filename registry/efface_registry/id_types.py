"""Id types, which distinguish customer 5 from employee 5.

A subject's name is its normalised id. If neither its form nor the setting `subject_id_type` gives
its type, the name is qualified with that type, and so has another digest.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass

from efface_registry.errors import InvalidInput
from efface_registry.identifiers import ignores_case, qualify_subject, split_subject

ANY_TYPE = "*"
"""The type of a store without an `id_type`: every id that Efface's own records can have."""
FORM_TYPES = frozenset({"email", "uuid"})
ID_TYPE_PATTERN = r"^[a-z][a-z0-9_]{0,39}\Z"
UNDEFINED_TYPE = (
    "its plan matches the id type {}, which is not `subject_id_type`, and which no plan emits and "
    "no other store takes. Correct it, or `emit` it"
)


@dataclass(frozen=True, slots=True)
class StoreTypes:
    """The id types by which a connected store finds a person, and those that it adds."""

    matched: frozenset[str]
    emitted: frozenset[str] = frozenset()

    @property
    def accepted(self) -> frozenset[str]:
        return self.matched | self.emitted


@dataclass(frozen=True, slots=True)
class IdTypes:
    """The id types of one tenant, as they are registered."""

    subject_id_type: str | None
    stores: dict[str, StoreTypes]
    """Every active store that is purged by subject, by name."""

    @property
    def emitters(self) -> list[str]:
        return [name for name, types in self.stores.items() if types.emitted]

    def find_reachable_types(self, names: Iterable[str]) -> set[str]:
        """Return the types of the subjects `names`, and all that the stores can emit from them."""
        reachable = set[str]().union(*map(self.get_types, names))
        for _ in self.stores:
            for types in self.stores.values():
                if types.accepted & reachable:
                    reachable |= types.emitted
        return self.expand_types(reachable)

    def expand_types(self, id_types: Set[str]) -> set[str]:
        """Return `id_types`, with ANY_TYPE if a store without an `id_type` accepts one of them."""
        return (
            {*id_types, ANY_TYPE} if id_types & {*FORM_TYPES, self.subject_id_type} else {*id_types}
        )

    def are_typed(self, names: Iterable[str]) -> bool:
        """Return whether each of `names` has a type that its caller or the settings named."""
        return all(get_named_types(self.get_types(name)) for name in names)

    def is_for_other_type(self, store: str, names: Collection[str]) -> bool:
        """Return whether `store` has a named type, and none of the typed `names` leads to it.

        A store of employees is not asked about customer 5. A store that knows only addresses may
        hold anyone.
        """
        accepted = self.stores[store].accepted
        return (
            bool(names and get_named_types(accepted))
            and self.are_typed(names)
            and not accepted & self.find_reachable_types(names)
        )

    def find_undefined_types(self, store: str) -> Set[str]:
        """Return the named types that `store` matches, and that no setting, emitter or other store
        has. In a plan, such a type is probably mistyped."""
        defined = self.stores[store].emitted.union(
            *(types.accepted for name, types in self.stores.items() if name != store)
        )
        return get_named_types(self.stores[store].matched) - defined - {self.subject_id_type}

    def needs_emitted_ids(self, store: str) -> bool:
        """Return whether `store` accepts a type that any store emits."""
        emitted = set[str]().union(*(types.emitted for types in self.stores.values()))
        return bool(self.stores[store].accepted & self.expand_types(emitted))

    def list_names(self) -> list[str]:
        """Return the id types that a call can name, sorted."""
        known = FORM_TYPES.union(*(types.accepted for types in self.stores.values()))
        return sorted((known | {self.subject_id_type or ANY_TYPE}) - {ANY_TYPE})

    def check_type(self, id_type: object) -> str:
        """Return `id_type`, or raise InvalidInput if no store or setting has it."""
        names = self.list_names()
        if isinstance(id_type, str) and id_type in names:
            return id_type
        # The message omits `id_type`, which may be a person's id in the wrong argument.
        similar = difflib.get_close_matches(str(id_type)[:100], names, 1)
        hint = f". Did you mean {similar[0]}?" if similar else ""
        raise InvalidInput(f"id_type must be one of {', '.join(names)}{hint}")

    def get_name(self, id_type: str, value: str) -> str:
        """Return the subject's name for the normalised `value` of the type `id_type`."""
        if id_type in (ANY_TYPE, get_form_type(value) or self.subject_id_type):
            return value
        return qualify_subject(id_type, value)

    def get_types(self, name: str) -> set[str]:
        """Return every type that the subject `name` has."""
        named_type, value = split_subject(name)
        form_type = get_form_type(value)
        if named_type and not form_type:
            return {named_type}
        return {ANY_TYPE, *filter(None, (named_type, form_type or self.subject_id_type))}


def get_named_types(id_types: Set[str]) -> Set[str]:
    """Return those of `id_types` that an id cannot have by its form alone."""
    return id_types - FORM_TYPES - {ANY_TYPE}


def get_form_type(value: str) -> str | None:
    """Return `email` or `uuid` if the normalised `value` has that form."""
    if not ignores_case(value):
        return None
    return "email" if "@" in value else "uuid"


def is_valid_type(id_type: str) -> bool:
    return re.match(ID_TYPE_PATTERN, id_type) is not None
