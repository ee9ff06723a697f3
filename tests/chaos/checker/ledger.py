"""The fences, holds and aliases that follow from the final ledger, by position."""

import math
from collections import defaultdict

from chaos.checker.times import AliasGraph


class LedgerModel:
    def __init__(self, entries):
        self.forgets = [entry for entry in entries if entry.kind == "forget"]
        self.forget_positions = defaultdict(list)
        for entry in self.forgets:
            for selector in entry.selectors:
                self.forget_positions[selector].append(entry.position)
        self.aliases = AliasGraph(
            ((entry.selectors[0], alias), 0)
            for entry in entries
            if entry.kind == "link" and None not in entry.selectors
            for alias in entry.selectors[1:]
        )
        self._hold_ranges = _build_hold_ranges(entries)

    def get_erasure_position(self, selectors):
        """Return the first position at which any of `selectors` is fenced and none is held."""
        positions = (self.forget_positions.get(selector, [math.inf])[0] for selector in selectors)
        return self.skip_holds(selectors, min(positions))

    def skip_holds(self, selectors, position):
        """Return the first position from `position` on at which none of `selectors` is held."""
        ranges = (self._hold_ranges.get(selector, {}).values() for selector in selectors)
        for first, last in sorted(bounds for values in ranges for bounds in values):
            if first <= position < last:
                position = last
        return position


def _build_hold_ranges(entries):
    """Return {selector: {reason: (position of the hold, position of the release)}}."""
    ranges = defaultdict(dict)
    for entry in entries:
        if entry.kind == "forget":
            continue
        active_reasons = {
            reason
            for selector in entry.selectors
            for reason, (_, last) in ranges[selector].items()
            if last == math.inf
        }
        for reasons in (ranges[selector] for selector in entry.selectors):
            if entry.kind != "release":
                for reason in [entry.reason] if entry.kind == "hold" else active_reasons:
                    reasons.setdefault(reason, (entry.position, math.inf))
            elif entry.reason in active_reasons & reasons.keys():
                reasons[entry.reason] = reasons[entry.reason][0], entry.position
    return ranges
