"""One Chroma collection, in this process. Its hybrid search is not in the local edition."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched

import chromadb
import numpy as np

from benchmarks.helpers import Row
from benchmarks.products.product import TOP_K, Product


class Chroma(Product):
    name = "Chroma"
    search_modes = ("vector",)
    bulk_method = "one `delete` with `$in`"
    scrub_method = ""

    @contextmanager
    def start(self) -> Iterator[None]:
        settings = chromadb.Settings(anonymized_telemetry=False)
        with closing(chromadb.PersistentClient(self.directory, settings)) as self.client:
            self.collection = self.client.create_collection("memories", embedding_function=None)
            yield

    def load(self, rows: Sequence[Row]) -> None:
        for batch in batched(rows, self.client.get_max_batch_size(), strict=False):
            self.collection.add(
                ids=[row["key"] for row in batch],
                documents=[row["value"] for row in batch],
                embeddings=np.stack([row["vector"] for row in batch]),
                metadatas=[{"scope": row["scope"], "subject": row["subjects"][0]} for row in batch],
            )

    def read(self, row: Row) -> str | None:
        return next(iter(self.collection.get(row["key"], include=["documents"])["documents"]), None)

    def search(self, row: Row, mode: str) -> list[str]:
        result = self.collection.query(
            row["vector"], n_results=TOP_K, where={"scope": row["scope"]}, include=["documents"]
        )
        return result["documents"][0]

    def erase(self, subject: str) -> None:
        self.collection.delete(where={"subject": subject})

    def erase_many(self, subjects: Sequence[str]) -> None:
        self.collection.delete(where={"subject": {"$in": list(subjects)}})
