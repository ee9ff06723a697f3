"""A Qdrant collection, on a server or in the client's local mode."""

import dataclasses
import json
import math
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any

from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import ApiException

from efface_stores.connectors.shared_entries import find_held_entries, summarise_purge
from efface_stores.connectors.stored_ids import iter_id_texts
from efface_stores.protocol import (
    CollectionMissing,
    Connector,
    ExportedEntry,
    Purged,
    Residue,
    Selection,
    StoreError,
)

_PAGE_SIZE = 2000
_EXPORT_PAGE_SIZE = 100
_SAMPLE_SIZE = 100
_MAX_RANGE_CONDITIONS = 64
_KEY_SEGMENT = re.compile(r'[^."\[\]]+(\[\])*')

type IdsByPoint = dict[Any, set[str]]
"""The ids by which each point is found."""


@dataclass
class QdrantCollection(Connector):
    collection: str
    url: str | None = None
    path: Path | None = None
    api_key: str | None = dataclasses.field(default=None, repr=False)
    field: str | None = None
    """The payload's key that holds the id, with dots for nesting. Without it, the point's id."""
    scrub: bool = True
    """It applies only to `path`: a server's files cannot be reached."""

    def __post_init__(self) -> None:
        self._shared_client: QdrantClient | None = None
        if (self.url is None) == (self.path is None):
            raise ValueError("give either `url` or `path`")
        if self.field is not None and not all(map(_KEY_SEGMENT.fullmatch, self.field.split("."))):
            raise ValueError("`field` must be keys joined by dots, with [] after a list of objects")

    @property
    def scrubs(self) -> bool:
        return self.scrub and self.path is not None

    def check(self) -> None:
        with self._open_collection() as client:
            if self.field and not self._is_field_in_use(client, self.field):
                raise StoreError(
                    f"no point has an id under {self.field} in its payload: is it misspelt? If "
                    "not, create a payload index on it"
                )

    def _is_field_in_use(self, client: QdrantClient, key: str) -> bool:
        """Return whether `key` holds ids, or is only absent from an empty or indexed collection."""
        is_empty = models.IsEmptyCondition(is_empty=models.PayloadField(key=key))
        path = _split_field_path(key)
        sample, _ = client.scroll(
            self.collection, models.Filter(must_not=[is_empty]), _SAMPLE_SIZE, with_payload=path[:1]
        )
        if sample:
            return any(list(_extract_values(point.payload, path)) for point in sample)
        return (
            key in client.get_collection(self.collection).payload_schema
            or not client.scroll(self.collection, limit=1, with_payload=False)[0]
        )

    def count(self, selection: Selection) -> int:
        with self._open_collection() as client:
            matches, errors = self._find_points(client, selection)
        return len(matches) - len(errors)

    def purge(self, selection: Selection) -> Purged:
        with self._open_collection() as client:
            self._wait_for_pending_writes(client)
            matches, errors = self._find_points(client, selection)
            self._delete_points(client, matches.keys() - errors.keys())
        return summarise_purge(matches, errors)

    def find_entries(self, selection: Selection) -> dict[Any, list[str]]:
        """Return the points whose `field` matches `selection`, with all of the ids of each."""
        with self._open_collection() as client:
            if self.url:
                self._wait_for_pending_writes(client)
            return self._find_stored_ids(client, selection)

    def delete_entries(self, point_ids: Iterable[Any]) -> None:
        """Delete `point_ids`, and raise StoreError if one remains."""
        with self._open_collection() as client:
            self._delete_points(client, point_ids)

    def _delete_points(self, client: QdrantClient, point_ids: Iterable[Any]) -> None:
        for page in batched(point_ids, _PAGE_SIZE, strict=False):
            client.delete(self.collection, list(page), wait=True)
            if client.retrieve(self.collection, page, with_payload=False):
                raise StoreError("points are still there after their deletion")

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        """Local mode stores each collection in a SQLite file, whose free space keeps old points."""
        if not self.scrub or self.path is None:
            return
        from efface_stores.sql.database import SqlDatabase
        from efface_stores.sql.dialect_sqlite import SqliteDialect

        metadata = json.loads(self._find_metadata_file(self.path).read_bytes())
        name = metadata["aliases"].get(self.collection, self.collection)
        if name not in metadata["collections"]:
            raise self._make_missing_error()
        dialect = SqliteDialect(self.path / "collection" / name / "storage.sqlite")
        with SqlDatabase(dialect).convert_errors():
            yield from dialect.scrub_tables((), again=again)

    def export(self, selection: Selection) -> Iterable[ExportedEntry]:
        return self._buffer_if_local(self._iter_entries(selection))

    def iter_ids(self) -> Iterable[list[str]]:
        return self._buffer_if_local(self._iter_id_pages())

    def _buffer_if_local[T](self, items: Iterator[T]) -> Iterable[T]:
        """Local mode loads every point anyway, and locks its directory until `items` ends."""
        return items if self.path is None else list(items)

    def _iter_entries(self, selection: Selection) -> Iterator[ExportedEntry]:
        with self._open_collection() as client:
            matches, _ = self._find_points(client, selection)
            for page in batched(matches, _EXPORT_PAGE_SIZE, strict=False):
                for point in client.retrieve(self.collection, page, with_vectors=True):
                    data = point.model_dump(mode="json", include={"id", "payload", "vector"})
                    is_shared = not all(map(selection.match, self._get_stored_ids(point)))
                    yield ExportedEntry(self.collection, data, is_shared)

    def _iter_id_pages(self) -> Iterator[list[str]]:
        with self._open_collection() as client:
            for points in self._scroll_pages(client, None):
                yield [id for point in points for id in self._get_stored_ids(point)]

    def _get_stored_ids(self, point: Any) -> list[str]:
        if self.field is None:
            return [str(point.id)]
        return list(_extract_values(point.payload, _split_field_path(self.field)))

    def _wait_for_pending_writes(self, client: QdrantClient) -> None:
        """Reads miss writes sent with `wait=false` until they are applied.

        Each shard applies updates in order, so wait for a deletion whose filter matches no point.
        """
        condition = models.HasIdCondition(has_id=[0])
        contradiction = models.Filter(must=[condition], must_not=[condition])
        client.delete(self.collection, models.FilterSelector(filter=contradiction), wait=True)

    def _find_points(
        self, client: QdrantClient, selection: Selection
    ) -> tuple[IdsByPoint, dict[Any, StoreError]]:
        """Return the matching points, and an error for each of them that must stay."""
        if self.field is None:
            ids_by_point_id = _get_point_ids(selection)
            return {
                point.id: {ids_by_point_id[point.id]}
                for page in batched(ids_by_point_id, _PAGE_SIZE, strict=False)
                for point in client.retrieve(self.collection, page, with_payload=False)
            }, {}
        stored_values = self._find_stored_ids(client, selection)
        matches = {
            point_id: set(filter(None, map(selection.match, values)))
            for point_id, values in stored_values.items()
        }
        return matches, find_held_entries(selection, stored_values)

    def _find_stored_ids(self, client: QdrantClient, selection: Selection) -> dict[Any, list[str]]:
        assert self.field is not None
        scroll_filter = _build_filter(self.field, selection) if selection.exact else None
        pages = self._scroll_pages(client, scroll_filter) if selection.ids else ()
        return {
            point.id: values
            for point in chain.from_iterable(pages)
            if any(map(selection.match, values := self._get_stored_ids(point)))
        }

    def _scroll_pages(
        self, client: QdrantClient, scroll_filter: models.Filter | None
    ) -> Iterator[list[Any]]:
        offset = None
        while True:
            points, offset = client.scroll(
                *(self.collection, scroll_filter, _PAGE_SIZE),
                offset=offset,
                with_payload=_split_field_path(self.field)[:1] if self.field else False,
            )
            yield points
            if offset is None:
                return

    @contextmanager
    def _open_collection(self) -> Iterator[QdrantClient]:
        """Local mode allows one process at a time, so the client is closed after each call."""
        try:
            shared = self._shared_client
            with nullcontext(shared) if shared else closing(self._create_client()) as client:
                if not client.collection_exists(self.collection):
                    raise self._make_missing_error()
                yield client
        except ApiException as error:
            status = getattr(error, "status_code", None)
            cause = f"answered {status}" if status else "cannot be reached"
            raise StoreError(f"Qdrant {cause}") from None

    def _create_client(self) -> QdrantClient:
        if self.path is None:
            return QdrantClient(self.url, api_key=self.api_key, check_compatibility=False)
        self._find_metadata_file(self.path)  # The client would make an empty directory.
        try:
            return QdrantClient(path=str(self.path))
        except RuntimeError:
            raise StoreError(f"the application has {self.path} open") from None

    def _find_metadata_file(self, directory: Path) -> Path:
        if not (path := directory / "meta.json").is_file():
            raise StoreError(f"{directory} is not a Qdrant directory")
        return path

    def _make_missing_error(self) -> StoreError:
        return CollectionMissing(f"there is no collection named {self.collection}")


@contextmanager
def share_client(*collections: QdrantCollection) -> Iterator[None]:
    """Make `collections`, which are in one database, use one client until the context ends."""
    with closing(collections[0]._create_client()) as client:
        try:
            for collection in collections:
                collection._shared_client = client
            yield
        finally:
            for collection in collections:
                collection._shared_client = None


def _build_filter(key: str, selection: Selection) -> models.Filter:
    """Return a filter for a superset of the points that have one of the ids under `key`."""
    conditions: list[Any] = [
        models.FieldCondition(key=key, match=models.MatchAny(any=list(selection.spellings)))
    ]
    # Unlike a match, a range also finds 7.0 and integers from 2**63.
    if numbers := sorted(selection.integers(range(-(2**63), 2**64))):
        group_size = math.ceil(len(numbers) / _MAX_RANGE_CONDITIONS)
        for group in batched(numbers, group_size, strict=False):
            bounds = models.Range(
                gte=math.nextafter(group[0], -math.inf), lte=math.nextafter(group[-1], math.inf)
            )
            conditions.append(models.FieldCondition(key=key, range=bounds))
    # A payload index of integers may support matches only.
    if integers := list(selection.integers()):
        conditions.append(models.FieldCondition(key=key, match=models.MatchAny(any=integers)))
    return models.Filter(should=conditions)


def _get_point_ids(selection: Selection) -> dict[Any, str]:
    ids_by_point_id: dict[Any, str] = {**selection.integers(range(2**64))}
    for spelling, id in selection.spellings.items():
        with suppress(ValueError):
            parsed = uuid.UUID(spelling)
            # Local mode keeps a uuid as it was spelt, and a server gives its standard form.
            if spelling.lower() in (str(parsed), parsed.hex, parsed.urn):
                ids_by_point_id |= dict.fromkeys((spelling, spelling.lower(), str(parsed)), id)
                if spelling.lower() != parsed.urn:
                    ids_by_point_id[spelling.upper()] = id
    return ids_by_point_id


def _split_field_path(field: str) -> list[str]:
    """Split `field` into keys. Qdrant's filters need [], but `_extract_values` enters any list."""
    return field.replace("[]", "").split(".")


def _extract_values(payload: object, path: list[str]) -> Iterator[str]:
    match payload:
        case list():
            for item in payload:
                yield from _extract_values(item, path)
        case dict() if path:
            yield from _extract_values(payload.get(path[0]), path[1:])
        case _ if not path:
            yield from iter_id_texts(payload)
