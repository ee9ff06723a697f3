"""The connector contract and the scrub on SQLite and MariaDB."""
# ruff: noqa: F811

import sqlite3
from contextlib import closing

import pytest
from sql_helpers import ANA, BO, create_store, erase
from sql_servers import create_database, mariadb_database, sqlite_database  # noqa: F401

from efface.testing import ConnectorSuite

PLAN = '[tables.users]\nmatch = { id = "email" }\naction = "delete"'
SCHEMA = f"CREATE TABLE users (id text); INSERT INTO users VALUES ('{ANA}'), ('{BO}')"


class TestSqliteRows(ConnectorSuite):
    dialect, placeholder = "sqlite", "?"

    def open(self, directory, ids):
        self.database = create_database(self.dialect, directory)
        store = create_store(self.database, directory, PLAN, "CREATE TABLE users (id text)")
        with self.database.engine.connect() as connection:
            values = ", ".join([f"({self.placeholder})"] * len(ids))
            connection.exec_driver_sql(f"INSERT INTO users VALUES {values}", tuple(ids))
        return store

    def held(self, directory):
        return [id for (id,) in self.database.run_sql("SELECT id FROM users")]


class TestMariaDbRows(TestSqliteRows):
    dialect, placeholder = "mysql", "%s"


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
def test_a_sqlite_scrub_waits_for_a_reader_and_leaves_no_bytes(
    sqlite_database, tmp_path, journal_mode
):
    path = sqlite_database.data_directory / "app.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as application:
        application.executescript(
            f"PRAGMA journal_mode = {journal_mode}; PRAGMA secure_delete = OFF; {SCHEMA};"
            "CREATE TABLE dropped AS SELECT * FROM users; DROP TABLE dropped"
        )
        store = create_store(sqlite_database, tmp_path, PLAN)
        assert erase(store, ANA) == {ANA: {"users deleted": 1}}
        application.executescript("BEGIN; SELECT * FROM users")
        steps = iter(store.remove_bytes(again=False))
        assert next(filter(None, steps)).blocking
        application.execute("COMMIT")
        assert list(filter(None, steps)) == []
        content = sqlite_database.read_bytes()
        assert (ANA.encode() in content, BO.encode() in content) == (False, True)


def test_a_mariadb_scrub_clears_the_table_and_names_the_logs(mariadb_database, tmp_path):
    def read_table_file():
        mariadb_database.run_sql("FLUSH TABLES users FOR EXPORT", "UNLOCK TABLES")
        [(name,)] = mariadb_database.run_sql("SELECT database()")
        return (mariadb_database.data_directory / name / "users.ibd").read_bytes()

    with closing(create_store(mariadb_database, tmp_path, PLAN, SCHEMA, scrub=True)) as store:
        assert ANA.encode() in read_table_file()
        erase(store, ANA)
        [residue] = filter(None, store.remove_bytes(again=False))
    assert (residue.external, "redo and undo" in residue.text) == (True, True)
    assert (ANA.encode() in read_table_file(), BO.encode() in read_table_file()) == (False, True)
