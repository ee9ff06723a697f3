"""LangGraph and mem0.

The connector purges 1,000 people, with 20 entries each, from 200,000 entries, reads back and
scrubs. Peak memory is compared with that for the same people in a store of a quarter of the size.

A LangGraph entry is a checkpoint with a write, and in Postgres a blob. A person has four threads.
The baseline finds the threads with one query, calls `delete_thread` for each, and runs `VACUUM`
(`VACUUM FULL` in Postgres).

A mem0 entry is a memory in Chroma with a history row. The baseline is `delete_all`, timed for five
people and scaled to all, plus a vacuum of both files. The lower bound, which has no target,
bypasses mem0: Chroma's own bulk delete and vacuum, and a `DELETE` and `VACUUM` of the history.
"""

import json
import random
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.helpers import Bench, Figure, time_call
from benchmarks.helpers.store_erasure import ENTRIES_PER_PERSON, compare_product, make_subject
from benchmarks.vector_stores import Chroma
from efface.local.process import stop_processes
from efface.local.servers import Postgres

_CHECKPOINTS_PER_THREAD = 5
_DELETE_ALL_SAMPLE_SIZE = 5


def run(bench: Bench) -> Iterator[Figure]:
    entry_count = bench.select_size(4000, 200_000)
    yield from compare_product(bench, _LangGraphSqlite(), entry_count, rows_per_entry=2)
    (directory := bench.directory / "postgres").mkdir()
    bench.directory.chmod(0o755)  # The server may run as another user.
    server = Postgres(directory, {"wal_recycle": "off"})
    server.start()
    try:
        product = _LangGraphPostgres(server.url)
        yield from compare_product(bench, product, entry_count, rows_per_entry=3)
    finally:
        stop_processes([server])
    yield from compare_product(bench, _Mem0(), entry_count, rows_per_entry=2)


def _save_checkpoints(saver: Any, entry_count: int, seed: int) -> None:
    from langgraph.checkpoint.base import empty_checkpoint

    generator = random.Random(seed)
    thread_count = entry_count // _CHECKPOINTS_PER_THREAD
    for thread_index in generator.sample(range(thread_count), thread_count):
        subject = make_subject(thread_index * _CHECKPOINTS_PER_THREAD // ENTRIES_PER_PERSON)
        thread_id = str(uuid.UUID(bytes=generator.randbytes(16)))
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
        for step in range(_CHECKPOINTS_PER_THREAD):
            messages, versions = [generator.randbytes(100).hex()], {"messages": str(step)}
            checkpoint = empty_checkpoint()
            checkpoint |= {"channel_values": {"messages": messages}, "channel_versions": versions}
            config = saver.put(config, checkpoint, {"step": step, "user_id": subject}, versions)
            saver.put_writes(config, [("messages", messages)], "task")


class _LangGraphSqlite:
    name = "LangGraph, SQLite"
    threads_query = """SELECT DISTINCT thread_id FROM checkpoints
        WHERE CAST(metadata AS TEXT) ->> 'user_id' IN (SELECT value FROM json_each(?))"""
    clean_up_statements = ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def open_saver(self, path: Path) -> Iterator[Any]:
        from langgraph.checkpoint.sqlite import SqliteSaver

        with SqliteSaver.from_conn_string(str(path / "agent.db")) as saver:
            yield saver

    def get_url(self, path: Path) -> str:
        return f"sqlite:///{path}/agent.db"

    def fill_store(self, path: Path, entry_count: int, seed: int) -> None:
        path.mkdir()
        with self.open_saver(path) as saver:
            saver.conn.execute("PRAGMA synchronous = OFF")
            _save_checkpoints(saver, entry_count, seed)

    def time_own_delete(self, path: Path, subjects: list[str]) -> float:
        def delete_and_vacuum() -> None:
            for row in saver.conn.execute(self.threads_query, [json.dumps(subjects)]).fetchall():
                saver.delete_thread(row["thread_id"] if isinstance(row, dict) else row[0])
            for statement in self.clean_up_statements:
                saver.conn.execute(statement)

        with self.open_saver(path) as saver:
            return time_call(delete_and_vacuum)[0]

    def count_entries(self, path: Path) -> int:
        with self.open_saver(path) as saver:
            return len(saver.conn.execute("SELECT 1 FROM checkpoints").fetchall())

    def create_connector(self, path: Path) -> Any:
        from efface_stores.connectors.langgraph_tables import LangGraphTables

        return LangGraphTables(self.get_url(path), scrub=True)


class _LangGraphPostgres(_LangGraphSqlite):
    """Each store is the database that has the name of its directory."""

    name = "LangGraph, Postgres"
    threads_query = """SELECT DISTINCT thread_id FROM checkpoints
        WHERE metadata ->> 'user_id' IN (SELECT jsonb_array_elements_text(%s::jsonb))"""
    clean_up_statements = ("VACUUM FULL checkpoints, checkpoint_blobs, checkpoint_writes",)

    def __init__(self, server_url: str) -> None:
        self.server_url = server_url

    def get_url(self, path: Path) -> str:
        from psycopg.conninfo import make_conninfo

        return make_conninfo(self.server_url, dbname=f"agent_{path.name}")

    def open_saver(self, path: Path) -> Any:
        from langgraph.checkpoint.postgres import PostgresSaver

        return PostgresSaver.from_conn_string(self.get_url(path))

    def _create_database(self, path: Path, template: str) -> None:
        import psycopg

        with psycopg.connect(self.server_url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE agent_{path.name} TEMPLATE {template}")
            connection.execute("CHECKPOINT")

    def copy_store(self, source: Path, target: Path) -> None:
        self._create_database(target, f"agent_{source.name}")

    def fill_store(self, path: Path, entry_count: int, seed: int) -> None:
        self._create_database(path, "template1")
        with self.open_saver(path) as saver:
            saver.setup()
            saver.conn.execute("SET synchronous_commit = off")
            _save_checkpoints(saver, entry_count, seed)
            saver.conn.execute("VACUUM ANALYZE")


class _Mem0(Chroma):
    """It is filled in bulk, with mem0's schema: `Memory.add` would take most of an hour."""

    name, collection, field = "mem0 on Chroma", "mem0", "user_id"

    def fill_store(self, path: Path, entry_count: int, seed: int) -> None:
        from tests.connectors.mem0_helpers import open_memory

        super().fill_store(path / "vectors", entry_count, seed)
        with open_memory(path, "chroma") as memory:
            memory.db.batch_add_history(
                [
                    {"memory_id": str(index), "new_memory": f"note {index}", "event": "ADD"}
                    for index in range(entry_count)
                ]
            )

    def time_own_delete(self, path: Path, subjects: list[str]) -> float:
        from tests.connectors.mem0_helpers import open_memory

        sample = subjects[:_DELETE_ALL_SAMPLE_SIZE]
        with open_memory(path, "chroma") as memory:
            memory.vector_store.collection.peek(1)  # Loads the index.
            seconds, _ = time_call(lambda: [memory.delete_all(user_id=id) for id in sample])
            memory.vector_store.collection.delete(where={self.field: {"$in": subjects}})
        vacuum_seconds = self.time_lower_bound(path, sample)  # It finds nothing to delete.
        return seconds * len(subjects) / len(sample) + vacuum_seconds

    def time_lower_bound(self, path: Path, subjects: list[str]) -> float:
        def delete_history() -> None:
            with self.open_client(path / "vectors") as client:
                where = {self.field: {"$in": subjects}}
                ids = client.get_collection(self.collection).get(where=where, include=[])["ids"]
            with closing(sqlite3.connect(path / "history.db", autocommit=True)) as connection:
                connection.execute(
                    "DELETE FROM history WHERE memory_id IN (SELECT value FROM json_each(?))",
                    [json.dumps(ids)],
                )
                connection.execute("VACUUM")

        import_module("chromadb")  # The import is not timed.
        return time_call(delete_history)[0] + super().time_own_delete(path / "vectors", subjects)

    def count_entries(self, path: Path) -> int:
        return super().count_entries(path / "vectors")

    def create_connector(self, path: Path) -> Any:
        from efface_stores.connectors.mem0_memories import Mem0Memories

        return Mem0Memories(path / "history.db", "chroma", path=path / "vectors")
