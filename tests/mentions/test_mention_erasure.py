"""Finding mentions, and erasing them under the person's own request."""

import asyncio

import httpx2
import pytest
from backup_helpers import dump_database, restore_database
from harness import make_canary

import efface
from efface.documents.statement import build_statement
from efface.local.state import get_local_url
from efface.mentions import scan
from efface_registry.repositories import erasures, mentions

ANA, BEN, CY = "ana@example.com", "ben@example.com", "cy@example.com"
ORG = "org:acme"


def write_records(mem):
    mem.write(f"user:{ANA}", "diet", "Ana avoids peanuts")
    mem.write(ORG, "address", f"Write to {ANA}", subjects=[BEN])
    mem.write(ORG, "name", {"text": "Ana's birthday"})
    mem.write(ORG, "summary", "One birthday", sources=[(ORG, "name")])
    mem.write(ORG, "fruit", f"A banana for jo{ANA}", subjects=[BEN])


def list_keys(mem):
    return sorted(record.key for record in mem.records(ORG))


def test_mentions_are_found_in_values_keys_and_scopes_of_one_tenant(mem):
    write_records(mem)
    mem.write(ORG, f"invite:{ANA}", 1)
    mem.write("team:Ana", "size", 1)
    mem.for_tenant(f"{mem.tenant}-2").write(ORG, "foreign", ANA)
    found = mem.find_mentions("ANA@example.com", ["ana"], limit=10)
    assert [(item.key, item.fields, item.has_identifier) for item in found.items] == [
        ("address", ["value"], True),
        ("name", ["value"], False),
        (f"invite:{ANA}", ["key"], True),
        ("size", ["scope"], False),
    ]
    assert (found.records, found.derived, found.shared, found.scanned) == (4, 1, 1, 7)
    assert ANA in found.items[0].excerpt
    assert "ana" not in repr(found).lower()
    assert mem.find_mentions("anna@example.com").records == 0
    assert mem.find_mentions("42").skipped_ids == 1


def test_a_scan_reads_every_page_whatever_the_size_of_its_values(mem, monkeypatch):
    monkeypatch.setattr(mentions, "_PAGE_SIZE", 4)
    monkeypatch.setattr(mentions, "_PAGE_BYTES", 300)
    mem.write_many({"scope": ORG, "key": str(n), "value": "x " * n**2 + ANA} for n in range(20))
    found = mem.find_mentions(ANA)
    assert (found.records, found.scanned) == (20, 20)
    assert all(ANA in item.excerpt for item in found.items)
    monkeypatch.setattr(scan, "MAX_MENTIONS", 19)
    with pytest.raises(efface.InvalidInput, match="More than 19"):
        mem.forget_subject(ANA, include_mentions=True)
    assert mem.lookup(subject=ANA) is None


def test_linked_ids_are_searched_for_or_reported(mem):
    mem.write("user:cust-1042", "plan", f"Gold for {ANA}")
    mem.write(ORG, "note", "Call cust-1042")
    mem.link(ANA, "cust-1042")
    mem.link(ANA, "never-stored")
    found = mem.find_mentions(ANA)
    assert ([item.key for item in found.items], found.unknown_aliases) == (["note"], 0)
    mem.forget_subject(ANA, wait="scrubbed")
    found = mem.find_mentions(ANA)
    assert (found.records, found.unknown_aliases) == (0, 2)


def test_one_request_erases_mentions_and_stores_no_term(mem, stack):
    write_records(mem)
    name, unmatched_term = make_canary(), make_canary()
    key_id = stack.get_key_id(mem.write(ORG, "nickname", f"Hello {name}"))
    mem.replicate(ORG, "summary", to="org:copy")
    other_tenant = mem.for_tenant(f"{mem.tenant}-2")
    other_tenant.write(ORG, "address", ANA)
    mem.sync()
    options = {
        "include_mentions": True,
        "terms": ["Ana's", name, unmatched_term],
        "wait": "scrubbed",
    }
    receipt = mem.forget_subject(ANA, **options)
    assert receipt.records == 6
    assert (list_keys(mem), list_keys(other_tenant)) == (["fruit"], ["address"])
    assert not stack.has_key(key_id)
    assert stack.find_residue(name, unmatched_term) == {}
    assert mem.forget_subject(ANA, **options).id == receipt.id
    mem.write(ORG, "name", "The key is not fenced")


def test_mentions_of_a_forgotten_person_open_a_new_request(mem):
    write_records(mem)
    first = mem.forget_subject(ANA)
    with pytest.raises(efface.InvalidInput, match="include_mentions"):
        mem.forget_subject(ANA, terms=["Ana"])
    second = mem.forget_subject(ANA, include_mentions=True)
    assert (second.records, second.replayed, second.id != first.id) == (1, False, True)
    assert list_keys(mem) == ["fruit", "name", "summary"]


@pytest.mark.parametrize("held_subject", [ANA, BEN])
def test_a_hold_keeps_a_mention_until_its_release(mem, stack, held_subject):
    key_id = stack.get_key_id(mem.write(ORG, "address", ANA, subjects=[BEN]))
    mem.hold(held_subject, reason="LIT-1")
    assert mem.find_mentions(ANA).held == 1
    receipt = mem.forget_subject(ANA, include_mentions=True, wait="scrubbed")
    assert (receipt.status, list_keys(mem)) == ("held", [])
    assert stack.has_key(key_id)
    mem.release(held_subject, reason="LIT-1", wait="scrubbed")
    assert mem.receipt(receipt.id).status == "scrubbed"
    assert not stack.has_key(key_id)


def test_a_record_that_is_overwritten_after_the_scan_is_scanned_again(mem, stack, monkeypatch):
    old_key_id = stack.get_key_id(mem.write(ORG, "corrected", ANA))
    mem.write(ORG, "summary", "Derived from the mention", sources=[(ORG, "corrected")])
    mem.write(ORG, "extended", ANA)
    forget_target = erasures.forget_target

    def overwrite_then_forget(*arguments):
        monkeypatch.undo()
        mem.write(ORG, "corrected", "Nobody")
        mem.write(ORG, "extended", f"{ANA}, again")
        return forget_target(*arguments)

    monkeypatch.setattr(erasures, "forget_target", overwrite_then_forget)
    mem.forget_subject(ANA, include_mentions=True, wait="scrubbed")
    assert list_keys(mem) == ["corrected"]
    assert mem.read(ORG, "corrected").value == "Nobody"
    assert not stack.has_key(old_key_id)


def test_a_batch_scans_once_and_gives_each_request_its_mentions(mem):
    write_records(mem)
    mem.write(ORG, "both", f"{CY} and {ANA}")
    mem.write(f"user:{CY}", "friend", ANA)
    assert mem.preview_batch([ANA, CY]).mentions is None
    counts = mem.preview_batch([ANA, CY, "7"], count_mentions=True).mentions
    assert (counts.records, counts.scanned, counts.skipped_ids) == (2, 7, 1)
    batch = mem.forget_subjects([ANA, CY], include_mentions=True)
    assert batch.summary().records == 4
    assert list_keys(mem) == ["fruit", "name", "summary"]


def test_a_scheduled_batch_touches_no_mention_until_it_starts(mem):
    for key in ("unchanged", "corrected"):
        mem.write(ORG, key, ANA)
    mem.write(ORG, "cancelled", CY)
    cancelled, started = (
        mem.submit_forget(subject=subject, include_mentions=True, grace_period="1d")
        for subject in (CY, ANA)
    )
    mem.cancel_batch(cancelled.id)
    mem.write(ORG, "corrected", "Nobody")
    assert (mem.preview(subject=ANA).records, len(list_keys(mem))) == (0, 3)
    mem.start_batch(started.id)
    started.wait("scrubbed")
    mem.forget_subject(CY)
    assert list_keys(mem) == ["cancelled", "corrected"]


def test_a_scheduled_erasure_states_that_later_mentions_remain(mem, stack):
    def get_scan_time(id):
        return efface.verify(mem.certificate(id), mem.public_key())["mentions_scanned_at"]

    batch = mem.submit_forget(subject=ANA, include_mentions=True, grace_period="1d")
    without_mentions = mem.submit_forget(subject=BEN, grace_period="1d")
    immediate = mem.submit_forget(subject=CY, include_mentions=True)
    mem.write(ORG, "late", ANA)
    for submitted in (batch, without_mentions, immediate):
        mem.start_batch(submitted.id)
        submitted.wait("scrubbed")
    [receipt] = batch
    assert list_keys(mem) == ["late"]
    assert get_scan_time(receipt.id) == get_scan_time(batch.id) is not None
    assert [get_scan_time(other.id) for other in (without_mentions, immediate)] == [None, None]
    assert "searched for at" in stack.run_cli("receipt", receipt.id, tenant=mem.tenant).stdout
    statement = build_statement(efface.verify(mem.certificate(receipt.id), mem.public_key()))
    assert "written after that search were not erased" in statement.limits[-1]

    repeated = mem.forget_subject(ANA, include_mentions=True, wait="scrubbed")
    assert (list_keys(mem), get_scan_time(repeated.id)) == ([], None)


def test_erased_and_staged_mentions_outlive_a_restore(new_stack, tmp_path):
    stack = new_stack().start()
    with stack.connect() as mem:
        write_records(mem)
        mem.write(ORG, "staged", CY)
        backup = dump_database(stack, tmp_path)
        receipt = mem.forget_subject(ANA, include_mentions=True, terms=["birthday"])
        with stack.pause_processes("scheduler"):
            file = efface.read_requests(f"email\n{CY}\n".encode(), "requests.csv")
            batch_id = mem.submit_batch(file, include_mentions=True).id
            scheduled = mem.submit_forget(subject="di", include_mentions=True, grace_period="1d")
            assert list_keys(mem) == ["fruit", "staged"]
            restore_database(stack, backup)
    with stack.connect() as mem:
        assert mem.receipt(receipt.id, "scrubbed").records == 4
        mem.batch(batch_id).wait("scrubbed")
        assert mentions.get_batch_scan_time(mem.session.database, scheduled.id)
        assert list_keys(mem) == ["fruit"]


def test_the_command_line_previews_before_it_erases(mem, stack, tmp_path):
    write_records(mem)
    target = ("--subject", ANA, "--term", "Ana's")
    assert "Ana's birthday" in stack.run_cli("mentions", *target, tenant=mem.tenant).stdout
    unconfirmed = stack.run_cli("forget", *target, "--include-mentions", tenant=mem.tenant)
    assert (unconfirmed.returncode, "birthday" in unconfirmed.stdout) == (2, True)
    assert len(list_keys(mem)) == 4
    (requests := tmp_path / "requests.csv").write_text(f"email\n{ANA}\n")
    stack.run_cli_json("forget", str(requests), "--include-mentions", "--yes", tenant=mem.tenant)
    assert list_keys(mem) == ["fruit", "name", "summary"]
    stack.run_cli_json("forget", *target, "--include-mentions", "--yes", tenant=mem.tenant)
    assert list_keys(mem) == ["fruit"]


def test_http_and_async_clients_find_and_erase_mentions(mem, stack):
    write_records(mem)
    term = make_canary()
    body = {"subject": ANA, "terms": ["birthday", term]}

    def send_json(role, path, document):
        headers = {"Authorization": f"Bearer {mem.create_token(role).token}"}
        url = get_local_url(stack.home) + path
        return httpx2.post(url, json=document, headers=headers | {"Idempotency-Key": "first"})

    assert asyncio.run(efface.AsyncClient(mem).find_mentions(ANA)).records == 1
    assert send_json("eraser", "/v1/mentions", body).json()["records"] == 3
    assert send_json("eraser", "/v1/mentions", body | {"limit": 1}).status_code == 403
    assert len(send_json("admin", "/v1/mentions", body | {"limit": 1}).json()["items"]) == 1
    for _ in range(2):
        erasure = send_json("eraser", "/v1/erasures", body | {"include_mentions": True})
        assert erasure.json()["records"] == 4
    assert list_keys(mem) == ["fruit"]
    assert stack.find_residue(term, term.encode().hex()) == {}
