"""Finds the suites and runs each in a process of its own, so that none affects another."""

import multiprocessing
import os
import pkgutil
import tempfile
import time
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

import benchmarks
from benchmarks.helpers import machine
from benchmarks.helpers.bench import Bench
from benchmarks.helpers.figures import Figure, SuiteResult, read_results, save_result
from efface.local import stack


def list_suites() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return [module.name for module in modules if not module.ispkg and module.name[0] != "_"]


def run_suite(
    suite: str, scale: str, seed: int, data_path: Path | None, results_path: Path
) -> bool:
    """Run `suite`, save its figures to `results_path`, and return whether it finished."""
    for name in [name for name in os.environ if name.startswith("EFFACE_")]:
        del os.environ[name]  # A developer's own settings must not point a suite at their data.
    today = datetime.now(UTC).date().isoformat()
    result = SuiteResult(
        title=suite, scale=scale, seed=seed, date=today, machine=machine.describe_machine()
    )
    save_result(results_path, suite, result)
    with tempfile.TemporaryDirectory(prefix="efface-bench-") as directory:
        bench = Bench(scale, seed, Path(directory), data_path)
        child = multiprocessing.get_context("spawn").Process(
            target=_measure_suite,
            args=(f"{benchmarks.__name__}.{suite}", bench, result, results_path),
        )
        child.start()
        try:
            child.join()
        finally:
            child.terminate()
            for home in bench.directory.glob("home-*"):  # Left running by a suite that crashed.
                stack.stop_stack(home)
    return read_results(results_path)[suite].failure is None


def _measure_suite(module_name: str, bench: Bench, result: SuiteResult, results_path: Path) -> None:
    suite, start_time = module_name.rpartition(".")[2], time.monotonic()
    try:
        module = import_module(module_name)
        result.title = (module.__doc__ or suite).splitlines()[0].rstrip(".")
        for figure in module.run(bench):
            result.figures.append(figure)
            save_result(results_path, suite, result)
            print(f"{time.monotonic() - start_time:5.0f} s  {_format_figure(figure)}", flush=True)
        result.failure = None
    except Exception as error:
        result.failure = type(error).__name__
        raise
    finally:
        result.seconds = round(time.monotonic() - start_time, 1)
        save_result(results_path, suite, result)


def _format_figure(figure: Figure) -> str:
    verdict = figure.target and f"{'met' if figure.is_met else 'MISSED'} {figure.target}"
    parts = (f"{figure.label}: {figure.amount}", verdict, figure.note)
    return "  |  ".join(filter(None, parts))
