"""A home that the release wrote is upgraded by `efface up`, and loses nothing."""

from datetime import timedelta

import httpx2
import numpy
import pytest
from harness import wait_until
from recording_embedder import LOG_NAME
from released_home import (
    EXPECTED,
    assert_erased,
    assert_matches,
    assert_records_match,
    extract_home,
    find_connected_stores,
    load_dump,
)

import efface
from efface.local.stack import run_database_only
from efface.local.state import get_local_url

ID_FORMS = EXPECTED["id_forms"]
FORMS_WITH_A_CANONICAL_ID = [form for form in ID_FORMS if ID_FORMS[form]["read"]["canonical_id"]]
# A hold is stored as a digest, so these are the forms that can be derived from a canonical id.
DERIVABLE_FORMS = ["mailto", "angle_brackets", "punycode", "hyphenless_lower", "hyphenless_upper"]


@pytest.fixture(scope="module")
def upgraded_stack(tmp_path_factory):
    stack = extract_home(tmp_path_factory.mktemp("released"))
    try:
        with run_database_only(stack.home) as settings:
            load_dump(settings.database_url)
        result = stack.run_cli("up", "--keyring-backup", tmp_path_factory.mktemp("backup"))
        assert result.returncode == 0, result.stderr
        yield stack
    finally:
        stack.stop()


@pytest.fixture(scope="module")
def shop(upgraded_stack):
    with efface.connect(upgraded_stack.home, "shop") as client:
        yield client


@pytest.fixture(scope="module")
def clinic(shop):
    return shop.for_tenant("clinic")


def test_every_record_reads_as_it_did(shop):
    assert_records_match(shop)


def test_every_record_is_found_by_search_and_none_is_embedded_again(upgraded_stack, shop):
    shop.sync()
    for entry in EXPECTED["records"]:
        client, keyword = shop.for_tenant(entry["tenant"]), entry["text"].split()[-1]
        vector = None if (axis := entry["vector_axis"]) is None else numpy.eye(384)[axis].tolist()
        [keyword_hit] = client.search(entry["scope"], keyword, mode="keyword")
        [vector_hit] = client.search(entry["scope"], keyword, vector=vector, mode="vector", limit=1)
        assert (keyword_hit.key, vector_hit.key) == (entry["key"], entry["key"])
        assert vector_hit.score > 0
    assert shop.audit().findings == []
    embedded_texts = (upgraded_stack.home / LOG_NAME).read_text()
    texts = {entry["text"] for entry in EXPECTED["records"]}
    assert {text for text in texts if text in embedded_texts} == {EXPECTED["unindexed_text"]}


def test_expired_deleted_and_overwritten_records_stay_gone(shop):
    for scope, key in (("session:short", "cart"), ("org:acme", "deleted")):
        with pytest.raises(efface.MemoryNotFound):
            shop.read(scope, key)
    assert shop.search("user:ana@example.com", "overwritten", mode="keyword") == []


def test_the_ttl_of_a_scope_applies_to_new_writes(shop):
    shop.write("cache:prices", "lamp", 12)
    record = shop.read("cache:prices", "lamp")
    assert record.expires_at - record.written_at == timedelta(days=36_500)


def test_fences_and_reinstatements_stand(upgraded_stack, shop):
    assert_erased(upgraded_stack, shop, "erased@example.com")
    for scope, key in (
        ("user:erased@example.com", "new"),
        ("org:acme", "secret"),
        ("team:gone", "new"),
    ):
        with pytest.raises(efface.MemoryForgotten):
            shop.write(scope, key, "Late", ticket=shop.ticket())
    with pytest.raises(efface.MemoryForgotten):
        shop.write("user:returned@example.com", "note", "Queued before the forget")
    shop.write("user:returned@example.com", "note", "Fresh", ticket=shop.ticket())
    assert shop.lookup(subject="returned@example.com").reinstated


def test_a_tenant_whose_records_were_all_erased_is_still_known(shop):
    assert shop.for_tenant("closed").lookup(subject="ana@example.com").receipt.records == 1


def test_receipts_are_unchanged_and_old_and_new_certificates_verify(shop):
    assert shop.public_key() == EXPECTED["public_key"]
    for request in EXPECTED["requests"]:
        client, receipt = shop.for_tenant(request["tenant"]), request["receipt"]
        assert_matches(client.receipt(receipt["id"]), receipt)
        for certificate in (request["certificate"], client.certificate(receipt["id"])):
            claims = efface.verify(certificate, EXPECTED["public_key"])
            assert (claims["id"], claims["hash"]) == (receipt["id"], receipt["hash"])


def test_the_ledger_continues_the_released_chain(upgraded_stack, shop):
    receipt = shop.forget("org:acme", "never-written")
    assert upgraded_stack.run_cli_json("ledger", "verify")["position"] >= receipt.position
    entries = upgraded_stack.run_cli_json("ledger", "export")
    assert_matches(entries[EXPECTED["ledger"]["position"] - 1], EXPECTED["ledger"])


def test_a_finished_batch_keeps_its_results(shop):
    expected = EXPECTED["finished_batch"]
    batch = shop.batch(expected["summary"]["id"])
    assert_matches(batch.summary(), expected["summary"])
    assert_matches(list(batch.outcomes()), expected["outcomes"])
    for certificate in (expected["certificate"], shop.certificate(batch.id)):
        assert efface.verify(certificate, EXPECTED["public_key"])["id"] == batch.id


def test_the_workers_finish_a_queued_batch(upgraded_stack, shop):
    assert EXPECTED["queued_batch"]["queued"] == 2
    batch = shop.batch(EXPECTED["queued_batch"]["id"])
    wait_until(lambda: batch.summary().status == "scrubbed", 90)
    outcomes = [(row.records, row.matched_nothing, str(row.due)) for row in batch.outcomes()]
    assert outcomes == [(1, False, "2027-01-01"), (0, True, "2027-01-02")]
    assert_erased(upgraded_stack, shop, "queued@example.com")


def test_the_workers_finish_an_open_request(upgraded_stack, shop):
    receipt = shop.receipt(EXPECTED["open_request"], "scrubbed")
    assert receipt.cascaded == ["chunks", "contacts", "embedding_cache"]
    assert "inverted_index" in receipt.skipped  # It was rebuilt, from live records only.
    assert_erased(upgraded_stack, shop, "open@example.com")
    assert not list(upgraded_stack.home.glob("stores/*/data/*/"))


def test_a_forget_follows_released_aliases_lineage_replicas_and_references(upgraded_stack, shop):
    shop.release("bo@example.com", reason="CASE-3")  # Bo shares one of the records.
    assert len(list(shop.records("org:lineage"))) == 5
    receipt = shop.forget_subject("1001", wait="scrubbed")
    assert (receipt.status, receipt.records, receipt.skipped) == ("scrubbed", 6, [])
    assert list(shop.records("org:lineage")) == []
    assert_erased(upgraded_stack, shop, "tracked@example.com")


def test_a_held_request_keeps_its_clock_and_finishes_at_the_last_release(upgraded_stack, shop):
    request_id, address = EXPECTED["held_request"]["id"], "held@example.com"
    assert_matches(shop.holds()[:2], EXPECTED["holds"][:2])
    assert_matches(shop.clock(request_id), EXPECTED["held_request"]["clock"])
    assert request_id in [clock.request for clock in shop.due()]

    assert shop.release(address, reason="CASE-1") is None
    assert shop.receipt(request_id).status == "held"
    assert find_connected_stores(upgraded_stack, address) == {"contacts", "chunks"}

    assert shop.release(address, reason="CASE-2", wait="scrubbed").records == 1
    assert shop.receipt(request_id, "scrubbed").status == "scrubbed"
    assert_erased(upgraded_stack, shop, address)


@pytest.mark.parametrize(("token_name", "status_code"), [("token", 200), ("revoked_token", 401)])
def test_a_token_keeps_its_state(upgraded_stack, token_name, status_code):
    service_url = wait_until(lambda: get_local_url(upgraded_stack.home))
    response = httpx2.get(
        f"{service_url}/v1/erasures/{EXPECTED['open_request']}",
        headers={"Authorization": f"Bearer {EXPECTED[token_name]}"},
        trust_env=False,
        timeout=60,
    )
    assert response.status_code == status_code


def get_ids(form, role):
    """Return the id as the release stored it, and the canonical id of the same person."""
    return ID_FORMS[form][role]["stored_id"], ID_FORMS[form][role]["canonical_id"]


def list_ward_keys(clinic):
    return {record.key for record in clinic.records("org:ward")}


@pytest.mark.parametrize("form", ID_FORMS)
def test_a_record_is_read_and_found_under_its_stored_scope_name(clinic, form):
    stored_id, _ = get_ids(form, "read")
    scope = f"user:{stored_id}"
    assert clinic.read(scope, "note").value == f"Own note {form}"
    assert [record.key for record in clinic.records(scope)] == ["note"]
    for mode in ("keyword", "vector"):
        assert [hit.key for hit in clinic.search(scope, "note", mode=mode)] == ["note"]
    assert len(clinic.export(stored_id)["records"]) == 2


@pytest.mark.parametrize("form", ID_FORMS)
def test_a_write_under_a_stored_scope_name_replaces_the_record(clinic, form):
    stored_id, _ = get_ids(form, "overwrite")
    scope = f"user:{stored_id}"
    clinic.write(scope, "note", "Edited", expect=clinic.read(scope, "note").generation)
    assert [record.value for record in clinic.records(scope)] == ["Edited"]


@pytest.mark.parametrize(
    ("role", "form"),
    [("forget_by_canonical_id", form) for form in FORMS_WITH_A_CANONICAL_ID]
    + [("forget_by_stored_id", form) for form in ID_FORMS],
)
def test_a_forget_takes_the_records_of_a_stored_id(clinic, role, form):
    stored_id, canonical_id = get_ids(form, role)
    keys_before = list_ward_keys(clinic)
    receipt = clinic.forget_subject(stored_id if role == "forget_by_stored_id" else canonical_id)
    assert (receipt.records, receipt.cascaded) == (2, ["embedding_cache", "inverted_index"])
    assert keys_before - list_ward_keys(clinic) == {f"{role}.{form}"}
    with pytest.raises(efface.MemoryForgotten):
        clinic.read(f"user:{stored_id}", "note")


@pytest.mark.parametrize("form", ID_FORMS)
def test_a_fence_on_a_stored_id_still_refuses_writes(clinic, form):
    stored_id, _ = get_ids(form, "fenced")
    with pytest.raises(efface.MemoryForgotten):
        clinic.write(f"user:{stored_id}", "new", "Late")
    with pytest.raises(efface.MemoryForgotten):
        clinic.write("org:late", form, "Late", subjects=[stored_id])
    assert clinic.lookup(subject=stored_id).receipt.records == 2


@pytest.mark.parametrize("form", ID_FORMS)
def test_a_fence_on_a_key_in_a_stored_scope_still_refuses_writes(clinic, form):
    stored_id, _ = get_ids(form, "fenced_key")
    with pytest.raises(efface.MemoryForgotten):
        clinic.write(f"user:{stored_id}", "note", "Late")
    clinic.write(f"user:{stored_id}", "other", "Only the key was forgotten")


@pytest.mark.parametrize("form", ID_FORMS)
def test_a_hold_on_a_stored_id_keeps_its_records_until_it_is_released(clinic, form):
    stored_id, _ = get_ids(form, "held")
    receipt = clinic.forget_subject(stored_id)
    assert (receipt.status, receipt.held) == ("held", 2)
    assert clinic.release(stored_id, reason=f"held.{form}").records == 2
    assert clinic.receipt(receipt.id, "erased").held == 0
    assert f"held.{form}" not in [hold.reason for hold in clinic.holds()]


@pytest.mark.parametrize("form", DERIVABLE_FORMS)
def test_a_hold_on_a_stored_id_keeps_new_records_of_the_canonical_id(clinic, form):
    stored_id, canonical_id = get_ids(form, "held_without_records")
    clinic.write(f"user:{canonical_id}", "note", "Evidence")
    receipt = clinic.forget_subject(canonical_id)
    assert (receipt.status, receipt.held) == ("held", 1)
    assert clinic.release(stored_id, reason=f"held_without_records.{form}").records == 1
