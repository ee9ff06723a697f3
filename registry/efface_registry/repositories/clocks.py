"""The legal deadlines of requests."""

from datetime import date
from uuid import UUID

from efface_registry.db.pool import Database
from efface_registry.deadlines import Clock, Law
from efface_registry.digests import Digest
from efface_registry.errors import MemoryNotFound
from efface_registry.models import Due
from efface_registry.status_models import Deadlines

_SETTLE_BATCH_SIZE = 1000


def list_due(database: Database, tenant: Digest, limit: int, *, cached: bool = False) -> list[Due]:
    """Return up to `limit` running clocks of `tenant`, earliest deadline first.

    `cached` reads the status cache, which has `status.CACHED_CLOCK_COUNT` of them.
    """
    return [Due(*row) for row in database.call_function("list_due_requests", tenant, limit, cached)]


def count_deadlines(database: Database, tenant: Digest | None, *, cached: bool) -> Deadlines:
    """Count the running clocks and missed deadlines of `tenant`, or of all tenants for None."""
    return Deadlines(*database.call_function("get_deadline_counts", tenant, cached)[0])


def settle_clocks(database: Database) -> None:
    """Record whether each of the next clocks whose due date has passed was missed."""
    database.call_function("settle_clocks", _SETTLE_BATCH_SIZE)


def list_cases(database: Database, position: int) -> list[str]:
    """Return every case that was given with the request at `position`, oldest first."""
    return list(database.call_function_value("list_request_cases", position))


def get_clock(database: Database, tenant: Digest, request_id: UUID) -> tuple[int, Clock | None]:
    """Return a request's position and clock. Raises MemoryNotFound if `tenant` lacks it."""
    rows = database.fetch_rows(
        """
        SELECT position, received, law, extended, due, extended_late
        FROM efface.ledger JOIN efface.requests USING (position)
        LEFT JOIN efface.clocks USING (position) WHERE id = %s AND tenant = %s
            AND efface.get_ticket() >= 0  -- A restored database may have yet to replay it.
        """,
        *(request_id, tenant),
    )
    if not rows:
        raise MemoryNotFound("This tenant has no request with that id")
    [(position, received, law, extended, due, is_late)] = rows
    return position, received and Clock(received, Law(law), extended, due, is_late)


def extend_clock(
    database: Database, tenant: Digest, position: int, due: date, actor: str | None
) -> int:
    """Extend the request at `position` to `due`, and return the ledger position to journal."""
    return int(database.call_function_value("extend_clock", tenant, position, due, actor))
