"""The requests that are pending for a connected store, and its results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Literal, NamedTuple

import msgspec

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.encryption import RecordKey
from efface_registry.id_types import StoreTypes
from efface_registry.models import TableRows
from efface_registry.repositories.cascade import PendingWork, commit_if_same_epoch
from efface_registry.repositories.key_leases import call_with_new_keys, encrypt_ids

_RESOLUTION_CHUNK_SIZE = 250
"""The tenant's writes wait for one chunk."""


class Reference(msgspec.Struct, array_like=True):
    """The generation of a stored subject id or reference, and the first of its lineage digests."""

    generation: int
    digest: str


class PendingRequest(msgspec.Struct, array_like=True):
    position: int
    id: str
    subjects: list[str]
    references: list[Reference]
    blocked_reason: Literal["tenant", "held", "reinstated", "lost", "unnamed"] | None
    waits_for: Literal["resolution", "ids", "request", "group"] | None
    """`resolution`: this store's worker must resolve the person. `ids`: another's must. `request`:
    an earlier request for the person is pending. `group`: another worker erases this store."""
    resolved_types: list[str]
    """The id types that were given, or that the emitting stores were asked for."""
    emitted_types: dict[str, str]
    """The type of each of `subjects` that a store emitted."""
    was_acked: bool
    """Whether the store acked it before a restore."""
    is_partial: bool
    """Whether the store has already purged the person under another id."""


class EmittedId(NamedTuple):
    digest: Digest
    type: str
    name: str

    def __repr__(self) -> str:
        return f"EmittedId(type={self.type!r})"


class ResolvedRequest(NamedTuple):
    position: int
    types: list[str]
    related_digests: list[str]
    """Every digest of the person, for holds."""
    emitted_ids: list[EmittedId]


@dataclass(slots=True)
class PurgeResult:
    """One request's result. It is acked if `error` is None, and otherwise retried."""

    removed_count: int = 0
    error: str | None = None
    retry_seconds: float | None = None
    """None selects exponential backoff."""
    method: str | None = None
    """How this person's rows were treated. None if the store has one method."""
    tables: Sequence[TableRows] = ()


NOT_ASKED = "not_asked"
"""The `method` of a result that gets this outcome: the store is for another type of id."""


class PurgeAttempt(msgspec.Struct):
    """Requests whose purge a store may have committed without an ack."""

    positions: list[int]
    tables: Sequence[TableRows] | None = None
    """The row counts of each request, or None if the store did not report them."""


def record_attempts(
    database: Database, work: PendingWork, attempt_id: str, attempts: Sequence[PurgeAttempt]
) -> None:
    text = msgspec.json.encode(attempts).decode()
    commit_if_same_epoch(database, work, "record_purge_attempt", attempt_id, text)


def list_attempts(database: Database, work: PendingWork) -> list[PurgeAttempt]:
    return database.call_function_json(PurgeAttempt, "list_purge_attempts", work.instance_id)


def set_subject_id_type(database: Database, id_type: str | None) -> None:
    """Record the setting. Raises SetupError if it has changed since subjects were named."""
    database.call_function("set_subject_id_type", id_type)


def set_store_types(database: Database, name: str, types: StoreTypes, group: str | None) -> None:
    """Record the id types of the store `name`, and the `group` that it is erased with."""
    matched, emitted = sorted(types.matched), sorted(types.emitted)
    database.call_function("set_store_types", name, matched, emitted, group)


def list_pending_requests(database: Database, work: PendingWork) -> list[PendingRequest]:
    return database.call_function_json(
        PendingRequest, "get_pending_purges", work.instance_id, work.positions
    )


def record_results(
    database: Database,
    work: PendingWork,
    requests: Sequence[PendingRequest],
    results: Mapping[str, PurgeResult],
    ledger_head: int,
    attempt_id: str,
) -> None:
    """Ack or defer `requests`. `results` is by request id; `ledger_head` precedes the purge."""
    ordered = [results[request.id] for request in requests]
    succeeded = [request for request in requests if not results[request.id].error]
    commit_if_same_epoch(
        *(database, work, "report_purge_results", [request.position for request in requests]),
        [result.removed_count for result in ordered],
        [result.error for result in ordered],
        [result.retry_seconds for result in ordered],
        [subject for request in succeeded for subject in request.subjects],
        ledger_head,
        [result.method for result in ordered],
        [
            msgspec.json.encode(result.tables).decode() if result.tables else None
            for result in ordered
        ],
        attempt_id,
    )


def postpone_requests(database: Database, work: PendingWork, positions: list[int]) -> None:
    commit_if_same_epoch(database, work, "postpone_purges", positions)


def list_group_members(database: Database, work: PendingWork) -> dict[str, int]:
    """Return the instance id of each store that this instance erases together with its own."""
    return dict(database.call_function("list_group_members", work.instance_id))


def record_resolutions(
    database: Database, work: PendingWork, requests: Sequence[ResolvedRequest]
) -> None:
    """Fence and store the emitted ids of `requests`, and resume the stores that wait for them."""

    def send_chunk(chunk: Sequence[ResolvedRequest], keys: Iterator[RecordKey]) -> None:
        documents = [
            {
                "position": request.position,
                "types": request.types,
                "related": request.related_digests,
                "emitted": [
                    {
                        "digest": digest,
                        "type": id_type,
                        "encrypted_id": encrypt_ids(keys, [digest], [name])[0],
                    }
                    for digest, id_type, name in request.emitted_ids
                ],
            }
            for request in chunk
        ]
        text = msgspec.json.encode(documents).decode()
        commit_if_same_epoch(database, work, "record_resolutions", text)

    for chunk in batched(requests, _RESOLUTION_CHUNK_SIZE, strict=False):
        key_count = sum(len(request.emitted_ids) for request in chunk)
        call_with_new_keys(database, key_count, partial(send_chunk, chunk))


def drop_unreadable_identifiers(database: Database, generations: list[int]) -> None:
    """Delete the subject ids `generations`, whose keys are destroyed."""
    database.call_function("drop_unreadable_identifiers", generations)


def has_holds(database: Database) -> bool:
    return bool(database.fetch_value("SELECT EXISTS (SELECT FROM efface.holds)"))


def find_held_subjects(database: Database, digests: Iterable[str]) -> set[str]:
    return {digest for (digest,) in database.call_function("find_held_subjects", [*digests])}


def has_acked_since(database: Database, work: PendingWork, after_epoch: int) -> bool:
    """Whether the store acked an unscrubbed request in a scrub epoch above `after_epoch`."""
    arguments = work.instance_id, after_epoch, work.scrub_epoch
    return bool(database.call_function_value("has_acks_in_epochs", *arguments))
