"""Scheduled, cancelled and approved batches with a connected store, and after a restore."""

import httpx2
import pytest
from backup_helpers import dump_database, restore_database
from harness import QUICK_EMBEDDER, Stack, make_canary, wait_until

import efface
from efface.local.state import get_local_url
from efface_registry.actors import get_os_actor

STORE_SETTINGS = """
[stores.members]
type = "postgres"
tenant = "club"
by = "subject"
url = "{url}"
table = "members"
column = "email"
scrub = false
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory, app):
    app.run_sql("CREATE TABLE members (email text PRIMARY KEY)")
    settings = QUICK_EMBEDDER + STORE_SETTINGS.format(url=app.postgres.url)
    module_stack = Stack(tmp_path_factory.mktemp("deferred"), settings).start()
    yield module_stack
    module_stack.stop()
    app.run_sql("DROP TABLE members")


@pytest.fixture
def mem(stack):
    with stack.connect("club") as memory:
        yield memory


@pytest.fixture
def members(app, mem):
    """Four people who have a record and a row in the connected table."""
    app.run_sql("DELETE FROM members")
    emails = sorted(f"{make_canary()}@example.com" for _ in range(4))
    for email in emails:
        app.run_sql("INSERT INTO members VALUES (%s)", email)
        mem.write(f"user:{email}", "diet", "vegan")
    return emails


def list_members(app):
    return sorted(email for (email,) in app.run_sql("SELECT email FROM members"))


def get_identifier_key_id(stack, batch):
    query = """
        SELECT key_id FROM efface.staged_rows JOIN efface.contents ON generation = identifier
        WHERE batch = %s
    """
    [(key_id,)] = stack.run_sql(query, batch._number)
    return key_id


def test_scheduled_and_cancelled_batches_outlive_a_restore(stack, app, mem, members, tmp_path):
    cancelled_email, scheduled_email, erased_email, kept_email = members
    cancelled = mem.forget_subjects([cancelled_email], grace_period="1d")
    backup = dump_database(stack, tmp_path)
    file = efface.read_requests(f"Ticket,Email\nDSR-1,{scheduled_email}\n".encode())
    scheduled = mem.submit_batch(file, grace_period="1d")
    erased = mem.forget_subjects([erased_email], grace_period="1d")
    key_ids = [get_identifier_key_id(stack, batch) for batch in (cancelled, scheduled, erased)]
    mem.hold(cancelled_email, reason="CASE-1")
    mem.cancel_batch(cancelled.id)
    assert stack.run_sql("SELECT FROM efface.contents WHERE key_id = %s", key_ids[0]) == []
    wait_until(lambda: not stack.has_key(key_ids[0]))
    mem.start_batch(erased.id)
    erased.wait("scrubbed")

    restore_database(stack, backup)
    with stack.connect("club") as restored:
        statuses = [restored.batch(batch.id).summary().status for batch in (cancelled, scheduled)]
        assert statuses == ["cancelled", "scheduled"]
        # The store is asked again after a restore, and a scheduled batch can supply the id.
        restored.forget_subjects([erased_email], grace_period=0.01).wait("scrubbed")
        restored.batch(erased.id).wait("scrubbed")
        assert list_members(app) == [cancelled_email, scheduled_email, kept_email]
        restored.start_batch(scheduled.id)
        restored.batch(scheduled.id).wait("scrubbed")
        [result] = restored.batch(scheduled.id).iter_results()
        assert (result.ticket_id, result.result) == ("DSR-1", "scrubbed")
        assert list_members(app) == [cancelled_email, kept_email]
        assert restored.read(f"user:{cancelled_email}", "diet").value == "vegan"
    assert not any(map(stack.has_key, key_ids))
    assert stack.find_residue(scheduled_email, erased_email) == {}


def set_approval_required(stack, monkeypatch, value):
    with monkeypatch.context() as patch:  # No client or service has the setting.
        patch.setenv("EFFACE_REQUIRE_APPROVAL", value)
        process = stack.run_cli("migrate")
    assert process.returncode == 0, process.stderr


def test_no_interface_bypasses_approval(stack, app, mem, members, monkeypatch, tmp_path):
    forgotten_email, email, *kept_emails = members
    mem.forget_subject(forgotten_email, wait="scrubbed")
    token = mem.create_token("eraser")
    backup = dump_database(stack, tmp_path)
    set_approval_required(stack, monkeypatch, "true")
    restore_database(stack, backup)

    with stack.connect("club") as client:
        for forget in (
            lambda: client.forget_subject(email),
            lambda: client.forget(f"user:{email}", "diet"),
            lambda: client.link(forgotten_email, email, confirm=True),
            client.forget_tenant,
        ):
            with pytest.raises(efface.InvalidInput, match="require_approval"):
                forget()
        assert client.forget_subjects(kept_emails).summary().status == "awaiting_approval"
        document = stack.run_cli_json("forget", "--subject", email, tenant="club", code=3)
        assert client.start_batch(document["id"]).status == "awaiting_approval"
        with pytest.raises(efface.InvalidInput, match="another actor"):
            client.approve_batch(document["id"])
        assert list(client.batch(document["id"])) == []
        assert client.status().intake.awaiting_approval == 3
        assert list_members(app) == [email, *kept_emails]

        headers = {"Authorization": f"Bearer {token.token}"}
        url = f"{get_local_url(stack.home)}/v1"
        with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as api:
            wait_until(lambda: api.get("/due").status_code == 200)
            assert api.post("/erasures", json={"subject": email}).status_code == 422
            own_id = api.post("/batches", json={"ids": kept_emails}).json()["id"]
            assert api.post(f"/batches/{own_id}/approve").status_code == 422
            summary = api.post(f"/batches/{document['id']}/approve").json()
        assert (summary["actor"], summary["approved_by"]) == (get_os_actor(), token.id)
        client.batch(document["id"]).wait("erased")
        assert list_members(app) == kept_emails
        set_approval_required(stack, monkeypatch, "false")
        assert not client.is_approval_required()
