"""The command for connected stores."""

import click

from efface.cli.command import Invocation, command


@command("Forget", "confirm")
@click.argument("store")
@click.argument("request")
@click.option("--removed", default=0, metavar="COUNT", help="How many entries were removed.")
def confirm_purge(invocation: Invocation, store: str, request: str, removed: int) -> None:
    """Confirm that a connected store has been purged for a request.

    For a webhook's processor that has finished, or a purge that was done by hand. The certificate
    says that the store was confirmed, not read back.
    """
    from efface.cli import display

    receipt = invocation.connect().confirm(store, request, removed=removed)
    invocation.show(receipt, lambda: display.print_receipt(receipt))
