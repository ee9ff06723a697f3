"""What the workloads share: their input sizes, and the timing of one feature."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.helpers import Corpus, Stack, Timings, sample_latency
from benchmarks.interfaces.interface import Interface

type Feature = Callable[[Interface], Timings]

_BUDGET_SECONDS = 0.25


@dataclass(frozen=True)
class Sizes:
    scope_records: int
    """Records in the scope that is searched, or other customers in the SQL database."""
    value_bytes: int
    item_count: int
    """Records or rows of one person, rows of a load or batch, sources, mentions or copies."""


class FeatureTimer:
    """Inputs come from generators, so each is made just before its call, and outside the timing."""

    def __init__(self, stack: Stack, corpus: Corpus, sizes: Sizes, max_calls: int) -> None:
        self._stack, self._client, self._corpus, self._sizes = stack, stack.client, corpus, sizes
        self._max_calls = max_calls

    def get_features(self) -> dict[str, Feature]:
        """Return each feature by the name of its figure, in the order in which they must run."""
        raise NotImplementedError

    def _time_calls[T, R](
        self,
        call: Callable[[T], R],
        make_input: Callable[[], T],
        is_correct: Callable[[T, R], object],
    ) -> Timings:
        def iterate_inputs() -> Iterator[T]:
            for _ in range(self._max_calls + 1):
                call_input = make_input()
                self._client.sync()
                yield call_input

        return sample_latency(
            call, iterate_inputs(), is_correct, budget_seconds=_BUDGET_SECONDS, warm_up=1
        )
