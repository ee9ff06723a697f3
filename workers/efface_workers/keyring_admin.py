"""Creating, backing up and attaching the keyring."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from efface_registry import attachment
from efface_registry.attachment import Attachment, BackupAttachment
from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.errors import InvalidInput, KeyringUnavailable, SetupError
from efface_registry.repositories import installation, instances, keyring
from efface_stores.keyring import (
    FILE_NAME,
    KeyringReader,
    create_keyring,
    erase_keyring,
)
from efface_stores.keyring.directory import create_directory
from efface_stores.protocol import StoreError
from efface_workers.instances import local_instances
from efface_workers.instances.store_names import BUILT_IN_ROLES, KEYRING
from efface_workers.runtime.key_source import KeyReader, KeySource, read_keyring_id, write_copy

_BACKUP_LOCK_NAME = "backup.lock"
_DESTROYED_KEY_SAMPLE_SIZE = 10_000


def bind_keyring(settings: Settings, database: Database) -> None:
    """If the database has no keyring, bind it to this home's, which is created if it is missing."""
    if keyring.get_keyring_id(database) is not None:
        return
    with keyring.lock_binding(database):
        if keyring.get_keyring_id(database) is not None:
            return
        directory = _find_keyring_directory(settings)
        if is_new := not (directory / FILE_NAME).exists():
            create_keyring(directory)
        keyring.bind_keyring(database, KeyringReader(directory).keyring_id, is_new=is_new)


def register_first_instance(database: Database) -> None:
    """Register the instance KEYRING as verified, unless the store has an instance."""
    with database.transaction():
        if not installation.is_store_registered(database, KEYRING):
            installation.register_instance(database, KEYRING, BUILT_IN_ROLES[KEYRING])
            keyring.set_verified(database, KEYRING, True)


def _find_keyring_directory(settings: Settings) -> Path:
    return next(_iter_keyring_directories(settings), settings.get_keyring_directory())


def _iter_keyring_directories(settings: Settings) -> Iterator[Path]:
    for name in local_instances.list_instances(settings):
        directory = settings.get_keyring_directory(name)
        if name.partition("-")[0] == KEYRING and (directory / FILE_NAME).exists():
            yield directory


def list_attachments(settings: Settings) -> dict[Path, Attachment]:
    """Return the attachments of this home's journal and keyring instances, by directory."""
    directories = [settings.journal_directory, *_iter_keyring_directories(settings)]
    return {path: Attachment(path, settings) for path in directories if path.is_dir()}


def describe_retired_copies(settings: Settings, database: Database) -> Iterator[str]:
    """Describe each keyring file of a retired instance. No worker destroys the keys in it."""
    active_names = sorted(instance.name for instance in keyring.list_instances(database))
    for instance in instances.list_instances(database):
        path = settings.get_keyring_directory(instance.name) / FILE_NAME
        if (
            instance.store == KEYRING
            and instance.state in ("drained", "destroyed")
            and path.exists()
        ):
            directories = (str(settings.get_keyring_directory(name)) for name in active_names)
            yield (
                f"{path} is a copy of the keyring, but {instance.name} is retired, so no forget "
                f"reaches it. To recover a lost instance, move it to {' or '.join(directories)}. "
                "Otherwise erase it"
            )


def prepare_local_instances(settings: Settings, database: Database) -> None:
    """Make the local stack run each active instance whose file is in the home.

    Raises SetupError if the home has the file of a retired instance.
    """
    if problem := next(describe_retired_copies(settings, database), None):
        raise SetupError(problem)
    for instance in keyring.list_instances(database):
        if (settings.get_keyring_directory(instance.name) / FILE_NAME).exists():
            local_instances.create_instance_directory(settings, instance.name)


def require_readable_copy(settings: Settings, database: Database, source: KeySource) -> None:
    """Raise SetupError if no instance or backup is left from which a worker could get the keys."""
    active = keyring.list_instances(database)
    try:
        source.call_with_reader(
            lambda reader: reader.get_keys([0]), active, [*keyring.list_backups(database)]
        )
    except KeyringUnavailable as error:
        if len(active) == 1:  # Otherwise another host may yet start.
            directory = settings.get_keyring_directory(active[0].name)
            raise SetupError(
                f"{error}, {directory}. A new keyring could not decrypt any record"
            ) from None


def check_backup_directory(settings: Settings, directory: Path) -> Path:
    """Return the absolute path of `directory`. Raises InvalidInput if it cannot hold a backup."""
    directory = directory.expanduser().resolve()
    if directory.is_relative_to(settings.home):
        raise InvalidInput(
            f"{directory} is inside the home: the keyring's backup must be outside it, on another "
            "disk"
        )
    if (directory / attachment.FILE_NAME).exists() or directory in (
        path.resolve() for path in _iter_keyring_directories(settings)
    ):
        raise InvalidInput(f"{directory} belongs to a keyring instance or a journal")
    if directory.exists() and not directory.is_dir():
        raise InvalidInput(f"{directory} is not a directory")
    return directory


def prepare_backup_directory(
    settings: Settings, database: Database | None, directory: Path
) -> None:
    """Create `directory`, and raise if `write_backup` would reject it after a migration.

    `database` may have any schema. If it is None, a keyring in `directory` is not checked.
    """
    if database is not None:
        keyring_id = keyring.get_keyring_id(database) if keyring.has_schema(database) else None
        _reject_foreign_keyring(
            directory, keyring_id or read_keyring_id(_find_keyring_directory(settings))
        )
    with _lock_backup_directory(directory):
        pass


def write_backup(
    database: Database, source: KeySource, directory: Path, *, attach: bool = False
) -> datetime:
    """Replace the copy in `directory`, record its date, and return that date.

    Raises NotAttached if it was written for a database at another address, unless `attach` is set.
    """

    def import_entries(reader: KeyReader) -> None:
        # A file that was restored while its worker was down is still marked as verified.
        key_ids = keyring.list_recently_destroyed_key_ids(database, _DESTROYED_KEY_SAMPLE_SIZE)
        if any(reader.get_keys(key_ids)):
            raise StoreError("it is an older copy, whose worker has yet to destroy forgotten keys")
        write_copy(reader, directory)

    with _lock_backup_directory(directory):
        _reject_foreign_keyring(directory, keyring.get_keyring_id(database))
        backup_attachment = BackupAttachment(directory, source.settings)
        if attach or not (directory / FILE_NAME).exists():
            backup_attachment.attach_database()
        backup_attachment.refresh_record(database)
        # An unverified instance may have keys that are destroyed in the others.
        verified = [each for each in keyring.list_instances(database) if each.is_verified]
        if not verified:
            raise KeyringUnavailable(
                "No keyring instance has a verified copy to back up: start its worker "
                "(`efface up`), and repeat the command"
            )
        with suppress(FileNotFoundError):
            (directory / FILE_NAME).chmod(0o600)
        was_listed = str(directory) in keyring.list_backups(database)
        started_at = keyring.start_backup(database, str(directory))
        try:
            source.call_with_reader(import_entries, verified)
        except OSError, KeyringUnavailable:
            if not was_listed and not (directory / FILE_NAME).exists():
                keyring.delete_backup(database, str(directory))
            raise
        keyring.finish_backup(database, str(directory), started_at)
    return started_at


def remove_backup(settings: Settings, database: Database, directory: Path) -> bool:
    """Erase the recorded backup in `directory`, so that certificates no longer name it.

    Returns False if `directory` held no keyring, in which case only the record is deleted.
    """
    if str(directory) not in keyring.list_backups(database):
        raise InvalidInput(f"No keyring backup is recorded in {directory}")
    if not directory.is_dir():
        keyring.delete_backup(database, str(directory))
        return False
    with _lock_backup_directory(directory):
        _reject_foreign_keyring(directory, keyring.get_keyring_id(database))
        if has_keyring := (directory / FILE_NAME).exists():
            BackupAttachment(directory, settings).require_attached(database)
        erase_keyring(directory)
        keyring.delete_backup(database, str(directory))
    return has_keyring


@contextmanager
def _lock_backup_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. An OSError, also from the block, is raised as SetupError.

    The lock spans both the file's change and the registry's, so that the two always agree.
    """
    try:
        create_directory(directory)
        with suppress(FileNotFoundError):
            os.close(os.open(directory / FILE_NAME, os.O_RDWR))
        with (directory / _BACKUP_LOCK_NAME).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"Another process is changing the backup in {directory}") from None
            yield
    except OSError as error:
        raise SetupError(f"{directory} cannot be written: {error.strerror}") from None


def _reject_foreign_keyring(directory: Path, expected_id: str | None) -> None:
    keyring_id = read_keyring_id(directory)
    if keyring_id not in (None, expected_id):
        raise InvalidInput(f"{directory} holds the keyring of another installation")
    is_backup = (directory / BackupAttachment.file_name).exists()  # It may be damaged.
    if keyring_id is None and not is_backup and (directory / FILE_NAME).exists():
        raise InvalidInput(f"{directory / FILE_NAME} exists, and is not a keyring")
