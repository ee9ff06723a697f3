"""Audits, reapplied forgets and exports, for a SQL database that emits ids to a Redis cache."""

import shutil
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from application import make_email_address
from harness import QUICK_EMBEDDER, Stack

import efface

SCHEMA = """
    CREATE TABLE customer (id INTEGER PRIMARY KEY, email TEXT NOT NULL, name TEXT NOT NULL);
    CREATE TABLE payment (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL, amount INTEGER);
"""
PLAN = """
[tables.customer]
match = { email = "email" }
emit = { id = "customer_id" }
action = "mask"
set = { name = "erased", email = "{random}@erased.invalid" }
keep = ["id"]

[tables.payment]
join = { customer_id = "customer.id" }
action = "retain"
reason = "TAX-LAW"
"""
STORE_SETTINGS = """
subject_id_type = "customer_id"

[stores.shop]
type = "sql"
url = "sqlite:///{home}/shop.db"
plan = "plan.toml"

[stores.carts]
type = "redis"
by = "subject"
id_type = "customer_id"
url = "{app.redis_url}"
keys = ["planned:cart:{{id}}"]
persist = false
"""
CUSTOMER_IDS = count(1)


class Shop:
    """The application: its database, its cache, and a client of its Efface."""

    def __init__(self, stack, cache, memory):
        self.path, self.cache, self.memory = stack.home / "shop.db", cache, memory

    def run_sql(self, query, *arguments):
        with closing(sqlite3.connect(self.path, timeout=30)) as connection, connection:
            return connection.execute(query, arguments).fetchall()

    def add_customer(self, id=None, email=None):
        """Insert a customer with a payment and a cart, replacing any who has the `id`."""
        id, email = id or next(CUSTOMER_IDS), email or make_email_address()
        self.run_sql("REPLACE INTO customer VALUES (?, ?, 'Name')", id, email)
        self.run_sql("REPLACE INTO payment VALUES (?, ?, 10)", id, id)
        self.add_cart(id)
        return id, email

    def add_cart(self, id):
        self.cache.set(f"planned:cart:{id}", f"cart of {id}")

    def list_customers(self):
        return set(self.run_sql("SELECT id, email FROM customer WHERE name <> 'erased'"))

    def list_carts(self):
        return {int(key.split(b":")[2]) for key in self.cache.keys("planned:cart:*")}

    def get_findings(self):
        return {(item.store, item.kind): item.count for item in self.memory.audit().findings}

    def count_people(self, store):
        preview = self.memory.preview_reapply(store)
        return preview.people, preview.unverified, preview.reused


@pytest.fixture(scope="module")
def plan_stack(tmp_path_factory, app):
    home = tmp_path_factory.mktemp("planned")
    (home / "plan.toml").write_text(PLAN)
    with closing(sqlite3.connect(home / "shop.db")) as connection:
        connection.executescript(SCHEMA)
    stack = Stack(home, QUICK_EMBEDDER + STORE_SETTINGS.format(home=home, app=app)).start()
    yield stack
    stack.stop()


@pytest.fixture
def shop(plan_stack, app):
    with plan_stack.connect() as memory:
        yield (application := Shop(plan_stack, app.cache, memory))
    application.run_sql("DELETE FROM customer")
    application.run_sql("DELETE FROM payment")
    for key in app.cache.keys("planned:*"):
        app.cache.delete(key)


def test_people_are_erased_again_after_a_restore_of_the_database(shop, tmp_path):
    ana, ben, cy = (shop.add_customer() for _ in range(3))
    shutil.copy(shop.path, tmp_path / "backup")
    for _, email in (ana, ben):
        shop.memory.forget_subject(email, wait="scrubbed")
    assert shop.get_findings() == {}  # Masked and retained rows are no finding.

    with (
        closing(sqlite3.connect(tmp_path / "backup")) as backup,
        closing(sqlite3.connect(shop.path, timeout=30)) as database,
    ):
        backup.backup(database)
    shop.add_cart(ana[0])
    shop.memory.reinstate(subject=ben[1], reason="SIGNUP")
    assert shop.get_findings() == {
        ("shop", "forgotten_people"): 1,
        ("carts", "forgotten_people"): 1,
    }
    assert len(shop.memory.reapply("shop", wait="scrubbed").requests) == 1
    assert (shop.list_customers(), shop.list_carts()) == ({ben, cy}, {cy[0]})
    assert shop.run_sql("SELECT count(*) FROM payment") == [(3,)]
    assert shop.get_findings() == {}


def test_a_reused_integer_id_is_no_finding_and_is_never_erased(shop):
    id, email = shop.add_customer()
    shop.memory.forget_subject(email)
    newcomer = shop.add_customer(id)
    shop.add_customer(email=email)
    assert shop.count_people("carts") == (0, 0, 1)
    assert shop.count_people("shop") == (1, 0, 1)
    for store in ("shop", "carts"):
        shop.memory.reapply(store, include_unverified=True)
    assert (shop.list_customers(), shop.list_carts()) == ({newcomer}, {id})
    assert shop.get_findings() == {}


def test_a_person_who_was_forgotten_only_by_an_integer_is_unverified(shop):
    ana, ben = shop.add_customer(), shop.add_customer()
    shop.memory.forget_subject(str(ana[0]))
    shop.add_customer(*ana)
    assert shop.memory.reapply("shop") == efface.ReapplyResult("shop", [], 1, 0)
    assert shop.get_findings()["shop", "forgotten_people"] == 1
    shop.memory.reapply("shop", include_unverified=True)
    assert (shop.list_customers(), shop.list_carts()) == ({ben}, {ben[0]})


def test_an_emitted_id_follows_the_hold_and_reinstatement_of_its_source(shop):
    (id, email), ben = shop.add_customer(), shop.add_customer()
    shop.memory.forget_subject(email)
    shop.add_cart(id)
    shop.memory.hold(email, reason="LIT-1")
    assert shop.count_people("carts") == (0, 0, 0)
    shop.memory.release(email, reason="LIT-1")
    assert len(shop.memory.reapply("carts").requests) == 1
    assert shop.list_carts() == {ben[0]}
    shop.memory.reinstate(subject=email, reason="SIGNUP")
    shop.add_cart(id)
    assert shop.count_people("carts") == (0, 0, 0)


def test_a_new_table_is_a_finding(shop):
    shop.run_sql("CREATE TABLE review (customer_id INTEGER REFERENCES customer)")
    try:
        assert shop.get_findings() == {("shop", "drift"): 1}
    finally:
        shop.run_sql("DROP TABLE review")


def test_an_export_by_address_follows_the_emitted_id(shop):
    (id, email), (other_id, _) = shop.add_customer(), shop.add_customer()
    for owner in (id, other_id):
        shop.memory.write(f"user:{owner}", "note", f"note of {owner}")
    document = shop.memory.export(email)
    assert {entry["table"]: entry["data"] for entry in document["entries"]} == {
        "customer": {"id": id, "email": email, "name": "Name"},
        "payment": {"id": id, "customer_id": id, "amount": 10},
        None: {"key": f"planned:cart:{id}", "type": "string", "value": f"cart of {id}"},
    }
    assert len(document["entries"]) == 3
    assert [record["value"] for record in document["records"]] == [f"note of {id}"]
    assert (document["aliases"], document["complete"]) == ([str(id)], True)


def test_an_export_lists_the_stores_that_depend_on_a_failed_one(shop):
    _, email = shop.add_customer()
    moved_path = shop.path.rename(shop.path.with_suffix(".moved"))
    try:
        document = shop.memory.export(email)
    finally:
        moved_path.rename(shop.path)
    assert [item["store"] for item in document["incomplete_stores"]] == ["carts", "shop"]
    assert not document["complete"]
