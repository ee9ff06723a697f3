"""On real text.

The file that `--data` names, with the default model. Without one, there is nothing to measure.
"""

from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure, calls, check_result, sample_latency, time_call
from efface.load_file import read_rows


def run(bench: Bench) -> Iterator[Figure]:
    if not bench.data_path:
        return
    with bench.data_path.open("rb") as file:
        rows = [row for _, row in read_rows(file)]
    rows = rows[: bench.select_size(200, None)]
    latest_rows = list({(row["scope"], row["key"]): row for row in rows}.values())
    subjects = sorted({subject for row in latest_rows for subject in row.get("subjects", ())})
    check_result(len(subjects) > 1, "a file whose records name at least two subjects")
    probe_rows = [
        row for row in bench.corpus.shuffle(latest_rows) if isinstance(row["value"], str)
    ][:200]
    yield Figure("Records in the file", len(latest_rows), "records")
    yield Figure("Subjects in the file", len(subjects), "subjects")

    with bench.start_stack() as stack:
        client = stack.client
        yield Figure("Load until searchable", len(rows) / stack.load_rows(rows), "records/s")
        yield Figure("A read, median", calls.time_reads(stack, probe_rows).median_ms, "ms")
        for mode in ("keyword", "vector", "hybrid"):
            searches = sample_latency(
                lambda row, mode=mode: client.search(row["scope"], row["value"], mode=mode),
                [row for row in probe_rows if any(map(str.isalnum, row["value"]))],
                lambda row, hits: row["value"] in [hit.value for hit in hits],
                budget_seconds=3,
                warm_up=1,
            )
            name = f"{mode.capitalize()} search for a record's text, median"
            yield Figure(name, searches.median_ms, "ms")

        exports = sample_latency(client.export, subjects[:20], lambda _, export: export["records"])
        yield Figure("Export one person, median", exports.median_ms, "ms")

        people = bench.corpus.shuffle(subjects)
        count = min(len(people) // 3, 50) or 1
        for stage, stage_subjects in (
            ("scrubbed", people[:count]),
            ("erased", people[count : 2 * count]),
        ):
            forgets = sample_latency(
                lambda person, stage=stage: client.forget_subject(person[0], wait=stage),
                ((subject, client.preview(subject=subject).records) for subject in stage_subjects),
                lambda person, receipt, stage=stage: calls.is_expected_receipt(
                    receipt, person[1], stage
                ),
            )
            yield Figure(f"One person to `{stage}`, median", forgets.median_ms, "ms")

        seconds, audit = time_call(client.audit)
        check_result(not audit.findings, "a clean audit")
        yield Figure("An audit", 1000 * seconds, "ms")
