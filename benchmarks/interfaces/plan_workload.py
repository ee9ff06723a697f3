"""The features of a `sql` store, on a SQLite database with a customer table and its children."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.helpers import Corpus, Stack, Timings
from benchmarks.interfaces.interface import STORE, Interface
from benchmarks.interfaces.timer import Feature, FeatureTimer, Sizes

_ROWS_PER_CHILD_TABLE = 50


class ShopDatabase:
    """The database and its plan. `settings` connects them to a stack."""

    def __init__(self, directory: Path, sizes: Sizes) -> None:
        self._path = directory / f"shop-{sizes.item_count}.sqlite"
        child_count = max(2, sizes.item_count // _ROWS_PER_CHILD_TABLE)
        self._child_tables = [f"child_{number}" for number in range(child_count)]
        self.tables = ["customer", *self._child_tables]
        plan = '[tables.customer]\nmatch = { email = "email" }\naction = "delete"\n'
        with self._begin_transaction() as connection:
            connection.executescript(
                "CREATE TABLE customer (id INTEGER PRIMARY KEY, email TEXT);"
                "CREATE INDEX customer_email ON customer (lower(email))"
            )
            for table in self._child_tables:
                connection.executescript(
                    f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, body TEXT,"
                    " customer_id INTEGER REFERENCES customer);"
                    f"CREATE INDEX {table}_customer ON {table} (customer_id)"
                )
                plan += f'[tables.{table}]\njoin = {{ customer_id = "customer.id" }}\n'
                plan += 'action = "delete"\n'
        plan_path = self._path.with_suffix(".toml")
        plan_path.write_text(plan)
        url, plan_name = json.dumps(f"sqlite:///{self._path}"), json.dumps(str(plan_path))
        self.settings = f'[stores.{STORE}]\ntype = "sql"\nurl = {url}\nplan = {plan_name}\n'

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
            yield connection

    def create_indexes(self, statements: Sequence[str]) -> None:
        with self._begin_transaction() as connection:
            connection.executescript("".join(statements))

    def insert_customers(self, addresses: Sequence[str], rows_per_customer: int) -> None:
        """`rows_per_customer` includes the row in `customer`."""
        with self._begin_transaction() as connection:
            for address in addresses:
                cursor = connection.execute("INSERT INTO customer (email) VALUES (?)", [address])
                for number in range(rows_per_customer - 1):
                    table = self._child_tables[number % len(self._child_tables)]
                    connection.execute(
                        f"INSERT INTO {table} (body, customer_id) VALUES (hex(randomblob(40)), ?)",
                        [cursor.lastrowid],
                    )

    def count_rows(self) -> int:
        counts = " + ".join(f"(SELECT count(*) FROM {table})" for table in self.tables)
        with self._begin_transaction() as connection:
            return connection.execute(f"SELECT {counts}").fetchone()[0]


class PlanWorkload(FeatureTimer):
    def __init__(
        self, stack: Stack, corpus: Corpus, sizes: Sizes, max_calls: int, shop: ShopDatabase
    ) -> None:
        super().__init__(stack, corpus, sizes, max_calls)
        self._shop = shop
        [check] = self._client.check_plans(STORE)
        shop.create_indexes([finding.statement or "" for finding in check.findings])
        shop.insert_customers(corpus.generate_subjects(sizes.scope_records), 3)
        self._kept_subject = self._create_customer()
        self._kept_row_count = shop.count_rows()
        self._forgotten_subjects = corpus.generate_subjects(sizes.item_count)
        self._client.forget_subjects(self._forgotten_subjects, wait="scrubbed")

    def get_features(self) -> dict[str, Feature]:
        item_count, table_count = f"{self._sizes.item_count:,}", len(self._shop.tables)
        person = f"a person with {item_count} SQL rows"
        return {
            f"Check a plan of {table_count} tables": self._time_plan_check,
            f"Preview {person}": self._time_preview,
            f"Export {person}": self._time_export,
            f"Forget {person}, to `erased`": self._time_forget,
            f"Reapply {item_count} forgets to a SQL store": self._time_reapply,
        }

    def _time_plan_check(self, interface: Interface) -> Timings:
        return self._time_calls(interface.check_plan, lambda: STORE, lambda _, is_ok: is_ok)

    def _time_preview(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.preview_entries,
            lambda: self._kept_subject,
            lambda _, count: count == self._sizes.item_count,
        )

    def _time_export(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.export,
            lambda: self._kept_subject,
            lambda _, document: len(document["entries"]) == self._sizes.item_count,
        )

    def _time_forget(self, interface: Interface) -> Timings:
        return self._time_calls(
            lambda subject: interface.forget(subject, "erased"),
            self._create_customer,
            lambda *_: self._shop.count_rows() == self._kept_row_count,
        )

    def _time_reapply(self, interface: Interface) -> Timings:
        def restore_customers() -> int:
            self._stack.wait_until_scrubbed(force=True)
            self._shop.insert_customers(self._forgotten_subjects, 3)
            return len(self._forgotten_subjects)

        return self._time_calls(
            interface.reapply_forgets,
            restore_customers,
            lambda expected_count, request_ids: (
                len(request_ids) == expected_count
                and self._shop.count_rows() == self._kept_row_count
            ),
        )

    def _create_customer(self) -> str:
        [address] = self._corpus.generate_subjects(1)
        self._shop.insert_customers([address], self._sizes.item_count)
        return address
