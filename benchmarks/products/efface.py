"""Efface, with its default settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import efface
from benchmarks.helpers import Row
from benchmarks.helpers.corpus import build_query
from benchmarks.products.product import TOP_K, Product


class Efface(Product):
    name = "Efface"
    search_modes = ("vector", "hybrid")
    bulk_method = "`forget_subjects`"
    scrub_method = '`wait="scrubbed"`'

    @contextmanager
    def start(self) -> Iterator[None]:
        with self.bench.start_stack() as self.stack:
            self.directory, self.client = self.stack.home, self.stack.client
            yield

    def load(self, rows: Sequence[Row]) -> None:
        self.stack.load_rows(rows)

    def read(self, row: Row) -> str | None:
        try:
            return self.client.read(row["scope"], row["key"]).value
        except efface.MemoryNotFound, efface.MemoryForgotten:
            return None

    def search(self, row: Row, mode: str) -> list[str]:
        hits = self.client.search(
            row["scope"], build_query(row), vector=row["vector"], mode=mode, limit=TOP_K
        )
        return [hit.value for hit in hits]

    def erase(self, subject: str) -> None:
        self.client.forget_subject(subject)

    def erase_many(self, subjects: Sequence[str]) -> None:
        self.client.forget_subjects(subjects)

    def scrub_many(self, subjects: Sequence[str]) -> None:
        if len(subjects) == 1:
            self.client.forget_subject(subjects[0], wait="scrubbed")
        else:
            self.client.forget_subjects(subjects, wait="scrubbed")

    def wait_until_idle(self) -> None:
        self.stack.wait_until_scrubbed()
