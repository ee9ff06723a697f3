"""Rules for legal holds and for the connected table."""

import math
from collections import defaultdict

from chaos.checker.times import EarliestTimes
from chaos.history import (
    ActiveHolds,
    Forget,
    Hold,
    Link,
    MissingIds,
    PrimaryContents,
    Release,
    RowInsert,
    TableContents,
)


def check_all(model):
    holds = _HoldPeriods(model)
    yield from _check_active_holds(model, holds)
    yield from _check_held_receipts(model)
    yield from _check_held_records(model, holds)
    yield from _check_table_contents(model, holds)
    yield from _check_missing_ids(model)


class _HoldPeriods:
    """The periods in which each acknowledged hold was certainly active."""

    def __init__(self, model):
        self.acknowledged = [hold for hold in model.events[Hold] if hold.outcome == "done"]
        self._release_starts = EarliestTimes()
        for release in model.events[Release]:
            if release.may_commit:
                self._release_starts.record_time(release.reason, release.start)
        self._start_times = defaultdict(list)
        for hold in self.acknowledged:
            times = model.certain_aliases.propagate_times({hold.selector: hold.end})
            for selector, time in times.items():
                self._start_times[selector].append((hold, time))

    def is_unreleased(self, hold, observation):
        return self._release_starts.get(hold.reason, math.inf) > observation.end

    def is_active(self, hold, observation):
        return hold.end < observation.start and self.is_unreleased(hold, observation)

    def get_start_time(self, selector, observation):
        """Return since when a hold that outlasts `observation` has covered `selector`."""
        start_times = self._start_times[selector]
        return min(
            (time for hold, time in start_times if self.is_unreleased(hold, observation)),
            default=math.inf,
        )


def _check_active_holds(model, holds):
    release_times = EarliestTimes()
    holds_by_reason = {hold.reason: hold for hold in holds.acknowledged}
    for release in model.events[Release]:
        hold = holds_by_reason.get(release.reason)
        if release.outcome == "invalid" and hold and holds.is_active(hold, release):
            yield "hold lost", (hold, release)
        if release.outcome == "done":
            if release.reason in release_times:
                yield "hold released twice", release
            release_times.record_time(release.reason, release.end)
    for listing in model.events[ActiveHolds]:
        for hold in holds.acknowledged:
            if hold.reason not in listing.reasons and holds.is_active(hold, listing):
                yield "hold lost", (hold, listing)
        if release_times.get_earliest(listing.reasons) < listing.start:
            yield "release lost", listing


def _check_held_receipts(model):
    """A `held` receipt needs a hold on its subject, or on a subject of one of its records."""
    hold_times = EarliestTimes()
    for hold in model.events[Hold]:
        if hold.may_commit:
            hold_times.record_time(hold.selector, hold.start)
    hold_times = model.possible_aliases.propagate_times(hold_times)
    for forget in model.events[Forget]:
        if forget.status == "held":
            group = model.possible_aliases.get_group(forget.selector)
            writes = (write for selector in group for write in model.writes_by_selector[selector])
            selectors = set(group).union(*(write.selectors for write in writes))
            if hold_times.get_earliest(selectors) > forget.end:
                yield "held without a hold", forget


def _check_held_records(model, holds):
    for contents in model.events[PrimaryContents]:
        hold_time = holds.get_start_time(contents.selector, contents)
        for write in model.writes_by_selector[contents.selector]:
            generation = model.generations.get(write.version)
            if generation is None or generation in contents.generations:
                continue
            if model.is_applied(write, contents) and hold_time < min(
                contents.start, _get_earliest_retirement_time(model, write)
            ):
                yield "held record destroyed", (contents.start, write)


def _get_earliest_retirement_time(model, write):
    """Return the earliest time at which `write` may have been removed or overwritten."""
    overwrite_times = [
        other.start
        for other in model.writes_by_address[write.version.address]
        if other is not write and other.latest_commit_time > write.start
    ]
    return max(write.start, min([model.get_earliest_removal_time(write), *overwrite_times]))


def _check_table_contents(model, holds):
    """The table is in a database that is never restored, so reports of every epoch apply."""
    snapshots = [(contents, set(contents.words)) for contents in model.events[TableContents]]
    for row in model.events[RowInsert]:
        if row.outcome != "done":
            continue
        request_time = model.request_times.get(row.selector, math.inf)
        erasure_time = min(epoch.get_completion_time([row.selector]) for epoch in model.erased)
        for contents, words in snapshots:
            if contents.start < row.end:
                continue
            if row.word in words:
                # Efface cannot fence the application, so a row inserted later may remain.
                if row.end < request_time and erasure_time < contents.start:
                    yield "in the connected table after it was erased", (contents.start, row)
            elif request_time > contents.end:
                yield "row purged without a forget", (contents.start, row)
            elif holds.get_start_time(row.selector, contents) < request_time:
                yield "held row purged", (contents.start, row)


def _check_missing_ids(model):
    """A plain id may be missing only if a restore reopened its request, or if it was held."""
    calls_by_selector = defaultdict(list)
    for call in (*model.events[Forget], *model.events[Hold], *model.events[Link]):
        for selector in call.selectors if isinstance(call, Link) else [call.selector]:
            calls_by_selector[selector].append(call)
    for report in model.events[MissingIds]:
        for selector in report.selectors:
            if not any(
                _may_lose_id(model, call, report.end)
                for alias in model.possible_aliases.get_group(selector)
                for call in calls_by_selector[alias]
            ):
                yield "plain id lost without a restore", (report.start, selector)


def _may_lose_id(model, call, time):
    if isinstance(call, Hold):
        return call.start < time
    if model.may_be_rolled_back(call, time):
        return True
    return isinstance(call, Forget) and any(
        restore.start < time and _may_be_open_at_backup(model, call, restore, progress)
        for restore, progress in zip(model.restores, model.erased, strict=False)
    )


def _may_be_open_at_backup(model, forget, restore, progress):
    if forget.start > restore.end:
        return False
    positions = model.ledger.forget_positions.get(forget.selector, [])
    if positions := [position for position in positions if position <= restore.journal_position]:
        return progress.get_watermark_time(positions[-1]) > restore.backup_start
    return forget.status not in ("erased", "scrubbed")
