"""Partitions, schemas, encodings, poolers and groups of `postgres` stores."""
# ruff: noqa: F811

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from sql_helpers import ANA, BO, create_people, create_selection, create_store, erase, summarise
from sql_servers import create_database, postgres_database  # noqa: F401

from efface_stores.connectors.postgres_table import PostgresTable
from efface_stores.people import ANY_TYPE, TypedId
from efface_stores.protocol import StoreError

USERS = (
    f"CREATE TABLE users (email text PRIMARY KEY); INSERT INTO users VALUES ('{ANA}'), ('{BO}');"
)
USERS_PLAN = '[tables.users]\nmatch = { email = "email" }\naction = "delete"\n'
PARTITIONS = f"""
    CREATE SCHEMA sales;
    CREATE TABLE sales.payment (year integer, email text) PARTITION BY LIST (year);
    CREATE TABLE sales.old PARTITION OF sales.payment FOR VALUES IN (1);
    CREATE TABLE sales.new PARTITION OF sales.payment DEFAULT;
    ALTER TABLE sales.old ADD FOREIGN KEY (email) REFERENCES users;
    INSERT INTO sales.payment VALUES (1, '{ANA}'), (2, '{ANA}'), (2, '{ANA}'), (2, '{BO}');
"""


def purge_table(url, *ids, table="users", **settings):
    with closing(PostgresTable(url, table, "email", **settings)) as store:
        return store.purge(create_selection(frozenset(ids)))


def test_a_partition_without_the_foreign_key_is_erased_too(postgres_database, tmp_path):
    plan = '[tables."sales.payment"]\njoin = { email = "users.email" }\naction = "delete"'
    with closing(
        create_store(postgres_database, tmp_path, USERS_PLAN + plan, USERS + PARTITIONS)
    ) as store:
        store.check()
        assert erase(store, ANA) == {ANA: {"users deleted": 1, "sales.payment deleted": 3}}
    assert postgres_database.run_sql("SELECT * FROM sales.payment") == [(2, BO)]


def test_a_scrub_of_a_partition_clears_its_parents_statistics_and_names_a_slot(postgres_database):
    def is_in_statistics():
        rows = postgres_database.run_sql("SELECT pg_stats::text FROM pg_stats WHERE inherited")
        return ANA in str(rows)

    postgres_database.run_sql(USERS + PARTITIONS, "DELETE FROM sales.old", "ANALYZE sales.payment")
    assert is_in_statistics()
    postgres_database.run_sql("SELECT pg_create_physical_replication_slot('standby')")
    store = PostgresTable(postgres_database.url, "new", "email", "sales", scrub=True)
    try:
        assert store.purge(create_selection(frozenset([ANA]))) == {ANA: 2}
        residue = [step for step in store.remove_bytes(again=False) if step and not step.blocking]
    finally:
        postgres_database.run_sql("SELECT pg_drop_replication_slot('standby')")
    assert [item.external for item in residue if "slot standby" in item.text] == [True]
    assert not is_in_statistics()


def test_stores_of_one_database_are_erased_children_first(postgres_database):
    postgres_database.run_sql(
        USERS,
        "CREATE TABLE orders (email text REFERENCES users ON DELETE SET NULL, street text)",
        "INSERT INTO orders SELECT email, 'Elm Row' FROM users",
    )
    with (
        closing(PostgresTable(postgres_database.url, "users", "email")) as users,
        closing(
            PostgresTable(postgres_database.url, "orders", "email", None, ["street"])
        ) as orders,
    ):
        assert users.group_key == orders.group_key
        people = create_people((ANA, TypedId(ANY_TYPE, ANA)))
        outcomes = PostgresTable.erase_together(
            {"users": users, "orders": orders}, {"users": people, "orders": people}
        )
    assert {name: summarise(outcome) for name, outcome in outcomes.items()} == {
        "users": {ANA: {"users deleted": 1}},
        "orders": {ANA: {"orders masked": 1}},
    }
    assert set(postgres_database.run_sql("SELECT * FROM orders")) == {(None, None), (BO, "Elm Row")}


def test_a_declared_cascade_applies_unless_it_reaches_another_person(postgres_database):
    postgres_database.run_sql(
        USERS,
        "CREATE TABLE team (id integer PRIMARY KEY, owner text REFERENCES users ON DELETE CASCADE)",
        "ALTER TABLE users ADD team integer CONSTRAINT member REFERENCES team ON DELETE CASCADE",
        f"INSERT INTO team VALUES (1, '{ANA}'); UPDATE users SET team = 1",
    )
    assert "foreign key member" in str(purge_table(postgres_database.url, ANA)[ANA])
    postgres_database.run_sql(f"UPDATE users SET team = NULL WHERE email = '{BO}'")
    assert purge_table(postgres_database.url, ANA) == {ANA: 1}
    assert postgres_database.run_sql("SELECT * FROM users, (SELECT count(*) FROM team) teams") == [
        (BO, None, 0)
    ]


def test_a_rule_that_copies_rows_and_a_soft_delete_view_are_named(postgres_database):
    postgres_database.run_sql(
        USERS,
        "CREATE TABLE history (email text); ALTER TABLE users ADD is_hidden bool DEFAULT false",
        "CREATE RULE archive AS ON DELETE TO users DO ALSO INSERT INTO history VALUES (old.email)",
        "CREATE VIEW active AS SELECT email FROM users WHERE NOT is_hidden",
        "CREATE RULE hide AS ON DELETE TO active DO INSTEAD "
        "UPDATE users SET is_hidden = true WHERE email = old.email",
    )
    assert "archive on users writes to history" in str(purge_table(postgres_database.url, ANA)[ANA])
    with pytest.raises(StoreError, match="rule hide"):
        purge_table(postgres_database.url, ANA, table="active")
    assert len(postgres_database.run_sql("SELECT * FROM active")) == 2


def test_latin1_a_short_timeout_and_citext_outside_the_search_path(tmp_path):
    database = create_database(
        "postgresql", tmp_path, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"
    )
    database.run_sql(
        "CREATE SCHEMA extra; CREATE EXTENSION citext SCHEMA extra",
        "CREATE TABLE users (email extra.citext PRIMARY KEY)",
        "CREATE TABLE note (email extra.citext REFERENCES users)",
        f"INSERT INTO users VALUES ('ZOË@example.com'), ('{ANA}'), ('{BO}')",
        f"INSERT INTO note VALUES ('{ANA.upper()}'), ('{BO}')",
        "CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN PERFORM pg_sleep(0.6); RETURN NULL; END'",
        "CREATE TRIGGER delay AFTER DELETE ON users EXECUTE FUNCTION delay()",
    )
    database.url += "&options=-cstatement_timeout%3D500"
    plan = USERS_PLAN + '[tables.note]\njoin = { email = "users.email" }\naction = "delete"'
    with closing(create_store(database, tmp_path, plan)) as store:
        assert erase(store, ANA, "zoë@example.com", "李@example.com") == {
            ANA: {"users deleted": 1, "note deleted": 1},
            "zoë@example.com": {"users deleted": 1},
        }
    assert database.run_sql("SELECT email::text FROM users") == [(BO,)]


@pytest.fixture
def pooled_url(postgres_database):
    """The URL of a PgBouncer in transaction mode, with one server connection."""
    server = conninfo_to_dict(postgres_database.url)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        configuration = Path(directory, "pgbouncer.ini")
        configuration.write_text(
            f"[databases]\napp = host={directory} port={server['port']} "
            f"dbname={server['dbname']} user=pooled\n[pgbouncer]\nunix_socket_dir = {directory}\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        # PgBouncer refuses to run as root, and the server's own socket directory is private.
        socket = Path(server["host"], f".s.PGSQL.{server['port']}")
        Path(directory, socket.name).hardlink_to(socket)
        owner, is_root = socket.stat(), os.geteuid() == 0
        process = subprocess.Popen(
            [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", configuration],
            user=owner.st_uid if is_root else None,
            group=owner.st_gid if is_root else None,
        )
        while not Path(directory, ".s.PGSQL.6432").exists():
            assert process.poll() is None
            time.sleep(0.02)
        yield f"postgresql://pooled@/app?host={directory}&port=6432"
        process.kill()
        process.wait()


def test_row_security_through_a_pooler_is_an_error_and_leaks_no_setting(
    postgres_database, pooled_url
):
    postgres_database.run_sql(
        USERS,
        "CREATE ROLE pooled LOGIN; GRANT ALL ON users TO pooled",
        "ALTER TABLE users ENABLE ROW LEVEL SECURITY",
        f"CREATE POLICY own ON users USING (email = '{BO}')",
    )
    with pytest.raises(StoreError, match="row security"):
        purge_table(pooled_url, ANA)
    with psycopg.connect(pooled_url) as application:
        assert application.execute("SELECT * FROM users").fetchall() == [(BO,)]
    postgres_database.run_sql("ALTER TABLE users DISABLE ROW LEVEL SECURITY")
    assert purge_table(pooled_url, ANA) == {ANA: 1}


def test_the_suggested_indexes_serve_every_query(postgres_database, tmp_path):
    def count_scanned_rows():
        store.close()
        # A backend reports its statistics before it leaves pg_stat_activity.
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() "
        while postgres_database.run_sql(f"{others} AND pid <> pg_backend_pid()"):
            time.sleep(0.01)
        query = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables"
        return postgres_database.run_sql(query)[0][0]

    rows = "INSERT INTO users SELECT n || '@example.com' FROM generate_series(1, 5000) n;"
    wrapped_row = "INSERT INTO users VALUES ('Ana <ANA@example.com>')"
    store = create_store(postgres_database, tmp_path, USERS_PLAN, USERS + rows + wrapped_row)
    postgres_database.run_sql(
        *(finding.statement for finding in store.check_plan()), "ANALYZE users"
    )
    before = count_scanned_rows()
    assert erase(store, ANA) == {ANA: {"users deleted": 2}}
    assert 0 < count_scanned_rows() - before < 50
