"""Lists and counts of requests, for the dashboard and the metrics."""

import math
import re
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from efface_registry.db.pool import Database, Row
from efface_registry.digests import Digest
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import check_code
from efface_registry.models import (
    MAX_POSITION,
    BatchSummary,
    Reason,
    Receipt,
    RequestKind,
    RequestStatus,
)
from efface_registry.repositories import batches, receipts

type Span = Literal["minute", "hour", "day"]

LATENCY_BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
    *(60, 300, 900, 3600, 21_600, 86_400, math.inf),
)
"""The upper bounds of the latency histograms' buckets, in seconds."""


_SPAN_DURATIONS = {
    "minute": timedelta(minutes=1),
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ALL_TENANTS = "0" * 32
_ID_PREFIX = re.compile(r"[0-9a-fA-F]{8,32}")
_UPDATE_BATCH_SIZE = 1000


@dataclass(frozen=True, slots=True)
class ReceiptPage:
    items: list[Receipt]
    next: int | None
    """The `before` of the next page. A page can be short, or empty, and still have a next."""


def find_requests(
    database: Database,
    tenant: Digest,
    *,
    status: RequestStatus | None = None,
    reason: Reason | None = None,
    kind: RequestKind | None = None,
    case: str | None = None,
    search: str | None = None,
    missed: bool = False,
    before: int | None = None,
    limit: int = 50,
) -> ReceiptPage:
    """Return the requests of `tenant` that match the filters, newest first.

    `case` is any case of a request, in any letter case. `search` is a case, or the first 8 or more
    characters of a request's or batch's id. `missed` keeps those not erased by their due date.
    """
    id_range: tuple[uuid.UUID | None, ...] = (None, None)
    if search is not None:
        if case is not None:
            raise InvalidInput("Give either case or search, not both")
        case = check_code(search.strip(), "search")
        id_range = _get_id_range(case)
    [(positions, next_position)] = database.call_function(
        *("find_requests", tenant, before or MAX_POSITION, status, reason, kind),
        *(None if case is None else check_code(case, "case"), *id_range, missed, limit),
    )
    requests = [(position, False) for position in positions]
    return ReceiptPage(list(receipts.fetch_receipts(database, requests)), next_position)


def _get_id_range(search: str) -> tuple[uuid.UUID | None, ...]:
    """Return the first and last id that start with `search`, or Nones if it is not a prefix."""
    if not _ID_PREFIX.fullmatch(digits := search.replace("-", "")):
        return None, None
    return tuple(uuid.UUID(digits.ljust(32, filler)) for filler in "0f")


def search_batch_ids(database: Database, tenant: Digest, search: str, limit: int) -> list[str]:
    """Return up to `limit` batches whose case, id or row's ticket id matches `search`."""
    rows = database.fetch_rows(
        """
        SELECT id::text FROM efface.batches
        WHERE tenant = %s AND (lower(reason) = lower(%s) AND reason IS NOT NULL
            OR id BETWEEN %s::uuid AND %s::uuid OR number = ANY (ARRAY (
                SELECT batch FROM efface.file_rows
                WHERE lower(ticket_id) = lower(%s) AND ticket_id IS NOT NULL)))
        ORDER BY number + 0 DESC LIMIT %s  -- `+ 0` prevents a scan of all the tenant's batches.
        """,
        *(tenant, check_code(search, "search"), *_get_id_range(search), search, limit),
    )
    return [batch_id for (batch_id,) in rows]


@dataclass(frozen=True, slots=True)
class BatchPage:
    items: list[BatchSummary]
    next: str | None


def find_batches(database: Database, tenant: Digest, before: str | None, limit: int) -> BatchPage:
    """Return up to `limit` batches of `tenant` older than the id `before`, newest first."""
    number = MAX_POSITION
    if before is not None:
        query = "SELECT number FROM efface.batches WHERE id = %s AND tenant = %s"
        try:
            [(number,)] = database.fetch_rows(query, uuid.UUID(before), tenant)
        except ValueError:
            raise InvalidInput("before must be the `next` of an earlier page") from None
    rows = database.fetch_rows(
        """
        SELECT number FROM efface.batches WHERE tenant = %s AND number < %s
        ORDER BY number DESC LIMIT %s
        """,
        *(tenant, number, limit + 1),
    )
    summaries = [batches.get_summary(database, number) for (number,) in rows[:limit]]
    return BatchPage(summaries, summaries[-1].id if len(rows) > limit else None)


@dataclass(slots=True)
class LatencyHistogram:
    """The latencies of the requests that reached one stage in one period."""

    counts_by_bound: Counter[float] = field(default_factory=Counter)
    records: int = 0
    seconds: float = 0
    max_seconds_by_bound: dict[float, float] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        return self.counts_by_bound.total()

    def add_row(self, row: Row) -> None:
        bound, requests, records, seconds, max_seconds = row
        self.counts_by_bound[bound] += requests
        self.records += records
        self.seconds += seconds
        self.max_seconds_by_bound[bound] = max(max_seconds, self.max_seconds_by_bound.get(bound, 0))

    def estimate_quantile(self, fraction: float) -> float | None:
        """Return the latency at `fraction`, interpolated up to the maximum of its bucket."""
        rank, lower = fraction * self.requests, 0.0
        for bound in LATENCY_BOUNDS:
            count = self.counts_by_bound[bound]
            if count and rank <= count:
                upper = self.max_seconds_by_bound[bound]
                return min(upper, lower + (upper - lower) * rank / count)
            rank, lower = rank - count, bound
        return None


@dataclass(frozen=True, slots=True)
class Series:
    starts: list[datetime]
    periods: dict[str, list[LatencyHistogram]]
    """By stage, one for each start."""
    totals: dict[str, LatencyHistogram]
    """By stage, over all the periods."""


def update_histograms(database: Database) -> bool:
    """Add a batch of the requests below the watermarks. Returns whether more are pending."""
    return bool(
        database.call_function_value(
            "update_latency_histograms",
            [float(bound) for bound in LATENCY_BOUNDS],
            _UPDATE_BATCH_SIZE,
        )
    )


def get_total_histograms(database: Database) -> dict[str, LatencyHistogram]:
    """Return the histogram of each stage, for all tenants and all time."""
    by_stage = {"erased": LatencyHistogram(), "scrubbed": LatencyHistogram()}
    for _, stage, *row in _fetch_histogram_rows(database, _ALL_TENANTS, "ever", _EPOCH):
        by_stage[stage].add_row(tuple(row))
    return by_stage


def get_series(database: Database, tenant: Digest, span: Span, period_count: int) -> Series:
    """Return the histograms of the last `period_count` spans, including the current one."""
    duration, now = _SPAN_DURATIONS[span], database.fetch_value("SELECT now()").astimezone(UTC)
    latest = now - (now - _EPOCH) % duration
    starts = [latest - duration * offset for offset in reversed(range(period_count))]
    periods: defaultdict[tuple[str, datetime], LatencyHistogram] = defaultdict(LatencyHistogram)
    totals = {"erased": LatencyHistogram(), "scrubbed": LatencyHistogram()}
    for start, stage, *row in _fetch_histogram_rows(database, tenant, span, starts[0]):
        periods[stage, start.astimezone(UTC)].add_row(tuple(row))
        totals[stage].add_row(tuple(row))
    return Series(
        starts, {stage: [periods[stage, start] for start in starts] for stage in totals}, totals
    )


def _fetch_histogram_rows(database: Database, tenant: str, span: str, since: datetime) -> list[Row]:
    return database.fetch_rows(
        """
        SELECT start, stage, bound, requests, records, seconds, max_seconds
        FROM efface.latency_histograms WHERE tenant = %s AND span = %s AND start >= %s
        """,
        *(tenant, span, since),
    )
