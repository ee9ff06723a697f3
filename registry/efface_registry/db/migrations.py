"""Migrations and the version check.

Tables change by numbered, forward-only migrations. SQL functions hold no state, so they are dropped
and recreated whenever their text has changed.
"""

import hashlib
from functools import cache
from pathlib import Path

import psycopg

from efface_registry.db.pool import Connection, Database
from efface_registry.digests import Digest
from efface_registry.errors import SetupError, Unavailable

_SQL_DIRECTORY = Path(__file__).parent.with_name("sql")
_LOCK_GLOBAL = "SELECT pg_advisory_xact_lock(1162233345, 0)"
_BOOTSTRAP = """
    CREATE SCHEMA IF NOT EXISTS efface;
    CREATE TABLE IF NOT EXISTS efface.schema_version (version integer NOT NULL, routines text);
    INSERT INTO efface.schema_version SELECT 0 WHERE NOT EXISTS (SELECT FROM efface.schema_version)
"""
_DROP_FUNCTIONS = """
    SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ')
    FROM pg_proc WHERE pronamespace = 'efface'::regnamespace HAVING count(*) > 0
"""
_IS_VERIFIED = "SELECT FROM efface.installation WHERE verified_epoch = efface._get_database_epoch()"
# pg_restore creates foreign keys last and, even in parallel, a table's indexes after its rows.
# `holdings_instance`, `withheld` and the buckets are the names in a dump of schema 5.
_RESTORE_STATE = """
    SELECT
        EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('efface'))
            OR EXISTS (SELECT FROM pg_proc WHERE pronamespace = to_regnamespace('efface')),
        EXISTS (
            SELECT FROM pg_constraint
            WHERE conname IN ('slot_assignments_instance_fkey', 'holdings_instance')
        ) AND NOT EXISTS (
            SELECT FROM pg_tables WHERE NOT hasindexes AND (
                schemaname = 'efface_buckets' OR schemaname = 'efface' AND tablename IN (
                    'aliases', 'buckets', 'contents', 'fences', 'generations', 'held_items',
                    'holds', 'ledger', 'outbox', 'records', 'requests', 'targets', 'tokens',
                    'tombstones', 'withheld')))
"""
_IS_ENCRYPTED = """
    SELECT FROM efface.installation, efface.instances
    WHERE keyring_id IS NOT NULL AND role = 'keyring' AND to_regnamespace('efface_buckets') IS NULL
"""
_HAS_INSTALLATION_ROWS = "SELECT FROM efface.schema_version, efface.installation"
_IS_RESTORE_RUNNING = """
    SELECT FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'pg_restore'
"""


def _list_migrations() -> dict[int, Path]:
    return {int(path.name[:4]): path for path in sorted(_SQL_DIRECTORY.glob("migrations/*.sql"))}


@cache
def _read_functions() -> bytes:
    return b"\n".join(path.read_bytes() for path in sorted(_SQL_DIRECTORY.glob("functions/*.sql")))


def _compute_checksum() -> str:
    return hashlib.sha256(_read_functions()).hexdigest()


def migrate(database: Database, key_check: Digest) -> list[int]:
    """Bring the database up to date in one transaction, and return the migrations applied."""
    with database.connection() as connection, connection.transaction():
        if connection.info.parameter_status("server_encoding") != "UTF8":
            raise SetupError("The database's encoding must be UTF8")
        # Before any table lock, which would deadlock with a concurrent migration.
        connection.execute(_LOCK_GLOBAL)
        require_complete_restore(connection)
        connection.execute(_BOOTSTRAP)
        [(version, checksum)] = connection.execute("SELECT * FROM efface.schema_version")
        _reject_newer_version(version)
        pending = {number: path for number, path in _list_migrations().items() if number > version}
        if pending or checksum != _compute_checksum():
            for (statement,) in connection.execute(_DROP_FUNCTIONS).fetchall():
                connection.execute(statement)
            for path in pending.values():
                connection.execute(path.read_bytes())
            connection.execute(_read_functions())
            connection.execute(
                "UPDATE efface.schema_version SET version = %s, routines = %s",
                (max(_list_migrations()), _compute_checksum()),
            )
        connection.execute(
            "UPDATE efface.installation SET key_check = %s WHERE key_check IS NULL", (key_check,)
        )
        _check_version_and_key(connection, key_check)
    return list(pending)


def has_digest_key(database: Database) -> bool:
    """Return whether the database already depends on a digest key."""
    return bool(database.fetch_value("SELECT to_regclass('efface.installation') IS NOT NULL"))


def check_database(
    connection: Connection, key_check: Digest, *, was_migrated: bool = False
) -> None:
    """Raise unless the database is complete, of this version, and keyed as `key_check` says.

    Raises Unavailable during a restore, and SetupError otherwise. An empty database counts as a
    restore if `was_migrated` says that the caller knows it to have had the schema.
    """
    if not _is_verified(connection) and not require_complete_restore(connection):
        if was_migrated or connection.execute(_IS_RESTORE_RUNNING).rowcount:
            raise Unavailable(
                "The database is empty but has been in use, so it is probably being restored. "
                "If it is not, check database_url, restore a backup, or run `efface migrate`"
            )
        raise SetupError("The database lacks Efface's schema: run `efface migrate`")
    _check_version_and_key(connection, key_check)
    if not connection.execute(_IS_ENCRYPTED).rowcount:
        raise SetupError(
            "The database's migration was interrupted: repeat `efface migrate` or `efface up`"
        )


def require_complete_restore(connection: Connection) -> bool:
    """Raise Unavailable if the schema is partly restored. Returns False if there is none."""
    [(has_objects, has_constraints)] = connection.execute(_RESTORE_STATE)
    if has_objects and not (
        has_constraints and connection.execute(_HAS_INSTALLATION_ROWS).rowcount
    ):
        raise Unavailable(
            "The database is still being restored. If pg_restore has stopped, "
            "drop the database and restore it again"
        )
    return bool(has_objects)


def _is_verified(connection: Connection) -> bool:
    """Return whether the database was verified since it was loaded, and is therefore complete."""
    try:
        return connection.execute(_IS_VERIFIED).rowcount > 0
    except psycopg.ProgrammingError:  # The schema, table or function does not exist yet.
        return False


def _check_version_and_key(connection: Connection, key_check: Digest) -> None:
    [(version, checksum, same_key)] = connection.execute(
        "SELECT version, routines, key_check = %s FROM efface.schema_version, efface.installation",
        (key_check,),
    )
    _reject_newer_version(version)
    if version < max(_list_migrations()) or checksum != _compute_checksum():
        raise SetupError(
            "The database is of another version of Efface: run `efface migrate` "
            "(on the local stack, `efface down` and `efface up`)"
        )
    if not same_key:
        raise SetupError(
            "The digest key is not the one that this database was made with, so no fence could "
            "be seen. Restore keys/digest.key from your backup"
        )


def _reject_newer_version(version: int) -> None:
    if version > max(_list_migrations()):
        raise SetupError(f"The database's schema ({version}) is newer than this Efface: upgrade it")
