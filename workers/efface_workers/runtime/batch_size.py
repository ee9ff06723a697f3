"""A batch size that adapts to the duration and the failures of each step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class AdaptiveBatchSize:
    """Keeps steps near `target_seconds`, and shrinks a failing batch to isolate the bad item."""

    def __init__(self, max_size: int, target_seconds: float) -> None:
        self._max_size = max_size
        self._target_seconds = target_seconds
        self.size = min(max_size, 32)

    @contextmanager
    def measure_step(self, item_count: int) -> Iterator[None]:
        """Adjust `size` from the duration or failure of a step that processes `item_count`."""
        started_at = time.monotonic()
        try:
            yield
        except Exception:
            self.shrink_size(item_count)
            raise
        duration = max(time.monotonic() - started_at, 1e-6)
        ideal_size = int(item_count * self._target_seconds / duration)
        # A slow step with few items is mostly overhead, which smaller steps would only repeat.
        min_size = max(self.size // 2, min(self.size * 2, 8))
        self.size = min(self._max_size, self.size * 2, max(ideal_size, min_size))

    def shrink_size(self, failed_count: int) -> None:
        self.size = max(1, failed_count // 8)
