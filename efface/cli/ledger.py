"""Commands that export, check and replay the ledger.

They open a Context instead of a Client, because they must work while the database rejects clients.
"""

import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import COMMANDS, Invocation, add_shared_options, with_invocation

if TYPE_CHECKING:
    from efface_registry.repositories.ledger import Entry
    from efface_workers.runtime.context import Context

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
@add_shared_options
def ledger() -> None:
    """Export, check or replay the ledger, of all tenants."""


COMMANDS["Prove"].append(ledger)


def _open_context(invocation: Invocation) -> Context:
    from efface_workers.runtime.context import Context

    return click.get_current_context().with_resource(closing(Context(invocation.settings)))


@ledger.command("export")
@with_invocation
def export_ledger(invocation: Invocation) -> None:
    """Print every entry, as JSON Lines. It holds digests, and no personal data."""
    import msgspec

    from efface_registry.repositories.ledger import get_head, iter_entries

    context = _open_context(invocation)
    get_head(context.database)  # A restored database would give a ledger that is too short.
    if invocation.json:
        invocation.show(list(iter_entries(context.database)), "")
        return
    sys.stdout.buffer.writelines(
        msgspec.json.encode(entry) + b"\n" for entry in iter_entries(context.database)
    )


@ledger.command("verify")
@click.argument("file", type=_FILE, required=False)
@with_invocation
def verify_ledger(invocation: Invocation, file: Path | None) -> None:
    """Check the hash chain of an export, offline, or of the database and its journal."""
    from efface_registry.repositories.ledger import fetch_page, iter_entries

    last_entry: Entry | None
    if file:
        last_entry = _verify_export(file)
    else:
        context = _open_context(invocation)
        journal_head = _verify_chain(context.journal.iter_entries(), "the journal")
        last_entry = _verify_chain(iter_entries(context.database), "the database")
        if journal_head and fetch_page(context.database, journal_head.position - 1, 1) != [
            journal_head
        ]:
            raise efface.EffaceError(
                f"The database lacks the journal's entry {journal_head.position:,}, or has another "
                "in its place: see `efface ledger replay`"
            )
    position, head_hash = (last_entry.position, last_entry.hash) if last_entry else (0, None)
    invocation.show(
        {"position": position, "hash": head_hash},
        f"The chain is whole up to position {position:,}"
        + (f", hash {head_hash}" if head_hash else "."),
    )


@ledger.command("replay")
@click.argument("file", type=_FILE, required=False)
@click.option(
    "--trust-database",
    is_flag=True,
    help="Serve the database although the journal is lost. If it was restored, whoever was "
    "forgotten since its backup, and is not in FILE, becomes readable again.",
)
@click.option(
    "--append",
    is_flag=True,
    help="The ledger has diverged since a restore: append what it lacks of FILE.",
)
@with_invocation
def replay_ledger(
    invocation: Invocation, file: Path | None, trust_database: bool, append: bool
) -> None:
    """Apply what the database lacks of the journal, and of FILE, an export."""
    from efface_registry.journal import read_entries
    from efface_registry.repositories.ledger import get_head, replay_entries

    if append and not file:
        raise efface.InvalidInput("--append needs FILE")
    context = _open_context(invocation)
    if file:
        _verify_export(file)
    replayed_count = context.journal.replay_entries()
    if file:
        replayed_count += replay_entries(context.database, read_entries(file), append=append)
    context.journal.verify_database(trust_database=trust_database)
    position = get_head(context.database)
    context.journal.is_owner = trust_database
    with suppress(FileNotFoundError):
        context.journal.sync_to(position)
    invocation.show(
        {"replayed": replayed_count, "position": position},
        f"Entries replayed: {replayed_count:,}. The ledger is at position {position:,}.",
    )


def _verify_export(file: Path) -> Entry:
    from efface_registry.journal import read_entries

    if (last_entry := _verify_chain(read_entries(file), str(file))) is None:
        raise efface.InvalidInput(f"{file} holds no ledger entries")
    return last_entry


def _verify_chain(chain: Iterable[Entry], name: str) -> Entry | None:
    """Return the last entry of `chain`. Raise EffaceError, naming `name`, if a hash link is bad."""
    last_entry = None
    for entry in chain:
        if not entry.is_successor_of(last_entry):
            position = last_entry.position + 1 if last_entry else 1
            raise efface.EffaceError(f"The hash chain of {name} breaks at position {position:,}")
        last_entry = entry
    return last_entry
