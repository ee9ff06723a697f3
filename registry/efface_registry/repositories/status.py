"""Reading the watermarks and the state of every store."""

from dataclasses import replace
from urllib.parse import urlsplit

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import MAX_POSITION
from efface_registry.repositories import clocks, keyring
from efface_registry.status_models import (
    Intake,
    KeyringInstanceStatus,
    KeyringStatus,
    Status,
    StoreStatus,
)

CACHED_CLOCK_COUNT = 5
"""How many of each tenant's earliest running clocks the status cache has."""


def refresh_status_cache(database: Database) -> None:
    """Count a large backlog again if that is due. Call it every few seconds."""
    database.call_function("refresh_status_cache", CACHED_CLOCK_COUNT)


def read_status(database: Database, *, allows_cache: bool = False) -> Status:
    """Return the status of the whole installation. For `allows_cache`, see `Status.counted_at`."""
    status = _read_store_status(database, allows_cache)
    return replace(
        status,
        deadlines=clocks.count_deadlines(database, None, cached=status.counted_at is not None),
        intake=Intake(*database.call_function("get_intake_counts")[0]),
    )


def _read_store_status(database: Database, allows_cache: bool) -> Status:
    """Return a status without `deadlines` and `intake`, which are slow under a large backlog."""
    [(position, watermark, scrub_watermark, age, holds)] = database.call_function("get_overview")
    counted_at = database.call_function_value("get_status_cache_time") if allows_cache else None
    rows = database.call_function("get_instance_states", counted_at is not None)
    stores = {row[0]: StoreStatus(*row) for row in rows}
    primary = stores.pop("primary")
    lost_disks: dict[str, str] = dict(database.call_function("list_lost_disks"))
    return Status(
        position,
        watermark,
        scrub_watermark,
        age,
        holds,
        primary,
        stores,
        lost_disks=lost_disks,
        keyring=_read_keyring_status(database),
        outage=database.call_function_value("get_outage"),
        counted_at=counted_at,
    )


def _read_keyring_status(database: Database) -> KeyringStatus:
    instances = sorted(keyring.list_instances(database))
    backups = [*keyring.list_backups(database).values()]
    # An instance without a TCP address can be on any host, so it does not count as another.
    hosts = {urlsplit(url).hostname for _, url, is_verified in instances if url and is_verified}
    return KeyringStatus(
        [KeyringInstanceStatus(instance.name, instance.is_verified) for instance in instances],
        backups,
        has_second_copy=bool(backups) or len(hosts - {None, "localhost"}) > 1,
    )


def read_tenant_status(database: Database, tenant: Digest, *, allows_cache: bool = False) -> Status:
    """Return the status of `tenant`. Watermarks and built-in stores are installation-wide."""
    status = _read_store_status(database, allows_cache)
    rows = database.fetch_rows(
        """
        SELECT name FROM efface.instances JOIN efface.connected_stores ON instance = id
        WHERE tenant <> %s
        """,
        tenant,
    )
    foreign_stores = {name for (name,) in rows}
    return replace(
        status,
        stores={
            name: _redact_keyring_error(store)
            for name, store in status.stores.items()
            if name not in foreign_stores
        },
        lost_disks={
            name: residue
            for name, residue in status.lost_disks.items()
            if name not in foreign_stores
        },
        holds=database.fetch_value(
            "SELECT count(*) FROM efface.find_holds(%s, %s, NULL)", tenant, MAX_POSITION
        ),
        deadlines=clocks.count_deadlines(database, tenant, cached=status.counted_at is not None),
        intake=Intake(*database.call_function("get_tenant_intake_counts", tenant)[0]),
    )


def _redact_keyring_error(store: StoreStatus) -> StoreStatus:
    """A keyring's errors name the directories of its backups, which a tenant must not learn."""
    if store.role != "keyring" or store.last_error is None:
        return store
    return replace(store, last_error="Its worker reported an error, which `efface status` shows")
