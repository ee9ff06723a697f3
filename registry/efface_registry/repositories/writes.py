"""Encrypting and committing writes. Postgres receives only digests, numbers and ciphertext."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from efface_registry.db.pool import Database, EncryptionRequired, Row
from efface_registry.digests import Digest
from efface_registry.encryption import RecordKey, encrypt_contents
from efface_registry.errors import (
    EffaceError,
    InvalidInput,
    MemoryExpired,
    MemoryForgotten,
    WriteConflict,
)
from efface_registry.repositories.key_leases import call_with_new_keys
from efface_registry.repositories.records import decrypt_rows

_MAX_SUBJECT_READS = 100
_WRITE_ERRORS: dict[str, tuple[type[EffaceError], str | None]] = {
    "forgotten": (MemoryForgotten, None),
    "needs_ticket": (
        MemoryForgotten,
        "This was forgotten and then reinstated. Data obtained since then can be written with "
        "a ticket() that was also taken since then",
    ),
    "future_ticket": (InvalidInput, "ticket is past the end of the ledger: take it from ticket()"),
    "unknown_source": (InvalidInput, "sources names a record that is not known"),
    "lineage_too_large": (
        InvalidInput,
        "sources bring more than 20,000 keys, scopes and subjects with them",
    ),
    "expired": (MemoryExpired, "The generation in expect has expired. Write afresh"),
    "conflict": (WriteConflict, None),
    "occupied": (WriteConflict, "The destination holds a record that is not a replica of this one"),
}


class WriteRequest(msgspec.Struct):
    """An `efface.write_request`: digests and numbers only."""

    kind: str
    key: Digest
    scope: Digest
    scope_number: int
    lineage_digests: list[Digest]
    source_digests: list[Digest]
    source_keys: list[Digest]
    source_generations: list[int | None]
    expect: int | None
    ticket: int | None
    ttl: float | None
    has_ttl: bool
    keeps_lineage: bool
    legacy_digests: list[Digest]
    key_id: int | None = None
    subjects_generation: int | None = None


@dataclass(slots=True, repr=False)
class Write:
    """A write that has passed every check that needs no database."""

    request: WriteRequest
    scope: str
    key: str
    subjects_json: str
    value_json: str
    vector: bytes | None


def write_records(
    database: Database, tenant: Digest, writes: Sequence[Write], forgotten_keys: set[Digest]
) -> list[int | EffaceError]:
    """Commit `writes` in order, and return the generation or the error of each.

    `forgotten_keys` is updated. It carries the keys refused as forgotten to the next call.
    """
    outcomes: list[int | EffaceError] = []
    for group in _split_at_overwrites(writes):
        rows = _commit_writes(database, tenant, group, forgotten_keys)
        for write, (generation, refusal) in zip(group, rows, strict=True):
            if refusal is None:
                forgotten_keys.discard(write.request.key)
                outcomes.append(generation)
                continue
            if refusal in ("forgotten", "needs_ticket"):
                forgotten_keys.add(write.request.key)
            error_type, message = _WRITE_ERRORS[refusal]
            outcomes.append(error_type(message))
    return outcomes


def _split_at_overwrites(writes: Sequence[Write]) -> Iterator[list[Write]]:
    """Start a transaction before a write that may keep the subjects of an uncommitted one."""
    group, keys = list[Write](), set[Digest]()
    for write in writes:
        if write.request.keeps_lineage and write.request.key in keys:
            yield group
            group, keys = [], set()
        group.append(write)
        keys.add(write.request.key)
    if group:
        yield group


def _commit_writes(
    database: Database, tenant: Digest, writes: list[Write], forgotten_keys: set[Digest]
) -> list[Row]:
    kept_subjects: dict[str, list[str]] = {}
    for _ in range(_MAX_SUBJECT_READS):
        send = partial(_send_writes, database, tenant, writes, forgotten_keys, kept_subjects)
        try:
            return call_with_new_keys(database, len(writes), send)
        except EncryptionRequired:
            kept_subjects = _read_kept_subjects(database, writes)
    raise WriteConflict("Other writes keep replacing this record. Try again")


def _read_kept_subjects(database: Database, writes: list[Write]) -> dict[str, list[str]]:
    """Return, by key digest, the subjects of the live records whose lineage `writes` keep."""
    requests = {write.request.key: write.request for write in writes if write.request.keeps_lineage}
    rows = database.call_function("get_records_by_key", [*requests])
    for request in requests.values():
        request.subjects_generation = None
    for generation, _, digest, *_ in rows:
        requests[digest.hex].subjects_generation = generation
    return {
        row[2].hex: contents.decode_subjects() for contents, row in decrypt_rows(database, rows)
    }


def _send_writes(
    database: Database,
    tenant: Digest,
    writes: list[Write],
    forgotten_keys: set[Digest],
    kept_subjects: dict[str, list[str]],
    keys: Iterator[RecordKey],
) -> list[Row]:
    requests, ciphertexts, vectors = [], [], []
    for write, key in zip(writes, keys, strict=True):
        request, subjects_json = write.request, write.subjects_json
        if request.keeps_lineage and (kept := kept_subjects.get(request.key)):
            subjects = dict.fromkeys([*kept, *msgspec.json.decode(subjects_json)])
            subjects_json = msgspec.json.encode([*subjects]).decode()
        request.key_id = key.key_id
        fields = write.scope, write.key, subjects_json, write.value_json
        ciphertext, vector = encrypt_contents(key, bytes.fromhex(request.key), fields, write.vector)
        requests.append(request)
        ciphertexts.append(ciphertext)
        vectors.append(vector)
    function_name = "track_references" if requests[0].kind == "reference" else "write"
    return database.fetch_rows(
        f"SELECT * FROM efface.{function_name}(%s, %s, %s, %b, %b)",
        tenant,
        msgspec.json.encode(requests).decode(),
        [key for request in requests for key in request.source_keys if key in forgotten_keys],
        ciphertexts,
        vectors if any(vectors) else None,
    )
