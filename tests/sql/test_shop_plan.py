"""One shop schema and plan, on PostgreSQL, MariaDB and SQLite."""
# ruff: noqa: F811

import json
import multiprocessing
import os
import signal
from contextlib import closing

import pytest
from sql_helpers import (
    ANA,
    BO,
    CY,
    SHOP_PLAN,
    SHOP_SCHEMA,
    create_people,
    create_store,
    dump_tables,
    erase,
    summarise,
)
from sql_servers import database  # noqa: F401

from efface_stores.people import TypedId
from efface_stores.protocol import StoreError
from efface_stores.sql.database import Session
from efface_stores.sql.store import SqlStore

ANA_COUNTS = {
    "customer masked": 1,
    "address masked": 1,
    "cart deleted": 2,
    "cart_line deleted": 3,
    "invoice retained": 2,
    "newsletter deleted": 2,
    "event masked": 1,
}
ANA_IDS = (TypedId("email", ANA), TypedId("customer_id", "1"))


@pytest.fixture
def shop(database, tmp_path):
    with closing(create_store(database, tmp_path, SHOP_PLAN, SHOP_SCHEMA)) as store:
        yield store


def test_a_person_is_deleted_masked_and_retained_and_nobody_else_changes(database, shop):
    before = dump_tables(database, shop)
    assert erase(shop, "anna@example.com", ("employee", TypedId("employee_id", "1"))) == {}
    assert summarise(shop.preview_people(create_people(ANA))) == {ANA: ANA_COUNTS}
    assert dump_tables(database, shop) == before

    [counts] = shop.erase_people(create_people(ANA)).values()
    assert summarise({ANA: counts}) == {ANA: ANA_COUNTS}
    assert {count.table: count.reason for count in counts if count.reason} == {"invoice": "TAX-LAW"}
    after = dump_tables(database, shop)
    (_, email, *other_values), (_, payload) = after["customer"][0], after["event"][0]
    assert (email.endswith("@erased.invalid"), other_values) == (True, ["erased", None, 1])
    payload = json.loads(payload) if isinstance(payload, str) else payload
    assert payload == {"user": {"id": 1}, "name": "erased", "page": "a"}
    assert after == before | {
        "customer": [after["customer"][0], *before["customer"][1:]],
        "event": [after["event"][0], *before["event"][1:]],
        "address": [(1, "erased", None), before["address"][1]],
        "cart": [(2, 1)],
        "cart_line": [(2, 1, 1)],
        "newsletter": [(BO,)],
    }
    assert erase(shop, ANA) == {}
    assert erase(shop, (ANA, *ANA_IDS)) == {ANA: {"invoice retained": 2}}
    assert dump_tables(database, shop) == after


def test_a_shared_address_stays_until_its_last_resident_is_erased(database, shop):
    assert erase(shop, BO)[BO]["address shared"] == 1
    assert database.run_sql("SELECT street FROM address WHERE id = 2") == [("2 Oak Row",)]
    assert erase(shop, CY) == {CY: {"customer masked": 1, "address masked": 1}}
    assert database.run_sql("SELECT street FROM address ORDER BY id") == [
        ("1 Elm Row",),
        ("erased",),
    ]


def test_any_id_resolves_to_the_others_and_exports_the_same_rows(shop):
    for typed_id in ANA_IDS:
        people = create_people((ANA, typed_id), "nobody@example.com")
        assert shop.resolve_people(people) == {ANA: frozenset(ANA_IDS)}
        entries = list(shop.export_people(people))
        assert len(entries) == sum(ANA_COUNTS.values())
        invoices = [entry.data for entry in entries if entry.table == "invoice"]
        assert sorted(invoice["total"] for invoice in invoices) == [10, 20]


def test_a_hold_on_an_emitted_id_keeps_only_that_person(database, shop):
    outcomes = erase(shop, ANA, BO, held=[TypedId("customer_id", "1")])
    assert "legal hold" in outcomes[ANA]
    assert database.run_sql("SELECT name FROM customer ORDER BY id") == [
        ("Ana",),
        ("erased",),
        ("Cy",),
    ]


def test_ids_are_listed_only_while_an_erasure_would_change_something(database, shop):
    def list_ids():
        return {typed_id.value for page in shop.iter_typed_ids() for typed_id in page}

    assert {"Ana@Example.com", "1"} < list_ids()
    erase(shop, ANA)
    assert list_ids() == {BO, CY, "2", "3"}
    database.run_sql("INSERT INTO cart VALUES (1, 9)")  # A restore of one table.
    assert list_ids() == {BO, CY, "1", "2", "3"}
    assert erase(shop, (ANA, ANA_IDS[1]))[ANA]["cart deleted"] == 1


def test_drift_keeps_requests_open_only_if_it_is_reachable(database, shop):
    shop.check()
    database.run_sql("CREATE TABLE country (code varchar(2))")
    with pytest.raises(StoreError, match="country is not in the plan"):
        shop.check()
    assert erase(shop, ANA) == {ANA: ANA_COUNTS}
    database.run_sql(
        "CREATE TABLE review (author integer, FOREIGN KEY (author) REFERENCES customer (id))"
    )
    with pytest.raises(StoreError, match="review is not in the plan"):
        erase(shop, BO)
    database.run_sql("DROP TABLE review", "ALTER TABLE customer ADD COLUMN birthday date")
    with pytest.raises(StoreError, match=r"customer\.birthday is not in the plan"):
        erase(shop, BO)
    assert database.run_sql("SELECT name FROM customer WHERE id = 2") == [("Bo",)]


def test_the_suggested_indexes_remove_their_warnings_and_keep_the_result(database, shop):
    findings = shop.check_plan()
    assert {(finding.severity, finding.kind) for finding in findings} == {("warning", "index")}
    for finding in findings:
        database.run_sql(*filter(None, finding.statement.split(";")))
    assert shop.check_plan() == []
    assert erase(shop, ANA) == {ANA: ANA_COUNTS}


def erase_and_die(url, plan_path, is_committed):
    commit = Session.commit

    def die(session):
        if is_committed:
            commit(session)
        os.kill(os.getpid(), signal.SIGKILL)

    Session.commit = die
    erase(SqlStore(url, plan_path), (ANA, *ANA_IDS))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_before_or_after_the_commit_is_finished_by_a_repeat(database, shop):
    before = dump_tables(database, shop)
    shop.close()
    for is_committed in (False, True):
        process = multiprocessing.get_context("fork").Process(
            target=erase_and_die, args=(shop.url, shop.plan, is_committed)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (dump_tables(database, shop) == before) != is_committed
    assert erase(shop, (ANA, *ANA_IDS)) == {ANA: {"invoice retained": 2}}
    assert database.run_sql("SELECT email FROM newsletter") == [(BO,)]
