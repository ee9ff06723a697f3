"""Typed and emitted ids through real workers: holds, kills, reused ids and restores."""

import itertools
import sqlite3
from contextlib import closing, contextmanager
from typing import NamedTuple

import pytest
from application import make_email_address
from backup_helpers import dump_database, restore_database
from harness import QUICK_EMBEDDER, Stack, make_canary, wait_until

import efface
from efface import TableRows
from efface.documents.statement import build_statement

SETTINGS = """
subject_id_type = "customer_id"

[stores.shop]
type = "people_stores:PeopleTable"
by = "subject"
path = "{directory}/shop.db"
hook = "shop"

[stores.newsletter]
type = "people_stores:PeopleTable"
by = "subject"
path = "{directory}/shop.db"
hook = "newsletter"
table = "reader"
emits = false

[stores.cache]
type = "people_stores:IdTable"
by = "subject"
id_type = "customer_id"
path = "{directory}/cache.db"
hook = "cache"

[stores.buyers]
type = "people_stores:IdTable"
tenant = "firm"
new_tenant = true
by = "subject"
id_type = "customer_id"
path = "{directory}/cache.db"
hook = "buyers"
table = "buyer"

[stores.staff]
type = "people_stores:IdTable"
tenant = "firm"
new_tenant = true
by = "subject"
id_type = "employee_id"
path = "{directory}/cache.db"
hook = "staff"
table = "employee"
"""
_ids = itertools.count(7_000_001)


class Customer(NamedTuple):
    id: str
    email: str
    scope: str


class Shop:
    def __init__(self, directory):
        self.directory = directory
        for table in ("customer", "reader"):
            self.run_sql("shop", f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, email, invoices)")
        self.run_sql("shop", "CREATE TABLE calls (store_count)")
        for table in ("cart", "buyer", "employee"):
            self.run_sql("cache", f"CREATE TABLE {table} (id INTEGER)")
        self.stack = Stack(
            directory / "home", QUICK_EMBEDDER + SETTINGS.format(directory=directory)
        )
        self.memory = self.stack.start().connect("default")

    def run_sql(self, database, query, *arguments):
        path = self.directory / f"{database}.db"
        with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
            return connection.execute(query, arguments).fetchall()

    def add_customer(self, invoices=0, id=None, with_records=True):
        customer = Customer(id or str(next(_ids)), make_email_address(), f"org:{make_canary()}")
        for table, count in (("customer", invoices), ("reader", 0)):
            self.run_sql("shop", f"INSERT INTO {table} VALUES (?, ?, ?)", *customer[:2], count)
        self.run_sql("cache", "INSERT INTO cart VALUES (?)", customer.id)
        for key in ("id", "email") if with_records else ():
            text = f"{customer.scope[4:]}{key}"
            self.memory.write(
                customer.scope,
                key,
                text,
                subjects=[getattr(customer, key)],
                ticket=self.memory.ticket(),
            )
        return customer

    def find_data(self, customer):
        """Return the tables and the decryptable records that have the customer."""
        tables = {
            table
            for table in ("customer", "reader")
            if self.run_sql("shop", f"SELECT 1 FROM {table} WHERE email = ?", customer.email)
        }
        if self.run_sql("cache", "SELECT 1 FROM cart WHERE id = ?", customer.id):
            tables.add("cart")
        keys = {f"{customer.scope[4:]}{key}": key for key in ("id", "email")}
        return tables | {keys[text] for text in self.stack.find_decryptable(*keys)}

    def wait_for_error(self, receipt, store, text):
        def get_error():
            acks = self.memory.receipt(receipt.id).stores
            return next(ack.error for ack in acks if ack.store == store) or ""

        wait_until(lambda: text in get_error())

    @contextmanager
    def set_hook(self, store, event="down"):
        """Arm a hook. The store is up again after the block."""
        (self.directory / f"{store}.{event}").touch()
        try:
            yield lambda: wait_until((self.directory / f"{store}.down").exists)
        finally:
            (self.directory / f"{store}.down").unlink()


ALL_DATA = {"customer", "reader", "cart", "id", "email"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("ids"))
    yield shop
    shop.memory.close()
    shop.stack.stop()


def get_ack(receipt, store):
    return next(ack for ack in receipt.stores if ack.store == store)


def test_a_forget_by_address_reaches_every_store_and_record_under_the_emitted_id(shop):
    ana, ben = shop.add_customer(invoices=3), shop.add_customer()
    tables = [TableRows("customer", "masked", 1), TableRows("invoice", "retained", 3, "TAX-LAW")]
    preview = shop.memory.preview(subject=ana.email)
    assert (preview.records, preview.connected["cache"].entries) == (2, 1)
    assert (preview.connected["shop"].entries, preview.connected["shop"].tables) == (1, tables)
    assert shop.find_data(ana) == ALL_DATA
    shop.run_sql("shop", "DELETE FROM calls")

    receipt = shop.memory.forget_subject(ana.email, wait="scrubbed")

    assert (shop.find_data(ana), shop.find_data(ben)) == (set(), ALL_DATA)
    assert not shop.stack.find_decryptable(ana.id, ana.email)
    assert not shop.stack.find_residue(ana.email, f"{ana.scope[4:]}id")
    assert (receipt.records, get_ack(receipt, "shop").tables) == (2, tables)
    assert receipt.not_scrubbed == {"shop": "masked", "newsletter": "deleted", "cache": "deleted"}
    assert shop.run_sql("shop", "SELECT * FROM calls") == [(2,)]
    assert shop.memory.lookup(subject=ana.id).receipt.id == receipt.id
    with pytest.raises(efface.EffaceError):
        shop.memory.write(f"user:{ana.id}", "note", "text")

    ticket = shop.memory.reinstate(subject=ana.email, reason="CONSENT")

    assert shop.memory.write(f"user:{ana.id}", "note", "text", ticket=ticket)


def test_a_mistyped_address_and_another_tenant_erase_nothing(shop):
    ana = shop.add_customer()
    assert shop.memory.forget_subject(f"x{ana.email}").matched_nothing
    with shop.stack.connect("other") as other:
        assert other.forget_subject(ana.email).matched_nothing
    assert shop.find_data(ana) == ALL_DATA


def test_an_alias_of_an_emitted_id_is_erased_and_resolved_too(shop):
    ana, second_account, ben = (shop.add_customer() for _ in range(3))
    shop.memory.link(ana.id, second_account.email)

    receipt = shop.memory.forget_subject(ana.email, wait="scrubbed")

    assert receipt.records == 4
    assert [*map(shop.find_data, (ana, second_account, ben))] == [set(), set(), ALL_DATA]


def test_a_repeat_spares_a_new_person_with_the_same_integer_id(shop):
    ana = shop.add_customer()
    first = shop.memory.forget_subject(ana.email)
    shop.memory.reinstate(subject=ana.id, reason="ID-REUSED")
    ben = shop.add_customer(id=ana.id)

    second = shop.memory.forget_subject(ana.email, wait="scrubbed")

    assert second.id != first.id
    assert shop.find_data(ben) == ALL_DATA
    assert not shop.memory.lookup(subject=ana.email).reinstated


def test_a_delayed_store_spares_an_id_that_was_reused_meanwhile(shop):
    ana = shop.add_customer()
    with shop.set_hook("cache"):
        receipt = shop.memory.forget_subject(ana.email, wait="fenced")
        wait_until(lambda: "shop" in shop.memory.receipt(receipt.id).cascaded)
        repeat = shop.memory.forget_subject(ana.email, wait="fenced")
        ben = shop.add_customer(id=ana.id, with_records=False)
        shop.wait_for_error(receipt, "cache", "may be someone else's")

    assert shop.find_data(ben) == {"customer", "reader", "cart"}
    assert "cache" in shop.memory.receipt(repeat.id).pending
    shop.memory.confirm("cache", receipt.id)
    shop.memory.receipt(repeat.id, "erased")


@pytest.mark.parametrize("store", ["shop", "cache"])
@pytest.mark.parametrize("event", ["before_commit", "after_commit"])
def test_a_killed_worker_finishes_right(shop, store, event):
    ana, ben = shop.add_customer(invoices=1), shop.add_customer()
    with shop.set_hook(store, event) as wait_for_kill:
        receipt = shop.memory.forget_subject(ana.email, wait="fenced")
        wait_for_kill()
        assert store in shop.memory.receipt(receipt.id).pending

    receipt = shop.memory.receipt(receipt.id, "scrubbed")

    assert (shop.find_data(ana), shop.find_data(ben)) == (set(), ALL_DATA)
    assert [get_ack(receipt, name).tables for name in ("shop", "newsletter")] == [
        [TableRows("customer", "masked", 1), TableRows("invoice", "retained", 1, "TAX-LAW")],
        [TableRows("reader", "deleted", 1)],
    ]
    cache = get_ack(receipt, "cache")
    is_count_lost = (store, event) == ("cache", "after_commit")
    assert (cache.outcome, cache.removed) == ("purged", 0 if is_count_lost else 1)
    assert not shop.stack.run_sql("SELECT FROM efface.purge_attempts")


def test_without_holds_a_down_emitter_delays_only_what_needs_its_ids(shop):
    ana = shop.add_customer()
    wait_until(lambda: len(shop.memory.search(ana.scope, f"{ana.scope[4:]}id", mode="keyword")))
    with shop.set_hook("shop"):
        receipt = shop.memory.forget_subject(ana.email, wait="fenced")
        pending = ["cache", "newsletter", "shop"]  # The newsletter shares its database.
        wait_until(lambda: shop.memory.receipt(receipt.id).pending == pending)
        shop.wait_for_error(receipt, "cache", "waits for the store shop")
        assert shop.memory.preview(subject=ana.email).connected["cache"].entries is None

    assert shop.memory.receipt(receipt.id, "scrubbed").records == 2
    assert shop.find_data(ana) == set()
    assert not shop.stack.find_residue(f"{ana.scope[4:]}id")


@pytest.mark.parametrize(("held", "forgotten"), [("id", "email"), ("email", "id")])
@pytest.mark.parametrize("is_down", [False, True])
def test_a_hold_on_one_id_protects_all(shop, held, forgotten, is_down):
    ana, ben, memory = shop.add_customer(), shop.add_customer(), shop.memory
    if is_down:
        with shop.set_hook("shop"):
            assert "is down" in memory.hold(getattr(ana, held), reason="CASE-1").unresolved
            receipt = memory.forget_subject(getattr(ana, forgotten), wait="fenced")
            shop.wait_for_error(receipt, "cache", "waits for the store shop")
    else:
        assert memory.hold(getattr(ana, held), reason="CASE-1").records == 2
        assert memory.preview(subject=getattr(ana, forgotten)).on_hold
        receipt = memory.forget_subject(getattr(ana, forgotten), wait="fenced")

    assert memory.receipt(receipt.id, "erased").status == "held"
    wait_until(lambda: not memory.receipt(receipt.id).pending)
    with pytest.raises(efface.MemoryNotFound):
        memory.read(ana.scope, "id")
    memory.forget_subject(ben.email, wait="scrubbed")
    assert (shop.find_data(ana), shop.find_data(ben)) == (ALL_DATA, set())

    release = memory.release(getattr(ana, held), reason="CASE-1", wait="fenced")

    if forgotten == "id":  # The shop does not emit addresses, which the newsletter needs.
        shop.wait_for_error(release, "newsletter", "finds people by email")
        memory.confirm("newsletter", release.id)
    memory.receipt(receipt.id, "scrubbed")
    assert shop.find_data(ana) == (set() if forgotten == "email" else {"reader", "email"})
    assert memory.holds() == []


def test_confirming_an_emitter_does_not_let_its_dependents_skip(shop):
    ana = shop.add_customer()
    with shop.set_hook("shop"):
        receipt = shop.memory.forget_subject(ana.email, wait="fenced")
        shop.memory.confirm("shop", receipt.id)
        shop.wait_for_error(receipt, "cache", "finds people by customer_id")

    shop.memory.confirm("cache", receipt.id)

    shop.memory.receipt(receipt.id, "scrubbed")
    assert shop.find_data(ana) == {"customer", "cart", "id"}


def test_customer_5_is_not_employee_5(shop):
    for table in ("buyer", "employee"):
        shop.run_sql("cache", f"INSERT INTO {table} VALUES (5), (6)")
    with shop.stack.connect("firm") as firm:
        firm.write("user:5", "note", "a customer")
        with pytest.raises(efface.InvalidInput, match="Did you mean employee_id"):
            firm.forget_subject("5", id_type="employe_id")
        with pytest.raises(efface.InvalidInput, match="form of the id_type email"):
            firm.forget_subjects(["5"], id_type="email")
        assert firm.preview(subject="5", id_type="employee_id").connected["staff"].entries == 1

        receipt = firm.forget_subject("5", id_type="employee_id", wait="scrubbed")

        assert (get_ack(receipt, "buyers").outcome, receipt.cascaded) == ("not_asked", ["staff"])
        assert "buyers" not in receipt.skipped
        claims = efface.verify(firm.certificate(receipt.id), firm.public_key())
        assert "No search was made in buyers" in " ".join(build_statement(claims).limits)
        assert shop.run_sql("cache", "SELECT * FROM employee") == [(6,)]
        assert shop.run_sql("cache", "SELECT * FROM buyer") == [(5,), (6,)]
        assert firm.read("user:5", "note").value == "a customer"
        assert firm.lookup(subject="5") is None
        assert firm.lookup(subject="5", id_type="employee_id").receipt.id == receipt.id

        receipt = firm.forget_subject("6", id_type="customer_id")

        assert (get_ack(receipt, "staff").outcome, receipt.cascaded) == ("not_asked", ["buyers"])
        assert shop.run_sql("cache", "SELECT * FROM employee") == [(6,)]


def test_a_link_supplies_the_type_that_a_request_lacks(shop):
    shop.run_sql("cache", "INSERT INTO buyer VALUES (8), (9)")
    with shop.stack.connect("firm") as firm:
        receipt = firm.forget_subject(address := make_email_address(), wait="fenced")
        for store in ("buyers", "staff"):
            wait_until(lambda store=store: get_ack(firm.receipt(receipt.id), store).error)
        firm.confirm("staff", receipt.id)

        firm.link(address, "8", confirm=True)

        firm.receipt(receipt.id, "erased")
    assert shop.run_sql("cache", "SELECT * FROM buyer WHERE id > 7") == [(9,)]


def test_a_batch_counts_rows_by_table_in_its_preview_summary_and_certificate(shop):
    people = [shop.add_customer(invoices) for invoices in (0, 2, 5)]
    addresses = [customer.email for customer in people]
    expected = [
        TableRows("customer", "deleted", 1),
        TableRows("customer", "masked", 2),
        TableRows("invoice", "retained", 7, "TAX-LAW"),
    ]
    preview = shop.memory.preview_batch(addresses)
    assert (preview.records, preview.connected["shop"].tables) == (6, expected)

    batch = shop.memory.forget_subjects(addresses, wait="scrubbed")

    assert (batch.summary().records, batch.summary().tables["shop"]) == (6, expected)
    assert [shop.find_data(customer) for customer in people] == [set()] * 3
    (path := shop.directory / "certificate").write_text(shop.memory.certificate(batch.id))
    (key := shop.directory / "key.pem").write_text(shop.memory.public_key())
    output = shop.stack.run_cli("verify", path, "--key", key).stdout
    assert "Kept for the reason TAX-LAW. 7 rows in the table invoice." in output


def test_emitted_fences_and_extended_holds_outlive_a_restore(shop):
    ana, ben, cy = (shop.add_customer() for _ in range(3))
    memory = shop.memory
    backup = dump_database(shop.stack, shop.directory)
    memory.hold(ben.id, reason="CASE-2")
    memory.hold(cy.id, reason="CASE-3")
    held = memory.forget_subject(cy.email)
    wait_until(lambda: not memory.receipt(held.id).pending)
    with shop.set_hook("cache"):
        receipt = memory.forget_subject(ana.email, wait="fenced")
        wait_until(lambda: memory.receipt(receipt.id).pending == ["cache"])
        restore_database(shop.stack, backup)

        assert memory.lookup(subject=ana.id).receipt.id == receipt.id
        for customer in (ana, cy):
            with pytest.raises(efface.MemoryNotFound):
                memory.read(customer.scope, "id")
        assert memory.receipt(held.id).status == "held"
        assert memory.preview(subject=ben.email).held == 2

    # The customer's row is gone, so nothing can emit the id that the cache still needs.
    memory.forget_subject(ana.email, wait="fenced")
    wait_until(lambda: memory.receipt(receipt.id).pending == ["cache"])
    shop.wait_for_error(receipt, "cache", "lacks the plain form")
    memory.forget_subject(ana.id, wait="fenced")
    memory.receipt(receipt.id, "scrubbed")
    assert (shop.find_data(ana), shop.find_data(ben)) == (set(), ALL_DATA)
    assert shop.find_data(cy) == ALL_DATA
