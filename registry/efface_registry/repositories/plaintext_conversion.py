"""Encrypting the plaintext tables of schema 5. Each is converted and dropped in one transaction."""

from collections.abc import Callable

from efface_registry.db.pool import Database
from efface_registry.encryption import encrypt_contents
from efface_registry.repositories.key_leases import PIN_SQL, lease_new_keys

_LIST_TABLES_SQL = """
    SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
    WHERE schemaname = 'efface_buckets' ORDER BY length(tablename), tablename
"""
_LIST_REPLICA_SCHEMAS_SQL = """
    SELECT quote_ident(schemaname) FROM efface.instances JOIN pg_tables
        ON schemaname = 'efface_' || replace(name, '-', '_') AND tablename = 'dirt'
    WHERE role = 'replica'
"""
_STORE_SQL = """
    WITH converted AS (
        INSERT INTO efface.contents SELECT * FROM unnest(
            %b::bigint[], %b::bigint[], %b::uuid[], %b::bytea[], %b::bytea[])
        RETURNING generation, key_id
    )
    UPDATE efface.generations SET key_id = converted.key_id FROM converted WHERE id = generation
"""
_HAS_HISTORY_SQL = """
    SELECT EXISTS (SELECT FROM efface.generations) OR EXISTS (SELECT FROM efface.ledger)
"""
_CAN_CHECKPOINT_SQL = """
    SELECT has_function_privilege('pg_switch_wal()', 'EXECUTE')
        AND pg_has_role('pg_checkpoint', 'USAGE')
"""
_PAGE_SIZE = 1000


def is_encryption_pending(database: Database) -> bool:
    """Return whether the database has stored plaintext, and its conversion is not complete."""
    return _has_plaintext_schema(database) and bool(database.fetch_value(_HAS_HISTORY_SQL))


def _has_plaintext_schema(database: Database) -> bool:
    return bool(database.fetch_value("SELECT to_regnamespace('efface_buckets') IS NOT NULL"))


def encrypt_plaintext(database: Database, on_progress: Callable[[int, int], None]) -> None:
    """Convert what remains. `on_progress` receives the numbers of converted and of all tables."""
    if not _has_plaintext_schema(database):
        return
    tables = [table for (table,) in database.fetch_rows(_LIST_TABLES_SQL)]
    has_history = database.fetch_value(_HAS_HISTORY_SQL)
    if has_history:
        on_progress(0, len(tables))
    for converted_count, table in enumerate(tables, 1):
        with database.transaction():
            database.fetch_rows(PIN_SQL)
            _convert_table(database, table)
        if has_history:
            on_progress(converted_count, len(tables))
    for (schema,) in database.fetch_rows(_LIST_REPLICA_SCHEMAS_SQL):
        database.fetch_rows(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
    if has_history and database.fetch_value(_CAN_CHECKPOINT_SQL):
        # The local stack's server then deletes the WAL that holds plaintext.
        database.fetch_rows("SELECT pg_switch_wal()::text")
        database.fetch_rows("CHECKPOINT")
    with database.transaction():
        if has_history:
            database.fetch_rows("UPDATE efface.installation SET encrypted_at = now()")
        database.fetch_rows("DROP SCHEMA IF EXISTS efface_buckets")


def _convert_table(database: Database, table: str) -> None:
    database.fetch_rows("SELECT efface._lock_global(true)::text")  # Excludes a second conversion.
    if (table,) not in database.fetch_rows(_LIST_TABLES_SQL):
        return
    after = 0
    while rows := database.fetch_rows(
        f"""
        SELECT generation, g.key, plain.scope, plain.key, subjects, value, vector
        FROM {table} plain JOIN efface.generations g ON id = generation
        WHERE generation > %s ORDER BY generation LIMIT {_PAGE_SIZE}
        """,
        after,
    ):
        converted = []
        for row, key in zip(rows, lease_new_keys(database, len(rows)), strict=True):
            generation, digest, scope, record_key, subjects, value, vector = row
            fields = scope, record_key, subjects or "[]", value or "null"
            ciphertexts = encrypt_contents(key, digest.bytes, fields, vector)
            converted.append((generation, key.key_id, digest, *ciphertexts))
        database.fetch_rows(_STORE_SQL, *map(list, zip(*converted, strict=True)))
        after = rows[-1][0]
    database.fetch_rows(f"DROP TABLE {table}")
