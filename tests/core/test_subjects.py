"""Holds, aliases and exports."""

import json

import pytest
from harness import make_canary, wait_until

import efface


def scrub_retired_records(stack, mem):
    """Trigger the routine scrub, and wait until a later scrub epoch completes."""

    def gather_retired():
        stack.run_sql("SELECT efface.collect_purged_generations(0, 100000)")
        return not stack.run_sql("SELECT FROM efface.tombstones WHERE state = 'purging'")

    wait_until(gather_retired)
    mem.forget_subject(make_canary(), wait="scrubbed")


def test_a_hold_keeps_bytes_through_forget_expiry_overwrite_and_delete(stack, mem):
    canaries = {
        key: make_canary() for key in ("forgotten", "expired", "overwritten", "deleted", "before")
    }
    generations = {key: mem.write("user:ana", key, canary) for key, canary in canaries.items()}
    key_ids = [*map(stack.get_key_id, generations.values())]
    mem.write("user:ana", "before", "overwritten just before the hold")
    mem.hold("ana", reason="CASE-1")
    mem.write("user:ana", "overwritten", "new")
    mem.delete("user:ana", "deleted")
    stack.expire_record(generations["expired"])
    stack.wait_for_sweep(generations["expired"])
    scrub_retired_records(stack, mem)
    assert {record["value"] for record in mem.export("ana")["records"]} > set(canaries.values())

    receipt = mem.forget_subject("ana", wait="scrubbed")
    assert (receipt.status, receipt.records, receipt.held) == ("held", 3, 7)
    with pytest.raises(efface.MemoryForgotten):
        mem.read("user:ana", "forgotten")
    assert mem.search("user:ana", canaries["forgotten"]) == mem.export("ana")["records"] == []
    scrub_retired_records(stack, mem)
    assert mem.status().scrub_watermark > receipt.position
    assert stack.find_decryptable(*canaries.values()) == {*canaries.values()}
    with pytest.raises(efface.CascadeIncomplete):
        mem.certificate(receipt.id)

    assert mem.release("ana", reason="CASE-1", wait="scrubbed").records == 7
    assert mem.receipt(receipt.id).status == "scrubbed"
    assert stack.find_residue(*canaries.values()) == {}
    assert not any(map(stack.has_key, key_ids))


def test_a_forget_erases_what_no_hold_covers(stack, mem):
    exclusive_canary, shared_canary = make_canary(), make_canary()
    mem.write("org:a", "own", exclusive_canary, subjects=["ana"])
    mem.write("org:a", "shared", shared_canary, subjects=["ana", "ben"])
    mem.write("org:a", "ben", "kept", subjects=["ben"])
    mem.hold("ben", reason="CASE-1")
    assert mem.preview(subject="ana").held == 1
    receipt = mem.forget_subject("ana")
    assert (receipt.status, receipt.held) == ("held", 1)
    wait_until(lambda: mem.status().scrub_watermark >= receipt.position)
    assert stack.find_residue(exclusive_canary) == {}
    assert stack.find_decryptable(exclusive_canary, shared_canary) == {shared_canary}

    mem.release("ben", reason="CASE-1", wait="fenced")
    assert mem.receipt(receipt.id, wait="scrubbed").status == "scrubbed"
    assert stack.find_residue(shared_canary) == {}
    assert not stack.find_decryptable(shared_canary)
    assert mem.read("org:a", "ben").value == "kept"


def test_each_of_several_holds_must_be_released(stack, mem):
    canary = make_canary()
    mem.write("user:ana", "k", canary)
    for reason in ("CASE-1", "CASE-2"):
        mem.hold("ana", reason=reason)
    mem.delete("user:ana", "k")
    with pytest.raises(efface.InvalidInput, match="CASE-1, CASE-2"):
        mem.release("ana", reason="CLOSED")
    assert mem.release("ana", reason="CASE-1") is None
    assert [hold.reason for hold in mem.holds()] == ["CASE-2"]
    scrub_retired_records(stack, mem)
    assert stack.find_decryptable(canary)
    mem.release("ana", reason="CASE-2")
    scrub_retired_records(stack, mem)
    assert not stack.find_decryptable(canary)
    assert stack.find_residue(canary) == {}


def test_the_ledger_rejects_free_text(mem):
    with pytest.raises(efface.InvalidInput, match="code"):
        mem.hold("ana", reason="ana@example.com is suing")


def test_a_forget_covers_every_alias_until_it_is_unlinked(mem):
    for id in ("ana@example.com", "1001", "ana-old", "mistake"):
        mem.write(f"user:{id}", "k", "text")
    mem.link("ana@example.com", "1001")
    mem.link("ana-old", "mistake")
    mem.link("1001", "ana-old")
    mem.unlink("mistake")
    assert sorted(mem.export("1001")["aliases"]) == ["ana-old", "ana@example.com"]
    assert mem.forget_subject("1001").records == 3
    assert mem.forget_subject("ana-old").replayed
    assert list(mem.scopes()) == ["user:mistake"]


def test_linking_to_a_forgotten_id_needs_confirmation_and_opens_a_request(stack, mem):
    old_id, new_id = make_canary(), make_canary()
    key_id = stack.get_key_id(mem.write(f"user:{new_id}", "k", "text"))
    first = mem.forget_subject(old_id)
    with pytest.raises(efface.InvalidInput, match="confirm"):
        mem.link(old_id, new_id)
    assert mem.read(f"user:{new_id}", "k")
    second = mem.link(old_id, new_id, confirm=True, wait="scrubbed")
    assert (second.records, second.position > first.position) == (1, True)
    assert stack.find_residue(old_id, new_id) == {}
    assert not stack.has_key(key_id)


def test_linking_two_forgotten_ids_does_not_reuse_one_receipt_for_both(stack, mem):
    key_id = stack.get_key_id(mem.write("user:ana", "k", canary := make_canary()))
    mem.hold("ana", reason="CASE-1")
    assert mem.forget_subject("ana").status == "held"
    mem.forget_subject("1001")

    assert mem.link("ana", "1001").status == "held"

    repeated = mem.forget_subject("ana")
    assert (repeated.status, repeated.replayed) == ("held", True)
    mem.release("ana", reason="CASE-1")
    mem.receipt(repeated.id, wait="scrubbed")
    assert not stack.has_key(key_id)
    assert stack.find_residue(canary) == {}


@pytest.mark.parametrize(
    "call",
    [
        lambda mem: mem.hold("ana", reason="CASE-1"),
        lambda mem: mem.link("ana", "ana@example.com"),
        lambda mem: mem.export("ana"),
        lambda mem: mem.preview(subject="ana"),
        lambda mem: mem.lookup(subject="ana"),
    ],
)
def test_no_call_about_a_person_guesses_the_tenant_when_others_hold_data(stack, mem, call):
    mem.write("user:ana", "k", "v")
    with (
        stack.connect() as default_client,
        pytest.raises(efface.InvalidInput, match="name the tenant"),
    ):
        call(default_client)


def test_a_link_in_a_forgotten_tenant_keeps_no_ids(stack, mem):
    mem.forget_tenant()
    mem.link(ana := make_canary(), alias := make_canary())
    mem.forget_tenant(wait="scrubbed")
    assert mem.export(ana)["aliases"] == []
    assert stack.find_residue(ana, alias) == {}


def test_a_hold_covers_an_alias_that_is_linked_later(mem):
    mem.write("user:1001", "k", "text")
    mem.hold("ana", reason="CASE-1")
    mem.link("ana", "1001")
    assert mem.forget("user:1001", "k").status == "held"
    assert mem.release("ana", reason="CASE-1").records == 1


def test_an_export_has_every_record_of_a_subject_and_flags_shared_records(mem):
    mem.write("user:ana", "diet", {"avoid": "peanuts"}, vector=[0.5] * 384)
    mem.write("user:ben", "diet", "vegan")
    mem.write("org:a", "menu", "both", sources=[("user:ana", "diet"), ("user:ben", "diet")])
    mem.replicate("user:ana", "diet", to="team:k")
    records = json.loads(json.dumps(mem.export("ana")))["records"]
    assert [
        (record["scope"], record["derived"], record["shared"], record["replica"])
        for record in records
    ] == [
        ("user:ana", False, False, False),
        ("org:a", True, True, False),
        ("team:k", False, False, True),
    ]
    assert (records[0]["value"], records[0]["vector"]) == ({"avoid": "peanuts"}, [0.5] * 384)
