"""The thread pools on which async clients run blocking calls, and the poller of their waits."""

import asyncio
import contextvars
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

from efface.client.session import Session
from efface.client.waiting import StageWait
from efface_registry.db.notifications import POLL_SECONDS
from efface_registry.errors import Unavailable
from efface_registry.process_local import ProcessLocal
from efface_registry.repositories import erasures


async def run_in_executor[**P, R](
    executor: Executor, function: Callable[P, R], /, *arguments: P.args, **options: P.kwargs
) -> R:
    """Call `function` on `executor`, with the caller's context variables."""
    call = partial(function, *arguments, **options)
    return await asyncio.wrap_future(executor.submit(contextvars.copy_context().run, call))


async def iterate_in_executor[T](
    executor: Executor, items: Iterator[T], chunk_size: int = 100
) -> AsyncIterator[T]:
    """Yield `items`, fetching `chunk_size` at a time on `executor`."""
    while chunk := await run_in_executor(executor, lambda: list(islice(items, chunk_size))):
        for item in chunk:
            yield item


class WaitPoller:
    """One thread polls for all waiting callers, and exits when there are none."""

    def __init__(self) -> None:
        self._waits: dict[Future[None], StageWait] = {}
        self._lock = threading.Lock()
        self._notified = threading.Event()
        self._is_polling = False

    async def wait_for_completion(
        self,
        session: Session,
        wait: StageWait,
        timeout: float,
        on_progress: Callable[[int], None] | None,
    ) -> None:
        """Return when `wait` is complete, or after `timeout` seconds."""
        if not wait.unfinished:
            return
        future: Future[None] = Future()
        with self._lock:
            if not self._is_polling:
                threading.Thread(
                    target=self._run_poll_loop, args=[session], name="efface-poller", daemon=True
                ).start()
                self._is_polling = True
            self._waits[future] = wait
        self._notified.set()
        completion = asyncio.wrap_future(future)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                    while on_progress and not completion.done():
                        on_progress(len(wait.unfinished))
                        await asyncio.wait([completion], timeout=POLL_SECONDS)
                    await completion
        finally:
            completion.cancel()
            with self._lock:
                del self._waits[future]

    def _run_poll_loop(self, session: Session) -> None:
        unsubscribe = session.listener.subscribe(lambda: self._notified.set())
        while waits := self._get_pending_waits():
            try:
                # The forgets are committed, so an outage only delays them.
                with suppress(Unavailable):
                    self._poll_waits(session, waits)
            except Exception as error:
                for future in waits:
                    with suppress(InvalidStateError):
                        future.set_exception(error)
            self._notified.wait(POLL_SECONDS)
        unsubscribe()

    def _get_pending_waits(self) -> dict[Future[None], StageWait]:
        with self._lock:
            self._notified.clear()
            waits = {future: wait for future, wait in self._waits.items() if not future.done()}
            self._is_polling = bool(waits)
            return waits

    @staticmethod
    def _poll_waits(session: Session, waits: dict[Future[None], StageWait]) -> None:
        """Resolve the complete `waits`. One query excludes all whose first request is unerased."""
        positions = {future: wait.unfinished[0] for future, wait in waits.items()}
        unerased = set(
            erasures.find_unfinished(session.database, [*positions.values()], scrubbed=False)
        )
        for future, wait in waits.items():
            if positions[future] not in unerased and wait.is_complete():
                with suppress(InvalidStateError):  # Its caller has just timed out or cancelled.
                    future.set_result(None)


class Executors:
    """Their threads total the size of a session's connection pool, so none starves another."""

    def __init__(self) -> None:
        self.general = ThreadPoolExecutor(9, "efface")
        self.erasures = ThreadPoolExecutor(3, "efface-erasures")
        self.batches = ThreadPoolExecutor(2, "efface-batches")
        self.audits = ThreadPoolExecutor(1, "efface-audits")
        self.poller = WaitPoller()
        self.inline_wait_lock = threading.Lock()


_executors: WeakKeyDictionary[Session, ProcessLocal[Executors]] = WeakKeyDictionary()


def get_executors(session: Session) -> Executors:
    """Return this process's executors for `session`. Their threads end when it is collected."""
    executors = _executors.get(session) or _executors.setdefault(session, ProcessLocal(Executors))
    return executors.get()
