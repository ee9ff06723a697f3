"""The database that a journal or a keyring obeys.

A restored copy of the database has the same contents as the original. So a directory records the
addresses of its database, and a restore drill at another address can neither append a forget to the
journal nor destroy a key. Another address counts as the same database if it reaches the same
running server.
"""

from pathlib import Path

import msgspec
from psycopg.conninfo import conninfo_to_dict

from efface_registry.config.settings import Settings, uses_local_database
from efface_registry.db.pool import Database
from efface_registry.errors import SetupError
from efface_registry.filesystem import replace_file
from efface_registry.repositories import verification

FILE_NAME = "database.json"


class NotAttached(SetupError):
    """A directory belongs to another database."""


class _AttachedDatabase(msgspec.Struct):
    addresses: list[str]
    epoch: str | None = None


def get_server_address(url: str) -> str:
    """Return the hosts, ports and database name in `url`, without credentials."""
    parts = conninfo_to_dict(url)
    host = parts.get("host") or parts.get("hostaddr") or parts.get("service", "")
    return f"{host}:{parts.get('port', 5432)}/{parts.get('dbname', '')}"


class Attachment:
    """Guards `directory`. One that has no record is attached to the first database to use it."""

    file_name = FILE_NAME
    _local_address = "the local stack"
    _command = "efface keyring attach"
    _drill_advice = "do that in a copy of the home"

    def __init__(self, directory: Path, settings: Settings) -> None:
        self._path = directory / self.file_name
        self._address = (
            self._local_address.format(home=settings.home)
            if uses_local_database(settings)
            else get_server_address(settings.database_url or "")
        )

    def attach_database(self) -> None:
        """Make the directory obey the database in the settings, and no other."""
        self._write_record(_AttachedDatabase([self._address]))

    def require_attached(self, database: Database) -> None:
        """Raise NotAttached unless the directory obeys `database`."""
        attached = self._read_record()
        if attached is None or self._address not in attached.addresses:
            self.refresh_record(database)

    def refresh_record(self, database: Database) -> None:
        """As `require_attached`, and also record the database's current epoch."""
        attached = self._read_record() or _AttachedDatabase([self._address])
        epoch = verification.get_database_epoch(database)
        if self._address not in attached.addresses and epoch != attached.epoch:
            raise NotAttached(
                f"{self._path.parent} is attached to the database at {attached.addresses[0]}, not "
                f"at {self._address}. If the database has moved for good, run "
                f"`{self._command}`. For a restore drill, {self._drill_advice}"
            )
        current = _AttachedDatabase([*dict.fromkeys([*attached.addresses, self._address])], epoch)
        if current != attached:
            self._write_record(current)

    def _read_record(self) -> _AttachedDatabase | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_AttachedDatabase)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise NotAttached(
                f"{self._path} is damaged: check database_url, then run `{self._command}`"
            ) from None

    def _write_record(self, attached: _AttachedDatabase) -> None:
        replace_file(self._path, msgspec.json.encode(attached))


class BackupAttachment(Attachment):
    """Guards a keyring backup, which a drill would replace with a copy that lacks live keys."""

    file_name = "source.json"
    _local_address = "the local stack in {home}"  # A backup does not move with its home.
    _command = "efface keyring backup DIR --attach"
    _drill_advice = "use another directory"
