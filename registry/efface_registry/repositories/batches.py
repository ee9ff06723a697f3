"""Staging a batch of requests, previewing it, and reading its progress."""

import hashlib
import hmac
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import msgspec
import psycopg
from psycopg.rows import tuple_row

from efface_registry.db.pool import Database, Row, convert_driver_error
from efface_registry.deadlines import Clock, Law
from efface_registry.digests import Digest, Digests
from efface_registry.encryption import RecordKey
from efface_registry.errors import InvalidInput, MemoryNotFound
from efface_registry.identifiers import check_code, check_key, reject_personal_code
from efface_registry.models import BatchSource, BatchSummary, RowOutcome, TableRows
from efface_registry.repositories import key_leases
from efface_registry.repositories.erasures import EmittedDigests
from efface_registry.repositories.subjects import SubjectResolver

MAX_REQUESTS = 2_000_000
_STAGE_SQL = "SELECT * FROM efface.stage_batch(%s::uuid, %s, %s::json, %s::json)"
_PAGE_SIZE = 5000


class Item(msgspec.Struct, omit_defaults=True, gc=False):
    """One request of a batch, before it is staged."""

    row: int
    digest: Digest
    parent: Digest | None = None
    name: str | None = None
    """A subject's plain id. It is never sent."""
    encrypted_id: str | None = None
    """`name`, encrypted. It is sent only if a connected store needs it."""
    received: date | None = None
    law: Law | None = None
    extended: bool | None = None
    due: date | None = None
    has_data: bool | None = None
    """An earlier request covers it, and a connected store has entries for it again."""

    def __repr__(self) -> str:
        return f"Item(row={self.row})"

    def set_clock(self, clock: Clock | None) -> Item:
        if clock:
            self.received, self.law = clock.received, clock.law
            self.extended, self.due = clock.extended, clock.due
        return self


class FileRow(msgspec.Struct, omit_defaults=True, gc=False):
    """What is kept of a file's row that has a ticket id, or is not a request."""

    row: int
    ticket_id: str | None = None
    result: str | None = None
    """None for a request."""
    detail: str | None = None
    of_row: int | None = None
    request: str | None = None
    """When it is read: the id of the request that a duplicate repeats."""


class Submission(msgspec.Struct, kw_only=True):
    """The attributes of a batch, without its requests."""

    id: str
    tenant: Digest
    source: BatchSource
    reason: str | None = None
    actor: str | None = None
    task: uuid.UUID | None = None
    refusal: str | None = None
    duplicates: int = 0
    left_out: int = 0
    errors: int = 0
    skips_covered: bool = False
    includes_mentions: bool = False
    grace_seconds: float | None = None
    needs_approval: bool = False
    """The database's own requirement applies even if this is False."""
    default_actor: str | None = None
    """Recorded in place of a missing `actor` if the batch needs approval."""
    file_rows: list[FileRow] = []


class BatchHandle(NamedTuple):
    id: str
    number: int
    size: int


class ItemPreview(NamedTuple):
    """What a forget of one item would erase. The lists are generations, or None if empty."""

    matched: bool
    forgotten: bool
    on_hold: bool
    records: list[int] | None
    direct: list[int] | None
    replicas: list[int] | None
    shared: list[int] | None
    held: list[int] | None


class CoveredItem(NamedTuple):
    """An item that an earlier request covers."""

    item: Item
    is_erased: bool
    has_records: bool


def make_subject_item(
    resolver: SubjectResolver,
    row: int,
    subject: object,
    field: str = "subject",
    id_type: object = None,
) -> Item:
    name = resolver.resolve_subject(subject, field, id_type)
    return Item(row, resolver.digests.digest_subject(name), name=name)


def make_key_item(resolver: SubjectResolver, row: int, scope: object, key: object) -> Item:
    address = resolver.digests.get_address(resolver.resolve_scope(scope), check_key(key))
    return Item(row, address.key, address.scope)


def sign_digest(digests: Digests, digest: Digest) -> str:
    """Return `digest` with a MAC, so that a job can name only digests that Efface issued."""
    return f"efd1.{digest}.{digests.derive_secret(f'seal {digest}')[:30]}"


def make_digest_item(digests: Digests, row: int, text: object, field: str) -> Item:
    """Verify `text`, a result of `sign_digest`. Raises InvalidInput, naming `field`."""
    token = check_key(text, field).strip()
    digest = Digest(token.removeprefix("efd1.").partition(".")[0])
    if not hmac.compare_digest(token.encode(), sign_digest(digests, digest).encode()):
        raise InvalidInput(f"{field} is not a digest that this Efface gave out for this tenant")
    return Item(row, digest)


def derive_batch_id(digests: Digests, idempotency_key: object) -> uuid.UUID:
    """Return the id of the first batch that has `idempotency_key`."""
    key = check_key(idempotency_key, "idempotency_key")
    return uuid.UUID(digests.derive_secret(f"batch {key}"))


def make_submission(
    digests: Digests,
    source: BatchSource,
    case: object,
    idempotency_key: object = None,
    **attributes: Any,
) -> Submission:
    """Describe a batch. `idempotency_key` may be personal, so the batch's id is its digest."""
    batch_id = uuid.uuid4()
    if idempotency_key is not None:
        batch_id = derive_batch_id(digests, idempotency_key)
    reason = None if case is None else check_code(case, "case")
    return Submission(
        id=str(batch_id), tenant=digests.tenant, source=source, reason=reason, **attributes
    )


def _prepare_staging(
    database: Database, batch: Submission, items: Sequence[Item], is_tenant_named: bool
) -> tuple[int, Callable[[Iterator[RecordKey]], tuple[object, ...]]]:
    """Return a number of keys, and a function from those keys to the arguments of `_STAGE_SQL`."""
    if len(items) > MAX_REQUESTS:
        raise InvalidInput(f"A batch can have at most {MAX_REQUESTS:,} requests")
    reject_personal_code(batch.reason, "case", (item.name for item in items))
    [(key_check, needs_ids, _)] = database.fetch_rows(
        """
        SELECT key_check, EXISTS (SELECT FROM efface._get_connected_stores(%s) WHERE scope IS NULL),
            efface.get_ticket()
        FROM efface.installation
        """,
        batch.tenant,
    )
    names = [item.name if needs_ids else None for item in items]
    targets = "".join(sorted({item.digest for item in items}))
    totals = {"size": len(items), "fingerprint": hashlib.sha256(targets.encode()).hexdigest()[:32]}

    def build_arguments(keys: Iterator[RecordKey]) -> tuple[object, ...]:
        encrypted_ids = key_leases.encrypt_ids(keys, (item.digest for item in items), names)
        rows = [
            msgspec.structs.replace(item, name=None, encrypted_id=encrypted_id)
            for item, encrypted_id in zip(items, encrypted_ids, strict=True)
        ]
        documents = msgspec.structs.asdict(batch) | totals, rows
        texts = (msgspec.json.encode(document).decode() for document in documents)
        return key_check, is_tenant_named, *texts

    return len(names) - names.count(None), build_arguments


def stage_batch(
    database: Database, batch: Submission, items: Sequence[Item], is_tenant_named: bool
) -> int:
    """Stage all of `items` or none, append them to the ledger, and return the batch's number."""
    key_count, build_arguments = _prepare_staging(database, batch, items, is_tenant_named)
    number: int = key_leases.call_with_new_keys(
        database, key_count, lambda keys: database.fetch_value(_STAGE_SQL, *build_arguments(keys))
    )
    while not (is_accepted := database.call_function_value("accept_batch", number)):
        if is_accepted is None:
            raise make_lost_batch_error()
    return number


def stage_in_transaction(
    database: Database,
    connection: psycopg.Connection[Any],
    batch: Submission,
    items: Sequence[Item],
    is_tenant_named: bool,
) -> str:
    """Stage `batch` in the current transaction of an application's `connection`. Returns its id."""
    key_count, build_arguments = _prepare_staging(database, batch, items, is_tenant_named)
    is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    try:
        with (
            connection.transaction() if connection.autocommit and is_idle else nullcontext(),
            # The application's own cursor class may interpolate arguments into the query text.
            psycopg.Cursor(connection, row_factory=tuple_row) as cursor,
        ):
            keys: Iterator[RecordKey] = iter(())
            if key_count:  # A closed lease would abort the application's transaction.
                cursor.execute(key_leases.PIN_SQL)
                keys = key_leases.lease_new_keys(database, key_count)
            [(_, batch_id)] = cursor.execute(_STAGE_SQL, build_arguments(keys))
    except psycopg.Error as error:
        raise convert_driver_error(error) from None
    return str(batch_id)


def make_lost_batch_error() -> MemoryNotFound:
    return MemoryNotFound("This batch is not in the database: a restore has lost it")


def _require_batch(database: Database, number: int) -> None:
    query = "SELECT FROM efface.batches, efface.get_ticket() WHERE number = %s"
    if not database.fetch_rows(query, number):
        raise make_lost_batch_error()


def get_summary(database: Database, number: int) -> BatchSummary:
    if (stored := database.call_function_value("get_batch_summary", number)) is None:
        raise make_lost_batch_error()
    stored = {"covered_with_data": 0, "not_scrubbed": {}} | stored  # Schema 5 cached neither.
    stored["tables"] = msgspec.convert(stored.get("tables", {}), dict[str, list[TableRows]])
    started_count = sum(stored[status] for status in ("fenced", "erased", "scrubbed", "held"))
    stored |= {"case": stored["reason"], "requests": stored["size"]}
    stored["cancelled"] = stored["cancelled_count"] or 0
    stored["queued"] = stored["size"] - started_count - stored["cancelled"]
    pending_statuses = (
        status for status in ("cancelled", "queued", "fenced", "erased", "held") if stored[status]
    )
    status = stored["waiting_status"] or next(pending_statuses, "scrubbed")
    stored["status"] = "refused" if stored["refusal"] else status
    for name in ("submitted_at", "finished_at", "starts_at", "approved_at", "cancelled_at"):
        stored[name] = stored[name] and datetime.fromisoformat(stored[name]).astimezone(UTC)
    return BatchSummary(**{field.name: stored[field.name] for field in fields(BatchSummary)})


def iter_outcomes(database: Database, number: int, after: int = 0) -> Iterator[RowOutcome]:
    """Yield the outcome of each row after the row number `after`."""
    return (RowOutcome(*row) for row in _iter_rows(database, "get_batch_outcomes", number, after))


def iter_file_rows(database: Database, number: int, after: int = 0) -> Iterator[FileRow]:
    """Yield the stored rows of the batch's file after the row number `after`."""
    for row, ticket_id, result, detail, request in _iter_rows(
        database, "get_file_rows", number, after
    ):
        yield FileRow(row, ticket_id, result, detail, request=request)


def _iter_rows(database: Database, function: str, number: int, after: int) -> Iterator[Row]:
    _require_batch(database, number)
    size = _PAGE_SIZE // 20  # A caller that shows a page of rows stops within the first read.
    while page := database.call_function(function, number, after, size):
        yield from page
        after, size = page[-1][0], _PAGE_SIZE


def list_requests(database: Database, number: int) -> list[tuple[int, bool]]:
    """Return the (position, replayed) pair of each row that has been fenced, in row order."""
    _require_batch(database, number)
    return database.fetch_rows(
        'SELECT position, replayed FROM efface.batch_rows WHERE batch = %s ORDER BY "row"', number
    )


def find_batch(database: Database, tenant: Digest, batch_id: uuid.UUID) -> BatchHandle | None:
    rows = database.fetch_rows(
        """
        SELECT id::text, number, size FROM efface.batches
        WHERE id = %s AND tenant = %s AND efface.get_ticket() >= 0  -- After any replay.
        """,
        *(batch_id, tenant),
    )
    return BatchHandle(*rows[0]) if rows else None


def preview_items(
    database: Database, items: Sequence[Item], emitted: EmittedDigests
) -> list[ItemPreview]:
    digests = [item.digest for item in items]
    document = msgspec.json.encode({key: emitted[key] for key in emitted.keys() & digests})
    rows = database.call_function("preview_batch", digests, document.decode())
    return [ItemPreview(*row) for row in rows]


def find_covered_items(database: Database, items: Sequence[Item]) -> list[CoveredItem]:
    digests, dates = [item.digest for item in items], [item.received for item in items]
    rows = database.call_function("find_covered_targets", digests, dates)
    return [CoveredItem(items[index - 1], *flags) for index, *flags in rows]


def count_callback_failures(database: Database) -> dict[str, int]:
    """Return the number of undelivered callbacks for each error message."""
    query = """
        SELECT callback_error, count(*) FROM efface.batches
        WHERE callback_at IS NOT NULL AND callback_error IS NOT NULL GROUP BY 1 ORDER BY 1
    """
    return dict(database.fetch_rows(query))
