"""Scrub epochs: opening them, listing what they cover, and recording each instance's progress."""

from typing import NamedTuple

from efface_registry.db.pool import Database
from efface_registry.repositories.cascade import PendingWork, commit_if_same_epoch


class ScrubState(NamedTuple):
    has_pending_targets: bool
    oldest_request_seconds: float | None
    is_running: bool
    last_duration_seconds: float
    seconds_since_scrub: float
    activity_counter: int
    """Changes with every write and every ledger entry."""


def get_scrub_state(database: Database) -> ScrubState:
    return ScrubState(*database.call_function("get_scrub_state")[0])


def open_scrub_epoch(database: Database, *, force: bool) -> list[str]:
    """Open an epoch if targets are pending or `force` is set. Returns the instances to notify."""
    return [name for (name,) in database.call_function("open_scrub_epoch", force)]


def claim_routine_scrub(database: Database, interval_seconds: float) -> bool | None:
    """Return None if no routine scrub is due, else whether a lease of key ids is open."""
    rows = database.fetch_rows(
        """
        UPDATE efface.installation SET routine_scrub_at = now()
        WHERE routine_scrub_at < now() - make_interval(secs => %s)
        RETURNING closed_key_id < efface._get_next_key_id()
        """,
        interval_seconds,
    )
    return bool(rows[0][0]) if rows else None


def enqueue_scopes(database: Database, scopes: list[int]) -> None:
    """Add `scopes` to the next scrub epoch."""
    database.call_function("schedule_scope_scrub", scopes)


def enqueue_retired_generations(database: Database, after: int, limit: int) -> int | None:
    """Add purged generations above `after` to the next epoch. Returns a cursor, or None if done."""
    cursor: int | None = database.call_function_value("collect_purged_generations", after, limit)
    return cursor


def list_scopes(database: Database, after_epoch: int, last_epoch: int) -> list[int]:
    query = """
        SELECT ARRAY (
            SELECT DISTINCT unnest(scopes) FROM efface.targets
            WHERE scrub_epoch > %s AND scrub_epoch <= %s)
    """
    return list(database.fetch_value(query, after_epoch, last_epoch))


def record_scrub(
    database: Database,
    work: PendingWork,
    residue: list[str],
    *,
    is_complete: bool,
    is_permanent: bool,
    seconds: float,
) -> None:
    """Record an instance's progress in `work.scrub_epoch`, and the `residue` that remains."""
    commit_if_same_epoch(
        database,
        work,
        "report_scrub",
        work.scrub_epoch,
        is_complete,
        residue,
        is_permanent,
        seconds,
    )


def withdraw_scrub_reports(database: Database, instance_id: int) -> None:
    """Make every request that is not yet scrubbed wait for the instance's next `record_scrub`."""
    database.call_function("withdraw_scrub_reports", instance_id)


def list_undeleted_generations(database: Database, after_epoch: int, last_epoch: int) -> list[int]:
    """Return the generations of these epochs whose ciphertext may still be in the primary."""
    return list(database.call_function_value("list_undeleted_generations", after_epoch, last_epoch))


def delete_contents(database: Database, generations: list[int]) -> None:
    database.call_function("delete_contents", generations)
