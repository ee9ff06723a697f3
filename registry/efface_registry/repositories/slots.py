"""The progress of slots that move between instances, as each instance's worker records it."""

from datetime import datetime

from efface_registry.db.pool import Database

ROUTE_TTL_SECONDS = 0.5
"""How long a client may cache a slot's route. The previous owner keeps its copy twice as long."""


def get_moves(
    database: Database, instance_id: int
) -> tuple[datetime, list[int] | None, list[int] | None]:
    """Return the snapshot's time, the slots to fill, and the slots that may be dropped."""
    return database.call_function("get_slot_moves", instance_id, 2 * ROUTE_TTL_SECONDS)[0]


def is_slot_moving(database: Database, instance_id: int, slot: int) -> bool:
    return bool(database.call_function_value("is_slot_moving", instance_id, slot))


def count_new_index_tasks(database: Database, instance_id: int, limit: int) -> int:
    """Count the index tasks that have not failed, up to `limit`."""
    return int(database.call_function_value("count_new_index_tasks", instance_id, limit))


def mark_slot_queued(database: Database, instance_id: int, slot: int, as_of: datetime) -> None:
    database.call_function("mark_slot_queued", instance_id, slot, as_of)


def begin_dropping(database: Database, instance_id: int, slots: list[int]) -> None:
    """Cancel the index tasks of `slots`, and add their scopes to the next scrub epoch."""
    database.call_function("begin_leaving_slots", instance_id, slots)


def mark_dropped(database: Database, instance_id: int, slots: list[int], as_of: datetime) -> None:
    database.call_function("mark_slots_dropped", instance_id, slots, as_of)


def advance_moves(database: Database, instance_id: int) -> bool:
    """Take over filled slots and release scrubbed ones. True if a draining instance has none."""
    return bool(database.call_function_value("advance_slot_moves", instance_id))


def finish_draining(database: Database, instance_name: str, orphan_slots: list[int]) -> bool:
    """Retire the instance and return True, unless it has `orphan_slots` to drop first."""
    return bool(database.call_function_value("finish_draining", instance_name, orphan_slots))
