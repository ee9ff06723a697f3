"""LangGraph's PostgresStore, with no vector index, on a Postgres set up as Efface's is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

from langgraph.store.base import PutOp, SearchOp
from langgraph.store.postgres import PostgresStore

from benchmarks.helpers import Row
from benchmarks.products.product import Product
from efface.local.servers import Postgres

_SEARCH_LIMIT = 1_000_000


class LangGraph(Product):
    name = "LangGraph"
    bulk_method = "one batch of searches, then one of deletes"
    scrub_method = "by hand: VACUUM FULL, ANALYZE, a WAL switch and a checkpoint"

    @contextmanager
    def start(self) -> Iterator[None]:
        self.directory = self.bench.directory / "home-langgraph"
        postgres = Postgres(self.directory)
        postgres.start()
        try:
            with PostgresStore.from_conn_string(postgres.url) as self.store:
                self.store.setup()
                yield
        finally:
            postgres.stop()

    def load(self, rows: Sequence[Row]) -> None:
        for batch in batched(rows, 1000, strict=False):
            self.store.batch(
                [PutOp(_get_namespace(row), row["key"], {"text": row["value"]}) for row in batch]
            )
        self.store.conn.execute("ANALYZE store")  # Autovacuum would, within a minute.

    def read(self, row: Row) -> str | None:
        item = self.store.get(_get_namespace(row), row["key"])
        return item and item.value["text"]

    def erase(self, subject: str) -> None:
        self.erase_many([subject])

    def erase_many(self, subjects: Sequence[str]) -> None:
        items_by_subject = self.store.batch(
            [
                SearchOp((_format_label(subject),), limit=_SEARCH_LIMIT, refresh_ttl=False)
                for subject in subjects
            ]
        )
        self.store.batch(
            [PutOp(item.namespace, item.key, None) for items in items_by_subject for item in items]
        )

    def scrub_many(self, subjects: Sequence[str]) -> None:
        self.erase_many(subjects)
        for statement in (
            *("VACUUM FULL store", "ANALYZE store", "VACUUM FULL pg_statistic"),
            *("SELECT pg_switch_wal()", "CHECKPOINT"),
        ):
            self.store.conn.execute(statement)

    def wait_until_idle(self) -> None:
        self.store.conn.execute("CHECKPOINT")


def _get_namespace(row: Row) -> tuple[str, ...]:
    """Put the subject first, since only a namespace prefix can use an index."""
    subject, scope = row["subjects"][0], row["scope"]
    return (
        (_format_label(subject),)
        if scope == f"user:{subject}"
        else (_format_label(subject), _format_label(scope))
    )


def _format_label(name: str) -> str:
    return name.replace(".", "-")
