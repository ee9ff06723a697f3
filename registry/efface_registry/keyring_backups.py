"""A copy of the list of keyring backups, stored with the journal.

A restore loses the backups that were recorded after its recovery point, and certificates would
then omit them. The scheduler keeps this copy current, and merges it into a restored database.
"""

from datetime import datetime
from pathlib import Path

import msgspec

from efface_registry.db.pool import Database
from efface_registry.filesystem import replace_file
from efface_registry.repositories import keyring, verification

_FILE_NAME = "keyring-backups.json"


class _BackupList(msgspec.Struct):
    database_epoch: str = ""
    backups: dict[str, datetime] = {}


def restore_backup_list(database: Database, directory: Path) -> None:
    """Merge the copy in `directory` into `database`, if it is from another database epoch."""
    saved = _read_backup_list(directory)
    if saved.backups and saved.database_epoch != verification.get_database_epoch(database):
        keyring.merge_backups(database, saved.backups)


def save_backup_list(database: Database, directory: Path, database_epoch: str) -> None:
    """Update the copy in `directory`. `database_epoch` must have been read before this call."""
    restore_backup_list(database, directory)
    current, saved = keyring.list_backups(database), _read_backup_list(directory)
    if not current and not saved.backups:
        return
    updated = _BackupList(database_epoch, current)
    if updated != saved and verification.get_database_epoch(database) == database_epoch:
        replace_file(directory / _FILE_NAME, msgspec.json.encode(updated))


def _read_backup_list(directory: Path) -> _BackupList:
    try:
        return msgspec.json.decode((directory / _FILE_NAME).read_bytes(), type=_BackupList)
    except FileNotFoundError, msgspec.DecodeError:
        return _BackupList()
