"""Measured figures, and the results file that stores each suite's latest."""

from pathlib import Path

import msgspec

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
SPEED_RATIO = "times as fast"
"""The unit of the figures that the chart draws."""


class Figure(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    basis: str = ""
    """How a target computed during the run was derived, such as "2x Chroma"."""
    column: str = ""
    """Figures with the same name and different columns share a table row."""
    note: str = ""
    baseline: str = ""
    """What a ratio is relative to."""
    is_headline: bool = False
    """Whether the performance page's opening table lists it. It must have a target."""

    @property
    def label(self) -> str:
        parts = self.name, self.column, self.baseline and f"against {self.baseline}"
        return ", ".join(filter(None, parts))

    @property
    def amount(self) -> str:
        return f"{format_number(self.value)} {self.unit}"

    @property
    def is_met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    @property
    def target(self) -> str:
        if self.is_met is None:
            return ""
        sign, bound = ("≥", self.at_least) if self.at_most is None else ("≤", self.at_most)
        return f"{sign} {format_number(bound)} {self.unit}" + (
            f" ({self.basis})" if self.basis else ""
        )


class SuiteResult(msgspec.Struct, kw_only=True):
    title: str
    scale: str
    seed: int
    date: str
    machine: dict[str, str]
    figures: list[Figure] = []
    seconds: float = 0
    failure: str | None = "it did not finish"


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def read_results(path: Path) -> dict[str, SuiteResult]:
    if not path.exists():
        return {}
    return msgspec.json.decode(path.read_bytes(), type=dict[str, SuiteResult])


def save_result(path: Path, suite: str, result: SuiteResult) -> None:
    """Replace one suite's result, and keep the others'."""
    merged = msgspec.json.encode(read_results(path) | {suite: result}, enc_hook=float)
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_suffix(".tmp")
    temp_path.write_bytes(msgspec.json.format(merged) + b"\n")
    temp_path.replace(path)
