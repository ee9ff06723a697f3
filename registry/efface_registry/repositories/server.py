"""Inspecting a Postgres server: its settings and schemas."""

from efface_registry.db.pool import Database

_UNSAFE_SETTINGS_SQL = """
    SELECT 'fsync is off, so a power cut can lose a forget. Set fsync = on'
    WHERE NOT current_setting('fsync')::boolean
"""


def find_unsafe_settings(database: Database) -> list[str]:
    """Describe each server setting that can lose a forget."""
    return [text for (text,) in database.fetch_rows(_UNSAFE_SETTINGS_SQL)]


def has_schema(database: Database, schema: str) -> bool:
    return bool(database.fetch_rows("SELECT FROM pg_namespace WHERE nspname = %s", schema))
