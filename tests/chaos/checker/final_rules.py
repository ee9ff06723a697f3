"""Rules for the state after the faults have stopped and all work has finished."""

from collections import Counter, defaultdict

from chaos.canaries import CONTROL, get_vector_canary
from chaos.history import (
    Batch,
    Fault,
    Forget,
    Found,
    Hold,
    Link,
    Release,
    RowInsert,
    Scan,
    StoreContents,
    TableContents,
)


def check_all(model):
    if model.final_state:
        yield from _check_acknowledged_calls(model)
        yield from _check_forget_entries(model)
        yield from _check_records(model)
        yield from _check_audit(model)
        yield from _check_controls(model)


def _check_acknowledged_calls(model):
    """Every acknowledged ledger change is in the final state, regardless of restores."""
    final_state = model.final_state
    reasons = {(entry.kind, entry.reason) for entry in final_state.ledger}
    receipts = {(entry.position, entry.id) for entry in final_state.ledger if entry.has_receipt}

    def is_persisted(call):
        match call:
            case Forget():
                return call.selector in model.ledger.forget_positions
            case Link(selectors=(subject, alias)):
                return alias in model.ledger.aliases.get_group(subject)
            case Batch():
                return final_state.batch_sizes.get(call.id) == call.size
        return (type(call).__name__.lower(), call.reason) in reasons

    for call_type in (Forget, Hold, Release, Link, Batch):
        for call in model.events[call_type]:
            if call.outcome == "done" and not is_persisted(call):
                yield f"{call_type.__name__.lower()} lost", call
            elif call.receipt and call.receipt not in receipts:
                yield "receipt lost", call


def _check_forget_entries(model):
    scrub_watermark = max((sample.scrubbed for sample in model.samples_by_epoch[-1]), default=0)
    for entry in model.ledger.forgets:
        if any(selector not in model.request_times for selector in entry.selectors):
            yield "erased without a forget", entry
        elif entry.position > scrub_watermark:
            yield "forget never finished", entry


def _check_records(model):
    occupied_addresses = {version.address for version, _ in model.final_state.records}
    for address in model.writes_by_address.keys() - occupied_addresses:
        if not model.may_be_empty(address, model.final_state):
            yield "write lost", model.writes_by_address[address]


def _check_audit(model):
    """Only a file that the run damaged may need a repair."""
    faults = Counter((fault.kind, fault.target) for fault in model.events[Fault])
    # Efface cannot fence the application, so an audit finds the people whom it inserted again.
    table_words = model.events[TableContents][-1].words if model.events[TableContents] else []
    returned_people = {
        row.selector
        for row in model.events[RowInsert]
        if row.word in table_words
        and row.selector in model.ledger.forget_positions
        and (row.outcome != "done" or row.end >= model.request_times.get(row.selector, 0))
    }

    def filter_findings(findings):
        return [
            (store, kind, item_count)
            for store, kind, item_count in findings
            if kind != "forgotten_people" or item_count > len(returned_people)
        ]

    for store, kind, item_count in filter_findings(model.final_state.audit):
        if kind == "damaged_pages":
            is_explained = faults["corrupt keyring", store] or faults["truncate keyring", store]
        else:
            # The scopes share the data file, so one truncation can damage any number of them.
            is_explained = kind == "damaged_scopes" and faults["truncate data file", store]
        if not is_explained:
            yield "audit not clean", (store, kind, item_count)
    for finding in filter_findings(model.final_state.audit_after_repair):
        yield "audit not clean", finding


def _check_controls(model):
    """Positive controls: each surviving record is in every store, search and scan location."""

    def get_final_events(event_type):
        return [event for event in model.events[event_type] if event.start > model.final_state.end]

    stored_generations, scanned_canaries, search_hits = (defaultdict(set) for _ in range(3))
    for contents in get_final_events(StoreContents):
        stored_generations[contents.store].update(contents.generations)
    for scan in get_final_events(Scan):
        scanned_canaries.update({name: set(canaries) for name, canaries in scan.canaries.items()})
    for result in get_final_events(Found):
        search_hits[result.operation].update(version for version, _ in result.versions)
    if not (writes := model.get_surviving_writes()):
        yield "no record survived", ""
    if CONTROL not in scanned_canaries["Postgres tables"]:
        yield "control missing from the scan", CONTROL
    for write in writes:
        for store in ["embedding_cache", "inverted_index", *["scope_replica"] * write.is_replica]:
            if model.generations[write.version] not in stored_generations[store]:
                yield "surviving record missing from a store", (store, write)
        for mode in ("keyword", "vector"):
            if write.version not in search_hits[mode]:
                yield "surviving record missing from a search", (mode, write)
        expected_canaries = dict.fromkeys(
            ["Whoosh lexicon", "inverted_index files"], write.version.word
        )
        if write.has_vector:
            expected_canaries["embedding_cache files"] = get_vector_canary(write.version.word)
        for location, canary in expected_canaries.items():
            if canary not in scanned_canaries[location]:
                yield "surviving record missing from the scan", (location, write)
