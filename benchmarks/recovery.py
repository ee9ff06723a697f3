"""Catching up after a crash.

A process is killed and not restarted for 16 seconds, so every backoff reaches its maximum.
Meanwhile 200 people of 20 records each are forgotten, and 1,000 records are written. The clock runs
from when the supervisor may start the process again, so it includes the start, until every forget
is erased and every write is searchable.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.helpers import Bench, Figure, Stack, check_result
from efface.local.state import list_processes

PROCESS_LABELS = {
    "embedding_cache": "the FAISS worker",
    "inverted_index": "the Whoosh worker",
    "scope_replica": "the replica worker",
    "redis": "the broker",
}


def run(bench: Bench) -> Iterator[Figure]:
    subjects_by_process = {
        process_name: bench.corpus.generate_subjects(bench.select_size(5, 200))
        for process_name in PROCESS_LABELS
    }
    with bench.start_stack() as stack:
        client = stack.client
        stack.load_rows(
            bench.corpus.generate_rows(
                [subject for subjects in subjects_by_process.values() for subject in subjects]
            )
        )
        for process_name, label in PROCESS_LABELS.items():
            rows = bench.corpus.generate_rows(
                bench.corpus.generate_subjects(bench.select_size(2, 50))
            )
            with _kill_and_delay_restart(stack, process_name, seconds=bench.select_size(1, 16)):
                requests = [
                    client.forget_subject(subject, wait="fenced")
                    for subject in subjects_by_process[process_name]
                ]
                check_result(
                    client.write_many(rows).written == len(rows),
                    "writes to be accepted during the outage",
                )
                check_result(
                    client.status().watermark < requests[-1].position, "the watermark to wait"
                )
            start_time = time.perf_counter()
            while client.status().watermark < requests[-1].position:
                check_result(time.perf_counter() - start_time < 120, "the forgets to finish")
                time.sleep(0.02)
            client.sync(timeout=120)
            seconds = time.perf_counter() - start_time

            last_receipt = client.receipt(requests[-1].id, wait="scrubbed")
            check_result(
                {"embedding_cache", "inverted_index"} <= {*last_receipt.cascaded},
                "the stores to purge",
            )
            hits = client.search(rows[0]["scope"], rows[0]["value"].split()[0], mode="keyword")
            check_result([hit.key for hit in hits] == [rows[0]["key"]], "a late write to be found")
            yield Figure(f"Caught up after {label} returns", seconds, "s", at_most=5)
        check_result(not client.audit().findings, "a clean audit")


@contextmanager
def _kill_and_delay_restart(stack: Stack, name: str, seconds: float) -> Iterator[None]:
    pids = list_processes(stack.home)
    supervisor = psutil.Process(pids["supervisor"])
    supervisor.suspend()
    try:
        psutil.Process(pids[name]).kill()
        restart_time = time.monotonic() + seconds
        yield
        time.sleep(max(0, restart_time - time.monotonic()))
    finally:
        supervisor.resume()
