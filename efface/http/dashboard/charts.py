"""Chart geometry. Coordinates are percentages, so that the SVG scales and its text does not."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from efface.http.dashboard.formatting import format_count, format_duration, format_number
from efface_registry.repositories.activity import LatencyHistogram, Series, Span

_LATENCY_TICKS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 86_400)


class Period(NamedTuple):
    name: str
    span: Span
    length: int
    label: str
    """The format of a time on the axis."""
    label_every: int


PERIODS = {
    "hour": Period("1 hour", "minute", 60, "%H:%M", 15),
    "day": Period("24 hours", "hour", 24, "%H:%M", 6),
    "month": Period("30 days", "day", 30, "%d %b", 7),
}


class Tick(NamedTuple):
    position: float
    label: str


class Point(NamedTuple):
    x: float
    y: float
    time_label: str
    value_label: str


@dataclass(frozen=True, slots=True)
class Chart:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    step: float
    """The width of one period."""
    series: dict[str, list[Point | None]]
    """None where nothing finished."""


def build_throughput_chart(series: Series, period: Period) -> Chart:
    counts = [histogram.requests for histogram in series.periods["erased"]]
    tick_interval = _round_up(max(counts) / 4)
    interval_count = max(math.ceil(max(counts) / tick_interval), 1)
    points = [
        Point(
            x,
            100 - 100 * count / tick_interval / interval_count,
            time_label,
            format_count(count, "request"),
        )
        if count
        else None
        for (x, time_label), count in zip(_build_columns(series, period), counts, strict=True)
    ]
    ticks = [
        Tick(100 - 100 * index / interval_count, format_number(index * tick_interval))
        for index in range(interval_count + 1)
    ]
    return Chart(_build_time_axis(series, period), ticks, 100 / period.length, {"erased": points})


def build_latency_chart(series: Series, period: Period) -> Chart:
    """Use a logarithmic scale: erasing takes milliseconds, and scrubbing can take minutes."""
    values = {
        "median": _get_quantiles(series.periods["erased"], 0.5),
        "p99": _get_quantiles(series.periods["erased"], 0.99),
        "scrubbed": _get_quantiles(series.periods["scrubbed"], 0.5),
    }
    latencies = [value for line in values.values() for value in line if value] or [0.1]
    low = max((tick for tick in _LATENCY_TICKS if tick < min(latencies)), default=_LATENCY_TICKS[0])
    high = min(
        (tick for tick in _LATENCY_TICKS if tick > max(latencies)), default=_LATENCY_TICKS[-1]
    )

    def get_y(seconds: float) -> float:
        return 100 - 100 * math.log(max(seconds, low) / low) / math.log(high / low)

    lines = {
        name: [
            Point(x, get_y(value), time_label, format_duration(value)) if value else None
            for (x, time_label), value in zip(_build_columns(series, period), line, strict=True)
        ]
        for name, line in values.items()
    }
    ticks = [
        Tick(get_y(tick), format_duration(tick)) for tick in _LATENCY_TICKS if low <= tick <= high
    ]
    return Chart(_build_time_axis(series, period), ticks, 100 / period.length, lines)


def _get_quantiles(histograms: list[LatencyHistogram], fraction: float) -> list[float | None]:
    return [histogram.estimate_quantile(fraction) for histogram in histograms]


def _build_columns(series: Series, period: Period) -> list[Tick]:
    return [
        Tick(100 * (index + 0.5) / period.length, start.strftime(period.label))
        for index, start in enumerate(series.starts)
    ]


def _build_time_axis(series: Series, period: Period) -> list[Tick]:
    return _build_columns(series, period)[period.label_every // 2 :: period.label_every]


def _round_up(minimum: float) -> int:
    """Round `minimum` up to 1, 2 or 5 times a power of ten."""
    power: int = 10 ** math.floor(math.log10(max(minimum, 1)))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= minimum)
