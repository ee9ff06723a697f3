"""A store instance's pending work: erasure requests, their acks, and its backlog of tasks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec

from efface_registry.db.pool import Database
from efface_registry.errors import Unavailable

type TaskKind = Literal["index", "purge"]
type Tasks = Mapping[int, int]
"""Backlog tasks of one kind, as the scope of each generation."""


class Target(msgspec.Struct, array_like=True):
    """Generations that the request at ledger `position` erases, and the scope of each."""

    position: int
    scopes: list[int]
    generations: list[int]
    was_received: bool
    """Whether the instance was sent these generations, and so should find them."""


class PendingWork(msgspec.Struct):
    """A snapshot of one instance's state and pending work."""

    instance_id: int
    change_sequence: int
    needs_rebuild: bool
    has_moving_slots: bool
    dimension: int
    swept_key_id: int
    """A keyring instance has destroyed the unused key ids below it."""
    scrub_epoch: int
    rewritten_epoch: int
    scrubbed_epoch: int
    audit_number: int | None
    should_repair: bool
    database_epoch: str
    task_kinds: list[TaskKind]
    retry_kinds: list[TaskKind]
    positions: list[int]
    """The ledger positions of the requests that the instance has not acked."""
    targets: list[Target]
    large_position: int | None
    """An unacked request that is not in `positions`, since its targets must be read in pages."""


class _TargetPage(msgspec.Struct):
    cursor: int | None
    targets: list[Target]


def get_pending_work(database: Database, instance_name: str, max_requests: int) -> PendingWork:
    [work] = database.call_function_json(
        PendingWork, "get_pending_work", instance_name, max_requests
    )
    return work


def iter_target_pages(
    database: Database, instance_id: int, position: int
) -> Iterator[list[Target]]:
    """Yield the targets of the request at `position`, a few thousand generations at a time."""
    cursor: int | None = 0
    while cursor is not None:
        [page] = database.call_function_json(
            _TargetPage, "get_target_page", instance_id, position, cursor
        )
        if (cursor := page.cursor) is not None:
            yield page.targets


def commit_if_same_epoch(
    database: Database, work: PendingWork, function: str, *arguments: object
) -> None:
    """Call the SQL `function` with the instance id and `arguments`, to record `work` as done.

    Raises Unavailable if the database epoch has changed since `work` was read: after a restore,
    ledger positions and scrub epochs can refer to other requests.
    """
    call = f"efface.{function}(%s{', %s' * len(arguments)})"
    query = f"SELECT {call}::text WHERE efface._get_database_epoch() = %s"
    if not database.fetch_rows(query, work.instance_id, *arguments, work.database_epoch):
        raise Unavailable("Postgres has restarted, so the step in progress is repeated")


def ack_requests(
    database: Database, work: PendingWork, removed_counts: Mapping[int, int], change_sequence: int
) -> None:
    """Ack requests. `removed_counts` maps the position of each to the number of entries purged."""
    positions, counts = [*removed_counts], [*removed_counts.values()]
    commit_if_same_epoch(database, work, "ack_requests", positions, counts, change_sequence)


def defer_request(database: Database, instance_id: int, position: int) -> None:
    database.call_function("defer_request", instance_id, position)


def list_new_tasks(
    database: Database, instance_id: int, kind: TaskKind, after_scope: int, limit: int
) -> list[tuple[int, int]]:
    """Return (scope, generation) for tasks that have not failed, ordered by scope."""
    return database.call_function("get_new_tasks", instance_id, kind, after_scope, limit)


def list_failed_tasks(
    database: Database, instance_id: int, kind: TaskKind, limit: int
) -> list[tuple[int, int, bool]]:
    """Return (scope, generation, has_failed_alone) for tasks whose retry is due."""
    return database.call_function("get_failed_tasks", instance_id, kind, limit)


def defer_tasks(database: Database, instance_id: int, kind: TaskKind, tasks: Tasks) -> None:
    database.call_function("defer_tasks", instance_id, kind, [*tasks.values()], [*tasks])


def finish_tasks(
    database: Database,
    instance_id: int,
    kind: TaskKind,
    tasks: Tasks,
    skipped_generations: Iterable[int],
    change_sequence: int,
) -> None:
    """Record `tasks` as done. `skipped_generations` were no longer live, and were not indexed."""
    database.call_function(
        *("finish_tasks", instance_id, kind, [*tasks.values()], [*tasks]),
        *([*skipped_generations], change_sequence),
    )
