"""Plans built in code, JSON in text and blob columns, and keys of other types."""

# ruff: noqa: F811
import json
import uuid
from contextlib import closing
from dataclasses import dataclass

import pytest
from sql_helpers import ANA, BO, create_people, create_store, erase
from sql_servers import database, mariadb_database  # noqa: F401
from sqlalchemy import func

from efface_stores.people import TypedId
from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import SqlDatabase, create_dialect
from efface_stores.sql.plan import Join, Match, Plan, TablePlan

BLOB_TYPES = {"postgresql": "bytea", "mysql": "blob", "sqlite": "blob"}


@dataclass
class CodeStore(PlanConnector):
    url: str
    plan: Plan

    def __post_init__(self):
        self.database = SqlDatabase(create_dialect(self.url))

    def get_plan(self):
        return self.plan


def format_bytes(database, content):
    return f"'\\x{content.hex()}'" if database.dialect == "postgresql" else f"x'{content.hex()}'"


def test_a_custom_match_and_an_exclusive_join_in_a_partial_plan(database):
    database.run_sql(
        "CREATE TABLE unplanned (email text)",
        "CREATE TABLE item (prefix text, thread integer)",
        "CREATE TABLE part (thread integer)",
        "INSERT INTO item VALUES ('u.ana', 1), ('u.bo', 2), ('u.', 1)",
        "INSERT INTO part VALUES (1), (2)",
    )
    match = Match("prefix", "user", lambda column, dialect: func.substr(column, 3))
    join = Join(("thread",), "item", ("thread",), exclusive=True)
    tables = (TablePlan("item", "delete", (match,)), TablePlan("part", "delete", joins=(join,)))
    with closing(CodeStore(database.url, Plan(tables, is_complete=False))) as store:
        store.check()
        assert erase(store, ("ana", TypedId("user", "ana"))) == {
            "ana": {"item deleted": 1, "part deleted": 1}
        }
    assert database.run_sql("SELECT thread FROM part") == [(2,)]
    assert sorted(database.run_sql("SELECT prefix FROM item")) == [("u.",), ("u.bo",)]


@pytest.mark.parametrize("is_blob", [False, True])
def test_json_members_in_text_and_blob_columns_are_matched_and_masked(database, tmp_path, is_blob):
    documents = [json.dumps({"user": user, "name": "Zoë", "n": 1}) for user in (ANA.upper(), BO)]
    values = [
        format_bytes(database, text.encode())
        if is_blob
        else "'" + text.replace("\\u00eb", "ë") + "'"
        for text in documents
    ]
    plan = """
        [tables.log]
        match = { data.user = "email" }
        action = "mask"
        set = { data.user = "{random}" }
        set_null = ["data.name"]
    """
    schema = [f"CREATE TABLE log (data {BLOB_TYPES[database.dialect] if is_blob else 'text'})"]
    schema += [f"INSERT INTO log VALUES ({value})" for value in (*values, "NULL")]
    with closing(create_store(database, tmp_path, plan, schema)) as store:
        store.check()
        assert erase(store, ANA) == {ANA: {"log masked": 1}}
    rows = [data for (data,) in database.run_sql("SELECT data FROM log") if data]
    assert {type(data) for data in rows} == {bytes if is_blob else str}
    masked, kept = sorted(map(json.loads, rows), key=len)
    assert (masked.pop("user")[:6], masked, kept) == ("efface", {"n": 1}, json.loads(documents[1]))


def test_uuid_binary_and_date_keys_and_typed_masks(database, tmp_path):
    ana_id, bo_id = uuid.uuid4(), uuid.uuid4()
    blob_type = "binary(16)" if database.dialect == "mysql" else BLOB_TYPES[database.dialect]
    tokens = [format_bytes(database, id.bytes) for id in (ana_id, bo_id)]
    plan = """
        [tables.users]
        match = { id = "uuid" }
        action = "mask"
        set = { id = "{random}", born = 1900-01-01, score = 0, is_active = false, extra = "{}" }
        keep = ["token", "joined"]
        [tables.visit]
        join = { token = "users.token", joined = "users.joined" }
        action = "delete"
    """
    schema = f"""
        CREATE TABLE users (id uuid PRIMARY KEY, token {blob_type}, joined date, born date,
            score decimal(5, 2), is_active boolean, extra json);
        CREATE TABLE visit (token {blob_type}, joined date);
        INSERT INTO users VALUES
            ('{ana_id}', {tokens[0]}, '2020-02-02', '1990-03-03', 1.5, true, '[1]'),
            ('{bo_id}', {tokens[1]}, '2020-02-02', '1991-04-04', 2.5, true, '[2]');
        INSERT INTO visit SELECT token, joined FROM users
    """
    with closing(create_store(database, tmp_path, plan, schema)) as store:
        store.check()
        ana = ("ana", TypedId("uuid", str(ana_id)))
        assert len(list(store.export_people(create_people(ana)))) == 2
        assert erase(store, ana) == {"ana": {"users masked": 1, "visit deleted": 1}}
        assert [id.value for page in store.iter_typed_ids() for id in page] == [str(bo_id)]
    assert database.run_sql("SELECT token FROM visit") == [(bo_id.bytes,)]
    rows = database.run_sql("SELECT born, score FROM users ORDER BY born")
    assert [(str(born), score) for born, score in rows] == [("1900-01-01", 0), ("1991-04-04", 2.5)]


def test_a_cascade_into_another_mysql_database_is_drift_until_planned(mariadb_database, tmp_path):
    [(name,)] = mariadb_database.run_sql("SELECT database()")
    plan = '[tables.users]\nmatch = { email = "email" }\naction = "delete"\n'
    schema = f"""
        CREATE TABLE users (id integer PRIMARY KEY, email varchar(80) CHARACTER SET latin1);
        CREATE DATABASE {name}x;
        CREATE TABLE {name}x.note (author integer,
            FOREIGN KEY (author) REFERENCES {name}.users (id) ON DELETE CASCADE);
        INSERT INTO users VALUES (1, '{ANA}'), (2, '{BO}');
        INSERT INTO {name}x.note VALUES (1), (2)
    """
    with closing(create_store(mariadb_database, tmp_path, plan, schema)) as store:
        assert (store.check_plan()[0].table, store.check_plan()[0].kind) == (
            f"{name}x.note",
            "drift",
        )
    plan += f'[tables."{name}x.note"]\njoin = {{ author = "users.id" }}\naction = "delete"'
    with closing(create_store(mariadb_database, tmp_path, plan)) as store:
        outcomes = erase(store, ANA, "李@example.com")
    assert outcomes == {ANA: {"users deleted": 1, f"{name}x.note deleted": 1}}
    assert mariadb_database.run_sql(f"SELECT * FROM {name}x.note") == [(2,)]
