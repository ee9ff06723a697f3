"""Legal holds."""

from collections.abc import Collection
from typing import NamedTuple

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import MAX_POSITION, Hold


class HoldCoverage(NamedTuple):
    records: int
    requests: list[int]
    """The positions of the first requests that wait for the hold."""


def place_hold(
    database: Database, tenant: Digest, subject: Digest, reason: str, actor: str | None
) -> Hold:
    [row] = database.call_function("hold", tenant, subject, reason, actor)
    return Hold(*row)


def extend_holds(
    database: Database, tenant: Digest, subjects: Collection[Digest], actor: str | None
) -> int:
    """Extend each hold on one of a person's `subjects` to all. Returns the held record count."""
    return int(database.call_function_value("extend_holds", tenant, [*subjects], actor))


def release_hold(
    database: Database, tenant: Digest, subject: Digest, reason: str, actor: str | None
) -> int:
    """End the hold on `subject` that has `reason`, and return the release's ledger position."""
    return int(database.call_function_value("release", tenant, subject, reason, actor))


def find_holds(
    database: Database, tenant: Digest, before: int | None = None, limit: int | None = None
) -> list[Hold]:
    """Return up to `limit` holds of `tenant` below the position `before`, newest first."""
    rows = database.call_function("find_holds", tenant, before or MAX_POSITION, limit)
    return [Hold(*row) for row in rows]


def describe_holds(
    database: Database, positions: list[int], request_limit: int
) -> dict[int, HoldCoverage]:
    """Return what each of the holds at `positions` protects now, by position."""
    rows = database.call_function("describe_holds", positions, request_limit)
    return {position: HoldCoverage(*coverage) for position, *coverage in rows}


def find_subject_holds(database: Database, subject: Digest) -> list[Hold]:
    return [Hold(*row) for row in database.call_function("find_subject_holds", [subject])]


def find_request_holds(database: Database, position: int) -> list[Hold]:
    """Return the holds that keep the request at `position` from finishing."""
    return [Hold(*row) for row in database.call_function("find_request_holds", position)]


def release_at_position(
    database: Database, tenant: Digest, position: int, actor: str | None
) -> int | None:
    """As `release_hold`, for the hold at `position`. Returns None if `tenant` has no such hold."""
    released: int | None = database.call_function_value(
        "release_at_position", tenant, position, actor
    )
    return released
