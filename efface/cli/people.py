"""Commands about one person: holds, aliases, mentions and exports."""

from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import INCOMPLETE, Invocation, add_wait_options, command, id_type_option
from efface.cli.erasures import show_receipt
from efface.cli.mentions import print_mentions, warn_about_unsearched_ids
from efface.messages import EMPTY_HOLD_WARNING, UNRESOLVED_HOLD_WARNING

if TYPE_CHECKING:
    from efface_registry.models import Stage


def _require_single_value(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str:
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0]


_subject_option = click.option(
    "--subject",
    required=True,
    multiple=True,
    callback=_require_single_value,
    metavar="ID",
    help="The person.",
)
_reason_option = click.option(
    "--reason", required=True, metavar="CODE", help="A code or case reference."
)


@command("Forget", "hold")
@_subject_option
@id_type_option
@_reason_option
def place_hold(invocation: Invocation, subject: str, id_type: str | None, reason: str) -> None:
    """Place a legal hold: keep a person's bytes until release."""
    from efface.cli import display

    hold = invocation.connect().hold(subject, reason=reason, id_type=id_type)
    stores_note = f", and the person's data in {', '.join(hold.stores)}" * bool(hold.stores)
    invocation.show(
        hold,
        f"Held for {hold.reason}, at ledger position {hold.position}. "
        f"It protects {display.format_count(hold.records or 0, 'record')}{stores_note}.",
    )
    if hold.unresolved:
        display.warn(display.escape_text(UNRESOLVED_HOLD_WARNING.format(hold.unresolved)))
    elif not (hold.records or hold.stores):
        display.warn(EMPTY_HOLD_WARNING)


@command("Forget", "release")
@_subject_option
@id_type_option
@_reason_option
@add_wait_options("scrubbed")
def release_hold(
    invocation: Invocation,
    subject: str,
    id_type: str | None,
    reason: str,
    wait: Stage,
    timeout: float,
) -> int:
    """End a hold, and erase what it kept from a forget."""
    receipt = invocation.connect().release(
        subject, reason=reason, wait=wait, timeout=timeout, id_type=id_type
    )
    return _show_result(invocation, receipt, "released")


@command("Forget", "link")
@click.argument("subject")
@click.argument("alias")
@id_type_option
@click.option("--alias-id-type", metavar="TYPE", help="The type of ALIAS, if not the default.")
@click.option("--yes", is_flag=True, help="Go on even if one is forgotten, erasing the other.")
@add_wait_options("scrubbed")
def link_subjects(
    invocation: Invocation,
    subject: str,
    alias: str,
    yes: bool,
    wait: Stage,
    timeout: float,
    **id_types: str | None,
) -> int:
    """Say that two ids are one person."""
    receipt = invocation.connect().link(
        subject, alias, confirm=yes, wait=wait, timeout=timeout, **id_types
    )
    return _show_result(invocation, receipt, "linked")


@command("Forget", "unlink")
@click.argument("subject")
@id_type_option
def unlink_subject(invocation: Invocation, subject: str, id_type: str | None) -> int:
    """Take an id out of its group of aliases."""
    invocation.connect().unlink(subject, id_type=id_type)
    return _show_result(invocation, None, "unlinked")


def _show_result(invocation: Invocation, receipt: efface.Receipt | None, action: str) -> int:
    if receipt:
        return show_receipt(invocation, receipt)
    invocation.show({action: True}, f"{action.capitalize()}.")
    return 0


@command("Forget", "mentions")
@_subject_option
@id_type_option
@click.option(
    "--term", "terms", multiple=True, metavar="TEXT", help="A name or other text to look for too."
)
@click.option(
    "--limit", type=int, default=100, show_default=True, metavar="N", help="The records to list."
)
def find_mentions(
    invocation: Invocation, subject: str, id_type: str | None, terms: tuple[str, ...], limit: int
) -> None:
    """List the records that name a person, and are not marked as about them."""
    mentions = invocation.connect().find_mentions(subject, terms, limit=limit, id_type=id_type)
    invocation.show(mentions, lambda: print_mentions(mentions))
    warn_about_unsearched_ids(mentions)


@command("Prove", "export")
@_subject_option
@id_type_option
def export_subject(invocation: Invocation, subject: str, id_type: str | None) -> int:
    """Print everything held about a person, as JSON. Exits with 3 if a store is missing."""
    from efface.cli import display
    from efface.client.exports import ExportStream

    stream = ExportStream(invocation.connect(), subject, id_type)
    for chunk in stream.iter_json(pretty=True):
        click.echo(display.escape_text(chunk), nl=False)
    click.echo()
    if shared_count := stream.shared_count:
        display.warn(
            f'{display.format_count(shared_count, "record")} marked "shared" also concern others.'
        )
    for store, reason in stream.incomplete_stores.items():
        display.warn(f"The export is incomplete. {store}: {reason}")
    return INCOMPLETE if stream.incomplete_stores else 0
