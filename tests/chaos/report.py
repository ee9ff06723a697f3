"""The statistics of a run, as JSON data and as a Markdown table."""

import re
from collections import Counter
from pathlib import Path

from chaos.checker import find_violations
from chaos.checker.model import HistoryModel
from chaos.history import (
    Batch,
    Change,
    Fault,
    Forget,
    Found,
    KeyringContents,
    MissingIds,
    NotFound,
    PrimaryContents,
    RebalanceCycle,
    Scan,
    StoreContents,
    TableContents,
    Watermarks,
)

PAGE_PATH = Path(__file__).parents[2] / "docs/explanation/fault-testing.md"
_REGION = re.compile(r"(?<=<!-- chaos -->\n).*?(?=<!-- /chaos -->)", re.DOTALL)


def summarise_history(history):
    model = HistoryModel(history)
    events, final_state = model.events, model.final_state
    changes = [event for event in history if isinstance(event, Change)]
    violations = find_violations(model)
    audit = final_state.audit if final_state else []
    inspections = [*events[StoreContents], *events[PrimaryContents], *events[TableContents]]
    return {
        "seconds": round(max(row.end for row in history) - min(row.start for row in history)),
        "faults": _count_names(f"{fault.kind}: {fault.target}" for fault in events[Fault]),
        "forgets": len(model.ledger.forgets),
        "single forgets": len({forget.receipt for forget in events[Forget] if forget.receipt}),
        "held forgets": sum(forget.status == "held" for forget in events[Forget]),
        "scheduled batches": _count_names(
            "cancelled" if batch.is_cancelled else "run"
            for batch in events[Batch]
            if batch.has_grace_period and batch.outcome == "done"
        ),
        "calls": _count_calls(changes),
        "HTTP calls": _count_calls(change for change in changes if change.interface == "http"),
        "calls between a backup and its restore": _count_calls(
            change for change in changes if model.is_rolled_back(change, float("inf"))
        ),
        "ids supplied again": len({name for row in events[MissingIds] for name in row.selectors}),
        "rebalances": 2 * len(events[RebalanceCycle]),
        "read results": len(events[Found]) + len(events[NotFound]),
        "watermark samples": len(events[Watermarks]),
        "store inspections": len(inspections),
        "keyring inspections": len(events[KeyringContents]),
        "destroyed keys": len({key for row in events[KeyringContents] for key in row.destroyed}),
        "residue scans": len(events[Scan]),
        "surviving records": len(model.get_surviving_writes()) if final_state else 0,
        "repaired scopes": sum(
            finding.item_count for finding in audit if finding.kind == "damaged_scopes"
        ),
        "violations": _count_names(kind for kind, _ in violations),
        "evidence": dict(reversed(violations)),
    }


def _count_names(names):
    return dict(sorted(Counter(names).items()))


def _count_calls(changes):
    return _count_names(f"{type(change).__name__.lower()}: {change.outcome}" for change in changes)


def format_table(summary, environment):
    """Return Markdown. `environment` has extra rows, which say how and where the run was made."""
    calls, fault_kinds = Counter(summary["calls"]), Counter()
    for fault, count in summary["faults"].items():
        fault_kinds[fault.partition(":")[0]] += count
    forgets = {
        "acknowledged individually": summary["single forgets"],
        "in batches, by links or never acknowledged": summary["forgets"]
        - summary["single forgets"],
    }
    writes = {
        "acknowledged": calls["write: done"],
        "refused as forgotten": calls["write: forgotten"],
        "of unknown outcome": calls["write: unknown"],
    }
    subject_calls = {f"{name}s": calls[f"{name}: done"] for name in ("hold", "release", "link")}
    restored_calls = summary["calls between a backup and its restore"]
    rows = {
        "Violations": _format_total(summary["violations"]),
        "Faults": _format_total(fault_kinds),
        "Forgets": _format_total(forgets),
        "Writes": _format_total(writes),
        "Holds, releases and links": _format_total(subject_calls),
        "Batches with a grace period": _format_total(summary["scheduled batches"]),
        "Forgets that met a hold": summary["held forgets"],
        "Rows inserted in the connected table": calls["rowinsert: done"],
        "Changes made over HTTP": sum(summary["HTTP calls"].values()),
        "Acknowledged forgets that a restore had to replay": restored_calls.get("forget: done", 0),
        "Ids supplied again for the connected table": summary["ids supplied again"],
        "Rebalances, each of half a store's slots": summary["rebalances"],
        "Reads, searches, listings and exports checked": summary["read results"],
        "Watermark samples": summary["watermark samples"],
        "Store inspections": summary["store inspections"],
        "Keyring inspections": summary["keyring inspections"],
        "Record keys seen destroyed": summary["destroyed keys"],
        "Residue scans": summary["residue scans"],
        "Surviving records, verified in every store at the end": summary["surviving records"],
        "Truncated scopes left for the last audit to repair": summary["repaired scopes"],
        "Duration": f"{summary['seconds']:,} s",
    }
    lines = [
        f"| {name} | {value:{',' if isinstance(value, int) else ''}} |"
        for name, value in (rows | environment).items()
    ]
    return "\n".join(["| | |", "|---|---|", *lines])


def _format_total(counts):
    detail = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    return f"{sum(counts.values()):,}" + (f" ({detail})" if detail else "")


def publish_table(table, page_path=PAGE_PATH):
    text, region_count = _REGION.subn(lambda _: f"\n{table}\n\n", page_path.read_text())
    assert region_count == 1, f"{page_path} has {region_count} chaos regions, expected 1"
    page_path.write_text(text)
