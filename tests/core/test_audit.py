"""Audits, repairs and certificates."""

import base64
import json
import shutil

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from harness import (
    ANY_VECTOR,
    compute_scope_number,
    damage_scope,
    make_canary,
    search_keys,
    wait_until,
)

import efface
from efface_stores.keyword.inverted_index import InvertedIndex
from efface_stores.protocol import Entry


@pytest.fixture(autouse=True)
def records(mem):
    for key in "abc":
        mem.write("org:a", key, f"note {key}", subjects=[key])
    mem.replicate("org:a", "a", to="team:t")
    mem.sync()


def summarize_findings(findings):
    return {(finding.store, finding.kind, finding.count) for finding in findings}


def test_orphans_and_missing_entries_are_found_and_repaired(stack, mem):
    canary, scope_number = make_canary(), compute_scope_number(mem, "org:a")
    assert mem.audit().findings == []
    with stack.pause_processes("inverted_index"):
        index = InvertedIndex(stack.get_data_directory("inverted_index"))
        index.add([Entry(n, scope_number, "", canary, ANY_VECTOR) for n in (7, 8)])
        index.purge({scope_number: [mem.read("org:a", "b").generation]})
        stack.kill("inverted_index")
    replica = mem.read("team:t", "a").generation
    stack.run_sql("DELETE FROM efface_scope_replica.replicas WHERE generation = %s", replica)
    expected = {
        ("inverted_index", "orphans", 2),
        ("inverted_index", "missing", 1),
        ("inverted_index", "miscounted_scopes", 1),
        ("scope_replica", "missing", 1),
        ("scope_replica", "miscounted_scopes", 1),
    }
    findings = stack.run_cli_json("audit", code=3)["findings"]
    assert {
        (finding["store"], finding["kind"], finding["count"]) for finding in findings
    } == expected

    audit = mem.audit(repair=True)
    assert (summarize_findings(audit.repaired), audit.findings) == (expected, [])
    assert search_keys(mem, "org:a", "note") == ["a", "b", "c"]
    assert stack.find_residue(canary) == {}


def damage_scope_segments(stack, mem, store):
    damage_scope(stack.get_data_directory(store), compute_scope_number(mem, "org:a"))


def test_damaged_files_are_rebuilt_by_a_repair(stack, mem):
    damage_scope_segments(stack, mem, "embedding_cache")
    with pytest.raises(efface.Unavailable, match="audit --repair"):
        mem.search("org:a", "note")
    assert summarize_findings(mem.audit(repair=True).repaired) == {
        ("embedding_cache", "damaged_scopes", 1)
    }
    assert search_keys(mem, "org:a", "note", "vector") == ["a", "b", "c"]


def test_a_forget_with_damaged_files_still_finishes(stack, mem):
    damage_scope_segments(stack, mem, "inverted_index")
    mem.forget_subject("b", wait="scrubbed")
    mem.sync()
    assert search_keys(mem, "org:a", "note") == ["a", "c"]


def test_a_deleted_store_directory_is_rebuilt_automatically(stack, mem):
    with stack.pause_processes("inverted_index"):
        shutil.rmtree(stack.home / "stores" / "inverted_index")
    wait_until(lambda: (stack.home / "stores" / "inverted_index" / "stamp").exists())
    mem.sync()
    assert search_keys(mem, "org:a", "note") == ["a", "b", "c"]


def test_an_unresponsive_store_and_its_lag_are_findings(stack, mem):
    with stack.pause_processes("scope_replica"):
        mem.forget_subject("a", wait="fenced")
        other_stores = ("primary", "embedding_cache", "inverted_index")
        findings = {
            finding
            for finding in summarize_findings(mem.audit(timeout=0.5).findings)
            if finding[0] not in other_stores
        }
    assert findings == {("scope_replica", "unanswered", 1), ("scope_replica", "lagging", 1)}


def test_forgets_that_found_nothing_are_listed(stack, mem):
    stack.expire_record(mem.read("org:a", "c").generation)
    mistyped, expired, _ = mem.forget_subjects(["nobody", "c", "b"])
    audit = mem.audit()
    assert (audit.found_nothing.count, audit.found_nothing.latest) == (1, [mistyped.id])
    assert audit.found_only_expired.latest == [expired.id]


def test_a_changed_ledger_entry_breaks_the_chain(stack, mem):
    position = mem.forget_subject("b", case="CASE-1").position
    mem.forget_subject("c")
    update_query = "UPDATE efface.ledger SET reason = %s WHERE position = %s"
    stack.run_sql(update_query, "CASE-2", position)
    try:
        assert summarize_findings(mem.audit().findings) == {
            ("primary", "ledger_broken_at", position)
        }
    finally:
        stack.run_sql(update_query, "CASE-1", position)
    assert mem.audit().findings == []


def test_an_audit_runs_on_a_schedule(stack, mem):
    previous_audit_time = mem.status().stores["inverted_index"].audited_at
    stack.run_sql("UPDATE efface.installation SET audit_opened_at = now() - interval '2 days'")
    wait_until(lambda: mem.status().stores["inverted_index"].audited_at != previous_audit_time)


def test_a_certificate_verifies_offline_and_contains_no_personal_data(stack, mem, tmp_path):
    subject = make_canary()
    mem.write(f"user:{subject}", subject, subject)
    with stack.pause_processes("scheduler"):
        receipt = mem.forget_subject(subject)
        with pytest.raises(efface.CascadeIncomplete):
            mem.certificate(receipt.id)
    mem.receipt(receipt.id, "scrubbed")
    certificate = stack.run_cli("certificate", receipt.id, tenant=mem.tenant).stdout.strip()
    pem = stack.run_cli("public-key").stdout

    header, payload, signature = (
        base64.urlsafe_b64decode(f"{part}==") for part in certificate.split(".")
    )
    load_pem_public_key(pem.encode()).verify(signature, certificate.rpartition(".")[0].encode())
    claims = json.loads(payload)
    assert json.loads(header)["alg"] == "EdDSA"
    assert (claims["position"], claims["hash"]) == (receipt.position, receipt.hash)
    assert (claims["status"], claims["residue"], len(claims["stores"])) == ("scrubbed", [], 4)
    assert subject not in str(claims)

    (tmp_path / "key.pem").write_text(pem)
    offline_stack = type(stack)(tmp_path / "nothing-here")
    verify_arguments = ("verify", "-", "--key", tmp_path / "key.pem")
    assert offline_stack.run_cli_json(*verify_arguments, input=certificate) == claims
    forged = base64.urlsafe_b64encode(json.dumps(claims | {"records": 9}).encode()).decode()
    parts = certificate.split(".")
    assert (
        offline_stack.run_cli(
            *verify_arguments, input=f"{parts[0]}.{forged.rstrip('=')}.{parts[2]}"
        ).returncode
        == 1
    )
