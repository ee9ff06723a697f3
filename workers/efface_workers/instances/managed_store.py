"""An instance's open store, kept consistent with the registry.

The directory and the registry each store a change sequence, which increases with every change to
the store. If the two differ, one side is new or was restored, and the store is reconciled.
"""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, runtime_checkable

from efface_registry.db.pool import Database
from efface_registry.repositories import reconciliation, scrubs
from efface_registry.repositories.cascade import PendingWork
from efface_stores.protocol import Store, StoreCorrupt
from efface_workers.instances.directory import InstanceDirectory
from efface_workers.instances.reconciler import Reconciler
from efface_workers.instances.store_factory import StoreOpener

log = logging.getLogger("efface.worker")


@runtime_checkable
class MaintainedStore(Protocol):
    """What the built-in indexes offer in addition to `Store`."""

    @property
    def needs_reconciliation(self) -> bool:
        """Whether it may have lost entries, through damage, a conversion or a new language."""

    @property
    def needs_compaction(self) -> bool: ...

    def mark_reconciled(self) -> None: ...

    def compact(self) -> Iterator[None]: ...


class ManagedStore:
    def __init__(self, database: Database, path: Path, open_store: StoreOpener) -> None:
        self._database = database
        self._open_store = open_store
        self._directory = InstanceDirectory(path)
        self._directory.acquire_lock()
        self._store: Store | None = None
        self._maintained: MaintainedStore | None = None
        self._unconfirmed_sequence: int | None = None
        """The sequence last written to the directory, which the registry may not have received."""
        self._active_epoch: str | None = None
        """The database epoch of the previous step, if that step had pending work."""

    @property
    def store(self) -> Store:
        assert self._store is not None, "open_if_consistent() or reconcile_store() must run first"
        return self._store

    def open_if_consistent(self, work: PendingWork) -> bool:
        """Open the store and return True, or return False if it must be reconciled."""
        sequence = self._directory.read_change_sequence()
        if sequence == work.change_sequence:
            self._unconfirmed_sequence = None  # If the registry lags after this, it was restored.
        elif not sequence == self._unconfirmed_sequence == work.change_sequence + 1:
            return False
        # A step that spans a restore can make the sequences equal although the data differs.
        if self._active_epoch not in (None, work.database_epoch) or work.needs_rebuild:
            return False
        is_active = (
            work.positions
            or work.large_position
            or work.task_kinds
            or work.scrubbed_epoch < work.scrub_epoch
        )
        self._active_epoch = work.database_epoch if is_active else None
        if self._store is None:
            self._open_directory(work)
        return not (self._maintained and self._maintained.needs_reconciliation)

    def _open_directory(self, work: PendingWork) -> None:
        self._store = store = self._open_store(self._directory.data_path, work.dimension)
        self._maintained = store if isinstance(store, MaintainedStore) else None

    def is_compaction_due(self, work: PendingWork) -> bool:
        return bool(self._maintained and self._maintained.needs_compaction)

    def compact_store(self, work: PendingWork) -> Iterator[None]:
        assert self._maintained is not None
        try:
            yield from self._maintained.compact()
        except StoreCorrupt as error:
            self.rebuild_scope(work, error.scope)

    def reconcile_store(self, work: PendingWork) -> None:
        """Reopen the store, and repair every difference from the registry."""
        self.close()
        self._directory.acquire_lock()
        self._open_directory(work)
        if work.needs_rebuild:
            for scope in list(self.store.scopes()):
                scrubs.enqueue_scopes(self._database, [scope])
                self.store.drop(scope)
        reconciler = self.create_reconciler(work)
        for _ in reconciler.reconcile_slots():
            pass
        self.commit_change(work, was_rebuilt=work.needs_rebuild)
        if self._maintained:
            self._maintained.mark_reconciled()
        self._active_epoch = work.database_epoch
        log.info("Reconciled with the registry: %s", reconciler.findings or "no differences")

    def create_reconciler(self, work: PendingWork) -> Reconciler:
        return Reconciler(self._database, self.store, work.instance_id)

    def run_with_rebuild[T](self, work: PendingWork, action: Callable[[], T]) -> T:
        """Call `action`. If it finds a corrupt scope, rebuild that scope, once, and retry."""
        rebuilt_scopes: set[int] = set()
        while True:
            try:
                return action()
            except StoreCorrupt as error:
                if error.scope in rebuilt_scopes:
                    raise
                rebuilt_scopes.add(error.scope)
                self.rebuild_scope(work, error.scope)

    def rebuild_scope(self, work: PendingWork, scope: int) -> None:
        log.warning("Scope %d is corrupt, and is being rebuilt", scope)
        self.create_reconciler(work).rebuild_scope(scope)

    def write_change_sequence(self, sequence: int) -> int:
        """Write `sequence` to the directory and return it, for the caller to commit."""
        self._directory.write_change_sequence(sequence)
        self._unconfirmed_sequence = sequence
        return sequence

    def advance_change_sequence(self, work: PendingWork) -> int:
        """Write the registry's next sequence to the directory, for the caller to commit."""
        sequence = reconciliation.get_change_sequence(self._database, work.instance_id)
        return self.write_change_sequence(sequence + 1)

    def commit_change(self, work: PendingWork, *, was_rebuilt: bool = False) -> None:
        """Advance the change sequence in the directory, and then in the registry."""
        sequence = self.advance_change_sequence(work)
        reconciliation.set_change_sequence(
            self._database, work.instance_id, sequence, was_rebuilt=was_rebuilt
        )

    def close(self) -> None:
        store, self._store, self._maintained = self._store, None, None
        if store is not None:
            store.close()
        self._directory.release_lock()
