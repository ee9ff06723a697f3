"""Saved figures become the tables and the chart of the performance page."""

import shutil
from xml.etree import ElementTree

from benchmarks.helpers.figures import SPEED_RATIO, Figure, SuiteResult, read_results, save_result
from benchmarks.products.comparison import Ratio
from benchmarks.products.trial import LOAD
from benchmarks.report.page import PAGE_PATH, update_page


def build_result(title, *figures, failure=None):
    metadata = {
        "scale": "full",
        "seed": 7,
        "date": "2027-01-05",
        "machine": {"Hardware": "2 cores"},
    }
    return SuiteResult(title=title, figures=list(figures), failure=failure, **metadata)


def test_the_page_shows_each_suites_latest_figures_and_keeps_its_prose(tmp_path):
    page, results_path = shutil.copy(PAGE_PATH, tmp_path / "page.md"), tmp_path / "results.json"
    page.write_text(page.read_text() + "\nWhy a target is missed.\n")
    load_figures = [Figure(LOAD, 2400, "records/s", column="Efface")]
    load_figures.append(Figure(LOAD, 800, "records/s", column="Chroma"))
    load_figures += Ratio("Load", LOAD, ["Chroma"], "", 9).compute_figures(load_figures)
    save_result(results_path, "peers", build_result("Peers", *load_figures))
    save_result(results_path, "forgetting", build_result("One forget", Figure("Stale", 1, "ms")))
    update_page(page, read_results(results_path))
    assert "| Stale | 1 ms |" in page.read_text()

    save_result(
        results_path,
        "forgetting",
        build_result("One forget", Figure("Median", 9, "ms", at_most=7.5)),
    )
    early_figure = Figure("Early", 3, "s", at_most=5)
    save_result(
        results_path,
        "new_suite",
        build_result("A new suite", early_figure, failure="IncorrectResult"),
    )
    update_page(page, read_results(results_path))

    text = page.read_text()
    assert "Stale" not in text
    assert f"| {LOAD} (records/s) | 2,400 | 800 |" in text
    assert "| One forget | Median | 9 ms | ≤ 7.5 ms | **missed** |" in text
    assert "Targets met: 1 of 3." in text
    assert "### A new suite" in text
    assert "This suite stopped early: IncorrectResult" in text
    assert "| Hardware | 2 cores |" in text
    assert text.endswith("Why a target is missed.\n")
    assert f"| Load | Chroma | 3 {SPEED_RATIO} | ≥ 9 | **missed** |" in text
    [bar] = ElementTree.parse(tmp_path / "page.svg").findall("{*}g/{*}rect")
    assert float(bar.get("width")) == 200  # Half of the logarithmic axis from 1 to 9.


def test_a_ratio_compares_with_the_fastest_peer():
    durations_ms = {"Efface": 10, "LangGraph": 500, "LanceDB": 200}
    figures = [Figure("Scrub", ms, "ms", column=name) for name, ms in durations_ms.items()]
    ratio = Ratio("Scrub", "Scrub", ["LangGraph", "LanceDB"], "in bulk", 25)

    [figure] = ratio.compute_figures(figures)

    assert (round(figure.value), figure.baseline, figure.is_met) == (20, "LanceDB in bulk", False)
    assert not list(ratio.compute_figures(figures[:2]))
