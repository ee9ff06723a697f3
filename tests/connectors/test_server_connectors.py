"""Behaviour specific to Postgres, Redis and webhooks."""

import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest
from application import SECRET, select_subjects

from efface import Deferred, Selection, StoreError
from efface_stores.connectors.postgres_table import PostgresTable
from efface_stores.connectors.redis_keys import RedisKeys
from efface_stores.connectors.webhook import Webhook
from efface_workers.instances.store_config import StoreConfig

ANA = "ana@example.com"


@pytest.fixture
def connect_table(app):
    """A function that runs `setup` in an empty schema and returns a connector to a table."""
    app.run_sql("DROP SCHEMA IF EXISTS public CASCADE; CREATE SCHEMA public")
    with ExitStack() as exit_stack:

        def connect(setup, table="t", column="id", url=app.postgres.url, **settings):
            app.run_sql(setup)
            return exit_stack.enter_context(closing(PostgresTable(url, table, column, **settings)))

        yield connect


def test_names_of_schemas_tables_and_columns_are_quoted(app, connect_table):
    connector = connect_table(
        """
        CREATE TABLE t (id text); INSERT INTO t VALUES ('ana');
        CREATE SCHEMA "s.1"; CREATE TABLE "s.1"."t""; DROP TABLE t; --" (
            "%s {id} $1" text, "a"" = 1, ""b" text, kept text);
        INSERT INTO "s.1"."t""; DROP TABLE t; --" VALUES ('ana', 'x', 'y'), ('ben', 'x', 'y')
        """,
        *('t"; DROP TABLE t; --', "%s {id} $1"),
        schema="s.1",
        set_null=['a" = 1, "b'],
        scrub=True,
    )
    connector.check()
    assert connector.purge(select_subjects("ana")) == {"ana": 1}
    assert [
        step for step in connector.remove_bytes(again=False) if step and not step.blocking
    ] == []
    remaining_rows = app.run_sql('SELECT * FROM "s.1"."t""; DROP TABLE t; --" ORDER BY 1')
    assert remaining_rows == [("ana", None, "y"), ("ben", "x", "y")]
    assert connector.purge(select_subjects("ana")) == {}
    assert app.run_sql("SELECT * FROM t") == [("ana",)]


def test_a_uuid_column_matches_with_or_without_hyphens_and_ignores_other_ids(app, connect_table):
    ana_id, bo_id, cy_id = uuid.uuid4(), uuid.uuid4(), uuid.uuid4()
    users = connect_table(
        f"CREATE TABLE t (id uuid); INSERT INTO t VALUES ('{ana_id}'), ('{bo_id}'), ('{cy_id}')"
    )
    assert users.purge(select_subjects(str(ana_id), bo_id.hex, ANA)) == {
        str(ana_id): 1,
        bo_id.hex: 1,
    }
    assert app.run_sql("SELECT * FROM t") == [(cy_id,)]


def test_a_reference_without_hyphens_reaches_its_row_in_a_uuid_column(app, connect_table):
    target_id, kept_id = uuid.uuid4(), uuid.uuid4()
    files = connect_table(
        f"CREATE TABLE t (id uuid); INSERT INTO t VALUES ('{target_id.hex}'), ('{kept_id.hex}')"
    )
    assert files.purge(Selection(frozenset([target_id.hex]))) == {target_id.hex: 1}
    assert app.run_sql("SELECT * FROM t") == [(kept_id,)]


@pytest.mark.parametrize(
    "kind", ["citext", "char(20)", "varchar(20)", "handle", "text COLLATE blind"]
)
def test_other_text_types_follow_effaces_rules_and_not_their_own(app, connect_table, kind):
    users = connect_table(f"""
        CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE EXTENSION citext; CREATE DOMAIN handle AS citext; CREATE TABLE t (id {kind});
        INSERT INTO t VALUES ('bob'), ('Bob'), ('ANA@example.com'), (NULL), ('')
    """)
    assert users.purge(select_subjects("bob", ANA)) == {"bob": 1, ANA: 1}
    assert app.run_sql("SELECT id::text FROM t ORDER BY 1") == [("",), ("Bob",), (None,)]


@pytest.mark.parametrize(
    ("obstacle", "settings", "cause"),
    [
        (
            "CREATE TABLE o (id text REFERENCES t DEFERRABLE INITIALLY DEFERRED);"
            f"INSERT INTO o VALUES ('{ANA}')",
            {},
            "foreign key o_id_fkey of o",
        ),
        (
            "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
            "CREATE TRIGGER keep BEFORE DELETE ON t FOR EACH ROW"
            f" WHEN (old.id = '{ANA}') EXECUTE FUNCTION keep()",
            {},
            "rows are still there",
        ),
        (
            f"ALTER TABLE t ADD CONSTRAINT named CHECK (id <> '{ANA}' OR name IS NOT NULL)",
            {"set_null": ["name"]},
            "refuses the change: named",
        ),
    ],
)
def test_an_undeletable_row_fails_only_its_own_id(connect_table, obstacle, settings, cause):
    users = connect_table(
        "CREATE TABLE t (id text PRIMARY KEY, name text DEFAULT 'x');"
        f"INSERT INTO t VALUES ('{ANA}'), ('ben'), ('cy'); {obstacle}",
        **settings,
    )
    purged = users.purge(select_subjects(ANA, "ben", "cy"))
    assert (purged["ben"], purged["cy"]) == (1, 1)
    assert isinstance(purged[ANA], StoreError)
    assert cause in str(purged[ANA])
    assert ANA not in str(purged[ANA])


def test_rows_that_a_policy_hides_are_not_reported_as_absent(app, connect_table):
    users = connect_table(
        f"""
        CREATE TABLE t (id text); INSERT INTO t VALUES ('{ANA}');
        CREATE ROLE clerk LOGIN; GRANT USAGE ON SCHEMA public TO clerk; GRANT ALL ON t TO clerk;
        ALTER TABLE t ENABLE ROW LEVEL SECURITY
        """,
        url=app.postgres.url.replace("efface@", "clerk@"),
    )
    with pytest.raises(StoreError, match="row security"):
        users.purge(select_subjects(ANA))


@pytest.mark.parametrize(
    ("setup", "settings", "cause"),
    [
        ("CREATE TABLE other (id text)", {}, "no such table"),
        ("CREATE TABLE t (other text)", {}, "no such column"),
        ("CREATE TABLE t (id text)", {"set_null": ["other"]}, "no such column"),
        ("CREATE TABLE t (id jsonb)", {}, "of type jsonb"),
        ("CREATE TABLE t (id text) PARTITION BY HASH (id)", {"scrub": True}, "plain table"),
    ],
)
def test_a_check_names_what_is_wrong_with_a_table(connect_table, setup, settings, cause):
    with pytest.raises(StoreError, match=cause):
        connect_table(setup, **settings).check()


def test_a_check_fails_on_a_read_only_server(app, connect_table):
    url = f"{app.postgres.url}&options=-cdefault_transaction_read_only%3Don"
    with pytest.raises(StoreError, match="read-only"):
        connect_table("CREATE TABLE t (id integer)", url=url).check()


def test_a_scrub_obstacle_is_reported_without_failing_the_check(app, connect_table):
    users = connect_table(
        "CREATE TABLE t (id text); CREATE ROLE plain LOGIN; ALTER TABLE t OWNER TO plain;"
        "GRANT USAGE ON SCHEMA public TO plain",
        url=app.postgres.url.replace("efface@", "plain@"),
        scrub=True,
    )
    users.check()
    assert any("GRANT pg_checkpoint" in residue.text for residue in users.find_scrub_obstacles())


def test_a_table_states_whether_it_deletes_or_masks(connect_table):
    assert connect_table("CREATE TABLE t (id text, name text)").method == "deleted"
    assert connect_table("SELECT", set_null=["name"]).method == "masked"


def test_normalised_ids_are_looked_up_in_every_spelling(app, cache, connect_table):
    target_id, kept_id = uuid.uuid4(), uuid.uuid4()
    stored = [target_id.hex, str(target_id), "bo@xn--bcher-kva.example", kept_id.hex]
    users = connect_table("CREATE TABLE t (id text)")
    app.run_sql("INSERT INTO t SELECT unnest(%s::text[])", stored)
    cache.mset({f"u:{id}": 1 for id in stored})
    store_config = StoreConfig("users", "postgres", "subject", "default", True, Path(), {})
    selection = store_config.create_selection(frozenset([str(target_id), "bo@bücher.example"]), {})
    for connector in (users, RedisKeys(app.redis_url, ["u:{id}"])):
        assert connector.purge(selection) == {str(target_id): 2, "bo@bücher.example": 1}
    assert (app.run_sql("SELECT * FROM t"), list_keys(cache)) == (
        [(kept_id.hex,)],
        [f"u:{kept_id.hex}"],
    )


def test_two_spellings_of_one_subject_share_their_result():
    target_id = uuid.uuid4()
    selection, error = (
        select_subjects(str(target_id), target_id.hex, "ben", "cy"),
        StoreError("it stays"),
    )
    merged = selection.merge_spellings({str(target_id): 1, target_id.hex: 2, "ben": 1})
    assert merged == {str(target_id): 3, target_id.hex: 3, "ben": 1}
    for purged in ({target_id.hex: error}, {target_id.hex: error, str(target_id): 1}):
        assert selection.merge_spellings(purged) == {str(target_id): error, target_id.hex: error}


def test_a_scrub_waits_for_a_transaction_that_can_still_see_the_rows(app, connect_table):
    users = connect_table("CREATE TABLE t (id text); INSERT INTO t VALUES ('ana')", scrub=True)
    with psycopg.connect(app.postgres.url) as older_transaction:
        older_transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        users.purge(select_subjects("ana"))
        steps = iter(users.remove_bytes(again=False))
        assert "older transaction" in next(filter(None, steps)).text
    assert [step for step in steps if step and not step.blocking] == []


@pytest.fixture
def cache(app):
    app.cache.flushall()
    return app.cache


def list_keys(cache):
    return sorted(key.decode(errors="replace") for key in cache.scan_iter())


@pytest.mark.parametrize("select", [select_subjects, lambda *ids: Selection(frozenset(ids))])
@pytest.mark.parametrize("pattern", ["u:{id}", "u:{id}:*", "*:{id}:**", "u[1]?:{id}"])
def test_an_id_with_glob_characters_matches_only_itself(app, cache, pattern, select):
    def build_key(id):
        return pattern.replace("**", "a:b").replace("*", "a").replace("{id}", id)

    glob_ids, plain_ids = ["a*", "[ab]", "a?", "a[", "\\a"], ["a", "b", "ab", "a*b"]
    cache.mset(dict.fromkeys([*map(build_key, glob_ids + plain_ids), "u1x:a*"], 1))
    assert RedisKeys(app.redis_url, [pattern]).purge(select(*glob_ids)) == dict.fromkeys(
        glob_ids, 1
    )
    assert list_keys(cache) == sorted([*map(build_key, plain_ids), "u1x:a*"])


def test_keys_of_every_type_and_pattern_are_purged_and_binary_keys_are_kept(app, cache):
    cache.hset("profile:ANA@example.com", "name", "Ana")
    cache.zadd(f"cart:{ANA}:web", {"teapot": 1})
    cache.set(b"profile:\xff", 1)
    patterns = ["profile:{id}", "cart:{id}:*", "*:{id}"]
    connector = RedisKeys(f"{app.redis_url}?decode_responses=True", patterns)
    assert connector.purge(select_subjects(ANA)) == {ANA: 2}
    assert cache.keys() == [b"profile:\xff"]


def test_a_key_that_may_be_someone_elses_is_neither_purged_nor_skipped(app, cache):
    cache.mset({"cart:org:7:web": 1, "cart:org:web": 1})
    ambiguous_connector = RedisKeys(app.redis_url, ["cart:{id}:*"])
    assert "more segments" in str(ambiguous_connector.purge(select_subjects("org"))["org"])
    assert "shorter one" in str(ambiguous_connector.purge(select_subjects("org:7"))["org:7"])
    assert list_keys(cache) == ["cart:org:7:web"]
    exact_connector = RedisKeys(app.redis_url, ["cart:{id}:*"], ids_hold_separator=True)
    assert exact_connector.purge(select_subjects("org")) == {}
    assert exact_connector.purge(select_subjects("org:7")) == {"org:7": 1}


def test_an_id_cannot_match_someone_elses_longer_key(app, cache):
    cache.mset({"u:ana:cart": 1, "u:org:7": 1})
    connector = RedisKeys(app.redis_url, ["u:{id}", "u:{id}:cart"])
    purged = connector.purge(Selection(frozenset(["ana:cart", "ben:cart", "org:7"])))
    assert "shorter one" in str(purged.pop("ana:cart"))
    assert (purged, list_keys(cache)) == ({"org:7": 1}, ["u:ana:cart"])


@pytest.mark.parametrize("select", [select_subjects, lambda *ids: Selection(frozenset(ids))])
@pytest.mark.parametrize(
    ("patterns", "key", "longer_id"),
    [
        (["cart_{id}", "cart_items_{id}"], "cart_items_bo", "items_bo"),
        (["cart:{id}", "cart:items:{id}"], "cart:items:bo", "items:bo"),
        (["u-{id}", "u-{id}.cart"], "u-bo.cart", "bo.cart"),
    ],
)
def test_overlapping_patterns_never_give_a_key_to_the_longer_id(
    app, cache, select, patterns, key, longer_id
):
    cache.set(key, 1)
    connector = RedisKeys(app.redis_url, patterns)
    assert "shorter one" in str(connector.purge(select(longer_id))[longer_id])
    assert list_keys(cache) == [key]
    assert connector.purge(select("bo")) == {"bo": 1}


def test_a_key_of_two_people_stays_while_the_other_is_held(app, cache):
    cache.mset({"chat:ana:bo": 1, "chat:cy:ana": 1, "chat:bo:cy": 1})
    connector = RedisKeys(app.redis_url, ["chat:{id}:*", "chat:*:{id}"])
    selection = replace(select_subjects("ana"), find_held={"bo"}.intersection)
    assert "legal hold" in str(connector.purge(selection)["ana"])
    assert list_keys(cache) == ["chat:ana:bo", "chat:bo:cy"]
    assert connector.purge(select_subjects("ana")) == {"ana": 1}
    assert list_keys(cache) == ["chat:bo:cy"]


def test_keys_that_are_recreated_during_the_purge_are_not_acked(app, cache, monkeypatch):
    cache.set("u:ana", 1)
    connector = RedisKeys(app.redis_url, ["u:{id}"])
    unlink = connector._unlink
    monkeypatch.setattr(
        connector, "_unlink", lambda key_names: (unlink(key_names), cache.set("u:ana", 2))[0]
    )
    with pytest.raises(StoreError, match="there again"):
        connector.purge(select_subjects("ana"))


def test_a_redis_that_is_down_is_an_error_even_for_an_empty_selection(tmp_path):
    with pytest.raises(StoreError, match="cannot be reached"):
        RedisKeys(f"unix://{tmp_path}/none.sock", ["u:{id}"]).purge(select_subjects())


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((200, {"removed": {ANA: 1}, "remaining": {ANA: 1}}), "entries remain"),
        ((200, {"removed": {ANA: 1}, "remaining": {}}), "did not say what remains"),
    ],
)
def test_a_webhook_must_read_back(processor, response, cause):
    processor.handle_purge = lambda ids: response
    assert cause in str(Webhook(processor.url, SECRET).purge(select_subjects(ANA))[ANA])


@pytest.mark.parametrize(
    ("response", "error", "cause"),
    [
        ((200, {"ok": True}), StoreError, "must answer"),
        ((200, {"remaining": {ANA: -1}}), StoreError, "must answer"),
        ((500, {"failed": ANA}), StoreError, "answered 500$"),
        ((202, {}), Deferred, "yet to confirm"),
    ],
)
def test_a_bare_success_is_not_an_ack(processor, response, error, cause):
    processor.handle_purge = lambda ids: response
    with pytest.raises(error, match=cause):
        Webhook(processor.url, SECRET).purge(select_subjects(ANA))


def test_the_receiver_rejects_a_wrong_secret_and_a_preview_sends_nothing(processor):
    with pytest.raises(StoreError, match="401"):
        Webhook(processor.url, "whsec_" + "A" * 44).check()
    assert Webhook(processor.url, SECRET).count(select_subjects(ANA)) is None
    assert processor.calls == []
