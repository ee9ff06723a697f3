"""Reading a tenant's contents for a mention scan, and recording what the scan found."""

import struct
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import batched
from typing import NamedTuple

import msgspec

from efface_registry.db.pool import Database
from efface_registry.digests import Digest, Digests
from efface_registry.encryption import decrypt_fields
from efface_registry.identifiers import get_scope_subject
from efface_registry.repositories import records

_HEADER = struct.Struct(">q24sI")
"""A generation, its key id and digest as in the associated data, and its ciphertext's length."""
_KEY_ID = struct.Struct(">8xq20x")
_PAGE_SIZE = 2000
_PAGE_BYTES = 4 * 1024 * 1024
_CHUNK_SIZE = 5000
_STAGED_MENTIONS_PER_ENTRY = 20_000


class ScanPage(NamedTuple):
    """Decrypted generations. The lists are parallel."""

    headers: list[tuple[int, bytes, int]]
    fields: list[tuple[str, str, str, str]]
    """The scope, the key, and the JSON of the subjects and of the value."""

    def __repr__(self) -> str:
        return f"ScanPage(size={len(self.headers)})"

    def get_candidate(self, index: int, subject: Digest) -> Candidate:
        generation, header, _ = self.headers[index]
        return Candidate(subject, Digest(header[8:].hex()), generation)


class Candidate(NamedTuple):
    """A generation of `key` whose contents name `subject`."""

    subject: Digest
    key: Digest
    generation: int


class UntaggedMention(NamedTuple):
    candidate: Candidate
    is_live: bool
    is_held: bool


def get_horizon(database: Database, tenant: Digest) -> int:
    """Wait for the running writes of `tenant`, and return a generation that later ones exceed."""
    return int(database.call_function_value("get_scan_horizon", tenant))


def iter_pages(database: Database, tenant: Digest, after: int, horizon: int) -> Iterator[ScanPage]:
    """Yield the contents of the tenant's generations above `after`, up to `horizon`.

    Postgres reads the next page while this thread decrypts. No transaction spans two pages.
    """
    generations = _list_generations(database, tenant, after, horizon)

    def fetch_page(start: int) -> tuple[bytes, bytes, int]:
        page = generations[start : start + _PAGE_SIZE].tolist()
        [(headers, ciphertexts)] = database.call_function("get_scan_page", page, _PAGE_BYTES)
        if headers and len(ciphertexts) >= _PAGE_BYTES:
            del page[page.index(_HEADER.unpack(headers[-_HEADER.size :])[0]) + 1 :]
        return headers or b"", ciphertexts, start + len(page)

    with ThreadPoolExecutor(1, "efface-scan") as executor:
        pending = executor.submit(fetch_page, 0) if generations else None
        while pending:
            headers, ciphertexts, end = pending.result()
            pending = executor.submit(fetch_page, end) if end < len(generations) else None
            if headers:
                yield _decrypt_page(database, headers, ciphertexts)


def _list_generations(database: Database, tenant: Digest, after: int, horizon: int) -> array[int]:
    """Return the generations in ascending order, in which adjacent keys share their derivation."""
    packed = database.call_function_value("list_scan_generations", tenant, after, horizon)
    generations = array("q", packed or b"")
    if sys.byteorder == "little":
        generations.byteswap()
    return array("q", sorted(generations))


def _decrypt_page(database: Database, headers: bytes, ciphertexts: bytes) -> ScanPage:
    """A generation whose key is destroyed is omitted, as in `records.decrypt_rows`."""
    secrets = database.read_keys([key_id for (key_id,) in _KEY_ID.iter_unpack(headers)])
    page, end = ScanPage([], []), 0
    for header, secret in zip(_HEADER.iter_unpack(headers), secrets, strict=True):
        start, end = end, end + header[2]
        if secret is not None:
            page.headers.append(header)
            page.fields.append(decrypt_fields(secret, header[1], header[0], ciphertexts[start:end]))
    return page


def find_aliases(
    database: Database, digests: Digests, subjects: Sequence[Digest]
) -> Iterator[tuple[Digest, str | None]]:
    """Yield each other id of `subjects` with its subject, or None if no contents hold its text."""
    for chunk in batched(subjects, _PAGE_SIZE // 4, strict=False):
        rows = database.call_function("find_alias_generations", list(chunk))
        names = {
            digests.digest_subject(name): name
            for *_, generation in rows
            if generation is not None
            for name in _read_subjects(database, generation)
        }
        yield from ((chunk[index - 1], names.get(alias)) for index, alias, _ in rows)


def _read_subjects(database: Database, generation: int) -> Iterator[str]:
    rows = database.call_function("get_contents", [generation], False)
    for contents, _ in records.decrypt_rows(database, rows):
        yield from contents.decode_subjects() if contents.scope else [contents.key]
        if owner := get_scope_subject(contents.scope):
            yield owner


def filter_untagged(
    database: Database, candidates: Sequence[Candidate]
) -> Iterator[UntaggedMention]:
    """Yield those of `candidates` that are neither forgotten nor already about their subject."""
    for chunk in batched(candidates, _CHUNK_SIZE, strict=False):
        subjects, _, generations = map(list, zip(*chunk, strict=True))
        rows = database.call_function("filter_untagged_mentions", subjects, generations)
        yield from (UntaggedMention(chunk[index - 1], *flags) for index, *flags in sorted(rows))


def count_affected(
    database: Database, subjects: Sequence[Digest], candidates: Sequence[Candidate]
) -> tuple[int, int, int, int]:
    """Count the direct, derived, shared and held records that `candidates` add to a forget."""
    if not candidates:
        return 0, 0, 0, 0
    columns = map(list, zip(*candidates, strict=True))
    [(direct, derived, shared, held)] = database.call_function(
        "preview_mentions", list(subjects), *columns
    )
    return direct, derived, shared, held


def _build_columns(candidates: Sequence[Candidate]) -> dict[str, object]:
    return {
        "keys": [candidate.key for candidate in candidates],
        "generations": [candidate.generation for candidate in candidates],
    }


def encode_tags(
    tenant: Digest, candidates: Sequence[Candidate], horizon: int | None, actor: str | None
) -> str | None:
    """Return `Target.mentions` for the `candidates` of one subject, or None if there are none.

    The forget raises ScanOutdated if one of their keys was written after `horizon`.
    """
    if not candidates:
        return None
    call = {"tenant": tenant, "subject": candidates[0].subject, "actor": actor, "horizon": horizon}
    return msgspec.json.encode(call | {"mentions": _build_columns(candidates)}).decode()


def stage_mentions(
    database: Database,
    tenant: Digest,
    batch_id: str,
    by_subject: Mapping[Digest, Sequence[Candidate]],
    actor: str | None,
) -> None:
    """Record the mentions to tag when each subject's row of the batch `batch_id` is fenced."""
    rows, mention_count = [], 0
    for number, (subject, candidates) in enumerate(by_subject.items(), 1):
        rows.append({"subject": subject} | _build_columns(candidates))
        mention_count += len(candidates)
        if mention_count >= _STAGED_MENTIONS_PER_ENTRY or number == len(by_subject):
            document = msgspec.json.encode(rows).decode()
            database.call_function("stage_mentions", tenant, batch_id, document, actor)
            rows, mention_count = [], 0


def get_batch_scan_time(database: Database, batch_id: str) -> datetime | None:
    """Return when the batch `batch_id` scanned for mentions, if it then waited to start."""
    query = "SELECT max(mentions_scanned_at) FROM efface.batches WHERE id = %s"
    scanned_at: datetime | None = database.fetch_value(query, batch_id)
    return scanned_at


def get_request_scan_time(database: Database, position: int) -> datetime | None:
    """Return `get_batch_scan_time` of the batch that opened the request at `position`."""
    query = """
        SELECT max((SELECT mentions_scanned_at FROM efface.batches WHERE number = r.batch))
        FROM efface.batch_rows r WHERE position = %s AND NOT replayed
    """
    scanned_at: datetime | None = database.fetch_value(query, position)
    return scanned_at
