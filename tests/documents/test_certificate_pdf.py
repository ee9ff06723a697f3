"""The PDF of given claims, and its verification. No stack is needed."""

import io
import json
import re
import subprocess

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from document_helpers import count_pages, extract_text
from pypdf import PdfWriter

import efface
from efface.certificates import get_public_pem, sign_claims
from efface.cli import main
from efface.documents.certificate_pdf import render_certificate
from efface.documents.fonts import to_markup
from efface.documents.statement import build_statement
from efface.signed_pdf import MAX_PDF_BYTES, extract_certificate

TIME = "2027-01-08T09:30:00Z"
LIMIT_CLAIMS = {
    "keyring_backup_at": "2027-01-02T00:00:00Z",
    "plaintext_backups_before": "2026-12-01T00:00:00Z",
    "unknown_keys_until": "2027-02-03T00:00:00Z",
    "mentions_scanned_at": "2027-01-01T00:00:00Z",
}
ARCHIVE_RESIDUE = (
    "shop: bytes remain in the WAL archive. This external copy is listed until its retention ends "
    "on 2027-02-07, or `efface stores confirm-removal shop --reason CODE`"
)


def generate_key():
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


PRIVATE_KEY = generate_key()
PUBLIC_KEY = get_public_pem(PRIVATE_KEY)


def make_ack(store, method, *, outcome="purged", tables=()):
    scrubs = method in ("overwritten", "key_destroyed", None)
    ack = {"store": store, "instance": store, "outcome": outcome, "removed": 12 if method else 0}
    return ack | {"scrubs": scrubs, "method": method, "tables": list(tables)}


def make_table(name, action="deleted", reason=None):
    return {"table": name, "action": action, "rows": 3, "reason": reason}


def make_claims(*connected_acks, **overrides):
    acks = [
        make_ack("embedding_cache", "overwritten"),
        make_ack("inverted_index", "overwritten"),
        make_ack("scope_replica", None, outcome="skipped"),
        make_ack("keyring", "key_destroyed"),
        *connected_acks,
    ]
    return {
        "id": "6f1c2a9e-4b7d-4c58-9a31-0d2e8f5b7c44",
        "kind": "forget_subject",
        "case": "DSR-2041",
        "status": "scrubbed",
        "reason": "live",
        "records": 12,
        "residue": [],
        "stores": acks,
        "stores_not_scrubbed": [ack["instance"] for ack in acks if not ack["scrubs"]],
        **dict.fromkeys(("fenced_at", "erased_at", "scrubbed_at"), TIME),
    } | overrides


def render_claims(claims, private_key=PRIVATE_KEY):
    return render_certificate(sign_claims(claims, private_key), private_key)


def save_again(pdf, change=lambda writer: None):
    change(writer := PdfWriter(clone_from=io.BytesIO(pdf)))
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def replace_visible_text(writer):
    contents = writer.pages[0].get_contents()
    contents.set_data(contents.get_data().replace(b"12 records", b"99 records"))
    writer.pages[0].replace_contents(contents)


@pytest.fixture(scope="module")
def pdf():
    return render_claims(make_claims())


@pytest.fixture
def run_verify(tmp_path):
    (key_path := tmp_path / "key.pem").write_text(PUBLIC_KEY)
    arguments = ["verify", "-", "--key", str(key_path)]
    return lambda data, *options: CliRunner().invoke(main, [*arguments, *options], input=data)


def test_a_complete_erasure_states_no_limit(pdf):
    text = extract_text(pdf)
    assert "The data was erased This certificate" in text
    assert "12 records removed, and the encryption keys destroyed" in text
    assert "Database copy Nothing found" in text
    assert "8 January 2027 09:30 UTC" in text
    assert "Limits" not in text


def test_a_request_without_matches_does_not_claim_an_erasure():
    acks = [make_ack("inverted_index", None, outcome="skipped")]
    text = extract_text(render_claims(make_claims(reason="absent", records=0, stores=acks)))
    assert "No matching data was found" in text
    assert "was erased" not in text


@pytest.mark.parametrize(
    ("claims", "expected_text"),
    [
        (make_claims(make_ack("carts", "deleted")), "files and backups of carts were not cleaned"),
        (make_claims(make_ack("crm", "confirmed", outcome="confirmed")), "crm was reported by"),
        (make_claims(make_ack("crm", "retained", outcome="retained")), "crm Retained"),
        (make_claims(make_ack("crm", None, outcome="retired")), "so data may remain there"),
        (make_claims(residue=[ARCHIVE_RESIDUE]), "log archive). That copy is due to expire on 7 F"),
        (make_claims(**LIMIT_CLAIMS), "encryption keys, made on 2 January 2027"),
        (make_claims(**LIMIT_CLAIMS), "from before 1 December 2026 are not encrypted"),
        (make_claims(**LIMIT_CLAIMS), "are kept until 3 February 2027"),
    ],
)
def test_each_limit_is_stated_and_qualifies_the_headline(claims, expected_text):
    text = extract_text(render_claims(claims))
    assert expected_text in text
    assert "The data was erased, " in text


def test_a_store_with_residue_is_not_described_as_cleaned():
    claims = make_claims(make_ack("shop", "overwritten"), residue=[ARCHIVE_RESIDUE])
    assert "shop Deleted 12 entries deleted." in extract_text(render_claims(claims))


def test_one_page_names_40_tables():
    actions = [("deleted",), ("masked",), ("retained", "TAX-LAW"), ("shared",)]
    tables = [make_table(f"sales.customer_table_{i}", *actions[i % 4]) for i in range(40)]
    ack = make_ack("shop", "masked", tables=tables)
    pdf = render_claims(make_claims(ack, residue=[ARCHIVE_RESIDUE], **LIMIT_CLAIMS))
    text = extract_text(pdf)
    assert count_pages(pdf) == 1
    assert [table["table"] for table in tables if f"{table['table']} (3)" not in text] == []
    assert "Kept for the reason TAX-LAW. 30 rows in 10 tables" in text


def test_a_batch_of_many_stores_keeps_every_kind_of_limit_on_one_page():
    stores = [f"store{index}" for index in range(60)]
    tables = [make_table(f"table_{index}", "retained", f"LAW-{index}") for index in range(20)]
    claims = LIMIT_CLAIMS | {
        "kind": "batch",
        "requests": 10_000,
        "erased": 9990,
        "held": 7,
        "cancelled": 3,
        "stores": {store: {"purged": 9000, "confirmed": 990} for store in stores},
        "methods": {store: ["confirmed", "deleted"] for store in stores},
        "tables": dict.fromkeys(stores[:30], tables),
        "residue": [f"{store}: bytes remain in a standby" for store in stores],
        "rows": [{"row": row, "id": "0" * 36, "status": "scrubbed"} for row in range(10_000)],
    }
    pdf = render_claims(claims)
    text = extract_text(pdf)
    assert count_pages(pdf) == 1
    for expected_text in (
        *("A legal hold applies to 7 requests", "Nothing was erased for 3 requests"),
        *("1,800 rows in 600 tables", "were not cleaned", "not checked independently"),
        *("may remain", "A backup of the encryption keys"),
    ):
        assert expected_text in text
    assert len(efface.verify(pdf, PUBLIC_KEY)["rows"]) == 10_000


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        *((name, name) for name in ("zamówienia", "клиенты", "πελάτες", "顧客", "고객")),
        ('<b>a</b>&amp;<img src="x"/>', '<b>a</b>&amp;<img src="x"/>'),
        ("a\u202eb\x00\U00013000", "a[U+202E]b[U+0000][U+13000]"),
    ],
)
def test_a_name_is_shown_as_text(name, expected_text):
    claims = make_claims(make_ack("shop", "overwritten", tables=[make_table(name)]))
    assert f"the table {expected_text}" in extract_text(render_claims(claims))


def test_right_to_left_names_are_in_visual_order_and_their_counts_are_not():
    assert to_markup("לקוחות_חדשים (12)") == "לקוחות_חדשים"[::-1] + " (12)"


def test_all_text_is_inside_the_margins(tmp_path):
    tables = [make_table(f"{'long_name_' * 12}{index}") for index in range(40)]
    claims = make_claims(make_ack("shop", "deleted", tables=tables), **LIMIT_CLAIMS)
    (path := tmp_path / "certificate.pdf").write_bytes(render_claims(claims))
    output = subprocess.check_output(["pdftotext", "-bbox", path, "-"], text=True)
    boxes = re.findall(r'xMin="(.*?)" yMin=".*?" xMax="(.*?)" yMax="(.*?)"', output)
    left_edges, right_edges, bottom_edges = zip(*(map(float, box) for box in boxes), strict=True)
    assert 49 < min(left_edges) < max(right_edges) < 547
    assert max(bottom_edges) < 815


def test_verify_prints_the_same_statement_for_both_forms(pdf, run_verify):
    results = [run_verify(pdf), run_verify(extract_certificate(pdf))]
    assert [result.exit_code for result in results] == [0, 0]
    assert results[0].stdout == results[1].stdout
    assert "12 records removed" in results[0].stdout
    assert json.loads(run_verify(pdf, "--json").stdout)["case"] == "DSR-2041"


def test_altered_text_fails_and_only_the_signed_claims_are_printed(pdf, run_verify):
    altered_pdf = save_again(pdf, replace_visible_text)
    assert "99 records" in extract_text(altered_pdf)
    result = run_verify(altered_pdf)
    assert result.exit_code == 1
    assert "only the claims printed here are verified" in result.stdout
    assert "12 records" in result.stdout
    assert "signature is good" not in result.stdout
    assert json.loads(run_verify(altered_pdf, "--json").stdout)["error"] == "CertificateAltered"


def test_appended_bytes_and_another_certificates_jws_are_alterations(pdf):
    other_jws = sign_claims(make_claims(records=13), PRIVATE_KEY).encode()
    swapped_pdf = pdf.replace(extract_certificate(pdf).encode(), other_jws)
    for altered_pdf, record_count in ((pdf + b"\n% update\n", 12), (swapped_pdf, 13)):
        with pytest.raises(efface.CertificateAltered) as raised:
            efface.verify(altered_pdf, PUBLIC_KEY)
        assert raised.value.claims["records"] == record_count


def test_a_pdf_without_a_valid_jws_prints_no_claims(pdf, run_verify):
    writer = PdfWriter()
    writer.add_blank_page(100, 100)
    writer.write(blank_pdf := io.BytesIO())
    for data, exit_code, message in (
        (blank_pdf.getvalue(), 1, "lacks the attachment"),
        (pdf[:500], 1, "The PDF is damaged"),
        (render_claims(make_claims(), generate_key()), 1, "not signed with this key"),
        (pdf + b" " * MAX_PDF_BYTES, 2, "exceeds the limit of 8 MiB"),
    ):
        result = run_verify(data)
        assert (result.exit_code, result.stdout) == (exit_code, "")
        assert message in result.stderr


@pytest.mark.parametrize("held_count", [0, 1])
def test_a_store_is_not_declared_empty_while_a_request_is_held(held_count):
    counts = {"requests": 2, "erased": 2 - held_count, "held": held_count}
    claims = {"kind": "batch", "stores": {"shop": {"skipped": counts["erased"]}}} | counts
    [detail] = (item.detail for item in build_statement(claims).actions if item.location == "shop")
    assert ("held no matching data" in detail) == (not held_count)
    assert ("under a hold may remain" in detail) == bool(held_count)
