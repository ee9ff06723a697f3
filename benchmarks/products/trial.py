"""The workload that every product runs, on the same records."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.helpers import Figure, Row, check_result, sample_latency, time_call
from benchmarks.helpers.corpus import filter_rows
from benchmarks.helpers.residue import measure_residue_fraction
from benchmarks.products.product import TOP_K, Product

LOAD = "Load until searchable"
READ = "A read, median"
SEARCHES = {"vector": "Vector search, top 10, median", "hybrid": "Hybrid search, top 10, median"}
ONE_BY_ONE = "Erase, one call a subject"
IN_BULK = "Erase, half of all subjects in a batch"
SCRUB = "Erase and get the bytes out, a tenth in a batch"
RESIDUE = "Erased records still on disk, by default"
RESIDUE_AFTER_SCRUB = "Erased records still on disk after that"


@dataclass
class Trial:
    product: Product
    rows: Sequence[Row]
    budget_seconds: float
    """The time limit for each kind of single call."""

    def run(self) -> Iterator[Figure]:
        subjects = sorted({row["subjects"][0] for row in self.rows})
        tenth = len(subjects) // 10
        single_subjects, scrub_subjects = subjects[:tenth], subjects[tenth : 2 * tenth]
        bulk_subjects, self._kept_rows = (
            subjects[2 * tenth : 7 * tenth],
            self._filter_rows(subjects[7 * tenth :])[:500],
        )
        with self.product.start():
            seconds, _ = time_call(lambda: self.product.load(self.rows))
            yield self._build_figure(LOAD, len(self.rows) / seconds, "records/s")
            self.product.wait_until_idle()
            yield from self._measure_lookups()
            yield from self._measure_single_erasures(single_subjects)
            if self.product.scrub_method:
                yield self._measure_bulk_erasure(SCRUB, scrub_subjects)
                yield self._measure_residue(RESIDUE_AFTER_SCRUB, scrub_subjects)
            yield self._measure_bulk_erasure(IN_BULK, bulk_subjects)

    def _measure_lookups(self) -> Iterator[Figure]:
        product = self.product
        reads = sample_latency(
            product.read,
            self._kept_rows,
            lambda row, value: value == row["value"],
            budget_seconds=self.budget_seconds,
            warm_up=5,
        )
        yield self._build_figure(READ, reads.median_ms, "ms")

        scope_by_value = {row["value"]: row["scope"] for row in self.rows}
        scope_sizes = Counter(row["scope"] for row in self.rows)
        for mode in product.search_modes:
            fill_ratios: list[float] = []

            def is_correct(
                row: Row, values: list[str], fill_ratios: list[float] = fill_ratios
            ) -> bool:
                fill_ratios.append(len(values) / min(TOP_K, scope_sizes[row["scope"]]))
                return row["value"] in values and {*map(scope_by_value.get, values)} == {
                    row["scope"]
                }

            searches = sample_latency(
                lambda row, mode=mode: product.search(row, mode),
                self._kept_rows[:200],
                is_correct,
                budget_seconds=self.budget_seconds,
                warm_up=2,
            )
            fraction = statistics.fmean(fill_ratios)
            check_result(fraction == 1 or product.name != "Efface", "full results")
            note = "" if fraction == 1 else f"it gave {fraction:.0%} of the results asked for"
            yield self._build_figure(SEARCHES[mode], searches.median_ms, "ms", note)

    def _measure_single_erasures(self, subjects: Sequence[str]) -> Iterator[Figure]:
        # Results are checked afterwards, so that no product gets idle time between calls.
        timings = sample_latency(
            self.product.erase, subjects, lambda *_: True, budget_seconds=2 * self.budget_seconds
        )
        erased_subjects = subjects[: len(timings)]
        self._check_erased(erased_subjects)
        truncation_note = (
            f"stopped after {2 * self.budget_seconds:g} s, "
            f"at {len(erased_subjects)} of {len(subjects)} subjects"
        )
        note = truncation_note if len(erased_subjects) < len(subjects) else ""
        yield self._build_figure(ONE_BY_ONE, timings.per_second, "subjects/s", note)
        self.product.wait_until_idle()
        yield self._measure_residue(RESIDUE, erased_subjects)
        kept_fraction = measure_residue_fraction(self._kept_rows, self.product.list_files())
        check_result(kept_fraction > 0.95, "the scan to find the records that were kept")
        yield self._build_figure("Kept records on disk, as a control", 100 * kept_fraction, "%")

    def _measure_bulk_erasure(self, name: str, subjects: Sequence[str]) -> Figure:
        product = self.product
        erase, note = (
            (product.scrub_many, product.scrub_method)
            if name == SCRUB
            else (product.erase_many, product.bulk_method)
        )
        seconds, _ = time_call(lambda: erase(subjects))
        self._check_erased(subjects)
        return self._build_figure(name, len(subjects) / seconds, "subjects/s", note)

    def _check_erased(self, subjects: Sequence[str]) -> None:
        row_by_subject = {row["subjects"][0]: row for row in self._filter_rows(subjects)}
        erased_rows = [*row_by_subject.values()][:: 1 + len(subjects) // 100]
        check_result(not any(map(self.product.read, erased_rows)), "erased records to be gone")
        check_result(
            all(map(self.product.read, self._kept_rows[:50])), "the other records to be readable"
        )

    def _measure_residue(self, name: str, subjects: Sequence[str]) -> Figure:
        fraction = measure_residue_fraction(self._filter_rows(subjects), self.product.list_files())
        return self._build_figure(name, 100 * fraction, "%")

    def _filter_rows(self, subjects: Sequence[str]) -> list[Row]:
        return filter_rows(subjects, self.rows)

    def _build_figure(self, name: str, value: float, unit: str, note: str = "") -> Figure:
        return Figure(name, value, unit, column=self.product.name, note=note)
