"""Rows that several people lead to, and plans that would overlook a person."""
# ruff: noqa: F811

from contextlib import closing

import pytest
from sql_helpers import ANA, BO, CY, create_people, create_store, erase
from sql_servers import create_database, sqlite_database  # noqa: F401

from efface_stores.protocol import PlanDrift

SCHEMA = f"""
    CREATE TABLE addresses (id integer PRIMARY KEY, street varchar(40));
    CREATE TABLE users (id integer PRIMARY KEY, email varchar(80), address_id integer,
        FOREIGN KEY (address_id) REFERENCES addresses (id));
    CREATE TABLE orders (id integer PRIMARY KEY, user_id integer, email varchar(80), meta json,
        address_id integer, FOREIGN KEY (user_id) REFERENCES users (id),
        FOREIGN KEY (address_id) REFERENCES addresses (id));
    CREATE TABLE invoices (id integer PRIMARY KEY, order_id integer NOT NULL,
        FOREIGN KEY (order_id) REFERENCES orders (id));
    INSERT INTO addresses VALUES (1, 'Elm Row'), (2, 'Oak Row');
    INSERT INTO users VALUES (1, '{ANA}', 1), (2, '{BO}', 2), (3, '{CY}', 2);
    INSERT INTO orders VALUES (1, 1, '{ANA}', '{{"phone": "1"}}', 1), (2, 2, '{BO}', NULL, 2),
        (3, 3, '{CY}', NULL, 2), (4, NULL, '{BO}', NULL, 2);
    INSERT INTO invoices VALUES (1, 1), (2, 2), (3, 3)
"""
PLAN = """
    [tables.users]
    action = "mask"
    match = { email = "email" }
    emit = { email = "email", id = "user_id" }
    set = { email = "{random}@erased.invalid" }
    keep = ["id", "address_id"]
    detach = ["address_id"]
    [tables.orders]
    action = "mask"
    match = { email = "email" }
    join = { user_id = "users.id" }
    set_null = ["email", "meta.phone"]
    keep = ["id", "user_id", "address_id"]
    detach = ["address_id"]
    [tables.invoices]
    action = "retain"
    reason = "TAX-LAW"
    join = { order_id = "orders.id" }
    [tables.addresses]
    join = [{ id = "users.address_id" }, { id = "orders.address_id" }]
    set = { street = "erased" }
    keep = ["id"]
"""
MASK_PLAN, DELETE_PLAN = PLAN + 'action = "mask"', PLAN + 'action = "delete"'
DIALECTS = ["sqlite", "postgresql", "mysql"]


def list_streets(database):
    return [street for (street,) in database.run_sql("SELECT street FROM addresses ORDER BY id")]


def list_stored_ids(store):
    return {typed_id.value for page in store.iter_typed_ids() for typed_id in page}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_address_is_masked_with_its_last_owner_and_listed_after_a_restore(tmp_path, dialect):
    database = create_database(dialect, tmp_path)
    with closing(create_store(database, tmp_path, MASK_PLAN, SCHEMA)) as store:
        assert erase(store, BO)[BO]["addresses shared"] == 1
        assert list_stored_ids(store) == {ANA, "1", CY, "3"}
        assert erase(store, CY)[CY]["addresses masked"] == 1
        assert list_streets(database) == ["Elm Row", "erased"]
        assert list_stored_ids(store) == {ANA, "1"}
        database.run_sql("UPDATE addresses SET street = 'Oak Row' WHERE id = 2")
        assert list_stored_ids(store) == {ANA, "1", "2", "3"}


def test_an_address_is_deleted_with_its_last_owner(sqlite_database, tmp_path):
    store = create_store(sqlite_database, tmp_path, DELETE_PLAN, SCHEMA)
    assert erase(store, BO)[BO]["addresses shared"] == 1
    assert erase(store, CY)[CY]["addresses deleted"] == 1
    assert list_streets(sqlite_database) == ["Elm Row"]


def test_an_erased_persons_foreign_key_keeps_the_request_open(sqlite_database, tmp_path):
    plan = DELETE_PLAN.replace(
        '"address_id"]\n    detach = ["address_id"]\n    [tables.i', '"address_id"]\n[tables.i'
    )
    schema = SCHEMA + "; UPDATE orders SET address_id = NULL WHERE id = 3"
    store = create_store(sqlite_database, tmp_path, plan, schema)
    erase(store, BO)
    assert "of orders blocks it" in erase(store, CY)[CY]


@pytest.mark.parametrize("action", ["mask", "retain"])
@pytest.mark.parametrize(
    "route", ['join = { user_id = "users.id" }', 'match = { user_id = "user_id" }']
)
def test_a_blank_order_keeps_an_address_while_its_owner_is_live(
    sqlite_database, tmp_path, action, route
):
    plan = MASK_PLAN.replace(
        'action = "mask"\n    match = { email = "email" }\n    join = { user_id = "users.id" }',
        f'action = "{action}"\nreason = "LAW"\n{route}',
    )
    schema = SCHEMA + "; INSERT INTO orders VALUES (5, 2, NULL, NULL, 1)"
    store = create_store(sqlite_database, tmp_path, plan, schema)
    assert erase(store, ANA)[ANA]["addresses shared"] == 1
    assert erase(store, BO)[BO]["addresses masked"] == 1
    assert list_streets(sqlite_database) == ["erased", "Oak Row"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_export_marks_exactly_the_rows_that_concern_someone_else(tmp_path, dialect):
    schema = f"""{SCHEMA}; INSERT INTO orders VALUES (9, 3, '{ANA}', NULL, 1);
        INSERT INTO invoices VALUES (9, 9);
        CREATE TABLE referrals (id integer, referrer integer, email varchar(80),
            FOREIGN KEY (referrer) REFERENCES users (id));
        INSERT INTO referrals VALUES (1, NULL, '{ANA}'), (9, 2, '{ANA}')"""
    plan = MASK_PLAN + '\n[tables.referrals]\nmatch = { email = "email" }\naction = "delete"'
    with closing(create_store(create_database(dialect, tmp_path), tmp_path, plan, schema)) as store:
        entries = list(store.export_people(create_people(ANA)))
        assert any(
            e.shared for e in store.export_people(create_people(BO)) if e.table == "addresses"
        )
    assert sorted((entry.shared, entry.data["id"], entry.table) for entry in entries) == [
        *((False, 1, table) for table in ("addresses", "invoices", "orders", "referrals", "users")),
        *((True, 9, table) for table in ("invoices", "orders", "referrals")),
    ]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_check_warns_of_a_json_member_that_no_row_has(tmp_path, dialect):
    plan = MASK_PLAN.replace('"meta.phone"', '"meta.phone", "meta.phon"')
    plan = plan.replace('"email" }\n    join', '"email", "meta.mial" = "email" }\n    join')
    with closing(create_store(create_database(dialect, tmp_path), tmp_path, plan, SCHEMA)) as store:
        findings = [finding for finding in store.check_plan() if finding.kind != "index"]
    assert [(item.severity, item.message.partition(". ")[0]) for item in findings] == [
        ("warning", f"no sampled row of orders has the JSON member meta.{member}")
        for member in ("mial", "phon")
    ]


def test_detach_is_not_suggested_for_a_not_null_column(sqlite_database, tmp_path):
    plan = MASK_PLAN.replace('orders]\n    action = "mask"', 'orders]\naction = "delete"')
    store = create_store(sqlite_database, tmp_path, plan, SCHEMA)
    for message in (store.check_plan()[0].message, erase(store, ANA)[ANA]):
        assert message.endswith("delete those rows too, or mask orders with id in `keep`")


@pytest.mark.parametrize(
    "column", ["contact_email text", "address text", "last_name text", "invoice_id integer"]
)
def test_a_new_table_that_may_hold_people_keeps_requests_open(sqlite_database, tmp_path, column):
    schema = SCHEMA + "; CREATE TABLE colours (name text)"
    store = create_store(sqlite_database, tmp_path, MASK_PLAN, schema)
    assert erase(store, ANA)[ANA]["users masked"] == 1
    sqlite_database.run_sql(f"CREATE TABLE waitlist ({column})")
    with pytest.raises(PlanDrift, match="waitlist is not in the plan"):
        erase(store, BO)
