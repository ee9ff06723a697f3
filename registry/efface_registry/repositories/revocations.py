"""The stored revocations of jobs, and the intervals for which they are known to be complete."""

import json
import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from efface_registry.db.pool import Database
from efface_registry.digests import Digests
from efface_registry.identifiers import DEFAULT_TENANT

PEER = "peer"
"""The source of coverage that an application's worker gave. It has task ids, but no stamps."""
RETENTION = timedelta(days=90)


class RevocationStore:
    def __init__(self, database: Database, secret: bytes) -> None:
        self._database = database
        self._digests = Digests(secret, DEFAULT_TENANT)

    def _compute_digest(self, *parts: object) -> uuid.UUID:
        return uuid.UUID(
            self._digests.derive_secret(f"revocation {json.dumps(parts, default=str)}")
        )

    def _compute_digests(self, task_ids: object, stamps: Mapping[str, object]) -> list[uuid.UUID]:
        return [self._compute_digest(task_id) for task_id in _to_list(task_ids)] + [
            self._compute_digest(header, value)
            for header, values in stamps.items()
            for value in _to_list(values)
        ]

    def add_revocations(self, task_ids: object, stamps: Mapping[str, object]) -> None:
        self._database.fetch_rows(
            """
            INSERT INTO efface.revocations SELECT DISTINCT unnest(%s::uuid[])
            ON CONFLICT (digest) DO UPDATE SET recorded_at = now()
            """,
            self._compute_digests(task_ids, stamps),
        )

    def is_revoked(self, task_id: object, stamps: Mapping[str, object]) -> bool:
        query = "SELECT FROM efface.revocations WHERE digest = ANY (%s::uuid[])"
        return bool(self._database.fetch_rows(query, self._compute_digests(task_id, stamps)))

    def add_coverage(self, source: str, started_at: datetime, ended_at: datetime) -> uuid.UUID:
        self._database.fetch_rows(
            "INSERT INTO efface.revocation_coverage VALUES (%s, %s, %s, %s)",
            *(coverage_id := uuid.uuid4(), source, started_at, ended_at),
        )
        return coverage_id

    def extend_coverage(
        self,
        coverage_id: uuid.UUID,
        previous_end: datetime,
        ended_at: datetime,
        queue_empty_at: datetime | None,
    ) -> bool:
        """False if the interval ends before `previous_end`: a restore has lost revocations."""
        return bool(
            self._database.fetch_rows(
                """
                UPDATE efface.revocation_coverage
                SET ended_at = %s, queue_empty_at = coalesce(%s, queue_empty_at)
                WHERE id = %s AND ended_at >= %s RETURNING 1
                """,
                *(ended_at, queue_empty_at, coverage_id, previous_end),
            )
        )

    def is_listening(self, source: str, after: datetime) -> bool:
        query = "SELECT FROM efface.revocation_coverage WHERE source = %s AND ended_at >= %s"
        return bool(self._database.fetch_rows(query, source, after))

    def add_delayed_job(self, task_id: object, *, is_redelivered: bool) -> None:
        """A job that is delivered for the first time was sent after the queue was last empty."""
        self._database.fetch_rows(
            """
            INSERT INTO efface.delayed_jobs
            SELECT %s, coalesce(max(queue_empty_at), '-infinity')
            FROM efface.revocation_coverage WHERE NOT %s
            ON CONFLICT DO NOTHING
            """,
            *(self._compute_digest(task_id), is_redelivered),
        )

    def is_delay_covered(self, task_id: object, until: datetime, *, has_stamps: bool) -> bool:
        """Whether any revocation between the sending of a job and `until` would be stored."""
        return bool(
            self._database.fetch_rows(
                """
                SELECT FROM efface.delayed_jobs
                WHERE digest = %s AND sent_after > now() - %s AND (
                    SELECT range_agg(tstzrange(started_at, greatest(started_at, ended_at), '[]'))
                    FROM efface.revocation_coverage WHERE source <> %s OR NOT %s
                ) @> tstzrange(least(sent_after, %s), %s, '[]')
                """,
                *(self._compute_digest(task_id), RETENTION, PEER, has_stamps, until, until),
            )
        )

    def delete_expired_rows(self) -> None:
        for table, column in (
            ("revocations", "recorded_at"),
            ("delayed_jobs", "recorded_at"),
            ("revocation_coverage", "ended_at"),
        ):
            self._database.fetch_rows(
                f"DELETE FROM efface.{table} WHERE {column} < now() - %s", RETENTION
            )


def _to_list(value: object) -> Iterable[object]:
    """Celery takes one value or a list wherever it takes task ids or stamps."""
    if isinstance(value, list | tuple):
        return value
    return [] if value is None else [value]
