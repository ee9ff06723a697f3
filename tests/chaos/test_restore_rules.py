"""Small histories on either side of the rules for restores."""

import pytest

from chaos.history import Batch, LedgerEntry, MissingIds
from chaos.history_helpers import (
    ANN,
    BOB,
    BOB_ENTRY,
    CY,
    check_complete_run,
    get_violation_kinds,
    make_active_holds,
    make_delete,
    make_event,
    make_forget,
    make_found,
    make_hold,
    make_link,
    make_not_found,
    make_primary_contents,
    make_release,
    make_restore,
    make_row,
    make_scan,
    make_store_contents,
    make_table_contents,
    make_watermarks,
    make_write,
)

RESTORE = make_restore(20, backup_start=10)
MISSING_ID = make_event(MissingIds, 22, selectors=[ANN])

VALID_HISTORIES = {
    "a write after the backup is lost": [
        make_write(12),
        make_found(14),
        RESTORE,
        make_not_found(22),
    ],
    "a write that overlaps the backup survives": [make_write(9.5), RESTORE, make_found(22)],
    "a write that overlaps the backup is lost": [make_write(9.5), RESTORE, make_not_found(22)],
    "an overwrite is undone": [
        make_write(0),
        make_write(12, "zqw2", generation=2),
        RESTORE,
        make_found(22),
    ],
    "a delete is undone": [
        make_write(0),
        make_delete(12),
        make_not_found(14),
        RESTORE,
        make_found(22),
    ],
    "a source was lost": [
        make_write(12),
        RESTORE,
        make_write(22, "zqw2", "invalid", sources=[make_write(12).version]),
    ],
    "the watermark returns to the backup's": [
        make_watermarks(0, 2),
        make_watermarks(12, 5),
        RESTORE,
        make_watermarks(22, 2),
    ],
    "scrubbed bytes return until the replay is scrubbed": [
        make_write(0),
        make_forget(12, status="scrubbed"),
        RESTORE,
        make_scan(22),
        make_store_contents(22),
    ],
    "a replayed forget lacks its id": [make_forget(12), RESTORE, MISSING_ID],
    "a request that was open at the backup lacks its id": [make_forget(2), RESTORE, MISSING_ID],
    "a replayed link lacks its id": [make_link(12), RESTORE, make_forget(21.5, BOB), MISSING_ID],
    "a forget under a hold lacks its id": [make_hold(0), make_forget(2), MISSING_ID],
}
INVALID_HISTORIES = [
    ("write lost", [make_write(0), RESTORE, make_not_found(22)]),
    ("write lost", [make_write(12), make_not_found(14), RESTORE]),
    ("write lost", [RESTORE, make_write(22), make_not_found(24)]),
    (
        "write lost",
        [make_write(0), make_write(12, "zqw2", generation=2), RESTORE, make_not_found(22)],
    ),
    ("found after its rollback", [make_write(12), RESTORE, make_found(22)]),
    ("found after its delete", [make_write(0), make_delete(2), RESTORE, make_found(22)]),
    ("found after its forget", [make_write(0), make_forget(12), RESTORE, make_found(22)]),
    (
        "found after its forget",
        [make_write(0), make_link(12), RESTORE, make_forget(22, BOB), make_found(24)],
    ),
    ("generation used twice", [make_write(12), RESTORE, make_write(22, "zqw2")]),
    (
        "valid write refused",
        [
            make_write(0),
            RESTORE,
            make_write(22, "zqw2", "invalid", sources=[make_write(0).version]),
        ],
    ),
    ("hold lost", [make_hold(12), RESTORE, make_active_holds(22)]),
    ("release lost", [make_hold(0), make_release(12), RESTORE, make_active_holds(22, "CASE-1")]),
    (
        "held record destroyed",
        [make_write(0), make_hold(12), make_forget(14), RESTORE, make_primary_contents(22)],
    ),
    ("watermark decreased", [make_watermarks(0, 2), RESTORE, make_watermarks(22, 1)]),
    ("watermark decreased", [RESTORE, make_watermarks(22, 2), make_watermarks(24, 1)]),
    (
        "bytes left after a scrub",
        [make_write(12), RESTORE, make_forget(22, status="scrubbed"), make_scan(24)],
    ),
    (
        "in the connected table after it was erased",
        [
            make_row(0),
            make_forget(12, status="erased"),
            RESTORE,
            make_table_contents(22, has_row=True),
        ],
    ),
    ("plain id lost without a restore", [make_forget(12), MISSING_ID]),
    (
        "plain id lost without a restore",
        [make_forget(2, status="erased"), make_forget(12, BOB), RESTORE, MISSING_ID],
    ),
]


@pytest.mark.parametrize("name", VALID_HISTORIES)
def test_a_valid_history_passes(name):
    assert get_violation_kinds(VALID_HISTORIES[name]) == []


@pytest.mark.parametrize(("kind", "history"), INVALID_HISTORIES)
def test_an_invalid_history_is_reported(kind, history):
    assert get_violation_kinds(history) == [kind]


def test_a_replayed_forget_must_be_scrubbed_again():
    ledger = [BOB_ENTRY, LedgerEntry(2, "id2", "forget", [CY])]
    events = [make_forget(12, CY), make_watermarks(14, 2, 2), RESTORE, make_watermarks(22, 1, 1)]
    assert check_complete_run(*events, ledger=ledger) == ["forget never finished"]
    events += [make_scan(24, canary="cy"), make_watermarks(26, 2, 2)]
    assert check_complete_run(*events, ledger=ledger) == []
    assert check_complete_run(*events, make_scan(28, canary="cy"), ledger=ledger) == [
        "bytes left after a scrub"
    ]


def test_an_accepted_batch_must_survive_with_all_its_rows():
    batch = make_event(Batch, 12, size=2, id="batch", outcome="done")
    events = [batch, RESTORE, make_watermarks(22, 1, 1)]
    assert check_complete_run(*events, batch_sizes={"batch": 2}) == []
    assert check_complete_run(*events, batch_sizes={"batch": 1}) == ["batch lost"]
    assert check_complete_run(*events) == ["batch lost"]


@pytest.mark.parametrize(
    ("sample_time", "expected_kinds"), [(9, []), (6.5, ["plain id lost without a restore"])]
)
def test_a_request_that_the_watermark_passed_before_the_backup_needs_no_id(
    sample_time, expected_kinds
):
    events = [
        make_forget(4, CY),
        make_watermarks(sample_time, 2, 1),
        make_restore(20, backup_start=8),
        make_event(MissingIds, 22, selectors=[CY]),
        make_watermarks(24, 2, 2),
    ]
    ledger = [BOB_ENTRY, LedgerEntry(2, "id2", "forget", [CY])]
    assert check_complete_run(*events, ledger=ledger) == expected_kinds
