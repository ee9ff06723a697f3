"""Disk and fsyncs.

Bytes and counts, which do not depend on the machine's speed. Counting fsyncs needs strace.
"""

import os
import re
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from benchmarks.helpers import Bench, Figure, Stack, check_result
from benchmarks.helpers.bench import EFFACE_EXECUTABLE
from benchmarks.helpers.corpus import DIMENSION, RECORDS_PER_SUBJECT
from efface.local.state import list_processes

_COMPACTION_SECONDS = 6
"""An index compacts its file once it is idle."""
_MIN_ROWS_FOR_TARGETS = 20_000
_OWN_SCOPES = "Own vectors, scopes of 20"
_STRACE = ["strace", "--follow-forks", "--seccomp-bpf", "-qqy", "--trace=fsync,fdatasync"]
_LOCATION_LABELS = {
    "/pg_wal": "Postgres WAL",
    "/postgres": "other Postgres files",
    "/journal": "journal",
    "/keyring": "keyring",
    "/stores": "FAISS and Whoosh",
}


class RandomEmbedder:
    """Returns random vectors at no cost. A vector's size does not depend on its values."""

    name = "noise"
    dimension = DIMENSION

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return np.random.default_rng().random((len(texts), DIMENSION), np.float32)


def run(bench: Bench) -> Iterator[Figure]:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # The workers import the embedder.
    count, sample_count = bench.select_size(50, 2500), bench.select_size(3, 11)
    people, shared_subjects = (
        bench.corpus.generate_subjects(count),
        bench.corpus.generate_subjects(count),
    )
    with bench.start_stack(f'embedder = "benchmarks.sizing:{RandomEmbedder.__name__}"') as stack:
        yield from _measure_record_sizes(
            stack, bench.corpus.generate_rows(people), _OWN_SCOPES, 1000
        )
        shared_rows = bench.corpus.generate_rows(
            shared_subjects, scopes=[f"org:{n}" for n in range(5)]
        )
        texts = [
            {key: value for key, value in row.items() if key != "vector"} for row in shared_rows
        ]
        yield from _measure_record_sizes(stack, texts, "Text alone, 5 scopes", 275)
        yield from _measure_single_forgets(stack, people[:sample_count], bench.directory)
        yield from _measure_retained_rows(stack, people[sample_count:])


def _measure_record_sizes(
    stack: Stack, rows: Sequence[Mapping[str, object]], column: str, max_keyword_bytes: int
) -> Iterator[Figure]:
    before = _measure_usage(stack)
    stack.load_rows(rows)
    time.sleep(_COMPACTION_SECONDS)
    growth = {
        (name, unit): (amount - before[name, unit]) * (1 if unit == "B" else 1000) / len(rows)
        for (name, unit), amount in _measure_usage(stack).items()
    }
    targets = {"Whoosh blocks": max_keyword_bytes, "Index files and directories": 1}
    for (name, unit), amount in growth.items():
        limit = targets.get(name) if len(rows) >= _MIN_ROWS_FOR_TARGETS else None
        yield Figure(
            f"{name}, {'a record' if unit == 'B' else 'per 1,000 records'}",
            *(amount, unit, limit),
            column=column,
            is_headline=column == _OWN_SCOPES and limit is not None,
        )


def _measure_usage(stack: Stack) -> dict[tuple[str, str], int]:
    usage = {
        ("Postgres contents", "B"): _get_table_bytes(stack, "contents"),
        ("Postgres registry", "B"): _get_table_bytes(stack, "generations", "records"),
    }
    inode_count = 0
    for name, store in (("FAISS", "embedding_cache"), ("Whoosh", "inverted_index")):
        entry_sizes = []
        for path in (stack.home / "stores" / store).rglob("*"):
            with suppress(FileNotFoundError):  # A merge may have removed it.
                entry_sizes.append(path.stat().st_blocks * 512)
        usage[f"{name} blocks", "B"] = sum(entry_sizes)
        inode_count += len(entry_sizes)
    return usage | {("Index files and directories", "inodes"): inode_count}


def _get_table_bytes(stack: Stack, *tables: str) -> int:
    query = "SELECT pg_total_relation_size(%s)"
    return sum(
        stack.client.session.database.fetch_value(query, f"efface.{name}") for name in tables
    )


def _measure_single_forgets(
    stack: Stack, people: Sequence[str], directory: Path
) -> Iterator[Figure]:
    """Forget `people` one at a time on an idle stack, so that no two share a cost."""
    counts: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    with _trace_stack(stack, log_path := directory / "fsyncs"):
        stack.client.forget_subject("warm-up", wait="scrubbed")
        for person in people:
            for status in ("erased", "scrubbed"):
                for location, count in _count_fsyncs(stack, log_path, person, status).items():
                    counts[status, location].append(count)
    for (status, location), numbers in counts.items():
        column = "Until erased" if status == "erased" else "From then until scrubbed"
        yield Figure(f"A lone forget's fsyncs: {location}", median(numbers), "calls", column=column)


@contextmanager
def _trace_stack(stack: Stack, log_path: Path) -> Iterator[None]:
    """Run the whole stack under strace, which needs no privilege to follow its own children."""
    stack.run_command("down")
    up_command = [
        *_STRACE,
        "--output-append-mode",
        "-o",
        log_path,
        EFFACE_EXECUTABLE,
        "up",
        "--home",
        stack.home,
    ]
    with subprocess.Popen(up_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tracer:
        try:
            check_result(
                tracer.stdout and b"is up" in tracer.stdout.readline(), "a start under strace"
            )
            yield
        finally:
            stack.run_command("down")
    stack.run_command("up")


def _count_fsyncs(stack: Stack, log_path: Path, person: str, status: str) -> dict[str, int]:
    """Count the fsyncs of all processes, by location, while a forget advances to `status`."""
    scheduler, start = list_processes(stack.home)["scheduler"], log_path.stat().st_size
    forget_command = [
        EFFACE_EXECUTABLE,
        "forget",
        "--subject",
        person,
        "--wait",
        status,
        "--home",
        stack.home,
    ]
    # Suspend the scheduler, or the scrub's fsyncs would be counted with the erasure's.
    os.kill(scheduler, signal.SIGSTOP if status == "erased" else signal.SIGCONT)
    traced_command = [*_STRACE, "--output-append-mode", "-o", log_path, *forget_command]
    subprocess.run(traced_command, check=True, capture_output=True)
    paths = re.findall(r"sync\(\d+<([^>]+)", log_path.read_text()[start:])
    call_counts = Counter(
        next(name for part, name in _LOCATION_LABELS.items() if part in path) for path in paths
    )
    check_result(call_counts["Postgres WAL"], "a commit to be traced")
    return {location: call_counts[location] for location in _LOCATION_LABELS.values()}


def _measure_retained_rows(stack: Stack, people: Sequence[str]) -> Iterator[Figure]:
    database = stack.client.session.database
    receipts = [stack.client.forget_subject(person, wait="fenced") for person in people]
    check_result(
        {receipt.records for receipt in receipts} == {RECORDS_PER_SUBJECT},
        "each forget to erase one subject's records",
    )
    stack.client.receipt(receipts[-1].id, "scrubbed", timeout=3600)
    while database.fetch_value("SELECT EXISTS (SELECT FROM efface.targets)"):
        time.sleep(0.1)

    def get_row_bytes(table: str) -> float:
        return _get_table_bytes(stack, table) / int(
            database.fetch_value(f"SELECT count(*) FROM efface.{table}")
        )

    yield Figure(
        "A tombstone, with its generation",
        get_row_bytes("tombstones") + get_row_bytes("generations"),
        "B",
    )
    yield Figure("A fence", get_row_bytes("fences"), "B")
    in_postgres = _get_table_bytes(stack, "ledger", "requests", "acks") / stack.client.ticket()
    yield Figure("A request: its ledger entry, state and acks", in_postgres, "B")
    journal = stack.client.session.journal.path.stat().st_size
    yield Figure("A request's line in the journal", journal / stack.client.ticket(), "B")
