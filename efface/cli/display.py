"""Human-readable output. User text is never interpreted as markup or terminal escape codes."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

import efface
from efface.documents.wording import format_count as format_count
from efface_registry.models import StoreAnswer, TableRows

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NOT_SCRUBBED_NOTE = "Efface does not scrub its files"
_COLOURS = {
    "green": ("scrubbed", "erased", "purged", "confirmed", "ok", "up", "verified"),
    "yellow": ("fenced", "held", "pending", "retired", "retained", "warning", "unverified"),
    "red": ("failing", "unresponsive", "problem", "overdue", "refused"),
}
_STYLES = {word: colour for colour, words in _COLOURS.items() for word in words}
_METHODS = {
    "key_destroyed": "the records are encrypted, and the scrub destroys their keys",
    "overwritten": "entries were removed, and the scrub removes their bytes from its files",
    "deleted": "entries were deleted, and its files may keep their bytes",
    "masked": "rows were masked, and are still there",
    "confirmed": "the removal was confirmed, and Efface did not read it back",
    "retained": "entries are still there: a plan retains them, or the person was reinstated",
}
_REASONS = {
    "live": "live records",
    "ttl_expired": "only records that had expired",
    "absent": "nothing",
}


def make_console() -> Console:
    # A pipe has no width to wrap to.
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def escape_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_timestamp(value: datetime) -> str:
    return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _make_cell(value: object) -> Text:
    if isinstance(value, datetime):
        value = format_timestamp(value)
    elif type(value) is int:
        value = f"{value:,}"
    text = "" if value is None else escape_text(value)
    return Text(text, style=_STYLES.get(text, ""))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_make_cell, row))
    with (console := make_console()).capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_fields(rows: dict[str, object]) -> None:
    print_table(("", ""), [row for row in rows.items() if row[1] is not None])


def warn(message: str) -> None:
    click.secho(message, fg="yellow", err=True)


def describe_method(method: str) -> str:
    return _METHODS.get(method, method)  # A later release may sign one that is unknown here.


def format_unscrubbed_stores(methods: Mapping[str, str]) -> str | None:
    """Return a line for each store whose entries were not overwritten, or None for no store."""
    return "\n".join(f"{store}: {_METHODS[method]}" for store, method in methods.items()) or None


def print_table_rows(rows: Sequence[tuple[str, TableRows]]) -> None:
    """Print a table of (store, rows) pairs after a blank line, or nothing if there are none."""
    if rows:
        click.echo()
        print_table(
            ("Store", "Table", "Action", "Rows", "Reason"),
            [(store, item.table, item.action, item.rows, item.reason) for store, item in rows],
        )


def _describe_matches(receipt: efface.Receipt) -> str:
    if receipt.reason == "absent" and receipt.status == "held":
        return "no live record"
    if receipt.reason == "absent" and not receipt.matched_nothing:
        return "entries in stores, and no live record"
    if receipt.matched_nothing and receipt.pending:
        return f"nothing so far: waiting for {', '.join(receipt.pending)}"
    return _REASONS[receipt.reason]


def _describe_held_data(receipt: efface.Receipt) -> str | None:
    parts = [format_count(receipt.held_records, "record")] * bool(receipt.held_records)
    parts += ["any entries in connected stores"] * (receipt.held > receipt.held_records)
    return ", and ".join(parts) or None


def _describe_ack(ack: StoreAnswer) -> str | None:
    if ack.outcome == "not_asked":
        return "it finds people by another id type"
    if ack.is_connected and ack.outcome == "purged" and not (ack.removed or ack.tables):
        return "an attempt was interrupted, so the count is unknown"
    if ack.error or not ack.scrubs:
        return ack.error or _NOT_SCRUBBED_NOTE
    if ack.store == "keyring" and ack.outcome == "pending":
        return "it destroys the keys in the scrub"
    return ack.method and describe_method(ack.method)


def print_receipt(receipt: efface.Receipt, limits: Sequence[str] = ()) -> None:
    """Print `receipt`, with the descriptions `limits` of the copies that its scrub leaves."""
    print_fields(
        {
            "Request": receipt.id + (" (asked before)" if receipt.replayed else ""),
            "Status": receipt.status,
            "Not scrubbed": format_unscrubbed_stores(receipt.not_scrubbed),
            "Found": _describe_matches(receipt),
            "Records": receipt.records,
            "Entries in connected stores": receipt.entries or None,
            "Kept by a hold": _describe_held_data(receipt),
            "Ledger position": receipt.position,
            "Fenced": receipt.fenced_at,
            "Erased": receipt.erased_at,
            "Scrubbed": receipt.scrubbed_at,
            "Residue": "\n".join(receipt.residue) or None,
            "Other copies": "\n".join(limits) or None,
        }
    )
    click.echo()
    print_table(
        ("Store", "Outcome", "Entries", ""),
        [(ack.instance, ack.outcome, ack.removed, _describe_ack(ack)) for ack in receipt.stores],
    )
    print_table_rows([(ack.store, item) for ack in receipt.stores for item in ack.tables])


def _describe_count(count: efface.Count) -> str | int:
    if count.entries is None:
        return f"unknown: {count.error}"
    lines = [
        f"{item.table}: {item.rows:,} would be {item.action}"
        + f" ({item.reason})" * bool(item.reason)
        if item.action != "shared"
        else f"{item.table}: {item.rows:,} would stay, shared with someone else"
        for item in count.tables
    ]
    return "\n".join([f"{count.entries:,}", *lines]) if lines else count.entries


def get_preview_fields(preview: efface.Preview | efface.BatchPreview) -> dict[str, object]:
    is_held = preview.on_hold is True
    suffix = ", kept by a hold" * is_held
    return {
        "Records that would be taken": preview.records,
        "  derived from others": preview.derived,
        "  replicas": preview.replicas,
        "  also about someone else": preview.shared,
        "  kept by a hold": preview.held if preview.records or not is_held else None,
        "Expired, not yet scrubbed": getattr(preview, "expired", 0) or None,
    } | {
        f"Entries in {store}{suffix}": _describe_count(count)
        for store, count in preview.connected.items()
    }


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if stderr is a terminal. Yield a callback for the completed count."""
    if not sys.stderr.isatty():
        yield lambda completed_count: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), *([MofNCompleteColumn()] if total else [])
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda completed_count: bar.update(task, completed=completed_count)
