"""Small histories on either side of each rule, especially where an outcome is unknown."""

import pytest

from chaos.history import Failure, Fault, LedgerEntry
from chaos.history_helpers import (
    BOB,
    BOB_ENTRY,
    CY,
    check_complete_run,
    get_violation_kinds,
    make_delete,
    make_event,
    make_forget,
    make_found,
    make_not_found,
    make_scan,
    make_store_contents,
    make_watermarks,
    make_write,
)

VALID_HISTORIES = {
    "a read overlaps the forget": [make_write(0), make_forget(2), make_found(2.5)],
    "a write overlaps the forget": [make_forget(0), make_write(0.5)],
    "an unknown write commits late": [
        make_write(0, outcome="unknown"),
        make_not_found(2),
        make_found(9),
    ],
    "an unknown write overwrites a later one": [
        make_write(0, "zqw2", "unknown"),
        make_write(2),
        make_found(4),
        make_found(6, "zqw2", 2),
    ],
    "an unknown forget commits late": [
        make_write(0),
        make_forget(2, outcome="unknown"),
        make_found(4),
        make_not_found(6),
    ],
    "an unknown delete removes a later write": [
        make_delete(0, "unknown"),
        make_write(2),
        make_found(4),
        make_not_found(6),
    ],
    "a queued forget is fenced late": [
        make_write(0),
        make_forget(2, status="queued"),
        make_found(4),
        make_not_found(6),
    ],
    "a record expires": [make_write(0, ttl=3), make_found(2), make_not_found(3)],
    "a store lags a forget that is only fenced": [
        make_write(0),
        make_forget(2),
        make_store_contents(4),
    ],
    "bytes remain until the scrub": [make_write(0), make_forget(2, status="erased"), make_scan(4)],
    "HTTP 200 at the awaited stage": [
        make_forget(0, status="scrubbed", awaited_stage="erased", http_status=200)
    ],
    "HTTP 202 before the awaited stage": [make_forget(0, awaited_stage="erased", http_status=202)],
}
INVALID_HISTORIES = [
    ("failure", [Failure(message="A thread did not stop")]),
    ("found after its forget", [make_write(0), make_forget(2), make_found(4)]),
    ("found after its expiry", [make_write(0, ttl=1), make_found(4)]),
    ("found after its delete", [make_write(0), make_delete(2), make_found(4)]),
    ("found but never written", [make_write(0, outcome="refused"), make_found(2)]),
    ("write accepted after its forget", [make_forget(0), make_write(2)]),
    ("write refused without a forget", [make_write(0, outcome="forgotten"), make_forget(2)]),
    ("valid write refused", [make_write(0, outcome="invalid")]),
    ("write applied twice", [make_write(0), make_found(2, generation=2)]),
    ("generation used twice", [make_write(0), make_write(2, "zqw2")]),
    ("write lost", [make_write(0), make_not_found(2), make_forget(4)]),
    ("write lost", [make_write(0), make_forget(2, BOB), make_not_found(4)]),
    ("write lost", [make_write(0, outcome="unknown"), make_found(2), make_not_found(4)]),
    ("write lost", [make_write(0), make_write(2, "zqw2", generation=2), make_found(4)]),
    ("write lost", [make_write(0, ttl=1), make_write(2, "zqw2", generation=2), make_not_found(4)]),
    ("write lost", [make_delete(0), make_write(2), make_not_found(4)]),
    ("forget lost", [make_forget(0, "scope team:a"), make_not_found(2)]),
    ("erased without a forget", [make_not_found(0, is_forgotten=True)]),
    ("watermark decreased", [make_watermarks(0, 2), make_watermarks(2, 1)]),
    ("watermark decreased", [make_watermarks(0, 2, 2), make_watermarks(2, 2, 1)]),
    ("watermark passed an unacked request", [make_watermarks(0, 2, unacked=[1])]),
    ("erased before every store acked", [make_forget(0, status="erased", pending_stores=["a"])]),
    (
        "in a store after it was erased",
        [make_write(0), make_forget(2, status="erased"), make_store_contents(4)],
    ),
    ("bytes left after a scrub", [make_write(0), make_forget(2, status="scrubbed"), make_scan(4)]),
    ("bytes left after a scrub", [make_forget(2, status="scrubbed"), make_scan(4, canary="ann")]),
    ("bytes left after a scrub", [make_write(0, outcome="refused"), make_scan(2)]),
    ("bytes in a forbidden location", [make_write(0), make_scan(2, "broker")]),
    ("bytes in a forbidden location", [make_write(0), make_scan(2, "Postgres WAL")]),
    (
        "HTTP status contradicts the receipt",
        [make_forget(0, awaited_stage="erased", http_status=200)],
    ),
    ("HTTP status contradicts the receipt", [make_forget(0, status="erased", http_status=202)]),
]


@pytest.mark.parametrize("name", VALID_HISTORIES)
def test_a_valid_history_passes(name):
    assert get_violation_kinds(VALID_HISTORIES[name]) == []


@pytest.mark.parametrize(("kind", "history"), INVALID_HISTORIES)
def test_an_invalid_history_is_reported(kind, history):
    assert get_violation_kinds(history) == [kind]


def test_the_final_state_must_have_every_write_and_every_forget_and_no_other():
    cy_entry = LedgerEntry(2, "id", "forget", [CY])
    assert check_complete_run() == []
    assert "write lost" in check_complete_run(records=[])
    assert check_complete_run(ledger=[]) == ["forget lost"]
    assert check_complete_run(make_forget(4, CY, status="queued")) == ["forget lost"]
    assert check_complete_run(make_forget(4, CY), ledger=[BOB_ENTRY, cy_entry]) == [
        "forget never finished"
    ]
    assert check_complete_run(ledger=[BOB_ENTRY._replace(id="other id")]) == ["receipt lost"]
    assert check_complete_run(ledger=[BOB_ENTRY._replace(has_receipt=False)]) == ["receipt lost"]
    assert check_complete_run(ledger=[BOB_ENTRY, cy_entry._replace(selectors=[None])]) == [
        "erased without a forget"
    ]


def test_an_unknown_forget_that_is_not_in_the_ledger_explains_no_loss():
    assert "write lost" in check_complete_run(make_forget(4, outcome="unknown"), records=[])


def test_an_empty_scan_search_or_store_fails_the_positive_controls():
    assert set(check_complete_run(is_scanned=False)) == {
        "surviving record missing from the scan",
        "control missing from the scan",
    }
    assert set(check_complete_run(is_searched=False)) == {"surviving record missing from a search"}
    assert check_complete_run(is_stored=False) == ["surviving record missing from a store"]


def test_only_a_truncated_file_permits_an_audit_finding_and_only_until_the_repair():
    damaged, missing = ([("inverted_index", kind, 1)] for kind in ("damaged_scopes", "missing"))
    truncation = make_event(Fault, 4, kind="truncate data file", target="inverted_index")
    assert check_complete_run(truncation, audit=damaged) == []
    catalog_fault = make_event(Fault, 4, kind="corrupt catalog", target="inverted_index")
    assert check_complete_run(catalog_fault, audit=damaged) == ["audit not clean"]
    assert check_complete_run(audit=damaged) == ["audit not clean"]
    assert check_complete_run(truncation, audit=missing) == ["audit not clean"]
    assert check_complete_run(truncation, audit=damaged, audit_after_repair=damaged) == [
        "audit not clean"
    ]
