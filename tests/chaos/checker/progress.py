"""The times at which receipts and watermarks reported data as erased or scrubbed."""

import math
from bisect import bisect_left

from chaos.checker.times import EarliestTimes


class StageProgress:
    """The reports of one stage in one database epoch, which is the period between two restores."""

    def __init__(self, stage, forgets, samples, ledger, max_position):
        """Positions above `max_position` were not journalled, so a restore reassigned them."""
        self._ledger, self._samples = ledger, samples
        self._watermarks = [min(getattr(sample, stage), max_position) for sample in samples]
        self._receipt_times = EarliestTimes()
        for forget in forgets:
            if forget.status in (stage, "scrubbed"):
                self._receipt_times.record_time(forget.selector, forget.end)

    def get_watermark_time(self, position):
        """Return when the watermark was first observed at or above `position`."""
        index = bisect_left(self._watermarks, position)
        return self._samples[index].end if index < len(self._samples) else math.inf

    def get_receipt_time(self, selectors):
        """A receipt with this stage has no held generations, so holds are irrelevant here."""
        return self._receipt_times.get_earliest(selectors)

    def get_completion_time(self, selectors):
        """Return when data that has all of `selectors` was first reported to be at this stage."""
        position = self._ledger.get_erasure_position(selectors)
        return min(self.get_receipt_time(selectors), self.get_watermark_time(position))
