"""The loop that a worker runs when notified: erasure requests first, then background jobs."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress

from efface_registry.db.pool import Connection
from efface_registry.errors import EffaceError, SetupError, Unavailable
from efface_registry.repositories import (
    cascade,
    external_copies,
    installation,
    ledger,
    reconciliation,
    scrubs,
)
from efface_registry.repositories.cascade import PendingWork
from efface_stores.protocol import Residue
from efface_workers.runtime.batch_size import AdaptiveBatchSize
from efface_workers.runtime.context import Context
from efface_workers.runtime.job_scheduler import RETRY_SECONDS, JobScheduler, Steps
from efface_workers.runtime.logs import describe_error

ERROR_BACKOFF_SECONDS = 0.01
"""Prevents a busy loop against a store that is down."""
_MAX_TASK_SECONDS = 1.0
"""The loop then returns to Celery, which must service its connection and handle shutdown."""
_MAX_STARVATION_SECONDS = 0.5
"""Under a continuous stream of requests, background jobs still get a time slice this often."""
_PERMANENT_RESIDUE_RETRY_SECONDS = 3.0
_SCRUB_SLICE_SECONDS = 0.015
"""Callers wait for scrubs, so these are interrupted less often than other jobs."""

log = logging.getLogger("efface.worker")


class Worker(ABC):
    """The worker of the store instance `name`. Subclasses implement purge, scrub and audit."""

    def __init__(self, context: Context, name: str) -> None:
        self.context = context
        self.database = context.database
        self.name = name
        self.scheduler = JobScheduler()
        scrub_job = self.scheduler.add_job(self._is_scrub_due, self._run_scrub)
        scrub_job.time_slice_seconds = _SCRUB_SLICE_SECONDS
        self.scheduler.add_job(lambda work: work.audit_number, self._run_audit)
        self._batch_size = AdaptiveBatchSize(max_size=1000, target_seconds=0.1)
        self._last_job_at = 0.0
        self._attempted_epoch, self._scrub_retry_at = 0, 0.0
        self._last_error, self._last_error_at = "", 0.0

    @abstractmethod
    def process_requests(self, work: PendingWork) -> None:
        """Purge the requests at `work.positions` from the store, and ack them."""

    @abstractmethod
    def scrub_store(self, work: PendingWork) -> Iterable[Residue | None]:
        """Remove the bytes of the epochs above `work.rewritten_epoch`, to `work.scrub_epoch`."""

    @abstractmethod
    def audit_store(self, work: PendingWork, findings: dict[str, int]) -> Iterable[None]:
        """Count inconsistencies in `findings`, and repair them if `work.should_repair`."""

    def prepare_store(self, work: PendingWork) -> bool:
        """Runs before each step. Returns False if it changed state, so that `work` is stale."""
        return True

    def close(self) -> None:  # noqa: B027
        """Release the worker's resources."""

    def process_pending_work(self) -> None:
        """Run steps until nothing is pending. It never raises: failed work remains pending."""
        deadline = time.monotonic() + _MAX_TASK_SECONDS
        self.scheduler.resume_suspended_jobs()
        try:
            while self._run_step():
                if time.monotonic() > deadline:
                    self.context.notifier.notify_workers([self.name])
                    return
        except Exception as error:
            self.scheduler.discard_runs()  # A restore of the database invalidates their cursors.
            self.report_error(error)

    def _run_step(self) -> bool:
        """Process one batch of requests or one job's time slice. True if more may be pending."""
        max_requests = self._batch_size.size
        work = cascade.get_pending_work(self.database, self.name, max_requests)
        if not self.prepare_store(work):
            return True
        if not work.positions:
            last_epoch = self._attempted_epoch
            has_run = self._run_next_job(work)
            # After a scrub, polling again would only take the CPU from the other instances' scrubs.
            return has_run and (
                self._attempted_epoch == last_epoch or self.scheduler.has_ready_job(work)
            )
        has_failed = not self._try_process_requests(work)
        if has_failed or len(work.positions) > 1 or max_requests == 1:
            if has_failed or time.monotonic() - self._last_job_at > _MAX_STARVATION_SECONDS:
                self._run_next_job(work)
            return True
        return self.scheduler.has_ready_job(work)

    def _try_process_requests(self, work: PendingWork) -> bool:
        try:
            with self._batch_size.measure_step(len(work.positions)):
                self.context.journal.sync_to(max(work.positions))
                self.process_requests(work)
        except Exception as error:
            self.report_error(error)
            if len(work.positions) == 1:
                cascade.defer_request(self.database, work.instance_id, work.positions[0])
                time.sleep(ERROR_BACKOFF_SECONDS)
            return False
        return True

    def _run_next_job(self, work: PendingWork) -> bool:
        self._last_job_at = time.monotonic()
        if job := self.scheduler.select_next_job(work):
            try:
                job.run_time_slice(work)
            except Exception as error:
                self.report_error(error)
        return job is not None

    def _is_scrub_due(self, work: PendingWork) -> bool:
        return work.scrubbed_epoch < work.scrub_epoch and (
            self._attempted_epoch != work.scrub_epoch or time.monotonic() > self._scrub_retry_at
        )

    def _run_scrub(self, work: PendingWork) -> Steps:
        remaining: list[Residue] = []
        active_seconds, resumed_at = 0.0, time.monotonic()

        def record_progress(residues: list[Residue], *, is_complete: bool) -> float:
            """Return the delay before a retry."""
            is_permanent = any(residue.lasting for residue in residues)
            scrubs.record_scrub(
                *(self.database, work, [residue.text for residue in residues]),
                is_complete=is_complete,
                is_permanent=is_permanent,
                seconds=active_seconds,
            )
            return _PERMANENT_RESIDUE_RETRY_SECONDS if is_permanent else RETRY_SECONDS

        for residue in self.scrub_store(work):
            active_seconds += time.monotonic() - resumed_at
            if residue is None:
                yield None
            elif residue.external:
                self.record_external_copies(work, [residue], is_exhaustive=False)
            elif residue.blocking:
                yield record_progress([*remaining, residue], is_complete=False)
            else:
                remaining.append(residue)
            resumed_at = time.monotonic()
        active_seconds += time.monotonic() - resumed_at
        self._scrub_retry_at = time.monotonic() + 5 * record_progress(remaining, is_complete=True)
        self._attempted_epoch = work.scrub_epoch

    def record_external_copies(
        self, work: PendingWork, residues: Iterable[Residue], *, is_exhaustive: bool
    ) -> None:
        """Record the external `residues`. If `is_exhaustive`, every other copy has ended."""
        descriptions = [residue.text for residue in residues if residue.external]
        external_copies.record_copies(
            self.database, work, descriptions, is_exhaustive=is_exhaustive
        )
        self.context.try_write_journal(ledger.get_head(self.database))

    def _run_audit(self, work: PendingWork) -> Steps:
        findings: dict[str, int] = {}
        yield from self.audit_store(work, findings)
        reconciliation.record_audit(self.database, work, findings)

    def lock_instance(self, connection: Connection) -> None:
        """For `on_connect`: a directory's lock cannot exclude a worker on another host."""
        self.context.check_connection(connection)
        if not installation.try_lock_instance(connection, self.name):
            raise SetupError(f"Another worker is running as {self.name}")

    def report_error(self, error: Exception) -> None:
        """Log `error` and store it for `status`. A repeated error is reported every 2 seconds."""
        message = describe_error(error)
        if message == self._last_error and time.monotonic() < self._last_error_at + 2:
            return
        self._last_error, self._last_error_at = message, time.monotonic()
        is_expected = isinstance(error, Unavailable | SetupError)
        log.error("%s", message, exc_info=None if is_expected else error)
        with suppress(EffaceError):
            installation.record_instance_error(self.database, self.name, message)
