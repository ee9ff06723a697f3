"""Counting entries in connected stores. The caller's process needs their settings."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

from efface.client.session import ClientBase
from efface_registry.digests import Digest
from efface_registry.models import Count, TableRows
from efface_registry.repositories import connectors, instances, records
from efface_stores.people import People, PersonConnector, TableCounts
from efface_stores.protocol import StoreError
from efface_workers.instances.tenant_stores import Person, TenantStores, count_changed_rows
from efface_workers.instances.typed_ids import create_people, select_ids
from efface_workers.runtime.logs import describe_error

_MAX_PROBES = 512


class _Target(Protocol):
    @property
    def digest(self) -> Digest: ...
    @property
    def name(self) -> str | None: ...


class ConnectedView:
    """What the connected stores have of `targets`, under their given, linked and emitted ids."""

    def __init__(
        self, client: ClientBase, stores: TenantStores, targets: Sequence[_Target]
    ) -> None:
        self._database, self._digests, self._stores = client._database, client._digests, stores
        self._scopes = instances.list_connected_stores(self._database, self._digests.tenant)
        self.people: dict[str, Person] = {}
        """By the digest of a target, or of an alias if there are several targets."""
        self.found_keys: set[str] = set()
        """The keys of the `people` for whom `count_entries` has found rows."""
        if not self._scopes:
            return
        digests = [target.digest for target in targets]
        self._references = records.find_references(self._database, digests)
        names: dict[str, set[str]] = {item.digest: {item.name} for item in targets if item.name}
        for alias in self._references[0]:
            digest = digests[0] if len(digests) == 1 else self._digests.digest_subject(alias)
            names.setdefault(digest, set()).add(alias)
        self.people = stores.resolve_people(names)
        if emitted := [*itertools.chain.from_iterable(self.get_emitted_digests().values())]:
            for scope, references in records.find_references(self._database, emitted).items():
                self._references[scope] |= references

    def get_emitted_digests(self) -> dict[str, list[Digest]]:
        """Return the digests that a forget would also fence, for each person who has any."""
        return {
            key: [*map(self._digests.digest_subject, person.emitted_types)]
            for key, person in self.people.items()
            if person.emitted_types
        }

    def find_held_people(self) -> set[str]:
        """Return the keys of the `people` who have a hold on one of their ids."""
        if not self.people or not connectors.has_holds(self._database):
            return set()
        digests = {
            key: set(map(self._digests.digest_subject, person.names | person.related_names))
            for key, person in self.people.items()
        }
        held = connectors.find_held_subjects(self._database, set().union(*digests.values()))
        return {key for key, related in digests.items() if not held.isdisjoint(related)}

    def count_entries(self) -> dict[str, Count]:
        """Count the entries that forgetting the targets would change in each connected store."""
        counts = {}
        for name, scope in self._scopes.items():
            try:
                if scope:
                    counts[name] = self._count_ids(name, self._references[scope])
                elif self.people:
                    counts[name] = self._count_people(name)
            except Exception as error:  # A connector's library has errors of its own.
                counts[name] = Count(None, describe_error(error))
        return counts

    def _count_ids(self, name: str, ids: Iterable[str]) -> Count:
        if not (ids := frozenset(ids)):
            return Count(0)
        config, connector = self._stores.open_store(name)
        entries = connector.count(config.create_selection(ids))
        return Count(entries, "it has no way to count" if entries is None else None)

    def _count_people(self, name: str) -> Count:
        stores, id_types = self._stores, self._stores.resolver.get_id_types()
        names = self._references[0].union(*(person.names for person in self.people.values()))
        reachable = id_types.find_reachable_types(names)
        errors = [
            *(person.error for person in self.people.values() if id_types.needs_emitted_ids(name)),
            *stores.find_type_errors(name, {"all": (names, reachable)}).values(),
        ]
        if error := next(filter(None, errors), None):
            return Count(None, error)
        connector = stores.open_store(name)[1]
        if not isinstance(connector, PersonConnector):
            return self._count_ids(name, (value for _, value in select_ids(id_types, name, names)))
        rows = Counter[tuple[str, str, str | None]]()
        entry_count = 0
        for outcomes in self._iter_previews(name, connector):
            for key, outcome in outcomes.items():
                if isinstance(outcome, StoreError):
                    return Count(None, str(outcome))
                entry_count += count_changed_rows(outcome)
                for count in outcome:
                    rows[count.table, count.action, count.reason] += count.rows
                    self.found_keys.add(key)
        tables = [
            TableRows(table, action, row_count, reason)  # type: ignore[arg-type]
            for (table, action, reason), row_count in rows.items()
            if row_count
        ]
        return Count(entry_count, tables=sorted(tables, key=lambda item: (item.table, item.action)))

    def _iter_previews(
        self, name: str, connector: PersonConnector
    ) -> Iterator[Mapping[str, TableCounts | StoreError]]:
        """A held person's rows are counted as they would be erased after the release."""
        config, held_keys = self._stores.open_store(name)[0], self.find_held_people()
        for is_held in (False, True):
            keys = [key for key in self.people if (key in held_keys) == is_held]
            for chunk in itertools.batched(keys, connector.batch_size, strict=False):
                names = {key: self.people[key].names for key in chunk}
                people = create_people(self._stores.resolver, config, names)
                if is_held:
                    people = People(people.ids, people.create_selection)
                if people.ids:
                    yield connector.preview_people(people)


def open_stores(client: ClientBase) -> closing[TenantStores]:
    return closing(TenantStores(client.session.settings, client._resolver))


@contextmanager
def open_view(client: ClientBase, targets: Sequence[_Target]) -> Iterator[ConnectedView]:
    with open_stores(client) as stores:
        yield ConnectedView(client, stores, targets)


def find_targets_with_entries[T: _Target](
    client: ClientBase, targets: Sequence[T], max_probes: int = _MAX_PROBES
) -> list[T]:
    """Return those of `targets` for which a connected store has entries.

    A connector counts sets only, so this bisects. After `max_probes` counts, every target of a
    subset that has entries is returned.
    """
    matches: list[T] = []
    subsets = deque([targets] if targets else [])
    with open_stores(client) as stores:
        for probe_count in itertools.count():
            if not subsets:
                break
            subset = subsets.popleft()
            counts = ConnectedView(client, stores, subset).count_entries()
            if not any(count.entries for count in counts.values()):
                continue
            if len(subset) == 1 or probe_count + len(subsets) >= max_probes:
                matches += subset
            else:
                subsets += (subset[: len(subset) // 2], subset[len(subset) // 2 :])
    return matches
