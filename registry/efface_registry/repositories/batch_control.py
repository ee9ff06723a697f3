"""Cancelling, approving and starting batches, and the installation's approval requirement."""

import uuid
from typing import Literal

from efface_registry.db.pool import Database
from efface_registry.repositories.batches import make_lost_batch_error

type Action = Literal["cancel", "approve", "start"]


def control_batch(database: Database, number: int, action: Action, actor: str | None) -> int:
    """Apply `action` to the batch `number`, and return the ledger position to journal."""
    position = database.call_function_value("control_batch", number, f"{action}_batch", actor)
    if position is None:
        raise make_lost_batch_error()
    return int(position)


def is_batch_waiting(database: Database, number: int) -> bool:
    """Return whether the batch `number` is scheduled or awaits approval."""
    query = """
        SELECT FROM efface.batches b, efface.get_ticket()
        WHERE number = %s AND efface._get_waiting_status(b) IS NOT NULL
    """
    return bool(database.fetch_rows(query, number))


def find_latest_batch_id(database: Database, first_id: uuid.UUID) -> uuid.UUID:
    """Return the id of the latest batch of the idempotency key whose first has `first_id`."""
    return uuid.UUID(str(database.call_function_value("find_latest_batch_id", first_id)))


def is_approval_required(database: Database) -> bool:
    return bool(database.call_function_value("_is_approval_required"))


def set_approval_required(database: Database, is_required: bool, actor: str | None) -> None:
    """Store the requirement, with a ledger entry if it changes."""
    database.call_function("set_approval_required", is_required, actor)
