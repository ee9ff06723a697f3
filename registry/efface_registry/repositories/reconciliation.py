"""What a store instance is expected to hold, its change sequence, and the results of its audits."""

from collections.abc import Iterable, Mapping

import msgspec

from efface_registry.db.pool import Database
from efface_registry.repositories.cascade import PendingWork


def get_change_sequence(database: Database, instance_id: int) -> int:
    query = "SELECT change_sequence FROM efface.instances WHERE id = %s"
    return int(database.fetch_value(query, instance_id))


def set_change_sequence(
    database: Database, instance_id: int, change_sequence: int, *, was_rebuilt: bool
) -> None:
    database.fetch_rows(
        "UPDATE efface.instances SET change_sequence = %s, rebuild = rebuild AND NOT %s "
        "WHERE id = %s",
        *(change_sequence, was_rebuilt, instance_id),
    )


def list_expected_generations(
    database: Database, instance_id: int, min_scope: int, max_scope: int
) -> list[tuple[int, list[int], list[int]]]:
    """Return (scope, live generations, queued generations) for a range of scopes in one slot."""
    return database.call_function("get_expected_generations", instance_id, min_scope, max_scope)


def filter_expected_orphans(
    database: Database, instance_id: int, scope: int, generations: Iterable[int]
) -> set[int]:
    """Return those of `generations` that are under a hold, or whose purge is pending."""
    rows = database.call_function("filter_expected_orphans", instance_id, scope, [*generations])
    return {generation for (generation,) in rows}


def find_inconsistent_scopes(
    database: Database, instance_id: int, missing: Mapping[int, int]
) -> list[int]:
    """Return the scopes that should have held one of `missing`, a map of generation to scope."""
    rows = database.call_function(
        "find_inconsistent_scopes", instance_id, [*missing.values()], [*missing]
    )
    return [scope for (scope,) in rows]


def enqueue_index_tasks(database: Database, instance_id: int, generations: Iterable[int]) -> None:
    database.call_function("reindex_generations", instance_id, [*generations])


def record_audit(database: Database, work: PendingWork, findings: Mapping[str, int]) -> None:
    """Store `findings`, unless a later audit is stored or the database epoch has changed."""
    database.fetch_rows(
        """
        UPDATE efface.instances SET audit_number = %s, audited_at = now(), findings = %s
        WHERE id = %s AND audit_number < %s AND efface._get_database_epoch() = %s
        """,
        *(work.audit_number, msgspec.json.encode(findings).decode(), work.instance_id),
        *(work.audit_number, work.database_epoch),
    )
