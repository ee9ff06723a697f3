"""A drafted plan, with only its decisions filled in, erases the person and nobody else."""
# ruff: noqa: F811

import tomllib

import pytest
from draft_helpers import (
    SHOP_DECISIONS,
    SHOP_SQL,
    create_draft,
    fill_decisions,
    list_errors,
    parse_reviewed_tables,
)
from sql_helpers import ANA, BO, create_selection, create_store, dump_tables, erase
from sql_servers import database, postgres_database, sqlite_database  # noqa: F401

import efface

MARY, PAT = "mary@example.com", "pat@example.com"


def list_changed_rows(before, after):
    """Return the first value of each row of `before` that `after` lacks, by table."""
    changes = {name: [row[0] for row in before[name] if row not in after[name]] for name in before}
    return {name: ids for name, ids in changes.items() if ids}


def test_the_drafted_shop_plan_masks_retains_and_spares_a_shared_address(database, tmp_path):
    draft = create_draft(database, SHOP_SQL)
    assert parse_reviewed_tables(draft).keys() == SHOP_DECISIONS.keys()
    store = create_store(database, tmp_path, draft)
    assert 'action = "review"' in list_errors(store)[0]

    store = create_store(database, tmp_path, fill_decisions(draft, **SHOP_DECISIONS))
    assert list_errors(store) == []
    before = dump_tables(database, store)
    outcomes = erase(store, MARY, PAT, "marry@example.com")
    assert outcomes.keys() == {MARY, PAT}
    assert outcomes[MARY] == {
        "customer masked": 1,
        "address masked": 1,
        "orders masked": 1,
        "order_item retained": 3,
        "payment retained": 2,
        "newsletter deleted": 1,
    }
    assert outcomes[PAT]["address shared"] == 1
    after = dump_tables(database, store)
    expected = {"customer": [1, 2], "address": [1], "orders": [1, 3], "newsletter": [MARY]}
    assert list_changed_rows(before, after) == expected
    personal_values = {*before["customer"][0][1:5], *before["address"][0][1:]}
    assert personal_values.isdisjoint({*after["customer"][0], *after["address"][0]})


@pytest.mark.parametrize(
    ("default", "actions", "expected"),
    [
        (
            "delete",
            {},
            {
                "orders": [1, 2],
                "order_item": [1, 1, 2],
                "payment": [1, 2],
                "customer": [1, 2],
                "address": [1],
                "newsletter": [MARY],
            },
        ),
        ("mask", {}, {"customer": [1], "address": [1], "orders": [1], "newsletter": [MARY]}),
        ("retain", {}, {}),
        ("ignore", {"customer": "delete"}, {"customer": [1, 2], "orders": [1, 2]}),
        ("retain", {"customer": "delete"}, {"customer": [1, 2], "orders": [1, 2]}),
        ("retain", {"address": "delete"}, {"customer": [1], "address": [1]}),
    ],
)
def test_each_action_needs_no_other_edit(database, tmp_path, default, actions, expected):
    plan = fill_decisions(create_draft(database, SHOP_SQL), default, **actions)
    store = create_store(database, tmp_path, plan)
    assert list_errors(store) == []
    before = dump_tables(database, store)
    assert isinstance(erase(store, MARY)[MARY], dict)
    assert list_changed_rows(before, dump_tables(database, store)) == expected
    assert database.run_sql("SELECT name FROM customer WHERE id = 2") == [("Pat Lindqvist",)]


def test_a_choice_that_a_constraint_forbids_is_noted_and_fails_the_check(sqlite_database, tmp_path):
    draft = create_draft(sqlite_database, SHOP_SQL)
    assert "Delete works only if the rows of order_item" in draft.replace("\n# ", " ")
    store = create_store(
        sqlite_database, tmp_path, fill_decisions(draft, "retain", orders="delete")
    )
    assert "order_item" in list_errors(store)[0]


def test_masks_fit_types_lengths_and_constraints(database, tmp_path):
    schema = """
    CREATE TABLE customer (
        id integer PRIMARY KEY, email varchar(20) NOT NULL UNIQUE,
        login varchar(12) NOT NULL UNIQUE,
        initials char(2) NOT NULL, bio varchar(99) NOT NULL CHECK (length(bio) > 12),
        age integer NOT NULL CHECK (age >= 18), birth_date date NOT NULL, settings json NOT NULL,
        gender varchar(1) NOT NULL CHECK (gender IN ('u', 'f', 'm')), phone varchar(20),
        fax varchar(20), stage varchar(5) NOT NULL CHECK (stage IN ('new', 'old')),
        CHECK (phone IS NOT NULL OR fax IS NOT NULL));
    INSERT INTO customer VALUES
        (1, 'ana@example.com', 'ana', 'AQ', 'Grows tomatoes', 41, '1985-01-01',
            '{"a": 1}', 'f', '5', NULL, 'old'),
        (2, 'bo@example.com', 'bo', 'BR', 'Repairs bicycles', 52, '1974-01-01',
            '{"b": 1}', 'm', NULL, '6', 'old')
    """
    draft = create_draft(database, schema)
    assert parse_reviewed_tables(draft)["customer"]["keep"] == ["id", "stage"]
    store = create_store(database, tmp_path, fill_decisions(draft, "mask"))
    assert list_errors(store) == []
    before = dump_tables(database, store)["customer"]
    assert erase(store, ANA, BO) == {ANA: {"customer masked": 1}, BO: {"customer masked": 1}}
    for old_row, new_row in zip(before, dump_tables(database, store)["customer"], strict=True):
        assert [old for old, new in zip(old_row, new_row, strict=True) if old == new] == [
            old_row[0],
            "old",
        ]


def test_a_column_without_a_fitting_mask_is_left_undecided(sqlite_database, tmp_path):
    schema = "CREATE TABLE customer (email text, name text, ssn integer NOT NULL UNIQUE)"
    draft = create_draft(sqlite_database, schema)
    assert "No mask was found for ssn" in draft
    [error] = list_errors(create_store(sqlite_database, tmp_path, fill_decisions(draft, "mask")))
    assert "customer.ssn is not in the plan" in error


def test_postgres_types_partitions_and_schemas_are_drafted_without_rights_on_rows(
    postgres_database, tmp_path
):
    schema = r"""
    CREATE SCHEMA sales; CREATE TYPE mood AS ENUM ('calm', 'busy');
    CREATE DOMAIN zip AS text NOT NULL CHECK (VALUE ~ '^\d{5}$');
    CREATE TABLE sales.users (id uuid PRIMARY KEY, email text NOT NULL, zip zip, mood mood NOT NULL,
        phone text NOT NULL CHECK (phone ~ '^\+[1-9]\d{7,14}$'), last_ip inet NOT NULL,
        tags text[] NOT NULL, search tsvector NOT NULL, photo bytea NOT NULL,
        upper_email text GENERATED ALWAYS AS (upper(email)) STORED);
    CREATE UNIQUE INDEX ON sales.users (lower(email));
    CREATE TABLE visit (user_id uuid, year integer, url text) PARTITION BY LIST (year);
    CREATE TABLE visit_1 PARTITION OF visit FOR VALUES IN (1);
    CREATE TABLE visit_2 PARTITION OF visit FOR VALUES IN (2);
    CREATE VIEW recent AS SELECT * FROM visit;
    INSERT INTO sales.users SELECT gen_random_uuid(), name || '@example.com', '45402', 'busy',
        '+4420794600', '10.1.2.3', '{vip}', 'tomato', 'jpeg' FROM unnest('{ana,bo}'::text[]) name;
    INSERT INTO visit SELECT id, year, email FROM sales.users, generate_series(1, 2) year;
    CREATE ROLE draft_reader
    """
    draft = create_draft(postgres_database, schema, "sales.users")
    restricted_url = f"{postgres_database.url}&options=-crole%3Ddraft_reader"
    assert efface.draft_plan(restricted_url, table="sales.users", column="email") == draft
    tables = tomllib.loads(draft)["tables"]
    assert list(tables) == ["sales.users", "visit"]
    assert tables["sales.users"]["keep"] == ["id", "mood"]
    store = create_store(postgres_database, tmp_path, fill_decisions(draft, "mask"))
    assert list_errors(store) == []
    assert erase(store, ANA) == {ANA: {"sales.users masked": 1, "visit masked": 2}}
    assert postgres_database.run_sql("SELECT DISTINCT url FROM visit ORDER BY 1") == [
        (BO,),
        (None,),
    ]


FORUM_SCHEMA = """
CREATE TABLE users (id integer PRIMARY KEY, email text, invited_by integer REFERENCES users);
CREATE TABLE staff (id integer PRIMARY KEY, email text);
CREATE TABLE posts (id integer PRIMARY KEY, author_id integer REFERENCES users,
    approved_by integer REFERENCES users);
CREATE TABLE post_tags (post_id integer REFERENCES posts, tag text);
CREATE TABLE comments (post_id integer REFERENCES posts, user_id integer REFERENCES users);
CREATE TABLE messages (sender_id integer REFERENCES users, recipient_id integer REFERENCES users,
    body text);
CREATE TABLE follows (from_id integer REFERENCES users, to_id integer REFERENCES users);
CREATE TABLE products (id integer PRIMARY KEY, created_by integer REFERENCES users);
CREATE TABLE orders (id integer PRIMARY KEY, userId integer, staff_id integer REFERENCES staff,
    email text, gift_email text);
CREATE TABLE lines (order_id integer, product_id integer REFERENCES products);
CREATE TABLE exports (stripe_user_id text, email_subject text, owner_type text, owner_id integer)
"""


def test_routes_do_not_lead_to_other_peoples_rows(sqlite_database):
    draft = create_draft(sqlite_database, FORUM_SCHEMA, "users", "id")
    for note in ("recipient_id is not followed", "created_by is not followed", "whether owner_id"):
        assert note in draft.replace("\n# ", " ")
    tables = parse_reviewed_tables(draft)
    assert tables["users"]["emit"] == {"id": "user_id", "email": "email"}
    assert tables["orders"]["match"] == {"email": "email"}
    assert {name: table.get("join") for name, table in tables.items()} == {
        "users": None,
        "posts": {"author_id": "users.id"},
        "post_tags": {"post_id": "posts.id"},
        "comments": {"user_id": "users.id"},
        "messages": {"sender_id": "users.id"},
        "follows": [{"to_id": "users.id"}, {"from_id": "users.id"}],
        "orders": {"userId": "users.id"},
        "lines": {"order_id": "orders.id"},
    }
    draft = efface.draft_plan(sqlite_database.url, table="staff", column="email")
    assert "join" not in parse_reviewed_tables(draft)["orders"]  # A clerk does not own an order.


def test_any_name_gives_valid_toml(database, tmp_path):
    table, column = '"kün.de ""x""\n[y]"', '"e.mail\\ #\x7f%s :a"'
    schema = f"""
    CREATE TABLE {table} (id integer PRIMARY KEY, {column} varchar(80),
        "na'me" varchar(9) NOT NULL);
    CREATE TABLE "a = 1" ("x.y" integer, CONSTRAINT c FOREIGN KEY ("x.y") REFERENCES {table} (id));
    INSERT INTO {table} VALUES (1, 'ana', 'Ana'), (2, 'bo', 'Bo');
    INSERT INTO "a = 1" VALUES (1), (2)
    """
    draft = create_draft(database, schema, table[1:-1].replace('""', '"'), column[1:-1])
    store = create_store(database, tmp_path, fill_decisions(draft, "mask", **{"a = 1": "delete"}))
    assert list_errors(store) == []
    assert store.purge(create_selection(frozenset(["ana"]))) == {"ana": 2}
    assert database.run_sql('SELECT * FROM "a = 1"') == [(2,)]


@pytest.mark.parametrize(
    ("table", "column", "message"),
    [
        ("custmer", "email", "not a table of the database. Did you mean customer?"),
        ("zzz", "email", "It has address, customer, "),
        ("customer", "emial", "not a column of customer. Did you mean email?"),
        ("customer", "birth_date", "must be text, an integer or a uuid"),
    ],
)
def test_a_wrong_table_or_column_is_refused(sqlite_database, table, column, message):
    with pytest.raises(efface.InvalidInput) as raised:
        create_draft(sqlite_database, SHOP_SQL, table, column)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:hunter2@/shop?host={directory}",
        "postgresql://app:hunter2%zz@/shop?host={directory}",
        "host={directory} password=hunter2 hunter2",
        "mysql://app:hunter2@/shop?unix_socket={directory}/socket",
        "mysql://app:hunter2@/shop?unix_socket={directory}/socket&connect_timeout=hunter2",
        "mysql://app:x@/shop?unix_socket={directory}/socket&hunter2=1",
        "mysql://app@:hunter2/shop?unix_socket={directory}/socket",
        "oracle://app:hunter2@/shop",
        "sqlite://app:hunter2@/{directory}/absent.db",
    ],
)
def test_an_error_omits_the_password(url, tmp_path):
    with pytest.raises((efface.InvalidInput, efface.Unavailable)) as raised:
        efface.draft_plan(url.format(directory=tmp_path), table="customer", column="email")
    assert "hunter2" not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("action", ["delete", "mask"])
def test_natural_composite_and_one_to_one_keys_are_followed(database, tmp_path, action):
    schema = """
    CREATE TABLE users (id integer PRIMARY KEY, password varchar(40) NOT NULL);
    CREATE TABLE customer (username varchar(40) PRIMARY KEY, user_id integer NOT NULL UNIQUE,
        FOREIGN KEY (user_id) REFERENCES users (id));
    CREATE TABLE session (user_id integer, ip varchar(40));
    CREATE TABLE cart (username varchar(40), number integer, label varchar(40) NOT NULL,
        PRIMARY KEY (username, number), UNIQUE (username, label),
        FOREIGN KEY (username) REFERENCES customer (username) ON UPDATE CASCADE);
    CREATE TABLE search_log (username varchar(40), query varchar(40));
    INSERT INTO users VALUES (1, 'ana-secret'), (2, 'bo-secret');
    INSERT INTO customer VALUES ('ana', 1), ('bo', 2);
    INSERT INTO session VALUES (1, 'ana-ip'), (2, 'bo-ip');
    INSERT INTO cart VALUES ('ana', 1, 'ana-1'), ('ana', 2, 'ana-2'), ('bo', 1, 'bo-1');
    INSERT INTO search_log VALUES ('ana', 'ana-query'), ('bo', 'bo-query')
    """
    plan = fill_decisions(create_draft(database, schema, column="username"), action)
    store = create_store(database, tmp_path, plan)
    assert list_errors(store) == []
    before = dump_tables(database, store)
    assert store.purge(create_selection(frozenset(["ana"]))) == {"ana": 6}
    after = dump_tables(database, store)
    assert "ana" not in str(after)
    assert all(rows[-1] in after[name] for name, rows in before.items())
