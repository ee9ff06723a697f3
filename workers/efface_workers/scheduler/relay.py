"""The outbox relay: it notifies instances that have pending work, and schedules scrubs and audits.

All of its durable state is in Postgres, so any number may run.
"""

import logging
import threading
import time
from functools import partial

from efface_registry.repositories import ledger, maintenance, scheduling, scrubs
from efface_workers.runtime.context import Context
from efface_workers.scheduler.periodic import start_periodic_thread

_POLL_SECONDS = 0.05
_VACUUM_SECONDS = 1.0
_MIN_IDLE_SECONDS = 0.3
_COOLDOWN_FACTOR = 19
"""Under load, the gap between scrubs is this multiple of their duration: a 5% duty cycle."""
_MIN_COOLDOWN_SECONDS = 5
"""A scrub's checkpoint also slows later writes, which its measured duration does not include."""

log = logging.getLogger("efface.relay")


def is_scrub_due(
    *,
    request_age: float,
    deadline: float,
    is_running: bool,
    idle_time: float,
    last_duration: float,
    time_since_scrub: float,
) -> bool:
    """Whether to open a scrub epoch for requests that no client awaits. Times are in seconds."""
    if request_age > deadline / 2:
        return True
    is_cooldown_over = (
        time_since_scrub > _COOLDOWN_FACTOR * last_duration and request_age >= _MIN_COOLDOWN_SECONDS
    )
    return not is_running and (idle_time > _MIN_IDLE_SECONDS or is_cooldown_over)


class Relay:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self._activity_counter, self._active_at = 0, time.monotonic()

    def start_thread(self, stop: threading.Event) -> None:
        start_periodic_thread(self._poll_registry, _POLL_SECONDS, stop, log)
        start_periodic_thread(partial(self._vacuum_queues, stop), _VACUUM_SECONDS, stop, log)

    def _vacuum_queues(self, stop: threading.Event) -> None:
        """The cooldown bounds the cost while an old snapshot prevents the removal of dead rows."""
        started_at = time.monotonic()
        maintenance.vacuum_queues(self._database)
        stop.wait(_COOLDOWN_FACTOR * (time.monotonic() - started_at))

    def _poll_registry(self) -> None:
        head = ledger.get_head(self._database)
        instances = scheduling.claim_notifications(self._database)
        if not self._context.notifier.notify_workers(instances, head) and instances:
            scheduling.record_broker_failure(self._database, instances)
        self._schedule_scrub()
        scheduling.schedule_audit(self._database, self._context.settings.audit_seconds)
        # Workers journal the forgets that they process. This covers holds and other entries.
        journal = self._context.journal
        if (last := journal.sync_to(head)) and last.position > head:
            with self._database.connection() as connection:
                journal.detect_restore(connection)

    def _schedule_scrub(self) -> None:
        state = scrubs.get_scrub_state(self._database)
        if state.activity_counter != self._activity_counter:
            self._activity_counter, self._active_at = state.activity_counter, time.monotonic()
        if state.has_pending_targets and is_scrub_due(
            request_age=state.oldest_request_seconds or 0,
            deadline=self._context.settings.scrub_deadline_seconds,
            is_running=state.is_running,
            idle_time=time.monotonic() - self._active_at,
            last_duration=state.last_duration_seconds,
            time_since_scrub=state.seconds_since_scrub,
        ):
            instances = scrubs.open_scrub_epoch(self._database, force=False)
            self._context.notifier.notify_workers(instances)
