"""Waiting for requests to be erased or scrubbed."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from efface.client.session import Session
from efface_registry.db.connection_timeout import time_limit
from efface_registry.db.notifications import POLL_SECONDS
from efface_registry.errors import CascadeIncomplete, InvalidInput, Unavailable
from efface_registry.models import STAGES, Receipt, Stage, StoreAnswer
from efface_registry.repositories import erasures, scrubs

_PAGE_SIZE = 2000


def check_stage(wait: object) -> Stage:
    for stage in STAGES:
        if wait == stage:
            return stage
    raise InvalidInput("wait must be fenced, erased or scrubbed")


class StageWait:
    """The state of a wait for the requests at `positions` to reach `stage`."""

    def __init__(self, session: Session, positions: Iterable[int], stage: Stage) -> None:
        self._session = session
        self._stage = stage
        self._to_erase = [] if stage == "fenced" else sorted(set(positions))
        self._to_scrub = self._to_erase if stage == "scrubbed" else []
        self._has_requested_scrub = False

    @property
    def unfinished(self) -> list[int]:
        return self._to_erase or self._to_scrub

    @property
    def awaited_stage(self) -> Stage:
        """The stage that the `unfinished` requests have not reached."""
        return "erased" if self._to_erase else self._stage

    def is_complete(self) -> bool:
        """Return whether every request has reached the stage, is held, or is stalled."""
        self._to_erase = self._filter_unfinished(self._to_erase, scrubbed=False)
        if self._to_erase:
            return False
        self._to_scrub = self._filter_unfinished(self._to_scrub, scrubbed=True)
        if not self._to_scrub:
            return True
        if not self._has_requested_scrub:
            # The first waiter opens one scrub epoch for all erased requests.
            self._session.notifier.notify_workers(
                scrubs.open_scrub_epoch(self._session.database, force=False)
            )
            self._has_requested_scrub = True
        return erasures.are_stalled(self._session.database, self._to_scrub[:_PAGE_SIZE])

    def _filter_unfinished(self, positions: list[int], *, scrubbed: bool) -> list[int]:
        """Requests finish roughly in order, so pages after an unfinished one are not checked."""
        for start in range(0, len(positions), _PAGE_SIZE):
            page, rest = positions[start : start + _PAGE_SIZE], positions[start + _PAGE_SIZE :]
            if unfinished := erasures.find_unfinished(
                self._session.database, page, scrubbed=scrubbed
            ):
                return [*unfinished, *rest]
        return []

    def wait_for_completion(
        self, timeout: float, on_progress: Callable[[int], None] | None = None
    ) -> None:
        """Poll until complete, or for `timeout` seconds. `on_progress` gets the pending count."""
        if not self.unfinished:
            return
        deadline = time.monotonic() + timeout
        notified = threading.Event()
        unsubscribe = self._session.listener.subscribe(notified.set)
        try:
            while True:
                notified.clear()
                # The forget is committed, so an outage only delays it.
                with suppress(Unavailable), time_limit(deadline - time.monotonic()):
                    if self.is_complete():
                        return
                if on_progress:
                    on_progress(len(self.unfinished))
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    return
                notified.wait(min(remaining_seconds, POLL_SECONDS))
        finally:
            unsubscribe()


def is_reached_or_held(receipt: Receipt, stage: Stage) -> bool:
    """Return whether `receipt` has reached `stage` or is held. A hold is never awaited."""
    return receipt.has_reached(stage) or receipt.status == "held"


def _describe_delay(ack: StoreAnswer) -> str:
    if not ack.error:
        return f"{ack.instance} has not answered"
    if ack.error.startswith("it waits "):
        return ack.instance + ack.error.removeprefix("it")
    return f"{ack.instance} has failed: {ack.error}"


def require_stage(receipt: Receipt, stage: Stage) -> Receipt:
    """Return `receipt` if it is at `stage` or held, or raise CascadeIncomplete with the cause."""
    if is_reached_or_held(receipt, stage):
        return receipt
    pending_acks = [_describe_delay(ack) for ack in receipt.stores if ack.outcome == "pending"]
    cause = "; ".join(
        pending_acks
        or receipt.residue
        or ["the scrub has not finished (`efface status` shows each worker)"]
    )
    unpurged_stores = [
        ack.store for ack in receipt.stores if ack.is_connected and ack.outcome == "pending"
    ]
    readability = (
        f"Efface's own records are unreadable, but entries in {', '.join(unpurged_stores)} are not"
        if unpurged_stores
        else "Its data is unreadable"
    )
    raise CascadeIncomplete(
        f"Request {receipt.id} is {receipt.status}, not yet {stage}: {cause}. "
        f"{readability}, and the work goes on",
        receipt,
    )
