"""Encryption and the keyring.

Postgres runs with `wal_level = replica`. The other host is a home without a keyring, which calls
the key service over TCP on this machine: add your network's round trip.
"""

import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from statistics import median

import efface
from benchmarks.helpers import Bench, Figure, Stack, check_result, sample_latency, time_call
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT
from efface_stores.keyring import FILE_NAME

_TOMBSTONE_SECONDS = 1


def run(bench: Bench) -> Iterator[Figure]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = f"""
        search_listen = "127.0.0.1:{port}"
        tombstone_seconds = {_TOMBSTONE_SECONDS}
        routine_scrub_seconds = 2
    """
    subjects = bench.corpus.generate_subjects(bench.select_size(40, 1500))
    sample_count = bench.select_size(3, 11)
    with bench.start_stack(settings) as stack:
        for setting in ("wal_level = replica", "max_wal_senders = 2"):
            stack.fetch_rows(f"ALTER SYSTEM SET {setting}")
        stack.run_command("down")
        stack.run_command("up")
        check_result(stack.fetch_rows("SHOW wal_level") == [("replica",)], "wal_level = replica")
        stack.load_rows(rows := bench.corpus.generate_rows(subjects))
        yield from _measure_wal(stack, subjects[:sample_count], subjects[-sample_count:])
        yield from _measure_hosts(bench, stack)

        # Churn: a third of the people are forgotten, and half of the other records overwritten.
        remaining = subjects[sample_count:-sample_count]
        forgotten, kept = remaining[::3], set(remaining) - set(remaining[::3])
        stack.client.forget_subjects(forgotten, wait="scrubbed", timeout=600)
        stack.load_rows([row for row in rows if row["subjects"][0] in kept][::2])
        yield _measure_keyring_size(stack)


def _measure_wal(stack: Stack, first: Sequence[str], second: Sequence[str]) -> Iterator[Figure]:
    def measure_forget(subject: str) -> float:
        [(start,)] = stack.fetch_rows("SELECT pg_current_wal_insert_lsn()::text")
        receipt = stack.client.forget_subject(subject, wait="scrubbed")
        check_result(receipt.records == RECORDS_PER_SUBJECT, "a forget of one person's records")
        while stack.fetch_rows("SELECT FROM efface.targets LIMIT 1"):  # Include its clean-up.
            time.sleep(0.05)
        [(byte_count,)] = stack.fetch_rows(f"SELECT pg_current_wal_insert_lsn() - '{start}'")
        return float(byte_count) / 1000

    def measure_after_checkpoint(subject: str) -> float:
        stack.fetch_rows("CHECKPOINT")
        return measure_forget(subject)

    stack.fetch_rows("VACUUM ANALYZE")  # Otherwise autovacuum's WAL for the load is counted.
    name = "WAL for a forget of 20 records, until scrubbed"
    yield Figure(f"{name}, median", median(map(measure_forget, first)), "KB", at_most=100)
    yield Figure(
        f"{name}, right after a checkpoint",
        median(map(measure_after_checkpoint, second)),
        "KB",
        note="Postgres then logs a full image of each page that changes",
    )


def _measure_hosts(bench: Bench, stack: Stack) -> Iterator[Figure]:
    settings, remote_home = stack.client.session.settings, bench.directory / "remote"
    shutil.copytree(settings.keys_directory, remote_home / "keys")
    (remote_home / "efface.toml").write_text(
        f'database_url = "{settings.database_url}"\nbroker_url = "{settings.broker_url}"\n'
    )
    with efface.connect(remote_home, "default") as remote_client:
        for column, client in (("Keyring's host", stack.client), ("Another host", remote_client)):
            yield from _measure_client(bench, client, column)


def _measure_client(bench: Bench, client: efface.Client, column: str) -> Iterator[Figure]:
    subject_count = bench.select_size(2, 50)
    rows, bulk_rows = (
        bench.corpus.generate_rows(bench.corpus.generate_subjects(subject_count)) for _ in range(2)
    )
    writes = sample_latency(lambda row: client.write(**row), rows, lambda _, number: number)
    client.sync(timeout=600)
    reads = sample_latency(
        lambda row: client.read(row["scope"], row["key"]),
        rows,
        lambda row, record: record.value == row["value"],
    )
    seconds, result = time_call(lambda: client.write_many(bulk_rows))
    check_result(result.written == len(bulk_rows), "every row to be written")
    client.sync(timeout=600)
    yield Figure("A read, median", reads.median_ms, "ms", column=column)
    yield Figure("A write, median", writes.median_ms, "ms", column=column)
    yield Figure("`write_many`", len(bulk_rows) / seconds, "records/s", column=column)


def _measure_keyring_size(stack: Stack) -> Figure:
    deadline = time.monotonic() + 300
    while stack.fetch_rows("SELECT FROM efface.tombstones LIMIT 1"):
        check_result(time.monotonic() < deadline, "the tombstones to be collected within 300 s")
        time.sleep(0.1)
    stack.wait_until_scrubbed(force=True)
    [(record_count,)] = stack.fetch_rows("SELECT count(*) FROM efface.records")
    byte_count = (stack.client.session.settings.get_keyring_directory() / FILE_NAME).stat().st_size
    return Figure(
        "The keyring after churn, for each live record",
        byte_count / record_count,
        "B",
        at_most=100,
        note="a third of the people forgotten, and half of the other records overwritten",
    )
