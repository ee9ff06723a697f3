"""The export of a person's data."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from efface.client.erasures import ErasureOperations
from efface.client.store_exports import StoreExport, format_name
from efface_registry.db.pool import Database
from efface_registry.encryption import Contents
from efface_registry.errors import Unavailable
from efface_registry.repositories import records
from efface_registry.repositories.records import ManifestEntry
from efface_registry.values import decode_vector

_PAGE_BYTES = 2**20
_CHUNK_CHARACTERS = 2**16
_MAX_ATTEMPTS = 5


class ExportOperations(ErasureOperations):
    def export(self, subject: str, *, id_type: str | None = None) -> dict[str, Any]:
        """Return all stored data about `subject`, ready for `json.dump`.

        `entries` has the rows of the connected stores, under the person's linked and emitted ids.
        If a store cannot give them, `complete` is False and `incomplete_stores` has the reason.
        Forgotten records are excluded. A record or entry marked `shared` is also about someone
        else, so review it before you disclose it. `id_type` is the type of `subject`.

        Raises Unavailable if concurrent forgets or purges invalidate several attempts in a row.
        """
        for _ in range(_MAX_ATTEMPTS - 1):
            with suppress(_ManifestOutdated):
                return ExportStream(self, subject, id_type).read_document()
        try:
            return ExportStream(self, subject, id_type).read_document()
        except _ManifestOutdated as error:
            raise Unavailable(str(error)) from None

    def stream_export(self, subject: str, *, id_type: str | None = None) -> Iterator[str]:
        """Return the document of `export` as chunks of JSON text, in bounded memory.

        The iterator raises Unavailable, before the JSON ends, if a record is forgotten meanwhile.
        """
        return ExportStream(self, subject, id_type).iter_json()


class _ManifestOutdated(Exception):
    """A generation in the manifest can no longer be returned."""


class ExportStream:
    """A person's data as it was when this object was created, read one page at a time.

    Only the manifest, about 100 bytes for each record, stays in memory. If one of its records is
    forgotten or purged before its page is read, the export fails instead of being incomplete.
    The connected stores are read last, each as it is then.
    """

    def __init__(self, client: ErasureOperations, subject: str, id_type: str | None = None) -> None:
        self._name = client._resolver.resolve_subject(subject, id_type=id_type)
        client._resolver.link_legacy_digests([subject])
        client._require_known_tenant()
        self._database: Database = client._database
        self._exported_at = datetime.now(UTC)
        self._stores = StoreExport(client, self._name)
        self._manifest = records.fetch_export_manifest(
            self._database, self._stores.digests, _PAGE_BYTES
        )
        self.shared_count = 0
        """How many of the records and entries read so far are about someone else too."""

    @property
    def incomplete_stores(self) -> dict[str, str]:
        """Why each connected store is incomplete. It is final once the document has been read."""
        return self._stores.errors

    def read_document(self) -> dict[str, Any]:
        """Return the whole document, in memory."""
        return {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in self._iter_fields()
        }

    def iter_json(self, *, pretty: bool = False) -> Iterator[str]:
        """Yield the document as chunks of JSON. After an error, the output is not valid JSON."""
        parts: list[str] = []
        length = 0
        try:
            for part in _encode_document(self._iter_fields(), pretty):
                parts.append(part)
                if (length := length + len(part)) >= _CHUNK_CHARACTERS:
                    yield "".join(parts)
                    parts, length = [], 0
        except _ManifestOutdated as error:
            raise Unavailable(str(error)) from None
        yield "".join(parts)

    def _iter_fields(self) -> Iterator[tuple[str, Any]]:
        """The caller exhausts each field before the next, so the last two see every error."""
        yield "subject", format_name(self._name)
        yield "exported_at", _format_time(self._exported_at)
        yield "aliases", self._iter_aliases()
        yield "records", self._iter_records()
        yield "references", self._iter_references()
        yield "entries", self._iter_entries()
        errors = sorted(self.incomplete_stores.items())
        yield "incomplete_stores", ({"store": store, "reason": text} for store, text in errors)
        yield "complete", not errors

    def _iter_aliases(self) -> Iterator[str]:
        contents_list = (contents for _, contents in self._iter_contents(references=True))
        linked_names = [contents.key for contents in contents_list if not contents.scope]
        for name in dict.fromkeys([*linked_names, *sorted(self._stores.names)]):
            if name != self._name:
                yield format_name(name)

    def _iter_entries(self) -> Iterator[dict[str, Any]]:
        for entry in self._stores.iter_entries():
            self.shared_count += entry["shared"]
            yield entry

    def _iter_references(self) -> Iterator[dict[str, str]]:
        for _, contents in self._iter_contents(references=True):
            if contents.scope:
                yield {"store": contents.scope.partition(":")[2], "reference": contents.key}

    def _iter_records(self) -> Iterator[dict[str, Any]]:
        for entry, contents in self._iter_contents(references=False):
            self.shared_count += entry.shared
            yield {
                "scope": contents.scope,
                "key": contents.key,
                "value": contents.decode_value(),
                "subjects": contents.decode_subjects(),
                "vector": contents.vector and decode_vector(contents.vector),
                "written_at": _format_time(entry.written_at),
                "expires_at": _format_time(entry.expires_at),
                "state": entry.state,
                "replica": entry.replica,
                "derived": entry.derived,
                "shared": entry.shared,
            }

    def _iter_contents(self, *, references: bool) -> Iterator[tuple[ManifestEntry, Contents]]:
        for page in self._manifest:
            if page.is_reference != references:
                continue
            if (entries := records.fetch_export_page(self._database, page)) is None:
                raise _ManifestOutdated(
                    "A record was forgotten or purged during the export, so the output is "
                    "incomplete. Discard it and export again"
                )
            yield from entries


def _format_time(time: datetime | None) -> str | None:
    return None if time is None else time.astimezone(UTC).isoformat()


def _encode_document(fields: Iterator[tuple[str, Any]], pretty: bool) -> Iterator[str]:
    """Encode an object whose values are scalars or iterators, one array item at a time."""
    colon, newline, indent = (": ", "\n", "  ") if pretty else (":", "", "")

    def encode(value: Any) -> str:
        # The standard library takes ten times as long to format a vector's floats.
        encoded = msgspec.json.encode(value)
        return (msgspec.json.format(encoded, indent=len(indent)) if pretty else encoded).decode()

    field_prefix, item_prefix = newline + indent, newline + 2 * indent
    for field_index, (name, value) in enumerate(fields):
        yield f"{',' if field_index else '{'}{field_prefix}{encode(name)}{colon}"
        if not isinstance(value, Iterator):
            yield encode(value)
            continue
        separator = "["
        for item in value:
            yield separator + item_prefix + encode(item).replace("\n", item_prefix)
            separator = ","
        yield "[]" if separator == "[" else f"{field_prefix}]"
    yield newline + "}"
