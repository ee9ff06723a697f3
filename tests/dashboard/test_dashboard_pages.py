import re
import tempfile
from contextlib import closing
from dataclasses import fields, replace
from datetime import UTC, date, datetime, timedelta

import pytest
from dashboard_helpers import get_field_value, get_page_text
from harness import make_canary, wait_until
from starlette.testclient import TestClient

from efface.http.app import create_app
from efface.http.dashboard import health
from efface.http.dashboard.formatting import format_date, format_duration
from efface.http.dashboard.reports import list_periods
from efface.http.state import Service
from efface_registry.status_models import (
    Deadlines,
    Intake,
    KeyringInstanceStatus,
    KeyringStatus,
    Status,
    StoreStatus,
)

MARKUP = "<i>'\"&"


def test_empty_pages_say_what_would_fill_them(make_client):
    dashboard = make_client()
    for path, hint in {
        "/": "No erasures in this period Upload a file",
        "/requests": "No requests yet",
        "/due": "No clock is running",
        "/batches": "No batches yet Upload a file",
        "/holds": "No one is on hold",
    }.items():
        assert hint in dashboard.get_text(path)


def test_no_page_shows_what_a_memory_holds_or_whom_it_is_about(stack, mem, make_client):
    person, key, value = make_canary(), make_canary(), make_canary()
    mem.write(f"user:{person}", key, value)
    dashboard = make_client()
    pages = [dashboard.submit("/lookup", subject=person), dashboard.upload(f"user_id\n{person}")]
    assert "Not forgotten" in get_page_text(pages[0])
    assert "Records stored now 1" in get_page_text(pages[0])
    assert "Records stored now" not in get_page_text(
        make_client("viewer").submit("/lookup", subject=person)
    )
    batch = mem.forget_subjects([person], wait="scrubbed")
    [receipt] = batch
    pages += [dashboard.submit("/lookup", scope=f"user:{person}", key=key)]
    assert f"Request {receipt.id[:8]} took 1 record" in get_page_text(pages[-1])
    pages += map(
        dashboard.get, ["/", "/requests", f"/requests/{receipt.id}", f"/batches/{batch.id}"]
    )
    assert not [page.url for page in pages if "canary" in page.text or page.is_error]
    assert stack.find_residue(person, key, value) == {}


def test_users_text_stays_text(stack, make_client):
    with stack.connect(MARKUP) as memory:
        dashboard = make_client("admin", memory)
        pages = dashboard.get("/"), dashboard.upload("email\na@example.com", MARKUP, case=MARKUP)
    for page in pages:
        assert MARKUP in get_page_text(page)
        assert "<i>" not in page.text


def test_requests_are_filtered_and_paged(mem, make_client):
    mem.write("org:acme", "plan", "Lunch")
    live = mem.forget("org:acme", "plan", case="DSR/#1").id
    absent = [receipt.id for receipt in mem.forget_subjects(map(str, range(51)), case="DSR-2")]
    dashboard = make_client("viewer")

    def list_request_ids(path, **query):
        html = dashboard.get(path, params=query or None).text
        ids = re.findall(r'href="/requests/([^"]+)"', html)
        older = re.search(r'rel="next" href="([^"]+)"', html)
        return ids + list_request_ids(older[1].replace("&amp;", "&")) if older else ids

    assert list_request_ids("/requests", case="", status="", kind="") == [*reversed(absent), live]
    assert list_request_ids("/requests", case="DSR-2") == absent[::-1]
    for query in ({"case": " DSR/#1 "}, {"kind": "forget_key"}, {"reason": "live"}):
        assert list_request_ids("/requests", **query) == [live]
    assert list_request_ids(f"/batches/{mem.batches()[0].id}") == absent


def test_the_filter_finds_short_ids_any_case_and_batches(mem, make_client):
    first = mem.forget_subject("ana", case="DSR-1")
    mem.forget_subject("ana", case="DSR-2")
    batch = mem.forget_subjects(["ben"])
    [batched_receipt] = batch
    scheduled = mem.forget_subjects(["cho"], case="LATER-1", grace_period="1d")
    dashboard = make_client("viewer")
    for search, expected_ids in {
        first.id[:8]: [first.id],
        "dsr-2": [first.id],
        batch.id: [batch.id, batched_receipt.id],
        scheduled.id[:8]: [scheduled.id],
        "later-1": [scheduled.id],
    }.items():
        html = dashboard.get("/requests", params={"case": search}).text
        assert re.findall(r'href="/(?:requests|batches)/([^"]+)"', html) == expected_ids
    assert "Cases DSR-1 , DSR-2" in dashboard.get_text(f"/requests/{first.id}")
    assert "1 request scheduled to start later" in dashboard.get_text("/")
    mem.cancel_batch(scheduled.id)


def test_a_look_up_counts_expired_records(stack, mem, make_client):
    mem.write("user:ana", "diet", "No peanuts")
    mem.hold("ana", reason="LIT-7")  # Otherwise a scrub could remove it first.
    stack.expire_record(mem.read("user:ana", "diet").generation)
    text = get_page_text(make_client().submit("/lookup", subject="ana"))
    assert "expired records, not yet scrubbed Kept by a hold 1" in text
    mem.release("ana", reason="LIT-7")


def test_a_look_up_warns_of_a_mistyped_id(mem, make_client):
    mem.write("user:ana", "diet", "No peanuts")
    dashboard = make_client("eraser")
    for subject, is_warned in (("ana", False), ("anna", True)):
        text = get_page_text(dashboard.submit("/lookup", subject=subject))
        assert ("Nothing is stored under this id" in text) == is_warned


def test_the_usual_report_periods_are_whole_months_quarters_and_years():
    assert list_periods(date(2028, 3, 31)) == {
        "This year so far": (date(2028, 1, 1), date(2028, 3, 31)),
        "Last month": (date(2028, 2, 1), date(2028, 2, 29)),
        "Last quarter": (date(2027, 10, 1), date(2027, 12, 31)),
        "Last year": (date(2027, 1, 1), date(2027, 12, 31)),
    }


def test_charts_count_this_tenants_erasures(mem, make_client):
    mem.forget_subjects(["ana", "ben", "cho"])
    dashboard = make_client("viewer")
    wait_until(lambda: "3 requests erased" in dashboard.get_text("/"))
    for period in ("hour", "day", "month"):
        bars = re.findall(
            r": (\d) requests?</title></rect>", dashboard.get(f"/?period={period}").text
        )
        assert sum(map(int, bars)) == 3
    values = dashboard.get_text("/").partition("Show the values")[2].partition("Stores")[0]
    assert sum(map(int, re.findall(r"(\d) requests?", values))) == 3


def test_a_hold_is_placed_makes_a_request_overdue_and_is_released(mem, make_client):
    mem.write("user:ana", "diet", "No peanuts")
    token, dashboard = mem.create_token("admin"), make_client(None)
    dashboard.sign_in(token.token)
    assert "must be a code" in get_page_text(
        dashboard.submit("/holds", subject="ana", reason="Ana Q")
    )
    dashboard.submit("/holds", subject="ana", reason="LIT-7")
    assert [(hold.reason, hold.actor) for hold in mem.holds()] == [("LIT-7", token.id)]
    held_receipt = mem.forget_subject("ana", received="2026-01-05")
    assert "1 request past the legal deadline" in dashboard.get_text("/")
    assert "GDPR 5 Jan 2026 5 Feb 2026 A legal hold" in dashboard.get_text("/due")
    dashboard.submit(f"/requests/{held_receipt.id}/extend")
    assert "Due 5 Feb 2026 Extension Recorded late" in dashboard.get_text(
        f"/requests/{held_receipt.id}"
    )
    assert dashboard.get(f"/requests/{held_receipt.id}/certificate").status_code == 409

    release_path = f"/holds/{mem.holds()[0].position}/release"
    assert dashboard.submit(release_path).status_code == 422
    assert mem.holds()
    dashboard.submit(release_path, understood="on")
    mem.receipt(held_receipt.id, "erased")
    assert "deadline Missed" in dashboard.get_text(f"/requests/{held_receipt.id}")
    on_time_receipt = mem.forget_subject("ben", received=datetime.now(UTC).date())
    for path in ("/due", "/requests?missed=True"):
        assert held_receipt.id[:8] in (text := dashboard.get_text(path))
        assert on_time_receipt.id[:8] not in text
    assert "Missed 1" in dashboard.get_text("/")


def test_an_extension_before_the_deadline_moves_it(mem, make_client):
    mem.write("user:ana", "diet", "No peanuts")
    mem.hold("ana", reason="LIT-7")
    held_receipt = mem.forget_subject("ana", received=datetime.now(UTC).date() - timedelta(3))
    first_due, dashboard = mem.clock(held_receipt.id).due, make_client()
    dashboard.submit(f"/requests/{held_receipt.id}/extend")
    due = mem.clock(held_receipt.id).due
    assert due > first_due
    assert f"Due {format_date(due)}, extended" in dashboard.get_text(f"/requests/{held_receipt.id}")
    mem.release("ana", reason="LIT-7")


def test_a_new_hold_says_how_many_records_it_protects(mem, make_client):
    mem.write("user:ana", "diet", "No peanuts")
    dashboard = make_client()
    for subject, expected in {"ana": "It protects 1 record.", "anna": "protects no record"}.items():
        location = dashboard.submit("/holds", subject=subject, reason="LIT-7").headers["location"]
        assert expected in dashboard.get_text(location)
        mem.release(subject, reason="LIT-7")
    assert "The hold is placed" not in dashboard.get_text("/holds")


@pytest.fixture
def render_overview(stack, mem, monkeypatch):
    """Return a function from a Status to the text of its overview."""

    def render(status):
        target = "efface.http.dashboard.overview.read_tenant_status"
        monkeypatch.setattr(target, lambda database, tenant, allows_cache: status)
        bearer = {"authorization": f"Bearer {mem.create_token('viewer').token}"}
        with closing(Service(stack.settings)) as service:
            return get_page_text(TestClient(create_app(service), headers=bearer).get("/"))

    return render


def test_the_overview_names_a_lost_disk_and_its_remedy(render_overview):
    residue = "index-2: its disk was lost. Run `efface stores retire index-2 --destroyed`"
    overview = render_overview(
        replace(HEALTHY_STATUS, scrub_watermark=8, lost_disks={"index-2": residue})
    )
    assert "index-2: its disk was lost For the operator Run efface stores retire" in overview
    assert "waiting for the lost disk of index-2" in overview


def test_during_an_outage_the_watermark_blames_no_store(render_overview):
    silent_store = make_store_status(alive=False, pending=1, oldest_pending=9)
    changes = {"watermark": 8, "scrub_watermark": 8, "stores": {"index": silent_store}}
    overview = render_overview(replace(HEALTHY_STATUS, outage="broker", **changes))
    assert "request. The message broker" in overview
    assert "waiting for" not in overview


def test_the_overview_shows_findings_and_errors(stack, make_client):
    update = "UPDATE efface.instances SET findings = %s, error = %s, error_at = %s WHERE name = %s"
    stack.run_sql(update, '{"orphans": 7}', MARKUP, "2026-01-05", "scope_replica")
    try:
        overview = make_client("viewer").get_text("/")
    finally:
        stack.run_sql(update, "{}", None, None, "scope_replica")
    assert "Needs attention" in overview
    assert "7 : entries of forgotten or unknown generations" in overview
    assert MARKUP in overview


def test_only_what_was_previewed_can_be_confirmed(mem, make_client):
    dashboard, file = make_client("eraser"), "email,backup email\nana@example.com,ben@example.com"
    seal = get_field_value(dashboard.upload(file, column="1"), "confirm")
    for refused in (
        dashboard.upload(file, column="1", confirm=""),
        dashboard.upload(file, column="2", confirm=seal),
        dashboard.upload(file.replace("ana", "cho"), column="1", confirm=seal),
        make_client("eraser").upload(file, column="1", confirm=seal),
    ):
        assert "not what was previewed" in get_page_text(refused)
    assert mem.batches() == []
    assert dashboard.upload(file, column="1", confirm=seal).status_code == 303
    assert [(batch.requests, batch.status) for batch in mem.batches()] == [(1, "scheduled")]
    mem.cancel_batch(mem.batches()[0].id)


def test_an_upload_never_reaches_a_temporary_file(stack, mem, monkeypatch, tmp_path):
    monkeypatch.setattr(
        tempfile, "tempdir", str(tmp_path / "missing")
    )  # Creating a temporary file would fail.
    rows = "".join(f"{number}@example.com,{'x' * 10_000}\n" for number in range(200))
    bearer = {"authorization": f"Bearer {mem.create_token('eraser').token}"}
    with closing(Service(stack.settings)) as service:
        client = TestClient(create_app(service), headers=bearer)
        upload_response = client.post(
            "/upload", files={"file": ("big.csv", f"email,notes\n{rows}")}
        )
    assert "People 200" in get_page_text(upload_response)


def test_bad_input_gets_an_error_page(make_client):
    dashboard, file = make_client(), "email\nana@example.com"
    malformed = {"content-type": "multipart/form-data; boundary=x"}
    for response, status in [
        (dashboard.upload(b""), 422),
        (dashboard.upload(b"PK\x03\x04 torn"), 422),
        (dashboard.upload(file, header_row="first"), 422),
        (dashboard.upload(file, header_row="-1"), 422),
        (dashboard.upload(file, encoding="\0"), 422),
        (dashboard.upload(file, received="soon"), 422),
        (dashboard.submit("/upload"), 422),
        (dashboard.post("/upload", content=b"not a form", headers=malformed), 400),
        (dashboard.submit("/lookup", subject=" "), 422),
        (dashboard.submit("/lookup", subject="x" * 70_000), 413),
        (dashboard.get("/requests/1"), 422),
        (dashboard.get(f"/requests?before={2**63}"), 422),
        (dashboard.get("/requests?status=done"), 422),
        (dashboard.get("/batches?before=x"), 422),
        (dashboard.get("/nowhere"), 404),
        (dashboard.upload(file, separator="ab"), 422),
        (dashboard.submit("/lookup/erase", target="é", understood="yes"), 422),
        (dashboard.submit("/stores/reapply", case="A-1", understood="yes", people="²"), 422),
        (dashboard.get("/reports/download?from=2027-02-01&to=2027-01-01&format=pdf"), 422),
        (dashboard.get("/reports/download?from=soon&to=2027-01-01&format=pdf"), 422),
    ]:
        assert response.status_code == status, response.url
        assert 'role="alert"' in response.text.rpartition("</template>")[2]
        assert not re.search(r" --[a-z]|Input should|UUID|header_row", get_page_text(response))


def make_store_status(**changes):
    idle = dict.fromkeys((field.name for field in fields(StoreStatus)), 0)
    idle |= {"residue": [], "findings": {}}
    return StoreStatus(**idle | {"name": "index", "alive": True} | changes)


def make_keyring_status(*verified_flags, has_second_copy=True):
    instances = [
        KeyringInstanceStatus(f"keyring-{index}", is_verified)
        for index, is_verified in enumerate(verified_flags)
    ]
    return KeyringStatus(instances, [], has_second_copy)


HEALTHY_STATUS = Status(
    9, 9, 9, 0, 0, make_store_status(name="primary"), keyring=make_keyring_status(True)
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"primary": make_store_status(pending=1, lag_seconds=1)}, []),
        (
            {"primary": make_store_status(pending=1, lag_seconds=6)},
            [("warn", "index is 6 s behind")],
        ),
        (
            {"primary": make_store_status(pending=1, lag_seconds=90)},
            [("bad", "index is 1.5 min behind")],
        ),
        (
            {"stores": {"index": make_store_status(alive=False)}},
            [("bad", "index is not responding")],
        ),
        ({"primary": make_store_status(failing=True)}, [("bad", "index is failing")]),
        ({"unscrubbed_seconds": 7200}, [("bad", "A request is not scrubbed after 2 h")]),
        ({"intake": Intake(refused_jobs=2)}, [("warn", "2 jobs refused")]),
        ({"deadlines": Deadlines(1, 0, 1, 0, date(2027, 1, 9))}, [("warn", "1 request due")]),
        (
            {"primary": make_store_status(residue=["WAL"]), "deadlines": Deadlines(2, 2)},
            [("bad", "2 requests past"), ("warn", "index cannot finish a scrub")],
        ),
        ({"keyring": make_keyring_status(True, False)}, [("warn", "The file of keyring-1")]),
        ({"keyring": make_keyring_status(False)}, [("bad", "The file of keyring-0")]),
        (
            {"keyring": make_keyring_status(True, has_second_copy=False)},
            [("warn", "The keyring has no backup")],
        ),
    ],
)
def test_health_concerns_have_the_expected_level(changes, expected):
    concerns = health.list_alerts(replace(HEALTHY_STATUS, **changes), scrub_deadline=3600)
    for concern, (level, start) in zip(concerns, expected, strict=True):
        assert (concern.level, concern.text[: len(start)]) == (level, start)


def test_durations_have_one_unit():
    written = [format_duration(seconds) for seconds in (0, 0.0042, 0.25, 12.4, 90, 7200, 200_000)]
    assert written == ["0 ms", "4.2 ms", "250 ms", "12 s", "1.5 min", "2 h", "2.3 d"]
