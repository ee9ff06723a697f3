"""Fences do not block an application's own writes, so a repeated forget purges again."""

import json

import pytest
from application import make_email_address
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

from efface_registry.repositories import batches


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_repeated_forget_purges_the_rows_that_were_written_since(shop_stack, app, shop, by_batch):
    def forget(subject, wait):
        if by_batch:
            return next(iter(shop.forget_subjects([subject], wait=wait)))
        return shop.forget_subject(subject, wait=wait)

    insert_users(app, ana := make_email_address(), ben := make_email_address())
    with shop_stack.pause_processes("users"):
        first = forget(ana, "fenced")
        retried = forget(ana, "fenced")
    assert (retried.id, retried.replayed) == (first.id, True)
    shop.receipt(first.id, "scrubbed")
    insert_users(app, ana)

    with shop_stack.pause_processes("users"):
        second = forget(ana, "fenced")
        key_ids = find_key_ids(shop_stack, ana)
    scrubbed = shop.receipt(second.id, "scrubbed")

    assert not any(read_keys(shop_stack, key_ids))
    assert (second.replayed, get_store_result(scrubbed, "users").removed) == (False, 1)
    assert (count_users(app, ana), count_users(app, ben), shop_stack.find_residue(ana)) == (
        0,
        1,
        {},
    )
    assert shop.lookup(subject=ana).receipt.id == second.id


def test_a_repeated_forget_by_digest_waits_for_the_plain_id(shop_stack, app, shop):
    shop.forget_subject(ana := make_email_address(), wait="scrubbed")
    insert_users(app, ana)
    job = batches.make_submission(shop._digests, "job", None)
    item = batches.make_digest_item(shop._digests, 1, shop.digest(ana), "digest")
    batches.stage_batch(shop.session.database, job, [item], True)
    [receipt] = shop.batch(job.id)
    assert "lacks the plain form" in wait_for_store_error(shop, receipt, "users")
    assert shop.forget_subject(ana).id == receipt.id
    assert count_users(app, ana) == 0


def test_a_repeated_forget_under_a_hold_is_a_replay(app, shop):
    insert_users(app, ana := make_email_address())
    shop.hold(ana, reason="CASE-0")
    held = shop.forget_subject(ana)
    shop.forget_subject(make_email_address(), wait="scrubbed")
    assert (shop.forget_subject(ana).id, count_users(app, ana)) == (held.id, 1)


def test_a_hold_placed_after_the_first_forget_keeps_new_rows_until_its_release(app, shop):
    shop.forget_subject(ana := make_email_address())
    insert_users(app, ana)
    shop.hold(ana, reason="CASE-1")
    assert (shop.forget_subject(ana).status, count_users(app, ana)) == ("held", 1)
    shop.release(ana, reason="CASE-1")
    assert count_users(app, ana) == 0


def test_a_repeated_forget_does_not_wait_for_a_hold_on_someone_else(app, shop):
    shop.write(
        "org:acme",
        make_canary(),
        "about both",
        subjects=[ana := make_email_address(), ben := make_email_address()],
    )
    shop.hold(ben, reason="CASE-2")
    first = shop.forget_subject(ana)
    wait_until(lambda: not shop.receipt(first.id).pending)
    insert_users(app, ana)
    second = shop.forget_subject(ana)
    wait_until(lambda: not shop.receipt(second.id).pending)
    assert (second.status, count_users(app, ana)) == ("held", 0)


def test_a_repeated_forget_under_a_second_alias_is_not_a_retry_of_the_first(shop_stack, app, shop):
    shop.link(ana := make_email_address(), alias := make_email_address())
    shop.forget_subject(ana, wait="scrubbed")
    insert_users(app, ana, alias)
    with shop_stack.pause_processes("users"):
        receipts = [shop.forget_subject(subject, wait="fenced") for subject in (ana, alias)]
    for receipt in receipts:
        shop.receipt(receipt.id, "erased")
    assert count_users(app, ana, alias) == 0


def test_a_repeated_forget_keeps_a_reference_reused_by_another_subject(shop_stack, app, shop):
    name = create_upload(app, shop, subjects=[ana := make_email_address()])
    with shop_stack.pause_processes("scheduler"):  # Keeps the first request unscrubbed.
        shop.forget_subject(ana)
        app.cache.set(f"upload:{name}", "another person's")
        assert not shop.forget_subject(ana).replayed
    assert is_uploaded(app, name)


def test_a_repeat_that_comes_from_the_journal_is_sent_to_the_store(shop_stack, shop):
    shop.forget_subject(ana := make_email_address(), wait="scrubbed")
    digests = shop._digests
    entry = {
        "kind": "forget_subject",
        "tenant": digests.tenant,
        "digests": [digests.digest_subject(ana)],
    }
    with shop_stack.connect_postgres() as connection, connection.transaction(force_rollback=True):
        connection.execute("SELECT efface.replay_entries(%s, true)", [json.dumps([entry])])
        [(receipt,)] = connection.execute("SELECT efface.get_receipt(efface._get_ledger_head())")
    assert {store_result["store"]: store_result["outcome"] for store_result in receipt["stores"]}[
        "users"
    ] == "pending"


def test_a_hold_does_not_keep_a_repeat_open_for_a_reference_that_is_gone(shop_stack, app, shop):
    create_upload(app, shop, subjects=[ana := make_email_address(), ben := make_email_address()])
    with shop_stack.pause_processes("scheduler"):
        shop.forget_subject(ana)
        shop.hold(ben, reason="CASE-3")
        assert shop.forget_subject(ana, timeout=20).pending == []


def test_confirming_a_later_request_completes_the_earlier_one_for_the_same_id(shop_stack, shop):
    with shop_stack.pause_processes("users"):
        first = shop.forget_subject(ana := make_email_address(), wait="fenced")
        shop.reinstate(subject=ana, reason="CASE-4")
        second = shop.forget_subject(ana, wait="fenced")
        key_ids = find_key_ids(shop_stack, ana)
        shop.confirm("users", second.id)
        wait_until(lambda: not any(read_keys(shop_stack, key_ids)))
    assert shop.receipt(first.id, "erased", timeout=20).pending == []
