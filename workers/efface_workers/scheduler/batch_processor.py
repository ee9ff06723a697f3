"""Fencing the requests of staged batches, in chunks. Several processes may share one batch."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from efface_registry.errors import EffaceError
from efface_registry.repositories import batch_control, clocks, ledger, scheduling, scrubs
from efface_workers.runtime.context import Context
from efface_workers.scheduler.periodic import start_periodic_thread

_BACKPRESSURE_SECONDS = 0.01
_MAX_PASS_SECONDS = 0.5
_POLL_SECONDS = 0.1

log = logging.getLogger("efface.batches")


def _process_chunk(context: Context, batch_number: int) -> tuple[int, int]:
    """Fence the next chunk, and return the batch's processed count and size."""
    processed_count, size, position = scheduling.fence_next_chunk(context.database, batch_number)
    if position is not None:
        context.try_write_journal(position)
        context.notify_stores(position)
    elif processed_count < size:
        time.sleep(_BACKPRESSURE_SECONDS)
    return processed_count, size


def process_batch(
    context: Context, batch_number: int, on_progress: Callable[[int], None] | None = None
) -> None:
    """Fence the whole batch, calling `on_progress` with the processed count after each chunk.

    It returns at once if the batch is scheduled or awaits approval.
    """
    while True:
        processed_count, size = _process_chunk(context, batch_number)
        if on_progress:
            on_progress(processed_count)
        if processed_count == size:
            break
    # Another process may have fenced the last chunk, and not yet written the journal.
    context.try_write_journal(ledger.get_head(context.database))


def control_batch(
    context: Context, batch_number: int, action: batch_control.Action, actor: str | None
) -> None:
    """Cancel, approve or start a batch, and write that to the journal."""
    position = batch_control.control_batch(context.database, batch_number, action, actor)
    context.try_write_journal(position)
    if action == "cancel":  # Destroy the keys of its plain ids now, not at the routine scrub.
        scrubs.open_scrub_epoch(context.database, force=False)


def start_threads(context: Context, stop: threading.Event) -> None:
    """Process batches and send callbacks in separate threads, so a callback delays no fence."""
    from efface_workers.scheduler.callbacks import send_callbacks

    for action in (_process_unattended_batches, send_callbacks):
        start_periodic_thread(partial(action, context), _POLL_SECONDS, stop, log)


def _process_unattended_batches(context: Context) -> None:
    """Advance the batches that no other process is advancing, and mark finished ones."""
    deadline = time.monotonic() + _MAX_PASS_SECONDS
    batch_numbers = scheduling.list_unattended_batches(context.database)
    errors: list[EffaceError] = []

    def advance_batch(batch_number: int) -> bool:
        """Process one chunk, and return whether to continue with this batch."""
        try:
            processed_count, size = _process_chunk(context, batch_number)
        except EffaceError as error:
            errors.append(error)
            return False
        return processed_count < size

    while batch_numbers and time.monotonic() < deadline:
        # Round-robin, so that a large or failing batch does not delay a small one.
        batch_numbers = list(filter(advance_batch, batch_numbers))
    has_callback_url = context.settings.callback_url is not None
    scheduling.finish_batches(context.database, schedule_callbacks=has_callback_url)
    clocks.settle_clocks(context.database)
    if errors:
        raise errors[0]
