"""The handle of an accepted batch: its progress, its results, and waiting for it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from efface.batch_results import merge_results
from efface.client.session import DEFAULT_TIMEOUT, Session, check_timeout
from efface.client.waiting import StageWait, check_stage, require_stage
from efface_registry.errors import BatchIncomplete
from efface_registry.models import BatchSummary, Receipt, RowOutcome, RowResult, Stage
from efface_registry.repositories import batch_control, batches, receipts
from efface_workers.scheduler.batch_processor import process_batch

type OnProgress = Callable[[Stage, int], None]
"""Called with a stage, and the number of the batch's requests that have reached it."""

_START_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Batch:
    """An accepted batch. Iterating it yields the current receipt of each request, in order.

    A row that is scheduled, awaits approval or is cancelled has no receipt, and no method starts
    it. The methods raise MemoryNotFound if a restore has lost the batch.
    """

    id: str
    _session: Session = field(repr=False, compare=False)
    _number: int = field(repr=False)
    _size: int = field(repr=False)
    _is_deferred: bool = field(default=False, repr=False, compare=False)
    """It was submitted with a grace period, or for approval."""

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Receipt]:
        return receipts.fetch_receipts(self._session.database, self._fence_requests())

    def summary(self) -> BatchSummary:
        """Return the batch's current status and counts."""
        return batches.get_summary(self._session.database, self._number)

    def outcomes(self, after_row: int = 0) -> Iterator[RowOutcome]:
        """Yield the current outcome of each request after the row number `after_row`."""
        return batches.iter_outcomes(self._session.database, self._number, after_row)

    def iter_results(self, after_row: int = 0) -> Iterator[RowResult]:
        """Yield the current result and ticket id of every row after the row number `after_row`.

        This includes a file's left-out, duplicate and error rows. Rows are read a page at a time.
        """
        file_rows = batches.iter_file_rows(self._session.database, self._number, after_row)
        return merge_results(file_rows, self.outcomes(after_row))

    def wait(
        self,
        stage: Stage = "erased",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Fence the queued requests, then wait until each has reached `stage` or is held.

        `on_progress` is called with a stage and the number of requests that have reached it. Raises
        CascadeIncomplete if the wait exceeds `timeout` seconds, and BatchIncomplete if by then the
        batch is still scheduled or awaits approval, or if a row is cancelled.
        """
        stage, seconds = check_stage(stage), check_timeout(timeout)
        for delay in self._poll_until_started(seconds):
            time.sleep(delay)
            seconds = max(0, seconds - delay)
        report_progress = on_progress or (lambda stage, done_count: None)
        requests = self._fence_requests(lambda done_count: report_progress("fenced", done_count))
        stage_wait = StageWait(self._session, (position for position, _ in requests), stage)
        stage_wait.wait_for_completion(
            seconds,
            lambda pending_count: report_progress(
                stage_wait.awaited_stage, self._size - pending_count
            ),
        )
        unfinished = [(position, False) for position in stage_wait.unfinished]
        for receipt in receipts.fetch_receipts(self._session.database, unfinished):
            require_stage(receipt, stage)
        if len(requests) < self._size:
            raise BatchIncomplete(self.summary())

    def _poll_until_started(self, seconds: float) -> Iterator[float]:
        """Yield delays while the batch waits. Raises BatchIncomplete after `seconds`."""
        deadline = time.monotonic() + seconds
        while batch_control.is_batch_waiting(self._session.database, self._number):
            if (remaining := deadline - time.monotonic()) <= 0:
                raise BatchIncomplete(self.summary())
            yield min(remaining, _START_POLL_SECONDS)

    def _fence_requests(
        self, on_progress: Callable[[int], None] | None = None
    ) -> list[tuple[int, bool]]:
        process_batch(self._session, self._number, on_progress)
        return batches.list_requests(self._session.database, self._number)
