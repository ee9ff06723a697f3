"""Groups of subject ids that identify one person."""

from collections.abc import Sequence

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.repositories.erasures import Target
from efface_registry.repositories.key_leases import call_with_encrypted_ids


def link_subjects(
    database: Database,
    tenant: Digest,
    subjects: Sequence[Target],
    is_confirmed: bool,
    actor: str | None,
) -> int | None:
    """Link `subjects`. If one was forgotten, returns the position of the request that opens."""
    digests, names = [target.digest for target in subjects], [target.name for target in subjects]
    position: int | None = call_with_encrypted_ids(
        *(database, digests, names),
        lambda ids: database.call_function_value("link", tenant, digests, ids, is_confirmed, actor),
    )
    return position


def unlink_subject(database: Database, tenant: Digest, subject: Digest, actor: str | None) -> int:
    """Remove `subject` from its group, and return the ledger position of the change."""
    return int(database.call_function_value("unlink", tenant, subject, actor))
