"""The scheduler's queries: worker notifications, audits, staged batches and their callbacks."""

import uuid

from efface_registry.db.pool import Database
from efface_registry.repositories.batches import make_lost_batch_error


def claim_notifications(database: Database) -> list[str]:
    """Return the instances that are due a notification, and record that they were sent one."""
    return [name for (name,) in database.call_function("claim_notifications")]


def record_broker_failure(database: Database, instances: list[str]) -> None:
    """Record, for `Status.outage`, that the broker did not accept these instances' messages."""
    database.call_function("record_broker_failure", instances)


def schedule_audit(database: Database, interval_seconds: float) -> None:
    database.call_function("schedule_audit", interval_seconds)


def fence_next_chunk(database: Database, batch_number: int) -> tuple[int, int, int | None]:
    """Return the batch's processed count, its size, and the newest position appended, if any.

    The size is 0 while the batch is scheduled or awaits approval.
    """
    [(processed_count, size, position)] = database.call_function(
        "process_batch_chunk", batch_number
    )
    if size is None:
        raise make_lost_batch_error()
    return processed_count, size, position


def list_unattended_batches(database: Database) -> list[int]:
    """Return the incomplete batches that no process has advanced recently."""
    return [number for (number,) in database.call_function("find_idle_batches")]


def finish_batches(database: Database, *, schedule_callbacks: bool) -> None:
    database.call_function("finish_batches", schedule_callbacks)


def is_job_accepted(database: Database, task_id: uuid.UUID | None) -> bool:
    query = "SELECT FROM efface.batches WHERE task = %s AND refusal IS NULL"
    return bool(database.fetch_rows(query, task_id))


def claim_callback(database: Database) -> int | None:
    """Return the number of a batch whose callback is due. The claim expires after a minute."""
    return next((number for (number,) in database.call_function("claim_callback")), None)


def schedule_waiting_callback(database: Database, batch_number: int) -> None:
    """Schedule a callback if the batch is scheduled or awaits approval, and has had none."""
    database.call_function("schedule_waiting_callback", batch_number)


def record_callback(
    database: Database,
    batch_number: int,
    was_finished: bool,
    error: str | None = None,
    retry_seconds: float = 0,
) -> None:
    """Record a delivery, or its `error` and the minimum delay before the next attempt."""
    database.call_function(
        "record_callback_attempt", batch_number, was_finished, error, float(retry_seconds)
    )
