"""The copies and mentions that an erasure does not reach, as certificate claims and sentences."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from efface_registry.models import BatchSummary, Receipt

if TYPE_CHECKING:
    from efface_workers.runtime.context import Context

_DESCRIPTIONS = {
    "keyring_backup_at": (
        "A keyring backup of {} is older than the scrub. Until it is replaced or removed, it can "
        "decrypt these records in the database's files, backups and WAL."
    ),
    "plaintext_backups_before": (
        "The database was encrypted on {}. Its backups and WAL from before then hold plaintext."
    ),
    "unknown_keys_until": (
        "The database was restarted or restored. The keys of any writes that this undid are kept "
        "until {}, so that a later restore can recover them."
    ),
    "mentions_scanned_at": (
        "Mentions were searched for at submission, on {}. Any that were written while the request "
        "waited to start remain: erase the person again, with mentions included."
    ),
}


def fetch_limit_claims(context: Context, request: Receipt | BatchSummary) -> dict[str, Any]:
    """Return the claims of `_DESCRIPTIONS` for `request`: each an ISO timestamp, or None."""
    # Verification needs no database driver.
    from efface_registry.repositories import keyring, mentions

    if isinstance(request, Receipt):
        scrubbed_at = request.scrubbed_at
        scanned_at = mentions.get_request_scan_time(context.database, request.position)
    else:
        scrubbed_at = request.finished_at if request.status == "scrubbed" else None
        scanned_at = mentions.get_batch_scan_time(context.database, request.id)
    retention_seconds = context.settings.tombstone_seconds
    limits = keyring.get_scrub_limits(context.database, scrubbed_at, retention_seconds)
    return dict(msgspec.to_builtins(limits._asdict() | {"mentions_scanned_at": scanned_at}))


def describe_limits(claims: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each limit in `claims`. Certificates of earlier releases have none."""
    return [
        template.format(f"{datetime.fromisoformat(claims[name]):%Y-%m-%d %H:%M:%S} UTC")
        for name, template in _DESCRIPTIONS.items()
        if claims.get(name)
    ]
