"""Pinning the replica store to the server that holds its copies."""

from collections.abc import Sequence
from pathlib import Path

from efface_registry.attachment import get_server_address
from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.errors import SetupError
from efface_stores.protocol import Entry
from efface_stores.replica.scope_replica import ScopeReplica, get_schema_name


class PinnedReplica(ScopeReplica):
    """Refuses a changed server, where a purge would find nothing and ack while copies remain."""

    def __init__(self, settings: Settings, instance: str, directory: Path) -> None:
        server = Database(settings.replica_url or settings.database_url or "", name=instance)
        super().__init__(server.open, instance)
        self._pin_path = directory / "server"
        url = settings.replica_url
        self._address = get_server_address(url) if url else "the primary's database"
        if self._pin_path.exists() and (pinned := self._pin_path.read_text()) != self._address:
            raise SetupError(
                f"{instance} has put copies in {pinned}, where no forget would now reach them. Put "
                f"replica_url back; or drop the schema {get_schema_name(instance)} there, delete "
                f"{self._pin_path}, and run `efface audit --repair`"
            )

    def add(self, entries: Sequence[Entry]) -> None:
        if not self._pin_path.exists():
            temp_path = self._pin_path.with_suffix(".new")
            temp_path.write_text(self._address)
            temp_path.replace(self._pin_path)
        super().add(entries)
