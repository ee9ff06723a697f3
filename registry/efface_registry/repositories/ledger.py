"""Reading the ledger, checking its hash chain, and replaying it."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import batched

import msgspec

from efface_registry.db.pool import Database

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_PAGE_SIZE = 250
"""An entry that accepts a batch can have 300 KB of detail."""


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    position: int
    id: str
    at: datetime
    kind: str
    tenant: str | None
    digests: list[str]
    parent: str | None
    reason: str | None
    actor: str | None
    hash: str
    detail: str | None = None
    """JSON of digests, numbers and codes, for the kinds that need more than `digests`."""

    def is_successor_of(self, previous: Entry | None) -> bool:
        """Return whether this entry is intact and follows `previous` (see `_chain_entry`)."""
        position, previous_hash = (previous.position, previous.hash) if previous else (0, "")
        microseconds = (self.at - _EPOCH) // _MICROSECOND
        line = (
            f"{self.position}|{self.id}|{microseconds}|{self.kind}|{self.tenant or ''}|"
            f"{','.join(self.digests)}|{self.parent or ''}|{self.reason or ''}|{self.actor or ''}"
        )
        if self.detail is not None:
            line += f"|{self.detail}"
        expected = hashlib.sha256(bytes.fromhex(previous_hash) + line.encode()).hexdigest()
        return self.position == position + 1 and self.hash == expected


def fetch_page(database: Database, after: int, limit: int = _PAGE_SIZE) -> list[Entry]:
    """Return up to `limit` entries after the position `after`."""
    rows = database.fetch_rows(
        """
        SELECT position, id::text, at, kind, tenant::text, digests::text[], parent::text, reason,
            actor, encode(hash, 'hex'), detail
        FROM efface.ledger WHERE position > %s ORDER BY position LIMIT %s
        """,
        after,
        limit,
    )
    # In UTC whatever the session's zone, so that an entry has the same bytes in every process.
    return [
        Entry(position, entry_id, at.astimezone(UTC), *rest)
        for position, entry_id, at, *rest in rows
    ]


def iter_entries(database: Database, after: int = 0) -> Iterator[Entry]:
    """Yield every entry after the position `after`."""
    while entries := fetch_page(database, after):
        yield from entries
        if len(entries) < _PAGE_SIZE:
            return
        after = entries[-1].position


def find_first_break(chain: Iterable[Entry], previous: Entry | None = None) -> int | None:
    """Return the first position at which `chain`, which follows `previous`, is invalid."""
    for entry in chain:
        if not entry.is_successor_of(previous):
            return previous.position + 1 if previous else 1
        previous = entry
    return None


def replay_entries(database: Database, chain: Iterable[Entry], *, append: bool = False) -> int:
    """Apply the entries that the database lacks, and return their count.

    Each entry must get its original position, unless `append` lets it take the next free one.
    """
    applied_count = 0
    for chunk in batched(chain, _PAGE_SIZE, strict=False):
        rows = [msgspec.structs.replace(entry, hash=f"\\x{entry.hash}") for entry in chunk]
        applied_count += database.call_function_value(
            "replay_entries", msgspec.json.encode(rows).decode(), append
        )
    return applied_count


def get_head(database: Database) -> int:
    """Return the position of the last ledger entry, or 0 if the ledger is empty.

    A database that has restarted is first verified against the journal, or this raises Unverified.
    """
    position: int = database.call_function_value("get_ticket")
    return position
