"""The alerts that the overview derives from the installation's status."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from efface.client.audits import LAG_SECONDS
from efface.http.dashboard.formatting import format_count, format_date, format_duration
from efface.messages import OUTAGE_CAUSES
from efface_registry.status_models import KeyringStatus, Status, StoreStatus

SLOW_SECONDS = 5
"""The lag above which a store is reported. Stores normally acknowledge within milliseconds."""

type Level = Literal["bad", "warn"]


@dataclass(frozen=True, slots=True)
class Alert:
    level: Level
    text: str
    section_id: str
    """The id of the overview section that has the details."""


def list_stores(status: Status) -> list[StoreStatus]:
    return [status.primary, *status.stores.values()]


def get_store_state(status: Status, store: StoreStatus) -> str:
    state = status.get_worker_state(store)
    return "lagging" if state == "up" and store.lag_seconds > SLOW_SECONDS else state


def list_cascade_blockers(status: Status) -> list[StoreStatus]:
    return [store for store in list_stores(status) if store.oldest_pending == status.watermark + 1]


def list_scrub_blockers(status: Status) -> list[StoreStatus]:
    return [store for store in list_stores(status) if store.rounds_to_scrub or store.residue]


def list_alerts(status: Status, scrub_deadline: float) -> list[Alert]:
    """Return the alerts for `status`, most severe first. The list is empty if it is healthy."""
    alerts = []
    if status.outage:
        text = f"{OUTAGE_CAUSES[status.outage]}, so erasures may wait. None is lost"
        alerts.append(Alert("bad", text, "stores"))
    alerts += (alert for store in list_stores(status) for alert in _check_store(status, store))
    alerts += [Alert("bad", line, "watermarks") for line in status.lost_disks.values()]
    alerts += _check_keyring(status.keyring)
    alerts += _check_deadlines(status, scrub_deadline)
    return sorted(alerts, key=lambda alert: alert.level != "bad")


def _check_store(status: Status, store: StoreStatus) -> Iterator[Alert]:
    pending_note = (
        f", with {format_count(store.pending, 'request')} pending" if store.pending else ""
    )
    match get_store_state(status, store):
        case "unresponsive" if not status.outage:
            yield Alert("bad", f"{store.name} is not responding{pending_note}", "stores")
        case "failing":
            yield Alert("bad", f"{store.name} is failing{pending_note}", "stores")
        case "lagging" if not status.outage:
            level: Level = "bad" if store.lag_seconds > LAG_SECONDS else "warn"
            lag = format_duration(store.lag_seconds)
            yield Alert(level, f"{store.name} is {lag} behind{pending_note}", "stores")
    if store.findings:
        yield Alert("bad", f"The last audit of {store.name} has findings", "audit")
    if store.residue:
        yield Alert("warn", f"{store.name} cannot finish a scrub yet", "stores")


def _check_keyring(keyring: KeyringStatus) -> Iterator[Alert]:
    level: Level = "warn" if any(instance.verified for instance in keyring.instances) else "bad"
    for instance in keyring.instances:
        if not instance.verified:
            text = f"The file of {instance.name} is missing, damaged or still being verified"
            yield Alert(level, text, "keyring")
    if not keyring.has_second_copy:
        yield Alert("warn", "The keyring has no backup", "keyring")


def _check_deadlines(status: Status, scrub_deadline: float) -> Iterator[Alert]:
    clocks = status.deadlines
    if status.unscrubbed_seconds > scrub_deadline:
        age, allowed = format_duration(status.unscrubbed_seconds), format_duration(scrub_deadline)
        text = f"A request is not scrubbed after {age}. The deadline is {allowed}"
        yield Alert("bad", text, "watermarks")
    if clocks.overdue:
        yield Alert(
            "bad", f"{format_count(clocks.overdue, 'request')} past the legal deadline", "due"
        )
    elif clocks.due_in_a_week and clocks.next_due:
        request_count = format_count(clocks.due_in_a_week, "request")
        yield Alert(
            "warn", f"{request_count} due within a week, from {format_date(clocks.next_due)}", "due"
        )
    if waiting := status.intake.awaiting_approval:
        yield Alert("warn", f"{format_count(waiting, 'request')} awaiting approval", "")
    if refused := status.intake.refused_jobs:
        yield Alert("warn", f"{format_count(refused, 'job')} refused in the last 30 days", "")
