"""The dashboard behind a TLS proxy, with two service processes and a connected Postgres."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from dashboard_helpers import (
    click_button,
    download_file,
    get_page_id,
    look_up_person,
    select_file,
    sign_in_with_token,
)
from harness import QUICK_EMBEDDER, Stack, wait_until
from playwright.sync_api import expect
from sql_servers import create_database
from tls_proxy import TlsProxy

import efface
from efface.local.state import get_local_url
from efface_registry.repositories.batch_control import set_approval_required

SCHEMA = (
    "CREATE TABLE customer (id integer PRIMARY KEY, email text, name text)",
    "CREATE TABLE payment (id serial PRIMARY KEY, customer_id integer REFERENCES customer)",
    "CREATE TABLE review (id serial PRIMARY KEY, customer_id integer REFERENCES customer)",
    "INSERT INTO customer SELECT n, 'c' || n || '@example.com', 'A' FROM generate_series(1, 5) n",
    "INSERT INTO payment (customer_id) SELECT id FROM customer, generate_series(1, 3)",
    "INSERT INTO review (customer_id) SELECT id FROM customer, generate_series(1, 2)",
)
PLAN = """
[tables.customer]
match = { email = "email" }
emit = { id = "customer_id" }
action = "mask"
set_null = ["email", "name"]
keep = ["id"]

[tables.payment]
join = { customer_id = "customer.id" }
action = "retain"
reason = "TAX-LAW"

[tables.review]
join = { customer_id = "customer.id" }
action = "delete"
"""
SETTINGS = """
service_url = "{proxy.url}"

[stores.shop]
type = "sql"
url = "{shop.url}"
plan = "plan.toml"
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployed")
    shop = create_database("postgresql", directory)
    shop.run_sql(*SCHEMA)
    with ExitStack() as cleanup:
        proxy = cleanup.enter_context(closing(TlsProxy(directory)))
        stack = Stack(directory / "home", QUICK_EMBEDDER + SETTINGS.format(proxy=proxy, shop=shop))
        (stack.home / "plan.toml").write_text(PLAN)
        cleanup.callback(stack.start().stop)
        command = [sys.executable, "-m", "efface", "serve", "--port", "0", "--home", stack.home]
        log_path = directory / "service.log"
        with log_path.open("w") as log:
            service = cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        cleanup.callback(service.terminate)
        second_url = wait_until(lambda: re.search(r"http://[0-9.:]+", log_path.read_text()))[0]
        proxy.upstreams = [get_local_url(stack.home), second_url]
        yield SimpleNamespace(proxy=proxy, shop=shop, memory=cleanup.enter_context(stack.connect()))


@pytest.fixture
def sign_in(open_tab, deployment):
    """Return a function that opens a tab with a new token of the given name and role."""

    def open_signed_in_tab(name, role="admin"):
        page = open_tab(deployment.proxy.url, ignore_https_errors=True)  # It is self-signed.
        page.goto("/lookup")
        sign_in_with_token(page, deployment.memory.create_token(role, name=name))
        return page

    return open_signed_in_tab


def has_email(deployment, customer_id):
    query = f"SELECT email IS NOT NULL FROM customer WHERE id = {customer_id}"
    return deployment.shop.run_sql(query)[0][0]


def test_a_customer_is_erased_once_across_processes_and_again_after_a_restore(deployment, sign_in):
    page, proxy, memory = sign_in("maria"), deployment.proxy, deployment.memory
    assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
    look_up_person(page, "c1@example.com")
    expected_rows = [
        "records",
        "customer Masked 1",
        "payment Retained TAX-LAW 3",
        "review Deleted 2",
    ]
    rows = page.locator("#found tbody tr")
    expect(rows).to_contain_text(expected_rows, use_inner_text=True)
    page.get_by_label("cannot be undone").check()
    proxy.lost_reply_path = "/lookup/erase"
    click_button(page, "Erase 3 connected entries")
    click_button(page, "Show the outcome")
    receipt = memory.receipt(get_page_id(page, "requests"), "scrubbed")
    assert len({call[2] for call in proxy.calls if call[1] == "/lookup/erase"}) == 2
    assert [item.id for item in memory.find_requests().items] == [receipt.id]
    assert [has_email(deployment, id) for id in (1, 2)] == [False, True]
    page.reload()
    expect(page.locator("main")).to_contain_text("payment: 3 rows retained (TAX-LAW)")
    expect(page.locator(".facts div", has_text="Asked by")).to_contain_text("maria")
    pdf = download_file(page, "Download certificate")
    assert efface.verify(pdf, memory.public_key())["entries"] == 3

    deployment.shop.run_sql("UPDATE customer SET email = 'c1@example.com' WHERE id = 1")
    page.get_by_role("link", name="Stores").click()
    store = page.locator("#store-shop")
    expect(store).to_contain_text("Check passed")
    expect(store.locator(".plan:visible .name")).to_have_text(["customer", "payment", "review"])
    click_button(store, "Reapply erasures")
    expect(store).to_contain_text("shop holds 1 forgotten person")
    store.get_by_label("cannot be undone").check()
    proxy.lost_reply_path = "/stores/reapply"
    click_button(store, "Erase them again")
    click_button(store, "Show the outcome")
    page.wait_for_url(re.compile("case=REAPPLY-"))
    [new_receipt, _] = memory.find_requests().items
    expect(page.locator("tbody a")).to_have_text([new_receipt.id[:8]])
    memory.receipt(new_receipt.id, "erased")
    assert [has_email(deployment, id) for id in (1, 2)] == [False, True]
    assert not [path for _, path, _ in proxy.calls if "example" in path]


def test_an_upload_of_typed_ids_survives_a_lost_reply(deployment, sign_in):
    page, memory = sign_in("maria", "eraser"), deployment.memory
    page.goto("/upload")
    page.get_by_label("Kind of id").select_option("customer_id")
    select_file(page, "Ticket ID,Customer ID\nDSR-77,3\n")
    page.get_by_label("Start").select_option("Now")
    batch_count, deployment.proxy.lost_reply_path = len(memory.batches()), "/upload"
    click_button(page, "Erase 3 connected entries")
    click_button(page, "Show the outcome")
    memory.batch(get_page_id(page, "batches")).wait("erased")
    assert len(memory.batches()) == batch_count + 1
    assert [has_email(deployment, id) for id in (3, 2)] == [False, True]
    page.reload()
    expect(page.locator("#tables")).to_contain_text("review Deleted 2", use_inner_text=True)


def test_with_approval_required_a_look_up_needs_a_second_person(deployment, sign_in):
    memory, maria, omar = deployment.memory, sign_in("maria", "eraser"), sign_in("omar", "eraser")
    set_approval_required(memory.session.database, True, None)
    try:
        look_up_person(maria, "c4@example.com")
        maria.get_by_label("cannot be undone").check()
        click_button(maria, "Erase 3 connected entries")
        batch = memory.batch(get_page_id(maria, "batches"))
    finally:
        set_approval_required(memory.session.database, False, None)
    expect(maria.locator("#controls")).to_contain_text("Awaiting approval")
    expect(maria.locator("#controls button")).to_have_text(["Cancel"])
    omar.goto("/")
    omar.get_by_role("link", name="1 request awaiting approval").click()
    omar.get_by_role("link", name=batch.id[:8]).click()
    assert has_email(deployment, 4)
    omar.get_by_role("button", name="Approve").dblclick()
    expect(omar.locator(".facts div", has_text="Approved by")).to_contain_text("omar")
    batch.wait("erased")
    assert [has_email(deployment, id) for id in (4, 2)] == [False, True]


def test_the_stores_page_shows_drift_and_fits_a_phone(deployment, sign_in):
    page = sign_in("auditor", "viewer")
    page.set_viewport_size({"width": 360, "height": 740})
    deployment.shop.run_sql("CREATE TABLE wishlist (customer_id integer REFERENCES customer)")
    try:
        page.goto("/stores")
    finally:
        deployment.shop.run_sql("DROP TABLE wishlist")
    store = page.locator("#store-shop")
    expect(store).to_contain_text("Check failed")
    expect(store.locator(".notice.bad").first).to_contain_text("wishlist")
    expect(store.locator(".by-outline")).to_be_visible()
    expect(store.get_by_role("button")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
