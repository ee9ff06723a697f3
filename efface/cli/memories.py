"""Commands that store and find records."""

import io
import json
from array import array
from typing import Any, BinaryIO

import click

import efface
from efface.cli.command import INCOMPLETE, Invocation, command

_MAX_SHOWN_REFUSALS = 20


@command("Remember", "load")
@click.argument("file", type=click.File("rb"))
@click.option("--no-wait", is_flag=True, help="Return before the records are searchable.")
def load_records(invocation: Invocation, file: BinaryIO, no_wait: bool) -> int:
    """Load records from JSON Lines of write's arguments.

    The whole file is checked before anything is written. FILE may be - for standard input.
    """
    from efface.cli import display
    from efface.load_file import read_rows

    client = invocation.connect()
    if not file.seekable():  # A temporary file would be a copy that is never erased.
        file = io.BytesIO(file.read())
    line_numbers = array("Q")
    with display.show_progress("Checking", None):
        for line, row in read_rows(file):
            try:
                client.check_row(row)
            except efface.InvalidInput as error:
                raise efface.InvalidInput(f"line {line}: {error}. Nothing was loaded") from None
            line_numbers.append(line)
    with display.show_progress("Writing", len(line_numbers)) as advance:
        result = client.write_many((row for _, row in read_rows(file)), on_progress=advance)
    refused = [
        {
            "line": line_numbers[refusal.row - 1],
            "error": type(refusal.error).__name__,
            "message": str(refusal.error),
        }
        for refusal in result.refused
    ]
    for refusal in refused[:_MAX_SHOWN_REFUSALS]:
        display.warn(f"line {refusal['line']}: {refusal['message']}")
    is_searchable = not no_wait and _wait_for_indexing(client, result.written)
    invocation.show(
        {"written": result.written, "refused": refused, "searchable": is_searchable},
        f"Loaded {display.format_count(result.written, 'record')}"
        + (f"; refused {len(refused):,}." if refused else "."),
    )
    return INCOMPLETE if refused or not (is_searchable or no_wait) else 0


def _wait_for_indexing(client: efface.Client, record_count: int) -> bool:
    """Return True once all writes are indexed, or False if a store stays down or failing."""
    from efface.cli import display

    stalled_poll_count = 0
    with display.show_progress("Indexing", record_count) as advance:
        while True:
            try:
                client.sync(timeout=0.5)
                return True
            except efface.Unavailable as error:
                lagging_stores = [
                    store for store in client.status().stores.values() if store.to_index
                ]
                is_stalled = any(store.failing or not store.alive for store in lagging_stores)
                stalled_poll_count = stalled_poll_count + 1 if is_stalled else 0
                if stalled_poll_count > 20:
                    display.warn(f"{error}. They are stored, and indexing goes on.")
                    return False
                advance(
                    max(
                        0,
                        record_count - max((store.to_index for store in lagging_stores), default=0),
                    )
                )


@command("Remember", "write")
@click.argument("scope")
@click.argument("key")
@click.argument("value")
@click.option("--subject", "subjects", multiple=True, metavar="ID", help="Whom it is about.")
@click.option(
    "--source", "sources", multiple=True, nargs=2, metavar="SCOPE KEY", help="What it came from."
)
@click.option("--ttl", metavar="SECONDS|never", help="Default: the scope's.")
@click.option("--json-value", is_flag=True, help="VALUE is JSON, not plain text.")
@click.option("--expect", type=int, metavar="GENERATION", help="Write only over this generation.")
@click.option("--ticket", type=int, help="Needed after a reinstatement.")
def write_record(
    invocation: Invocation, value: str, ttl: str | None, json_value: bool, **arguments: Any
) -> None:
    """Store one record."""
    try:
        if ttl is not None:
            arguments["ttl"] = None if ttl == "never" else float(ttl)
    except ValueError:
        raise efface.InvalidInput("--ttl must be a number of seconds, or never") from None
    parsed = _parse_json(value, "VALUE") if json_value else value
    for name in ("subjects", "sources"):
        arguments[name] = arguments[name] or None  # None keeps the live record's values.
    generation = invocation.connect().write(value=parsed, **arguments)
    invocation.show({"generation": generation}, f"Written as generation {generation}.")


@command("Remember", "read")
@click.argument("scope")
@click.argument("key")
def read_record(invocation: Invocation, scope: str, key: str) -> None:
    """Print one record's value."""
    from efface.cli import display

    record = invocation.connect().read(scope, key)
    invocation.show(record, display.escape_text(record.value))


@command("Remember", "search")
@click.argument("scope")
@click.argument("query")
@click.option(
    "--scope", "more_scopes", multiple=True, metavar="SCOPE", help="Another scope. Repeatable."
)
@click.option(
    "--filter",
    "filter_json",
    metavar="JSON",
    help="""Conditions on the value, such as '{"year": {"$gte": 2024}}'.""",
)
@click.option(
    "--mode",
    type=click.Choice(["hybrid", "keyword", "vector"]),
    default="hybrid",
    show_default=True,
)
@click.option("--limit", default=10, show_default=True)
def search_records(
    invocation: Invocation,
    scope: str,
    more_scopes: tuple[str, ...],
    filter_json: str | None,
    **arguments: Any,
) -> None:
    """Search one or more scopes by words and by meaning."""
    from efface.cli import display

    members = None if filter_json is None else _parse_json(filter_json, "--filter")
    hits = invocation.connect().search([scope, *more_scopes], filter=members, **arguments)
    headers = ("Score", *(["Scope"] if more_scopes else []), "Key", "Value")
    rows = [
        (
            f"{hit.score:.3f}",
            *([hit.scope] if more_scopes else []),
            hit.key,
            display.escape_text(hit.value),
        )
        for hit in hits
    ]
    invocation.show(hits, (lambda: display.print_table(headers, rows)) if hits else "No match.")


def _parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        raise efface.InvalidInput(f"{name} is not valid JSON") from None
