"""Prometheus metrics, read from Postgres at each scrape so that all processes agree.

They cover the whole installation. A label value is a store name or comes from a fixed list.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from itertools import accumulate

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from efface.http.state import Viewer
from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.repositories import activity
from efface_registry.repositories.status import read_status
from efface_registry.status_models import KeyringStatus, Status, StoreStatus

router = APIRouter(tags=["Operations"])


def _to_timestamp(instant: datetime | None) -> float | None:
    return instant.timestamp() if instant else None


_STORE_GAUGES: dict[str, tuple[str, Callable[[StoreStatus], float | None]]] = {
    "up": ("Whether its worker sent a heartbeat in the last ten seconds.", lambda s: s.alive),
    "failing": ("Whether its work is ending in errors.", lambda s: s.failing),
    "pending_requests": ("Requests that it has not acknowledged.", lambda s: s.pending),
    "lag_seconds": ("The age of its oldest pending request.", lambda s: s.lag_seconds),
    "index_backlog": ("Writes that it has yet to index, up to 100,000.", lambda s: s.to_index),
    "purge_backlog": ("Retired records yet to purge, up to 100,000.", lambda s: s.to_purge),
    "residue": ("Causes that keep it from finishing a scrub.", lambda s: len(s.residue)),
    "audit_findings": ("Kinds of fault that its last audit found.", lambda s: len(s.findings)),
    "forgotten_people": (
        "Forgotten people whom its last audit found in a connected store.",
        lambda s: s.findings.get("forgotten_people", 0) if s.role == "connected" else None,
    ),
    "last_ack_timestamp_seconds": (
        "When it last sent an ack.",
        lambda s: _to_timestamp(s.last_ack),
    ),
    "last_audit_timestamp_seconds": (
        "When it was last audited.",
        lambda s: _to_timestamp(s.audited_at),
    ),
}


def _collect_keyring_metrics(keyring: KeyringStatus) -> Iterator[Metric]:
    verified = GaugeMetricFamily(
        "efface_keyring_verified", "Whether its worker has verified its file.", labels=["store"]
    )
    for instance in keyring.instances:
        verified.add_metric([instance.name], instance.verified)
    yield verified
    yield GaugeMetricFamily(
        "efface_keyring_second_copy",
        "Whether the keyring has a recorded backup, or verified instances on two hosts.",
        keyring.has_second_copy,
    )
    ages = [max(0.0, (datetime.now(UTC) - date).total_seconds()) for date in keyring.backups]
    for name, age in (("newest", min(ages, default=None)), ("oldest", max(ages, default=None))):
        help_text = f"The age of the keyring's {name} backup."
        yield GaugeMetricFamily(f"efface_keyring_{name}_backup_age_seconds", help_text, age)


@dataclass
class _Collector:
    database: Database
    settings: Settings

    def collect(self) -> Iterator[Metric]:
        status = read_status(self.database, allows_cache=True)
        for name, (help_text, value) in self._get_gauges(status).items():
            yield GaugeMetricFamily(f"efface_{name}", help_text, value)
        for name, (help_text, get_value) in _STORE_GAUGES.items():
            family = GaugeMetricFamily(f"efface_store_{name}", help_text, labels=["store"])
            for store in (status.primary, *status.stores.values()):
                if (value := get_value(store)) is not None:
                    family.add_metric([store.name], value)
            yield family
        yield from _collect_keyring_metrics(status.keyring)
        yield from self._collect_request_metrics()

    def _get_gauges(self, status: Status) -> dict[str, tuple[str, float | None]]:
        clocks, intake = status.deadlines, status.intake
        last_day = clocks.next_due
        due = datetime.combine(last_day + timedelta(1), time(), UTC) if last_day else None
        return {
            "ledger_position": ("The ledger's head.", status.position),
            "cascade_watermark": ("Every forget up to here is erased.", status.watermark),
            "scrub_watermark": ("Every forget up to here is scrubbed.", status.scrub_watermark),
            "oldest_unerased_seconds": (
                "The age of the oldest unerased request.",
                max(store.lag_seconds for store in (status.primary, *status.stores.values())),
            ),
            "oldest_unscrubbed_seconds": (
                "The age of the oldest unscrubbed request.",
                status.unscrubbed_seconds,
            ),
            "scrub_deadline_seconds": (
                "The age by which a request should be scrubbed.",
                self.settings.scrub_deadline_seconds,
            ),
            "scheduler_up": ("Whether a scheduler is running.", status.outage != "scheduler"),
            "broker_failing": ("Whether it cannot reach the broker.", status.outage == "broker"),
            "holds": ("Legal holds in force.", status.holds),
            "legal_clocks": ("Unerased requests with a legal deadline.", clocks.running),
            "legal_clocks_due_soon": ("Those due within seven days.", clocks.due_in_a_week),
            "legal_clocks_overdue": ("Those past their deadline.", clocks.overdue),
            "legal_deadlines_missed": ("Requests not erased by their deadline.", clocks.missed),
            "next_legal_deadline_timestamp_seconds": ("The earliest deadline.", _to_timestamp(due)),
            "queued_requests": ("Requests of started batches that are not fenced.", intake.queued),
            "scheduled_requests": ("Requests in their grace period.", intake.scheduled),
            "awaiting_approval_requests": ("Requests awaiting approval.", intake.awaiting_approval),
            "callbacks_owed": ("Callbacks of jobs that are not delivered.", intake.callbacks_owed),
            "refused_jobs": ("Queued jobs refused in the last 30 days.", intake.refused_jobs),
        }

    def _collect_request_metrics(self) -> Iterator[Metric]:
        activity.update_histograms(self.database)
        totals = activity.get_total_histograms(self.database)
        latency = HistogramMetricFamily(
            "efface_request_seconds",
            "From a request's fence to each stage, counted as that stage's watermark passes it.",
            labels=["stage"],
        )
        for stage, histogram in totals.items():
            counts = accumulate(
                histogram.counts_by_bound[bound] for bound in activity.LATENCY_BOUNDS
            )
            buckets = list(zip(map(floatToGoString, activity.LATENCY_BOUNDS), counts, strict=True))
            latency.add_metric([stage], buckets, histogram.seconds)
        yield latency
        yield CounterMetricFamily(
            "efface_records_erased", "Records removed by erased requests.", totals["erased"].records
        )


@router.get("/metrics", response_class=PlainTextResponse, name="metrics", operation_id="metrics")
def get_metrics(caller: Viewer) -> PlainTextResponse:
    """The whole installation's metrics, for Prometheus."""
    collector = _Collector(caller.database, caller.service.session.settings)
    return PlainTextResponse(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)
