"""The result types that describe the state of an installation and its workers."""

from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Literal

type WorkerState = Literal["up", "failing", "unresponsive", "unknown"]


@dataclass(frozen=True, slots=True)
class StoreStatus:
    name: str
    store: str
    role: str
    alive: bool
    """Whether its worker has handled a message in the last ten seconds."""
    pending: int
    """The number of requests that it has not acked."""
    failing: bool
    oldest_pending: int | None
    lag_seconds: float
    """The age of its oldest unacked request."""
    to_index: int
    to_purge: int
    """This and `to_index` stop counting at 100,000."""
    rounds_to_scrub: int
    residue: list[str]
    last_ack: datetime | None
    last_error: str | None
    last_error_at: datetime | None
    audited_at: datetime | None
    findings: dict[str, int]


@dataclass(frozen=True, slots=True)
class Deadlines:
    """Requests that have a legal clock and are not erased yet. Days are those of UTC."""

    running: int = 0
    overdue: int = 0
    due_in_a_week: int = 0
    held: int = 0
    """The number of `running` requests that a hold blocks."""
    next_due: date | None = None
    missed: int = 0
    """Requests that were not erased by their due date: `overdue`, and those erased late."""


@dataclass(frozen=True, slots=True)
class Intake:
    queued: int = 0
    """Requests of batches that are accepted but not fenced yet."""
    callbacks_owed: int = 0
    refused_jobs: int = 0
    """In the last 30 days."""
    scheduled: int = 0
    """Requests in their grace period. `queued` includes neither these nor `awaiting_approval`."""
    awaiting_approval: int = 0


@dataclass(frozen=True, slots=True)
class KeyringInstanceStatus:
    name: str
    verified: bool
    """False while its file is missing or damaged, or its worker is still checking it."""


@dataclass(frozen=True, slots=True)
class KeyringStatus:
    instances: list[KeyringInstanceStatus] = field(default_factory=list)
    backups: list[datetime] = field(default_factory=list)
    """The date of each recorded backup, the newest first."""
    has_second_copy: bool = False
    """Whether a backup is recorded, or verified instances advertise two or more hosts."""


@dataclass(frozen=True, slots=True)
class Status:
    position: int
    """The ledger's head."""
    watermark: int
    """Every forget up to this position is acked or skipped by every store."""
    scrub_watermark: int
    """Every forget up to this position is scrubbed."""
    unscrubbed_seconds: float
    """The age of the oldest request that is not scrubbed."""
    holds: int
    primary: StoreStatus
    stores: dict[str, StoreStatus] = field(default_factory=dict)
    deadlines: Deadlines = Deadlines()
    intake: Intake = Intake()
    lost_disks: dict[str, str] = field(default_factory=dict)
    """For each dead instance whose disk blocks the scrub watermark: the cause and the remedy."""
    keyring: KeyringStatus = field(default_factory=KeyringStatus)
    outage: Literal["scheduler", "broker"] | None = None
    """The component whose failure keeps notifications from all workers, if there is one."""
    counted_at: datetime | None = None
    """Set if `deadlines` and large `pending` counts are cached, and as of this time. Only the
    overview and the metrics use the cache, and only under a large backlog."""

    def get_worker_state(self, store: StoreStatus) -> WorkerState:
        """During an outage a healthy worker is silent too, so a silent one is `unknown`."""
        if store.alive:
            return "failing" if store.failing else "up"
        is_cause = self.outage == "scheduler" and store.role == "primary"
        return "unknown" if self.outage and not is_cause else "unresponsive"

    @property
    def residue(self) -> list[str]:
        stores = (self.primary, *self.stores.values())
        lines = [f"{store.name}: {line}" for store in stores for line in store.residue]
        return [*lines, *self.lost_disks.values()]
