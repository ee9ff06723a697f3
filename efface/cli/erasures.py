"""Commands that create erasure requests and show their status."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import efface
from efface.cli.command import (
    INCOMPLETE,
    Invocation,
    add_target_options,
    add_wait_options,
    command,
    parse_target,
)
from efface.cli.mentions import preview_mentions
from efface.messages import HELD_DATA_NOTE

if TYPE_CHECKING:
    from efface_registry.models import Stage


_FILE_OPTIONS = {
    "column": ("NAME", "The column that names the people."),
    "accept": (
        "VALUE",
        "An unknown type, status or title (row-N, sheet-name) that allows erasure.",
    ),
    "leave_out": ("VALUE", "A type, status or title (row-N, sheet-name) that prevents erasure."),
    "ignore_column": ("NAME", "A column to read as if it were not there."),
    "ticket_column": ("NAME", "The column that has each request's ticket id."),
    "date_column": ("NAME", "The column that says when a request was received."),
    "date_order": ("dmy|mdy", "How to read a date such as 01/02/2027."),
    "sheet": ("NAME", "The sheet of a workbook."),
    "header_row": ("N", "The row of column names; 0 for none."),
    "separator": ("CHAR", "One character, tab or none."),
    "encoding": ("NAME", "The text encoding."),
}
"""The fields of `request_files.Options`."""
_FILE_OPTION_TYPES = {
    "date_order": click.Choice(["dmy", "mdy"]),
    "header_row": click.IntRange(min=0),
}
_REPEATABLE_FILE_OPTIONS = ("accept", "leave_out", "ignore_column")


def _add_file_options[F: Callable[..., Any]](function: F) -> F:
    for name, (metavar, help_text) in reversed(_FILE_OPTIONS.items()):
        function = click.option(
            f"--{name.replace('_', '-')}",
            type=_FILE_OPTION_TYPES.get(name),
            multiple=name in _REPEATABLE_FILE_OPTIONS,
            metavar=metavar,
            help=help_text,
        )(function)
    return function


@command("Forget", "forget")
@click.argument("file", required=False)
@add_target_options
@click.option("--dry-run", is_flag=True, help="Only show what would be erased.")
@click.option("--yes", "-y", is_flag=True, help="Erase FILE's rows, or mentions, with no preview.")
@click.option(
    "--include-mentions", is_flag=True, help="Also erase other records that name the people."
)
@click.option(
    "--term", "terms", multiple=True, metavar="TEXT", help="A name that counts as a mention."
)
@click.option(
    "--repeat", is_flag=True, help="Also run the rows of FILE that earlier requests cover."
)
@click.option(
    "--report",
    type=click.Path(path_type=Path),
    metavar="OUT.csv",
    help="Write the outcome of each row of FILE.",
)
@click.option("--case", metavar="CODE", help="A case reference, for the ledger.")
@click.option("--received", metavar="DATE", help="When the request arrived: starts its clock.")
@click.option(
    "--law",
    type=click.Choice(["gdpr", "ccpa"], case_sensitive=False),
    help="The law that sets the deadline. Default: gdpr.",
)
@click.option(
    "--grace-period", metavar="DURATION", help="Touch nothing for this long, such as 7d or 15m."
)
@add_wait_options("scrubbed", timeout=None)
@_add_file_options
def forget_target(
    invocation: Invocation,
    file: str | None,
    dry_run: bool,
    yes: bool,
    repeat: bool,
    include_mentions: bool,
    terms: tuple[str, ...],
    report: Path | None,
    grace_period: str | None,
    **options: Any,
) -> int:
    """Forget a person, a key, a scope or a file of requests, permanently.

    FILE is CSV, xlsx, JSON, JSON Lines or a list of ids, or - for standard input.
    """
    file_arguments = {name: options.pop(name) for name in _FILE_OPTIONS}
    request_arguments = {
        name: options.pop(name) for name in ("wait", "timeout", "case", "received", "law")
    }
    if terms and not (include_mentions and options["subject"]):
        raise efface.InvalidInput("--term needs --subject and --include-mentions")
    if file is not None:
        from efface.cli.request_file import forget_file

        id_type = options.pop("id_type")
        if any(options.values()):
            raise efface.InvalidInput("Give either FILE or one target, not both")
        file_options = efface.Options(law=request_arguments.pop("law"), **file_arguments)
        return forget_file(
            invocation,
            file,
            file_options,
            dry_run=dry_run,
            yes=yes,
            repeat=repeat,
            include_mentions=include_mentions,
            report=report,
            grace_period=grace_period,
            id_type=id_type,
            **request_arguments,
        )
    if not any(options.values()):
        raise efface.InvalidInput(
            "Name what to forget: FILE, --subject ID, --scope S --key K, or --whole-scope S"
        )
    target = parse_target(options)
    if report or repeat or any(value not in (None, ()) for value in file_arguments.values()):
        raise efface.InvalidInput("--report, --repeat and the options for reading a file need FILE")
    if request_arguments["timeout"] is None:
        del request_arguments["timeout"]
    if include_mentions:
        if "subject" not in target:
            raise efface.InvalidInput("--include-mentions needs --subject or FILE")
        if dry_run or not yes:
            preview_mentions(
                invocation, target["subject"], terms, options["id_type"], dry_run=dry_run
            )
        if dry_run:
            return 0
        request_arguments |= {"include_mentions": True, "terms": terms}
    client = invocation.connect()
    if dry_run:
        return show_preview(invocation, client.preview(**target))
    if grace_period is not None or client.is_approval_required():
        from efface.cli.batch_display import show_submitted_batch

        wait, timeout = request_arguments.pop("wait"), request_arguments.pop("timeout", None)
        request_arguments |= target
        batch = client.submit_forget(grace_period=grace_period, **request_arguments)
        return show_submitted_batch(invocation, batch, wait, timeout)
    if "subject" in target:
        receipt = client.forget_subject(
            target["subject"], id_type=options["id_type"], **request_arguments
        )
    elif "key" in target:
        receipt = client.forget(target["scope"], target["key"], **request_arguments)
    else:
        receipt = client.forget_scope(target["scope"], **request_arguments)
    return show_receipt(invocation, receipt)


def show_preview(invocation: Invocation, preview: efface.Preview) -> int:
    from efface.cli import display

    fields = display.get_preview_fields(preview)
    fields["Already forgotten"] = "yes" if preview.forgotten else None
    invocation.show(preview, lambda: display.print_fields(fields))
    has_entries = any(count.entries != 0 or count.tables for count in preview.connected.values())
    if preview.on_hold:
        display.warn(f"A legal hold covers this. {HELD_DATA_NOTE}.")
    elif not (preview.records or preview.expired or preview.forgotten or has_entries):
        display.warn("Nothing would match. Check the spelling and the tenant.")
    return 0


def _print_receipt(invocation: Invocation, receipt: efface.Receipt) -> None:
    from efface.cli import display
    from efface.scrub_limits import describe_limits, fetch_limit_claims

    claims = {}
    if receipt.status == "scrubbed":
        claims = fetch_limit_claims(invocation.connect().session, receipt)
    display.print_receipt(receipt, describe_limits(claims))


def show_receipt(invocation: Invocation, receipt: efface.Receipt) -> int:
    from efface.cli import display

    invocation.show(receipt, lambda: _print_receipt(invocation, receipt))
    if receipt.status == "held":
        display.warn(f"A legal hold keeps some of this. {HELD_DATA_NOTE}.")
        return INCOMPLETE
    if receipt.earlier_request and not receipt.pending:
        display.warn(f"Nothing was left to erase after the request {receipt.earlier_request}.")
    elif receipt.matched_nothing and not receipt.pending and receipt.kind != "release":
        display.warn("Nothing matched. Check the spelling and the tenant. The fence stands anyway.")
    return 0


@command("Forget", "receipt")
@click.argument("id")
@add_wait_options(None)
def get_receipt(invocation: Invocation, id: str, wait: Stage | None, timeout: float) -> int:
    """Show the status of a request."""
    exit_code = show_receipt(invocation, invocation.connect().receipt(id, wait, timeout=timeout))
    return exit_code if wait else 0


@command("Forget", "lookup")
@add_target_options
def look_up_target(invocation: Invocation, **options: Any) -> None:
    """Say whether and when something was forgotten."""
    from efface.cli import display

    target = parse_target(options)
    forgotten = invocation.connect().lookup(**target)
    if forgotten is None:
        invocation.show({"forgotten": False}, "This has not been forgotten.")
        return
    document = {"forgotten": True, "reinstated": forgotten.reinstated, "receipt": forgotten.receipt}
    invocation.show(document, lambda: _print_receipt(invocation, forgotten.receipt))
    if forgotten.reinstated:
        display.warn("It has been reinstated since.")


@command("Forget", "reinstate")
@add_target_options
@click.option("--reason", required=True, metavar="CODE", help="A code or case reference.")
def reinstate_target(invocation: Invocation, reason: str, **options: Any) -> None:
    """Let something forgotten be written again."""
    target = parse_target(options)
    ticket = invocation.connect().reinstate(**target, reason=reason)
    invocation.show(
        {"ticket": ticket}, f"Reinstated. Writes to it need a ticket of {ticket} or later."
    )
