"""Comparing a store's contents with the registry, and repairing the differences."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from efface_registry.db.pool import Database
from efface_registry.digests import SLOT_SHIFT, SLOTS, get_slot_range
from efface_registry.repositories import reconciliation, scrubs
from efface_registry.repositories.reconciliation import list_expected_generations
from efface_stores.protocol import Store, StoreCorrupt


@dataclass
class Reconciler:
    """It runs in the store's only writer, so a scope cannot change while it is compared."""

    database: Database
    store: Store
    instance_id: int
    findings: dict[str, int] = field(default_factory=dict)
    should_repair: bool = True

    def reconcile_slots(self, slots: Iterable[int] = range(SLOTS)) -> Iterator[None]:
        """Reconcile each slot in `slots`, yielding after each."""
        scopes_by_slot: defaultdict[int, list[int]] = defaultdict(list)
        for scope in self.store.scopes():
            scopes_by_slot[scope >> SLOT_SHIFT].append(scope)
        for slot in slots:
            self._compare_range(*get_slot_range(slot), scopes_by_slot[slot])
            if self.should_repair and scopes_by_slot[slot]:
                # A restored directory can contain entries that are purged but not scrubbed.
                scrubs.enqueue_scopes(self.database, scopes_by_slot[slot])
            yield None

    def reconcile_scope(self, scope: int) -> None:
        self._compare_range(scope, scope, [scope])

    def rebuild_scope(self, scope: int) -> None:
        """Queue the entries of `scope` before dropping it, so that an interruption loses none."""
        for _, live, _ in list_expected_generations(self.database, self.instance_id, scope, scope):
            reconciliation.enqueue_index_tasks(self.database, self.instance_id, live)
        scrubs.enqueue_scopes(self.database, [scope])
        self.store.drop(scope)

    def _compare_range(self, min_scope: int, max_scope: int, scopes: Collection[int]) -> None:
        rows = list_expected_generations(self.database, self.instance_id, min_scope, max_scope)
        expected = {scope: (set(live), set(queued)) for scope, live, queued in rows}
        for scope in expected.keys() | scopes:
            self._compare_scope(scope, *expected.get(scope, (set(), set())))

    def _compare_scope(self, scope: int, live: set[int], queued: set[int]) -> None:
        try:
            stored = Counter(self.store.generations(scope))
        except StoreCorrupt:
            self._add_finding("damaged_scopes", 1)
            if self.should_repair:
                self.rebuild_scope(scope)
            return
        database, instance_id = self.database, self.instance_id
        if orphans := stored.keys() - live:
            orphans -= reconciliation.filter_expected_orphans(database, instance_id, scope, orphans)
        # A duplicate of a live generation may be another record, stored under the wrong number.
        duplicates = {generation for generation in live - queued if stored[generation] > 1}
        missing = live - queued - stored.keys()
        self._add_finding("orphans", len(orphans))
        self._add_finding("missing", len(missing))
        self._add_finding("miscounted_scopes", len(orphans) + len(duplicates) != len(missing))
        if self.should_repair and (missing or duplicates):
            reconciliation.enqueue_index_tasks(database, instance_id, missing | duplicates)
        if self.should_repair and (orphans or duplicates):
            self.store.purge({scope: orphans | duplicates})
            scrubs.enqueue_scopes(database, [scope])

    def _add_finding(self, name: str, count: int) -> None:
        if count:
            self.findings[name] = self.findings.get(name, 0) + count
