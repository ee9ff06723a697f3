"""The queries by which the journal detects a restore and marks the database as verified."""

from typing import NamedTuple

from efface_registry.db.pool import Connection, Database


class VerificationState(NamedTuple):
    database_epoch: object
    """Changes with every restart or restore."""
    last_erased_position: int


def is_database_new(database: Database) -> bool:
    """Return whether the database has never been verified."""
    return bool(database.fetch_rows("SELECT FROM efface.installation WHERE verified_epoch IS NULL"))


def get_unverified_head(database: Database) -> int:
    """Return the ledger's last position, without requiring a verified database."""
    return int(database.fetch_value("SELECT efface._get_ledger_head()"))


def get_database_epoch(database: Database) -> str:
    return str(database.fetch_value("SELECT efface._get_database_epoch()"))


def get_entry_hash(database: Database, entry_id: str) -> str | None:
    """Return the hash of the ledger entry `entry_id`, or None if the database lacks it."""
    rows = database.fetch_rows("SELECT hash FROM efface.ledger WHERE id = %s", entry_id)
    return rows[0][0].hex() if rows else None


def get_verification_state(database: Database) -> VerificationState:
    [(database_epoch, last_erased_position)] = database.fetch_rows(
        """
        SELECT efface._get_database_epoch(),
            (SELECT max(position) FROM efface.requests WHERE erased_at IS NOT NULL)
        """
    )
    return VerificationState(database_epoch, last_erased_position or 0)


def declare_verified(database: Database, state: VerificationState) -> None:
    """Let the database serve queries, unless its epoch has changed since `state` was read."""
    database.call_function("mark_verified", state.database_epoch)


def detect_restore(connection: Connection, entry_id: str) -> None:
    """Mark the database as unverified if its ledger lacks the entry `entry_id`."""
    connection.execute("SELECT efface.detect_restore(%s)", (entry_id,))
