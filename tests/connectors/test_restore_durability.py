"""What Efface accepted after a backup persists after its restore, and a replay repeats no purge."""

from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from application import make_email_address
from backup_helpers import dump_database, restore_database
from harness import make_canary, wait_until
from identifier_helpers import find_key_ids, read_keys
from shop_helpers import (
    count_users,
    create_upload,
    get_store_result,
    insert_users,
    is_uploaded,
    wait_for_store_error,
)

import efface
from efface.local.state import get_local_url, list_processes

RECEIVED = datetime.now(UTC).date() - timedelta(days=3)
SERVER_PROCESSES = {"postgres", "redis", "supervisor"}


def test_a_queued_batch_and_its_clocks_persist_after_a_restore(shop_stack, tmp_path):
    subjects = [f"person-{index}" for index in range(2100)]  # More than one ledger entry holds.
    with shop_stack.connect("batches") as mem, shop_stack.connect("other") as other:
        for subject in (subjects[0], subjects[-1], "bystander"):
            mem.write(f"user:{subject}", "note", "text")
        backup = dump_database(shop_stack, tmp_path)
        text = "User ID,Received\n" + "".join(f"{subject},{RECEIVED}\n" for subject in subjects)
        with shop_stack.pause_processes("scheduler"):
            finished = mem.forget_subjects(["ana", "ana"], received=RECEIVED, case="DSR-1")
            outcomes = [(row.request, row.replayed, row.due) for row in finished.outcomes()]
            queued = mem.submit_batch(efface.read_requests(text.encode()))
            restore_database(shop_stack, backup)
            other.forget_subjects(["someone"], wait="fenced")
            assert (queued.summary().id, queued.summary().queued) == (queued.id, len(subjects))
            assert len(mem.due(1000)) == 1000

        queued.wait("scrubbed")

        assert list(mem.scopes()) == ["user:bystander"]
        assert [(row.request, row.replayed, row.due) for row in finished.outcomes()] == outcomes
        assert mem.batch(finished.id).summary().case == "DSR-1"


def test_a_batch_that_a_restore_has_lost_is_not_found(shop_stack, shop, tmp_path):
    backup = dump_database(shop_stack, tmp_path)
    with shop_stack.connect("lost") as mem, shop_stack.pause_processes("scheduler"):
        with shop_stack.connect_postgres() as connection:
            batch = mem.batch(mem.enqueue_forget(connection, ["ana"]))
        restore_database(shop_stack, backup)
        shop.forget_subjects([make_email_address()], wait="fenced")
        for call in (batch.summary, batch.wait, lambda: list(batch.outcomes())):
            with pytest.raises(efface.MemoryNotFound):
                call()


def test_clocks_scope_ttls_and_a_releases_receipt_persist_after_a_restore(shop_stack, tmp_path):
    backup = dump_database(shop_stack, tmp_path)
    with shop_stack.connect("settings") as mem:
        mem.set_ttl("org:acme", 60)
        mem.write("user:ana", "note", "written after the backup")
        mem.hold("ana", reason="CASE-1")
        request = mem.forget_subject("ana", received=RECEIVED, law="ccpa")
        clock = mem.extend(request.id)
        release = mem.release("ana", reason="CASE-1")

        restore_database(shop_stack, backup)

        assert mem.receipt(release.id, wait="scrubbed").hash == release.hash
        assert mem.clock(request.id) == clock
        mem.write("org:acme", "note", "text")
        assert mem.read("org:acme", "note").expires_at is not None


def test_a_transaction_job_that_ran_does_not_run_again_over_a_reinstatement(
    shop_stack, app, shop, tmp_path
):
    insert_users(app, ana := make_email_address())
    with shop_stack.pause_processes("scheduler"):
        with shop_stack.connect_postgres() as connection:
            batch = shop.batch(shop.enqueue_forget(connection, [ana]))
        backup = dump_database(shop_stack, tmp_path)
    batch.wait("erased")
    ticket = shop.reinstate(subject=ana, reason="NEW-CONSENT")
    insert_users(app, ana)

    restore_database(shop_stack, backup)
    batch.wait("scrubbed")

    assert shop.lookup(subject=ana).reinstated
    assert shop.write(f"user:{ana}", "account", "new", ticket=ticket)
    assert count_users(app, ana) == 1


@pytest.mark.parametrize("is_tracked_again", [True, False])
def test_a_purge_by_reference_is_not_repeated(shop_stack, app, shop, tmp_path, is_tracked_again):
    shop.write(scope := f"org:{make_canary()}", "plan", "text")
    reference = create_upload(app, shop, sources=[(scope, "plan")])
    backup = dump_database(shop_stack, tmp_path)
    receipt = shop.forget(scope, "plan")
    if is_tracked_again:
        shop.track("uploads", [reference], subjects=[make_email_address()])
    app.cache.set(f"upload:{reference}", "another person's")

    restore_database(shop_stack, backup)

    assert get_store_result(shop.receipt(receipt.id, "scrubbed"), "uploads").removed == 1
    assert is_uploaded(app, reference)


def test_a_reference_that_was_untracked_is_not_purged(shop_stack, app, shop, tmp_path):
    reference = create_upload(app, shop, subjects=[ana := make_email_address()])
    backup = dump_database(shop_stack, tmp_path)
    shop.untrack("uploads", [reference])
    restore_database(shop_stack, backup)
    shop.forget_subject(ana)
    assert is_uploaded(app, reference)


def test_a_reference_tracked_after_the_backup_is_purged_or_keeps_its_request_open(
    shop_stack, app, shop, tmp_path
):
    ana, bo, cy = make_email_address(), make_email_address(), make_email_address()
    known, shared = (
        create_upload(app, shop, subjects=[ana]),
        create_upload(app, shop, subjects=[make_email_address()]),
    )
    backup = dump_database(shop_stack, tmp_path)
    lost, retracked = (
        create_upload(app, shop, subjects=[ana]),
        create_upload(app, shop, subjects=[bo]),
    )
    shop.track("uploads", [shared], subjects=[cy])

    restore_database(shop_stack, backup)

    shop.track("uploads", [retracked], subjects=[bo])
    shop.forget_subjects([bo, cy])
    assert (is_uploaded(app, retracked), is_uploaded(app, shared)) == (False, False)
    receipt = shop.forget_subject(ana, wait="fenced")
    assert "lacks the text of a reference" in wait_for_store_error(shop, receipt, "uploads")
    assert (is_uploaded(app, known), is_uploaded(app, lost)) == (False, True)
    assert shop.receipt(receipt.id).status == "fenced"
    shop.confirm("uploads", receipt.id, removed=1)
    assert shop.receipt(receipt.id, "scrubbed").not_scrubbed == {"uploads": "confirmed"}


def test_a_purge_by_subject_is_not_repeated_until_the_id_is_given_again(
    shop_stack, app, shop, tmp_path
):
    # Link before the backup, so that it has both plain ids.
    shop.link(ana := make_email_address(), alias := make_email_address())
    backup = dump_database(shop_stack, tmp_path)
    receipt = shop.forget_subject(ana)
    insert_users(app, ana)

    restore_database(shop_stack, backup)

    assert "lacks the plain form" in wait_for_store_error(shop, receipt, "users")
    shop.submit_batch(efface.read_requests(f"Email\n{ana}\n{alias}".encode())).wait("fenced")
    with pytest.raises(efface.CascadeIncomplete, match="lacks the plain form"):
        shop.receipt(receipt.id, "erased", timeout=1)
    assert count_users(app, ana) == 1
    shop.forget_subjects([ana, alias])
    wait_until(lambda: shop.receipt(receipt.id).status == "scrubbed")
    assert count_users(app, ana) == 0


def test_an_idempotency_key_of_an_erasure_outlives_a_restore(shop_stack, app, shop, tmp_path):
    headers = {"Authorization": f"Bearer {shop.create_token('eraser').token}"}
    ana, url = make_email_address(), f"{get_local_url(shop_stack.home)}/v1/erasures"

    def post_erasure():
        return httpx2.post(
            url,
            json={"subject": ana},
            headers=headers | {"Idempotency-Key": "ticket-9"},
            timeout=90,
            trust_env=False,
        ).status_code

    backup = dump_database(shop_stack, tmp_path)
    assert post_erasure() == 200
    shop.reinstate(subject=ana, reason="NEW-CONSENT")
    insert_users(app, ana)

    restore_database(shop_stack, backup)

    assert wait_until(lambda: (status := post_erasure()) != 503 and status) == 409
    assert count_users(app, ana) == 1


@pytest.mark.parametrize("has_journaled_acks", [True, False])
def test_a_restored_request_whose_keys_are_destroyed_claims_no_purge_that_it_cannot_show(
    shop_stack, app, shop, tmp_path, has_journaled_acks
):
    insert_users(app, ana := make_email_address(), bo := make_email_address())
    ana_upload, bo_upload = (create_upload(app, shop, subjects=[id]) for id in (ana, bo))
    with shop_stack.pause_processes("users", "uploads"):
        receipt = shop.forget_subject(ana, wait="fenced")
        wait_until(lambda: shop.receipt(receipt.id).pending == ["uploads", "users"])
        key_ids = find_key_ids(shop_stack, ana, ana_upload)
        backup = dump_database(shop_stack, tmp_path)
        journals = {path: path.read_bytes() for path in shop_stack.home.glob("*/ledger-v1.jsonl")}
    shop.receipt(receipt.id, "scrubbed")
    assert not any(read_keys(shop_stack, key_ids))
    insert_users(app, ana)  # The application's database is restored too.

    with shop_stack.pause_processes(*list_processes(shop_stack.home).keys() - SERVER_PROCESSES):
        restore_database(shop_stack, backup)
        if not has_journaled_acks:
            for path, content in journals.items():
                path.write_bytes(content)

    assert "lacks the plain form" in wait_for_store_error(shop, receipt, "users")
    if has_journaled_acks:
        assert get_store_result(shop.receipt(receipt.id), "uploads").removed == 1
    else:
        assert "lacks the text of a reference" in wait_for_store_error(shop, receipt, "uploads")
        shop.confirm("uploads", receipt.id)
    restored = shop.receipt(receipt.id)
    assert (restored.status, restored.pending, count_users(app, ana)) == ("fenced", ["users"], 1)
    assert shop.status().watermark < receipt.position

    shop.forget_subject(ana, timeout=20)

    shop.receipt(receipt.id, "scrubbed")
    assert (count_users(app, ana), count_users(app, bo), is_uploaded(app, bo_upload)) == (
        0,
        1,
        True,
    )
    assert shop.forget_subject(bo).cascaded == ["uploads", "users"]
