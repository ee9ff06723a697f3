"""A privacy officer's actions in a browser, including duplicates, lost replies and races."""

import csv
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from dashboard_helpers import (
    click_button,
    download_file,
    get_page_id,
    get_page_text,
    look_up_person,
    select_file,
)
from harness import make_canary, wait_until
from playwright.sync_api import expect

import efface

ANA, BO = "ana@example.com", "bo@example.com"
# Playwright's `route.fetch` would send the form without its file.
DROP_NEXT_REPLY = """() => {
    const original = fetch;
    fetch = async (...parameters) => {
        fetch = original;
        await original(...parameters);
        throw new TypeError("Failed to fetch");
    };
}"""


@pytest.fixture(autouse=True)
def _write_records(mem):
    mem.write_many({"scope": f"user:{id}", "key": "diet", "value": "Vegan"} for id in (ANA, BO))


def count_records(memory, *subjects):
    return [memory.preview(subject=subject).records for subject in subjects]


def test_one_person_is_erased_with_her_mentions_and_gets_a_certificate(page, stack, mem):
    subject, name = f"{make_canary()}@example.com", make_canary()
    mem.write(f"user:{subject}", "diet", "No peanuts")
    mem.write("org:acme", "by-id", f"Write to {subject}")
    mem.write("org:acme", "by-name", f"<i>Lunch with {name}")
    mem.write("org:acme", "other", "Lunch with Bo")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    look_up_person(page, subject)
    expect(page.locator("#found")).to_contain_text("1 other record mentions an id")
    page.get_by_text("Search for their name too").click()
    page.get_by_label("Other names").fill(name)
    expect(page.locator("#erase")).to_have_count(0)
    page.get_by_label("List the records").check()
    page.get_by_label("Other names").press("Enter")
    expect(page.locator("#mentions")).to_contain_text(f"<i>Lunch with {name}")

    form = page.locator("#erase")
    expect(form.get_by_role("button", name="Erase 1 record")).to_be_visible()
    form.get_by_label("Include the 2 records").check()
    form.get_by_label("Law").select_option("CCPA")
    form.get_by_label("cannot be undone").check()
    form.get_by_label("Received").fill("2999-01-01")
    click_button(form, "Erase 3 records")
    expect(form.get_by_role("alert")).to_contain_text("The received date is in the future")
    form.get_by_label("Received").fill(str(today := datetime.now(UTC).date()))
    form.get_by_label("Case").fill("DSR-41")
    form.get_by_role("button", name="Erase 3 records").dblclick()

    receipt = mem.receipt(get_page_id(page, "requests"), "scrubbed")
    clock = mem.clock(receipt.id)
    assert (receipt.records, receipt.case, clock.law, clock.received) == (
        3,
        "DSR-41",
        "ccpa",
        today,
    )
    assert [item.id for item in mem.find_requests().items] == [receipt.id]
    page.reload()
    pdf = download_file(page, "Download certificate")
    assert pdf.startswith(b"%PDF-")
    assert efface.verify(pdf, mem.public_key())["id"] == receipt.id
    assert mem.read("org:acme", "other")
    assert count_records(mem, BO) == [1]
    assert not [url for url in urls if "canary" in url]
    assert stack.find_residue(subject, name) == {}

    page.get_by_role("link", name="Reports").click()
    assert download_file(page, "PDF").startswith(b"%PDF-")
    assert receipt.id in download_file(page, "CSV").decode()


def test_an_admin_links_exports_and_reinstates(page, mem):
    look_up_person(page, ANA)
    page.get_by_text("Link another id").click()
    page.get_by_label("Their other id").fill("ana@work.example")
    click_button(page, "Link ids")
    expect(page.get_by_role("status")).to_contain_text("The ids are linked")

    look_up_person(page, "ana@work.example")
    page.get_by_text("Export their data").click()
    export = json.loads(download_file(page, "Download export"))
    assert [record["scope"] for record in export["records"]] == [f"user:{ANA}"]

    mem.forget_subject(ANA)
    look_up_person(page, BO)
    page.get_by_text("Link another id").click()
    page.get_by_label("Their other id").fill(ANA)
    click_button(page, "Link ids")
    expect(page.get_by_role("alert")).to_contain_text("erases the other. Check the box")
    assert count_records(mem, BO) == [1]

    look_up_person(page, ANA)
    page.get_by_text("Allow new data again").click()
    page.get_by_label("Reason to reinstate").fill("SIGNED-UP")
    click_button(page, "Reinstate")
    expect(page.get_by_role("status")).to_contain_text("Reinstated")
    assert mem.lookup(subject=ANA).reinstated


def test_of_two_holds_with_one_reason_only_the_chosen_is_released(page, mem):
    other_hold = mem.hold(BO, reason="LIT-1")
    look_up_person(page, ANA)
    page.get_by_text("Place a legal hold").click()
    page.get_by_label("Reason for the hold").fill("LIT-1")
    click_button(page, "Place hold")
    expect(page.get_by_role("status")).to_contain_text("It protects 1 record")
    position = mem.holds()[1].position
    mem.forget_subject(BO)

    look_up_person(page, ANA)
    expect(page.locator("#found")).to_contain_text(f"under legal hold {position} (LIT-1).")
    page.get_by_label("Case").fill("DSR-5")
    page.get_by_label("cannot be undone").check()
    click_button(page, "Hide 1 held record")
    request_id = get_page_id(page, "requests")
    page.get_by_role("link", name=f"legal hold {position} (LIT-1)").click()
    row = page.locator(f"#hold-{position}")
    expect(row).to_contain_text(f"Waiting for it: request {request_id[:8]} (DSR-5)")
    row.get_by_text("Release…").click()
    row.get_by_role("checkbox").check()
    row.get_by_role("button", name=f"Release hold {position}").dblclick()
    get_page_id(page, "requests")
    assert mem.receipt(request_id, "erased").has_reached("erased")
    assert [hold.position for hold in mem.holds()] == [other_hold.position]
    assert mem.lookup(subject=BO).receipt.status == "held"
    mem.release(BO, reason="LIT-1")


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_lost_confirmation_makes_one_batch_which_can_be_cancelled(page, mem, is_delivered):
    page.goto("/upload")
    select_file(page, f"Ticket ID,Email,Type\nDSR-1,{ANA},erasure\nDSR-2,{BO},access\n")
    expect(page.get_by_label("Start")).to_have_value("600")
    if is_delivered:
        page.evaluate(DROP_NEXT_REPLY)
    else:
        page.route("/upload", lambda route: route.abort(), times=1)
    click_button(page, "Erase 1 record")
    expect(page.get_by_role("alert")).to_contain_text("this may already be done")
    assert len(mem.batches()) == is_delivered
    click_button(page, "Show the outcome")
    batch_id = get_page_id(page, "batches")
    assert [(batch.id, batch.status) for batch in mem.batches()] == [(batch_id, "scheduled")]

    expect(page.locator("#controls")).to_contain_text("Starts in")
    page.get_by_role("button", name="Cancel").dblclick()
    expect(page.locator("#cancellation")).to_contain_text("Cancelled. Nothing was erased")
    expect(page.locator("#row-2")).to_contain_text("DSR-1")
    rows = csv.DictReader(download_file(page, "Download as CSV").decode("utf-8-sig").splitlines())
    results = [(row["ticket_id"], row["result"]) for row in rows]
    assert results == [("DSR-1", "cancelled"), ("DSR-2", "left out")]
    assert count_records(mem, ANA, BO) == [1, 1]


@pytest.mark.parametrize(
    ("other_count", "expected_heading"), [(0, "Too late to cancel"), (99, "Cancelled in part")]
)
def test_a_cancel_that_races_the_first_fence_says_what_had_gone(
    page, stack, mem, other_count, expected_heading
):
    others = [*(f"nobody-{number}" for number in range(other_count)), BO] if other_count else []
    batch = mem.forget_subjects([ANA, *others], grace_period="1d")
    page.goto(f"/batches/{batch.id}")
    with stack.connect_postgres() as connection, connection.transaction():
        connection.execute("SELECT efface.control_batch(%s, 'start_batch', NULL)", [batch._number])
        connection.execute(
            "UPDATE efface.batches SET starts_at = now() WHERE number = %s", [batch._number]
        )
        chunk_query = "SELECT processed_count FROM efface.process_batch_chunk(%s)"
        wait_until(lambda: connection.execute(chunk_query, [batch._number]).fetchone()[0])
        click_button(page, "Cancel")
        stack.wait_until_blocked()
    notice = page.locator("#cancellation")
    expect(notice).to_contain_text(expected_heading)
    summary = batch.summary()
    fenced_count = summary.requests - summary.cancelled
    expect(notice).to_contain_text(f"{fenced_count} request")
    expect(notice).to_contain_text("had already started, and took 1 record.")
    assert mem.lookup(subject=ANA)
    assert count_records(mem, BO) == [1]


def test_concurrent_copies_of_a_form_run_once_and_get_one_result(stack, mem, make_client):
    dashboard = make_client()
    fields = {"csrf": dashboard.csrf, "target": dashboard.look_up(ANA), "understood": "yes"}
    fields |= {"nonce": secrets.token_hex(), "delay": "600"}
    with ThreadPoolExecutor(3) as executor:
        with stack.connect_postgres() as connection, connection.transaction():
            connection.execute("SELECT efface._lock_global(true)")
            calls = [executor.submit(dashboard.post, "/lookup/erase", data=fields) for _ in "abc"]
            stack.wait_until_blocked()
        locations = {call.result().headers["location"] for call in calls}
    [batch] = mem.batches()
    assert locations == {f"/batches/{batch.id}"}
    changed = dashboard.post("/lookup/erase", data=fields | {"delay": "0"})
    assert "already sent with other values" in get_page_text(changed)
    assert mem.cancel_batch(batch.id).cancelled == 1
    assert count_records(mem, ANA) == [1]


def test_a_late_copy_of_an_erasure_spares_a_reinstated_persons_new_data(mem, make_client):
    dashboard = make_client("eraser")
    fields = {"target": dashboard.look_up(ANA), "nonce": secrets.token_hex()}
    assert dashboard.submit("/lookup/erase", **fields).status_code == 422
    assert count_records(mem, ANA) == [1]
    first = dashboard.submit("/lookup/erase", **fields, understood="yes")
    ticket = mem.reinstate(subject=ANA, reason="SIGNED-UP")
    mem.write(f"user:{ANA}", "diet", "New", ticket=ticket)
    second = dashboard.submit("/lookup/erase", **fields, understood="yes")
    assert second.headers["location"] == first.headers["location"]
    assert count_records(mem, ANA, BO) == [1, 1]


def test_an_eraser_gets_no_excerpt_or_admin_action_and_can_erase_a_key(mem, make_client):
    mem.write("org:acme", "lunch", f"Secret lunch with {ANA}")
    dashboard = make_client("eraser")
    text = get_page_text(dashboard.submit("/lookup", subject=ANA, list_mentions="yes"))
    assert "1 other record mentions" in text
    assert not [word for word in ("Secret", "Export", "Link another") if word in text]
    target = dashboard.look_up("", scope="org:acme", key="lunch")
    dashboard.submit("/lookup/erase", target=target, understood="yes")
    assert mem.lookup(scope="org:acme", key="lunch").receipt.kind == "forget_key"
    assert mem.lookup(scope="org:acme") is None
