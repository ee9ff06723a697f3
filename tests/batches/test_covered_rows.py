"""A row of a request file that an earlier request covers is not run again."""

from datetime import UTC, datetime, timedelta

import pytest

import efface

ANA, BO = "ana@example.com", "bo@example.com"


def make_file(days_ago=None):
    if days_ago is None:
        return efface.read_requests(f"Email\n{ANA}\n{BO}\n".encode())
    received = datetime.now(UTC).date() - timedelta(days=days_ago)
    return efface.read_requests(f"Email,Received\n{ANA},{received}\n{BO},{received}\n".encode())


def run_file(mem, file, **options):
    batch = mem.submit_batch(file, **options)
    batch.wait("scrubbed")
    return batch


def reinstate_with_new_account(mem):
    ticket = mem.reinstate(subject=ANA, reason="NEW-CONSENT")
    mem.write(f"user:{ANA}", "account", "new", ticket=ticket)


@pytest.mark.parametrize("days_ago", [None, 10, 0])
def test_running_a_file_again_keeps_a_reinstated_person(mem, days_ago):
    run_file(mem, file := make_file(days_ago))
    reinstate_with_new_account(mem)

    preview, batch = mem.preview_batch(file), run_file(mem, file)

    assert mem.read(f"user:{ANA}", "account").value == "new"
    assert (preview.records, preview.covered, preview.covered_with_data) == (0, [2, 3], [2])
    assert [(row.covered, row.has_data) for row in batch.outcomes()] == [(1, 1), (1, 0)]
    claims = efface.verify(mem.certificate(batch.id), mem.public_key())
    assert (claims["covered_with_data"], claims["rows"][0]["has_data"]) == (1, True)


@pytest.mark.parametrize(("days_ago", "repeat"), [(10, True), (0, False)])
def test_a_repeat_or_a_later_request_erases_the_new_account(mem, days_ago, repeat):
    mem.write("user:cy", "note", "kept")
    run_file(mem, make_file(10))
    reinstate_with_new_account(mem)
    file = make_file(days_ago)

    assert mem.preview_batch(file, repeat=repeat).records == 1
    assert run_file(mem, file, repeat=repeat).summary().records == 1

    assert list(mem.scopes()) == ["user:cy"]
