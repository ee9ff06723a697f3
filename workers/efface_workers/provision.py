"""Creating or upgrading an installation. Every step is idempotent."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from efface_registry.actors import get_os_actor
from efface_registry.config import keys
from efface_registry.config.settings import DEFAULT_DIMENSION, DEFAULT_MODEL, Settings
from efface_registry.db import migrations
from efface_registry.db.pool import Database, Unverified
from efface_registry.errors import SetupError, Unavailable
from efface_registry.journal import Journal
from efface_registry.repositories import (
    batch_control,
    installation,
    keyring,
    ledger,
    plaintext_conversion,
)
from efface_stores.keyword.languages import list_languages
from efface_stores.webhooks import WebhookError
from efface_workers import keyring_admin
from efface_workers.instances.store_config import (
    get_option_names,
    load_store_configs,
    register_configured_stores,
)
from efface_workers.instances.store_names import BUILT_IN_ROLES, EMBEDDING_CACHE, KEYRING
from efface_workers.jobs.queue import get_transport_options
from efface_workers.runtime.context import open_database
from efface_workers.runtime.key_source import KeySource
from efface_workers.scheduler.callbacks import get_callback_endpoint

_BACKUP_REQUIRED_MESSAGE = (
    "This upgrade encrypts every record, and a backup of the database and keys/ will no longer be "
    "enough to restore them. Repeat the command with `--keyring-backup DIR`, where DIR is on "
    "another disk. Nothing was changed, so the previous release can still run on this database"
)
_BACKUP_REQUIRED_TO_RESUME_MESSAGE = (
    "The upgrade that encrypts every record was interrupted, and no release can use the database "
    "until it is complete. Repeat the command with `--keyring-backup DIR`, where DIR is on another "
    "disk"
)


def validate_settings(settings: Settings) -> None:
    """Raise SetupError for a setting that a worker would refuse. It contacts no server."""
    for name, store in load_store_configs(settings).items():
        if store.by:
            store.create_store()
            continue
        # Creating a store that Efface fills would open files that its worker has open.
        if unknown := sorted(store.options.keys() - get_option_names(store.load_class())):
            raise SetupError(f"[stores.{name}] is wrong: its type has no setting `{unknown[0]}`")
    get_transport_options(settings)
    if settings.language not in (languages := list_languages()):
        raise SetupError(f"language must be one of {', '.join(languages)}")
    if settings.callback_url:
        try:
            get_callback_endpoint(settings.callback_url, settings.callback_secret)
        except WebhookError as error:
            raise SetupError(f"callback_url or callback_secret is wrong. {error}") from None


def check_upgrade(settings: Settings, keyring_backup: Path) -> None:
    """Raise if `provision_installation` would reject its arguments. The database may be down."""
    validate_settings(settings)
    keyring_backup = keyring_admin.check_backup_directory(settings, keyring_backup)
    if settings.database_url:
        with closing(open_database(settings)) as database, suppress(Unavailable):
            keyring_admin.prepare_backup_directory(settings, database, keyring_backup)
            return
    keyring_admin.prepare_backup_directory(settings, None, keyring_backup)


def provision_installation(
    settings: Settings,
    *,
    re_embed: bool = False,
    keyring_backup: Path | None = None,
    on_progress: Callable[[int, int], None] = lambda converted_count, table_count: None,
    runs_keyring: bool = False,
) -> list[int]:
    """Create the keys, migrate, and register the stores. Returns the versions applied.

    The keyring is backed up to `keyring_backup`, which is required to encrypt an earlier release's
    records. `on_progress` follows their encryption. `runs_keyring` requires a readable copy.
    """
    validate_settings(settings)
    if keyring_backup:
        keyring_backup = keyring_admin.check_backup_directory(settings, keyring_backup)
    with closing(open_database(settings)) as database:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A new digest key would match none of an existing database's fences.
        if not migrations.has_digest_key(database):
            keys.create_digest_key(settings)
            keys.create_signing_key(settings)
        secret = keys.read_digest_secret(settings)
        _check_keyring_backup(settings, database, keyring_backup)
        key_check = keys.derive_secret(secret, "key check")
        applied_versions = migrations.migrate(database, key_check)
        Journal(settings.journal_directory, database, settings).create_if_database_is_new()
        installation.register_instance(database, "primary", "primary")
        with closing(KeySource(settings, database, secret)) as source:
            database.read_keys = source.get_keys
            keyring_admin.bind_keyring(settings, database)
            for store, role in BUILT_IN_ROLES.items():
                if store == KEYRING:
                    keyring_admin.register_first_instance(database)
                elif not installation.is_store_registered(database, store):
                    installation.register_instance(database, store, role)
            if runs_keyring:
                keyring_admin.prepare_local_instances(settings, database)
                keyring_admin.require_readable_copy(settings, database, source)
                for attachment in keyring_admin.list_attachments(settings).values():
                    attachment.refresh_record(database)
            if keyring_backup:
                keyring_admin.write_backup(database, source, keyring_backup)
            plaintext_conversion.encrypt_plaintext(database, on_progress)
        register_configured_stores(settings, database, secret)
        _store_approval_setting(settings, database)
        # The dimension follows the settings until a record is stored, and then needs `re_embed`.
        if re_embed or not installation.has_generations(database):
            dimension = _get_configured_dimension(settings)
            installation.set_dimension(database, dimension, EMBEDDING_CACHE, force=re_embed)
    return applied_versions


def _store_approval_setting(settings: Settings, database: Database) -> None:
    """Store `require_approval` in the database, which enforces it for every client."""
    if settings.require_approval is None:
        return
    journal = Journal(settings.journal_directory, database, settings)
    try:
        ledger.get_head(database)
    except Unverified:  # The journal may have a later value, so it is replayed first.
        try:
            journal.verify_database()
        except Unverified:  # The stack must still start, for `efface ledger replay`.
            if batch_control.is_approval_required(database) == settings.require_approval:
                return
            raise
    batch_control.set_approval_required(database, settings.require_approval, get_os_actor())
    if journal.path.exists():
        journal.sync_to(ledger.get_head(database))


def _check_keyring_backup(settings: Settings, database: Database, directory: Path | None) -> None:
    """Raise, before the schema changes, if `directory` is unusable, or is None and required."""
    with database.connection() as connection:
        migrations.require_complete_restore(connection)
    if directory:
        keyring_admin.prepare_backup_directory(settings, database, directory)
    elif plaintext_conversion.is_encryption_pending(database):
        is_started = keyring.has_schema(database)
        raise SetupError(
            _BACKUP_REQUIRED_TO_RESUME_MESSAGE if is_started else _BACKUP_REQUIRED_MESSAGE
        )


def _get_configured_dimension(settings: Settings) -> int:
    if settings.dimension:
        return settings.dimension
    if settings.model == DEFAULT_MODEL and not settings.embedder:
        return DEFAULT_DIMENSION  # Avoids a download, which callers with vectors never need.
    from efface_stores.vector.embedder import load_embedder

    return load_embedder(settings.model, settings.embedder).dimension
