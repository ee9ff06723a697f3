"""Erasure plans.

A `sql` store erases a tenth of the customers from a ten-table Postgres schema of 1,000,000 rows,
with the indexes that `plan check` suggests. It counts each person's rows and reads them back. The
baselines do neither: one statement for each table, and one statement for each row. Each run has
its own copy of the database.
"""

import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg

from benchmarks.helpers import Bench, Figure, check_result, sample_latency, time_call
from efface.local.servers import Postgres
from efface_registry.identifiers import get_subject_spellings
from efface_stores.people import People, TypedId
from efface_stores.protocol import Selection
from efface_stores.sql.store import SqlStore
from efface_workers.instances.store_config import to_canonical_subject

# Each table has one row for each customer. Its parent and its action, children first.
_CHILDREN = {
    "cart_line": ("cart", "delete"),
    "cart": ("customer", "delete"),
    "session": ("customer", "delete"),
    "reply": ("ticket", "delete"),
    "ticket": ("customer", "delete"),
    "shipment": ("invoice", "mask"),
    "invoice": ("customer", "retain"),
    "review": ("customer", "mask"),
    "address": ("customer", "mask"),
}
_CUSTOMER_PLAN = """
[tables.customer]
match = { email = "email" }
emit = { id = "customer_id" }
action = "mask"
set = { email = "{random}@erased.invalid", body = "erased" }
keep = ["id"]
"""
_ACTION_SETTINGS = {
    "delete": "",
    "mask": 'set = { body = "erased" }\nkeep = ["id", "parent_id"]',
    "retain": 'reason = "TAX-LAW"',
}
_MASK_CUSTOMER = (
    "UPDATE customer SET email = md5(gen_random_uuid()::text) || '@erased.invalid', body = 'erased'"
)


def _format_change(table: str) -> str:
    is_mask = _CHILDREN[table][1] == "mask"
    return f"UPDATE {table} SET body = 'erased'" if is_mask else f"DELETE FROM {table}"


def _list_changed_tables() -> list[str]:
    return [table for table, (_, action) in _CHILDREN.items() if action != "retain"]


def _create_people(addresses: list[str]) -> People:
    return People(
        {address: frozenset([TypedId("email", address)]) for address in addresses},
        lambda ids: Selection(ids, to_canonical_subject, get_spellings=get_subject_spellings),
        may_have_holds=lambda: False,
    )


class _Shop:
    """A template database of `customer_count` customers."""

    def __init__(self, server: Postgres, directory: Path, customer_count: int) -> None:
        self.server, self.name, self.customer_count = server, f"s{customer_count}", customer_count
        self.plan = directory / "plan.toml"
        self.plan.write_text(
            _CUSTOMER_PLAN
            + "".join(
                f'[tables.{table}]\njoin = {{ parent_id = "{parent}.id" }}\n'
                f'action = "{action}"\n{_ACTION_SETTINGS[action]}\n'
                for table, (parent, action) in _CHILDREN.items()
            )
        )
        self._execute(server.url, f"CREATE DATABASE {self.name}")
        url, rows = self._get_url(self.name), f"FROM generate_series(1, {customer_count}) id"
        statements = [
            "CREATE TABLE customer AS SELECT id, 'Person' || id || '@example.com' AS email, "
            f"md5(id::text) AS body {rows}; ALTER TABLE customer ADD PRIMARY KEY (id)"
        ]
        statements += [
            f"CREATE TABLE {table} AS SELECT id, id AS parent_id, md5(id::text) AS body {rows};"
            f"ALTER TABLE {table} ADD PRIMARY KEY (id), ADD FOREIGN KEY (parent_id) "
            f"REFERENCES {parent}"
            for table, (parent, _) in reversed(_CHILDREN.items())
        ]
        self._execute(url, *statements)
        with closing(SqlStore(url, self.plan)) as store:
            indexes = [finding.statement or "" for finding in store.check_plan()]
        self._execute(url, *indexes, "VACUUM ANALYZE")

    def _get_url(self, name: str) -> str:
        return self.server.url.replace("/efface?", f"/{name}?")

    def _execute(self, url: str, *statements: str) -> None:
        with psycopg.connect(url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement.encode())

    def sample_addresses(self, seed: int, count: int) -> list[str]:
        numbers = random.Random(seed).sample(range(1, self.customer_count + 1), count)
        return [f"person{number}@example.com" for number in numbers]

    @contextmanager
    def open_copy(self) -> Iterator[str]:
        self._execute(self.server.url, f"CREATE DATABASE copy TEMPLATE {self.name}")
        yield self._get_url("copy")
        self._execute(self.server.url, "DROP DATABASE copy (FORCE)")

    def time_erasure(self, erase: Callable[[str, list[str]], float], addresses: list[str]) -> float:
        """Return the seconds that `erase` reports for a new copy, whose contents are checked."""
        with self.open_copy() as url:
            seconds = erase(url, addresses)
            with psycopg.connect(url) as connection:
                for table in ("customer", *_list_changed_tables()):
                    query = f"SELECT count(*) FROM {table} WHERE body <> 'erased'"
                    check_result(
                        connection.execute(query.encode()).fetchall()
                        == [(self.customer_count - len(addresses),)],
                        f"{table} to keep only other people's rows",
                    )
        return seconds

    def erase_by_plan(self, url: str, addresses: list[str]) -> float:
        with closing(SqlStore(url, self.plan)) as store:
            store.check()
            people = _create_people(addresses)
            return time_call(lambda: store.erase_people(people))[0]

    def measure_one_person(self, addresses: list[str]) -> float:
        with self.open_copy() as url, closing(SqlStore(url, self.plan)) as store:
            return sample_latency(
                lambda address: store.erase_people(_create_people([address])),
                addresses,
                lambda address, outcomes: len(outcomes[address]) == len(_CHILDREN) + 1,
            ).median_ms


def _erase_in_sets(url: str, addresses: list[str]) -> float:
    def erase() -> None:
        query = "SELECT array_agg(id)::text FROM customer WHERE lower(email) = ANY (%s)"
        [ids] = connection.execute(query, (addresses,))
        for table in _list_changed_tables():
            condition, parent = "parent_id = ANY (%s::int[])", _CHILDREN[table][0]
            if parent != "customer":
                condition = f"parent_id IN (SELECT id FROM {parent} WHERE {condition})"
            connection.execute(f"{_format_change(table)} WHERE {condition}".encode(), ids)
        connection.execute(f"{_MASK_CUSTOMER} WHERE id = ANY (%s::int[])".encode(), ids)
        connection.commit()

    with psycopg.connect(url) as connection:
        return time_call(erase)[0]


def _erase_row_by_row(url: str, addresses: list[str]) -> float:
    def erase_children(parent: str, parent_id: int) -> None:
        for table in (name for name, (other, _) in _CHILDREN.items() if other == parent):
            query = f"SELECT id FROM {table} WHERE parent_id = %s".encode()
            for (id,) in connection.execute(query, (parent_id,)).fetchall():
                erase_children(table, id)
                if _CHILDREN[table][1] != "retain":
                    connection.execute(f"{_format_change(table)} WHERE id = %s".encode(), (id,))

    def erase() -> None:
        for address in addresses:
            [(id,)] = connection.execute(
                "SELECT id FROM customer WHERE lower(email) = %s", (address,)
            )
            erase_children("customer", id)
            connection.execute(f"{_MASK_CUSTOMER} WHERE id = %s".encode(), (id,))
            connection.commit()

    with psycopg.connect(url) as connection:
        return time_call(erase)[0]


def run(bench: Bench) -> Iterator[Figure]:
    server = Postgres(bench.directory / "app", {"shared_buffers": "256MB"})
    server.start()
    try:
        customer_count = bench.select_size(10_000, 100_000)
        shop = _Shop(server, bench.directory, customer_count)
        addresses = shop.sample_addresses(bench.seed, customer_count // 10)

        def measure(erase: Callable[[str, list[str]], float], people: list[str]) -> float:
            repetitions = range(bench.select_size(1, 3))
            return statistics.median(shop.time_erasure(erase, people) for _ in repetitions)

        name = f"Erase {len(addresses):,} people from {customer_count * 10:,} rows"
        plan_seconds = measure(shop.erase_by_plan, addresses)
        set_seconds = measure(_erase_in_sets, addresses)
        row_seconds = shop.time_erasure(_erase_row_by_row, addresses)
        yield Figure(name, plan_seconds, "s", column="Plan")
        yield Figure(name, set_seconds, "s", column="Set-based SQL")
        yield Figure(name, row_seconds, "s", column="Row by row")
        yield Figure(
            "Time, relative to set-based SQL", plan_seconds / set_seconds, "x", at_most=1.5
        )
        yield Figure("Speed, relative to row by row", row_seconds / plan_seconds, "x", at_least=10)
        growth = plan_seconds / measure(shop.erase_by_plan, addresses[: len(addresses) // 10])
        yield Figure("Time for ten times the people", growth, "x", at_most=12)

        one_person_ms = shop.measure_one_person(addresses[:50])
        yield Figure("Erase one person, median", one_person_ms, "ms", at_most=50)
        small_shop = _Shop(server, bench.directory, customer_count // 10)
        small_ms = small_shop.measure_one_person(small_shop.sample_addresses(bench.seed, 50))
        yield Figure(
            "Time in tables ten times as large", one_person_ms / small_ms, "x", at_most=1.5
        )
    finally:
        server.stop()
