"""Reports and PDF certificates of real requests."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from document_helpers import (
    count_pages,
    extract_text,
    get_date,
    parse_csv,
    read_report,
    read_report_text,
)
from harness import QUICK_EMBEDDER

import efface
from efface_registry.repositories import reports

SHOP_SETTINGS = """
[stores.shop]
type = "sql"
url = "sqlite:///{home}/shop.db"
plan = "plan.toml"
"""
SHOP_SCHEMA = """
    CREATE TABLE customer (id INTEGER PRIMARY KEY, email TEXT NOT NULL);
    CREATE TABLE "платежи" (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL);
    INSERT INTO customer VALUES (1, 'ana@example.com'), (2, 'ben@example.com');
    INSERT INTO "платежи" VALUES (1, 1), (2, 1), (3, 2);
"""
SHOP_PLAN = """
[tables.customer]
match = { email = "email" }
action = "mask"
set = { email = "{random}@erased.invalid" }
keep = ["id"]

[tables."платежи"]
join = { customer_id = "customer.id" }
action = "retain"
reason = "TAX-LAW"
"""


def write_notes(memory, *subjects):
    for subject in subjects:
        memory.write(f"user:{subject}", "note", "tea")


def test_each_outcome_and_deadline_is_reported_once(mem):
    write_notes(mem, "met", "late", "held", "released", "scheduled", "cancelled", "bystander")
    mem.forget_subject("met", case="DSR-1", received=get_date(3))
    mem.forget_subject("late", case="DSR-2", received=get_date(50), law="ccpa")
    mem.forget_subject("mistyped", case="DSR-3")
    for subject, case in (("held", "DSR-4"), ("released", "DSR-5")):
        mem.hold(subject, reason="LITIGATION")
        mem.forget_subject(subject, case=case, received=get_date(40), wait="fenced")
    mem.release("released", reason="LITIGATION", wait="scrubbed")
    mem.forget_subjects(["met"], case="DSR-6")
    mem.forget_subjects(["scheduled"], case="DSR-7", received=get_date(), grace_period="7d")
    mem.cancel_batch(mem.forget_subjects(["cancelled"], case="DSR-8", grace_period="7d").id)
    mem.for_tenant(f"{mem.tenant}-other", new_tenant=True).forget_subject("met", case="DSR-9")

    rows = read_report(mem)
    columns = ("case", "outcome", "deadline", "days_to_erase", "hold")
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("DSR-1", "scrubbed", "met", "3", ""),
        ("DSR-2", "scrubbed", "missed", "50", ""),
        ("DSR-3", "matched_nothing", "", "", ""),
        ("DSR-4", "held", "overdue", "", "active"),
        ("DSR-5", "scrubbed", "missed", "40", "released"),
        ("DSR-6", "repeated", "", "", ""),
        ("DSR-7", "scheduled", "running", "", ""),
        ("DSR-8", "cancelled", "", "", ""),
    ]
    assert rows[5]["request"] == rows[0]["request"]
    text = read_report_text(mem)
    assert "8 Requests 4 Completed 2 Open 1 Deadlines met 3 Deadlines missed" in text
    assert "CCPA 0 1 0 0 0 GDPR 1 1 1 1 0" in text
    assert "LITIGATION 2 1 1" in text
    assert "Legal hold, overdue" in text
    assert "2 requests submitted before" in read_report_text(mem, get_date(-2), get_date(-3))
    assert mem.read("user:bystander", "note").value == "tea"


def test_both_dates_are_included(stack, mem):
    times = ("01-31 23:59:59.999999", "02-01 00:00", "02-28 23:59:59.999999", "03-01 00:00")
    write_notes(mem, "ana")
    for index, time in enumerate(times):
        batch = mem.forget_subjects([f"person-{index}"], case=f"CASE-{index}")
        query = "UPDATE efface.batches SET submitted_at = %s WHERE id = %s"
        stack.run_sql(query, f"2026-{time}Z", batch.id)
    rows = read_report(mem, "2026-02-01", "2026-02-28")
    assert [row["case"] for row in rows] == ["CASE-1", "CASE-2"]
    assert read_report(mem) == []  # Their fences are of today, but their batches are not.
    day = mem.forget_subject("ana").fenced_at.date()
    assert len(read_report(mem, day, day)) == 1
    assert len(read_report(mem, "0001-01-01", "9999-12-31")) == 5


def test_a_batch_that_starts_between_two_pages_is_listed_once(mem, monkeypatch):
    monkeypatch.setattr(reports, "PAGE_SIZE", 2)
    monkeypatch.setattr("efface.documents.report_csv._CHUNK_ROWS", 1)
    write_notes(mem, "ana")
    batch = mem.forget_subjects([f"person-{index}" for index in range(5)], grace_period="7d")
    single_ids = [mem.forget_subject(f"single-{index}").id for index in range(3)]
    chunks = mem.stream_report(get_date(1), get_date(-1))
    first_lines = next(chunks) + next(chunks)
    mem.start_batch(batch.id)
    mem.batch(batch.id).wait("erased")
    rows = parse_csv(first_lines + b"".join(chunks))
    assert [row["row"] or row["request"] for row in rows] == [*"12345", *single_ids]
    assert (rows[0]["outcome"], rows[4]["outcome"]) == ("scheduled", "matched_nothing")


def test_no_cell_is_a_formula(stack, mem):
    write_notes(mem, "ana")
    batch = mem.forget_subjects(["ana"])
    stack.run_sql("UPDATE efface.batches SET reason = '=1+1', actor = '@A' WHERE id = %s", batch.id)
    [row] = read_report(mem)
    assert (row["case"], row["actor"]) == ("'=1+1", "'@A")


@pytest.mark.parametrize(
    ("from_date", "to_date", "name"),
    [
        ("2027-02-01", "2027-01-31", "report.csv"),
        ("01/02/2027", "2027-03-01", "report.csv"),
        ("2027-01-01", "2027-01-31T12:00", "report.pdf"),
        ("2027-01-01", "2027-01-31", "report.xlsx"),
    ],
)
def test_invalid_input_writes_nothing(mem, tmp_path, from_date, to_date, name):
    with pytest.raises(efface.InvalidInput):
        mem.write_report(from_date, to_date, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_tenant_is_refused_and_not_reported_as_empty(mem):
    write_notes(mem, "ana")
    with pytest.raises(efface.InvalidInput):
        read_report(mem.for_tenant(f"{mem.tenant}-mistyped"))


def test_a_failure_leaves_the_previous_file(mem, tmp_path, monkeypatch):
    def raise_unavailable(*arguments):
        raise efface.Unavailable
        yield

    write_notes(mem, "ana")
    (path := tmp_path / "report.csv").write_text("previous")
    monkeypatch.setattr(reports, "iter_requests", raise_unavailable)
    with pytest.raises(efface.Unavailable):
        mem.write_report(get_date(), get_date(), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "previous")


def test_the_async_client_returns_the_same_documents(stack, mem):
    write_notes(mem, "ana")
    receipt = mem.forget_subject("ana", wait="scrubbed")

    async def fetch_documents():
        client = efface.AsyncClient(mem)
        chunks = [chunk async for chunk in client.stream_report(get_date(1), get_date(-1))]
        return b"".join(chunks), await client.render_certificate(receipt.id)

    report, pdf = asyncio.run(fetch_documents())
    assert parse_csv(report) == read_report(mem)
    assert efface.verify(pdf, mem.public_key())["id"] == receipt.id


def test_the_commands_state_what_a_plan_masks_and_retains(new_stack, tmp_path):
    stack = new_stack()
    stack.configure(QUICK_EMBEDDER + SHOP_SETTINGS.format(home=stack.home))
    (stack.home / "plan.toml").write_text(SHOP_PLAN)
    with closing(sqlite3.connect(stack.home / "shop.db")) as connection:
        connection.executescript(SHOP_SCHEMA)
    with stack.start().connect() as memory:
        batch = memory.forget_subjects(["ana@example.com"], wait="scrubbed")
        [receipt] = batch
        for id in (receipt.id, batch.id):
            stack.run_cli_json("certificate", id, "--output", path := tmp_path / f"{id}.pdf")
            pdf = path.read_bytes()
            assert (count_pages(pdf), efface.verify(pdf, memory.public_key())["id"]) == (1, id)
            text = extract_text(pdf)
            assert "Kept for the reason TAX-LAW. 2 rows in the table платежи" in text
            assert "the rows remain. 1 row in the table customer" in text
            assert "ana@" not in text
    period = ("--from", get_date(1), "--to", get_date(-1))
    for name in ("report.csv", "report.pdf"):
        stack.run_cli_json("report", *period, "--output", tmp_path / name)
    [row] = parse_csv((tmp_path / "report.csv").read_bytes())
    assert row["retained"] == "shop.customer: 1 masked | shop.платежи: 2 retained (TAX-LAW)"
    assert "платежи Retained: TAX-LAW 2" in extract_text((tmp_path / "report.pdf").read_bytes())
