"""The result types that the repositories return and the client exposes."""

from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Literal, get_args

type Stage = Literal["fenced", "erased", "scrubbed"]
type RequestStatus = Literal["fenced", "erased", "scrubbed", "held"]
type Reason = Literal["live", "ttl_expired", "absent"]
type Method = Literal["key_destroyed", "overwritten", "deleted", "masked", "confirmed", "retained"]
type RequestKind = Literal[
    "forget_subject", "forget_key", "forget_scope", "forget_tenant", "release"
]
type BatchSource = Literal["list", "file", "job", "transaction"]
type RowStatus = Literal[
    "awaiting_approval", "scheduled", "queued", "fenced", "erased", "scrubbed", "held", "cancelled"
]
type Role = Literal["viewer", "writer", "eraser", "admin"]

STAGES: tuple[Stage, ...] = ("fenced", "erased", "scrubbed")
ROLES: tuple[Role, ...] = get_args(Role.__value__)
WAITING_STATUSES = ("awaiting_approval", "scheduled")
MAX_POSITION = 2**63 - 1


@dataclass(frozen=True, slots=True)
class TableRows:
    """How many rows of one table were treated as `action` says, or in a preview would be."""

    table: str
    action: Literal["deleted", "masked", "retained", "shared"]
    """`masked` and `retained` rows remain. So do `shared` rows, which someone else also uses."""
    rows: int
    reason: str | None = None
    """For `retained`: the code that the erasure plan gives."""


@dataclass(frozen=True, slots=True)
class StoreAnswer:
    """The ack of one store instance for one request."""

    store: str
    instance: str
    outcome: Literal[
        "pending", "purged", "skipped", "retired", "confirmed", "retained", "not_asked"
    ]
    """`retired`: the instance never acked, and an operator retired it. `confirmed`: a
    processor or an operator confirmed a connected store's purge, which Efface did not verify.
    `retained`: the person was reinstated under a hold, so the store was left untouched.
    `not_asked`: the request named another id type than the store's, so it was not searched."""
    removed: int
    """0 with the outcome `purged` and no `tables`: an interrupted attempt's count is unknown."""
    at: datetime | None
    scrubs: bool
    """Whether Efface also removes the bytes from this store's files."""
    error: str | None
    is_connected: bool
    """Whether the application fills this store."""
    method: Method | None
    """How its entries were removed. `overwritten` removes their bytes, and `key_destroyed`
    makes every copy of them undecryptable. `masked` or `retained` if any row remains."""
    tables: list[TableRows] = field(default_factory=list)
    """For a SQL store: the person's rows by table and action."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """The progress of one forget. It holds no personal data."""

    id: str
    position: int
    status: RequestStatus
    reason: Reason
    """The target's state in the primary at the time of the forget."""
    records: int
    """The number of records and replicas that it erased."""
    held: int
    """How many generations a hold still keeps."""
    replayed: bool
    cascaded: list[str]
    skipped: list[str]
    pending: list[str]
    residue: list[str]
    """Descriptions of the bytes that remain, each with its cause and remedy."""
    stalled: bool
    """Whether that residue stays until an operator acts."""
    kind: str
    case: str | None
    actor: str | None
    hash: str
    fenced_at: datetime
    erased_at: datetime | None
    scrubbed_at: datetime | None
    stores: list[StoreAnswer]
    entries: int
    """How many entries the connected stores deleted or masked."""
    matched_nothing: bool
    """Whether neither the primary nor any store that has acked had matching data."""
    not_scrubbed: dict[str, Method]
    """The stores in which entries were only deleted, masked, confirmed or retained."""
    earlier_request: str | None = None
    """If it repeats a forget and matched nothing: the id of the request that found the data."""
    held_records: int = 0
    """How many of `held` are records. The others stand for entries in connected stores."""

    def has_reached(self, stage: Stage) -> bool:
        """Return whether the request is at `stage` or later. A held request is only fenced."""
        current_stage = "fenced" if self.status == "held" else self.status
        return STAGES.index(current_stage) >= STAGES.index(stage)


@dataclass(frozen=True, slots=True)
class Record:
    """One generation of a key. Its repr has no personal data, so it is safe to log."""

    scope: str = field(repr=False)
    key: str = field(repr=False)
    value: Any = field(repr=False)
    generation: int
    subjects: list[str] = field(repr=False)
    written_at: datetime
    expires_at: datetime | None
    replica: bool


@dataclass(frozen=True, slots=True)
class Hit:
    """One search result. Its repr has no personal data."""

    key: str = field(repr=False)
    value: Any = field(repr=False)
    score: float
    """BM25, cosine similarity, or for a hybrid search their reciprocal rank fusion."""
    generation: int
    scope: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Hold:
    """A legal hold. The registry does not store its subject's id, so `reason` identifies it."""

    position: int
    reason: str
    placed_at: datetime
    actor: str | None
    records: int | None = None
    """How many records it protected when it was placed. Only `hold` returns this."""
    unresolved: str | None = None
    """Why the person's other ids could not be read, if so. Only `hold` returns this."""
    stores: list[str] = field(default_factory=list, compare=False)
    """The connected stores that reported data of the person. Only `hold` returns this."""


@dataclass(frozen=True, slots=True)
class Due:
    """A request that has a clock and is not erased yet."""

    due: date
    overdue: bool
    held: bool
    request: str | None
    """None while it is queued: `batch` and `row` then identify it."""
    batch: str | None
    row: int | None
    law: str = "gdpr"
    received: date | None = None
    extended: bool = False
    case: str | None = None
    status: RowStatus = "fenced"


@dataclass(frozen=True, slots=True)
class Instance:
    name: str
    store: str
    state: Literal["active", "draining", "drained", "lost", "destroyed"]
    """`lost`: retired as dead. `destroyed`: and its disk has been declared destroyed."""
    alive: bool
    moving: bool
    slots: int
    """How many of its store's 256 slots it owns."""
    filling: int
    leaving: int
    search_url: str | None
    reason: str | None
    """Why it was retired."""
    retired_at: datetime | None
    unreached: int
    """The number of requests whose data it may have held when it was lost."""


@dataclass(frozen=True, slots=True)
class EmptyForgets:
    """Forgets that erased nothing, which is either correct or caused by a mistyped id."""

    count: int
    latest: list[str]
    """The ids of the latest ten."""


@dataclass(frozen=True, slots=True)
class Forgotten:
    """The result of `Client.lookup`: the covering forget, and whether it was reinstated."""

    receipt: Receipt
    reinstated: bool


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    """What the ledger records as the actor."""
    role: Role
    name: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None = None
    token: str | None = field(default=None, repr=False)
    """The secret. It is known only when the token is created."""


@dataclass(frozen=True, slots=True)
class Grant:
    """The identity and permissions of a valid secret."""

    actor: str
    role: Role
    tenant: str = field(repr=False)

    def allows(self, required_role: Role) -> bool:
        """Return whether this grant has `required_role`. All roles include viewer, admin all."""
        return required_role == "viewer" or self.role in (required_role, "admin")


@dataclass(frozen=True, slots=True)
class BatchSummary:
    id: str
    status: RowStatus | Literal["refused"]
    """The status of the least advanced request; `held` once only held ones remain, and
    `cancelled` if any is cancelled."""
    source: BatchSource
    case: str | None
    actor: str | None
    submitted_at: datetime
    finished_at: datetime | None
    requests: int
    """The sum of `queued`, `fenced`, `erased`, `scrubbed`, `held` and `cancelled`."""
    queued: int
    """Not fenced yet, which includes rows that are scheduled or await approval."""
    fenced: int
    erased: int
    scrubbed: int
    held: int
    records: int
    """The number of distinct records that this batch erased."""
    matched_nothing: int
    replayed: int
    """Requests that had been made before."""
    reinstated: int
    """The `replayed` requests whose target is reinstated. They were not run again."""
    duplicates: int
    left_out: int
    errors: int
    """`duplicates`, `left_out` and `errors` count the rows of a file that were not requests."""
    task: str | None
    refusal: str | None
    callback_error: str | None
    covered_with_data: int
    """Rows that were not run again, although their people have data again."""
    not_scrubbed: dict[str, Method]
    """The stores in which entries were only deleted, masked, confirmed or retained."""

    cancelled: int = 0
    """Requests that a cancellation stopped. Nothing of theirs was touched."""
    starts_at: datetime | None = None
    """The end of its grace period, if it was given one."""
    approved_at: datetime | None = None
    approved_by: str | None = None
    cancelled_at: datetime | None = None
    cancelled_by: str | None = None
    tables: dict[str, list[TableRows]] = field(default_factory=dict)
    """For each SQL store: the rows of all requests, by table and action."""


@dataclass(frozen=True, slots=True)
class RowResult:
    """The result of one row of a batch's file or list, whether or not it was a request."""

    row: int
    ticket_id: str | None
    """The file's own id for the row. None if it has none, or one that may be personal data."""
    result: str
    """A RowStatus, or `matched nothing`, `reinstated`, `has new data`, `duplicate`, `left out`
    or `error`."""
    detail: str
    records: int | None
    receipt: str | None
    """The id of its request. A duplicate has that of the row that it repeats."""
    due: date | None


@dataclass(frozen=True, slots=True)
class RowOutcome:
    row: int
    """The row of the file, or the 1-based index in the list."""
    status: RowStatus
    request: str | None
    """The id on its receipt, once it has one."""
    records: int
    matched_nothing: bool
    replayed: bool
    reinstated: bool
    due: date | None
    covered: bool
    """An earlier request covers this row of a file, so it was not run.
    The other fields describe that request."""
    has_data: bool
    """It is covered, and its person has data that was written since."""
    earlier_request: str | None = None
    """If `request` repeats a forget and found nothing: the request that found the data."""
    entries: int = 0
    """How many entries the connected stores deleted or masked."""


@dataclass(frozen=True, slots=True)
class Count:
    entries: int | None
    """None if the store could not be counted, which does not mean that it holds nothing."""
    error: str | None = None
    tables: list[TableRows] = field(default_factory=list, compare=False)
    """For a SQL store: the rows by table and action. `entries` counts deleted and masked ones."""


@dataclass(frozen=True, slots=True)
class Preview:
    records: int
    """The number of records that a forget hides. The next four counts are overlapping subsets."""
    derived: int
    """Reached through their sources."""
    replicas: int
    shared: int
    """Also about someone else."""
    held: int
    forgotten: bool
    on_hold: bool
    connected: dict[str, Count]
    """The entries to remove from each connected store."""
    expired: int = 0
    """Records that have expired and are not scrubbed yet. `records` does not include them."""

    @property
    def erasable(self) -> int:
        """The number of `records` that no hold keeps, which a forget erases at once."""
        return self.records - self.held
