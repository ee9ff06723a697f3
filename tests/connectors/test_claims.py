"""A skip, a status and a certificate each claim only what was checked."""

import json
from contextlib import contextmanager

import psycopg
import pytest
from application import make_email_address
from harness import wait_until
from shop_helpers import (
    count_users,
    create_upload,
    get_store_result,
    insert_users,
    is_uploaded,
    wait_for_store_error,
)

import efface
from efface.diagnostics.doctor import run_checks
from efface_registry.repositories.status import read_tenant_status
from efface_workers.provision import provision_installation


@contextmanager
def block_scrub(app):
    """Block rewrites of the `users` table, but allow its rows to be deleted."""
    with psycopg.connect(app.postgres.url) as connection:
        connection.execute("LOCK users IN ACCESS SHARE MODE")
        yield


def test_a_forget_that_purged_only_connected_rows_counts_them(shop_stack, app, shop):
    insert_users(app, ana := make_email_address(), bo := make_email_address())
    receipt = shop.forget_subject(ana)
    empty = shop.forget_subject(make_email_address())

    assert (receipt.entries, receipt.matched_nothing, empty.matched_nothing) == (1, False, True)
    assert shop.audit().found_nothing.latest == [empty.id]
    assert "nothing" not in shop_stack.run_cli("receipt", receipt.id, tenant="shop").stdout
    assert count_users(app, bo) == 1


def test_a_store_that_only_deletes_is_named(shop_stack, app, shop):
    create_upload(app, shop, subjects=[ana := make_email_address()])
    with (
        shop_stack.pause_processes("uploads"),
        pytest.raises(efface.CascadeIncomplete, match="uploads are not"),
    ):
        shop.forget_subject(ana, timeout=0)

    create_upload(app, shop, subjects=[bo := make_email_address()])
    batch = shop.forget_subjects([bo], wait="scrubbed")
    [receipt] = batch
    for request_id in (batch.id, receipt.id):
        claims = efface.verify(shop.certificate(request_id), shop.public_key())
        assert claims["not_scrubbed"] == {"uploads": "deleted"}
    assert (
        "uploads: entries were deleted"
        in shop_stack.run_cli("receipt", receipt.id, tenant="shop").stdout
    )


def test_a_skip_needs_a_passing_check(shop_stack, processor):
    with shop_stack.connect("vendor") as vendor:
        processor.check_status = 500
        receipt = vendor.forget_subject(make_email_address(), wait="fenced")
        assert "fails its check" in wait_for_store_error(vendor, receipt, "crm")
        processor.check_status = 200
        assert "crm" in vendor.receipt(receipt.id, "erased").skipped


def test_a_file_that_is_run_again_keeps_a_subject_who_signed_up_again(app, shop):
    subjects = [make_email_address() for _ in range(5)]
    file = efface.read_requests("\n".join(["Email", *subjects]).encode())
    shop.submit_batch(file).wait("erased")
    insert_users(app, subjects[3])

    batch = shop.submit_batch(file)
    batch.wait("erased")

    assert [row.has_data for row in batch.outcomes()] == [False, False, False, True, False]
    assert (shop.preview_batch(file).covered_with_data, count_users(app, subjects[3])) == ([5], 1)
    shop.submit_batch(file, repeat=True).wait("erased")
    assert count_users(app, subjects[3]) == 0


def test_a_release_after_a_reinstatement_finishes_and_purges_no_new_data(shop_stack, app, shop):
    ana = make_email_address()
    old_upload, reused_upload = (create_upload(app, shop, subjects=[ana]) for _ in range(2))
    shop.write(f"user:{ana}", "old", "text")
    shop.hold(ana, reason="CASE-1")
    held = shop.forget_subject(ana)
    ticket = shop.reinstate(subject=ana, reason="NEW-CONSENT")
    shop.write(f"user:{ana}", "new", "text", ticket=ticket)
    shop.track("uploads", [reused_upload], subjects=[ana], ticket=ticket)
    insert_users(app, ana)

    shop.release(ana, reason="CASE-1", wait="scrubbed")

    assert shop.receipt(held.id, "scrubbed").not_scrubbed["users"] == "retained"
    assert [record.key for record in shop.records(f"user:{ana}")] == ["new"]
    assert (count_users(app, ana), is_uploaded(app, reused_upload)) == (1, True)
    assert not is_uploaded(app, old_upload)
    assert not shop.status().stores["users"].failing


def test_a_stuck_store_delays_no_other_tenant_and_is_not_shown_to_it(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    with shop_stack.connect("other") as other, block_scrub(app):
        stuck = shop.forget_subject(ana)
        wait_until(lambda: any("users" in line for line in shop.receipt(stuck.id).residue))
        other.write("user:bo", "note", "text")

        receipt = other.forget_subject("bo", wait="scrubbed", timeout=30)

        assert (receipt.residue, shop.receipt(stuck.id).status) == ([], "erased")
        status = read_tenant_status(other.session.database, other._digests.tenant)
        assert "users" not in json.dumps([*status.stores, *status.residue])
    shop.receipt(stuck.id, "scrubbed")


def test_no_certificate_is_signed_while_an_instance_has_yet_to_scrub(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    app.run_sql("ALTER SYSTEM SET wal_keep_size = '1GB'")
    app.run_sql("SELECT pg_reload_conf()")
    try:
        with shop_stack.pause_processes("scheduler"):
            receipt = shop.forget_subject(ana)
            with pytest.raises(efface.CascadeIncomplete):
                shop.receipt(receipt.id, "scrubbed", timeout=0.1)  # Starts the scrub epoch.
            wait_until(
                lambda: shop_stack.run_sql(
                    "SELECT FROM efface.instances WHERE is_residue_permanent"
                )
            )
            with pytest.raises(efface.CascadeIncomplete):
                shop.certificate(receipt.id)
        wait_until(lambda: shop.receipt(receipt.id).stalled)
        claims = efface.verify(shop.certificate(receipt.id), shop.public_key())
        assert [line.partition(":")[0] for line in claims["residue"]] == ["users"]
    finally:
        app.run_sql("ALTER SYSTEM RESET wal_keep_size")
        app.run_sql("SELECT pg_reload_conf()")
    wait_until(lambda: shop.receipt(receipt.id).status == "scrubbed")


def test_a_new_store_of_a_misspelt_tenant_is_refused(shop_stack, app):
    settings = (shop_stack.home / "efface.toml").read_text()
    table = f'[stores.leads]\ntype = "postgres"\nby = "subject"\nurl = "{app.postgres.url}"\n'
    shop_stack.configure(f'{settings}{table}table = "users"\ncolumn = "email"\ntenant = "Shop"\n')
    try:
        with pytest.raises(efface.SetupError, match=r"stores\.leads.*new_tenant"):
            provision_installation(shop_stack.settings)
    finally:
        shop_stack.configure(settings)


def test_a_batch_keeps_no_id_in_a_tenant_without_a_connected_store(shop_stack):
    with shop_stack.connect("clinic") as clinic:
        clinic.hold("ana", reason="CASE-1")
        [receipt] = clinic.forget_subjects(["ana"])
    assert (receipt.held, receipt.matched_nothing) == (0, True)


def test_a_store_retired_with_a_pending_request_is_named_with_the_remedy(shop_stack, processor):
    """It comes last, since it retires a store."""
    with shop_stack.connect("vendor") as vendor, shop_stack.pause_processes("crm"):
        receipt = vendor.forget_subject(make_email_address(), wait="fenced")
        shop_stack.run_sql("UPDATE efface.instances SET seen_at = NULL WHERE name = 'crm'")
        vendor.retire_dead_instance("crm", reason="OPS-1")

        remedy = "efface stores retire crm --destroyed"
        assert remedy in " ".join(shop_stack.run_cli("status").stdout.split())
        problems = [
            check.detail for check in run_checks(str(shop_stack.home)) if check.result == "problem"
        ]
        assert any(remedy in detail for detail in problems)

        vendor.declare_destroyed("crm", reason="OPS-2")
        assert get_store_result(vendor.receipt(receipt.id, "scrubbed"), "crm").outcome == "retired"
        assert vendor.status().residue == []
