"""Small histories on either side of the rules for holds, aliases and the connected table."""

import pytest

from chaos.history import Address, LedgerEntry, RowInsert
from chaos.history_helpers import (
    ADDRESS,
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
    make_row,
    make_scan,
    make_store_contents,
    make_table_contents,
    make_watermarks,
    make_write,
)

VALID_HISTORIES = {
    "a hold retains a forgotten record": [
        make_write(0),
        make_hold(2),
        make_forget(4, status="held"),
        make_store_contents(6),
        make_scan(6),
        make_primary_contents(6, 1),
        make_not_found(6),
        make_active_holds(6, "CASE-1"),
    ],
    "a hold overlaps the forget": [
        make_write(0),
        make_forget(2),
        make_hold(2.5),
        make_primary_contents(6),
    ],
    "a hold follows the expiry": [make_write(0, ttl=1), make_hold(2), make_primary_contents(6)],
    "a hold follows the overwrite": [
        make_write(0),
        make_write(2, "zqw2", generation=2),
        make_hold(4),
        make_primary_contents(6, 2),
    ],
    "an unknown hold never commits": [
        make_write(0),
        make_hold(2, outcome="unknown"),
        make_forget(4),
        make_primary_contents(6),
        make_active_holds(6),
    ],
    "an unknown release commits": [
        make_write(0),
        make_hold(2),
        make_forget(4),
        make_release(6, outcome="unknown"),
        make_primary_contents(8),
        make_active_holds(8),
    ],
    "a repeated release is refused": [
        make_hold(0),
        make_release(2),
        make_release(4, outcome="invalid"),
    ],
    "an export shows a held version that expired": [
        make_hold(0),
        make_write(2, ttl=1),
        make_found(6, are_live=False),
    ],
    "a hold on an alias makes a receipt held": [
        make_hold(0, BOB),
        make_link(2),
        make_forget(4, status="held"),
    ],
    "a hold on a shared record makes a receipt held": [
        make_write(0, selectors=ADDRESS.selectors | {ANN, BOB}),
        make_hold(2, BOB),
        make_forget(4, status="held"),
    ],
    "a forget of an alias removes the record": [
        make_write(0),
        make_link(2),
        make_forget(4, BOB),
        make_not_found(6),
    ],
    "a forget waits for the link": [
        make_write(0),
        make_forget(2, BOB),
        make_found(4),
        make_link(6),
        make_not_found(8),
    ],
    "an unknown link commits late": [
        make_write(0),
        make_link(2, outcome="unknown"),
        make_forget(4, BOB),
        make_found(6),
        make_not_found(8),
    ],
    "a row remains until the forget is erased": [
        make_row(0),
        make_forget(2),
        make_table_contents(4, has_row=True),
        make_table_contents(6, has_row=False),
    ],
    "a row is inserted after the forget": [
        make_forget(0, status="erased"),
        make_row(2),
        make_table_contents(4, has_row=True),
    ],
    "a row is purged after the release": [
        make_row(0),
        make_hold(2),
        make_forget(4),
        make_table_contents(6, has_row=True),
        make_release(8),
        make_table_contents(10, has_row=False),
    ],
}
INVALID_HISTORIES = [
    (
        "held record destroyed",
        [make_write(0), make_hold(2), make_forget(4), make_primary_contents(6)],
    ),
    (
        "held record destroyed",
        [make_write(0), make_hold(2), make_delete(4), make_primary_contents(6)],
    ),
    ("held record destroyed", [make_hold(0), make_write(2, ttl=0.01), make_primary_contents(6)]),
    (
        "held record destroyed",
        [
            make_write(0),
            make_hold(2),
            make_write(4, "zqw2", generation=2),
            make_primary_contents(6, 2),
        ],
    ),
    (
        "held record destroyed",
        [make_write(0), make_hold(2, BOB), make_link(4), make_forget(6), make_primary_contents(8)],
    ),
    (
        "held record destroyed",
        [
            make_write(0),
            make_hold(2),
            make_hold(2, reason="CASE-2"),
            make_forget(4),
            make_release(6),
            make_primary_contents(8),
        ],
    ),
    ("hold lost", [make_hold(0), make_active_holds(2)]),
    (
        "hold lost",
        [make_hold(0), make_hold(0, reason="CASE-2"), make_release(2), make_active_holds(4)],
    ),
    ("hold lost", [make_hold(0), make_release(2, outcome="invalid")]),
    ("hold released twice", [make_hold(0), make_release(2), make_release(4)]),
    ("release lost", [make_hold(0), make_release(2), make_active_holds(4, "CASE-1")]),
    ("held without a hold", [make_write(0), make_hold(2, BOB), make_forget(4, status="held")]),
    (
        "HTTP status contradicts the receipt",
        [make_hold(0), make_forget(2, status="held", awaited_stage="erased", http_status=200)],
    ),
    (
        "found after its forget",
        [make_write(0), make_hold(2), make_forget(4, status="held"), make_found(6, are_live=False)],
    ),
    ("found after its forget", [make_write(0), make_link(2), make_forget(4, BOB), make_found(6)]),
    (
        "found after its forget",
        [make_write(0), make_forget(2, CY), make_link(4, (BOB, CY)), make_link(4), make_found(6)],
    ),
    ("write accepted after its forget", [make_link(0), make_forget(2, BOB), make_write(4)]),
    ("write lost", [make_write(0), make_forget(2, BOB), make_not_found(4), make_link(6)]),
    (
        "write lost",
        [make_write(0), make_link(2, (BOB, CY)), make_forget(4, BOB), make_not_found(6)],
    ),
    (
        "in the connected table after it was erased",
        [make_row(0), make_forget(2, status="erased"), make_table_contents(4, has_row=True)],
    ),
    (
        "row purged without a forget",
        [make_row(0), make_forget(2, BOB), make_table_contents(4, has_row=False)],
    ),
    (
        "held row purged",
        [make_row(0), make_hold(2), make_forget(4), make_table_contents(6, has_row=False)],
    ),
]


@pytest.mark.parametrize("name", VALID_HISTORIES)
def test_a_valid_history_passes(name):
    assert get_violation_kinds(VALID_HISTORIES[name]) == []


@pytest.mark.parametrize(("kind", "history"), INVALID_HISTORIES)
def test_an_invalid_history_is_reported(kind, history):
    assert get_violation_kinds(history) == [kind]


def test_the_final_ledger_must_have_every_hold_release_and_link():
    calls = [make_hold(10, CY), make_release(12), make_link(14, (ANN, CY))]
    entries = [
        LedgerEntry(2, "id2", "hold", [CY], "CASE-1"),
        LedgerEntry(3, "id3", "release", [CY], "CASE-1"),
        LedgerEntry(4, "id4", "link", [ANN, CY]),
    ]
    assert check_complete_run(*calls, ledger=[BOB_ENTRY, *entries]) == []
    assert check_complete_run(*calls) == ["hold lost", "release lost", "link lost"]


def test_a_forget_in_the_ledger_may_cover_only_linked_subjects():
    ledger = [BOB_ENTRY._replace(selectors=[BOB, CY])]
    assert check_complete_run(ledger=ledger) == ["erased without a forget"]
    assert check_complete_run(make_link(0, (BOB, CY), "unknown"), ledger=ledger) == []


@pytest.mark.parametrize(
    ("kind", "observation"),
    [
        ("in a store after it was erased", lambda start: make_store_contents(start, generation=2)),
        ("bytes left after a scrub", lambda start: make_scan(start, canary="zqw2")),
        ("bytes left after a scrub", lambda start: make_scan(start, canary="cy")),
    ],
)
def test_a_watermark_covers_held_data_only_after_its_last_release(kind, observation):
    """The record is about Cy, who is forgotten, and Di, whose alias Ed has two holds."""
    address, di, ed = Address("team:a", "other"), "subject di", "subject ed"
    events = [
        make_write(10, "zqw2", generation=2, address=address, selectors=frozenset([CY, di])),
        make_hold(12, ed),
        make_link(14, (di, ed)),
        make_hold(16, ed, "CASE-2"),
        make_forget(18, CY, status="held"),
        make_release(20, "CASE-2"),
        make_watermarks(22, 6, 6),
        make_release(30),
        make_watermarks(32, 7, 7),
    ]
    ledger = [
        BOB_ENTRY,
        LedgerEntry(2, "id2", "hold", [ed], "CASE-1"),
        LedgerEntry(3, "id3", "link", [di, ed]),
        LedgerEntry(4, "id4", "hold", [di, ed], "CASE-2"),
        LedgerEntry(5, "id5", "forget", [CY]),
        LedgerEntry(6, "id6", "release", [di, ed], "CASE-2"),
        LedgerEntry(7, "id7", "release", [di, ed], "CASE-1"),
    ]
    assert check_complete_run(*events, observation(24), ledger=ledger) == []
    assert check_complete_run(*events, observation(34), ledger=ledger) == [kind]


def test_with_a_connected_table_an_id_may_remain_until_its_last_forget_is_scrubbed():
    events = [make_row(0), make_forget(10, BOB), make_watermarks(20, 2, 2)]
    ledger = [BOB_ENTRY, LedgerEntry(2, "id2", "forget", [BOB])]
    early_scan, late_scan = make_scan(12, canary="bob"), make_scan(22, canary="bob")
    assert check_complete_run(*events, early_scan, ledger=ledger) == []
    assert check_complete_run(*events, late_scan, ledger=ledger) == ["bytes left after a scrub"]
    assert check_complete_run(*events[1:], early_scan, ledger=ledger) == [
        "bytes left after a scrub"
    ]


def test_an_audit_may_find_only_the_forgotten_people_who_were_inserted_again():
    findings = [("table", "forgotten_people", 1)]

    def check_audit(insert_start, has_row):
        row = make_event(RowInsert, insert_start, selector=BOB, word="zqw9", outcome="done")
        contents = make_table_contents(102, has_row)
        return check_complete_run(row, contents, audit=findings, audit_after_repair=findings)

    assert check_audit(5, has_row=True) == []
    assert check_audit(5, has_row=False) == ["audit not clean"] * 2
    assert check_audit(0, has_row=True).count("audit not clean") == 2
