"""Forgotten people who are back in a connected store, exports from stores, and external copies."""

import json
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from application import make_email_address
from backup_helpers import dump_database, restore_database
from harness import QUICK_EMBEDDER, Stack, wait_until

import efface
from efface.local.state import get_local_url
from efface_registry.repositories import reapply

STORE_SETTINGS = """
[stores.sessions]
type = "redis"
tenant = "club"
new_tenant = true
by = "subject"
url = "{app.redis_url}"
keys = ["club:session:{{id}}"]
persist = false

[stores.photos]
type = "redis"
tenant = "club"
new_tenant = true
by = "reference"
url = "{app.redis_url}"
keys = ["club:photo:{{id}}"]
persist = false

[stores.archived]
type = "archived_store:ArchivedStore"
tenant = "bank"
new_tenant = true
by = "subject"
path = "copies"
external_retention_days = 30
"""
LATER_STORE = """
[stores.invites]
type = "redis"
tenant = "club"
by = "subject"
url = "{app.redis_url}"
keys = ["club:invite:{{id}}"]
persist = false
"""


@pytest.fixture(scope="module")
def club_stack(tmp_path_factory, app):
    stack = Stack(tmp_path_factory.mktemp("club"), QUICK_EMBEDDER + STORE_SETTINGS.format(app=app))
    (stack.home / "copies").mkdir()
    yield stack.start()
    stack.stop()


@pytest.fixture
def club(club_stack, app):
    with club_stack.connect("club") as memory:
        yield memory
    for key in app.cache.keys("club:*"):
        app.cache.delete(key)


@pytest.fixture
def bank(club_stack):
    with club_stack.connect("bank") as memory:
        yield memory
        for file in (club_stack.home / "copies").iterdir():
            file.unlink()
        if memory.list_connected_stores()[0].external_copies:
            memory.confirm_removal("archived", reason="TEARDOWN")


def create_sessions(app, *ids):
    app.cache.mset({f"club:session:{id}": "token" for id in ids})


def list_sessions(app):
    return {key.decode().rpartition(":")[2] for key in app.cache.keys("club:session:*")}


def forget_and_restore(memory, app, *ids):
    for id in ids:
        memory.forget_subject(id)
    create_sessions(app, *ids)


def get_findings(memory):
    return {(finding.store, finding.kind): finding.count for finding in memory.audit().findings}


def get_store(memory, name):
    [store] = [store for store in memory.list_connected_stores() if store.name == name]
    return store


def connect_api(stack, memory):
    return httpx2.Client(
        base_url=wait_until(lambda: get_local_url(stack.home)),
        headers={"Authorization": f"Bearer {memory.create_token('admin').token}"},
        trust_env=False,
        timeout=60,
    )


def test_an_audit_finds_restored_people_and_reapply_erases_only_them(club, club_stack, app):
    ana, ana_alias, ben, reinstated, held, other_tenants, cy = (
        make_email_address() for _ in range(7)
    )
    club.link(ana, ana_alias)
    forget_and_restore(club, app, ana, reinstated, held)
    club.forget_subject(ben)
    club.reinstate(subject=reinstated, reason="SIGNUP")
    club.hold(held, reason="LIT-1")
    club.for_tenant("bank").forget_subject(other_tenants)
    create_sessions(app, ana_alias, ben.upper(), other_tenants, cy)

    audit = club.audit()
    assert [(f.store, f.kind, f.count) for f in audit.findings] == [
        ("sessions", "forgotten_people", 2)
    ]
    assert list(audit.unscanned) == ["photos"]
    assert get_store(club, "sessions").findings == audit.findings
    with connect_api(club_stack, club) as api:
        assert 'efface_store_forgotten_people{store="sessions"} 2.0' in api.get("/metrics").text
    assert club.preview_reapply("sessions") == efface.ReapplyPreview("sessions", 2, 0, 0)
    with pytest.raises(efface.WriteConflict, match="max_people is 1"):
        club.reapply("sessions", max_people=1)
    assert len(list_sessions(app)) == 7

    result = club.reapply("sessions", case="RESTORE-1", wait="scrubbed")
    assert list_sessions(app) == {reinstated, held, other_tenants, cy}
    receipts = [club.receipt(id) for id in result.requests]
    assert sorted((r.entries, r.case, r.status) for r in receipts) == [
        (1, "RESTORE-1", "scrubbed"),
        (2, "RESTORE-1", "scrubbed"),
    ]
    assert efface.verify(club.certificate(receipts[0].id), club.public_key())["entries"]
    wait_until(lambda: not get_store(club, "sessions").findings)
    assert club.reapply("sessions").requests == []
    assert club_stack.find_residue(ana, ana_alias, ben) == {}

    club.release(held, reason="LIT-1")
    assert len(club.reapply("sessions").requests) == 1
    assert list_sessions(app) == {reinstated, other_tenants, cy}


def test_an_open_request_is_no_finding(club, club_stack, app):
    create_sessions(app, ana := make_email_address())
    with club_stack.pause_processes("sessions"):
        receipt = club.forget_subject(ana, wait="fenced")
        assert club.preview_reapply("sessions").people == 0
    assert club.receipt(receipt.id, "erased").entries == 1


@pytest.mark.parametrize("change", ["reinstate", "hold"])
def test_a_change_after_the_scan_stops_that_persons_erasure(club, app, monkeypatch, change):
    forget_and_restore(club, app, ana := make_email_address(), make_email_address())
    reapply_forgets = reapply.reapply_forgets

    def change_then_reapply(*arguments):
        getattr(club, change)(subject=ana, reason="LATE")
        return reapply_forgets(*arguments)

    monkeypatch.setattr(reapply, "reapply_forgets", change_then_reapply)
    assert len(club.reapply("sessions").requests) == 1
    assert list_sessions(app) == {ana}


@pytest.mark.parametrize(
    ("store", "message"),
    [("sesions", "not one of"), ("archived", "not one of"), ("photos", "by reference")],
)
def test_reapply_refuses_a_store_that_it_cannot_search(club, store, message):
    with pytest.raises(efface.InvalidInput, match=message):
        club.reapply(store)


def test_the_command_asks_first_and_leaves_an_unverified_integer(club, club_stack, app):
    forget_and_restore(club, app, ana := make_email_address(), "5")
    create_sessions(app, "55")
    command = ("stores", "reapply", "sessions")
    preview = club_stack.run_cli_json(*command, "--dry-run", tenant="club")["preview"]
    assert (preview["people"], preview["unverified"]) == (1, 1)
    assert "confirm with --yes" in club_stack.run_cli(*command, tenant="club").stderr
    assert list_sessions(app) == {ana, "5", "55"}
    process = club_stack.run_cli(*command, "--yes", tenant="club")
    assert (process.returncode, "--include-unverified" in process.stdout) == (3, True)
    assert list_sessions(app) == {"5", "55"}
    with connect_api(club_stack, club) as api:
        body = {"store": "sessions", "include_unverified": True}
        assert api.post("/v1/stores/reapply", json=body | {"max_people": 0}).status_code == 409
        response = api.post("/v1/stores/reapply", json=body | {"max_people": 1})
    assert (response.status_code, len(response.json()["requests"])) == (200, 1)
    assert list_sessions(app) == {"55"}


def test_an_export_has_the_entries_of_every_linked_id_and_reference(club, app):
    ana, ben = make_email_address(), make_email_address()
    club.link(ana, "ana-7")
    club.track("photos", ["p1"], subjects=["ana-7"])
    club.track("photos", ["p2"], subjects=[ben])
    create_sessions(app, ana.upper(), ben)
    app.cache.hset("club:session:ana-7", "avatar", b"\xff")
    app.cache.mset({"club:photo:p1": "hers", "club:photo:p2": "his"})
    document = club.export(ana)
    assert sorted((e["store"], str(e["data"]["value"])) for e in document["entries"]) == [
        ("photos", "hers"),
        ("sessions", "token"),
        ("sessions", "{'avatar': 'base64:/w=='}"),
    ]
    assert (document["complete"], document["incomplete_stores"]) == (True, [])
    assert json.loads("".join(club.stream_export(ana)))["entries"] == document["entries"]


def test_a_store_that_fails_part_way_makes_the_export_incomplete(club, app, monkeypatch):
    create_sessions(app, ana := make_email_address())

    def read_then_fail(client, key):
        yield {"value": "first"}
        raise OSError(ana)

    monkeypatch.setattr("efface_stores.connectors.redis_keys.read_key", read_then_fail)
    document = club.export(ana)
    assert (len(document["entries"]), document["complete"]) == (1, False)
    assert document["incomplete_stores"] == [{"store": "sessions", "reason": "OSError"}]


def test_a_store_that_cannot_export_is_listed_in_each_interface(bank, club_stack):
    expected = [{"store": "archived", "reason": "its connector cannot export"}]
    document = club_stack.run_cli_json("export", "--subject", "ana", tenant="bank", code=3)
    assert (document["complete"], document["incomplete_stores"]) == (False, expected)
    with connect_api(club_stack, bank) as api:
        assert api.post("/v1/export", json={"subject": "ana"}).json()["complete"] is False


def test_drift_is_a_finding_and_fails_the_stores_check(bank, club_stack):
    (club_stack.home / "copies/drift").touch()
    assert get_findings(bank) == {("archived", "drift"): 1}
    [store] = club_stack.run_cli_json("stores", "connected", tenant="bank")["stores"]
    assert (store["method"], store["check_error"], store["findings"][0]["kind"]) == (
        "overwritten",
        "the table notes is not in the plan",
        "drift",
    )


def forget_new_person(memory):
    return memory.forget_subject(make_email_address(), wait="scrubbed")


def test_an_external_copy_stays_in_certificates_until_its_removal(bank, club, club_stack):
    earlier = forget_new_person(bank)
    for name in ("archive", "standby"):
        (club_stack.home / f"copies/{name}.copy").touch()
    affected = forget_new_person(bank)
    assert (affected.status, affected.stalled, len(affected.residue)) == ("scrubbed", False, 2)
    assert f"{datetime.now(UTC) + timedelta(30):%Y-%m-%d}" in affected.residue[0]
    assert bank.status().residue == bank.receipt(earlier.id).residue == []
    assert forget_new_person(club).residue == []

    (club_stack.home / "copies/archive.copy").unlink()
    assert get_findings(bank) == {}
    assert len(forget_new_person(bank).residue) == 2
    claims = efface.verify(bank.certificate(affected.id), bank.public_key())
    assert claims["residue"] == affected.residue

    archive, standby = sorted(get_store(bank, "archived").external_copies, key=lambda c: c.id)
    assert (archive.ended_at is not None, standby.ended_at) == (True, None)
    for memory, copy_id in ((club, None), (bank, archive.id + 10**6)):
        with pytest.raises(efface.InvalidInput):
            memory.confirm_removal("archived", reason="WIPED", copy_id=copy_id)
    command = ("stores", "confirm-removal", "archived", "--reason", "WIPED", "--copy", archive.id)
    position = club_stack.run_cli_json(*command, tenant="bank")["position"]
    query = "SELECT kind, reason FROM efface.ledger WHERE position = %s"
    assert club_stack.run_sql(query, position) == [("remove_copy", "WIPED")]
    assert bank.receipt(affected.id).residue == affected.residue[1:]

    bank.confirm_removal("archived", reason="REBUILT")
    assert len(forget_new_person(bank).residue) == 1  # The standby still receives data.
    assert bank.receipt(affected.id).residue == []


def test_an_external_copy_leaves_a_receipt_when_its_retention_has_passed(bank, club_stack):
    (club_stack.home / "copies/archive.copy").touch()
    expired, recent = forget_new_person(bank), forget_new_person(bank)
    club_stack.run_sql("UPDATE efface.external_copies SET started_at = now() - interval '40 d'")
    for receipt, age_days in ((expired, 31), (recent, 29)):
        club_stack.run_sql(
            "UPDATE efface.requests SET scrubbed_at = now() - %s WHERE position = %s",
            *(timedelta(age_days), receipt.position),
        )
    assert [len(bank.receipt(receipt.id).residue) for receipt in (expired, recent)] == [0, 1]


def test_a_store_that_is_connected_later_needs_none_of_the_old_ids(club_stack, app):
    ana, ben = make_email_address(), make_email_address()
    app.cache.mset({f"club:invite:{ana}": 1, f"club:invite:{ben}": 1})
    with club_stack.connect("club") as club:
        club.link(ana, make_email_address())
        club.forget_subject(ana, wait="scrubbed")
    club_stack.configure(QUICK_EMBEDDER + (STORE_SETTINGS + LATER_STORE).format(app=app))
    with club_stack.start().connect("club") as club:
        assert get_findings(club) == {("invites", "forgotten_people"): 1}
        club.reapply("invites", wait="scrubbed", timeout=30)
    assert app.cache.keys("club:invite:*") == [f"club:invite:{ben}".encode()]


def test_an_external_copy_outlives_a_restore_of_the_registry(bank, club_stack, tmp_path):
    backup = dump_database(club_stack, tmp_path)
    (club_stack.home / "copies/archive.copy").touch()
    bank.audit()
    (club_stack.home / "copies/archive.copy").unlink()
    bank.audit()
    expected = get_store(bank, "archived").external_copies
    assert len(expected) == 1
    restore_database(club_stack, backup)
    wait_until(bank.ticket)
    assert get_store(bank, "archived").external_copies == expected
