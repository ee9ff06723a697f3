"""The events of a run: each call or observation, with its result and its start and end times."""

import math
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

# The target of a forget: "subject NAME", "scope NAME" or "key SCOPE KEY".
type Selector = str


def build_subject_selector(subject) -> Selector:
    return f"subject {subject}"


class Address(msgspec.Struct, frozen=True, array_like=True):
    scope: str
    key: str

    @property
    def selectors(self) -> frozenset[Selector]:
        kind, _, name = self.scope.partition(":")
        owner = [build_subject_selector(name)] if kind == "user" else []
        return frozenset([f"key {self.scope} {self.key}", f"scope {self.scope}", *owner])


class Version(msgspec.Struct, frozen=True, array_like=True):
    """Identifies one write: no two writes store the same word at the same address."""

    address: Address
    word: str


class Event(msgspec.Struct, tag=True, kw_only=True):
    start: float = 0
    end: float = 0


class Change(Event):
    outcome: Literal["done", "forgotten", "refused", "invalid", "unknown"] = "unknown"
    """`forgotten` and `invalid` are refusals too. `unknown` may commit at any later time."""
    interface: Literal["library", "http"] = "library"

    @property
    def may_commit(self):
        return self.outcome in ("done", "unknown")

    @property
    def latest_commit_time(self):
        return math.inf if self.outcome == "unknown" else self.end


class Write(Change, kw_only=True):
    version: Version
    selectors: frozenset[Selector]
    """Its own selectors and all inherited ones."""
    sources: list[Version] = []
    ttl: float | None = None
    is_replica: bool = False
    has_vector: bool = False
    """Whether the caller supplied a vector that contains the word's vector canary."""
    generation: int | None = None


class Delete(Change, kw_only=True):
    address: Address


class RowInsert(Change, kw_only=True):
    """The application inserted a row into the connected table."""

    selector: Selector
    word: str


class LedgerChange(Change, kw_only=True):
    """A change that enters the ledger, and so must survive a restore."""

    receipt: tuple[int, str] | None = None
    """The position and id of the request that the call returned."""


class Forget(LedgerChange, kw_only=True):
    selector: Selector
    status: Literal["queued", "fenced", "held", "erased", "scrubbed"] = "fenced"
    """A `queued` forget was accepted, and the workers will fence it."""
    pending_stores: list[str] = []
    awaited_stage: Literal["fenced", "erased", "scrubbed"] = "fenced"
    http_status: int | None = None


class Batch(LedgerChange, kw_only=True):
    """The submission of a batch. Each of its subjects also has a `Forget` event."""

    size: int
    id: str | None = None
    has_grace_period: bool = False
    is_cancelled: bool = False
    """Whether every row was cancelled. Such a batch has no `Forget` events."""


class Hold(LedgerChange, kw_only=True):
    selector: Selector
    reason: str
    """No two holds have the same reason."""


class Release(LedgerChange, kw_only=True):
    reason: str


class Link(LedgerChange, kw_only=True):
    selectors: tuple[Selector, Selector]


class Found(Event, kw_only=True):
    """The versions that a read, search, listing or export returned, with their generations."""

    operation: str
    versions: list[tuple[Version, int | None]]
    are_live: bool = True
    """False for the expired, overwritten or deleted versions that an export shows under a hold."""


class NotFound(Event, kw_only=True):
    address: Address
    is_forgotten: bool


class ActiveHolds(Event, kw_only=True):
    reasons: list[str]


class Watermarks(Event, kw_only=True):
    erased: int
    scrubbed: int
    unacked_positions: list[int]
    """Requests up to `erased` that lacked a store's ack just after the watermarks were read."""


class StoreContents(Event, kw_only=True):
    """The generations of one scope in a store, read without the registry's filter."""

    store: str
    scope: str
    generations: list[int]


class PrimaryContents(Event, kw_only=True):
    """The generations of one subject whose ciphertext and key both exist, live or not."""

    selector: Selector
    generations: list[int]


class KeyringContents(Event, kw_only=True):
    """The changes in one keyring instance's directory since its previous inspection."""

    instance: str
    added: list[int] = []
    """Generations whose keys can now be derived from a seed in some page, free pages included."""
    removed: list[int] = []
    destroyed: list[int] = []
    """Generations whose keys an intact file reports as destroyed for the first time."""


class TableContents(Event, kw_only=True):
    """The words of all rows in the connected table."""

    words: list[str]


class MissingIds(Event, kw_only=True):
    """Subjects whose requests were open because the connected table lacked a plain id."""

    selectors: list[Selector]


class Scan(Event, kw_only=True):
    canaries: dict[str, list[str]]
    """Every canary whose bytes were found, by location."""


class LedgerEntry(NamedTuple):
    position: int
    id: str
    kind: Literal["forget", "hold", "release", "link"]
    selectors: list[Selector | None]
    """None for a digest that no client named."""
    reason: str | None = None
    has_receipt: bool = True


class AuditFinding(NamedTuple):
    store: str
    kind: str
    item_count: int


class FinalState(Event, kw_only=True):
    """The state after the faults stopped and all work finished. Later events observe it too."""

    ledger: list[LedgerEntry]
    records: list[tuple[Version, int]]
    batch_sizes: dict[str, int] = {}
    audit: list[AuditFinding]
    audit_after_repair: list[AuditFinding]


class Fault(Event, kw_only=True):
    kind: str
    target: str


class Restore(Event, kw_only=True):
    """The database was replaced by its backup. Each backup follows the previous restore."""

    backup_start: float
    backup_end: float
    journal_position: int


class RebalanceCycle(Event, kw_only=True):
    """An extra instance received half of a store's slots, and was then drained."""

    store: str


class Failure(Event, kw_only=True):
    """An unexpected exception or a timeout."""

    message: str


type AnyEvent = (
    Write
    | Delete
    | RowInsert
    | Forget
    | Batch
    | Hold
    | Release
    | Link
    | Found
    | NotFound
    | ActiveHolds
    | Watermarks
    | StoreContents
    | PrimaryContents
    | KeyringContents
    | TableContents
    | MissingIds
    | Scan
    | FinalState
    | Fault
    | Restore
    | RebalanceCycle
    | Failure
)


def save_history(history, path: Path):
    path.write_bytes(msgspec.json.Encoder().encode_lines(history))


def load_history(path: Path):
    return msgspec.json.Decoder(AnyEvent).decode_lines(path.read_bytes())
