"""One LanceDB table, with full-text and B-tree indexes, and exact vector search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import FTS, BTree

from benchmarks.helpers import Row
from benchmarks.helpers.corpus import DIMENSION, build_query
from benchmarks.products.product import TOP_K, Product


class LanceDB(Product):
    name = "LanceDB"
    search_modes = ("vector", "hybrid")
    bulk_method = "one `delete` with IN"
    scrub_method = "`optimize`, keeping no old version"

    @contextmanager
    def start(self) -> Iterator[None]:
        self.database = lancedb.connect(self.directory)
        yield

    def load(self, rows: Sequence[Row]) -> None:
        vectors = np.stack([row["vector"] for row in rows])
        columns = {name: [row[name] for row in rows] for name in ("scope", "key", "value")} | {
            "subject": [row["subjects"][0] for row in rows],
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSION),
        }
        self.table = self.database.create_table("memories", pa.table(columns))
        self.table.create_index("value", config=FTS())
        for column in ("scope", "key", "subject"):
            self.table.create_index(column, config=BTree())

    def read(self, row: Row) -> str | None:
        query = self.table.search().where(f"key = '{row['key']}'").select(["value"]).limit(1)
        return next((match["value"] for match in query.to_list()), None)

    def search(self, row: Row, mode: str) -> list[str]:
        if mode == "vector":
            query = self.table.search(row["vector"]).select(["value", "_distance"])
        else:
            query = self.table.search(query_type="hybrid").select(["value"])
            query = query.vector(row["vector"]).text(build_query(row))
        query = query.where(f"scope = '{row['scope']}'", prefilter=True)
        return query.limit(TOP_K).to_arrow()["value"].to_pylist()

    def erase(self, subject: str) -> None:
        self.table.delete(f"subject = '{subject}'")

    def erase_many(self, subjects: Sequence[str]) -> None:
        self.table.delete(f"subject IN ({', '.join(map(repr, subjects))})")

    def scrub_many(self, subjects: Sequence[str]) -> None:
        self.erase_many(subjects)
        self.table.optimize(
            cleanup_older_than=timedelta(0),
            delete_unverified=True,
            compaction_options={"materialize_deletions_threshold": 0.0},
        )
