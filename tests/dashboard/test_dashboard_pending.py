"""What the dashboard shows of erasures that have not started, and finding them by ticket id."""

from datetime import UTC, datetime, timedelta

import pytest
from dashboard_helpers import get_page_text

import efface
from efface_registry.repositories import pending_rows

ANA, BO, CY = "ana@example.com", "bo@example.com", "cy@example.com"


@pytest.fixture(autouse=True)
def _write_records(mem):
    mem.write_many({"scope": f"user:{id}", "key": "diet", "value": "Vegan"} for id in (ANA, BO, CY))
    mem.write("org:acme", "call", "A call", subjects=[ANA, BO])
    mem.write("org:acme", "note", f"Write to {ANA}")


@pytest.fixture
def other_tenant(mem):
    other = mem.for_tenant(f"{mem.tenant}-other")
    other.write(f"user:{ANA}", "diet", "Vegan")
    return other


def test_a_waiting_batch_shows_what_it_would_erase(mem, make_client):
    dashboard = make_client("viewer")
    people = mem.forget_subjects([ANA, BO], grace_period="1d", include_mentions=True)
    text = dashboard.get_text(f"/batches/{people.id}")
    assert "People 2 Records stored now 3 Records found by mention 1" in text
    assert "Everything in the tenant" not in text
    for target, expected in [
        ({"scope": "org:acme"}, "Whole scopes 1 Records stored now 2 "),
        ({"scope": "org:acme", "key": "call"}, "Keys 1 Records stored now 1 "),
        ({"whole_tenant": True}, f"Everything in the tenant {mem.tenant} . Records stored now 5 "),
    ]:
        batch = mem.submit_forget(**target, grace_period="1d")
        assert expected in dashboard.get_text(f"/batches/{batch.id}")
        mem.cancel_batch(batch.id)
        assert "What it would erase" not in dashboard.get_text(f"/batches/{batch.id}")


@pytest.mark.parametrize("limit_name", ["MAX_PREVIEW_ROWS", "MAX_PREVIEW_RECORDS"])
def test_a_truncated_count_is_marked(mem, monkeypatch, limit_name):
    batch = mem.forget_subjects([CY, ANA], grace_period="1d")
    monkeypatch.setattr(pending_rows, limit_name, 1)
    preview = pending_rows.preview_pending_rows(mem.session.database, batch.id)
    assert (preview.people, preview.records, preview.is_truncated) == (2, 1, True)


def test_rows_that_an_earlier_request_covers_are_not_pending(mem, make_client):
    mem.forget_subject(CY)
    mem.reinstate(subject=CY, reason="SIGNED-UP-AGAIN")
    mem.write(f"user:{CY}", "diet", "Vegan", ticket=mem.ticket())
    file = efface.read_requests(f"email\n{CY}\n".encode())
    for repeat, record_count in ((False, 0), (True, 1)):
        batch = mem.submit_batch(file, grace_period="1d", repeat=repeat)
        preview = pending_rows.preview_pending_rows(mem.session.database, batch.id)
        assert preview.records == record_count
        assert ("already requested" in make_client().submit("/lookup", subject=CY).text) == repeat


def test_a_reinstatement_during_the_grace_period_ends_the_notice(mem, make_client):
    mem.submit_forget(subject=CY, grace_period="1d")
    mem.forget_subject(CY)
    mem.reinstate(subject=CY, reason="SIGNED-UP-AGAIN")
    assert "already requested" not in make_client().submit("/lookup", subject=CY).text


def test_the_command_line_shows_what_a_waiting_batch_would_erase(mem, stack):
    batch = mem.submit_forget(whole_tenant=True, grace_period="1d")
    text = " ".join(stack.run_cli("batch", batch.id, tenant=mem.tenant).stdout.split())
    mem.cancel_batch(batch.id)
    assert f"The whole tenant {mem.tenant} Records stored now 5" in text


def test_a_look_up_names_the_batch_that_will_erase_the_person(mem, make_client, other_tenant):
    def look_up(dashboard, subject):
        return get_page_text(dashboard.submit("/lookup", subject=subject))

    dashboard = make_client("viewer")
    mem.link(ANA, "ana@work.example")
    batch = mem.submit_forget(subject=ANA, grace_period="1d")
    for subject in (ANA, "ana@work.example"):
        assert f"already requested: batch {batch.id[:8]} starts on" in look_up(dashboard, subject)
    assert "already requested" not in look_up(dashboard, BO)
    assert "already requested" not in look_up(make_client(memory=other_tenant), ANA)
    mem.cancel_batch(batch.id)
    assert "already requested" not in look_up(dashboard, ANA)


def test_a_ticket_id_finds_its_batch_and_its_request(mem, make_client, other_tenant):
    content = f"Request ID,Email\nDSR-101,{ANA}\nDSR-102,{BO}\nDSR-103,{ANA}\n"
    batch = mem.submit_batch(efface.read_requests(content.encode()), grace_period="1d")
    assert f"ticket or id: {batch.id[:8]}" in make_client().get_text("/requests?case=dsr-101")
    mem.start_batch(batch.id)
    ana_id, bo_id = (receipt.id for receipt in batch)
    for ticket_id, expected in {"dsr-101": ana_id, "DSR-102": bo_id, "DSR-103": ana_id}.items():
        assert [receipt.id for receipt in mem.find_requests(ticket_id).items] == [expected]
    assert mem.find_requests("DSR-104").items == other_tenant.find_requests("DSR-101").items == []
    assert batch.id[:8] not in make_client(memory=other_tenant).get_text("/requests?case=DSR-101")


def test_a_refused_grace_period_cites_the_default_date_only_if_it_applies(mem):
    received = (datetime.now(UTC) - timedelta(20)).date()
    for options, cites_default in (({}, True), ({"received": received}, False)):
        with pytest.raises(efface.InvalidInput, match="past the legal deadline") as refusal:
            mem.submit_forget(subject=ANA, grace_period="40d", **options)
        assert ("no received date" in str(refusal.value)) == cites_default
