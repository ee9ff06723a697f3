"""The registry's record of the keyring: its identity, instances, backups and keys to destroy."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from efface_registry.db.pool import Database
from efface_registry.repositories.cascade import PendingWork, commit_if_same_epoch

type KeyRange = tuple[int, int]
"""A half-open range of key ids."""


class KeyringInstance(NamedTuple):
    name: str
    url: str | None
    is_verified: bool
    """Whether its worker has checked its copy, and destroyed the keys that a copy may restore."""


class DeadKeys(NamedTuple):
    ranges: list[KeyRange]
    next_key_id: int
    is_last_page: bool


class ScrubLimits(NamedTuple):
    """The copies that a scrub could not reach. Each is None if there is none."""

    keyring_backup_at: datetime | None
    """The date of the oldest keyring backup that was taken before the scrub."""
    plaintext_backups_before: datetime | None
    """When the database was encrypted. Its earlier backups hold plaintext."""
    unknown_keys_until: datetime | None
    """Until then, the keyring keeps the keys of writes that a restore may have undone."""


def get_keyring_id(database: Database) -> str | None:
    keyring_id: str | None = database.fetch_value(
        "SELECT keyring_id::text FROM efface.installation"
    )
    return keyring_id


def has_schema(database: Database) -> bool:
    """Return whether the migration that adds the keyring's tables has been applied."""
    return bool(database.fetch_value("SELECT to_regclass('efface.keyring_backups') IS NOT NULL"))


@contextmanager
def lock_binding(database: Database) -> Iterator[None]:
    """Run the block in a transaction that excludes concurrent calls of `bind_keyring`."""
    with database.transaction():
        database.fetch_rows("SELECT efface._lock_global(true)::text")
        yield


def bind_keyring(database: Database, keyring_id: str, *, is_new: bool) -> None:
    """Record `keyring_id`, unless one is recorded. No other database has used one that `is_new`."""
    database.call_function("bind_keyring", keyring_id, is_new)


def list_instances(database: Database) -> list[KeyringInstance]:
    """Return the active instances, the most recently seen first."""
    query = """
        SELECT name, search_url, change_sequence > 0 FROM efface.instances
        WHERE retired_at IS NULL AND role = 'keyring' ORDER BY seen_at DESC NULLS LAST
    """
    return [KeyringInstance(*row) for row in database.fetch_rows(query)]


def set_verified(database: Database, name: str, is_verified: bool) -> None:
    query = "UPDATE efface.instances SET change_sequence = %s WHERE name = %s"
    database.fetch_rows(query, int(is_verified), name)


def has_other_instance(database: Database, instance_id: int) -> bool:
    """Return whether another instance is running with a verified copy."""
    return bool(database.call_function_value("has_other_keyring", instance_id))


def close_leases(database: Database) -> tuple[int, set[str]]:
    """Close all leases. Returns their end, and the transactions that may still commit below it."""
    [(closed_key_id, holders)] = database.call_function("close_key_leases")
    return closed_key_id, set(holders)


def list_lease_holders(database: Database) -> set[str]:
    return set(database.call_function_value("list_lease_holders"))


def record_closed_leases(database: Database, work: PendingWork, closed_key_id: int) -> None:
    commit_if_same_epoch(database, work, "record_closed_leases", closed_key_id)


def list_epoch_keys(database: Database, after_epoch: int, last_epoch: int) -> list[KeyRange]:
    """Return the keys that the scrub epochs in (`after_epoch`, `last_epoch`] destroy."""
    return database.call_function("list_epoch_keys", after_epoch, last_epoch)


def find_dead_keys(database: Database, first_key_id: int, limit: int) -> DeadKeys:
    """Return the unneeded key ids from `first_key_id`, among the next `limit` generations."""
    [(starts, ends, *cursor)] = database.call_function("find_dead_keys", first_key_id, limit)
    return DeadKeys(list(zip(starts, ends, strict=True)), *cursor)


def ack_destruction(database: Database, work: PendingWork, swept_key_id: int) -> None:
    """Ack the requests of the epochs up to `work.scrub_epoch`."""
    commit_if_same_epoch(
        database, work, "ack_key_destruction", work.rewritten_epoch, work.scrub_epoch, swept_key_id
    )


def expire_unknown_keys(database: Database, retention_seconds: float) -> None:
    database.call_function("expire_unknown_keys", retention_seconds)


def list_live_key_ids(database: Database, after: int, limit: int) -> list[int]:
    return list(database.call_function_value("list_live_key_ids", after, limit))


def count_live_records(database: Database, key_ids: list[int]) -> int:
    query = """
        SELECT count(*) FROM efface.generations
        WHERE key_id = ANY (%s) AND efface._get_generation_state(id) = 'live'
    """
    return int(database.fetch_value(query, key_ids))


def list_recently_destroyed_key_ids(database: Database, limit: int) -> list[int]:
    """Return the ids of up to `limit` recent keys that every instance has reported as destroyed."""
    query = """
        WITH destroyed AS (
            SELECT min(rewritten_epoch) AS epoch FROM efface.instances
            WHERE retired_at IS NULL AND role = 'keyring'
        ), recent AS (
            (SELECT unnest(generations) AS id FROM efface.targets, destroyed
             WHERE position IS NOT NULL AND scrub_epoch <= epoch ORDER BY scrub_epoch DESC LIMIT %s)
            UNION ALL
            (SELECT generation FROM efface.tombstones WHERE state = 'cleared'
                AND efface._ends_key(tombstones) ORDER BY retired_at DESC LIMIT %s)
            LIMIT %s
        )
        SELECT key_id FROM recent JOIN efface.generations USING (id)
        WHERE NOT key_id <@ (
            SELECT coalesce(range_agg(key_ids), '{}') FROM efface.key_destructions, destroyed
            WHERE scrub_epoch IS NULL OR scrub_epoch > epoch)
    """
    return [key_id for (key_id,) in database.fetch_rows(query, limit, limit, limit)]


def list_backups(database: Database) -> dict[str, datetime]:
    """Return the date of each backup by its directory, the newest first."""
    query = "SELECT directory, started_at FROM efface.keyring_backups ORDER BY started_at DESC"
    return {directory: date.astimezone(UTC) for directory, date in database.fetch_rows(query)}


def start_backup(database: Database, directory: str) -> datetime:
    """List `directory` before anything is written to it, and return the current time."""
    started_at: datetime = database.fetch_value(
        """
        WITH added AS (INSERT INTO efface.keyring_backups VALUES (%s, now()) ON CONFLICT DO NOTHING)
        SELECT now()
        """,
        directory,
    )
    return started_at.astimezone(UTC)


def finish_backup(database: Database, directory: str, started_at: datetime) -> None:
    query = """
        INSERT INTO efface.keyring_backups VALUES (%s, %s)
        ON CONFLICT (directory) DO UPDATE SET started_at = excluded.started_at
    """
    database.fetch_rows(query, directory, started_at)


def merge_backups(database: Database, backups: dict[str, datetime]) -> None:
    """Record `backups`, keeping the later date of a directory that is already listed."""
    query = """
        INSERT INTO efface.keyring_backups AS listed
        SELECT * FROM unnest(%s::text[], %s::timestamptz[]) ON CONFLICT (directory)
        DO UPDATE SET started_at = greatest(listed.started_at, excluded.started_at)
    """
    database.fetch_rows(query, [*backups], [*backups.values()])


def delete_backup(database: Database, directory: str) -> None:
    database.fetch_rows("DELETE FROM efface.keyring_backups WHERE directory = %s", directory)


def get_scrub_limits(
    database: Database, scrubbed_at: datetime | None, retention_seconds: float
) -> ScrubLimits:
    """Return the limits of a scrub that ended at `scrubbed_at`, which defaults to now."""
    [dates] = database.fetch_rows(
        """
        SELECT (SELECT min(started_at) FROM efface.keyring_backups WHERE started_at < scrubbed_at),
            encrypted_at,
            (SELECT max(found_at) + %s FROM efface.unknown_keys WHERE found_at < scrubbed_at)
        FROM efface.installation, coalesce(%s::timestamptz, now()) scrubbed_at
        """,
        *(timedelta(seconds=min(retention_seconds, 1e10)), scrubbed_at),
    )
    return ScrubLimits(*(date and date.astimezone(UTC) for date in dates))
