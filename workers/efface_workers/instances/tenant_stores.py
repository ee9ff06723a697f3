"""Questions that span a tenant's connected stores: a person's other ids, and who can be asked."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from efface_registry.config.settings import Settings
from efface_registry.id_types import (
    ANY_TYPE,
    FORM_TYPES,
    UNDEFINED_TYPE,
    get_form_type,
    get_named_types,
)
from efface_registry.identifiers import get_canonical_subject, is_integer_subject, split_subject
from efface_registry.repositories.subjects import SubjectResolver
from efface_stores.people import PersonConnector, TableCounts, TypedId
from efface_stores.protocol import Connector, StoreError
from efface_workers.instances.store_config import (
    AMBIGUOUS_INTEGER_STORES,
    StoreConfig,
    load_store_config,
)
from efface_workers.instances.typed_ids import NamesByPerson, create_people, select_ids
from efface_workers.runtime.logs import describe_error

_MISSING_ID = (
    "it finds people by {kind}, and no such id was given or could be emitted. Emit that id in a "
    "plan, `efface link` it, or check the store by hand and run `efface confirm {store} REQUEST`"
)

type _TypedPeople = Mapping[str, tuple[set[str], set[str]]]
"""Each person's given subject names, and the id types that were emitted or asked for."""


@dataclass(slots=True, repr=False)
class Person:
    """The result of resolving one person."""

    names: set[str]
    """The subjects that a forget covers: those given, and those emitted."""
    emitted_types: dict[str, str] = field(default_factory=dict)
    """The type of each of `names` that was not given."""
    related_names: set[str] = field(default_factory=set)
    """Every id in the person's rows, emitted or not. A hold on any of them protects the person."""
    error: str | None = None
    """Why the result may be incomplete."""

    @property
    def given_names(self) -> set[str]:
        return self.names - self.emitted_types.keys() if self.emitted_types else self.names


class TenantStores:
    """The connectors of one tenant, opened on demand with the settings of this process."""

    def __init__(self, settings: Settings, resolver: SubjectResolver) -> None:
        self._settings, self._base_resolver = settings, resolver
        self._stores: dict[str, tuple[StoreConfig, Connector]] = {}
        self._resolver: SubjectResolver | None = None

    @property
    def resolver(self) -> SubjectResolver:
        """It has the id types that were registered when it was first used after `refresh_types`."""
        self._resolver = self._resolver or self._base_resolver.with_id_types()
        return self._resolver

    def refresh_types(self) -> None:
        self._resolver = None

    def open_store(self, name: str) -> tuple[StoreConfig, Connector]:
        if name not in self._stores:
            self.add_store(load_store_config(self._settings, name))
        return self._stores[name]

    def add_store(self, config: StoreConfig) -> Connector:
        connector: Connector = config.create_store()
        self._stores[config.name] = config, connector
        return connector

    def close(self) -> None:
        for _, connector in self._stores.values():
            connector.close()

    @contextmanager
    def _use_emitter(self, name: str) -> Iterator[tuple[StoreConfig, PersonConnector]]:
        """Raise StoreError, naming the store, for any error of its connector."""
        try:
            config, connector = self.open_store(name)
            if not isinstance(connector, PersonConnector):
                raise StoreError("it no longer emits ids: run `efface up` (or `efface migrate`)")
            yield config, connector
        except Exception as error:  # A connector's library has errors of its own.
            self.close()
            raise StoreError(_describe_failure(name, describe_error(error))) from None

    def resolve_people(self, names: NamesByPerson) -> dict[str, Person]:
        """Ask the emitting stores for each person's other ids, until none adds one."""
        people = {key: Person(set(subjects)) for key, subjects in names.items()}
        pending = {store: set(people) for store in self.resolver.get_id_types().emitters}
        while store := next((name for name, keys in pending.items() if keys), None):
            asked, pending[store] = {key: people[key] for key in pending[store]}, set()
            for key in self._resolve_in_store(store, asked):
                for other_store in pending.keys() - {store}:
                    pending[other_store].add(key)
        return people

    def _resolve_in_store(self, store: str, people: Mapping[str, Person]) -> set[str]:
        """Add the ids that `store` has to `people`, and return the keys of those who gained one."""
        id_types, extended = self.resolver.get_id_types(), set()
        names = {
            key: person.names
            for key, person in people.items()
            if select_ids(id_types, store, person.names)
        }
        if not names:
            return set()
        try:
            with self._use_emitter(store) as (config, connector):
                results = connector.resolve_people(create_people(self.resolver, config, names))
        except StoreError as error:
            for key in names:
                people[key].error = str(error)
            return set()
        for key, ids in results.items():
            person = people[key]
            if isinstance(ids, StoreError):
                person.error = _describe_failure(store, str(ids))
                continue
            for id_type, value in ids:
                if (name := self.resolver.resolve_typed_id(id_type, value)) is None:
                    continue
                person.related_names.add(name)
                if id_type in id_types.stores[store].emitted and name not in person.names:
                    person.names.add(name)
                    person.emitted_types[name] = id_type
                    extended.add(key)
        return extended

    def find_reused_ids(self, people: Mapping[str, Person]) -> set[str]:
        """Return the keys of the `people` who have an emitted integer that is now someone else's.

        That is so if its rows have other ids, none of which is the person's, and are not masked.
        Raises StoreError if an emitting store cannot be asked.
        """
        id_types, reused = self.resolver.get_id_types(), set[str]()
        for store in id_types.emitters:
            owners = {
                f"{key} {index}": (key, name)
                for key, person in people.items()
                for index, (name, id_type) in enumerate(person.emitted_types.items())
                if id_type in id_types.stores[store].emitted and is_integer_subject(name)
            }
            if not owners:
                continue
            with self._use_emitter(store) as (config, connector):
                names = {probe: [name] for probe, (_, name) in owners.items()}
                found = connector.resolve_people(create_people(self.resolver, config, names))
                suspects = {
                    probe: names[probe]
                    for probe, ids in found.items()
                    if self._is_other_person(ids, people[owners[probe][0]])
                }
                if suspects:
                    counts = connector.preview_people(
                        create_people(self.resolver, config, suspects)
                    )
                    reused |= {
                        owners[probe][0]
                        for probe, outcome in counts.items()
                        if isinstance(outcome, StoreError) or count_changed_rows(outcome)
                    }
        return reused

    def _is_other_person(self, ids: frozenset[TypedId] | StoreError, person: Person) -> bool:
        if isinstance(ids, StoreError):
            return True
        names = {self.resolver.resolve_typed_id(*typed_id) for typed_id in ids}
        known, found = map(_get_unique_ids, (person.names, filter(None, names)))
        # An id of a type that the person is not known by is no evidence.
        shared_types = {id_type for id_type, _ in known} & {id_type for id_type, _ in found}
        return bool(shared_types) and not known & found

    def find_type_errors(self, store: str, people: _TypedPeople) -> dict[str, str]:
        """Return why `store` cannot answer, for each of the `people` for whom it cannot.

        It passes on the connector's errors.
        """
        id_types, (config, connector) = self.resolver.get_id_types(), self.open_store(store)
        accepted = id_types.stores[store].accepted
        undefined_types = id_types.find_undefined_types(store) if config.type == "sql" else set()

        @cache
        def find_missing_types(known_types: frozenset[str]) -> Set[str]:
            if isinstance(connector, PersonConnector) and accepted & known_types:
                return connector.find_missing_types(known_types)
            return frozenset() if accepted & known_types else accepted

        errors = self._find_integer_errors(store, people)
        for key, (names, reachable) in people.items():
            known_types = frozenset(reachable.union(*map(id_types.get_types, names)))
            if undefined_types and (unnamed_types := undefined_types - known_types):
                errors[key] = UNDEFINED_TYPE.format(min(unnamed_types))
                continue
            if not (missing := find_missing_types(known_types)):
                continue
            if id_types.is_for_other_type(store, names):
                continue
            if accepted & known_types and id_types.are_typed(names):
                missing -= get_named_types(missing)  # Those tables hold another kind of person.
            if missing:
                kind = " or ".join(sorted(missing)).replace(ANY_TYPE, "an id without a type")
                errors[key] = _MISSING_ID.format(kind=kind, store=store)
        return errors

    def _find_integer_errors(self, store: str, people: _TypedPeople) -> dict[str, str]:
        """As `find_type_errors`, for a store that has integer ids and no `id_type`."""
        id_types = self.resolver.get_id_types()
        if not people or not self._has_untyped_integers(store):
            return {}
        for other_store in id_types.stores.keys() - {store}:
            if self._has_untyped_integers(other_store):
                message = AMBIGUOUS_INTEGER_STORES.format(*sorted((store, other_store)))
                return dict.fromkeys(people, message)
        return {
            key: _MISSING_ID.format(kind="an integer id", store=store)
            for key, (names, reachable) in people.items()
            if id_types.subject_id_type not in reachable - FORM_TYPES
            and not any(ANY_TYPE in id_types.get_types(name) for name in _list_plain_ids(names))
        }

    def _has_untyped_integers(self, store: str) -> bool:
        types = self.resolver.get_id_types().stores[store]
        return ANY_TYPE in types.matched and self.open_store(store)[1].has_integer_ids()


def count_changed_rows(counts: TableCounts) -> int:
    return sum(count.rows for count in counts if count.action in ("deleted", "masked"))


def _describe_failure(store: str, reason: str) -> str:
    return f"the store {store} could not look up the person's ids: {reason}"


def _list_plain_ids(names: Collection[str]) -> list[str]:
    return [name for name in names if not get_form_type(split_subject(name)[1])]


def _get_unique_ids(names: Iterable[str]) -> set[tuple[str | None, str]]:
    """Return the (type, canonical id) pairs of those of `names` that are not integers."""
    pairs = (split_subject(name) for name in names if not is_integer_subject(name))
    return {
        (get_form_type(value) or id_type, get_canonical_subject(value)) for id_type, value in pairs
    }
