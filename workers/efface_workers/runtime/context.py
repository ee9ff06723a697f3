"""The resources of every process: settings, database, keyring, journal and worker notifier."""

from contextlib import suppress

from efface_registry.attachment import NotAttached
from efface_registry.config import keys
from efface_registry.config.settings import Settings
from efface_registry.db import migrations
from efface_registry.db.pool import Connection, Database
from efface_registry.errors import SetupError, Unavailable
from efface_registry.journal import Journal
from efface_registry.repositories import installation
from efface_workers.runtime.key_source import KeySource
from efface_workers.runtime.notifier import WorkerNotifier


def open_database(settings: Settings, name: str = "efface") -> Database:
    if not settings.database_url:
        raise SetupError(
            f"No Efface is set up in {settings.home}. Start one with `efface up`, or name "
            "another with EFFACE_HOME or the database_url setting"
        )
    return Database(settings.database_url, name=name)


class Context:
    """It creates nothing, and checks the schema and the key on every new connection."""

    def __init__(self, settings: Settings, name: str = "efface") -> None:
        self.settings = settings
        self.database = open_database(settings, name)
        self.secret = keys.read_digest_secret(settings)
        self.journal = Journal(settings.journal_directory, self.database, settings)
        self.keys = KeySource(settings, self.database, self.secret)
        self.database.read_keys = self.keys.get_keys
        self.notifier = WorkerNotifier(settings.broker_url)
        self._unconfirmed_stores = set(settings.stores)
        self._has_connected = False
        self.database.on_connect = self.check_connection
        self.database.on_unverified = self._verify_database

    def check_connection(self, connection: Connection) -> None:
        """Check the schema, the digest key and the journal's last entry on a new `connection`."""
        # The journal is created after the first migration, and outlives the database.
        was_migrated = self._has_connected or self.journal.path.exists()
        key_check = keys.derive_secret(self.secret, "key check")
        migrations.check_database(connection, key_check, was_migrated=was_migrated)
        self._has_connected = True
        self.journal.detect_restore(connection)

    def _verify_database(self) -> None:
        if self.journal.is_owner or self.journal.path.exists():
            # A backup may predate a store's registration, which replayed forgets would miss.
            self._unconfirmed_stores = set(self.settings.stores)
            self.require_registered_stores()
            self.journal.verify_database()

    def require_registered_stores(self) -> None:
        """Raise SetupError if a store in the settings is unregistered: forgets would skip it."""
        if self._unconfirmed_stores:
            registered_names = installation.get_instance_roles(self.database).keys()
            if missing := self._unconfirmed_stores - registered_names:
                raise SetupError(
                    f"[stores.{min(missing)}] is in the settings, but no forget would reach it "
                    "yet: run `efface up` (or `efface migrate`)"
                )
            self._unconfirmed_stores = set()

    def try_write_journal(self, position: int) -> None:
        """Write the journal up to `position`, if possible.

        Workers also do so before they ack. This covers a restore that precedes every ack.
        """
        with suppress(OSError, Unavailable, NotAttached):
            self.journal.sync_to(position)

    def notify_stores(self, position: int = 0) -> None:
        self.notifier.notify_workers(installation.list_active_stores(self.database), position)

    def close(self) -> None:
        self.notifier.close()
        self.keys.close()
        self.database.close()
