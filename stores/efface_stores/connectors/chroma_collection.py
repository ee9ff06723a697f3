"""A Chroma collection, in a directory or on a server."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Protocol

from efface_stores.connectors.chroma_directory import Address, open_directory
from efface_stores.connectors.chroma_scrub import scrub_directory
from efface_stores.connectors.shared_entries import find_held_entries, summarise_purge
from efface_stores.connectors.stored_ids import iter_id_texts
from efface_stores.protocol import (
    Connector,
    ExportedEntry,
    Purged,
    Residue,
    Selection,
    StoreError,
)

_EXPORT_PAGE_SIZE = 500
_MATCH_CACHE_SIZE = 2**15
_REMOTE_RESIDUE = Residue(
    "the Chroma server keeps deleted documents and vectors in files that Efface cannot reach. "
    "Set `path` to the server's directory, or connect it with scrub = false",
    lasting=True,
)

type ValuesByEntry = dict[str, list[str]]
"""The stored ids of each entry, by the entry's Chroma id."""


class Backend(Protocol):
    """Access to one collection."""

    collection_id: str

    def iter_values(self, field: str | None) -> Iterator[Sequence[tuple[str, object]]]:
        """Yield pages of (entry id, value of `field`). An entry may repeat."""

    def is_field_known(self, field: str) -> bool:
        """Return whether the collection is empty, or its schema lists `field`."""

    def read_entries(self, entry_ids: Sequence[str]) -> Iterator[dict[str, object]]:
        """Yield the id, document, URI and metadata of each of `entry_ids` that exists."""

    def delete_entries(self, entry_ids: Sequence[str]) -> None:
        """Delete `entry_ids`, and raise StoreError if one remains."""


@dataclass
class ChromaCollection(Connector):
    collection: str
    path: Path | None = None
    """Chroma's directory. With `url`, it is used only to scrub."""
    url: str | None = None
    field: str | None = None
    """The metadata key that holds the id. Without it, the entry's id."""
    headers: dict[str, str] | None = dataclasses.field(default=None, repr=False)
    api_key: str | None = dataclasses.field(default=None, repr=False)
    chroma_tenant: str = "default_tenant"
    database: str = "default_database"
    scrub: bool = True

    def __post_init__(self) -> None:
        if self.url is None and self.path is None:
            raise ValueError("give `path` or `url`")
        if self.url is not None:
            if not self.url.startswith(("http://", "https://")):
                raise ValueError("`url` must start with http:// or https://")
            import_module("chromadb")  # Reports a missing extra when the settings are loaded.

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        with self._open_backend() as backend:
            if self.field and not (
                backend.is_field_known(self.field) or any(backend.iter_values(self.field))
            ):
                raise StoreError(f"no entry has the metadata key {self.field}: is it misspelt?")

    def find_entries(self, selection: Selection) -> ValuesByEntry:
        """Return the entries that match `selection`, with all of the ids that each stores."""
        with self._open_backend() as backend:
            return self._find_entries(backend, selection)

    def delete_entries(self, entry_ids: Sequence[str]) -> None:
        """Delete `entry_ids`, and raise StoreError if one remains."""
        with self._open_backend(writable=True) as backend:
            backend.delete_entries(entry_ids)

    def count(self, selection: Selection) -> int:
        entries = self.find_entries(selection)
        return len(entries) - len(find_held_entries(selection, entries))

    def purge(self, selection: Selection) -> Purged:
        if self.url is None:
            # Only a deletion needs exclusive access, so a person with no entries does not wait.
            with self._open_backend() as backend:
                if not self._has_match(backend, selection):
                    return {}
        with self._open_backend(writable=True) as backend:
            entries = self._find_entries(backend, selection)
            errors = find_held_entries(selection, entries)
            backend.delete_entries([entry_id for entry_id in entries if entry_id not in errors])
        ids_by_entry = {
            entry_id: set(filter(None, map(selection.match, values)))
            for entry_id, values in entries.items()
        }
        return summarise_purge(ids_by_entry, errors)

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        with self._open_backend() as backend:
            entries = self._find_entries(backend, selection)
            for page in batched(entries, _EXPORT_PAGE_SIZE, strict=False):
                for data in backend.read_entries(page):
                    is_shared = not all(map(selection.match, entries[str(data["id"])]))
                    yield ExportedEntry(self.collection, data, shared=is_shared)

    def iter_ids(self) -> Iterator[Sequence[str]]:
        with self._open_backend() as backend:
            for page in backend.iter_values(self.field):
                yield list({text for _, value in page for text in iter_id_texts(value)})

    def find_scrub_obstacles(self) -> list[Residue]:
        return [_REMOTE_RESIDUE] if self.scrub and self.path is None else []

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        yield from self.find_scrub_obstacles()
        if self.scrub and self.path:
            yield from scrub_directory(self.path, self._address, is_served=self.url is not None)

    def _iter_matches(
        self, backend: Backend, selection: Selection
    ) -> Iterator[tuple[str, list[str]]]:
        match = lru_cache(_MATCH_CACHE_SIZE)(selection.match)
        for page in backend.iter_values(self.field) if selection.ids else ():
            for entry_id, value in page:
                texts = [value] if isinstance(value, str) else list(iter_id_texts(value))
                if any(map(match, texts)):
                    yield entry_id, texts

    def _has_match(self, backend: Backend, selection: Selection) -> bool:
        return next(self._iter_matches(backend, selection), None) is not None

    def _find_entries(self, backend: Backend, selection: Selection) -> ValuesByEntry:
        return dict(self._iter_matches(backend, selection))

    @property
    def _address(self) -> Address:
        return Address(self.chroma_tenant, self.database, self.collection)

    def _open_backend(self, *, writable: bool = False) -> AbstractContextManager[Backend]:
        if self.url is None:
            assert self.path is not None
            return open_directory(self.path, self._address, writable=writable)
        from efface_stores.connectors.chroma_server import open_server

        headers = (self.headers or {}) | ({"x-chroma-token": self.api_key} if self.api_key else {})
        return open_server(self.url, headers, self._address, self.path)
