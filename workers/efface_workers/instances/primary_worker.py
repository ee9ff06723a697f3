"""The primary's worker: expiry, scrubbing, tombstone collection and ledger verification."""

import time
from collections.abc import Iterator
from itertools import batched

from efface_registry.keyring_backups import save_backup_list
from efface_registry.repositories import keyring, ledger, maintenance, scrubs
from efface_registry.repositories.cascade import PendingWork
from efface_stores.protocol import Residue
from efface_workers.instances.lineage_index import LineageIndex
from efface_workers.runtime.context import Context
from efface_workers.runtime.job_scheduler import Steps
from efface_workers.runtime.worker import Worker

PRIMARY = "primary"
_EXPIRY_BATCH_SIZE = 500
_BATCH_SIZE = 1000


class PrimaryWorker(Worker):
    """Any number may run: each step either skips locked rows or is idempotent."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, PRIMARY)
        self._maintain_at = 0.0
        self._lineage_index = LineageIndex(self.database)
        add_job = self.scheduler.add_job
        add_job(lambda _: time.monotonic() > self._maintain_at, self._run_maintenance)
        add_job(lambda _: maintenance.has_expired_records(self.database), self._expire_records)

    def process_requests(self, work: PendingWork) -> None:
        raise AssertionError("The primary is purged by the forget's own transaction")

    def _expire_records(self, work: PendingWork) -> Steps:
        if not maintenance.retire_expired_records(self.database, _EXPIRY_BATCH_SIZE):
            yield 0.05  # Other transactions have locked the expired records.

    def _run_maintenance(self, work: PendingWork) -> Steps:
        settings, database = self.context.settings, self.database
        while maintenance.delete_scrubbed_targets(database, _BATCH_SIZE):
            yield None
        while maintenance.delete_old_tombstones(database, settings.tombstone_seconds, _BATCH_SIZE):
            yield None
        keyring.expire_unknown_keys(database, settings.tombstone_seconds)
        if self.context.journal.path.exists():
            save_backup_list(database, settings.journal_directory, work.database_epoch)
        self._lineage_index.rebuild_if_bloated()
        interval = min(settings.routine_scrub_seconds, settings.scrub_deadline_seconds / 2)
        if (has_open_leases := scrubs.claim_routine_scrub(database, interval)) is not None:
            cursor = 0
            while last := scrubs.enqueue_retired_generations(database, cursor, _BATCH_SIZE):
                cursor = last
                yield None
            scrubs.open_scrub_epoch(database, force=has_open_leases)
        self._maintain_at = time.monotonic() + 1

    def scrub_store(self, work: PendingWork) -> Iterator[Residue | None]:
        """Delete ciphertext. The keyring destroys its keys, which also covers WAL and backups."""
        generations = scrubs.list_undeleted_generations(
            self.database, work.rewritten_epoch, work.scrub_epoch
        )
        for chunk in batched(generations, _BATCH_SIZE, strict=False):
            scrubs.delete_contents(self.database, list(chunk))
            yield None

    def audit_store(self, work: PendingWork, findings: dict[str, int]) -> Iterator[None]:
        previous = None
        while page := ledger.fetch_page(self.database, previous.position if previous else 0):
            if (broken_position := ledger.find_first_break(page, previous)) is not None:
                findings["ledger_broken_at"] = broken_position
                return
            previous = page[-1]
            yield None
        # A truncated or recomputed hash chain is self-consistent, so compare it with the journal.
        last = self.context.journal.read_last_entry()
        if last and ledger.fetch_page(self.database, last.position - 1, 1) != [last]:
            findings["ledger_broken_at"] = min(last.position, (previous or last).position + 1)
