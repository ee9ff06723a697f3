"""Connectors on SQLite files for the tests of typed ids. Files beside a database act as hooks.

A hook is a file `STORE.EVENT`. `down` makes every call fail. `before_commit` and `after_commit`
kill the worker at that point, once, and leave the store down.
"""

import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from efface_stores.people import PersonConnector, TableCount, TypedId
from efface_stores.protocol import Connector, StoreError


@dataclass
class _Database:
    path: Path
    hook: str

    def _get_hook(self, event):
        return self.path.with_name(f"{self.hook}.{event}")

    def _run_kill_hook(self, event):
        if self._get_hook(event).exists():
            self._get_hook(event).rename(self._get_hook("down"))
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def _open_transaction(self):
        if self._get_hook("down").exists():
            raise StoreError("the database is down")
        with closing(sqlite3.connect(self.path, timeout=30)) as connection, connection:
            yield connection

    def check(self):
        with self._open_transaction():
            pass

    def count(self, selection):
        raise AssertionError("a PersonConnector is not asked to count")

    def purge(self, selection):
        raise AssertionError("a PersonConnector is not asked to purge")


@dataclass
class PeopleTable(_Database, PersonConnector):
    """Rows of `table (id, email, invoices)`. One with invoices is masked, and any other deleted."""

    table: str = "customer"
    emits: bool = True

    @property
    def matched_types(self):
        return frozenset({"email"})

    @property
    def emitted_types(self):
        return frozenset({f"{self.table}_id"} if self.emits else ())

    @property
    def group_key(self):
        return self.path

    def _find_rows(self, connection, ids):
        columns = {"email": "email", f"{self.table}_id": "id"}
        return {
            row
            for id_type, value in ids
            for row in connection.execute(
                f"SELECT id, email, invoices FROM {self.table} WHERE {columns[id_type]} = ?",
                [value],
            )
        }

    def resolve_people(self, people):
        with self._open_transaction() as connection:
            return {
                key: frozenset(
                    typed_id
                    for id, email, _ in self._find_rows(connection, ids)
                    for typed_id in (TypedId(f"{self.table}_id", str(id)), TypedId("email", email))
                )
                for key, ids in people.ids.items()
            }

    def _process_people(self, connection, people):
        results = {}
        for key, ids in people.ids.items():
            results[key] = counts = []
            for id, email, invoices in self._find_rows(connection, ids):
                if not invoices:
                    connection.execute(f"DELETE FROM {self.table} WHERE id = ?", [id])
                    counts.append(TableCount(self.table, "deleted", 1))
                    continue
                if email != (mask := f"{id}@erased.invalid"):
                    connection.execute(
                        f"UPDATE {self.table} SET email = ? WHERE id = ?", [mask, id]
                    )
                    counts.append(TableCount(self.table, "masked", 1))
                counts.append(TableCount("invoice", "retained", invoices, "TAX-LAW"))
        return results

    def preview_people(self, people):
        with self._open_transaction() as connection:
            results = self._process_people(connection, people)
            connection.rollback()
        return results

    def erase_people(self, people):
        return self.erase_together({self.table: self}, {self.table: people})[self.table]

    @classmethod
    def erase_together(cls, stores, people):
        first = next(iter(stores.values()))
        with first._open_transaction() as connection:
            connection.execute("INSERT INTO calls VALUES (?)", [len(stores)])
            results = {
                name: store._process_people(connection, people[name])
                for name, store in stores.items()
            }
            for name, counts in results.items():
                people[name].record_counts(counts)
            first._run_kill_hook("before_commit")
        first._run_kill_hook("after_commit")
        return results

    def export_people(self, people):
        return iter(())

    def iter_typed_ids(self):
        return iter(())


@dataclass
class IdTable(_Database, Connector):
    """Rows of `table (id)`, as a cache's keys."""

    table: str = "cart"
    integers: bool = False

    def has_integer_ids(self):
        return self.integers

    def count(self, selection):
        with self._open_transaction() as connection:
            rows = connection.execute(f"SELECT id FROM {self.table}")
            return sum(str(id) in selection.ids for (id,) in rows)

    def purge(self, selection):
        with self._open_transaction() as connection:
            statement = f"DELETE FROM {self.table} WHERE id = ?"
            counts = {id: connection.execute(statement, [id]).rowcount for id in selection.ids}
            self._run_kill_hook("before_commit")
        self._run_kill_hook("after_commit")
        return counts
