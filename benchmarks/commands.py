"""Starting up.

The wall-clock time of whole commands, on a home of 20,000 records.
"""

import subprocess
from collections.abc import Iterator

from benchmarks.helpers import Bench, Figure, check_result, sample_latency, time_call
from benchmarks.helpers.bench import EFFACE_EXECUTABLE
from benchmarks.helpers.corpus import sort_by_subject


def run(bench: Bench) -> Iterator[Figure]:
    repetitions = range(bench.select_size(2, 11))
    help_timings = sample_latency(
        lambda _: subprocess.check_output([EFFACE_EXECUTABLE, "--help"], text=True),
        repetitions,
        lambda _, text: "forget" in text,
        warm_up=1,
    )
    yield Figure("`efface --help`", help_timings.median_ms, "ms", at_most=150)

    with bench.start_stack() as stack:
        rows = bench.corpus.generate_rows(
            bench.corpus.generate_subjects(bench.select_size(5, 1000))
        )
        stack.load_rows(sort_by_subject(rows))
        status_timings = sample_latency(
            lambda _: stack.run_command("status"),
            repetitions,
            lambda _, status: status["stores"],
            warm_up=1,
        )
        yield Figure("`efface status`", status_timings.median_ms, "ms", at_most=400)

        yield Figure("`efface down`", time_call(lambda: stack.run_command("down"))[0], "s")
        seconds, _ = time_call(lambda: stack.run_command("up"))
        check_result(
            stack.run_command("read", rows[0]["scope"], rows[0]["key"])["value"],
            "the record to be readable",
        )
        yield Figure("`efface up` on an existing home", seconds, "s", at_most=5)
