from datetime import UTC, date, datetime, timedelta

import pytest
from harness import Stack, make_canary, wait_until

import efface

ANA, BO, CY = "ana@example.com", "bo@example.com", "cy@example.com"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A separate stack, since `status` counts the clocks and queued rows of every tenant."""
    module_stack = Stack(tmp_path_factory.mktemp("durable-batches")).start()
    yield module_stack
    module_stack.stop()


def parse_requests(text):
    return efface.read_requests(text.encode(), "requests.csv")


def write_records(mem):
    """Ana and Bo have a record each and one together, from which Cy's summary is derived."""
    for subject in (ANA, BO, CY):
        mem.write(f"user:{subject}", "diet", "vegan")
    mem.write("org:acme", "call", "they spoke", subjects=[ANA, BO])
    mem.write("org:acme", "summary", "a call", sources=[("org:acme", "call")])
    mem.replicate(f"user:{ANA}", "diet", to="team:kitchen")


def test_a_preview_counts_each_record_once_and_changes_nothing(mem):
    write_records(mem)
    mem.hold(BO, reason="CASE-1")
    mem.forget_subject("gone@example.com")
    preview = mem.preview_batch([ANA, BO, "typo@example.com", "gone@example.com"])
    assert preview == efface.BatchPreview(
        people=4, keys=0, records=5, derived=1, replicas=1, shared=2, held=3,
        matched_nothing=[3], already_forgotten=[4], on_hold=[2], connected={},
        covered=[], covered_with_data=[],
    )  # fmt: skip
    assert mem.read(f"user:{ANA}", "diet").value == "vegan"
    mem.release(BO, reason="CASE-1")


def test_a_list_gives_a_receipt_for_each_id_in_order_and_a_summary(mem):
    write_records(mem)
    others = [f"nobody-{number}" for number in range(250)]
    batch = mem.forget_subjects([ANA, *others, BO, ANA.upper()], wait="scrubbed", case="DSR-1")
    first, *_, second, repeated = batch
    assert (first.records, second.records, first.case) == (4, 1, "DSR-1")
    assert (repeated.id, repeated.replayed) == (first.id, True)
    summary = batch.summary()
    assert (summary.status, summary.requests, summary.scrubbed) == ("scrubbed", 253, 253)
    assert (summary.records, summary.matched_nothing, summary.replayed) == (5, 250, 1)
    assert wait_until(lambda: mem.batch(batch.id).summary().finished_at)
    assert [(listed.id, listed.records) for listed in mem.batches()] == [(batch.id, 5)]
    assert mem.read(f"user:{CY}", "diet").value == "vegan"
    with pytest.raises(efface.MemoryNotFound):
        mem.for_tenant("another").batch(batch.id)


def test_subjects_in_one_chunk_get_the_receipts_that_they_would_get_one_by_one(stack, mem):
    subjects = ["bo", "ana", "ana-alias", "cy", "di", "bo", "ed"]

    def run_scenario(memory, forget):
        memory.write("org:a", "three", "v", subjects=["ana", "bo", "cy"])
        memory.write("org:a", "two", "v", subjects=["ana", "bo"])
        for version in ("old", "new"):
            memory.write("user:ana-alias", "k", version)
        stack.expire_record(memory.write("user:di", "k", "v"))
        memory.link("ana", "ana-alias")
        memory.hold("cy", reason="CASE-1")
        results = [
            (receipt.records, receipt.held, receipt.reason, receipt.replayed)
            for receipt in forget(memory)
        ]
        memory.release("cy", reason="CASE-1", wait="scrubbed")
        assert not any(stack.read_store_generations(memory, "org:a").values())
        return results

    batch_results = run_scenario(mem, lambda memory: memory.forget_subjects(subjects))
    individual_client = mem.for_tenant(f"{mem.tenant}-apart")
    assert batch_results == run_scenario(
        individual_client, lambda memory: map(memory.forget_subject, subjects)
    )
    assert [result[:3] for result in batch_results[:2]] == [(2, 1, "live"), (1, 1, "live")]
    assert batch_results[4][2] == "ttl_expired"


def test_a_batch_that_keeps_failing_blocks_no_later_one_and_is_not_dropped(stack, mem):
    stack.run_sql("ALTER TABLE efface.ledger ADD CONSTRAINT fault CHECK (reason <> 'FAILS')")
    try:
        failing = mem.submit_batch(parse_requests(f"{ANA}\n"), case="FAILS")
        later = mem.submit_batch(parse_requests(f"{BO}\n"))
        wait_until(lambda: later.summary().finished_at)
        assert failing.summary().status == "queued"
    finally:
        stack.run_sql("ALTER TABLE efface.ledger DROP CONSTRAINT fault")
    wait_until(lambda: failing.summary().status == "scrubbed")


@pytest.mark.parametrize("ids", [[], [ANA, " "], ANA, [ANA, None]])
def test_one_bad_id_stops_a_list_before_anyone_is_forgotten(mem, ids):
    with pytest.raises(efface.InvalidInput):
        mem.forget_subjects(ids)
    assert mem.batches() == []
    assert mem.lookup(subject=ANA) is None


def test_the_workers_finish_a_file_of_subjects_and_keys_left_by_its_caller(mem, stack):
    write_records(mem)
    subject, request_id = f"{make_canary()}@example.com", make_canary()
    mem.write(f"user:{subject}", "diet", "vegan")
    file = parse_requests(
        f"Request ID,Subject,Scope,Key\n{request_id},{subject},,\n\n"
        "b,,org:acme,call\nc,,org:acme,\n"
    )
    batch = mem.submit_batch(file)
    assert [(row.row, row.status) for row in batch.outcomes()] == [(2, "queued"), (4, "queued")]
    assert mem.status().intake.queued == 2
    wait_until(lambda: batch.summary().status == "scrubbed")
    assert [(row.row, row.records) for row in batch.outcomes()] == [(2, 1), (4, 2)]
    assert batch.summary().errors == 1
    assert stack.find_residue(subject, request_id) == {}
    assert mem.read(f"user:{ANA}", "diet").value == "vegan"


def test_a_reinstatement_that_follows_a_staged_batch_is_applied_last(mem, stack):
    with stack.pause_processes("scheduler"):
        batch = mem.submit_batch(parse_requests(f"subject\n{ANA}\n{BO}\n"))
        earlier = mem.forget_subject(ANA)
        mem.write(f"user:{ANA}", "diet", "new", ticket=mem.reinstate(subject=ANA, reason="BACK"))
        batch.wait()
    ana, bo = batch.outcomes()
    assert (ana.request, ana.reinstated, bo.reinstated) == (earlier.id, True, False)
    assert mem.read(f"user:{ANA}", "diet").value == "new"
    [later] = mem.forget_subjects([ANA])
    assert (later.replayed, later.records) == (False, 1)


def test_a_stopped_store_delays_no_fence_and_the_batch_has_no_certificate_yet(mem, stack):
    subjects = [f"person-{number}" for number in range(800)]
    with stack.pause_processes("inverted_index"):
        batch = mem.forget_subjects(subjects, wait="fenced")
        assert (batch.summary().status, batch.summary().fenced) == ("fenced", 800)
        with pytest.raises(efface.CascadeIncomplete, match="inverted_index"):
            batch.wait(timeout=0)
        with pytest.raises(efface.CascadeIncomplete):
            mem.certificate(batch.id)
    batch.wait("scrubbed")
    claims = efface.verify(mem.certificate(batch.id), mem.public_key())
    assert (claims["kind"], claims["id"], claims["scrubbed"]) == ("batch", batch.id, 800)
    assert claims["stores"]["inverted_index"] == {"skipped": 800}
    assert [row["id"] for row in claims["rows"]] == [receipt.id for receipt in batch]


def test_a_clock_runs_from_staging_until_erasure_and_can_be_extended(mem, stack):
    today = datetime.now(UTC).date()
    late, soon = today - timedelta(days=46), today - timedelta(days=45)
    file = parse_requests(f"Email,Received,Law\n{ANA},{late},CCPA\n{BO},{soon},CCPA\n")
    with stack.pause_processes("scheduler", "inverted_index"):
        batch = mem.submit_batch(file)
        assert [(due.row, due.overdue) for due in mem.due()] == [(2, True), (3, False)]
        ana, bo = batch
        deadlines = mem.status().deadlines
        assert (deadlines.running, deadlines.overdue, deadlines.due_in_a_week) == (2, 1, 1)
        assert mem.extend(bo.id).due == soon + timedelta(days=90)
        mem.submit_batch(file).wait("fenced")
        assert [(due.request, due.overdue) for due in mem.due()] == [
            (ana.id, True),
            (bo.id, False),
        ]
    batch.wait()
    assert (mem.due(), mem.status().deadlines.running) == ([], 0)


def test_a_held_request_stays_due_until_it_is_released(mem):
    write_records(mem)
    mem.hold(ANA, reason="CASE-1")
    receipt = mem.forget_subject(ANA, received="2024-01-31")
    assert mem.clock(receipt.id) == efface.Clock(
        date(2024, 1, 31), "gdpr", False, date(2024, 2, 29)
    )
    batch = mem.forget_subjects([ANA, CY], wait="scrubbed")
    assert (batch.summary().status, batch.summary().held) == ("held", 1)
    assert [(due.held, due.overdue) for due in mem.due()] == [(True, True)]
    mem.release(ANA, reason="CASE-1", wait="scrubbed")
    assert (mem.due(), batch.summary().status) == ([], "scrubbed")


@pytest.mark.parametrize(
    "clock", [{"received": "01/02/2027"}, {"law": "ccpa"}, {"received": "2027-01-02", "law": "x"}]
)
def test_a_clock_that_cannot_be_parsed_forgets_nothing(mem, clock):
    with pytest.raises(efface.InvalidInput):
        mem.forget_subject(ANA, **clock)
    assert mem.lookup(subject=ANA) is None
