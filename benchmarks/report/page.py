"""Filling the marked regions of a page."""

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.helpers.figures import SPEED_RATIO, Figure, SuiteResult
from benchmarks.report import chart, tables

PAGE_PATH = Path(__file__).parents[2] / "docs/reference/performance.md"
_LEADING_SUITES = "peers_large", "peers", "peers_shared", "peers_skewed", "model"
_REGION = re.compile(r"<!-- bench:(\w+) -->.*?<!-- /bench:\1 -->", re.DOTALL)


def update_page(page: Path, results: Mapping[str, SuiteResult]) -> list[str]:
    """Rewrite or create `page`, and return the names of its regions that have no results."""
    if page.exists():
        text = page.read_text(encoding="utf-8")
    else:
        default_regions = (
            _format_region(name, "")
            for name in ("headlines", "chart", "targets", "machine", "suites")
        )
        text = "\n\n".join(["# Performance", *default_regions]) + "\n"
    regions = _REGION.findall(text)
    results = {
        name: result for name, result in sorted(results.items()) if result.figures or result.failure
    }
    contents = {name: tables.format_suite(name, result) for name, result in results.items()}
    unassigned_sections = (
        f"### {results[name].title}\n\n{contents[name]}" for name in results if name not in regions
    )
    contents |= {
        "suites": "\n\n".join(unassigned_sections),
        "targets": tables.format_targets(results.values()),
        "machine": tables.format_machine(results.values()),
    }
    if headlines := _list_headlines(results):
        contents["headlines"] = tables.format_headlines(headlines)
    ratios = [figure for figure in headlines if figure.unit == SPEED_RATIO]
    if ratios and "chart" in regions:
        chart_path = page.with_suffix(".svg")
        chart_path.write_text(chart.draw_chart(ratios), encoding="utf-8")
        contents["chart"] = f"![The speed ratios of the table above]({chart_path.name})"

    def replace_region(match: re.Match[str]) -> str:
        return _format_region(match[1], contents[match[1]]) if match[1] in contents else match[0]

    page.write_text(_REGION.sub(replace_region, text), encoding="utf-8")
    return [name for name in regions if name not in contents]


def _list_headlines(results: Mapping[str, SuiteResult]) -> list[Figure]:
    suites = dict.fromkeys([*(name for name in _LEADING_SUITES if name in results), *results])
    return [figure for name in suites for figure in results[name].figures if figure.is_headline]


def _format_region(name: str, content: str) -> str:
    return f"<!-- bench:{name} -->\n\n{content}\n\n<!-- /bench:{name} -->"
