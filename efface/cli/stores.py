"""`efface stores`: the instances of each store, their slots, and the connected stores."""

import sys
from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import (
    COMMANDS,
    INCOMPLETE,
    Invocation,
    add_shared_options,
    add_wait_options,
    with_invocation,
)

if TYPE_CHECKING:
    from efface_registry.models import Stage

_timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the slots to move. They go on moving afterwards.",
)


@click.group(invoke_without_command=True)
@add_shared_options
@click.pass_context
def stores(context: click.Context) -> None:
    """List, add, rebalance and retire the stores' instances, and maintain connected stores."""
    if context.invoked_subcommand is None:
        context.invoke(list_instances)


COMMANDS["Deploy"].append(stores)


@stores.command("list")
@with_invocation
def list_instances(invocation: Invocation) -> None:
    """Show every instance and its slots."""
    _show_instances(invocation, invocation.connect())


@stores.command("add")
@click.argument("store")
@click.option("--label", help="The name is STORE-LABEL. Default: the next number.")
@click.option("--elsewhere", is_flag=True, help="This home's local stack is not to run it.")
@with_invocation
def add_instance(invocation: Invocation, store: str, label: str | None, elsewhere: bool) -> None:
    """Register another instance of a store. `rebalance` then gives it slots."""
    from efface.local.state import list_processes
    from efface_workers.instances import local_instances
    from efface_workers.instances.store_names import KEYRING

    name = invocation.connect().add_instance(store, label=label)
    if is_local := not elsewhere and bool(list_processes(invocation.settings.home)):
        local_instances.create_instance_directory(invocation.settings, name)
    start_advice = (
        "The local stack is starting it"
        if is_local
        else f"Forgets wait for it from now on, so start `efface worker {name}` on its host"
    )
    next_step = (
        "It copies the keyring from a running instance"
        if store == KEYRING
        else "`efface stores rebalance` gives it slots"
    )
    invocation.show({"name": name}, f"Added {name}. {start_advice}. {next_step}.")


@stores.command("rebalance")
@click.argument("store", required=False)
@_timeout_option
@with_invocation
def rebalance_slots(invocation: Invocation, store: str | None, timeout: float) -> int:
    """Balance the slots of one store, or of all."""
    client = invocation.connect()
    client.rebalance(store)
    return _wait_for_moves(invocation, client, timeout)


@stores.command("retire")
@click.argument("name")
@click.option("--reason", required=True, metavar="CODE", help="A code or case reference.")
@click.option("--dead", is_flag=True, help="It is permanently down: do not wait for it to drain.")
@click.option("--destroyed", is_flag=True, help="The dead instance's disk is destroyed or wiped.")
@_timeout_option
@with_invocation
def retire_instance(
    invocation: Invocation, name: str, reason: str, dead: bool, destroyed: bool, timeout: float
) -> int:
    """Drain an instance and retire it, or retire a dead one without draining.

    Forgets of what a dead instance may hold stay erased, not scrubbed, until you declare its disk
    destroyed. Each of these steps enters the ledger, and cannot be undone.
    """
    client = invocation.connect()
    if dead:
        client.retire_dead_instance(name, reason=reason)
    if destroyed:
        client.declare_destroyed(name, reason=reason)
    if not dead and not destroyed:
        client.drain_instance(name, reason=reason)
    return _wait_for_moves(invocation, client, timeout)


@stores.command("connected")
@with_invocation
def list_connected_stores(invocation: Invocation) -> None:
    """Check each connected store, and show its last audit and its external copies."""
    from efface.cli import display

    connected_stores = invocation.connect().list_connected_stores()
    rows = [
        (
            *(store.name, store.type, store.method, store.check_error or "ok", store.audited_at),
            "\n".join(
                [f"{finding.count}: {finding.meaning}" for finding in store.findings]
                + [f"External copy {copy.id}: {copy.description}" for copy in store.external_copies]
            ),
        )
        for store in connected_stores
    ]
    headings = ("Store", "Type", "Method", "Check", "Audited", "")
    invocation.show({"stores": connected_stores}, lambda: display.print_table(headings, rows))


@stores.command("reapply")
@click.argument("store")
@click.option("--dry-run", is_flag=True, help="Count the people, and erase nothing.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option(
    "--include-unverified",
    is_flag=True,
    help="Also erase those found only by an integer id. Use it only if ids are never reused.",
)
@click.option("--case", metavar="CODE", help="A case reference for the ledger.")
@add_wait_options("scrubbed", 600.0)
@with_invocation
def reapply_forgets(
    invocation: Invocation,
    store: str,
    dry_run: bool,
    yes: bool,
    include_unverified: bool,
    case: str | None,
    wait: Stage,
    timeout: float,
) -> int:
    """Erase the forgotten people whom a connected store holds.

    For a store that was restored from a backup, or was connected after they were forgotten. Each
    person gets a new request, which goes to every store of the tenant.
    """
    from efface.cli import display

    client, max_people = invocation.connect(), None
    if dry_run or not yes:
        preview = client.preview_reapply(store)
        max_people = preview.people + preview.unverified * include_unverified
        summary = _describe_reapply(preview, "to erase", max_people, include_unverified)
        if dry_run:
            invocation.show({"dry_run": True, "preview": preview}, summary)
            return 0
        if max_people:
            click.echo(summary, err=invocation.json)
            if not sys.stdin.isatty():
                raise efface.InvalidInput(
                    "Nothing was erased: without a terminal, confirm with --yes"
                )
            click.confirm("Erase them from every connected store?", abort=True, err=True)
    with display.show_progress("Erasing", None):
        result = client.reapply(
            store,
            include_unverified=include_unverified,
            max_people=max_people,
            case=case,
            wait=wait,
            timeout=timeout,
        )
    summary = _describe_reapply(result, "erased", len(result.requests), include_unverified)
    invocation.show(result, "\n".join([summary, *(f"Request {id}" for id in result.requests)]))
    return INCOMPLETE if result.unverified else 0


def _describe_reapply(
    counts: efface.ReapplyPreview | efface.ReapplyResult,
    action: str,
    people_count: int,
    include_unverified: bool,
) -> str:
    lines = [f"Forgotten people {action} in {counts.store}: {people_count:,}"]
    if counts.unverified and not include_unverified:
        lines.append(
            f"Left, found only by an integer id that may have been reused: {counts.unverified:,}. "
            "If your application never reuses ids, add --include-unverified."
        )
    if counts.reused:
        lines.append(f"Left, since someone else now has the forgotten id: {counts.reused:,}")
    return "\n".join(lines)


@stores.command("confirm-removal")
@click.argument("store")
@click.option("--reason", required=True, metavar="CODE", help="A code or case reference.")
@click.option("--copy", "copy_id", type=int, metavar="ID", help="Default: all of its copies.")
@with_invocation
def confirm_removal(invocation: Invocation, store: str, reason: str, copy_id: int | None) -> None:
    """Declare that a store's external copies, such as a WAL archive, hold no forgotten data.

    Receipts and new certificates then omit them. `efface stores connected` lists the copies. The
    declaration enters the ledger, and cannot be undone.
    """
    position = invocation.connect().confirm_removal(store, reason=reason, copy_id=copy_id)
    invocation.show({"position": position}, f"Confirmed, at ledger position {position}.")


def _wait_for_moves(invocation: Invocation, client: efface.Client, timeout: float) -> int:
    from efface.cli import display

    is_complete = client.await_moves(timeout)
    _show_instances(invocation, client)
    if not is_complete:
        display.warn("Slots are still moving. `efface stores` shows how far they have got.")
    return 0 if is_complete else INCOMPLETE


def _show_instances(invocation: Invocation, client: efface.Client) -> None:
    from efface.cli import display
    from efface_workers.instances.store_names import KEYRING

    def format_note(instance: efface.Instance) -> str | None:
        if instance.state == "lost":
            requests = display.format_count(instance.unreached, "request")
            return f"its disk keeps {requests} from being scrubbed"
        if instance.name in is_verified and instance.state == "active":
            return f"a full copy, {'verified' if is_verified[instance.name] else 'unverified'}"
        return instance.reason

    instances = client.instances()
    is_verified = {copy.name: copy.verified for copy in client.status().keyring.instances}
    rows = [
        (
            *(
                instance.name,
                instance.state,
                None if instance.retired_at else "up" if instance.alive else "unresponsive",
            ),
            *(
                None if instance.store == KEYRING else instance.slots,
                instance.filling or None,
                instance.leaving or None,
                format_note(instance),
            ),
        )
        for instance in instances
    ]
    headings = ("Instance", "State", "Worker", "Slots", "Filling", "Leaving", "")
    invocation.show({"instances": instances}, lambda: display.print_table(headings, rows))
