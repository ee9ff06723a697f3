"""Times calls, and rejects incorrect results."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


class IncorrectResult(Exception):
    """A measured call returned an unexpected result, so its timing is invalid."""


def check_result(condition: object, expected: str) -> None:
    if not condition:
        raise IncorrectResult(f"expected {expected}")


@dataclass(frozen=True)
class Timings:
    seconds: list[float]

    def __len__(self) -> int:
        return len(self.seconds)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.seconds) * 1000

    @property
    def p99_ms(self) -> float:
        """The nearest-rank percentile, which is the maximum for fewer than 100 calls."""
        return sorted(self.seconds)[math.ceil(len(self) * 0.99) - 1] * 1000

    @property
    def max_ms(self) -> float:
        return max(self.seconds) * 1000

    @property
    def per_second(self) -> float:
        return len(self) / sum(self.seconds)


def time_call[R](call: Callable[[], R]) -> tuple[float, R]:
    """Return the duration of `call` in seconds, and its result, which the caller must check."""
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def sample_latency[T, R](
    call: Callable[[T], R],
    items: Iterable[T],
    is_correct: Callable[[T, R], object],
    *,
    budget_seconds: float = math.inf,
    warm_up: int = 0,
) -> Timings:
    """Time `call` on each of `items`, for at most `budget_seconds`.

    Raises IncorrectResult unless `is_correct(item, result)`. That check is not timed, nor are the
    first `warm_up` calls.
    """
    seconds: list[float] = []
    deadline = time.monotonic() + budget_seconds
    for item in items:
        start_time = time.perf_counter()
        result = call(item)
        seconds.append(time.perf_counter() - start_time)
        check_result(is_correct(item, result), f"a correct result from call {len(seconds)}")
        if len(seconds) > warm_up and time.monotonic() > deadline:
            break
    check_result(len(seconds) > warm_up, "at least one call to time")
    return Timings(seconds[warm_up:])
