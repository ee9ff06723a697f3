"""Slot migration in one instance: filling the slots that it gains, dropping those that it loses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import batched

from efface_registry.db.pool import Database
from efface_registry.digests import SLOT_SHIFT, SLOTS
from efface_registry.repositories import scrubs, slots
from efface_stores.protocol import Store
from efface_workers.instances.reconciler import Reconciler
from efface_workers.runtime.job_scheduler import Steps

_POLL_SECONDS = 0.2
_MAX_QUEUED_TASKS = 2000
"""No further slot is queued above this number of index tasks, because `sync` waits for them all."""
_SCOPES_PER_STEP = 20


@dataclass
class SlotMover:
    """One pass. Its progress is stored in the registry, so it can be discarded at any step."""

    database: Database
    store: Store
    instance_id: int
    instance_name: str
    stop_indexing: Callable[[], None]
    commit_change: Callable[[], None]
    on_retired: Callable[[], None]

    def move_slots(self) -> Steps:
        as_of, incoming_slots, outgoing_slots = slots.get_moves(self.database, self.instance_id)
        if outgoing_slots:
            yield from self._drop_slots(outgoing_slots, as_of)
        if incoming_slots and self._has_free_capacity():
            yield from self._fill_slots(incoming_slots, as_of)
        if slots.advance_moves(self.database, self.instance_id):
            orphan_slots = {scope >> SLOT_SHIFT for scope in self.store.scopes()}
            if slots.finish_draining(self.database, self.instance_name, list(orphan_slots)):
                self.on_retired()
        yield _POLL_SECONDS

    def _fill_slots(self, incoming_slots: list[int], as_of: datetime) -> Steps:
        reconciler = Reconciler(self.database, self.store, self.instance_id)
        for slot, _ in zip(incoming_slots, reconciler.reconcile_slots(incoming_slots), strict=True):
            slots.mark_slot_queued(self.database, self.instance_id, slot, as_of)
            if not self._has_free_capacity():
                return
            yield None

    def _has_free_capacity(self) -> bool:
        task_count = slots.count_new_index_tasks(self.database, self.instance_id, _MAX_QUEUED_TASKS)
        return task_count < _MAX_QUEUED_TASKS

    def _drop_slots(self, outgoing_slots: list[int], as_of: datetime) -> Steps:
        self.stop_indexing()  # Otherwise a batch that is being embedded is added after the drop.
        slots.begin_dropping(self.database, self.instance_id, outgoing_slots)
        slot_set = set(outgoing_slots)
        scopes = [scope for scope in self.store.scopes() if scope >> SLOT_SHIFT in slot_set]
        for chunk in batched(scopes, _SCOPES_PER_STEP, strict=False):
            scrubs.enqueue_scopes(self.database, list(chunk))
            for scope in chunk:
                self.store.drop(scope)
            yield None
        self.commit_change()
        slots.mark_dropped(self.database, self.instance_id, outgoing_slots, as_of)


def iterate_stable_slots(database: Database, instance_id: int) -> Iterator[int]:
    """Yield the slots that are not moving, checking each only when it is requested."""
    return (slot for slot in range(SLOTS) if not slots.is_slot_moving(database, instance_id, slot))
