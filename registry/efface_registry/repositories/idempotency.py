"""Idempotency keys: claiming one, running a call's statements once, and storing its result."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, override
from uuid import UUID, uuid4

import msgspec
import psycopg
from psycopg.types.json import Jsonb

from efface_registry.db.connection_timeout import WatchedConnection
from efface_registry.db.pool import Database, Row, Unverified
from efface_registry.errors import Unavailable
from efface_registry.repositories import ledger

_LEASE_SECONDS = 300
_RETENTION_SECONDS = 24 * 3600


@dataclass(frozen=True, slots=True)
class Claim:
    """One attempt at a call that has an idempotency key."""

    key: str
    attempt: UUID
    call_id: UUID
    """Random, and the same for every attempt."""
    statements: dict[str, str]
    """The results of the statements that earlier attempts committed."""


class EarlierCall(NamedTuple):
    """The call that already owns an idempotency key."""

    is_same_call: bool | None
    result: list[Any] | None
    """Its result as the only item, or None while it is running."""


def claim_key(
    database: Database, key: str, call_digest: str, failed_attempt: UUID | None
) -> Claim | EarlierCall:
    """Start an attempt under `key`. It may take over from `failed_attempt` within its lease."""
    attempt = uuid4()
    [(is_claimed, is_same_call, result, call_id, statements)] = database.call_function(
        *("claim_idempotency_key", key, call_digest, attempt, failed_attempt),
        *(_LEASE_SECONDS, _RETENTION_SECONDS),
    )
    if is_claimed:
        return Claim(key, attempt, call_id, statements)
    return EarlierCall(is_same_call, result)


def store_result(database: Database, claim: Claim, result: object) -> None:
    """End a successful attempt. `result` is JSON data, and must hold nothing personal."""
    arguments = claim.key, claim.attempt, Jsonb([result]), _RETENTION_SECONDS
    database.call_function("store_idempotent_result", *arguments)


def release_key(database: Database, claim: Claim, is_refused: bool) -> None:
    """End a failed attempt. If `is_refused`, it had no effect, and its statements are dropped."""
    database.call_function("release_idempotency_key", claim.key, claim.attempt, is_refused)


class ExactlyOnceDatabase(Database):
    """Commits each statement that writes together with its result, under an idempotency key.

    A later attempt gets that result instead of running the statement. A statement is identified
    by its text and by how often the call has run that text. Only statements that write are
    recorded, and those return ids and counts, never personal data.
    """

    def __init__(self, database: Database, claim: Claim) -> None:
        self._database = database
        self._claim = claim
        self._run_counts: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._database, name)

    @property
    @override
    def direct(self) -> Database:
        return self._database

    @override
    def connection(self) -> AbstractContextManager[WatchedConnection]:  # type: ignore[override]
        return self._database.connection()

    @override
    def fetch_rows(self, query: str, *arguments: object) -> list[Row]:
        digest = hashlib.sha256(query.encode()).hexdigest()[:16]
        name = f"{digest}:{self._run_counts[digest]}"
        if recorded := self._claim.statements.get(name):
            rows = [tuple(row) for row in msgspec.msgpack.decode(bytes.fromhex(recorded))]
        else:
            try:
                rows = self._run_and_record(name, query, arguments)
            except Unverified:
                ledger.get_head(self._database)  # Verifies the database, or raises.
                rows = self._run_and_record(name, query, arguments)
        self._run_counts[digest] += 1
        return rows

    def _run_and_record(self, name: str, query: str, arguments: Sequence[object]) -> list[Row]:
        with self.connection() as connection, connection.cursor(binary=True) as cursor:
            while True:
                try:
                    with connection.transaction():
                        cursor.execute(query.encode(), arguments or None)
                        rows = [] if cursor.rownumber is None else cursor.fetchall()
                        self._record_statement(cursor, name, rows)
                except psycopg.errors.DeadlockDetected:
                    continue
                return rows

    def _record_statement(self, cursor: psycopg.Cursor[Row], name: str, rows: list[Row]) -> None:
        [(is_read_only,)] = cursor.execute("SELECT pg_current_xact_id_if_assigned() IS NULL")
        if is_read_only:
            return
        [(is_owner,)] = cursor.execute(
            "SELECT efface.record_statement(%s, %s, %s, %s)",
            (self._claim.key, self._claim.attempt, name, msgspec.msgpack.encode(rows).hex()),
        )
        if not is_owner:
            raise Unavailable("A retry has taken over this Idempotency-Key. Try again")
