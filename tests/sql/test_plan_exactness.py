"""Foreign keys, triggers, cycles and unusual names, on PostgreSQL, MariaDB and SQLite."""
# ruff: noqa: F811

from contextlib import ExitStack, closing

import pytest
from sql_helpers import ANA, BO, CY, create_people, create_store, dump_tables, erase
from sql_servers import database, sqlite_database  # noqa: F401

from efface_stores.people import TypedId

USERS_PLAN = '[tables.users]\nmatch = { email = "email" }\naction = "delete"\n'
USERS_SCHEMA = [
    "CREATE TABLE users (id integer PRIMARY KEY, email varchar(80))",
    f"INSERT INTO users VALUES (1, '{ANA}'), (2, '{BO}'), (3, '{CY}')",
]


@pytest.fixture
def open_store(database, tmp_path):
    with ExitStack() as stores:
        yield lambda plan, schema=(): stores.enter_context(
            closing(create_store(database, tmp_path, plan, schema))
        )


def create_delete_trigger(database, name, body):
    header = f"CREATE TRIGGER {name} AFTER DELETE ON users FOR EACH ROW"
    if database.dialect != "postgresql":
        return database.run_sql(f"{header} BEGIN {body}; END")
    return database.run_sql(
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN {body}; RETURN old; END $$",
        f"{header} EXECUTE FUNCTION {name}()",
    )


def list_emails(database):
    return sorted(email for (email,) in database.run_sql("SELECT email FROM users"))


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "RESTRICT"])
def test_a_reference_from_another_person_stops_only_its_target(database, open_store, action):
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email varchar(80), invited_by integer,
            CONSTRAINT users_invited_by_fkey FOREIGN KEY (invited_by) REFERENCES users (id)
                ON DELETE {action});
        INSERT INTO users VALUES (1, '{ANA}', NULL), (2, '{BO}', 1), (3, '{CY}', 2)
    """
    outcomes = erase(open_store(USERS_PLAN, schema), ANA, CY)
    assert "users_invited_by_fkey" in outcomes.pop(ANA)
    assert outcomes == {CY: {"users deleted": 1}}
    assert database.run_sql("SELECT * FROM users ORDER BY id") == [(1, ANA, None), (2, BO, 1)]
    detaching_store = open_store(USERS_PLAN + 'detach = ["invited_by"]')
    assert erase(detaching_store, ANA) == {ANA: {"users deleted": 1, "users masked": 1}}
    assert database.run_sql("SELECT * FROM users") == [(2, BO, None)]


def test_a_cycle_and_a_self_referring_tree_are_deleted(database, open_store):
    favourite_key = "FOREIGN KEY (favourite) REFERENCES post (id)"
    is_inline = database.dialect == "sqlite"
    plan = """
        [tables.post]
        join = [{ author = "users.id" }, { parent = "post.id" }]
        action = "delete"
    """
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email varchar(80), favourite integer
            {f", {favourite_key}" if is_inline else ""});
        CREATE TABLE post (id integer PRIMARY KEY, author integer, parent integer,
            FOREIGN KEY (author) REFERENCES users (id), FOREIGN KEY (parent) REFERENCES post (id));
        {"" if is_inline else f"ALTER TABLE users ADD {favourite_key}"};
        INSERT INTO users VALUES (1, '{ANA}', NULL), (2, '{BO}', NULL);
        INSERT INTO post VALUES (1, 1, NULL), (2, NULL, 1), (3, NULL, 2), (4, 2, NULL);
        UPDATE users SET favourite = id * id
    """
    store = open_store(USERS_PLAN + plan, schema)
    assert erase(store, ANA) == {ANA: {"users deleted": 1, "post deleted": 3}}
    assert dump_tables(database, store) == {"users": [(2, BO, 4)], "post": [(4, 2, None)]}


def test_a_triggers_copy_is_erased_or_the_trigger_is_named(database, open_store):
    ignoring_plan = USERS_PLAN + '[tables.history]\naction = "ignore"'
    store = open_store(ignoring_plan, [*USERS_SCHEMA, "CREATE TABLE history (email varchar(80))"])
    create_delete_trigger(database, "copy_user", "INSERT INTO history VALUES (old.email)")
    assert "trigger copy_user" in erase(store, ANA)[ANA]
    assert store.check_plan()[0].kind == "trigger"
    assert list_emails(database) == [ANA, BO, CY]

    store = open_store(USERS_PLAN + USERS_PLAN.replace("users", "history"))
    store.check()
    assert erase(store, ANA) == {ANA: {"users deleted": 1, "history deleted": 1}}
    assert (list_emails(database), database.run_sql("SELECT * FROM history")) == ([BO, CY], [])


def test_a_copy_that_the_plan_cannot_find_keeps_the_request_open(database, open_store):
    schema = ["CREATE TABLE history (email varchar(80), detail varchar(80))"]
    schema += [f"INSERT INTO history VALUES ('{BO}', 'x')"]
    store = open_store(USERS_PLAN + USERS_PLAN.replace("users", "history"), USERS_SCHEMA + schema)
    body = "INSERT INTO history VALUES (CASE WHEN old.id > 1 THEN old.email END, old.email)"
    create_delete_trigger(database, "copy_user", body)
    outcomes = erase(store, ANA, BO)
    assert "trigger copy_user inserts rows into history" in outcomes[ANA]
    assert (list_emails(database), database.run_sql("SELECT * FROM history")) == ([ANA, CY], [])


def test_a_trigger_that_changes_other_rows_needs_to_be_allowed(database, open_store):
    totals_plan = '[tables.totals]\naction = "ignore"\n'
    schema = ["CREATE TABLE totals (id integer, n integer)", "INSERT INTO totals VALUES (1, 0)"]
    store = open_store(totals_plan + USERS_PLAN, USERS_SCHEMA + schema)
    create_delete_trigger(database, "count_user", "UPDATE totals SET n = n + 1 WHERE id = old.id")
    outcomes = erase(store, ANA, BO)
    assert "trigger count_user" in outcomes.pop(ANA)
    assert outcomes == {BO: {"users deleted": 1}}
    store = open_store(totals_plan + USERS_PLAN + 'allow_triggers = ["count_user"]')
    assert erase(store, ANA) == {ANA: {"users deleted": 1}}
    assert dump_tables(database, store) == {"users": [(3, CY)], "totals": [(1, 1)]}


def test_a_trigger_with_its_own_error_code_fails_only_one_person(database, open_store):
    store = open_store(USERS_PLAN, USERS_SCHEMA)
    bodies = {
        "postgresql": "IF old.id = 2 THEN RAISE '%', old.email USING ERRCODE = '42501'; END IF",
        "mysql": "IF old.id = 2 THEN SIGNAL SQLSTATE '45001' SET MYSQL_ERRNO = 30001; END IF",
        "sqlite": "SELECT RAISE(ROLLBACK, old.email) WHERE old.id = 2",
    }
    create_delete_trigger(database, "keep_bo", bodies[database.dialect])
    outcomes = erase(store, ANA, BO, CY)
    error = outcomes.pop(BO)
    assert ("keep_bo" in error, BO in error) == (True, False)
    assert outcomes == {ANA: {"users deleted": 1}, CY: {"users deleted": 1}}
    assert list_emails(database) == [BO]


def test_a_message_stays_while_its_other_party_is_held(database, open_store):
    plan = '[tables.message]\njoin = { sender = "users.id", recipient = "users.id" }\n'
    schema = ["CREATE TABLE message (sender integer, recipient integer)"]
    schema += ["INSERT INTO message VALUES (1, 2), (3, 1), (2, 3)"]
    store = open_store(f'{USERS_PLAN}{plan}action = "delete"', USERS_SCHEMA + schema)
    assert "legal hold" in erase(store, ANA, held=[TypedId("email", BO)])[ANA]
    assert erase(store, ANA) == {ANA: {"users deleted": 1, "message deleted": 2}}
    assert database.run_sql("SELECT * FROM message") == [(2, 3)]


def test_an_emitted_id_that_another_row_holds_is_not_followed(database, open_store):
    plan = 'emit = { phone = "phone" }\n[tables.sms]\nmatch = { phone = "phone" }\n'
    schema = f"""
        CREATE TABLE users (email varchar(80), phone varchar(9));
        CREATE TABLE sms (phone varchar(9));
        INSERT INTO users VALUES ('{ANA}', 'home'), ('{BO}', 'home'), ('{CY}', 'own');
        INSERT INTO sms VALUES ('home'), ('own'), ('OWN')
    """
    store = open_store(f'{USERS_PLAN}{plan}action = "delete"', schema)
    assert store.resolve_people(create_people(ANA))[ANA] == {TypedId("email", ANA)}
    assert "several people" in erase(store, ("home", TypedId("phone", "home")))["home"]
    assert erase(store, ANA, CY) == {
        ANA: {"users deleted": 1},
        CY: {"users deleted": 1, "sms deleted": 1},
    }
    assert sorted(database.run_sql("SELECT * FROM sms")) == [("OWN",), ("home",)]


def test_a_repeat_does_not_erase_the_successor_of_a_rowid(sqlite_database, tmp_path):
    plan = USERS_PLAN + 'emit = { id = "user_id" }'
    store = create_store(sqlite_database, tmp_path, plan, USERS_SCHEMA)
    cy = (CY, TypedId("email", CY), TypedId("user_id", "3"))
    assert erase(store, cy) == {CY: {"users deleted": 1}}
    sqlite_database.run_sql("INSERT INTO users (email) VALUES ('dee@example.com')")
    assert erase(store, cy) == {}
    assert sqlite_database.run_sql("SELECT email FROM users WHERE id = 3") == [("dee@example.com",)]


@pytest.mark.parametrize("name", ["a\"`'; DROP TABLE users; --", "%s %(x)s :y ? $1 \\ é.z"])
def test_names_of_tables_and_columns_stay_data(database, open_store, name):
    quoted, key = name.replace('"', '""'), name.replace("\\", "\\\\").replace('"', '\\"')
    plan = f"""
        [tables."{key}"]
        match = {{ "{key}" = "email" }}
        action = "mask"
        set = {{ "{key}" = "{key}{{random}}" }}
        keep = ["{key}2"]
        [tables."{key}3"]
        join = {{ "{key}" = "{key}.{key}2" }}
        action = "delete"
        [tables.users]
        action = "ignore"
    """
    schema = [
        f'CREATE TABLE "{quoted}" ("{quoted}" varchar(80), "{quoted}2" integer PRIMARY KEY)',
        f'CREATE TABLE "{quoted}3" ("{quoted}" integer)',
        f"INSERT INTO \"{quoted}\" VALUES ('{ANA}', 1), ('{BO}', 2)",
        f'INSERT INTO "{quoted}3" VALUES (1), (2)',
    ]
    store = open_store(plan, USERS_SCHEMA + schema)
    database.run_sql(*(f.statement for f in store.check_plan() if "ALTER" not in f.statement))
    assert len(list(store.export_people(create_people(ANA)))) == 2
    assert erase(store, ANA) == {ANA: {f"{name} masked": 1, f"{name}3 deleted": 1}}
    assert {id.value for page in store.iter_typed_ids() for id in page} == {BO}
    (masked, _), kept = database.run_sql(f'SELECT * FROM "{quoted}" ORDER BY 2')
    assert (masked.startswith(name), kept) == (True, (BO, 2))
    assert database.run_sql(f'SELECT * FROM "{quoted}3"') == [(2,)]
    assert list_emails(database) == [ANA, BO, CY]


def test_a_check_names_each_mask_and_key_that_would_stop_an_erasure(open_store):
    plan = """
        [tables.users]
        match = { email = "email" }
        action = "mask"
        set = { email = "erased", code = "too long", age = 0 }
        set_null = ["name"]
        keep = ["id"]
        [tables.cart]
        join = { user_id = "users.id" }
        action = "delete"
        [tables.invoice]
        join = { cart_id = "cart.id" }
        action = "retain"
        reason = "TAX"
    """
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email varchar(80) UNIQUE, code varchar(2),
            name varchar(9) NOT NULL, age integer, CONSTRAINT adult CHECK (age >= 18));
        CREATE TABLE cart (id integer PRIMARY KEY, user_id integer);
        CREATE TABLE invoice (cart_id integer, CONSTRAINT invoice_cart_id_fkey
            FOREIGN KEY (cart_id) REFERENCES cart (id) ON DELETE CASCADE);
        INSERT INTO users VALUES (1, '{ANA}', 'a', 'Ana', 30)
    """
    findings = open_store(plan, schema).check_plan()
    errors = " ".join(finding.message for finding in findings if finding.severity == "error")
    causes = ["users.email is unique", "users.code is too short", "users.name to NULL"]
    assert [
        cause for cause in (*causes, "adult", "invoice_cart_id_fkey") if cause not in errors
    ] == []
