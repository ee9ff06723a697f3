"""Reading a person's entries from the connected stores, with the settings of this process."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec

from efface.client.session import ClientBase
from efface_registry.digests import Digest
from efface_registry.identifiers import split_subject
from efface_registry.repositories import instances, records
from efface_stores.people import PersonConnector
from efface_stores.protocol import Connector, ExportedEntry, StoreError
from efface_workers.instances.store_config import StoreConfig, load_store_config
from efface_workers.instances.tenant_stores import Person, TenantStores
from efface_workers.instances.typed_ids import create_people, select_ids
from efface_workers.runtime.logs import describe_error

_PERSON = "person"


class StoreExport:
    """The entries of the subject `name`, under all of their linked and emitted ids."""

    def __init__(self, client: ClientBase, name: str) -> None:
        self._client = client
        self._stores = instances.list_connected_stores(client._database, client._digests.tenant)
        self.names = {name}
        """The person's subject names. Without connected stores, linked ones are omitted."""
        self.errors: dict[str, str] = {}
        """Why each store is incomplete. It is final once `iter_entries` is exhausted."""
        if self._stores:
            self._resolver = client._resolver.with_id_types()
            self._id_types = self._resolver.get_id_types()
            self._resolve_person()

    @property
    def digests(self) -> list[Digest]:
        return [self._client._digests.digest_subject(name) for name in sorted(self.names)]

    def _resolve_person(self) -> None:
        """Add linked and emitted ids in turn, since each kind can lead to more of the other."""
        person = Person(set())
        with closing(TenantStores(self._client.session.settings, self._resolver)) as stores:
            while True:
                self._references = records.find_references(self._client._database, self.digests)
                self.names |= self._references[0]
                if self.names == person.names:
                    break
                person = stores.resolve_people({_PERSON: self.names})[_PERSON]
                self.names = set(person.names)
        if person.error:
            store_types = self._id_types.stores
            emitted_types = self._id_types.expand_types(
                {id_type for types in store_types.values() for id_type in types.emitted}
            )
            for store, scope_number in self._stores.items():
                if scope_number is not None or store_types[store].accepted & emitted_types:
                    self.errors[store] = person.error

    def iter_entries(self) -> Iterator[dict[str, Any]]:
        """Yield each entry as JSON data. A store that fails is added to `errors`."""
        for store in self._stores:
            try:
                config = load_store_config(self._client.session.settings, store)
                with closing(config.create_store()) as connector:
                    yield from self._read_store(config, connector)
            except Exception as error:  # A connector's library has errors of its own.
                self.errors[store] = describe_error(error)

    def _read_store(self, config: StoreConfig, connector: Connector) -> Iterator[dict[str, Any]]:
        for entry in self._export_entries(config, connector):
            data = _to_json_data(entry.data)
            yield {"store": config.name, "table": entry.table, "shared": entry.shared, "data": data}

    def _export_entries(self, config: StoreConfig, connector: Connector) -> Iterable[ExportedEntry]:
        if (scope_number := self._stores[config.name]) is not None:
            ids = frozenset(self._references[scope_number])
        else:
            typed_ids = select_ids(self._id_types, config.name, self.names)
            ids = frozenset(typed_id.value for typed_id in typed_ids)
            if not ids:
                self._require_emitter(config.name)
        if not ids:
            return
        if isinstance(connector, PersonConnector) and scope_number is None:
            people = create_people(self._resolver, config, {_PERSON: self.names})
            yield from connector.export_people(people)
        elif (entries := connector.export(config.create_selection(ids))) is not None:
            yield from entries
        else:
            raise StoreError("its connector cannot export")
        connector.check()  # A store that fails it may have overlooked entries.

    def _require_emitter(self, store: str) -> None:
        """Raise StoreError unless a store that could have emitted an id for `store` was asked."""
        types = {id_type for name in self.names for id_type in self._id_types.get_types(name)}
        accepted = self._id_types.stores[store].accepted
        if not accepted & self._id_types.find_reachable_types(types):
            raise StoreError(
                f"it finds people by {' or '.join(sorted(accepted))}, and no such id was given, "
                "linked or emitted"
            )


def format_name(name: str) -> str:
    """Return the subject `name` as an export shows it: `TYPE:ID` if it is qualified."""
    id_type, value = split_subject(name)
    return f"{id_type}:{value}" if id_type else value


def _to_json_data(data: Mapping[str, object]) -> Any:
    """Encode and decode `data`, which turns bytes into base64 and NaN into null."""
    return msgspec.json.decode(msgspec.json.encode(dict(data), enc_hook=str))
