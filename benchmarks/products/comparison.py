"""Runs the trial on Efface and on each peer in turn, and compares the figures."""

import logging
import multiprocessing
import os
import pkgutil
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

from msgspec.structs import replace

from benchmarks.helpers import Bench, Figure, Row
from benchmarks.helpers.corpus import filter_rows
from benchmarks.helpers.figures import SPEED_RATIO
from benchmarks.products import trial
from benchmarks.products.product import Product

_PRODUCTS = {
    "Efface": "efface:Efface",
    "LangGraph": "langgraph:LangGraph",
    "LanceDB": "lancedb:LanceDB",
    "Chroma": "chroma:Chroma",
    "mem0": "mem0:Mem0",
}
_QUIET_ENVIRONMENT = {
    "ANONYMIZED_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
    "LANCE_LOG": "error",
    "LANCEDB_LOG": "error",
    "LANGSMITH_TRACING": "false",
    "MEM0_TELEMETRY": "False",
    "OTEL_SDK_DISABLED": "true",
}
_RESIDUES = trial.RESIDUE, trial.RESIDUE_AFTER_SCRUB
SCRUBBING_PEERS = "LangGraph", "LanceDB"


class Ratio(NamedTuple):
    """Efface's speed at `figure_name`, relative to the fastest of `peers` at the same figure."""

    work: str
    figure_name: str
    peers: Sequence[str]
    method: str
    min_ratio: float | None = None

    def compute_figures(self, figures: Sequence[Figure]) -> Iterator[Figure]:
        """Yield the ratio, or nothing if a product's figure is not in `figures`."""
        speeds = {
            figure.column: 1 / figure.value if figure.unit == "ms" else figure.value
            for figure in figures
            if figure.name == self.figure_name
        }
        if speeds.keys() >= {"Efface", *self.peers}:
            peer = max(self.peers, key=speeds.__getitem__)
            yield Figure(
                self.work,
                speeds["Efface"] / speeds[peer],
                SPEED_RATIO,
                at_least=self.min_ratio,
                baseline=f"{peer} {self.method}".strip(),
                is_headline=self.min_ratio is not None,
            )


def _list_ratios(layout: str) -> list[Ratio]:
    """Only the layout "own" has targets for reads, searches and loads."""
    is_own = layout == "own"
    scrub_work, erase_work = (
        f"A batch to `{stage}`, {layout} scopes" for stage in ("scrubbed", "erased")
    )
    return [
        Ratio(scrub_work, trial.SCRUB, SCRUBBING_PEERS, "with its clean-up", 2 if is_own else 1),
        Ratio(erase_work, trial.IN_BULK, ["LangGraph"], "in bulk", 2),
        Ratio(erase_work, trial.IN_BULK, ["LanceDB"], "in bulk"),
        Ratio("One person to `erased`", trial.ONE_BY_ONE, SCRUBBING_PEERS, ""),
        Ratio("A read", trial.READ, ["LangGraph"], ""),
        Ratio("Hybrid search", trial.SEARCHES["hybrid"], ["LanceDB"], "", 3 if is_own else None),
        Ratio("Vector search", trial.SEARCHES["vector"], ["LanceDB", "Chroma"], ""),
        Ratio(trial.LOAD, trial.LOAD, ["Chroma"], "", 10 if is_own else None),
        Ratio(trial.LOAD, trial.LOAD, ["LanceDB"], ""),
    ]


def compare_products(
    bench: Bench,
    rows: Sequence[Row],
    layout: Literal["own", "shared", "skewed"],
    *,
    budget_seconds: float,
    mem0_subject_count: int = 0,
) -> Iterator[Figure]:
    """Yield the figures and ratios. mem0 gets `mem0_subject_count` subjects, which favours it."""
    mem0_subjects = sorted({row["subjects"][0] for row in rows})[:mem0_subject_count]
    rows_by_product = dict.fromkeys(_PRODUCTS, rows) | {"mem0": filter_rows(mem0_subjects, rows)}
    measured: list[Figure] = []
    failures: list[Exception] = []
    for product, product_rows in rows_by_product.items():
        if not product_rows:
            continue
        try:
            figures = run_in_subprocess(product, bench, _run_trial, product_rows, budget_seconds)
        except Exception as error:
            failures.append(error)
            continue
        note = "" if product_rows is rows else "too slow for all of the records in the time allowed"
        yield Figure("Size", len(product_rows), "records", column=product, note=note)
        measured += figures
        for figure in figures:
            is_efface_residue = product == "Efface" and figure.name in _RESIDUES
            yield replace(figure, at_most=0) if is_efface_residue else figure
    for ratio in _list_ratios(layout):
        yield from ratio.compute_figures(measured)
    if failures:
        raise ExceptionGroup("Some products failed", failures)


def _run_trial(product: Product, rows: Sequence[Row], budget_seconds: float) -> list[Figure]:
    return list(trial.Trial(product, rows, budget_seconds).run())


def run_in_subprocess(
    product_name: str, bench: Bench, measure: Callable[..., list[Figure]], *arguments: object
) -> list[Figure]:
    """Return `measure(product, *arguments)` from a new process, and delete the product's files."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_product, product_name, bench, measure, *arguments).result()


def _measure_product(
    product_name: str, bench: Bench, measure: Callable[..., list[Figure]], *arguments: object
) -> list[Figure]:
    if product_name != "Efface":
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        os.environ.update(_QUIET_ENVIRONMENT, MEM0_DIR=str(bench.directory / "mem0-settings"))
    product = pkgutil.resolve_name(f"{__package__}.{_PRODUCTS[product_name]}")(bench)
    figures = measure(product, *arguments)
    shutil.rmtree(product.directory, ignore_errors=True)
    return figures
