"""The headline speed ratios, as an SVG of bars on a logarithmic axis."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.helpers.figures import Figure, format_number

_WIDTH, _HEADER_HEIGHT, _ROW_HEIGHT = 900, 56, 24
_AXIS_START, _AXIS_LENGTH = 484, 400
_MET_COLOUR, _MISSED_COLOUR, _MUTED_COLOUR = "#0969da", "#bc4c00", "#59636e"


def draw_chart(ratios: Sequence[Figure]) -> str:
    """Draw each of `ratios` as a bar that starts at 1, with a tick at its `at_least`."""
    values = [1, *(value for ratio in ratios for value in (ratio.value, ratio.at_least))]
    low, high = math.log(min(values)), math.log(max(*values, 2))

    def to_x(value: float) -> float:
        return _AXIS_START + _AXIS_LENGTH * (math.log(value) - low) / (high - low)

    def draw_row(ratio: Figure) -> Iterator[str]:
        left, right = sorted((to_x(1), to_x(ratio.value)))
        colour, target_x = _MET_COLOUR if ratio.is_met else _MISSED_COLOUR, to_x(ratio.at_least)
        label = escape(ratio.name.replace("`", ""))
        yield f'<text x="16" y="13">{label}</text>'
        yield f'<rect x="{left:.1f}" width="{right - left:.1f}" height="17" fill="{colour}"/>'
        yield f'<path d="M{target_x:.1f} -2v21" stroke="#1f2328" stroke-width="2"/>'
        value = format_number(ratio.value)
        yield f'<text x="{_AXIS_START - 12}" y="13" text-anchor="end">{value}x</text>'

    height = _HEADER_HEIGHT + _ROW_HEIGHT * len(ratios) + 8
    size = f'width="{_WIDTH}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} rx="6" fill="#fff"/>',
        '<text x="16" y="24" font-weight="bold">Times as fast as the baseline</text>',
        f'<text x="16" y="42" fill="{_MUTED_COLOUR}">Logarithmic axis. The thin line is equal '
        "speed, a tick is the target, and an orange bar misses it.</text>",
        f'<path d="M{to_x(1):.1f} {_HEADER_HEIGHT - 6}V{height - 8}" stroke="{_MUTED_COLOUR}"/>',
    ]
    for index, ratio in enumerate(ratios):
        top = _HEADER_HEIGHT + _ROW_HEIGHT * index
        lines += [f'<g transform="translate(0 {top})" fill="#1f2328">', *draw_row(ratio), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
