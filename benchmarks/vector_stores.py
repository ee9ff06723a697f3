"""Chroma and LanceDB.

The connector purges 1,000 people, with 20 entries each, from 200,000 entries, reads back and
scrubs. The baseline is the product's own bulk delete and clean-up: `chroma vacuum`, which leaves
the vectors, or LanceDB's `optimize`, followed by a rebuild of any indexes, since it leaves values
in some. Each run has a fresh copy and process. Peak memory is compared with that for the same
people in a store of a quarter of the size. Vectors have 16 dimensions in Chroma, and
384 in LanceDB.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.helpers import Bench, Figure, time_call
from benchmarks.helpers.corpus import DIMENSION
from benchmarks.helpers.store_erasure import ENTRIES_PER_PERSON, compare_product, make_subject

_CHROMA_DIMENSION = 16
"""Filling Chroma takes minutes with the model's dimension, which LanceDB is given."""
_WRITE_SIZE = 5000


def run(bench: Bench) -> Iterator[Figure]:
    for product in (Chroma(), _LanceDb(has_indexes=False), _LanceDb(has_indexes=True)):
        yield from compare_product(bench, product, bench.select_size(4000, 200_000))


def _generate_columns(
    entry_count: int, dimension: int, seed: int
) -> tuple[list[str], list[str], Any]:
    """Return the subject, text and vector of each entry, in random order."""
    generator = np.random.default_rng(seed)
    people = generator.permutation(entry_count) // ENTRIES_PER_PERSON
    texts = [f"note {index} about topic{person % 997}" for index, person in enumerate(people)]
    vectors = generator.random((entry_count, dimension), np.float32)
    return list(map(make_subject, people)), texts, vectors


def _iter_slices(entry_count: int) -> Iterator[slice]:
    return (slice(start, start + _WRITE_SIZE) for start in range(0, entry_count, _WRITE_SIZE))


class Chroma:
    name, collection, field = "Chroma", "notes", "user"

    def open_client(self, path: Path) -> Any:
        import chromadb

        settings = chromadb.Settings(anonymized_telemetry=False)
        return closing(chromadb.PersistentClient(path, settings))

    def fill_store(self, path: Path, entry_count: int, seed: int) -> None:
        subjects, texts, vectors = _generate_columns(entry_count, _CHROMA_DIMENSION, seed)
        with self.open_client(path) as client:
            collection = client.create_collection(self.collection, embedding_function=None)
            for part in _iter_slices(entry_count):
                ids = list(map(str, range(entry_count)[part]))
                metadatas = [{self.field: subject} for subject in subjects[part]]
                collection.add(ids, vectors[part], metadatas, texts[part])

    def time_own_delete(self, path: Path, subjects: list[str]) -> float:
        import_module("chromadb")
        run_command = import_module("chromadb_rust_bindings").cli
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

        def delete_and_vacuum() -> None:
            with self.open_client(path) as client:
                client.get_collection(self.collection).delete(where={self.field: {"$in": subjects}})
            run_command(["chroma", "vacuum", "--path", str(path), "--force"])

        return time_call(delete_and_vacuum)[0]

    def count_entries(self, path: Path) -> int:
        with self.open_client(path) as client:
            return client.get_collection(self.collection).count()

    def create_connector(self, path: Path) -> Any:
        from efface_stores.connectors.chroma_collection import ChromaCollection

        return ChromaCollection(self.collection, path, field=self.field)


class _LanceDb:
    def __init__(self, *, has_indexes: bool) -> None:
        self.has_indexes = has_indexes
        self.name = "LanceDB with indexes" if has_indexes else "LanceDB"

    def _create_indexes(self, table: Any) -> None:
        from lancedb.index import FTS, BTree

        if self.has_indexes:
            table.create_index("user", config=BTree())
            table.create_index("text", config=FTS())

    def fill_store(self, path: Path, entry_count: int, seed: int) -> None:
        import lancedb
        import pyarrow as pa

        subjects, texts, vectors = _generate_columns(entry_count, DIMENSION, seed)
        database = lancedb.connect(path)
        for part in _iter_slices(entry_count):
            array = pa.FixedSizeListArray.from_arrays(vectors[part].ravel(), DIMENSION)
            rows = pa.table({"user": subjects[part], "text": texts[part], "vector": array})
            table = database.create_table("notes", schema=rows.schema, exist_ok=True)
            table.add(rows)
        self._create_indexes(table)

    def time_own_delete(self, path: Path, subjects: list[str]) -> float:
        import lancedb

        def delete_and_optimize() -> None:
            table = lancedb.connect(path).open_table("notes")
            table.delete(f"user IN ({', '.join(map(repr, subjects))})")
            options = {"materialize_deletions_threshold": 0.0}
            table.optimize(cleanup_older_than=timedelta(0), compaction_options=options)
            if self.has_indexes:
                self._create_indexes(table)
                table.optimize(cleanup_older_than=timedelta(0))

        with warnings.catch_warnings(action="ignore"):
            return time_call(delete_and_optimize)[0]

    def count_entries(self, path: Path) -> int:
        return import_module("lancedb").connect(path).open_table("notes").count_rows()

    def create_connector(self, path: Path) -> Any:
        from efface_stores.connectors.lancedb_table import LanceDbTable

        return LanceDbTable(path, "notes", "user")
