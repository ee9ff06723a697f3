"""An instance's backlog: indexing new generations, and purging expired and replaced ones."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from efface_registry.repositories import cascade, records
from efface_registry.repositories.cascade import PendingWork, Target, Tasks
from efface_registry.values import extract_searchable_text
from efface_stores.protocol import Entry
from efface_workers.instances.embedding import BackgroundEmbedder, get_texts_to_embed
from efface_workers.instances.managed_store import ManagedStore
from efface_workers.instances.task_queue import RetryQueue, TaskQueue
from efface_workers.runtime.job_scheduler import UNTIL_NOTIFIED, Steps
from efface_workers.runtime.worker import ERROR_BACKOFF_SECONDS, Worker

_EMBEDDING_POLL_SECONDS = 0.05


class BacklogProcessor:
    """Adds a background job to `worker` for each task queue."""

    def __init__(
        self,
        worker: Worker,
        managed_store: ManagedStore,
        purge_targets: Callable[[PendingWork, Sequence[Target]], object],
        embedder: BackgroundEmbedder | None,
        *,
        needs_ciphertext: bool,
    ) -> None:
        self._worker = worker
        self._database = database = worker.database
        self._managed = managed_store
        self._purge_targets = purge_targets
        self._embedder = embedder
        self._needs_ciphertext = needs_ciphertext
        self._jobs = {
            queue: worker.scheduler.add_job(queue.is_due, partial(self._process_batch, queue))
            for queue_class in (TaskQueue, RetryQueue)
            for queue in (queue_class(database, "purge"), queue_class(database, "index"))
        }

    def discard_runs(self) -> None:
        """Discard the batches in progress. Their tasks remain in the backlog."""
        for job in self._jobs.values():
            job.discard_run()

    def _process_batch(self, queue: TaskQueue, work: PendingWork) -> Steps:
        tasks = queue.fetch_batch(work.instance_id)
        try:
            if queue.kind == "purge":
                self._purge_batch(queue, work, tasks)
            else:
                yield from self._index_batch(queue, work, tasks)
        except Exception as error:
            queue.record_failure(work.instance_id, tasks)
            if queue.has_only_isolated_failures:
                raise  # The scheduler then delays this job.
            self._worker.report_error(error)
            time.sleep(ERROR_BACKOFF_SECONDS)
        else:
            if queue.is_exhausted:
                yield UNTIL_NOTIFIED  # Lets a stream of writes accumulate into a batch.

    def _purge_batch(self, queue: TaskQueue, work: PendingWork, tasks: Tasks) -> None:
        targets = [Target(0, [*tasks.values()], [*tasks], True)]
        with queue.batch_size.measure_step(len(tasks)):
            self._purge_targets(work, targets)
        self._finish_batch(queue, work, tasks)

    def _index_batch(self, queue: TaskQueue, work: PendingWork, tasks: Tasks) -> Steps:
        entries = self._fetch_entries(tasks, work.dimension)
        if self._embedder and (texts := get_texts_to_embed(entries, work.dimension)):
            future = self._embedder.submit_texts(texts, on_done=partial(self._resume_job, queue))
            while not future.done():
                yield _EMBEDDING_POLL_SECONDS
            vectors = future.result()
            self._embedder.claim_model()
            # Requests were acked during the embedding, so only entries still live may be added.
            entries = [
                replace(entry, vector=vectors.get(entry.generation, entry.vector))
                for entry in self._fetch_entries(tasks, work.dimension)
            ]
        if entries:
            with queue.batch_size.measure_step(len(tasks)):
                self._managed.run_with_rebuild(work, lambda: self._managed.store.add(entries))
        skipped_generations = tasks.keys() - {entry.generation for entry in entries}
        self._finish_batch(queue, work, tasks, skipped_generations)

    def _resume_job(self, queue: TaskQueue) -> None:
        self._jobs[queue].resume_at = 0
        self._worker.context.notifier.notify_workers([self._worker.name])

    def _fetch_entries(self, tasks: Tasks, dimension: int) -> list[Entry]:
        if self._needs_ciphertext:
            ciphertexts = records.list_live_ciphertexts(self._database, tasks)
            return [
                Entry(generation, tasks[generation], ciphertext, "")
                for generation, ciphertext in ciphertexts.items()
            ]
        entries = []
        for contents in records.list_live_contents(
            self._database, tasks, with_vectors=bool(self._embedder)
        ):
            generation, value, vector = contents.generation, contents.value_json, contents.vector
            # The embedding cache uses the text only to replace a missing vector.
            has_vector = self._embedder and len(vector or b"") == 4 * dimension
            text = "" if has_vector else extract_searchable_text(value)
            entries.append(Entry(generation, tasks[generation], value, text, vector))
        return entries

    def _finish_batch(
        self, queue: TaskQueue, work: PendingWork, tasks: Tasks, skipped: Iterable[int] = ()
    ) -> None:
        if tasks:
            sequence = self._managed.advance_change_sequence(work)
            cascade.finish_tasks(
                self._database, work.instance_id, queue.kind, tasks, skipped, sequence
            )
