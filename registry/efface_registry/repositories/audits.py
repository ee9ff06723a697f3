"""Opening an audit and following its progress."""

from typing import Literal, NamedTuple

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import EmptyForgets, Reason


class ConnectorState(NamedTuple):
    name: str
    by: Literal["subject", "reference"]
    method: Literal["overwritten", "deleted", "masked"]
    scrubs: bool
    unscanned_reason: str | None


def open_audit(database: Database, repair: bool) -> int:
    """Request an audit from every instance, and return its number."""
    return int(database.call_function_value("open_audit", repair))


def find_unaudited_instances(database: Database, audit_number: int) -> set[str]:
    query = "SELECT name FROM efface.instances WHERE retired_at IS NULL AND audit_number < %s"
    return {name for (name,) in database.fetch_rows(query, audit_number)}


def repeat_audit(database: Database, store: str) -> None:
    """Make the connected `store` repeat the latest audit."""
    query = "UPDATE efface.instances SET audit_number = audit_number - 1 WHERE name = %s"
    database.fetch_rows(query, store)


def record_unscanned_reason(database: Database, instance_id: int, reason: str | None) -> None:
    query = "UPDATE efface.instances SET unscanned_reason = %s WHERE id = %s"
    database.fetch_rows(query, reason, instance_id)


def list_connector_states(database: Database, tenant: Digest) -> list[ConnectorState]:
    query = """
        SELECT name, CASE WHEN scope IS NULL THEN 'subject' ELSE 'reference' END,
            efface._get_removal_method('purged', scrubs, method), scrubs, unscanned_reason
        FROM efface._get_connected_stores(%s) c JOIN efface.instances i ON i.id = c.instance
        ORDER BY name
    """
    return [ConnectorState(*row) for row in database.fetch_rows(query, tenant)]


def count_empty_forgets(database: Database, tenant: Digest, reason: Reason) -> EmptyForgets:
    """Count the forgets of `tenant` that erased no live record, for `reason`."""
    rows = database.fetch_rows(
        """
        SELECT count(*) OVER (), id::text
        FROM efface.requests r JOIN efface.ledger USING (position)
        WHERE r.reason = %s AND tenant = %s
            AND (r.reason <> 'absent' OR efface._has_no_matches(r))
        ORDER BY position DESC LIMIT 10
        """,
        *(reason, tenant),
    )
    return EmptyForgets(rows[0][0] if rows else 0, [request_id for _, request_id in rows])
