"""A file of requests.

`efface forget FILE --yes --report`, from its start until every row is scrubbed. Each person has one
record, in scopes that about a hundred share. A concurrent client reads, writes and forgets others
in the same tenant.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.helpers import (
    Bench,
    Figure,
    Stack,
    Timings,
    calls,
    check_result,
    sample_latency,
    time_call,
)
from benchmarks.helpers.bench import EFFACE_EXECUTABLE
from efface.request_files.limits import MAX_BYTES, MAX_LINES

# A child's peak RSS includes its parent's at the fork, so a small process is the parent.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
sys.exit(code)
"""
_PAUSE_SECONDS = 0.05


@dataclass
class CommandResult:
    seconds: float
    megabytes: float
    exit_code: int
    output: Any


def run(bench: Bench) -> Iterator[Figure]:
    small_count, large_count = bench.select_size((200, 2000), (10_000, 100_000))
    seconds_per_subject: dict[int, float] = {}
    for count in (small_count, large_count):
        with bench.start_stack() as stack:
            result, concurrent_timings = _measure_batch(bench, stack, count)
        column, seconds_per_subject[count] = f"{count:,} people", result.seconds / count
        yield Figure("Until scrubbed", result.seconds, "s", column=column)
        yield Figure(
            "Peak memory of the command", result.megabytes, "MB", at_most=300, column=column
        )
        for label, timings in concurrent_timings.items():
            yield Figure(f"{label} meanwhile, median", timings.median_ms, "ms", column=column)
            yield Figure(f"{label} meanwhile, p99", timings.p99_ms, "ms", column=column)
    yield Figure(
        f"Time for each person, at {large_count:,} against {small_count:,}",
        seconds_per_subject[large_count] / seconds_per_subject[small_count],
        "x",
        at_most=1.5,
    )
    yield from _measure_refusals(bench)


def _measure_batch(
    bench: Bench, stack: Stack, count: int
) -> tuple[CommandResult, dict[str, Timings]]:
    corpus, client = bench.corpus, stack.client
    people, scopes = (
        corpus.generate_subjects(count),
        [f"org:{number}" for number in range(count // 100)],
    )
    kept_rows = corpus.generate_rows(corpus.generate_subjects(500), per_subject=1, scopes=scopes)
    stack.load_rows([*corpus.generate_rows(people, per_subject=1, scopes=scopes), *kept_rows])
    file, report = bench.directory / "requests.csv", bench.directory / "report.csv"
    rows = (f"r-{row},2026-12-31,{id},Erasure,Approved\n" for row, id in enumerate(people))
    file.write_text("Request ID,Received,Email,Request Type,Status\n" + "".join(rows))
    vector = kept_rows[0]["vector"]

    with ThreadPoolExecutor() as pool:
        batch = pool.submit(_run_forget_command, stack.home, file, "--report", report)

        def iterate_during_batch[T](items: Iterable[T]) -> Iterator[T]:
            for item in items:
                yield item
                if batch.done():
                    return
                time.sleep(_PAUSE_SECONDS)

        def create_subjects() -> Iterator[str]:
            for number in range(sys.maxsize):
                client.write(f"user:single-{number}", "note", "text", vector=vector)
                yield f"single-{number}"

        reads = pool.submit(calls.time_reads, stack, iterate_during_batch(cycle(kept_rows)))
        writes = pool.submit(
            sample_latency,
            lambda key: client.write("org:meanwhile", str(key), "text", vector=vector),
            iterate_during_batch(range(sys.maxsize)),
            lambda _, generation: generation > 0,
        )
        forgets = sample_latency(
            lambda id: client.forget_subject(id, timeout=600),
            iterate_during_batch(create_subjects()),
            lambda _, receipt: calls.is_expected_receipt(receipt, 1),
        )
    result = batch.result()
    check_result(result.exit_code == 0, f"the batch to finish: {result.output}")
    summary = result.output["batch"]
    check_result(summary["scrubbed"] == summary["records"] == count, "every person to be scrubbed")
    check_result(report.read_text().count(",scrubbed,") == count, "a line of the report for each")
    calls.time_reads(stack, kept_rows)
    return result, {"A read": reads.result(), "A write": writes.result(), "A forget": forgets}


def _measure_refusals(bench: Bench) -> Iterator[Figure]:
    """Time the refusal of oversized files. It precedes the connection, so it needs no stack."""
    file = bench.directory / "too-large.csv"
    for label, line, line_count in (
        ("lines", b"someone@example.com\n", MAX_LINES + 1),
        ("bytes", b"x" * 1023 + b"\n", MAX_BYTES // 1024 + 1),
    ):
        file.write_bytes(line * line_count)
        result = _run_forget_command(bench.directory, file)
        check_result(
            result.exit_code == 2 and label in result.output["message"],
            f"a refusal for too many {label}",
        )
        yield Figure(f"Refusing a file of too many {label}", result.seconds, "s", at_most=2)


def _run_forget_command(home: Path, *arguments: Path | str) -> CommandResult:
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, EFFACE_EXECUTABLE, "forget", *arguments]
    command += ["--yes", "--json", "--tenant", "default", "--home", home]
    seconds, result = time_call(lambda: subprocess.run(command, capture_output=True, text=True))
    return CommandResult(
        seconds, int(result.stderr.split()[-1]) / 1e6, result.returncode, json.loads(result.stdout)
    )
