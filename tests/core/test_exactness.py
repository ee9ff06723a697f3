"""Holds, overwrites, identifiers and tenants: a call affects what its caller meant, and no more."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest
from harness import make_canary

import efface

ANA = "ana@example.com"
PASTED_FORMS = [
    "mailto:Ana@example.com",
    "mailto:ana%40example.com?subject=Erasure",
    "Ana Silva <ana@example.com>",
    '"Silva, Ana" <ANA@example.com>',
    "ana@example.com <ana@example.com>",
    "<ana@example.com>",
    "user:ana@example.com",
    "SMTP:ana@example.com",
    "'ana@example.com",
    "\u201cana@example.com\u201d",
    "ana%40example.com",
    "ana\uff20example.com",
    "ana @example.com",
    "\u200eana@example.com",
    "\u202aana@example.com\u202c",
    "ana\u200e@example.com",
]
ID = uuid.UUID("0b9c6f0e-5c1d-4e0a-9a57-3f1f6f3c2d11")
EQUIVALENT_IDS = [
    *((ANA, form) for form in PASTED_FORMS),
    ("ana@münchen.example", "ana@XN--mnchen-3ya.example"),
    (str(ID), ID.hex.upper()),
    (ID.hex, ID.hex.upper()),
    (str(ID), f"{{{ID}}}"),
    (str(ID), ID.urn),
]


def list_keys(mem, scope="org:acme"):
    return sorted(record.key for record in mem.records(scope))


def test_a_repeated_release_does_not_end_another_hold(stack, mem):
    mem.write("user:ana", "evidence", evidence := make_canary())
    mem.write("user:bo", "note", "kept")
    mem.hold("ana", reason="CASE-1")
    mem.hold("ana", reason="CASE-2")
    receipt = mem.forget_subject("ana")
    assert mem.release("ana", reason="CASE-1") is None

    for reason in ("CASE-1", "case-2", "DONE"):
        with pytest.raises(efface.InvalidInput, match="no hold with that reason"):
            mem.release("ana", reason=reason)

    assert [hold.reason for hold in mem.holds()] == ["CASE-2"]
    assert mem.receipt(receipt.id).status == "held"
    assert stack.find_decryptable(evidence)
    assert mem.read("user:bo", "note").value == "kept"


def test_a_hold_reports_how_many_records_it_protects(mem):
    for value in ("first", "second"):
        mem.write("user:ana", value, value)
    mem.write("user:bo", "note", "text")
    assert mem.hold("ana", reason="CASE-1").records == 2
    assert mem.hold("anna", reason="CASE-1").records == 0


@pytest.mark.parametrize(("stored_id", "typed_id"), EQUIVALENT_IDS)
def test_every_form_of_an_id_names_the_same_person(mem, stored_id, typed_id):
    mem.write("org:acme", "stored", "text", subjects=[stored_id])
    mem.write("org:acme", "typed", "text", subjects=[typed_id])
    mem.write(f"user:{typed_id}", "own", "text")
    mem.write("org:acme", "other", "text", subjects=["bo@example.com"])
    assert mem.hold(typed_id, reason="CASE-1").records == 3

    assert mem.forget_subject(stored_id).status == "held"
    assert mem.release(stored_id, reason="CASE-1").records == 3

    assert mem.lookup(subject=typed_id).receipt.records == 3
    assert list_keys(mem) == ["other"]
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:acme", "late", "text", subjects=[typed_id])


@pytest.mark.parametrize(
    "text", ["ana@example.com, bo@example.com", "bo@example.com <ana@example.com>", f"Ana ({ANA})"]
)
def test_an_address_among_other_text_is_refused(mem, text):
    with pytest.raises(efface.InvalidInput, match="other text") as raised:
        mem.forget_subject(text)
    assert "ana" not in str(raised.value).lower()


def test_a_mapping_is_not_a_list_of_ids(mem):
    mem.write("user:email", "note", "kept")
    for call in (mem.forget_subjects, mem.preview_batch):
        with pytest.raises(efface.InvalidInput, match="list"):
            call({"email": "zed@example.com"})
    assert mem.read("user:email", "note").value == "kept"


def test_an_overwrite_that_names_no_lineage_keeps_that_of_the_live_record(stack, mem):
    mem.write("user:ana", "diet", "vegan")
    mem.write("org:acme", "by-subject", "draft", subjects=["ana"])
    mem.write("org:acme", "by-source", "draft", sources=[("user:ana", "diet")])
    mem.write("org:acme", "by-command", "draft", subjects=["ana"])
    mem.write("org:acme", "clean", "draft", subjects=["ana"])
    mem.write("org:acme", "deleted", "draft", subjects=["ana"])
    mem.delete("org:acme", "deleted")

    for key in ("by-subject", "by-source", "deleted"):
        mem.write("org:acme", key, "edited")
    mem.write("org:acme", "clean", "edited", subjects=[])
    stack.run_cli_json("write", "org:acme", "by-command", "edited", tenant=mem.tenant)
    row = {"scope": "org:acme", "key": "in-one-call", "value": "text"}
    mem.write_many([row | {"subjects": ["ana"]}, row, row])

    for key in ("by-subject", "in-one-call"):
        assert mem.read("org:acme", key).subjects == ["ana"]
    mem.forget_subject("ana")
    assert list_keys(mem) == ["clean", "deleted"]


@pytest.mark.parametrize(("scope", "ttl"), [("session:s", None), ("org:acme", 60)])
def test_an_update_with_expect_keeps_the_expiry_unless_it_gives_one(mem, scope, ttl):
    generation = mem.write(scope, "key", 1, ttl=ttl)
    expires_at = mem.read(scope, "key").expires_at

    generation = mem.write(scope, "key", 2, expect=generation)
    assert mem.read(scope, "key").expires_at == expires_at

    mem.write(scope, "key", 3, expect=generation, ttl=timedelta(days=7))
    assert mem.read(scope, "key").expires_at > datetime.now(UTC) + timedelta(days=6)


@pytest.mark.parametrize("is_swept", [False, True])
@pytest.mark.parametrize("target", ["key", "subject"])
def test_the_reason_describes_the_primary_record_and_not_its_replica(stack, mem, is_swept, target):
    generation = mem.write("user:ana", "diet", "vegan")
    mem.replicate("user:ana", "diet", to="org:acme")
    with stack.pause_processes(*([] if is_swept else ["scheduler"])):
        stack.expire_record(generation)
        if is_swept:
            stack.wait_for_sweep(generation)
        receipt = mem.forget("user:ana", "diet") if target == "key" else mem.forget_subject("ana")
    assert (receipt.reason, receipt.records) == ("ttl_expired", 1)


@pytest.mark.parametrize("code", ["cust-81723", "CUST-81723", "DSR/cust-81723"])
def test_a_code_that_holds_the_persons_id_is_refused(stack, mem, code):
    mem.write("user:cust-81723", "note", "kept")
    for call in (
        lambda: mem.forget_subject("cust-81723", case=code),
        lambda: mem.forget("user:cust-81723", "note", case=code),
        lambda: mem.forget_scope("user:cust-81723", case=code),
        lambda: mem.forget_subjects(["bo", "cust-81723"], case=code),
        lambda: mem.hold("cust-81723", reason=code),
        lambda: mem.reinstate(subject="cust-81723", reason=code),
    ):
        with pytest.raises(efface.InvalidInput, match="person's id"):
            call()
    assert not stack.run_sql("SELECT FROM efface.ledger WHERE reason = %s", code)
    assert mem.forget_subject("7", case="DSR-7").case == "DSR-7"


def test_an_extension_after_the_deadline_is_recorded_as_late(mem):
    today = datetime.now(UTC).date()
    overdue = mem.forget_subject("ana", received=today - timedelta(days=40))
    timely = mem.forget_subject("bo", received=today - timedelta(days=5))
    original = mem.clock(overdue.id)

    late_clock, timely_clock = mem.extend(overdue.id), mem.extend(timely.id)

    assert (late_clock.due, late_clock.extended_late) == (original.due, True)
    assert mem.clock(overdue.id) == late_clock
    assert (timely_clock.due > today + timedelta(days=60), timely_clock.extended_late) == (1, 0)


def test_a_tenant_without_data_is_refused_unless_it_is_declared_new(stack, mem):
    mem.write("user:ana", "note", "kept")
    file = efface.read_requests(b"User ID\nana\n")
    for tenant in (None, mem.tenant.upper()):
        with efface.connect(stack.home, tenant) as wrong_tenant_client:
            for call in (
                lambda: wrong_tenant_client.forget_subject("ana"),
                lambda: wrong_tenant_client.forget_subjects(["ana"]),
                lambda: wrong_tenant_client.submit_batch(file),
                lambda: wrong_tenant_client.preview_batch(file),
                lambda: wrong_tenant_client.preview(subject="ana"),
                lambda: wrong_tenant_client.lookup(subject="ana"),
                lambda: wrong_tenant_client.hold("ana", reason="CASE-1"),
                lambda: wrong_tenant_client.link("ana", "1001"),
                lambda: wrong_tenant_client.export("ana"),
                lambda: wrong_tenant_client.create_token("eraser"),
                lambda: wrong_tenant_client.sign_in_link("http://localhost"),
            ):
                with pytest.raises(efface.InvalidInput, match="tenant"):
                    call()
    assert mem.read("user:ana", "note").value == "kept"

    command, tenant = ("token", "create", "--role", "writer"), make_canary()
    assert stack.run_cli(*command, tenant=tenant).returncode == 2
    assert stack.run_cli(*command, "--new-tenant", tenant=tenant).returncode == 0
    assert mem.for_tenant(tenant).forget_subject("ana").matched_nothing


def test_an_idempotency_key_is_invalidated_by_a_reinstatement(stack, mem):
    def enqueue_and_wait():
        with stack.connect_postgres() as connection:
            batch_id = mem.enqueue_forget(connection, ["ana"], idempotency_key="account-7")
        mem.batch(batch_id).wait("erased")
        return batch_id

    mem.write("user:bo", "note", "kept")
    first_id = enqueue_and_wait()
    assert enqueue_and_wait() == first_id
    mem.write("user:ana", "note", "new", ticket=mem.reinstate(subject="ana", reason="BACK"))

    second_id = enqueue_and_wait()

    assert second_id != first_id
    assert (list_keys(mem, "user:ana"), list_keys(mem, "user:bo")) == ([], ["note"])
    assert enqueue_and_wait() == second_id
