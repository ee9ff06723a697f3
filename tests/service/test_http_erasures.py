import asyncio
from datetime import UTC, datetime

import httpx2
import pytest
from harness import STORES, make_canary, wait_until
from http_helpers import ANA, BEN, DIET, assert_problem

from efface import certificates
from efface.http.api.batches import MAX_IDS


@pytest.fixture
def two_subjects(mem):
    for person in (ANA, BEN):
        mem.write(f"user:{person}", "diet", "peanuts")
        mem.write(f"user:{person}", "home", "Lisbon")


def count_records(mem, person):
    return len(list(mem.records(f"user:{person}")))


def iterate_pages(api, path, cursor="before", **query):
    while True:
        page = api.get(path, params=query).json()
        yield page["items"]
        if page["next"] is None:
            return
        query[cursor] = page["next"]


def test_an_erasure_leaves_no_bytes_and_ends_in_a_certificate(api, mem, stack):
    erased_canary, retained_canary, person = (
        make_canary(),
        make_canary(),
        f"{make_canary()}@example.com",
    )
    api.send_json(
        "/v1/memories", {"scope": f"user:{person}", "key": "k", "value": erased_canary}, person
    )
    api.request_json("/v1/memories", scope=f"user:{BEN}", key="k", value=retained_canary)
    api.request_json("/v1/sync", 204, timeout=60)
    assert api.request_json("/v1/erasures/preview", subject=person)["records"] == 1
    assert api.request_json("/v1/erasures/lookup", subject=person)["forgotten"] is False
    assert erased_canary in stack.find_residue(erased_canary)

    body = {"subject": person, "wait": "scrubbed", "case": "DSR-1"}
    response = api.send_json("/v1/erasures", body, f"erase {person}")
    receipt, location = response.json(), response.headers["location"]
    assert (response.status_code, receipt["status"], receipt["records"]) == (200, "scrubbed", 1)
    assert sorted(receipt["cascaded"] + receipt["skipped"]) == STORES
    assert stack.find_residue(erased_canary, person, retained_canary).keys() == {retained_canary}
    assert (
        api.request_json(location)
        == receipt
        == api.request_json("/v1/erasures/lookup", subject=person)["receipt"]
    )
    signed, key = api.get(f"{location}/certificate").text, api.get("/v1/public-key").text
    assert certificates.verify(signed, key)["id"] == receipt["id"]


@pytest.mark.parametrize(
    ("target", "kind", "remaining"),
    [
        (DIET, "forget_key", 1),
        ({"whole_scope": f"user:{ANA}"}, "forget_scope", 0),
        ({"subject": " ANA@example.com"}, "forget_subject", 0),
    ],
)
def test_each_target_takes_what_its_preview_says(api, mem, two_subjects, target, kind, remaining):
    preview = api.request_json("/v1/erasures/preview", **target)
    receipt = api.request_json("/v1/erasures", **target)
    assert (receipt["kind"], receipt["records"]) == (kind, preview["records"])
    assert (count_records(mem, ANA), count_records(mem, BEN)) == (remaining, 2)


def test_a_malformed_request_erases_nothing(api, mem, two_subjects):
    scope = DIET["scope"]
    for body in (
        {},
        {"scope": scope},
        {"scope": scope, "key": None},
        {"scope": scope, "key": ""},
        {"subject": " "},
        {"subject": [ANA]},
        {"subject": ANA, "scope": scope, "key": "diet"},
        {"subject": ANA, "dry_run": True},
        {"subject": ANA, "wait": "preview"},
        {"subject": ANA, "timeout": 301},
        {"subject": ANA, "case": "Ana asked by phone"},
        {"subject": ANA, "received": "yesterday"},
        {"whole_tenant": True},
        {"whole_tenant": "default"},
    ):
        assert_problem(api.send_json("/v1/erasures", body), 422)
    assert_problem(api.send_json("/v1/erasures?dry_run=true", {"subject": ANA}), 422)
    duplicate_field_body = f'{{"subject": "{ANA}", "subject": "{BEN}"}}'
    assert_problem(
        api.post(
            "/v1/erasures",
            content=duplicate_field_body,
            headers={"Content-Type": "application/json"},
        ),
        422,
    )
    for ids in ([], [ANA, ""], ANA, [ANA] * (MAX_IDS + 1)):
        api.request_problem("/v1/batches", 422, ids=ids)
    api.request_problem("/v1/batches", 422, ids=[ANA], preview=True)
    assert (count_records(mem, ANA), count_records(mem, BEN)) == (2, 2)
    assert (
        api.request_json("/v1/erasures")["items"] == api.request_json("/v1/batches")["items"] == []
    )


def test_only_an_admin_erases_or_reinstates_a_whole_tenant(
    api, make_api, other_tenant_api, mem, two_subjects
):
    other_tenant_api.request_json("/v1/memories", **DIET, value="theirs")
    make_api("eraser").request_problem("/v1/erasures", 403, whole_tenant=mem.tenant)
    other_tenant_api.request_problem("/v1/erasures", 422, whole_tenant=mem.tenant)
    assert api.request_json("/v1/erasures", whole_tenant=mem.tenant)["records"] == 4
    assert other_tenant_api.request_json("/v1/memories/read", **DIET)["value"] == "theirs"
    ticket = api.request_json("/v1/reinstatements", whole_tenant=mem.tenant, reason="BACK-1")
    api.request_problem("/v1/memories", 410, **DIET, value=1)
    api.request_json("/v1/memories", **DIET, value=1, **ticket)


def test_a_stopped_store_gives_202_and_is_named(api, mem, stack, two_subjects):
    today = datetime.now(UTC).date().isoformat()
    with stack.pause_processes("inverted_index"):
        receipt = api.request_json("/v1/erasures", 202, subject=ANA, timeout=0.05, received=today)
        path = f"/v1/erasures/{receipt['id']}"
        assert receipt["status"] == "fenced"
        assert "inverted_index" in api.request_json(path, 202)["pending"]
        api.request_problem("/v1/memories/read", 410, **DIET)
        assert api.request_problem(f"{path}/certificate", 409)["retryable"]
        assert api.request_json(f"{path}?wait=fenced")["status"] == "fenced"

        [due] = api.request_json("/v1/due")["items"]
        assert (due["request"], due["due"]) == (
            receipt["id"],
            api.request_json(f"{path}/clock")["due"],
        )
        assert api.post(f"{path}/extend").json()["due"] > due["due"]
        batch = api.request_json("/v1/batches", 202, ids=[BEN], timeout=0.05)
        assert api.request_json(f"/v1/batches/{batch['id']}", 202)["fenced"] == 1
    assert api.request_json(f"{path}?wait=erased")["pending"] == []
    assert api.request_json(f"/v1/batches/{batch['id']}?wait=erased")["fenced"] == 0


def test_waiting_callers_do_not_starve_the_rest(api, mem, stack, two_subjects):
    """There are more waiting callers than the service has threads and connections together."""
    waiters = 80

    async def send_waiting_requests():
        options = {"timeout": 120, "trust_env": False, "verify": False}
        async with httpx2.AsyncClient(
            base_url=api.base_url, headers=api.headers, **options
        ) as http:
            with stack.pause_processes("inverted_index"):
                calls = [
                    http.post("/v1/erasures", json={"subject": f"p{n}", "timeout": 120})
                    if n % 2
                    else http.post("/v1/batches", json={"ids": [f"p{n}"], "timeout": 120})
                    for n in range(waiters)
                ]
                waiting = [asyncio.create_task(call) for call in calls]
                await asyncio.to_thread(make_other_calls)
                assert not any(task.done() for task in waiting)
            return [response.status_code for response in await asyncio.gather(*waiting)]

    def make_other_calls():
        wait_until(lambda: len(api.request_json("/v1/erasures?limit=200")["items"]) == waiters, 60)
        api.request_json("/v1/memories", **DIET, value="still served")
        assert api.request_json("/v1/memories/read", **DIET)["value"] == "still served"
        api.request_json("/v1/erasures", subject=BEN, wait="fenced")
        api.request_json("/v1/batches", ids=[ANA], wait="fenced")
        assert api.request_json("/readyz")
        assert api.get_metrics()

    assert asyncio.run(send_waiting_requests()) == [200] * waiters


def test_a_batch_is_previewed_followed_paged_and_certified(api, mem, two_subjects):
    ids = [ANA, "nobody-1", "nobody-2"]
    preview = api.request_json("/v1/batches/preview", ids=ids)
    assert (preview["records"], preview["matched_nothing"], count_records(mem, ANA)) == (
        2,
        [2, 3],
        2,
    )
    batch = api.request_json("/v1/batches", ids=ids, wait="scrubbed")
    assert (batch["status"], batch["records"], count_records(mem, BEN)) == ("scrubbed", 2, 2)
    path = f"/v1/batches/{batch['id']}"
    rows = list(iterate_pages(api, f"{path}/rows", "after", limit=2))
    assert [[row["records"] for row in page] for page in rows] == [[2, 0], [0]]
    assert (
        certificates.verify(api.get(f"{path}/certificate").text, mem.public_key())["records"] == 2
    )


def test_lists_are_paged_newest_first_and_filtered(api, mem, two_subjects):
    batches = [mem.forget_subjects([id], case=f"C-{id[0]}") for id in (ANA, "x", "y")]
    requests = [receipt.id for batch in batches for receipt in batch]
    holds = [mem.hold(f"held-{n}", reason=f"LIT-{n}").reason for n in range(3)]

    def list_field_values(path, field="id", **query):
        return [item[field] for page in iterate_pages(api, path, limit=2, **query) for item in page]

    assert list_field_values("/v1/erasures") == requests[::-1]
    assert list_field_values("/v1/batches") == [batch.id for batch in batches][::-1]
    assert list_field_values("/v1/holds", "reason") == holds[::-1]
    assert list_field_values("/v1/erasures", reason="live") == requests[:1]
    assert list_field_values("/v1/erasures", reason="absent") == requests[:0:-1]
    assert list_field_values("/v1/erasures", case="C-x") == requests[1:2]
    assert (
        list_field_values("/v1/erasures", status="fenced")
        == list_field_values("/v1/erasures", kind="release")
        == []
    )
    for query in ("erasures?limit=201", "erasures?limit=1&limit=2", "batches?before=x"):
        api.request_problem(f"/v1/{query}", 422)


def test_a_hold_keeps_an_erasure_open_until_its_release(api, mem, two_subjects):
    api.request_json("/v1/holds", subject=ANA, reason="LIT-1")
    held = api.request_json("/v1/erasures", 202, subject=ANA)
    assert held["status"] == "held"
    assert [item["id"] for item in api.request_json("/v1/erasures?status=held")["items"]] == [
        held["id"]
    ]
    assert (
        api.request_json("/v1/holds/release", subject=ANA, reason="LIT-1")["receipt"]["records"]
        == 2
    )
    assert api.request_json(f"/v1/erasures/{held['id']}")["held"] == 0


def test_an_export_is_the_clients_and_follows_aliases(api, mem, two_subjects):
    assert api.request_json("/v1/aliases", subject=ANA, alias="customer-7") == {"receipt": None}
    export = api.request_json("/v1/export", subject="customer-7")
    assert export["records"] == mem.export(ANA)["records"]
    assert sorted(record["value"] for record in export["records"]) == ["Lisbon", "peanuts"]
    api.request_json("/v1/aliases/remove", 204, subject="customer-7")
    assert api.request_json("/v1/export", subject="customer-7")["records"] == []


def test_the_ledger_names_the_token_behind_every_entry(api, make_api, mem, stack, two_subjects):
    eraser, start = make_api("eraser"), mem.ticket()
    eraser.request_json("/v1/erasures", **DIET)
    eraser.request_json("/v1/batches", ids=["carl"])
    api.request_problem("/v1/aliases", 422, subject="carl", alias=BEN)
    api.request_json("/v1/aliases", subject="carl", alias=BEN, confirm=True)
    api.request_json("/v1/aliases/remove", 204, subject=BEN)
    api.request_json("/v1/holds", subject=ANA, reason="LIT-1")
    api.request_json("/v1/holds/release", subject=ANA, reason="LIT-1")
    api.request_json("/v1/reinstatements", **DIET, reason="BACK-1")
    by_eraser = ["forget_key", "accept_batch", "forget_subject", "process_batch"]
    by_admin = ["link", "forget_subject", "unlink", "hold", "release", "reinstate"]
    entries = "SELECT kind, actor FROM efface.ledger WHERE position > %s ORDER BY position"
    assert stack.run_sql(entries, start) == [
        *((kind, eraser.token.id) for kind in by_eraser),
        *((kind, api.token.id) for kind in by_admin),
    ]


def test_a_hold_reports_its_records_and_warns_at_none(api, mem, stack):
    mem.write("user:cy", "diet", "vegan")
    held, empty = (
        api.request_json("/v1/holds", subject=name, reason="LIT-1") for name in ("cy", "cyy")
    )
    assert (held["records"], held["warning"], empty["records"]) == (1, None, 0)
    assert "protects no record" in empty["warning"]
    held, empty = (
        stack.run_cli("hold", "--subject", name, "--reason", "LIT-2", tenant=mem.tenant)
        for name in ("cy", "cyy")
    )
    assert ("It protects 1 record." in held.stdout, held.stderr) == (True, "")
    assert "protects no record" in empty.stderr
