"""Routine maintenance of the primary: expiry, old targets and tombstones, queues and indexes."""

from efface_registry.db.pool import Database

_INVALID_INDEXES_SQL = """
    SELECT indexrelid::regclass::text FROM pg_index
    WHERE indrelid = 'efface.generations'::regclass AND NOT indisvalid
        AND indexrelid::regclass::text ~ 'generations_by_mark_cc'
"""
_QUEUE_TABLES = "efface.backlog", "efface.outbox"
_MIN_DEAD_ROWS = 10_000
_NEEDS_VACUUM_SQL = """
    SELECT pg_stat_get_dead_tuples(oid) > greatest(pg_stat_get_live_tuples(oid), min_count)
    FROM (VALUES (%s::text::regclass, %s::integer)) queue (oid, min_count)
"""


def has_expired_records(database: Database) -> bool:
    return bool(database.fetch_value("SELECT min(expires_at) <= now() FROM efface.records"))


def retire_expired_records(database: Database, limit: int) -> bool:
    """Retire up to `limit` expired records, and return whether there were any."""
    return bool(database.call_function_value("sweep_expired", limit))


def delete_scrubbed_targets(database: Database, limit: int) -> bool:
    """Delete targets that every instance has rewritten, and return whether there were any."""
    return bool(database.call_function_value("clear_targets", limit))


def delete_old_tombstones(database: Database, min_age_seconds: float, limit: int) -> bool:
    """Delete up to `limit` tombstones, and return whether there were any."""
    return bool(database.call_function_value("collect_tombstones", min_age_seconds, limit))


def vacuum_queues(database: Database) -> None:
    """Vacuum each queue that is mostly dead rows, which every poll for pending work must skip.

    Autovacuum would do it too, but by default only once a minute.
    """
    for table in _QUEUE_TABLES:
        if database.fetch_value(_NEEDS_VACUUM_SQL, table, _MIN_DEAD_ROWS):
            database.fetch_rows(f"VACUUM (SKIP_LOCKED, TRUNCATE false, INDEX_CLEANUP on) {table}")


def is_lineage_index_bloated(database: Database) -> bool:
    return bool(database.call_function_value("is_lineage_index_bloated"))


def rebuild_lineage_index(database: Database) -> None:
    """Rebuild the index concurrently, unless another session is. Raises the driver's errors."""
    with database.open() as connection:
        [(is_claimed,)] = connection.execute("SELECT efface.claim_lineage_index_rebuild()")
        if not is_claimed:
            return
        connection.execute("SET statement_timeout = 0; SET lock_timeout = 0")
        for (index,) in connection.execute(_INVALID_INDEXES_SQL).fetchall():
            connection.execute(f"DROP INDEX CONCURRENTLY {index}".encode())
        connection.execute("REINDEX INDEX CONCURRENTLY efface.generations_by_mark")
        connection.execute("UPDATE efface.lineage_index_stats SET collected_count = 0")
