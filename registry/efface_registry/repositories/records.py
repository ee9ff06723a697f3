"""Every query that returns a record's contents: scope, key, subjects, value and vector.

Postgres returns ciphertext, and `decrypt_rows` decrypts it.
"""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from efface_registry.db.pool import Database, Row, format_array
from efface_registry.digests import Address, Digest
from efface_registry.encryption import (
    Contents,
    DecryptionFailed,
    RecordKey,
    decrypt_contents,
    decrypt_fields,
)
from efface_registry.errors import (
    InvalidInput,
    KeyDestroyed,
    MemoryExpired,
    MemoryForgotten,
    MemoryNotFound,
)
from efface_registry.models import Record
from efface_registry.repositories.search import RoutedScopes, RoutesChanged

_PAGE_SIZE = 200
_CANDIDATE_PAGE_SIZE = 1000
_CANDIDATE_PAGE_BYTES = 4 * 1024 * 1024
_READ_ERRORS = {"forgotten": MemoryForgotten, "expired": MemoryExpired, "absent": MemoryNotFound}


class HitsTooLarge(InvalidInput):
    """The hits of a search exceed a size limit."""


class ManifestEntry(NamedTuple):
    """One generation of an export."""

    generation: int
    state: str
    replica: bool
    derived: bool
    shared: bool
    written_at: datetime | None
    expires_at: datetime | None


class ManifestPage(NamedTuple):
    """The entries of one export page. They stay encoded, which takes less memory."""

    is_reference: bool
    entries_json: str


def decrypt_rows(database: Database, rows: Sequence[Row]) -> Iterator[tuple[Contents, Row]]:
    """Decrypt `rows`, which start with the columns of `efface.contents`.

    A row whose key is destroyed is omitted: it was erased after the query, or before a restore.
    """
    secrets = database.read_keys([row[1] for row in rows]) if rows else []
    for row, secret in zip(rows, secrets, strict=True):
        if secret is not None:
            generation, key_id, digest, ciphertext, vector = row[:5]
            key = RecordKey(key_id, secret)
            yield decrypt_contents(key, digest.bytes, generation, ciphertext, vector), row


def _decrypt_contents(database: Database, rows: Sequence[Row]) -> list[Contents]:
    return [contents for contents, _ in decrypt_rows(database, rows)]


def _decrypt_records(database: Database, rows: Sequence[Row]) -> list[Record]:
    """Decrypt `efface.stored_record` rows."""
    return [_make_record(contents, *row[5:]) for contents, row in decrypt_rows(database, rows)]


def _make_record(
    contents: Contents, written_at: datetime, expires_at: datetime | None, is_replica: bool
) -> Record:
    return Record(
        contents.scope,
        contents.key,
        contents.decode_value(),
        contents.generation,
        contents.decode_subjects(),
        written_at.astimezone(UTC),
        expires_at and expires_at.astimezone(UTC),
        is_replica,
    )


def read_record(
    database: Database,
    address: Address,
    *,
    with_vector: bool = False,
    read_replica: Callable[[int], bytes | None] | None = None,
) -> tuple[Record, bytes | None]:
    """Return the live record at `address` and, if `with_vector`, its packed vector.

    `read_replica` maps a generation to its ciphertext on the replica server, or to None. If that
    does not decrypt, the primary is read again. Raises MemoryNotFound, MemoryExpired or
    MemoryForgotten.
    """
    destroyed_key_id = None
    while True:
        [(outcome, generation, key_id, ciphertext, vector, *metadata)] = database.call_function(
            *("read", address.key, format_array(address.lineage_digests)),
            *(with_vector, read_replica is not None),
        )
        if outcome != "live":
            raise _READ_ERRORS[outcome]
        if key_id == destroyed_key_id:
            raise KeyDestroyed
        if (secret := database.read_keys([key_id])[0]) is None:
            destroyed_key_id = key_id  # A second query shows whether it was erased meanwhile.
            continue
        key, digest = RecordKey(key_id, secret), bytes.fromhex(address.key)
        copy = ciphertext or (read_replica and read_replica(generation)) or b""
        try:
            contents = decrypt_contents(key, digest, generation, copy, vector)
        except DecryptionFailed:
            if ciphertext is not None:
                raise
            read_replica = None
        else:
            return _make_record(contents, *metadata), contents.vector


def fetch_replica_ciphertext(server: Database, value_query: str, generation: int) -> bytes | None:
    """Run the replica store's `value_query` for `generation` on the replica `server`."""
    rows = server.fetch_rows(value_query, generation)
    return b64decode(rows[0][0]) if rows else None


def fetch_hits(
    database: Database,
    tenant: Digest,
    scopes: RoutedScopes,
    generations: list[int],
    limit: int,
    max_bytes: int | None = None,
) -> list[Contents]:
    """Return the first `limit` of `generations` that are live in `scopes`, in order.

    Raises RoutesChanged if the routes of `scopes` are outdated, and HitsTooLarge, before any value
    is read, if the hits total more than `max_bytes`.
    """
    try:
        rows = database.call_function(
            *("get_hits", tenant, scopes.numbers, scopes.slots, scopes.route_hashes),
            *(format_array(generations), limit, max_bytes),
        )
    except InvalidInput as error:
        raise HitsTooLarge(str(error)) from None
    if rows and rows[0][0] is None:
        raise RoutesChanged
    return _decrypt_candidates(database, rows)


def iter_candidates(
    database: Database, tenant: Digest, generations: list[int]
) -> Iterator[Contents]:
    """Yield those of `generations` that are live in `tenant`, reading a few MiB at a time."""
    start = 0
    while batch := generations[start : start + _CANDIDATE_PAGE_SIZE]:
        rows = database.call_function("get_candidate_page", tenant, batch, _CANDIDATE_PAGE_BYTES)
        is_truncated = sum(len(row[3]) for row in rows) >= _CANDIDATE_PAGE_BYTES
        start += batch.index(rows[-1][0]) + 1 if is_truncated else len(batch)
        yield from _decrypt_candidates(database, rows)


def _decrypt_candidates(database: Database, rows: Sequence[Row]) -> list[Contents]:
    """As `decrypt_rows`, but faster, for rows with a digest in bytes and no vector."""
    secrets = database.read_keys([row[1] for row in rows]) if rows else []
    return [
        Contents(
            generation,
            *decrypt_fields(secret, key_id.to_bytes(8) + digest, generation, ciphertext),
            None,
        )
        for (generation, key_id, digest, ciphertext), secret in zip(rows, secrets, strict=True)
        if secret is not None
    ]


def iter_records(database: Database, tenant: Digest, scope_number: int) -> Iterator[Record]:
    """Yield the live records of a scope, by ascending generation."""
    after = 0
    while rows := database.call_function(
        "get_record_page", tenant, scope_number, after, _PAGE_SIZE
    ):
        yield from _decrypt_records(database, rows)
        after = rows[-1][0]


def fetch_newest_records(
    database: Database, tenant: Digest, scope_numbers: list[int], before: int | None, limit: int
) -> list[Record]:
    """Return up to `limit` live records below the generation `before`, newest first."""
    newest: list[Record] = []
    while count := limit - len(newest):
        rows = database.call_function(
            "get_newest_records", tenant, scope_numbers, before or 2**63 - 1, count
        )
        newest += _decrypt_records(database, rows)
        if len(rows) < count:
            break
        before = rows[-1][0]
    return newest


def iter_scope_names(database: Database, tenant: Digest) -> Iterator[str]:
    """Yield the name of each scope of `tenant` that has a live record."""
    after = -1
    while rows := database.call_function("list_scopes", tenant, after, _PAGE_SIZE):
        names = {number: contents.scope for number, contents in _decrypt_scope_rows(database, rows)}
        for after, *_ in rows:
            if after in names:
                yield names[after]
            elif record := next(iter_records(database, tenant, after), None):
                yield record.scope


def _decrypt_scope_rows(database: Database, rows: Sequence[Row]) -> list[tuple[int, Contents]]:
    """Decrypt rows of a scope number and the columns of `efface.contents`, without the vector."""
    reordered = [(*columns, None, scope_number) for scope_number, *columns in rows]
    return [(row[-1], contents) for contents, row in decrypt_rows(database, reordered)]


def find_scope_names(database: Database, lineage_digest: Digest) -> list[str]:
    """Return the names of the scopes in which a live record has `lineage_digest`."""
    rows = database.call_function("find_scopes_by_digest", lineage_digest)
    return [contents.scope for contents in _decrypt_contents(database, rows)]


def find_references(database: Database, digests: list[Digest]) -> defaultdict[int, set[str]]:
    """Return the ids that a forget of `digests` would send to connected stores, by scope number.

    Subject ids are under 0.
    """
    references = defaultdict[int, set[str]](set)
    rows = database.call_function("find_affected_references", digests)
    for scope_number, contents in _decrypt_scope_rows(database, rows):
        references[scope_number].add(contents.key)
    return references


def get_reference_texts(database: Database, generations: Iterable[int]) -> dict[int, str | None]:
    """Return the text of each of the references `generations` that still has contents.

    The text is None if its key is destroyed.
    """
    rows = database.call_function("get_contents", [*generations], False)
    texts = {contents.generation: contents.key for contents in _decrypt_contents(database, rows)}
    return {row[0]: texts.get(row[0]) for row in rows}


def list_live_contents(
    database: Database, generations: Iterable[int], *, with_vectors: bool
) -> list[Contents]:
    """Return the contents of those of `generations` that are live."""
    rows = database.call_function("get_index_entries", [*generations], with_vectors)
    return _decrypt_contents(database, rows)


def list_live_ciphertexts(database: Database, generations: Iterable[int]) -> dict[int, str]:
    """Return the base64 ciphertext of those of `generations` that are live, for a replica store."""
    rows = database.call_function("get_index_entries", [*generations], False)
    return {generation: b64encode(ciphertext).decode() for generation, _, _, ciphertext, _ in rows}


def iter_stored_subjects(database: Database, tenant: Digest) -> Iterator[set[str]]:
    """Yield the subject ids in all of the tenant's contents, a page at a time."""
    after = 0
    while after is not None:
        *rows, (after, *_) = database.call_function(
            "scan_tenant_contents", tenant, after, _PAGE_SIZE
        )
        yield {
            subject
            for contents in _decrypt_contents(database, rows)
            for subject in (contents.decode_subjects() if contents.scope else [contents.key])
        }


def fetch_export_manifest(
    database: Database, subjects: list[Digest], page_bytes: int
) -> list[ManifestPage]:
    """List the generations about `subjects`, in pages whose contents total about `page_bytes`."""
    rows = database.call_function("get_export_manifest", subjects, page_bytes)
    return [ManifestPage(*row) for row in rows]


def fetch_export_page(
    database: Database, page: ManifestPage
) -> list[tuple[ManifestEntry, Contents]] | None:
    """Return the contents of `page`, or None if one of its entries was forgotten or purged."""
    entries = msgspec.json.decode(page.entries_json, type=list[ManifestEntry])
    rows = database.call_function("get_export_page", [entry.generation for entry in entries])
    if len(rows) != len(entries):
        return None
    by_generation = {entry.generation: entry for entry in entries}
    return [
        (by_generation[contents.generation], contents)
        for contents in _decrypt_contents(database, rows)
    ]
