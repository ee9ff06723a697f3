"""`efface keyring`: backing up the keyring, and attaching it to a database."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import COMMANDS, Invocation, add_shared_options, with_invocation

if TYPE_CHECKING:
    from efface_registry.config.settings import Settings

keyring_backup_option = click.option(
    "--keyring-backup",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Back up the keyring to DIR. Needed once, to encrypt an earlier release's records.",
)


@click.group()
@add_shared_options
def keyring() -> None:
    """Back up the keyring, which holds the keys of all records."""


COMMANDS["Deploy"].append(keyring)


@keyring.command("backup")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--remove", is_flag=True, help="Erase the backup in DIR, and stop listing it.")
@click.option("--attach", is_flag=True, help="Replace a backup from before the database moved.")
@with_invocation
def back_up_keyring(invocation: Invocation, directory: Path, remove: bool, attach: bool) -> None:
    """Write a copy of the keyring to DIR, replacing the one there.

    Any copy, however old, decrypts every later backup of the database. So it also decrypts the
    people who are forgotten after it was taken, until it is replaced: run this on a schedule.
    """
    from efface_workers import keyring_admin
    from efface_workers.runtime.context import Context

    settings = invocation.settings
    directory = keyring_admin.check_backup_directory(settings, directory)
    with closing(Context(settings)) as context:
        if remove:
            is_erased = keyring_admin.remove_backup(settings, context.database, directory)
            invocation.show(
                {"removed": directory, "erased": is_erased},
                f"The backup in {directory} is erased."
                if is_erased
                else f"{directory} holds no keyring, so nothing was erased. Certificates no longer "
                "name that backup: if it was moved, or its disk is not mounted, erase it yourself.",
            )
            return
        started_at = keyring_admin.write_backup(
            context.database, context.keys, directory, attach=attach
        )
    invocation.show(
        {"directory": directory, "backed_up_at": started_at},
        f"The keyring is backed up in {directory}. Keep it as secret as keys/.",
    )


@keyring.command("attach")
@with_invocation
def attach_keyring(invocation: Invocation) -> None:
    """Make this home's keyring and journal obey the database in the settings.

    Run it on each host after the database has moved to another address. Never run it in a
    production home for a restore drill: that database's forgets would then destroy its keys.
    """
    from efface_workers import keyring_admin

    settings = invocation.settings
    if not (attachments := keyring_admin.list_attachments(settings)):
        raise efface.SetupError(f"{settings.home} holds no keyring and no journal")
    for attachment in attachments.values():
        attachment.attach_database()
    invocation.show(
        {"attached": [*attachments]},
        "\n".join(f"{path} is attached to the database in the settings." for path in attachments),
    )


def upgrade_local_stack(settings: Settings, keyring_backup: Path) -> None:
    """Stop the stack and migrate it. Invalid settings or `keyring_backup` leave it running."""
    from efface.local import stack
    from efface_workers.provision import check_upgrade

    check_upgrade(settings, keyring_backup)
    with stack.run_database_only(settings.home) as database_settings:
        migrate_with_progress(database_settings, keyring_backup)


def migrate_with_progress(
    settings: Settings, keyring_backup: Path | None, *, re_embed: bool = False
) -> list[int]:
    """Provision the installation, with a progress bar while plaintext records are encrypted."""
    from efface.cli import display
    from efface_workers.provision import provision_installation

    progress_bars: list[Callable[[int], None]] = []
    with ExitStack() as resources:

        def show_progress(converted_count: int, table_count: int) -> None:
            if not progress_bars:
                bar = display.show_progress("Encrypting the records", table_count)
                progress_bars.append(resources.enter_context(bar))
            progress_bars[0](converted_count)

        applied_versions = provision_installation(
            settings, re_embed=re_embed, keyring_backup=keyring_backup, on_progress=show_progress
        )
    if progress_bars:
        display.warn(
            "The records are now encrypted. Earlier backups, dumps and WAL of the database still "
            "hold plaintext: take a new backup, and delete those when your retention allows."
        )
    return applied_versions
