"""Rules for watermarks and receipts, and for the data that they report as erased or scrubbed.

A restore brings erased bytes back until the replayed forgets finish. So each observation is
compared with the reports of its own database epoch.
"""

import math
from collections import defaultdict
from functools import cache

from chaos.canaries import CONTROL, get_vector_canary
from chaos.history import Forget, Link, RowInsert, Scan, StoreContents, Write

_STAGES = ["fenced", "erased", "scrubbed"]
_PLAINTEXT_LOCATIONS = ("embedding_cache", "inverted_index", "Whoosh", "deleted files still open")
"""Prefixes of the indexes' locations. Postgres and all others must never contain a canary."""


def check_all(model):
    yield from _check_watermarks(model)
    yield from _check_receipts(model)
    yield from _check_store_contents(model)
    yield from _check_scans(model)


def _check_watermarks(model):
    """One thread reads them, so samples are ordered. A restore resets them to the backup's."""
    previous = (0, 0)
    for epoch, samples in enumerate(model.samples_by_epoch):
        backup_start = model.restores[epoch].backup_start if epoch < len(model.restores) else 0
        at_backup = previous
        for sample in samples:
            if sample.erased < previous[0] or sample.scrubbed < previous[1]:
                yield "watermark decreased", sample
            if sample.unacked_positions or sample.scrubbed > sample.erased:
                yield "watermark passed an unacked request", sample
            previous = sample.erased, sample.scrubbed
            if sample.end < backup_start:
                at_backup = previous
        previous = at_backup


def _check_receipts(model):
    for forget in model.events[Forget]:
        if forget.status in ("erased", "scrubbed") and forget.pending_stores:
            yield "erased before every store acked", forget
        if forget.http_status is not None:
            stage = "fenced" if forget.status == "held" else forget.status
            has_reached = _STAGES.index(stage) >= _STAGES.index(forget.awaited_stage)
            if forget.http_status != (200 if has_reached else 202):
                yield "HTTP status contradicts the receipt", forget


def _check_store_contents(model):
    writes = {
        generation: model.writes.get(version) for version, generation in model.generations.items()
    }
    get_erasure_time = cache(
        lambda epoch, selectors: model.erased[epoch].get_completion_time(selectors)
    )
    for contents in model.events[StoreContents]:
        if (epoch := model.get_epoch(contents)) is None:
            continue
        for write in filter(None, map(writes.get, contents.generations)):
            if get_erasure_time(epoch, write.selectors) < contents.start:
                yield "in a store after it was erased", (contents.store, contents.start, write)


def _check_scans(model):
    get_deadline = cache(_ScrubDeadlines(model).get_deadline)
    for scan in model.events[Scan]:
        epoch = model.get_epoch(scan)
        for location, canaries in scan.canaries.items():
            for canary in canaries:
                if epoch is not None and get_deadline(epoch, canary) < scan.start:
                    yield "bytes left after a scrub", (canary, location, scan.start)
                elif canary != CONTROL and not location.startswith(_PLAINTEXT_LOCATIONS):
                    yield "bytes in a forbidden location", (canary, location)


class _ScrubDeadlines:
    """The time after which a canary's bytes must be in no file."""

    def __init__(self, model):
        self._model = model
        self._writes_by_canary = defaultdict(list)
        for write in model.events[Write]:  # A replica has the same word as its origin.
            self._writes_by_canary[write.version.word].append(write)
            self._writes_by_canary[get_vector_canary(write.version.word)].append(write)
        selectors = {forget.selector for forget in model.events[Forget]}
        self._selectors_by_name = {
            selector.replace(":", " ").split()[-1]: selector
            for selector in selectors.union(model.ledger.forget_positions)
            # A user's scope contains the subject's name, and the subject may outlive the scope.
            if selector and not selector.startswith("scope user:")
        }
        self._has_connected_table = bool(model.events[RowInsert])
        self._selectors_of_unknown_calls = {
            selector
            for call in (*model.events[Forget], *model.events[Link])
            if call.outcome == "unknown"
            for selector in (call.selectors if isinstance(call, Link) else [call.selector])
        }

    def get_deadline(self, epoch, canary):
        progress = self._model.scrubbed[epoch]
        if writes := self._writes_by_canary.get(canary):
            return max(
                progress.get_completion_time(write.selectors) if write.may_commit else write.start
                for write in writes
                if write.may_commit or not write.is_replica
            )
        if selector := self._selectors_by_name.get(canary):
            return self._get_name_deadline(progress, selector)
        return math.inf

    def _get_name_deadline(self, progress, selector):
        """A name stays in every record that has its selector, and a hold may retain those."""
        ledger = self._model.ledger
        writes = self._model.writes_by_selector[selector]
        position = max(
            ledger.get_erasure_position(selectors)
            for selectors in ([selector], *(write.selectors for write in writes))
        )
        if not (self._has_connected_table and selector.startswith("subject ")):
            return min(progress.get_receipt_time([selector]), progress.get_watermark_time(position))
        # Each forget stores the plain id again for the connected table, even if it then aborts.
        if selector in self._selectors_of_unknown_calls:
            return math.inf
        last_position = ledger.forget_positions.get(selector, [math.inf])[-1]
        return progress.get_watermark_time(
            max(position, ledger.skip_holds([selector], last_position))
        )
