"""Shared code for the benchmark suites."""

from benchmarks.helpers.bench import Bench, Stack
from benchmarks.helpers.corpus import Corpus, Row
from benchmarks.helpers.figures import Figure
from benchmarks.helpers.timing import (
    IncorrectResult,
    Timings,
    check_result,
    sample_latency,
    time_call,
)

__all__ = [
    "Bench",
    "Corpus",
    "Figure",
    "IncorrectResult",
    "Row",
    "Stack",
    "Timings",
    "check_result",
    "sample_latency",
    "time_call",
]
