"""Timing a connector's purge and scrub against a product's own delete, with its peak memory."""

import multiprocessing
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.helpers.bench import Bench
from benchmarks.helpers.figures import Figure
from benchmarks.helpers.timing import check_result, time_call
from efface_registry.identifiers import get_subject_spellings
from efface_stores.people import ANY_TYPE, People, PersonConnector, TypedId
from efface_stores.protocol import Connector, Selection
from efface_workers.instances.store_config import to_canonical_subject

ENTRIES_PER_PERSON = 20
MAX_TIME_RATIO = 1.5
MAX_MEMORY_GROWTH = 1.25


def make_subject(index: int) -> str:
    return f"person-{index:07}@example.com"


def run_isolated[T](function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def purge_and_scrub(
    connector: Connector, subjects: list[str], expected_count: int = ENTRIES_PER_PERSON
) -> None:
    """Erase `subjects`, and check that each had `expected_count` entries."""
    select_ids = partial(
        Selection, normalise=to_canonical_subject, get_spellings=get_subject_spellings
    )
    if isinstance(connector, PersonConnector):  # As the worker calls it when nobody is held.
        ids = {subject: frozenset([TypedId(ANY_TYPE, subject)]) for subject in subjects}
        outcomes = connector.erase_people(People(ids, select_ids, may_have_holds=lambda: False))
        purged = {key: sum(count.rows for count in counts) for key, counts in outcomes.items()}
    else:
        purged = connector.purge(select_ids(frozenset(subjects)))
    check_result(purged == dict.fromkeys(subjects, expected_count), "every entry to be purged")
    check_result(not any(list(connector.remove_bytes(again=False))), "no residue")


def measure_erasure(
    create_connector: Callable[[], Connector],
    subjects: list[str],
    expected_count: int = ENTRIES_PER_PERSON,
) -> tuple[float, float]:
    """Return the seconds of `purge_and_scrub` in a new process, and its peak memory in MB."""
    return run_isolated(_measure_in_process, create_connector, subjects, expected_count)


def _measure_in_process(
    create_connector: Callable[[], Connector], subjects: list[str], expected_count: int
) -> tuple[float, float]:
    with closing(create_connector()) as connector:
        seconds, _ = time_call(lambda: purge_and_scrub(connector, subjects, expected_count))
    if sys.platform != "linux":
        return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Unlike ru_maxrss, this does not inherit the parent's peak.
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def compare_times(name: str, own_seconds: float, efface_seconds: float) -> Iterator[Figure]:
    yield Figure(name, own_seconds, "s", column="Own delete and clean-up")
    yield Figure(name, efface_seconds, "s", column="Efface")
    yield Figure(name, efface_seconds / own_seconds, "x", at_most=MAX_TIME_RATIO, column="Ratio")


def compare_memory(store: str, megabytes: dict[int, float]) -> Iterator[Figure]:
    """`megabytes` has the peak of a smaller and of a larger store, by their number of entries."""
    for entry_count, peak in megabytes.items():
        yield Figure(f"{store}: peak memory with {entry_count:,} entries", peak, "MB")
    small_peak, large_peak = megabytes.values()
    growth = large_peak / small_peak
    yield Figure(f"{store}: growth of peak memory", growth, "x", at_most=MAX_MEMORY_GROWTH)


def compare_product(
    bench: Bench, product: Any, entry_count: int, rows_per_entry: int = 1
) -> Iterator[Figure]:
    """Erase a tenth of the people from `product`, and the same people from a quarter of its size.

    `product` has `name`, `fill_store`, `time_own_delete`, `count_entries` and `create_connector`,
    which take a store's directory and each run in a new process. It may have `copy_store`, and
    `time_lower_bound` for a faster delete that bypasses the product.
    """
    subjects = list(map(make_subject, range(entry_count // ENTRIES_PER_PERSON // 10)))
    small, large, copy = (bench.directory / name for name in ("small", "large", "copy"))
    run_isolated(product.fill_store, small, entry_count // 4, bench.seed)
    run_isolated(product.fill_store, large, entry_count, bench.seed)
    name = f"{product.name}: {len(subjects):,} people from {entry_count:,} entries"
    if hasattr(product, "time_lower_bound"):
        bound = run_isolated(product.time_lower_bound, shutil.copytree(large, copy), subjects)
        yield Figure(name, bound, "s", column="Lower bound")
        shutil.rmtree(copy)
    getattr(product, "copy_store", shutil.copytree)(large, copy)
    own_seconds = run_isolated(product.time_own_delete, copy, subjects)
    (seconds, peak), (_, small_peak) = (
        measure_erasure(
            partial(product.create_connector, path), subjects, rows_per_entry * ENTRIES_PER_PERSON
        )
        for path in (large, small)
    )
    expected_count = entry_count - len(subjects) * ENTRIES_PER_PERSON
    for path in (large, copy):
        remaining_count = run_isolated(product.count_entries, path)
        check_result(remaining_count == expected_count, "only the others' entries to remain")
    yield from compare_times(name, own_seconds, seconds)
    yield from compare_memory(product.name, {entry_count // 4: small_peak, entry_count: peak})
    for path in (small, large, copy):
        shutil.rmtree(path, ignore_errors=True)
