"""Staying flat under TTL churn.

For 135 seconds, 300 records a second are written to new sessions under new keys,
searched, and left to expire. To fit months into that, the intervals are shortened: the TTL is 3
seconds, tombstones are kept for 5 instead of 30 days, and routine scrubs and autovacuum come every
2. "Growth" is the mean of the last third over the mean of the middle third.

With the defaults, two things grow, and are measured separately. Each retired record keeps two rows
for 30 days, so those tables level off at 30 days of writes. Each forget is kept for ever.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.helpers import Bench, Figure, Stack, check_result, time_call
from efface.local.state import list_processes

SHORT_INTERVAL_SETTINGS = (
    "tombstone_seconds = 5\nroutine_scrub_seconds = 2\nttl = { session = 3 }\n"
)
WRITES_PER_SECOND = 300
MEGABYTE = 1e6
_TABLES = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname ~ '^efface'"
_REGISTRY_BYTES = """
    SELECT sum(pg_total_relation_size('efface.' || tablename))::bigint
    FROM pg_tables WHERE schemaname = 'efface'
"""

type Sample = dict[tuple[str, str], float]
"""Keyed by name and unit."""


def run(bench: Bench) -> Iterator[Figure]:
    with bench.start_stack(SHORT_INTERVAL_SETTINGS) as stack:
        stack.fetch_rows("ALTER SYSTEM SET autovacuum_naptime = 2")
        stack.fetch_rows("SELECT pg_reload_conf()")
        pids = list_processes(stack.home)
        seconds, samples = time_call(
            lambda: list(_run_churn(bench, stack, bench.select_size(9, 135)))
        )
        check_result(list_processes(stack.home) == pids, "no process to restart")
        check_result(not stack.client.audit().findings, "a clean audit")
    rate = len(samples) * WRITES_PER_SECOND / seconds
    yield Figure("Written and expired", rate, "records/s", at_least=0.95 * WRITES_PER_SECOND)
    third = len(samples) // 3
    for name, unit in samples[0]:
        series = [usage[name, unit] for usage in samples]
        growth = 100 * (fmean(series[-third:]) / fmean(series[-2 * third : -third]) - 1)
        yield Figure(name, max(series), unit, column="Peak")
        yield Figure(name, growth, "%", at_most=5 if "Memory" in name else 10, column="Growth")
    yield from _measure_retained_bytes(bench)


def _run_churn(bench: Bench, stack: Stack, seconds: int) -> Iterator[Sample]:
    start_time = time.monotonic()
    for second in count(1):
        rows = bench.corpus.generate_rows(
            bench.corpus.generate_subjects(10),
            per_subject=WRITES_PER_SECOND // 10,
            scopes=[f"session:{word}" for word in bench.corpus.generate_words(10)],
        )
        stack.load_rows(rows)
        for row in rows[:10]:
            stack.client.search(row["scope"], row["value"], vector=row["vector"])
        yield _measure_usage(stack)
        time.sleep(max(0, start_time + second - time.monotonic()))
        if second >= 3 and time.monotonic() >= start_time + seconds:
            return


def _measure_usage(stack: Stack) -> Sample:
    database = stack.client.session.database
    pids = list_processes(stack.home)
    postgres = psutil.Process(pids.pop("postgres"))
    tables = [name for (name,) in stack.fetch_rows(_TABLES)]
    counts = " + ".join(f"(SELECT count(*) FROM {table})" for table in tables)
    return {
        ("Memory of Efface's processes and Redis", "MB"): _get_private_megabytes(
            [psutil.Process(pid) for pid in pids.values()]
        ),
        ("Memory of Postgres, without its shared buffers", "MB"): _get_private_megabytes(
            [postgres, *postgres.children()]
        ),
        ("Rows in all tables", "rows"): database.fetch_value(f"SELECT {counts}"),
        ("The registry's tables and indexes", "MB"): database.fetch_value(_REGISTRY_BYTES)
        / MEGABYTE,
        ("The whole database, with values and catalogue", "MB"): (
            database.fetch_value("SELECT pg_database_size(current_database())") / MEGABYTE
        ),
        ("The stores' files", "MB"): _get_directory_bytes(stack.home / "stores") / MEGABYTE,
    }


def _get_private_megabytes(process_group: list[psutil.Process]) -> float:
    total = 0
    for process in process_group:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total / MEGABYTE


def _get_directory_bytes(directory: Path) -> int:
    """Return the allocated bytes under `directory`, so that empty directories count too."""
    total = 0
    for parent, subdirectories, files in directory.walk():
        for name in subdirectories + files:
            with suppress(FileNotFoundError):
                total += (parent / name).stat().st_blocks * 512
    return total


def _measure_retained_bytes(bench: Bench) -> Iterator[Figure]:
    with bench.start_stack("routine_scrub_seconds = 1\n") as stack:
        database = stack.client.session.database

        def get_table_bytes(*tables: str) -> int:
            database.fetch_rows(f"VACUUM {', '.join(f'efface.{table}' for table in tables)}")
            query = "SELECT pg_total_relation_size('efface.' || %s)"
            return sum(database.fetch_value(query, table) for table in tables)

        bytes_before = get_table_bytes("generations", "tombstones")
        rows = bench.corpus.generate_rows(
            bench.corpus.generate_subjects(bench.select_size(25, 500)), scopes=["session:a"]
        )
        stack.client.write_many({**row, "ttl": 0.1} for row in rows)
        deadline = time.monotonic() + 120
        cleared_count_query = "SELECT count(*) FROM efface.tombstones WHERE state = 'cleared'"
        while database.fetch_value(cleared_count_query) < len(rows):
            check_result(time.monotonic() < deadline, "every record to expire and be scrubbed")
            time.sleep(0.2)
        bytes_per_item = (get_table_bytes("generations", "tombstones") - bytes_before) / len(rows)
        note = f"{bytes_per_item * 30e6 / 1e9:.0f} GB at a million writes a day"
        yield Figure(
            "Kept for 30 days, for each retired record", bytes_per_item, "bytes", note=note
        )

        permanent_tables = ("ledger", "fences", "requests", "acks")
        bytes_before = get_table_bytes(*permanent_tables) + _get_directory_bytes(
            stack.home / "journal"
        )
        people = bench.corpus.generate_subjects(bench.select_size(200, 5000))
        stack.client.forget_subjects(people, wait="scrubbed", timeout=300)
        bytes_per_item = (
            get_table_bytes(*permanent_tables)
            + _get_directory_bytes(stack.home / "journal")
            - bytes_before
        ) / len(people)
        yield Figure(
            "Kept for ever, for each forget", bytes_per_item, "bytes", note="with the journal"
        )
