"""Grace periods, cancellation, and the results of a file's rows."""

import asyncio
import csv
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from harness import make_canary, wait_until

import efface
from efface.local.state import get_local_url
from efface.request_files.ticket_ids import select_storable_ticket_ids
from efface_registry.actors import get_os_actor

ANA, BO = "ana@example.com", "bo@example.com"


@pytest.fixture
def mem(mem):
    for subject in (ANA, BO):
        mem.write(f"user:{subject}", "diet", "vegan")
    return mem


def is_untouched(mem, subject):
    return mem.lookup(subject=subject) is None and mem.read(f"user:{subject}", "diet").value


def list_entries(stack, batch_id):
    query = "SELECT kind, actor FROM efface.ledger WHERE digests[1] = %s ORDER BY position"
    return stack.run_sql(query, batch_id)


def get_past_date(day_count):
    return datetime.now(UTC).date() - timedelta(days=day_count)


def test_no_read_starts_a_scheduled_batch_and_start_does(stack, mem):
    batch = mem.forget_subjects([ANA], grace_period="7d", received=get_past_date(1), case="DSR-1")
    assert list(batch) == []
    assert [row.status for row in batch.outcomes()] == ["scheduled"]
    for read_batch in (lambda: batch.wait(timeout=0), lambda: mem.certificate(batch.id)):
        with pytest.raises(efface.BatchIncomplete, match="is scheduled"):
            read_batch()
    [due] = mem.due()
    assert (due.status, due.case, due.law) == ("scheduled", "DSR-1", "gdpr")
    assert due.received == get_past_date(1)
    with pytest.raises(efface.MemoryNotFound):
        mem.for_tenant("another").start_batch(batch.id)
    assert is_untouched(mem, ANA)

    for _ in range(2):
        mem.start_batch(batch.id)
    batch.wait("scrubbed")
    assert [kind for kind, _ in list_entries(stack, batch.id)].count("start_batch") == 1
    assert mem.lookup(subject=ANA)
    assert is_untouched(mem, BO)
    claims = efface.verify(mem.certificate(batch.id), mem.public_key())
    assert (claims["erased"], claims["scrubbed"], claims["cancelled"]) == (1, 1, 0)


def test_the_scheduler_runs_a_batch_when_its_grace_period_ends(mem):
    batch = mem.submit_forget(scope=f"user:{ANA}", grace_period=0.3)
    receipt = wait_until(lambda: mem.lookup(scope=f"user:{ANA}")).receipt
    assert (receipt.kind, receipt.records) == ("forget_scope", 1)
    assert receipt.fenced_at >= batch.summary().starts_at
    assert is_untouched(mem, BO)


@pytest.mark.parametrize(
    "options",
    [
        {"grace_period": "32d"},
        {"grace_period": "7d", "received": get_past_date(27)},
        *({"grace_period": value} for value in ("7", "-1d", "soon", True, -1, float("nan"))),
    ],
)
def test_an_invalid_or_late_grace_period_is_refused(mem, options):
    with pytest.raises(efface.InvalidInput, match="grace_period"):
        mem.forget_subjects([ANA], **options)
    assert mem.batches() == []


def test_a_cancelled_batch_stops_its_clock_and_frees_its_idempotency_key(stack, mem):
    def enqueue_forget():
        with stack.connect_postgres() as connection:
            return mem.enqueue_forget(
                connection, [ANA], idempotency_key="k", grace_period="1d", received=get_past_date(0)
            )

    batch_id = enqueue_forget()
    assert enqueue_forget() == batch_id
    first, second = mem.cancel_batch(batch_id), mem.cancel_batch(batch_id)
    assert (first.status, first.cancelled, first.queued) == ("cancelled", 1, 0)
    assert second.cancelled_at == first.cancelled_at
    assert mem.due() == []
    with pytest.raises(efface.InvalidInput, match="cancelled"):
        mem.start_batch(batch_id)
    with pytest.raises(efface.BatchIncomplete, match="cancelled"):
        mem.batch(batch_id).wait()
    assert is_untouched(mem, ANA)
    assert mem.batch(enqueue_forget()).summary().status == "scheduled"


@pytest.mark.parametrize("is_cancel_first", [True, False])
def test_a_cancel_that_races_the_first_fence(stack, mem, is_cancel_first):
    subjects = [ANA, *(f"nobody-{number}" for number in range(99)), BO]
    batch = mem.forget_subjects(subjects, grace_period="1d")
    start_query = "SELECT efface.control_batch(%s, 'start_batch', NULL)"
    with ThreadPoolExecutor(1) as executor, stack.connect_postgres() as connection:
        if is_cancel_first:
            with stack.pause_processes("scheduler"):
                stack.run_sql(start_query, batch._number)
                connection.execute("BEGIN")
                connection.execute(
                    "SELECT efface.control_batch(%s, 'cancel_batch', NULL)", [batch._number]
                )
            loser = executor.submit(list, batch)
        else:
            connection.execute("BEGIN")
            connection.execute(start_query, [batch._number])
            chunk_query = "SELECT processed_count FROM efface.process_batch_chunk(%s)"
            connection.execute(
                "UPDATE efface.batches SET starts_at = now() WHERE number = %s", [batch._number]
            )
            wait_until(lambda: connection.execute(chunk_query, [batch._number]).fetchone()[0])
            loser = executor.submit(mem.cancel_batch, batch.id)
        stack.wait_until_blocked()
        connection.execute("COMMIT")
        loser.result()
    summary = batch.summary()
    expected_counts = (101, 0) if is_cancel_first else (1, 1)
    assert (summary.cancelled, summary.records) == expected_counts
    assert [row.status for row in batch.outcomes()].count("cancelled") == summary.cancelled
    assert (mem.lookup(subject=ANA) is None) == is_cancel_first
    assert is_untouched(mem, BO)


def test_the_async_client_schedules_and_cancels(mem):
    async def run_scenario():
        client = efface.AsyncClient(mem)
        batch = await client.forget_subjects([ANA], grace_period=timedelta(days=1))
        waiter = asyncio.create_task(batch.wait())
        await client.cancel_batch(batch.id)
        with pytest.raises(efface.BatchIncomplete, match="cancelled"):
            await waiter
        return [row.result async for row in batch.iter_results()]

    assert asyncio.run(run_scenario()) == ["cancelled"]
    assert is_untouched(mem, ANA)


def test_results_have_every_row_by_ticket_id_on_the_command_line_and_over_http(stack, mem):
    name = make_canary()
    text = (
        f"Ticket,Email,Type\nDSR-1,{ANA},Erasure\nDSR-2,{BO},Access\n0042,{ANA},Erasure\n"
        f"DSR-4,,Erasure\n{name} 7,cy@example.com,Erasure\n"
    )
    options = {"tenant": mem.tenant}
    document = stack.run_cli_json(
        "forget", "-", "--yes", "--grace-period", "7d", input=text, code=3, **options
    )
    assert document["status"] == "scheduled"
    assert list_entries(stack, document["id"]) == [("accept_batch", get_os_actor())]
    headers = {"Authorization": f"Bearer {mem.create_token('eraser').token}"}
    url = f"{wait_until(lambda: get_local_url(stack.home))}/v1/batches"
    with httpx2.Client(headers=headers, trust_env=False, timeout=60) as api:
        batch_url = f"{url}/{document['id']}"
        assert api.get(batch_url, params={"wait": "fenced", "timeout": 0}).status_code == 202
        assert api.post(f"{batch_url}/start").status_code == 200
        assert api.get(batch_url, params={"wait": "scrubbed"}).status_code == 200
        page = api.get(f"{batch_url}/results", params={"after": 2, "limit": 2}).json()
        content = api.get(f"{batch_url}/results.csv").content.decode("utf-8-sig")
        scheduled = api.post(f"{url}/single", json={"subject": BO, "grace_period": "1h"})
    assert ([row["row"] for row in page["items"]], page["next"]) == ([3, 4], 4)
    rows = list(csv.DictReader(io.StringIO(content)))
    assert [(row["ticket_id"], row["result"]) for row in rows] == [
        *(("DSR-1", "scrubbed"), ("DSR-2", "left out"), ("'0042", "duplicate")),
        *(("DSR-4", "error"), ("", "matched nothing")),
    ]
    assert rows[0]["receipt"] == rows[2]["receipt"] == mem.lookup(subject=ANA).receipt.id
    assert stack.run_cli("results", document["id"], **options).stdout.split() == (
        f"\ufeff{content}".split()
    )
    assert stack.find_residue(name) == {}
    assert scheduled.status_code == 202
    cancelled = stack.run_cli_json("cancel", scheduled.json()["id"], **options)
    assert (cancelled["cancelled"], cancelled["cancelled_by"]) == (1, get_os_actor())
    assert is_untouched(mem, BO)


@pytest.mark.parametrize(
    ("ticket_id", "is_stored"),
    [
        *((text, True) for text in ("ZD-4711", "#48213", "2027-000123", "dsar_2027/15", "T1")),
        ("pri_5d1c9e0a-7b3f-4c8e-9a21-0f6b2d4e8c17", True),
        *((text, False) for text in ("Jo Smith", "smith1984", "LEE-1", "+4915112345678", "=1+1")),
        *((text, False) for text in ("5551234567", "1984-02-03", "10.0.0.1", "078-05-1120")),
    ],
)
def test_only_a_ticket_id_in_the_form_of_a_reference_is_stored(ticket_id, is_stored):
    file = efface.read_requests(f"Ticket ID,Email\n{ticket_id},jo.lee@example.com\n".encode())
    assert select_storable_ticket_ids(file) == ({2: ticket_id} if is_stored else {})


def test_an_option_chooses_between_two_ticket_columns():
    text = f"Ticket ID,Case number,Email\nZD-1,DSR-2,{ANA}\n".encode()
    file = efface.read_requests(text, options=efface.Options(ticket_column="Case number"))
    assert select_storable_ticket_ids(file) == {2: "DSR-2"}


def test_the_command_line_records_the_operating_system_user(stack, mem):
    receipt = stack.run_cli_json(
        *("forget", "--subject", ANA, "--received", get_past_date(1), "--wait", "fenced"),
        tenant=mem.tenant,
    )
    assert receipt["actor"] == get_os_actor()
    assert list_entries(stack, receipt["id"]) == [("set_clock", get_os_actor())]


def test_a_request_is_found_by_any_of_its_cases_and_by_ids(mem):
    receipt = mem.forget_subject(ANA, case="DSR-1")
    for _ in range(2):
        mem.forget_subject(ANA, case="DSR-2")
    batch = mem.forget_subjects([ANA], case="DSR-3")
    mem.forget_subject(BO, case="DSR-4")
    assert mem.list_cases(receipt.id) == ["DSR-1", "DSR-2", "DSR-3"]
    for search in ("dsr-1", "dsr-2", "dsr-3", receipt.id[:8].upper(), batch.id, batch.id[:8]):
        assert [item.id for item in mem.find_requests(search).items] == [receipt.id]
        assert mem.for_tenant("another").find_requests(search).items == []


def test_missed_deadlines_are_counted_and_listed(stack, mem):
    missed_count = mem.status().deadlines.missed
    late = mem.forget_subject(ANA, received=get_past_date(40))
    mem.forget_subject(BO, received=get_past_date(40), law="ccpa")
    query = "SELECT is_missed FROM efface.clocks WHERE position = %s"
    for _ in range(2):  # Before and after the scheduler settles the clock.
        assert [item.id for item in mem.find_requests(missed=True).items] == [late.id]
        assert mem.status().deadlines.missed == missed_count + 1
        wait_until(lambda: stack.run_sql(query, late.position) == [(True,)])


def test_a_preview_separates_held_and_expired_records(stack, mem):
    mem.write("org:acme", "call", "they spoke", subjects=[ANA, BO])
    expired_generation = mem.write("org:acme", "note", "old", subjects=[ANA, BO])
    mem.hold(BO, reason="CASE-1")
    stack.expire_record(expired_generation)
    preview = mem.preview(subject=ANA)
    assert (preview.records, preview.held, preview.erasable, preview.expired) == (2, 1, 1, 1)
    mem.release(BO, reason="CASE-1")
