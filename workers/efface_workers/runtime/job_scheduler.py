"""Cooperative round-robin scheduling of a worker's background jobs, in the worker's own thread."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from efface_registry.repositories.cascade import PendingWork

type Steps = Iterator[float | None]
"""A job's run. Each step yields None to continue, a delay in seconds, or UNTIL_NOTIFIED."""

UNTIL_NOTIFIED = math.inf
"""Ends the run, and suspends the job until the worker's next notification."""
RETRY_SECONDS = 0.1
_TIME_SLICE_SECONDS = 0.004
"""Shorter steps run back to back: querying the pending work would cost more than they do."""


class BackgroundJob:
    """Calls `start_run` whenever `is_due` is true, and advances that run in time slices."""

    def __init__(
        self, is_due: Callable[[PendingWork], object], start_run: Callable[[PendingWork], Steps]
    ) -> None:
        self.time_slice_seconds = _TIME_SLICE_SECONDS
        self._is_due = is_due
        self._start_run = start_run
        self._steps: Steps | None = None
        self.resume_at = 0.0

    def is_ready(self, work: PendingWork) -> bool:
        return time.monotonic() >= self.resume_at and bool(self._steps or self._is_due(work))

    def run_time_slice(self, work: PendingWork) -> None:
        steps, self._steps = self._steps or self._start_run(work), None
        self.resume_at = time.monotonic() + RETRY_SECONDS  # Remains in effect if a step raises.
        with suppress(StopIteration):
            deadline = time.monotonic() + self.time_slice_seconds
            while (delay := next(steps)) is None and time.monotonic() < deadline:
                pass
            self._steps = None if delay == UNTIL_NOTIFIED else steps
            self.resume_at = time.monotonic() + (delay or 0)
            return
        self.resume_at = 0

    def discard_run(self) -> None:
        self._steps = None


class JobScheduler:
    def __init__(self) -> None:
        self._jobs: deque[BackgroundJob] = deque()

    def add_job(
        self, is_due: Callable[[PendingWork], object], start_run: Callable[[PendingWork], Steps]
    ) -> BackgroundJob:
        self._jobs.append(job := BackgroundJob(is_due, start_run))
        return job

    def has_ready_job(self, work: PendingWork) -> bool:
        return any(job.is_ready(work) for job in self._jobs)

    def select_next_job(self, work: PendingWork) -> BackgroundJob | None:
        """Return the next ready job in round-robin order, or None."""
        for _ in range(len(self._jobs)):
            self._jobs.rotate(-1)
            if self._jobs[-1].is_ready(work):
                return self._jobs[-1]
        return None

    def resume_suspended_jobs(self) -> None:
        for job in self._jobs:
            if job.resume_at == UNTIL_NOTIFIED:
                job.resume_at = 0

    def discard_runs(self) -> None:
        for job in self._jobs:
            job.discard_run()
