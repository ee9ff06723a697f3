"""Whose a row is, under concurrent writes, masks, collations, coercion and holds."""
# ruff: noqa: F811

from contextlib import closing
from dataclasses import replace

import pytest
from sql_helpers import ANA, BO, create_people, create_store, dump_tables, erase, summarise
from sql_servers import (  # noqa: F401
    create_database,
    mariadb_database,
    postgres_database,
    sqlite_database,
)

from efface_stores.people import TypedId

USERS_PLAN = '[tables.users]\nmatch = { email = "email" }\naction = "delete"\n'
USERS = f"""
    CREATE TABLE users (id integer PRIMARY KEY, email varchar(80));
    INSERT INTO users VALUES (1, '{ANA}'), (2, '{BO}');
"""
CARTS = """
    CREATE TABLE cart (id integer PRIMARY KEY, user_id integer);
    CREATE TABLE line (cart_id integer);
    INSERT INTO cart VALUES (1, 1), (2, 2); INSERT INTO line VALUES (1), (2)
"""
CARTS_PLAN = """
    [tables.cart]
    join = { user_id = "users.id" }
    action = "delete"
    [tables.line]
    join = { cart_id = "cart.id" }
    action = "delete"
"""


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
@pytest.mark.parametrize(
    ("statements", "expected_counts", "expected_carts"),
    [
        (["UPDATE cart SET user_id = 2"], {"users deleted": 1}, [1, 2]),
        (["UPDATE users SET email = 'cy@example.com' WHERE id = 1"], None, [1, 2]),
        (
            ["INSERT INTO cart VALUES (3, 1)", "INSERT INTO line VALUES (3)"],
            {"users deleted": 1, "cart deleted": 2, "line deleted": 2},
            [2],
        ),
    ],
    ids=["cart reassigned", "row reassigned", "cart inserted"],
)
def test_a_write_between_resolution_and_change_is_respected(
    tmp_path, dialect, statements, expected_counts, expected_carts
):
    database, pending_statements = create_database(dialect, tmp_path), [*statements]

    def write_concurrently(ids):
        while pending_statements:
            database.run_sql(pending_statements.pop(0))
        return set()

    with closing(create_store(database, tmp_path, USERS_PLAN + CARTS_PLAN, USERS + CARTS)) as store:
        outcomes = store.erase_people(replace(create_people(ANA), find_held=write_concurrently))
        tables = dump_tables(database, store)
    assert [[row[0] for row in tables[name]] for name in ("cart", "line")] == [expected_carts] * 2
    assert summarise(outcomes).get(ANA) == expected_counts


def test_counts_are_reported_before_the_commit(postgres_database, tmp_path):
    reports = []

    def record_counts(counts):
        reports.append((summarise(counts), len(postgres_database.run_sql("SELECT 1 FROM users"))))

    with closing(create_store(postgres_database, tmp_path, USERS_PLAN, USERS)) as store:
        store.erase_people(replace(create_people(ANA), record_counts=record_counts))
    assert reports == [({ANA: {"users deleted": 1}}, 2)]


def test_a_join_follows_neither_a_mask_nor_an_empty_string(sqlite_database, tmp_path):
    plan = """
        [tables.users]
        match = { email = "email" }
        emit = { id = "user_id" }
        action = "mask"
        set = { phone = "000" }
        keep = ["id", "email"]
        [tables.sms]
        join = { phone = "users.phone" }
        action = "delete"
    """
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email text, phone text);
        CREATE TABLE sms (phone text);
        INSERT INTO users VALUES (1, '{ANA}', '555'), (2, '{BO}', '');
        INSERT INTO sms VALUES ('555'), ('000'), ('')
    """
    store = create_store(sqlite_database, tmp_path, plan, schema)
    assert erase(store, ANA) == {ANA: {"users masked": 1, "sms deleted": 1}}
    assert erase(store, ANA) == {}
    assert erase(store, BO) == {BO: {"users masked": 1}}
    assert sqlite_database.run_sql("SELECT * FROM sms") == [("000",), ("",)]


def test_a_blank_row_of_another_person_keeps_an_address_shared(sqlite_database, tmp_path):
    plan = """
        [tables.orders]
        match = { email = "email" }
        action = "mask"
        set = { note = "" }
        keep = ["email", "address_id"]
        [tables.address]
        join = { id = "orders.address_id" }
        action = "mask"
        set = { street = "erased" }
        keep = ["id"]
    """
    schema = f"""
        CREATE TABLE address (id integer PRIMARY KEY, street text);
        CREATE TABLE orders (email text, note text, address_id integer REFERENCES address);
        INSERT INTO address VALUES (1, 'Elm Row');
        INSERT INTO orders VALUES ('{ANA}', 'Ring twice', 1), ('{BO}', '', 1)
    """
    store = create_store(sqlite_database, tmp_path, plan, schema)
    assert erase(store, ANA) == {ANA: {"orders masked": 1, "address shared": 1}}
    assert sqlite_database.run_sql("SELECT street FROM address") == [("Elm Row",)]


@pytest.mark.parametrize(
    ("batches", "held", "expected_rows"),
    [
        ([[ANA]], [], [("home",)]),
        ([[ANA], [BO]], [], []),
        ([[ANA, BO]], [], []),
        ([[ANA, BO]], [TypedId("email", BO)], [("home",)]),
    ],
)
def test_a_shared_id_is_followed_with_its_last_owner(
    sqlite_database, tmp_path, batches, held, expected_rows
):
    plan = """
        [tables.users]
        match = { email = "email" }
        emit = { phone = "phone" }
        action = "mask"
        set = { email = "{random}@erased.invalid" }
        keep = ["id", "phone"]
        [tables.sms]
        match = { phone = "phone" }
        action = "delete"
    """
    schema = "ALTER TABLE users ADD phone text DEFAULT 'home'; CREATE TABLE sms (phone text);"
    schema += "INSERT INTO sms VALUES ('home')"
    store = create_store(sqlite_database, tmp_path, plan, USERS + schema)
    for batch in batches:
        ids = store.resolve_people(create_people(*batch, held=held))[batch[0]]
        erase(store, *batch, held=held)
    assert (TypedId("phone", "home") in ids) == (not expected_rows)
    assert sqlite_database.run_sql("SELECT * FROM sms") == expected_rows


def test_mysql_joins_neither_coerce_nor_take_another_owners_spelling(mariadb_database, tmp_path):
    joins = {"login": "token", "ledger": "token", "binary_log": "id"}
    plan = USERS_PLAN + "".join(
        f'[tables.{table}]\njoin = {{ owner = "users.{column}" }}\naction = "delete"\n'
        for table, column in joins.items()
    )
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email varchar(80),
            token varchar(9) COLLATE utf8mb4_bin UNIQUE);
        CREATE TABLE login (owner varchar(9) COLLATE utf8mb4_general_ci);
        CREATE TABLE ledger (owner decimal(9)); CREATE TABLE binary_log (owner varbinary(9));
        INSERT INTO users VALUES (5, '{ANA}', '5abc'), (6, '{BO}', '5ABC');
        INSERT INTO login VALUES ('5abc'), ('5Abc'), ('5ABC'); INSERT INTO ledger VALUES (5);
        INSERT INTO binary_log VALUES ('5'), ('05'), ('5abc')
    """
    with closing(create_store(mariadb_database, tmp_path, plan, schema)) as store:
        assert erase(store, ANA) == {
            ANA: {"users deleted": 1, "login deleted": 2, "binary_log deleted": 1}
        }
        tables = dump_tables(mariadb_database, store)
    assert [tables[name] for name in joins] == [[("5ABC",)], [(5,)], [(b"05",), (b"5abc",)]]


def test_a_held_persons_row_is_not_detached(sqlite_database, tmp_path):
    schema = "ALTER TABLE users ADD invited_by integer REFERENCES users;"
    schema += "UPDATE users SET invited_by = 1 WHERE id = 2"
    plan = USERS_PLAN + 'detach = ["invited_by"]'
    store = create_store(sqlite_database, tmp_path, plan, USERS + schema)
    assert "legal hold" in erase(store, ANA, held=[TypedId("email", BO)])[ANA]
    assert sqlite_database.run_sql("SELECT * FROM users") == [(1, ANA, None), (2, BO, 1)]


def test_a_real_id_with_the_length_and_prefix_of_a_mask_is_found(sqlite_database, tmp_path):
    plan = '[tables.users]\nmatch = { login = "login" }\naction = "mask"\n'
    plan += 'set = { login = "user-{random}" }'
    schema = "CREATE TABLE users (login varchar(16)); INSERT INTO users VALUES ('user-alexandrina')"
    store = create_store(sqlite_database, tmp_path, plan, schema)
    assert erase(store, ("a", TypedId("login", "user-alexandrina"))) == {"a": {"users masked": 1}}


@pytest.mark.parametrize(
    ("statement", "is_accepted"),
    [
        ("UPDATE users SET changed = CURRENT_TIMESTAMP WHERE id = NEW.id", True),
        ("update \"users\" set changed = datetime('now', 'utc') where rowid = old.rowid", True),
        ("UPDATE users SET changed = OLD.email WHERE id = NEW.id", False),
        ("UPDATE users SET changed = CURRENT_TIMESTAMP WHERE id = NEW.id OR id = 2", False),
        ("UPDATE users SET changed = CURRENT_TIMESTAMP WHERE team = NEW.team", False),
    ],
)
def test_a_timestamp_trigger_on_the_same_row_needs_no_option(
    sqlite_database, tmp_path, statement, is_accepted
):
    plan = USERS_PLAN.replace("delete", "mask")
    plan += 'set_null = ["email"]\nkeep = ["id", "changed", "team"]'
    schema = [*USERS.split(";"), "ALTER TABLE users ADD changed", "ALTER TABLE users ADD team"]
    schema += ["UPDATE users SET team = 1"]
    schema += [f"CREATE TRIGGER touch AFTER UPDATE ON users BEGIN {statement}; END"]
    store = create_store(sqlite_database, tmp_path, plan, schema)
    assert any(finding.kind == "trigger" for finding in store.check_plan()) != is_accepted
    outcome = erase(store, ANA)[ANA]
    assert outcome == {"users masked": 1} if is_accepted else "trigger touch" in outcome
    assert sqlite_database.run_sql("SELECT * FROM users WHERE id = 2") == [(2, BO, None, 1)]


def test_a_check_names_the_right_that_a_row_lock_needs(postgres_database, tmp_path):
    schema = "ALTER TABLE users ADD invited_by integer REFERENCES users ON DELETE CASCADE;"
    schema += "CREATE ROLE deleter LOGIN; GRANT SELECT, DELETE ON users TO deleter"
    postgres_database.run_sql(USERS + schema)
    postgres_database.url += "&options=-crole%3Ddeleter"
    with closing(create_store(postgres_database, tmp_path, USERS_PLAN)) as store:
        [error] = (finding for finding in store.check_plan() if finding.severity == "error")
    assert (error.kind, "UPDATE" in error.message) == ("rights", True)
