"""One instance's copy of the keyring, and the copy of the journal that is stored with it."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from efface_registry.errors import KeyringUnavailable, SetupError, Unavailable
from efface_registry.journal import Journal
from efface_registry.repositories import keyring, ledger, verification
from efface_registry.repositories.keyring import KeyRange
from efface_stores.keyring import (
    FILE_NAME,
    KeyringDamaged,
    KeyringMissing,
    KeyringWriter,
    erase_keyring,
)
from efface_stores.protocol import StoreError
from efface_workers.runtime.context import Context
from efface_workers.runtime.key_source import open_local_reader, read_keyring_id, write_copy

log = logging.getLogger("efface.worker")


class _FileSignature(NamedTuple):
    inode: int
    size: int
    mtime_ns: int


class KeyringCopy:
    """It destroys keys only for the database that it is attached to, and that has its journal."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._database = context.database
        self._name = name
        self.directory = context.settings.get_keyring_directory(name)
        self._journal = Journal(self.directory, self._database, context.settings)
        self._journal.is_owner = True
        self._writer: KeyringWriter | None = None
        self._file_signature: _FileSignature | None = None

    def is_open(self) -> bool:
        """Return whether the file is open, and nothing else has changed or replaced it since."""
        return self._writer is not None and self._file_signature == self._read_file_signature()

    def _read_file_signature(self) -> _FileSignature | None:
        try:
            status = (self.directory / FILE_NAME).stat()
        except FileNotFoundError:
            return None
        return _FileSignature(status.st_ino, status.st_size, status.st_mtime_ns)

    def check_database(self) -> None:
        """Raise unless this copy obeys the database, and replay the entries that it lacks."""
        self._reject_foreign_keyring()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        if self._context.journal.path.exists():
            self._context.journal.attachment.refresh_record(self._database)
        self._journal.attachment.refresh_record(self._database)
        if not self._journal.path.exists():
            return
        try:
            last_entry = self._journal.read_last_entry()
        except SetupError:
            log.warning("%s is damaged, and is being written again", self._journal.path)
            self._journal.path.unlink()
            return
        if last_entry is None:
            return
        stored_hash = verification.get_entry_hash(self._database, last_entry.id)
        if stored_hash is None:
            self._replay_journal()
        elif stored_hash != last_entry.hash:  # `efface ledger replay --append` has merged it.
            self._journal.path.unlink()

    def _reject_foreign_keyring(self) -> None:
        """Another installation's journal must be neither replayed nor overwritten."""
        found_id = read_keyring_id(self.directory)
        if found_id and found_id != (expected_id := keyring.get_keyring_id(self._database)):
            raise SetupError(
                f"{self.directory} holds the keyring of another installation ({found_id}), "
                f"but the database needs {expected_id}. Move that directory away"
            )

    def _replay_journal(self) -> None:
        try:
            self._journal.replay_entries()
        except SetupError:
            raise SetupError(
                f"The database and its journal were rolled back, and {self._journal.path} has "
                f"entries that they lack: run `efface ledger replay {self._journal.path} --append`"
            ) from None

    def sync_journal(self) -> None:
        head = ledger.get_head(self._database)
        if (last_entry := self._journal.sync_to(head)) and last_entry.position > ledger.get_head(
            self._database
        ):
            raise Unavailable("The database was restored, so the step in progress is repeated")

    def open_file(self) -> None:
        """Open and verify the file. If it is missing or damaged, first replace it with a copy."""
        self.close()
        keyring_id = keyring.get_keyring_id(self._database) or ""
        try:
            self._open_writer(keyring_id)
        except (KeyringMissing, KeyringDamaged) as error:
            self._import_copy(error)
            self._open_writer(keyring_id)

    def _open_writer(self, keyring_id: str) -> None:
        signature = self._read_file_signature()
        open_local_reader(self.directory, keyring_id)
        writer = KeyringWriter(self.directory)
        if page_count := writer.find_damage():
            writer.close()
            raise KeyringDamaged(f"{self.directory / FILE_NAME} has {page_count} damaged pages")
        self._writer, self._file_signature = writer, signature
        self._refresh_file_signature()

    def _refresh_file_signature(self) -> None:
        """Accept the writer's own changes, but not a file that replaced its file meanwhile."""
        previous, current = self._file_signature, self._read_file_signature()
        if not (previous and current and previous.inode == current.inode):
            self.close()
            raise KeyringDamaged(f"{self.directory / FILE_NAME} was replaced by another program")
        self._file_signature = current

    def _import_copy(self, cause: StoreError) -> None:
        # Its own copy comes last: it suffices if only a header or a free page is damaged.
        instances = keyring.list_instances(self._database)
        instances.sort(key=lambda instance: instance.name == self._name)
        backups = [*keyring.list_backups(self._database)]
        try:
            self._context.keys.call_with_reader(
                lambda reader: write_copy(reader, self.directory), instances, backups
            )
        except KeyringUnavailable as error:
            raise SetupError(f"{cause}. {error}") from None
        if isinstance(cause, KeyringMissing):
            log.info("Copied the keyring to %s", self.directory)
        else:
            log.warning("%s. It was replaced with a copy", cause)

    def destroy_keys(self, ranges: Iterable[KeyRange]) -> None:
        """Destroy the keys in `ranges`, once the journal holds the requests that cause it."""
        self.sync_journal()
        if self._writer is None or not self.is_open():
            raise KeyringDamaged(f"{self.directory / FILE_NAME} was changed by another program")
        try:
            self._writer.destroy(ranges)
        except BaseException:
            self.close()
            raise
        self._refresh_file_signature()

    def count_damaged_pages(self) -> int:
        return self._writer.find_damage() if self._writer else 0

    def erase_file(self) -> None:
        self.close()
        erase_keyring(self.directory)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
