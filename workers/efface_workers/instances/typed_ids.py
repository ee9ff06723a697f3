"""Converting subjects' names to the typed ids of a connected store, and back."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from efface_registry.id_types import IdTypes
from efface_registry.identifiers import split_subject
from efface_registry.repositories import connectors
from efface_registry.repositories.subjects import SubjectResolver
from efface_stores.people import People, TypedId
from efface_workers.instances.store_config import StoreConfig

type NamesByPerson = Mapping[str, Collection[str]]
"""The subject names of each person, under an opaque key such as a request's id."""


def select_ids(id_types: IdTypes, store: str, names: Iterable[str]) -> frozenset[TypedId]:
    """Return the ids among the subjects `names` that `store` may be asked about."""
    accepted = id_types.stores[store].accepted
    return frozenset(
        TypedId(id_type, split_subject(name)[1])
        for name in names
        for id_type in id_types.get_types(name) & accepted
    )


def create_people(resolver: SubjectResolver, config: StoreConfig, names: NamesByPerson) -> People:
    """Return those of the people in `names` who have an id of a type that the store accepts."""
    resolver = resolver.with_id_types()
    id_types = resolver.get_id_types()
    ids = {key: select_ids(id_types, config.name, subjects) for key, subjects in names.items()}
    return People(
        {key: typed_ids for key, typed_ids in ids.items() if typed_ids},
        config.create_selection,
        partial(find_held_ids, resolver),
        partial(connectors.has_holds, resolver.database),
    )


def find_held_ids(resolver: SubjectResolver, stored_ids: Collection[TypedId]) -> set[TypedId]:
    """Return those of `stored_ids` that identify a subject under a legal hold."""
    if not stored_ids or not connectors.has_holds(resolver.database):
        return set()
    digests = {typed_id: resolver.list_typed_id_digests(*typed_id) for typed_id in stored_ids}
    held = connectors.find_held_subjects(resolver.database, set().union(*digests.values()))
    return {typed_id for typed_id, candidates in digests.items() if held.intersection(candidates)}
