"""mem0 on its default store, a local Qdrant, with no language model."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from unittest.mock import patch

from mem0 import Memory
from mem0.utils.factory import EmbedderFactory, LlmFactory

from benchmarks.helpers import Row
from benchmarks.helpers.corpus import DIMENSION
from benchmarks.products.product import TOP_K, Product


class Mem0(Product):
    name = "mem0"
    search_modes = ("vector",)
    bulk_method = "it has none: `delete_all` for each"
    scrub_method = ""

    @contextmanager
    def start(self) -> Iterator[None]:
        self.directory.mkdir()
        qdrant = {"path": str(self.directory / "qdrant"), "embedding_model_dims": DIMENSION}
        config = {
            "vector_store": {"provider": "qdrant", "config": qdrant | {"on_disk": True}},
            "history_db_path": str(self.directory / "history.db"),
        }
        # mem0 takes no vectors from its caller, so this object serves as its embedder.
        with (
            patch.object(EmbedderFactory, "create", return_value=self),
            patch.object(LlmFactory, "create", return_value=None),
        ):
            self.memory = Memory.from_config(config)
        with closing(self.memory), closing(self.memory.vector_store.client):
            yield

    def embed(self, text: str, memory_action: str | None = None) -> list[float]:
        return self.vectors[text].tolist()

    def load(self, rows: Sequence[Row]) -> None:
        self.vectors = {row["value"]: row["vector"] for row in rows}
        self.ids = {}
        for row in rows:
            result = self.memory.add(
                row["value"], user_id=row["subjects"][0], run_id=row["scope"], infer=False
            )
            self.ids[row["key"]] = result["results"][0]["id"]

    def read(self, row: Row) -> str | None:
        result = self.memory.get(self.ids[row["key"]])
        return result and result["memory"]

    def search(self, row: Row, mode: str) -> list[str]:
        result = self.memory.search(
            row["value"], filters={"run_id": row["scope"]}, top_k=TOP_K, threshold=0
        )
        return [hit["memory"] for hit in result["results"]]

    def erase(self, subject: str) -> None:
        self.memory.delete_all(user_id=subject)

    def erase_many(self, subjects: Sequence[str]) -> None:
        for subject in subjects:
            self.erase(subject)
