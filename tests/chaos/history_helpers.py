"""Builders of small histories. Each event lasts from `start` to `start + 1`."""

from msgspec.structs import replace

from chaos.canaries import CONTROL
from chaos.checker import check_history
from chaos.history import (
    ActiveHolds,
    Address,
    Delete,
    FinalState,
    Forget,
    Found,
    Hold,
    KeyringContents,
    LedgerEntry,
    Link,
    NotFound,
    PrimaryContents,
    Release,
    Restore,
    RowInsert,
    Scan,
    StoreContents,
    TableContents,
    Version,
    Watermarks,
    Write,
)

ADDRESS = Address("team:a", "k")
ANN, BOB, CY = "subject ann", "subject bob", "subject cy"
BOB_ENTRY = LedgerEntry(1, "id", "forget", [BOB])


def make_event(event_type, start, **fields):
    return event_type(start=start, end=start + 1, **fields)


def make_write(start, word="zqw1", outcome="done", generation=1, address=ADDRESS, **fields):
    return make_event(
        *(Write, start),
        version=Version(address, word),
        outcome=outcome,
        generation=generation if outcome == "done" else None,
        **{"selectors": address.selectors | {ANN}} | fields,
    )


def make_forget(start, selector=ANN, outcome="done", **fields):
    return make_event(Forget, start, selector=selector, outcome=outcome, **fields)


def make_delete(start, outcome="done"):
    return make_event(Delete, start, address=ADDRESS, outcome=outcome)


def make_hold(start, selector=ANN, reason="CASE-1", outcome="done"):
    return make_event(Hold, start, selector=selector, reason=reason, outcome=outcome)


def make_release(start, reason="CASE-1", outcome="done", **fields):
    return make_event(Release, start, reason=reason, outcome=outcome, **fields)


def make_link(start, selectors=(ANN, BOB), outcome="done"):
    return make_event(Link, start, selectors=selectors, outcome=outcome)


def make_row(start):
    return make_event(RowInsert, start, selector=ANN, word="zqw9", outcome="done")


def make_restore(start, backup_start, journal_position=100):
    backup = {"backup_start": backup_start, "backup_end": backup_start + 0.5}
    return make_event(Restore, start, **backup, journal_position=journal_position)


def make_found(start, word="zqw1", generation=1, operation="read", **fields):
    versions = [(Version(ADDRESS, word), generation)]
    return make_event(Found, start, operation=operation, versions=versions, **fields)


def make_not_found(start, is_forgotten=False):
    return make_event(NotFound, start, address=ADDRESS, is_forgotten=is_forgotten)


def make_active_holds(start, *reasons):
    return make_event(ActiveHolds, start, reasons=list(reasons))


def make_watermarks(start, erased, scrubbed=0, unacked=()):
    return make_event(
        Watermarks, start, erased=erased, scrubbed=scrubbed, unacked_positions=list(unacked)
    )


def make_store_contents(start, store="inverted_index", generation=1):
    return make_event(
        StoreContents, start, store=store, scope=ADDRESS.scope, generations=[generation]
    )


def make_primary_contents(start, *generations):
    return make_event(PrimaryContents, start, selector=ANN, generations=list(generations))


def make_table_contents(start, has_row):
    return make_event(TableContents, start, words=["zqw9"] * has_row)


def make_keyring_contents(start, instance="keyring", **changes):
    return make_event(KeyringContents, start, instance=instance, **changes)


def make_scan(start, location="inverted_index files", canary="zqw1"):
    return make_event(Scan, start, canaries={location: [canary]})


def get_violation_kinds(history):
    return [violation.kind for violation in check_history(history)]


def check_complete_run(
    *events, is_scanned=True, is_stored=True, is_searched=True, has_key=True, **fields
):
    """Check a run in which Ann's record survives and Bob is forgotten, with `events` added.

    `fields` replace those of the final state, which starts at time 100.
    """
    final_state = make_event(
        *(FinalState, 100),
        ledger=[BOB_ENTRY],
        records=[(Version(ADDRESS, "zqw1"), 1)],
        audit=[],
        audit_after_repair=[],
    )
    locations = ["Whoosh lexicon", "inverted_index files"] * is_scanned
    stores = ["inverted_index", *["embedding_cache"] * is_stored]
    return get_violation_kinds(
        [
            make_write(0),
            make_forget(2, BOB, receipt=(1, "id")),
            make_watermarks(4, 1, 1),
            replace(final_state, **fields),
            *[make_store_contents(102, store) for store in stores],
            make_event(Scan, 102, canaries={location: ["zqw1"] for location in locations}),
            *[make_scan(102, "Postgres tables", CONTROL)] * is_scanned,
            make_keyring_contents(102, added=[1] * has_key),
            *[make_found(102, operation=mode) for mode in ("keyword", "vector") * is_searched],
            *events,
        ]
    )
