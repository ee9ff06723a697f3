"""A regulator's report over a large ledger.

SQL fills the ledger with a month of finished requests, nine in ten of one tenant. `efface report`
runs over the last three days and then over all of them. Memory is the command's peak resident
size, sampled every 20 ms.
"""

import csv
import logging
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import psutil
from pypdf import PdfReader

from benchmarks.helpers import Bench, Figure, Stack, check_result
from benchmarks.helpers.bench import EFFACE_EXECUTABLE
from benchmarks.service import fill_ledger

MAX_MEMORY_GROWTH_MB = 10


def run(bench: Bench) -> Iterator[Figure]:
    request_count = bench.select_size(54_000, 1_000_008)
    today = datetime.now(UTC).date()
    with bench.start_stack() as stack:
        stack.client.write("user:ana", "note", "tea")
        fill_ledger(stack, request_count // 9 * 10)
        for format in ("csv", "pdf"):
            path, column = bench.directory / f"report.{format}", format.upper()
            _, baseline_mb = _run_report(stack, today - timedelta(days=3), path)
            seconds, peak_mb = _run_report(stack, today - timedelta(days=40), path)
            check_result(
                _count_requests(path) == request_count, f"{request_count} requests in the report"
            )
            yield Figure(f"A report of {request_count:,} requests", seconds, "s", column=column)
            yield Figure("Its peak memory", peak_mb, "MB", column=column)
            yield Figure(
                "Growth over a report of about a tenth as many",
                max(0, peak_mb - baseline_mb),
                "MB",
                at_most=MAX_MEMORY_GROWTH_MB,
                column=column,
            )


def _run_report(stack: Stack, from_date: date, path: Path) -> tuple[float, float]:
    """Return the seconds and peak megabytes of a report from `from_date` onwards."""
    command = [EFFACE_EXECUTABLE, "report", "--home", stack.home, "--tenant", stack.client.tenant]
    command += ["--from", str(from_date), "--to", str(date.max), "--output", path]
    started_at, peak_bytes = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        check_result(process.returncode == 0, "`efface report` to succeed")
    return time.monotonic() - started_at, peak_bytes / 1e6


def _count_requests(path: Path) -> int:
    if path.suffix == ".pdf":
        logging.getLogger("pypdf").setLevel(logging.ERROR)  # It warns that fontTools is absent.
        lines = PdfReader(path).pages[0].extract_text().splitlines()
        return int(lines[lines.index("Requests") - 1].replace(",", ""))
    with path.open(encoding="utf-8-sig", newline="") as file:
        return sum(1 for _ in csv.DictReader(file))
