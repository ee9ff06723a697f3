"""Checks of the keyring: access to keys, verification, attachments and backups."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from efface.client.session import Session
from efface.diagnostics.check import Check
from efface.messages import KEYRING_BACKUP_ADVICE
from efface_registry import attachment
from efface_registry.errors import KeyringUnavailable
from efface_registry.repositories import keyring
from efface_registry.status_models import Status
from efface_stores.keyring import KeyringReader, export_entries
from efface_stores.protocol import StoreError
from efface_workers.keyring_admin import describe_retired_copies, list_attachments
from efface_workers.runtime.key_source import KeyReader, open_local_reader


def check_keyring(session: Session, status: Status) -> Iterator[Check]:
    """Yield the keyring's checks. A missing backup is a warning, since a new home has none."""
    yield _check_key_access(session)
    yield from _check_verification(status)
    yield from _check_attachments(session)
    for problem in describe_retired_copies(session.settings, session.database):
        yield Check("retired keyring", "problem", problem)
    for directory, started_at in keyring.list_backups(session.database).items():
        yield _check_backup(session, Path(directory), started_at)
    if not status.keyring.has_second_copy:
        yield Check("keyring backup", "warning", KEYRING_BACKUP_ADVICE)
    elif not status.keyring.backups:
        yield Check("keyring backup", "ok", "none is recorded, but instances run on several hosts")


def _check_key_access(session: Session) -> Check:
    def read_key(reader: KeyReader) -> bool:
        reader.get_keys([0])
        return isinstance(reader, KeyringReader)

    sources, errors = [], []
    for instance in keyring.list_instances(session.database):
        try:
            is_local = session.keys.call_with_reader(read_key, [instance])
        except KeyringUnavailable as error:
            errors.append((instance.name, error))
            continue
        sources.append(
            f"the files in {session.settings.get_keyring_directory(instance.name)}"
            if is_local
            else f"the key service of {instance.name} at {instance.url}"
        )
    if not sources:
        causes = " ".join(f"{error}." for _, error in errors) or "Run `efface migrate`."
        return Check("record keys", "problem", f"this host cannot decrypt records. {causes}")
    detail = f"this host reads them from {', and '.join(sorted(sources))}"
    if errors:
        names = ", ".join(sorted(name for name, _ in errors))
        remedy = "check search_listen and `efface worker search` on its host"
        return Check("record keys", "warning", f"{detail}, but not from {names}: {remedy}")
    return Check("record keys", "ok", detail)


def _check_verification(status: Status) -> Iterator[Check]:
    for instance in status.keyring.instances:
        name, store = f"{instance.name} file", status.stores.get(instance.name)
        if instance.verified:
            yield Check(name, "ok", "its worker has verified it")
        elif store and store.alive and not store.failing:
            yield Check(name, "warning", "its worker is still copying or verifying it")
        else:
            remedy = "its worker repairs it from another instance or a recorded backup"
            yield Check(name, "problem", f"it is missing, damaged or unverified: {remedy}")


def _check_attachments(session: Session) -> Iterator[Check]:
    for directory, directory_attachment in list_attachments(session.settings).items():
        try:
            # `require_attached` would attach a directory that has no record.
            if not (directory / attachment.FILE_NAME).exists():
                continue
            directory_attachment.require_attached(session.database)
        except attachment.NotAttached as error:
            yield Check("attachment", "problem", str(error))
        except OSError as error:
            yield Check("attachment", "warning", f"{directory} is not checked: {error.strerror}")
        else:
            yield Check("attachment", "ok", f"{directory} is attached to this database")


def _check_backup(session: Session, directory: Path, started_at: datetime) -> Check:
    description = f"{directory}, of {started_at:%Y-%m-%d %H:%M:%S} UTC"
    try:
        reader = open_local_reader(directory, keyring.get_keyring_id(session.database) or "")
        for _ in export_entries(reader.keyring_id, reader.read_entries):
            pass  # Reading a page verifies its checksum.
    except (StoreError, OSError) as error:
        detail = (
            f"{description}, cannot be read from this host ({error}). Unless it is intact on "
            "another host or an unmounted disk, run `efface keyring backup DIR` again"
        )
        return Check("keyring backup", "warning", detail)
    return Check("keyring backup", "ok", f"{description}, is intact")
