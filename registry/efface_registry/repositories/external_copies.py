"""The copies of a store that no scrub can reach, such as a WAL archive."""

from collections.abc import Iterable

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.repositories.cascade import PendingWork, commit_if_same_epoch
from efface_registry.store_models import ExternalCopy


def record_copies(
    database: Database, work: PendingWork, descriptions: Iterable[str], *, is_exhaustive: bool
) -> None:
    """Record that these copies exist. If `is_exhaustive`, the store's other copies have ended."""
    commit_if_same_epoch(database, work, "report_external_copies", [*descriptions], is_exhaustive)


def list_copies(database: Database, store: str) -> list[ExternalCopy]:
    return [ExternalCopy(*row) for row in database.call_function("list_external_copies", store)]


def set_retention(database: Database, store: str, retention_days: float | None) -> None:
    query = "UPDATE efface.instances SET external_retention = %s * interval '24 h' WHERE name = %s"
    database.fetch_rows(query, retention_days, store)


def confirm_removal(
    database: Database,
    tenant: Digest,
    store: str,
    copy_id: int | None,
    reason: str,
    actor: str | None,
) -> int:
    """Remove the copy `copy_id` of `store`, or all of them. Returns the ledger position."""
    arguments = tenant, store, copy_id, reason, actor
    return int(database.call_function_value("confirm_copy_removal", *arguments))
