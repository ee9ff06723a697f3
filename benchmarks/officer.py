"""A privacy officer's work: mention scans, and the overview under a backlog.

A scan decrypts and matches every record of a tenant of 10,000 people, in which one record in 100
names another person. The backlog is of real requests, each with a legal clock, while the index
workers are suspended.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from statistics import median

import psutil

from benchmarks.helpers import Bench, Figure, Stack, check_result, time_call
from benchmarks.service import MAX_PAGE_MS, HttpClient
from efface.local.state import list_processes

MIN_RECORDS_PER_SECOND = 100_000
_INDEX_WORKERS = ("embedding_cache", "inverted_index", "scope_replica")
_MENTION_INTERVAL = 100


def run(bench: Bench) -> Iterator[Figure]:
    with bench.start_stack() as stack, ExitStack() as cleanup:
        processes = list_processes(stack.home)
        for name in _INDEX_WORKERS:
            worker = psutil.Process(processes[name])
            worker.suspend()
            cleanup.callback(worker.resume)
        yield from _measure_scans(bench, stack)
        yield from _measure_pages(bench, stack)


def _measure_scans(bench: Bench, stack: Stack) -> Iterator[Figure]:
    people = bench.corpus.generate_subjects(bench.select_size(1000, 10_000))
    rows = [
        {name: value for name, value in row.items() if name != "vector"}
        for row in bench.corpus.generate_rows(people, 10)
    ]
    mentioned = people[: len(rows) // _MENTION_INTERVAL]
    rows += (
        {"scope": "org:acme", "key": f"note-{index}", "value": f"Ask {person} about it"}
        for index, person in enumerate(mentioned)
    )
    client = stack.client
    check_result(client.write_many(rows).written == len(rows), "every row to be written")
    terms = ["Ana Silva", "Caroline"]
    one_person = partial(client.find_mentions, people[0], terms)
    targets = [client._resolve_subject_target(person) for person in people]
    scans = {
        "one person": (one_person, 1),
        f"{len(people):,} people": (
            lambda: client._scan_mentions(targets).count_mentions(),
            len(mentioned),
        ),
    }
    for column, (scan, expected_count) in scans.items():
        runs = [time_call(scan) for _ in range(3)]
        check_result(
            all((found.records, found.scanned) == (expected_count, len(rows)) for _, found in runs),
            f"{expected_count} mentions in {len(rows)} records",
        )
        yield Figure(
            f"A mention scan of {len(rows):,} records",
            len(rows) / median(seconds for seconds, _ in runs),
            "records/s",
            at_least=MIN_RECORDS_PER_SECOND,
            column=column,
        )


def _measure_pages(bench: Bench, stack: Stack) -> Iterator[Figure]:
    request_count = bench.select_size(5000, 100_000)
    stack.client.forget_subjects(
        (f"backlog-{index}" for index in range(request_count)),
        wait="fenced",
        received=datetime.now(UTC).date(),
    )
    check_result(
        stack.client.status().deadlines.running == request_count, "every request to be unfinished"
    )
    with closing(HttpClient(stack)) as http:
        _wait_for_count(http, request_count)
        for name, path in (("The overview", "/"), ("`/metrics`", "/metrics")):
            seconds = [time_call(partial(http.send, "GET", path))[0] for _ in range(21)]
            yield Figure(
                name,
                median(seconds) * 1000,
                "ms",
                at_most=MAX_PAGE_MS,
                column=f"{request_count:,} unfinished requests",
            )


def _wait_for_count(http: HttpClient, request_count: int) -> None:
    """Wait until the service's cached count of the backlog has caught up."""
    deadline = time.monotonic() + 60
    while f"efface_legal_clocks {request_count}.0" not in http.send("GET", "/metrics"):
        check_result(time.monotonic() < deadline, "`/metrics` to count the backlog within 60 s")
        time.sleep(0.5)
