"""The result types of the operations on one connected store."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    store: str
    kind: str
    count: int
    meaning: str


@dataclass(frozen=True, slots=True)
class ExternalCopy:
    """A copy of a store that no scrub can reach, such as a WAL archive or a standby."""

    id: int
    description: str
    started_at: datetime
    """When the store first reported it."""
    ended_at: datetime | None
    """When an audit found that it receives no more data."""
    expires_at: datetime | None
    """`ended_at` plus the store's `external_retention_days`."""


@dataclass(frozen=True, slots=True)
class ConnectedStore:
    name: str
    type: str | None
    """None if the store is not in the caller's settings."""
    by: Literal["subject", "reference"]
    alive: bool
    """Whether its worker is responding."""
    pending: int
    """The number of requests that it has not acked."""
    check_error: str | None
    """Why its connector fails its check now. None if it passes."""
    method: Literal["overwritten", "deleted", "masked"]
    """How a purge removes its entries, as receipts state it."""
    scrubs: bool
    """Whether Efface also removes the bytes from its files."""
    audited_at: datetime | None
    findings: list[Finding]
    """Those of its last audit."""
    unscanned_reason: str | None
    """Why its last audit could not search it for forgotten people."""
    external_copies: list[ExternalCopy]


@dataclass(frozen=True, slots=True)
class ReapplyPreview:
    """The forgotten people whom a connected store holds. No person is counted twice."""

    store: str
    people: int
    """Those whom `reapply` erases."""
    unverified: int
    """Those found only by an integer id, of which no store can tell whether it has been reused.
    `reapply` erases them only with `include_unverified`."""
    reused: int
    """Forgotten integer ids that now belong to someone else. They are never erased."""


@dataclass(frozen=True, slots=True)
class ReapplyResult:
    store: str
    requests: list[str]
    """The id of each erased person's receipt."""
    unverified: int
    """The people who were left, as in ReapplyPreview."""
    reused: int
