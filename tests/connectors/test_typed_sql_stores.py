"""Id types with the real SQL stores, through the command line and HTTP."""

import sqlite3
from contextlib import closing

import httpx2
import pytest
from celery import Celery
from harness import QUICK_EMBEDDER, Stack, wait_until

import efface
from efface.local.state import get_local_url
from efface_workers.provision import provision_installation

PLAN = """
[tables.customer]
match = { email = "email" }
emit = { id = "customer_id" }
action = "mask"
set = { email = "{random}@erased.invalid" }
keep = ["id"]

[tables.payment]
join = { customer_id = "customer.id" }
action = "retain"
reason = "TAX-LAW"
"""
SHOP = """
[stores.shop]
type = "sql"
url = "sqlite:///shop.db"
plan = "plan.toml"

[stores.staff]
type = "sql"
url = "sqlite:///staff.db"
plan = "staff.toml"
"""
STAFF_PLAN = """
[tables.employee]
match = { email = "email" }
emit = { id = "employee_id" }
action = "delete"
"""
TABLE = """
[stores.{name}]
type = "postgres"
by = "subject"
url = "{url}"
table = "{name}"
column = "id"
tenant = "{tenant}"
new_tenant = true
"""


def build_settings(app, head="", tail=""):
    visits = TABLE.format(name="visits", url=app.postgres.url, tenant="default")
    badges = TABLE.format(name="badges", url=app.postgres.url, tenant="office")
    head += f'\njobs_broker_url = "{app.redis.url}?virtual_host=9"'
    return f'{head}\n{QUICK_EMBEDDER}{SHOP}{visits}id_type = "customer_id"\n{badges}{tail}'


@pytest.fixture(scope="module")
def typed_stack(tmp_path_factory, app):
    for table in ("visits", "badges", "desks"):
        app.run_sql(f"CREATE TABLE {table} AS SELECT generate_series(1, 5) AS id")
    stack = Stack(tmp_path_factory.mktemp("typed"), build_settings(app))
    (stack.home / "plan.toml").write_text(PLAN)
    with closing(sqlite3.connect(stack.home / "shop.db")) as connection, connection:
        connection.execute("CREATE TABLE customer (id INTEGER PRIMARY KEY, email TEXT NOT NULL)")
        connection.execute("CREATE TABLE payment (customer_id INTEGER REFERENCES customer)")
        for id in range(1, 6):
            connection.execute("INSERT INTO customer VALUES (?, ?)", [id, f"c{id}@example.com"])
            connection.execute("INSERT INTO payment VALUES (?1), (?1)", [id])
    (stack.home / "staff.toml").write_text(STAFF_PLAN)
    with closing(sqlite3.connect(stack.home / "staff.db")) as connection, connection:
        connection.execute("CREATE TABLE employee AS SELECT 3 AS id, 'e3@example.com' AS email")
    yield stack.start()
    stack.stop()


def has_row(app, table, id):
    return bool(app.run_sql(f"SELECT FROM {table} WHERE id = %s", id))


def test_the_command_line_takes_a_type_and_shows_rows_by_table(typed_stack, app):
    (path := typed_stack.home / "requests.csv").write_text("Customer ID\n1\n")
    arguments = "forget", path, "--id-type", "customer_id"
    preview = typed_stack.run_cli(*arguments, "--dry-run", tenant="default").stdout
    assert "payment: 2 would be retained (TAX-LAW)" in preview

    output = typed_stack.run_cli(*arguments, "--yes", tenant="default").stdout

    assert ["shop", "payment", "retained", "2", "TAX-LAW"] in map(str.split, output.splitlines())
    assert (has_row(app, "visits", 1), has_row(app, "visits", 5)) == (False, True)


def test_http_takes_a_type_and_a_hold_by_address_stops_a_forget_by_it(typed_stack, app):
    with typed_stack.connect("default") as memory:
        headers = {"Authorization": f"Bearer {memory.create_token('admin').token}"}
    with httpx2.Client(
        base_url=get_local_url(typed_stack.home), headers=headers, timeout=90, trust_env=False
    ) as http:
        hold = {"subject": "c2@example.com", "reason": "CASE-1"}
        target = {"subject": "2", "id_type": "customer_id"}
        assert http.post("/v1/holds", json=hold).status_code == 200
        assert http.post("/v1/erasures", json=target | {"id_type": "costumer"}).is_client_error

        assert http.post("/v1/erasures", json=target).json()["status"] == "held"
        assert has_row(app, "visits", 2)

        receipt = http.post("/v1/holds/release", json=hold).json()["receipt"]

    [shop] = (ack for ack in receipt["stores"] if ack["store"] == "shop")
    assert [(item["table"], item["action"]) for item in shop["tables"]] == [
        ("customer", "masked"),
        ("payment", "retained"),
    ]
    assert not has_row(app, "visits", 2)


def test_a_forget_by_address_stays_open_for_a_table_of_integers(typed_stack, app):
    with typed_stack.connect("office") as office:
        receipt = office.forget_subject("ana@example.com", wait="fenced")

        [error] = wait_until(
            lambda: [a.error for a in office.receipt(receipt.id).stores if a.error]
        )

        assert "finds people by an integer id" in error
        office.link("ana@example.com", "3", confirm=True)
        office.receipt(receipt.id, "erased")
    assert (has_row(app, "badges", 3), has_row(app, "visits", 3)) == (False, True)


def test_a_plan_that_starts_to_emit_an_id_finishes_an_open_request(typed_stack, app):
    plan_path = typed_stack.home / "plan.toml"
    plan_path.write_text(PLAN.replace('emit = { id = "customer_id" }', ""))
    with typed_stack.connect("default") as memory, typed_stack.pause_processes("shop"):
        provision_installation(typed_stack.settings)
        receipt = memory.forget_subject("c4@example.com", wait="fenced")
        wait_until(lambda: any(ack.error for ack in memory.receipt(receipt.id).stores))
        plan_path.write_text(PLAN)
        provision_installation(typed_stack.settings)

    with typed_stack.connect("default") as memory:
        memory.receipt(receipt.id, "erased")
    assert (has_row(app, "visits", 4), has_row(app, "visits", 5)) == (False, True)


def test_a_job_takes_a_type_and_asks_no_store_of_another(typed_stack, app):
    with (
        typed_stack.connect("default") as memory,
        Celery(broker=typed_stack.settings.jobs_broker_url, set_as_current=False) as sender,
    ):
        for subject, id_type in (("5", "costumer_id"), ("3", "customer_id")):
            job = {"tenant": "default", "subjects": [subject], "id_type": id_type}
            sender.send_task("efface.forget", kwargs=job, queue="efface.jobs")

        receipt = wait_until(lambda: memory.lookup(subject="3", id_type="customer_id")).receipt

        receipt = memory.receipt(receipt.id, "erased")
        assert receipt.cascaded == ["shop", "visits"]
        assert [ack.store for ack in receipt.stores if ack.outcome == "not_asked"] == ["staff"]
        assert memory.preview(subject="3", id_type="employee_id").connected["staff"].entries == 1
        assert memory.lookup(subject="3") is memory.lookup(subject="5") is None
    assert (has_row(app, "visits", 3), has_row(app, "visits", 5)) == (False, True)


def test_a_table_that_the_given_id_cannot_reach_keeps_the_request_open(typed_stack):
    plan_path = typed_stack.home / "plan.toml"
    plan_path.write_text(
        PLAN.replace('emit = { id = "customer_id" }', "").replace(
            'join = { customer_id = "customer.id" }', 'match = { customer_id = "customer_id" }'
        )
    )
    provision_installation(typed_stack.settings)
    with typed_stack.connect("default") as memory:
        receipt = memory.forget_subject("dee@example.com", wait="fenced")

        def get_error():
            return next(a.error for a in memory.receipt(receipt.id).stores if a.store == "shop")

        assert "finds people by customer_id" in wait_until(get_error)
        plan_path.write_text(PLAN)
        provision_installation(typed_stack.settings)
        memory.receipt(receipt.id, "erased")


def test_doctor_names_a_foreign_key_that_blocks_a_table(typed_stack, app):
    app.run_sql("ALTER TABLE badges ADD PRIMARY KEY (id)")
    app.run_sql("CREATE TABLE swipes (id integer CONSTRAINT swipe_badge REFERENCES badges)")
    try:
        output = typed_stack.run_cli("doctor").stdout
    finally:
        app.run_sql("DROP TABLE swipes")
    assert "foreign key swipe_badge of swipes" in " ".join(output.split())


def test_two_integer_tables_without_a_type_are_refused(typed_stack, app):
    desks = TABLE.format(name="desks", url=app.postgres.url, tenant="office")
    typed_stack.configure(build_settings(app, tail=desks))
    try:
        with pytest.raises(efface.SetupError, match="both have integer ids"):
            provision_installation(typed_stack.settings)
    finally:
        typed_stack.configure(build_settings(app))


def test_a_hold_survives_setting_its_type_as_the_default_which_then_cannot_change(typed_stack, app):
    with typed_stack.connect("default") as memory:
        memory.hold("99", id_type="customer_id", reason="CASE-2")
    typed_stack.configure(build_settings(app, 'subject_id_type = "customer_id"'))
    provision_installation(typed_stack.settings)

    with typed_stack.connect("default") as memory:
        assert memory.preview(subject="99").on_hold
        assert not memory.preview(subject="98").on_hold

    typed_stack.configure(build_settings(app, 'subject_id_type = "employee_id"'))
    with pytest.raises(efface.SetupError, match='must stay "customer_id"'):
        provision_installation(typed_stack.settings)
