"""Reading the receipts of requests. They hold no personal data."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import batched
from uuid import UUID

import msgspec

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import Reason, Receipt, RequestStatus, StoreAnswer


class _StoredReceipt(msgspec.Struct):
    """The JSON that `efface.get_receipt` returns."""

    id: str
    position: int
    status: RequestStatus
    kind: str
    hash: str
    case: str | None
    actor: str | None
    reason: Reason
    records: int
    held: int
    fenced_at: datetime
    erased_at: datetime | None
    scrubbed_at: datetime | None
    stores: list[StoreAnswer]
    residue: list[str]
    stalled: bool
    matched_nothing: bool
    earlier_request: str | None
    held_records: int


_decode_receipt = msgspec.json.Decoder(_StoredReceipt).decode


def parse_receipt(text: str, *, replayed: bool = False) -> Receipt:
    """Decode the JSON `text` of `efface.get_receipt`, and derive the lists of stores."""
    stored = _decode_receipt(text)
    pending = _get_stores_with_outcome(stored, "pending")
    cascaded = (
        _get_stores_with_outcome(stored, "purged") | _get_stores_with_outcome(stored, "confirmed")
    ) - pending
    return Receipt(
        **msgspec.structs.asdict(stored)
        | {
            name: timestamp.astimezone(UTC)
            for name in ("fenced_at", "erased_at", "scrubbed_at")
            if (timestamp := getattr(stored, name))
        },
        replayed=replayed,
        pending=sorted(pending),
        cascaded=sorted(cascaded),
        skipped=sorted(_get_stores_with_outcome(stored, "skipped") - pending - cascaded),
        entries=sum(ack.removed for ack in stored.stores if ack.is_connected),
        not_scrubbed={
            ack.store: ack.method
            for ack in stored.stores
            if ack.method and ack.method not in ("overwritten", "key_destroyed")
        },
    )


def _get_stores_with_outcome(stored: _StoredReceipt, outcome: str) -> set[str]:
    """The keyring holds no records, so it has no part in the cascade to `erased`."""
    return {ack.store for ack in stored.stores if ack.outcome == outcome} - {"keyring"}


def fetch_receipts(database: Database, requests: Sequence[tuple[int, bool]]) -> Iterator[Receipt]:
    """Yield the receipt of each (position, replayed) pair in `requests`, in order."""
    for page in batched(requests, 500, strict=False):
        texts = database.call_function_text("get_receipts", [position for position, _ in page])
        for text, (_, replayed) in zip(texts, page, strict=True):
            yield parse_receipt(text, replayed=replayed)


def find_receipt(database: Database, tenant: Digest, request_id: UUID) -> Receipt | None:
    """Return the receipt of the request `request_id`, if it belongs to `tenant`."""
    rows = database.fetch_rows(
        """
        SELECT efface.get_receipts(ARRAY[position])::text
        FROM efface.ledger JOIN efface.requests USING (position) WHERE id = %s AND tenant = %s
            AND efface.get_ticket() >= 0  -- A restored database may have yet to replay it.
        """,
        *(request_id, tenant),
    )
    return parse_receipt(rows[0][0]) if rows else None


def find_receipt_at(database: Database, tenant: Digest, position: int) -> Receipt | None:
    """Return the receipt of the request at the ledger `position`, if it belongs to `tenant`."""
    rows = database.fetch_rows(
        """
        SELECT efface.get_receipts(ARRAY[position])::text
        FROM efface.ledger JOIN efface.requests USING (position) WHERE position = %s AND tenant = %s
        """,
        *(position, tenant),
    )
    return parse_receipt(rows[0][0]) if rows else None


def find_opened_receipt(database: Database, position: int) -> Receipt | None:
    """Return the receipt of the request that the entry at `position` opened, if it opened one."""
    text = database.fetch_value("SELECT efface.get_receipt(%s)::text", position)
    return parse_receipt(text) if text else None
