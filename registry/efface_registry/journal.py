"""A copy of the ledger outside Postgres, used to detect and repair a restored database."""

import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from efface_registry.attachment import Attachment
from efface_registry.config.settings import Settings
from efface_registry.db import migrations
from efface_registry.db.pool import Connection, Database, Unverified
from efface_registry.errors import SetupError
from efface_registry.filesystem import sync_directory
from efface_registry.keyring_backups import restore_backup_list
from efface_registry.repositories import ledger, verification
from efface_registry.repositories.ledger import Entry

_MAX_LINE_BYTES = 16 * 1024 * 1024
_INITIAL_TAIL_BYTES = 2048

log = logging.getLogger("efface.journal")


class Journal:
    """A file with one JSON line for each ledger entry. Any number of processes may share it.

    Writers take no lock, because a process suspended while holding it would block every erasure. An
    entry always has the same bytes and offset, so concurrent writers write the same data, and the
    next writer overwrites a line that a crash truncated.
    """

    def __init__(self, directory: Path, database: Database, settings: Settings) -> None:
        self.path = directory / "ledger-v1.jsonl"
        self.is_owner = False
        """True in workers, which create a missing file. Clients only append to an existing one."""
        self.attachment = Attachment(directory, settings)
        self._database = database
        self._synced_position = 0

    def create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)
            sync_directory(self.path.parent)

    def create_if_database_is_new(self) -> None:
        """Create the file. For a database already in use, that would conceal a lost journal."""
        if verification.is_database_new(self._database):
            self.create()

    def sync_to(self, position: int) -> Entry | None:
        """Make the journal durable up to `position`, and return its last entry.

        `position` must come from a verified database.
        """
        if self.is_owner and not self.path.exists():
            self.create()
            self._synced_position = 0
        with self.path.open("r+b") as file:
            last_entry = self._seek_end(file)
            if _get_position(last_entry) < position:
                last_entry = self._append_entries(file, last_entry)
            elif position <= self._synced_position:
                return last_entry
            os.fsync(file.fileno())  # The process that wrote it may not have synced it.
        self._synced_position = _get_position(last_entry)
        return last_entry

    def _append_entries(self, file: BinaryIO, last_entry: Entry | None) -> Entry | None:
        self.attachment.require_attached(self._database)
        for entry in ledger.iter_entries(self._database, _get_position(last_entry)):
            if not entry.is_successor_of(last_entry):
                raise SetupError(
                    f"The ledger does not continue {self.path} at position {entry.position}"
                )
            file.write(msgspec.json.encode(entry) + b"\n")
            last_entry = entry
        file.flush()
        return last_entry

    def read_last_entry(self) -> Entry | None:
        with self.path.open("rb") as file:
            return self._seek_end(file)

    def iter_entries(self, after: int = 0) -> Iterator[Entry]:
        """Yield the entries after the position `after`, ignoring an incomplete last line."""
        if (end := _get_position(self.read_last_entry())) > after:
            for entry in read_entries(self.path, after):
                yield entry
                if entry.position == end:
                    return

    def detect_restore(self, connection: Connection) -> None:
        """Mark the database as unverified if it lacks the journal's last entry.

        This detects a restore that has no other symptom, or that was verified against an older
        journal.
        """
        last_entry = None
        with suppress(OSError, SetupError):
            last_entry = self.read_last_entry()
        if last_entry:
            verification.detect_restore(connection, last_entry.id)

    def replay_entries(self) -> int:
        """Apply the entries that the database lacks, and return their count."""
        with self._database.connection() as connection:
            migrations.require_complete_restore(connection)
        head = verification.get_unverified_head(self._database)
        if not self.path.exists() or (last_entry := self.read_last_entry()) is None:
            return 0
        # If the database already has the last entry, the replay only compares the two.
        missing = self.iter_entries(head) if last_entry.position > head else [last_entry]
        if replayed_count := ledger.replay_entries(self._database, missing):
            log.warning("The database was restored: replayed %d ledger entries", replayed_count)
        return replayed_count

    def verify_database(self, *, trust_database: bool = False) -> int:
        """Replay the missing entries, mark the database as verified, and return their count.

        Raises Unverified if the journal is missing or outdated, unless `trust_database` is set.
        """
        state = verification.get_verification_state(self._database)
        if self.is_owner:
            self.create_if_database_is_new()
        replayed_count = self.replay_entries()
        if not trust_database:
            if not self.path.exists():
                raise self._make_unverified_error("is missing")
            if state.last_erased_position > _get_position(self.read_last_entry()):
                raise self._make_unverified_error("lacks requests that are erased")
        restore_backup_list(self._database, self.path.parent)
        verification.declare_verified(self._database, state)
        if self.is_owner and self.path.exists():
            self.attachment.refresh_record(self._database)
        return replayed_count

    def _make_unverified_error(self, problem: str) -> Unverified:
        return Unverified(
            f"The database has restarted, and {self.path} {problem}, so it cannot tell whether "
            "that was a restore. Bring the journal back, or see `efface ledger replay --help`"
        )

    def _seek_end(self, file: BinaryIO) -> Entry | None:
        """Return the entry on the last complete line of `file`, and seek past that line."""
        size, tail_size = file.seek(0, os.SEEK_END), _INITIAL_TAIL_BYTES
        while True:
            start = file.seek(max(0, size - tail_size))
            complete_lines, newline, _ = file.read(size - start).rpartition(b"\n")
            _, previous_newline, line = complete_lines.rpartition(b"\n")
            if previous_newline or not start:
                file.seek(start + len(complete_lines) + len(newline))
                return _decode_entry(line, self.path, "the last line") if complete_lines else None
            tail_size *= 8


def read_entries(path: Path, after: int = 0) -> Iterator[Entry]:
    """Yield the entries of the export at `path` after the position `after`, in any UTF."""
    with (
        path.open("rb") as file,
        io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace") as text,
    ):
        for line_number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_BYTES), ""), 1):
            if (
                line.strip()
                and (entry := _decode_entry(line, path, f"line {line_number}")).position > after
            ):
                yield entry


def _get_position(entry: Entry | None) -> int:
    return entry.position if entry else 0


def _decode_entry(line: bytes | str, path: Path, location: str) -> Entry:
    try:
        return msgspec.json.decode(line, type=Entry)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise SetupError(f"{path}: {location} is not a ledger entry") from None
