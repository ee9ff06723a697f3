"""Batches of backlog tasks. Failed tasks have their own queue, so that they delay no others."""

from efface_registry.db.pool import Database
from efface_registry.repositories import cascade
from efface_registry.repositories.cascade import PendingWork, TaskKind, Tasks
from efface_workers.runtime.batch_size import AdaptiveBatchSize

_MAX_BATCH_SIZES = {"index": 512, "purge": 2000}


class TaskQueue:
    """First attempts. A failed batch moves to the RetryQueue, and the batch size is preserved."""

    def __init__(self, database: Database, kind: TaskKind) -> None:
        self._database = database
        self.kind = kind
        self.batch_size = AdaptiveBatchSize(_MAX_BATCH_SIZES[kind], target_seconds=0.025)
        self.has_only_isolated_failures = False
        """Whether every task in the last batch had already failed in a batch of one."""
        self.is_exhausted = False
        """Whether the last batch contained every task in the queue."""
        self._last_limit = self.batch_size.size
        self._cursor = -1

    def is_due(self, work: PendingWork) -> bool:
        return self.kind in work.task_kinds

    def fetch_batch(self, instance_id: int) -> Tasks:
        limit = self._last_limit = self.batch_size.size
        rows = cascade.list_new_tasks(self._database, instance_id, self.kind, self._cursor, limit)
        self.is_exhausted = self._cursor == -1 and len(rows) < limit
        self._cursor = -1
        if len(rows) == limit:
            # Leave a truncated scope for the next batch, so that it is written once.
            rows = [row for row in rows if row[0] != rows[-1][0]] or rows
            self._cursor = rows[-1][0]
        return {generation: scope for scope, generation in rows}

    def record_failure(self, instance_id: int, tasks: Tasks) -> None:
        self.batch_size.size = self._last_limit
        cascade.defer_tasks(self._database, instance_id, self.kind, tasks)


class RetryQueue(TaskQueue):
    """Splits a failed batch until the failing tasks are isolated, and retries them indefinitely."""

    def is_due(self, work: PendingWork) -> bool:
        return self.kind in work.retry_kinds

    def fetch_batch(self, instance_id: int) -> Tasks:
        limit = self.batch_size.size
        rows = cascade.list_failed_tasks(self._database, instance_id, self.kind, limit)
        self.has_only_isolated_failures = all(has_failed_alone for _, _, has_failed_alone in rows)
        return {generation: scope for scope, generation, _ in rows}

    def record_failure(self, instance_id: int, tasks: Tasks) -> None:
        self.batch_size.shrink_size(len(tasks))
        if len(tasks) == 1:
            cascade.defer_tasks(self._database, instance_id, self.kind, tasks)
