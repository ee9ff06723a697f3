"""Each kind of forget reaches an application's connected stores through real workers."""

import asyncio
import json
import re

import httpx2
import pytest
from application import make_email_address
from harness import STORES, make_canary, wait_until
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
from efface.client.asynchronous import AsyncClient
from efface.diagnostics.doctor import run_checks
from efface.local.state import get_local_url
from efface.mcp.grant import Grant
from efface.mcp.tools import Target, Tools
from efface_workers.provision import provision_installation


@pytest.fixture
def vendor(shop_stack, processor):
    with shop_stack.connect("vendor") as memory:
        yield memory


def test_a_forget_purges_by_subject_and_by_reference_and_the_certificate_says_how(app, shop):
    ana, ben = make_email_address(), make_email_address()
    insert_users(app, ana, ana.upper(), ben)
    ana_upload, ben_upload = (
        create_upload(app, shop, subjects=[ana.title()]),
        create_upload(app, shop, subjects=[ben]),
    )
    counts = shop.preview(subject=ana).connected
    assert counts == {"users": efface.Count(2), "uploads": efface.Count(1)}

    receipt = shop.forget_subject(ana, wait="scrubbed")

    assert (count_users(app, ana, ana.upper()), is_uploaded(app, ana_upload)) == (0, False)
    assert (count_users(app, ben), is_uploaded(app, ben_upload)) == (1, True)
    assert (receipt.cascaded, receipt.records) == (["uploads", "users"], 0)
    claims = efface.verify(shop.certificate(receipt.id), shop.public_key())["stores"]
    results_by_store = {
        store_result["store"]: (
            store_result["outcome"],
            store_result["removed"],
            store_result["scrubs"],
        )
        for store_result in claims
    }
    assert (results_by_store["users"], results_by_store["uploads"]) == (
        ("purged", 2, True),
        ("purged", 1, False),
    )
    assert "crm" not in results_by_store


@pytest.mark.parametrize("last_store", ["users", "uploads"])
def test_ids_and_references_are_ciphertext_whose_keys_are_destroyed_after_the_last_ack(
    shop_stack, app, shop, last_store
):
    ana, alias, batched, ben = (make_email_address() for _ in range(4))
    insert_users(app, ana, ben)
    shop.link(ana, alias)
    shop.link(ben, ben_alias := make_email_address())
    *uploads, ben_upload = (create_upload(app, shop, subjects=[id]) for id in (ana, batched, ben))
    needles = ana, alias, batched, *uploads
    assert ana.encode() in app.read_postgres_bytes()
    with shop_stack.pause_processes(last_store), shop_stack.connect("other") as other:
        receipts = [
            shop.forget_subject(ana, wait="fenced"),
            *shop.forget_subjects([batched], wait="fenced"),
        ]
        for receipt in receipts:
            wait_until(lambda id=receipt.id: shop.receipt(id).pending == [last_store])
        key_ids = find_key_ids(shop_stack, *needles)
        other.forget_subject(make_email_address(), wait="scrubbed")  # Completes a scrub epoch.

        assert all(read_keys(shop_stack, key_ids))
        assert shop_stack.find_residue(*needles) == {}
    for receipt in receipts:
        shop.receipt(receipt.id, "scrubbed")

    assert not any(read_keys(shop_stack, key_ids))
    assert shop_stack.find_residue(*needles) == {}
    assert ana.encode() not in app.read_postgres_bytes()
    assert not any(is_uploaded(app, upload) for upload in uploads)
    assert find_key_ids(shop_stack, ben, ben_alias, ben_upload)
    assert (count_users(app, ben), is_uploaded(app, ben_upload)) == (1, True)


def test_a_foreign_key_keeps_one_request_open_and_delays_no_other(shop_stack, app, shop):
    ana, ben = make_email_address(), make_email_address()
    insert_users(app, ana, ben)
    app.run_sql("INSERT INTO orders SELECT id FROM users WHERE email = %s", ana)
    blocked, unblocked = shop.forget_subjects([ana, ben], wait="fenced")

    assert "users" in shop.receipt(unblocked.id, "erased").cascaded
    wait_for_store_error(shop, blocked, "users")
    with pytest.raises(efface.CascadeIncomplete, match=r"users .*foreign key orders_buyer"):
        shop.receipt(blocked.id, "erased", timeout=0.1)
    assert shop.status().watermark < blocked.position
    assert count_users(app, ana) == 1
    assert ana not in (shop_stack.home / "logs" / "users.log").read_text()

    app.run_sql("DELETE FROM orders")
    assert "users" in shop.receipt(blocked.id, "erased").cascaded


def test_a_batch_reaches_connected_stores_with_a_count_for_each_person(app, shop):
    subjects = [make_email_address() for _ in range(250)]
    insert_users(app, *subjects[1:], kept_subject := make_email_address())
    upload_name = create_upload(app, shop, subjects=[subjects[7]])
    counts = shop.preview_batch(subjects).connected
    assert counts == {"users": efface.Count(249), "uploads": efface.Count(1)}
    receipts = list(batch := shop.forget_subjects(subjects, wait="scrubbed"))
    claims = efface.verify(shop.certificate(batch.id), shop.public_key())
    assert claims["stores_not_scrubbed"] == ["uploads"]
    assert [get_store_result(receipt, "users").removed for receipt in receipts] == [0] + [1] * 249
    assert get_store_result(receipts[0], "users").outcome == "skipped"
    assert (
        count_users(app, *subjects),
        count_users(app, kept_subject),
        is_uploaded(app, upload_name),
    ) == (0, 1, False)


def test_a_forget_reaches_rows_under_every_alias(app, shop):
    ana, alias, later = make_email_address(), make_canary(), make_canary()
    insert_users(app, ana, alias, later)
    shop.link(ana, alias)
    assert shop.preview(subject=ana).connected["users"].entries == 2
    assert get_store_result(shop.forget_subject(ana, wait="scrubbed"), "users").removed == 2
    assert count_users(app, later) == 1
    assert get_store_result(shop.link(ana, later, confirm=True), "users").removed == 1
    assert count_users(app, ana, alias, later) == 0


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_hold_keeps_connected_entries_and_its_release_purges_them(
    shop_stack, app, shop, by_batch
):
    insert_users(app, ana := make_email_address())
    upload_name = create_upload(app, shop, subjects=[ana])
    shop.hold(ana, reason="CASE-1")
    [held] = shop.forget_subjects([ana]) if by_batch else [shop.forget_subject(ana)]
    shop.forget_subject(make_email_address(), wait="scrubbed")
    assert (held.status, count_users(app, ana), is_uploaded(app, upload_name)) == ("held", 1, True)
    key_ids = find_key_ids(shop_stack, ana, upload_name)

    released = shop.release(ana, reason="CASE-1", wait="scrubbed")

    assert released.cascaded == shop.receipt(held.id).cascaded == ["uploads", "users"]
    assert (count_users(app, ana), is_uploaded(app, upload_name)) == (0, False)
    assert shop_stack.find_residue(ana, upload_name) == {}
    assert not any(read_keys(shop_stack, key_ids))


def test_a_hold_placed_before_the_store_answers_still_keeps_its_rows(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    with shop_stack.pause_processes("users"):
        receipt = shop.forget_subject(ana, wait="fenced")
        shop.hold(ana, reason="CASE-2")
    assert "legal hold" in wait_for_store_error(shop, receipt, "users")
    assert count_users(app, ana) == 1
    shop.release(ana, reason="CASE-2")
    assert "users" in shop.receipt(receipt.id, "erased").cascaded


def test_a_release_does_not_wait_for_the_id_of_an_alias_that_was_purged_before(app, shop):
    insert_users(app, ana := make_email_address(), old := make_email_address())
    shop.forget_subject(old, wait="scrubbed")
    shop.hold(ana, reason="CASE-3")
    held = shop.link(ana, old, confirm=True)
    assert (held.status, count_users(app, ana)) == ("held", 1)
    shop.release(ana, reason="CASE-3", timeout=20)
    assert (
        get_store_result(shop.receipt(held.id, "erased"), "users").removed,
        count_users(app, ana),
    ) == (1, 0)


def test_replaying_a_stores_retirement_does_not_ack_for_the_other_stores(shop_stack, vendor):
    digests = vendor._digests
    [(crm,)] = shop_stack.run_sql("SELECT efface._get_instance_digest('crm')::text")
    journal = [
        {
            "kind": "forget_subject",
            "tenant": digests.tenant,
            "digests": [digests.digest_subject("ana")],
        },
        {"kind": "retire_store", "digests": [crm], "reason": "OPS-1"},
    ]
    with shop_stack.connect_postgres() as connection, connection.transaction(force_rollback=True):
        connection.execute("SELECT efface.replay_entries(%s, true)", [json.dumps(journal)])
        [(receipt,)] = connection.execute(
            "SELECT efface.get_receipt(efface._get_ledger_head() - 1)"
        )
    outcomes = {
        store_result["store"]: store_result["outcome"] for store_result in receipt["stores"]
    }
    assert outcomes == dict.fromkeys(STORES, "pending") | {"crm": "retired"}
    assert receipt["erased_at"] is None


def test_a_late_purge_keeps_the_new_rows_of_a_reinstated_subject(shop_stack, app, shop):
    with shop_stack.pause_processes("users"):
        receipt = shop.forget_subject(ana := make_email_address(), wait="fenced")
        shop.reinstate(subject=ana, reason="CAME-BACK")
        insert_users(app, ana)
    assert "reinstated" in wait_for_store_error(shop, receipt, "users")
    assert count_users(app, ana) == 1
    repeated = shop.forget_subject(ana)
    assert shop.receipt(receipt.id, "erased").pending == repeated.pending == []
    assert count_users(app, ana) == 0


def test_tracking_is_refused_for_someone_forgotten_and_leaves_no_bytes(shop_stack, shop):
    shop.forget_subject(ana := make_email_address())
    with pytest.raises(efface.MemoryForgotten):
        shop.track("uploads", [name := make_canary()], subjects=[make_email_address(), ana.upper()])
    assert shop_stack.find_residue(name) == {}


def test_tracking_again_adds_subjects_and_untracking_keeps_a_reused_name(app, shop):
    ana, ben, cy = make_email_address(), make_email_address(), make_email_address()
    shared = create_upload(app, shop, subjects=[ana])
    shop.track("uploads", [shared], subjects=[ben])
    reused = create_upload(app, shop, subjects=[ana])
    assert shop.untrack("uploads", [reused, "never tracked"]) == 1
    shop.track("uploads", [reused], subjects=[cy])
    assert shop.export(ben)["references"] == [{"store": "uploads", "reference": shared}]
    shop.forget_subject(ana)
    assert (is_uploaded(app, shared), is_uploaded(app, reused)) == (False, True)
    assert get_store_result(shop.forget_subject(ben), "uploads").outcome == "skipped"


def test_other_languages_track_and_untrack_over_http(shop_stack, app, shop):
    ana, names = make_email_address(), [make_canary() for _ in range(3)]
    shop.write(scope := f"user:{ana}", "cv", "text")
    with httpx2.Client(
        base_url=get_local_url(shop_stack.home), timeout=90, trust_env=False
    ) as http:
        http.headers["Authorization"] = f"Bearer {shop.create_token('writer').token}"

        def post(path, refs, **lineage):
            return http.post(f"/v1/{path}", json={"store": "uploads", "refs": refs, **lineage})

        assert post("references", names[:2], subjects=[ana]).status_code == 204
        assert post("references", names[2:], sources=[[scope, "cv"]]).status_code == 204
        assert post("references", names).status_code == 422
        assert post("references/remove", [names[1], 7]).json() == {"untracked": 1}
        app.cache.mset({f"upload:{name}": "bytes" for name in names})
        shop.forget_subject(ana)
        assert [is_uploaded(app, name) for name in names] == [False, True, False]
        assert post("references", names, subjects=[ana]).status_code == 410


def test_an_agents_preview_of_a_person_counts_connected_entries(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    create_upload(app, shop, subjects=[ana])
    tools = Tools(AsyncClient(shop), Grant([f"user:{ana}"], forget_subjects=[ana]))
    assert asyncio.run(tools.preview(Target(subject=ana))).connected == 2


def test_a_key_reaches_derived_references_and_is_not_sent_to_a_store_of_subjects(app, shop):
    shop.write(scope := f"org:{make_canary()}", "plan", "secret")
    upload_name = create_upload(app, shop, sources=[(scope, "plan")])
    receipt = shop.forget(scope, "plan")
    assert not is_uploaded(app, upload_name)
    assert "users" not in receipt.cascaded + receipt.skipped


@pytest.mark.parametrize(
    ("store", "refs", "lineage"),
    [
        ("users", ["a"], {"subjects": ["x"]}),
        ("nowhere", ["a"], {"subjects": ["x"]}),
        ("uploads", "abc", {"subjects": ["x"]}),
        ("uploads", ["a", " "], {"subjects": ["x"]}),
        ("uploads", [True], {"subjects": ["x"]}),
        ("uploads", ["a"], {"subjects": "x"}),
        ("uploads", ["a"], {}),
    ],
)
def test_bad_tracking_is_refused_whole(shop, store, refs, lineage):
    with pytest.raises(efface.InvalidInput):
        shop.track(store, refs, **lineage)
    assert shop.export("x")["references"] == []


def test_another_tenants_forget_keeps_connected_entries(shop_stack, app, vendor):
    insert_users(app, ana := make_email_address())
    vendor.forget_subject(ana, wait="scrubbed")
    assert count_users(app, ana) == 1
    with (
        shop_stack.connect() as default_client,
        pytest.raises(efface.InvalidInput, match="name the tenant"),
    ):
        default_client.forget_subject(ana)


def test_a_slow_processor_confirms_later(shop_stack, shop, vendor, processor):
    processor.handle_purge = lambda ids: (202, {})
    receipt = vendor.forget_subject(ana := make_email_address(), wait="fenced")
    assert "yet to confirm" in wait_for_store_error(vendor, receipt, "crm")
    [call] = processor.calls
    assert call["data"]["requests"] == [{"id": receipt.id, "ids": [ana]}]
    assert vendor.status().watermark < receipt.position
    key_ids = find_key_ids(shop_stack, ana)
    with pytest.raises(efface.InvalidInput):
        shop.confirm("crm", receipt.id)
    with pytest.raises(efface.MemoryNotFound):
        shop.confirm("users", receipt.id)

    def confirm_as(role):
        return httpx2.post(
            f"{get_local_url(shop_stack.home)}/v1/erasures/{receipt.id}/confirm",
            json={"store": "crm", "removed": 3},
            headers={"Authorization": f"Bearer {vendor.create_token(role).token}"},
            timeout=90,
            trust_env=False,
        )

    assert [confirm_as(role).status_code for role in ("writer", "eraser")] == [403, 200]
    vendor.confirm("crm", receipt.id, removed=9)  # A repeat changes nothing.
    scrubbed_receipt = vendor.receipt(receipt.id, "scrubbed")
    assert (
        get_store_result(scrubbed_receipt, "crm").outcome,
        get_store_result(scrubbed_receipt, "crm").removed,
    ) == ("confirmed", 3)
    assert shop_stack.find_residue(ana) == {}
    assert not any(read_keys(shop_stack, key_ids))


def test_doctor_audit_and_preview_name_a_store_that_cannot_be_purged(shop_stack, app, shop):
    def get_checks():
        return {check.name: check for check in run_checks(str(shop_stack.home))}

    assert get_checks()["crm"].result == "ok"
    app.run_sql("ALTER TABLE users RENAME TO people")
    try:
        assert (get_checks()["users"].result, get_checks()["uploads"].result) == ("problem", "ok")
        count = shop.preview(subject=make_email_address()).connected["users"]
        assert (count.entries, count.error) == (None, "there is no such table: users")
        assert [finding.store for finding in shop.audit().findings] == ["users"]
    finally:
        app.run_sql("ALTER TABLE people RENAME TO users")


def test_a_files_preview_counts_connected_entries_and_does_not_say_that_nothing_matches(
    shop_stack, app, tmp_path
):
    insert_users(app, ana := make_email_address())
    (request_file := tmp_path / "requests.csv").write_text(f"email\n{ana}\n")
    report = tmp_path / "report.csv"
    process = shop_stack.run_cli(
        "forget", request_file, "--dry-run", "--report", report, tenant="shop"
    )
    assert re.search(r"Entries in users +1", process.stdout)
    assert "would match" not in process.stderr.lower()
    assert "would erase" in report.read_text()


def test_the_dashboard_shows_connected_counts_and_manual_confirmations(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    with httpx2.Client(
        base_url=get_local_url(shop_stack.home), timeout=90, trust_env=False
    ) as http:
        http.headers["Authorization"] = f"Bearer {shop.create_token('eraser').token}"
        preview = http.post("/upload", files={"file": ("ids.csv", f"email\n{ana}")}).text
        for page in (preview, http.post("/lookup", data={"subject": ana}).text):
            assert re.search(r"users users Deleted 1 ", re.sub(r"(<[^>]*>|\s)+", " ", page))
        assert "would match nothing" not in preview
        receipt = shop.forget_subject(ana)
        shop_stack.run_sql(  # As `confirm` records it.
            "UPDATE efface.acks SET outcome = 'confirmed' WHERE position = %s AND removed = 1",
            receipt.position,
        )
        assert "confirmed it" in http.get(f"/requests/{receipt.id}").text


# These two come last, since each changes the shop tenant permanently.


def test_a_tenant_forget_purges_every_reference_and_a_table_needs_confirmation(
    shop_stack, app, shop
):
    upload_name = create_upload(app, shop, subjects=[make_email_address()])
    receipt = shop.forget_tenant(wait="fenced")
    assert "no list of its people" in wait_for_store_error(shop, receipt, "users")
    shop_stack.run_cli_json("confirm", "users", receipt.id, tenant="shop")
    assert get_store_result(shop.receipt(receipt.id, "erased"), "users").outcome == "confirmed"
    assert not is_uploaded(app, upload_name)


def test_scrubbing_can_be_turned_off_and_on_but_old_purges_stay_unscrubbed(shop_stack, app, shop):
    insert_users(app, ana := make_email_address())
    settings = (shop_stack.home / "efface.toml").read_text()
    with shop_stack.pause_processes("scheduler"):  # No scrub starts before the setting changes.
        receipt = shop.forget_subject(ana)
        shop_stack.configure(settings.replace("scrub = true", "scrub = false"))
        provision_installation(shop_stack.settings)
    assert not get_store_result(shop.receipt(receipt.id, "scrubbed"), "users").scrubs
    shop_stack.configure(settings)
    provision_installation(shop_stack.settings)
    assert shop.receipt(receipt.id).not_scrubbed == {"users": "deleted"}
