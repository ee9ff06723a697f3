"""The worker of a store that Efface fills. `process_requests` purges a forget's targets and acks.

It is the store's only writer, and indexes and purges in one thread, so an entry cannot be added
after its purge was acked.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from efface_registry.repositories import cascade, installation, reconciliation, scrubs
from efface_registry.repositories.cascade import PendingWork, Target
from efface_stores.protocol import Residue, StoreCorrupt
from efface_workers.instances.backlog_processor import BacklogProcessor
from efface_workers.instances.embedding import BackgroundEmbedder
from efface_workers.instances.local_instances import mark_retired
from efface_workers.instances.managed_store import ManagedStore
from efface_workers.instances.reconciler import Reconciler
from efface_workers.instances.slot_migration import SlotMover, iterate_stable_slots
from efface_workers.instances.store_factory import StoreOpener
from efface_workers.runtime.context import Context
from efface_workers.runtime.job_scheduler import Steps
from efface_workers.runtime.service_client import get_advertised_url
from efface_workers.runtime.worker import Worker

_COMPACTION_PAUSE_SECONDS = 0.5

log = logging.getLogger("efface.worker")


class IndexWorker(Worker):
    def __init__(
        self,
        context: Context,
        name: str,
        open_store: StoreOpener,
        *,
        needs_vectors: bool = False,
        needs_ciphertext: bool = False,
    ) -> None:
        super().__init__(context, name)
        path = context.settings.get_store_directory(name)
        self._managed = ManagedStore(self.database, path, open_store)
        embedder = BackgroundEmbedder(context) if needs_vectors else None
        self._backlog = BacklogProcessor(
            self, self._managed, self._purge_targets, embedder, needs_ciphertext=needs_ciphertext
        )
        self.scheduler.add_job(lambda work: work.large_position, self._process_large_request)
        self.scheduler.add_job(lambda work: work.has_moving_slots, self._move_slots)
        self.scheduler.add_job(self._managed.is_compaction_due, self._compact_store)
        self.database.on_connect = self.lock_instance
        self._last_request_at = 0.0

    def process_requests(self, work: PendingWork) -> None:
        removed = self._purge_targets(work, work.targets)
        removed_counts = dict.fromkeys(work.positions, 0)
        for target in work.targets:
            removed_counts[target.position] += len(removed.intersection(target.generations))
        sequence = self._managed.write_change_sequence(work.change_sequence + bool(removed))
        cascade.ack_requests(self.database, work, removed_counts, sequence)
        self._last_request_at = time.monotonic()

    def _process_large_request(self, work: PendingWork) -> Steps:
        """Purge and ack the request `work.large_position` in steps, so that others can overtake."""
        position, removed_count = work.large_position, 0
        assert position is not None
        try:
            self.context.journal.sync_to(position)
            for targets in cascade.iter_target_pages(self.database, work.instance_id, position):
                removed_count += len(self._purge_targets(work, targets))
                self._managed.commit_change(work)
                self._last_request_at = time.monotonic()
                yield None
            sequence = self._managed.advance_change_sequence(work)
            cascade.ack_requests(self.database, work, {position: removed_count}, sequence)
        except Exception:
            cascade.defer_request(self.database, work.instance_id, position)
            raise

    def _purge_targets(self, work: PendingWork, targets: Sequence[Target]) -> set[int]:
        """Purge `targets`, and return the generations removed.

        A scope that lacks a generation that it should have held is reconciled before the ack.
        """
        by_scope: defaultdict[int, set[int]] = defaultdict(set)
        for target in targets:
            for scope, generation in zip(target.scopes, target.generations, strict=True):
                by_scope[scope].add(generation)
        removed = self._managed.run_with_rebuild(work, lambda: self._managed.store.purge(by_scope))
        missing = {
            generation: scope
            for target in targets
            if target.was_received and not removed.issuperset(target.generations)
            for scope, generation in zip(target.scopes, target.generations, strict=True)
            if generation not in removed
        }
        if not missing:
            return removed
        for scope in reconciliation.find_inconsistent_scopes(
            self.database, work.instance_id, missing
        ):
            reconciler = self._managed.create_reconciler(work)
            reconciler.reconcile_scope(scope)
            if reconciler.findings:
                log.warning("Repaired scope %d: %s", scope, reconciler.findings)
        return removed

    def prepare_store(self, work: PendingWork) -> bool:
        """Reconcile a new or restored directory or database, before anything is acked."""
        if self._managed.open_if_consistent(work):
            return True
        self.scheduler.discard_runs()
        # A backup that is older than this worker lacks its search_url.
        search_url = get_advertised_url(self.context.settings)
        installation.advertise_instance(self.database, self.name, search_url)
        self._managed.reconcile_store(work)
        return False

    def scrub_store(self, work: PendingWork) -> Iterator[Residue | None]:
        scopes = scrubs.list_scopes(self.database, work.rewritten_epoch, work.scrub_epoch)
        try:
            yield from self._managed.store.scrub(scopes)
        except StoreCorrupt as error:
            self._managed.rebuild_scope(work, error.scope)
            raise
        if scopes:
            self._managed.commit_change(work)

    def audit_store(self, work: PendingWork, findings: dict[str, int]) -> Iterable[None]:
        reconciler = Reconciler(
            self.database, self._managed.store, work.instance_id, findings, work.should_repair
        )
        return reconciler.reconcile_slots(iterate_stable_slots(self.database, work.instance_id))

    def _compact_store(self, work: PendingWork) -> Steps:
        """While requests keep arriving, pause before each step, so that they get the CPU."""
        for _ in chain([None], self._managed.compact_store(work)):
            is_busy = time.monotonic() - self._last_request_at < _COMPACTION_PAUSE_SECONDS
            yield _COMPACTION_PAUSE_SECONDS if is_busy else None

    def _move_slots(self, work: PendingWork) -> Steps:
        return SlotMover(
            *(self.database, self._managed.store, work.instance_id, self.name),
            stop_indexing=self._backlog.discard_runs,
            commit_change=partial(self._managed.commit_change, work),
            on_retired=partial(mark_retired, self.context.settings, self.name),
        ).move_slots()

    def close(self) -> None:
        self._managed.close()
