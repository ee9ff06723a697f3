"""The facts that follow from a history: when each change may have, and must have, taken effect."""

import math
from collections import defaultdict

from chaos.checker.ledger import LedgerModel
from chaos.checker.progress import StageProgress
from chaos.checker.times import AliasGraph, EarliestTimes
from chaos.history import (
    Delete,
    FinalState,
    Forget,
    Found,
    Link,
    Restore,
    Watermarks,
    Write,
)

CLOCK_TOLERANCE_SECONDS = 0.05
"""Expiry uses the database's clock, and the history a monotonic one."""


class HistoryModel:
    def __init__(self, history):
        self.events = defaultdict(list)
        for event in sorted(history, key=lambda event: event.end):
            self.events[type(event)].append(event)
        self.final_state = next(iter(self.events[FinalState]), None)
        self.ledger = LedgerModel(self.final_state.ledger if self.final_state else [])
        self.restores = self.events[Restore]
        self._index_writes()
        self._index_links()
        self._index_progress()
        self._index_forgets()

    def _index_writes(self):
        self.writes = {write.version: write for write in self.events[Write]}
        self.writes_by_address, self.deletes_by_address = defaultdict(list), defaultdict(list)
        self.writes_by_selector = defaultdict(list)
        self.commit_times, self.generations = EarliestTimes(), {}
        for write in self.events[Write]:
            if write.may_commit:
                self.writes_by_address[write.version.address].append(write)
                for selector in write.selectors:
                    self.writes_by_selector[selector].append(write)
            if write.outcome == "done":
                self.commit_times.record_time(write.version, write.end)
                if write.generation is not None:
                    self.generations[write.version] = write.generation
        for delete in self.events[Delete]:
            self.deletes_by_address[delete.address].append(delete)
        self.read_results = list(self.events[Found])
        if final := self.final_state:
            self.read_results.append(
                Found(start=final.start, end=final.end, operation="final", versions=final.records)
            )
        # Reading a write of unknown outcome proves that it committed.
        for result in self.read_results:
            for version, generation in result.versions:
                self.commit_times.record_time(version, result.end)
                if generation is not None:
                    self.generations.setdefault(version, generation)

    def _index_links(self):
        links = self.events[Link]
        self.possible_aliases = AliasGraph(
            (link.selectors, link.start) for link in links if link.may_commit
        )
        self.certain_aliases = AliasGraph(
            (link.selectors, link.end) for link in links if link.outcome == "done"
        )

    def _index_progress(self):
        max_positions = [restore.journal_position for restore in self.restores] + [math.inf]
        forgets, self.samples_by_epoch = map(self._group_by_epoch, (Forget, Watermarks))
        self.erased, self.scrubbed = (
            [
                StageProgress(stage, forgets[epoch], samples, self.ledger, max_positions[epoch])
                for epoch, samples in enumerate(self.samples_by_epoch)
            ]
            for stage in ("erased", "scrubbed")
        )

    def _group_by_epoch(self, event_type):
        groups = [[] for _ in range(len(self.restores) + 1)]
        for event in self.events[event_type]:
            if (epoch := self.get_epoch(event)) is not None:
                groups[epoch].append(event)
        return groups

    def _index_forgets(self):
        """For each selector: the earliest time it may be fenced, and the time it must be."""
        request_times, fence_times = EarliestTimes(), EarliestTimes()
        for forget in self.events[Forget]:
            # The final ledger shows which forgets of unknown outcome never committed.
            is_in_ledger = forget.selector in self.ledger.forget_positions
            if forget.outcome == "done" or not self.final_state or is_in_ledger:
                request_times.record_time(forget.selector, forget.start)
            if forget.outcome == "done" and forget.status != "queued":
                fence_times.record_time(forget.selector, forget.end)
        for selector, (position, *_) in self.ledger.forget_positions.items():
            if selector is not None:
                time = min(progress.get_watermark_time(position) for progress in self.erased)
                fence_times.record_time(selector, time)
        self.request_times = self.possible_aliases.propagate_times(request_times)
        self.fence_times = self.certain_aliases.propagate_times(fence_times)

    def get_epoch(self, event):
        """Return the number of restores before `event`, or None if it overlaps one."""
        epoch = sum(restore.end < event.start for restore in self.restores)
        is_overlapping = epoch < len(self.restores) and self.restores[epoch].start <= event.end
        return None if is_overlapping else epoch

    def get_commit_time(self, change):
        """Return the time by which `change` had certainly committed, or infinity."""
        if isinstance(change, Write):
            return self.commit_times.get(change.version, math.inf)
        return change.latest_commit_time

    def may_be_rolled_back(self, change, time):
        """Whether a restore that started before `time` may have had a backup without `change`."""
        return any(
            restore.start < time
            and change.start < restore.end
            and self.get_commit_time(change) > restore.backup_start
            for restore in self.restores
        )

    def is_rolled_back(self, change, time):
        return any(
            restore.end < time
            and change.start > restore.backup_end
            and self.get_commit_time(change) < restore.start
            for restore in self.restores
        )

    def is_applied(self, change, observation):
        """Whether a write or delete had certainly taken effect throughout `observation`."""
        is_committed = self.get_commit_time(change) < observation.start
        return is_committed and not self.may_be_rolled_back(change, observation.end)

    def is_overwritten(self, write, observation):
        generation = self.generations.get(write.version, math.inf)
        return any(
            self.generations.get(other.version, 0) > generation
            and self.is_applied(other, observation)
            for other in self.writes_by_address[write.version.address]
        )

    def get_earliest_erasure_time(self, write):
        """Return the earliest time at which a forget or expiry may have reached `write`."""
        ttl = math.inf if write.ttl is None else write.ttl
        return min(
            self.request_times.get_earliest(write.selectors),
            write.start + ttl - CLOCK_TOLERANCE_SECONDS,
        )

    def get_earliest_removal_time(self, write):
        """Return the earliest time at which a forget, expiry or delete may have removed `write`."""
        deletes = self.deletes_by_address[write.version.address]
        starts = [delete.start for delete in deletes if delete.latest_commit_time > write.start]
        return min([self.get_earliest_erasure_time(write), *starts])

    def may_be_empty(self, address, observation):
        writes = [
            write for write in self.writes_by_address[address] if write.start < observation.end
        ]
        if not any(self.is_applied(write, observation) for write in writes):
            return True
        return any(
            self.get_earliest_removal_time(write) < observation.end
            and not self.is_overwritten(write, observation)
            for write in writes
        )

    def get_surviving_writes(self):
        """Return the writes in the final state that have no TTL."""
        writes = (self.writes.get(version) for version, _ in self.final_state.records)
        return [write for write in writes if write and write.ttl is None]
