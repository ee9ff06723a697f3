"""The rows of batches that are not fenced yet: what they would erase, and whom they cover."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from efface_registry.db.pool import Database
from efface_registry.digests import Digest

MAX_PREVIEW_ROWS = 1000
MAX_PREVIEW_RECORDS = 10_000
_MAX_BATCHES = 5


class PendingPreview(NamedTuple):
    """The first four fields count rows by the kind of their target."""

    tenants: int
    scopes: int
    keys: int
    people: int
    records: int
    """Live records, without those under emitted ids."""
    is_truncated: bool
    """`records` is a lower bound, because of MAX_PREVIEW_ROWS or MAX_PREVIEW_RECORDS."""
    mentions: int


class PendingBatch(NamedTuple):
    id: str
    waiting_status: Literal["scheduled", "awaiting_approval"] | None
    starts_at: datetime | None


def preview_pending_rows(database: Database, batch_id: str) -> PendingPreview:
    """Return what the unfenced rows of the batch `batch_id` match now."""
    [(kind_counts, *counts)] = database.call_function(
        "preview_pending_rows", batch_id, MAX_PREVIEW_ROWS, MAX_PREVIEW_RECORDS
    )
    return PendingPreview._make([*(kind_counts.get(tag, 0) for tag in "1234"), *counts])


def find_pending_batches(
    database: Database, tenant: Digest, digests: Sequence[Digest]
) -> list[PendingBatch]:
    """Return the oldest batches of `tenant` that have yet to fence one of `digests` or an alias."""
    rows = database.call_function("find_pending_batches", tenant, list(digests), _MAX_BATCHES)
    return [PendingBatch(*row) for row in rows]
