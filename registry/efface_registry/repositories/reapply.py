"""Comparing a connected store's ids with the fences, and erasing forgotten people again."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from efface_registry.db.pool import Database, Row
from efface_registry.digests import Digest
from efface_registry.repositories.key_leases import EncryptedIds, call_with_encrypted_ids


class StoredSubject(NamedTuple):
    """An id that a connected store holds."""

    name: str
    digest: Digest
    fence_digest: Digest
    """`digest`, or a legacy form of it."""

    def __repr__(self) -> str:
        return "StoredSubject()"


class Fence(NamedTuple):
    person: str | None
    """Equal for the ids of one person. None if they are held, or their request is open."""
    has_other_ids: bool
    """Whether the id was emitted for, or linked to, another id of the person."""
    purged_stores: list[str]
    """The stores in which that request found entries."""


def get_server_time(database: Database) -> datetime:
    server_time: datetime = database.fetch_value("SELECT clock_timestamp()")
    return server_time


def find_fenced_subjects(
    database: Database, tenant: Digest, subjects: Sequence[StoredSubject], since: datetime
) -> dict[StoredSubject, Fence]:
    """Return those of `subjects` that are fenced. A request erased after `since` counts as open."""
    rows = database.call_function(
        *("find_fenced_subjects", tenant, [subject.digest for subject in subjects]),
        *([subject.fence_digest for subject in subjects], since),
    )
    return {subjects[index]: Fence(*fence) for index, *fence in rows}


def reapply_forgets(
    database: Database,
    tenant: Digest,
    store: str,
    people: Sequence[Sequence[StoredSubject]],
    since: datetime,
    case: str | None,
    actor: str | None,
) -> dict[int, str]:
    """Open a request for each of `people` who is still as found at `since`.

    Returns the requests' ids by position.
    """
    person_numbers = [number for number, subjects in enumerate(people) for _ in subjects]
    subjects = [subject for person in people for subject in person]
    digests = [subject.digest for subject in subjects]

    def send_forgets(encrypted_ids: EncryptedIds) -> list[Row]:
        return database.call_function(
            *("reapply_forgets", tenant, store, person_numbers, digests),
            *([subject.fence_digest for subject in subjects], encrypted_ids, since, case, actor),
        )

    names = [subject.name for subject in subjects]
    return dict(call_with_encrypted_ids(database, digests, names, send_forgets))
