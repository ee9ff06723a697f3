"""Waiting for a batch, and describing it, on the command line."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import efface
from efface.cli import display
from efface.cli.command import INCOMPLETE, Invocation
from efface_registry.models import WAITING_STATUSES, Stage

_STAGE_LABELS = {"fenced": "Fencing", "erased": "Erasing", "scrubbed": "Scrubbing"}


def show_submitted_batch(
    invocation: Invocation, batch: efface.Batch, stage: Stage, timeout: float | None
) -> int:
    """Show `batch`, after waiting for `stage` if it has started. Returns the exit code."""
    if (summary := batch.summary()).status in WAITING_STATUSES:
        invocation.show(summary, lambda: describe_batch(summary))
        return warn_about_waiting(summary)
    is_complete = wait_for_batch(batch, stage, timeout)
    summary = batch.summary()
    invocation.show(summary, lambda: describe_batch(summary))
    return 0 if is_complete and not summary.held else INCOMPLETE


def warn_about_waiting(summary: efface.BatchSummary) -> int:
    """Say what a batch that has not started waits for, and return the exit code."""
    if summary.status == "awaiting_approval":
        next_step = f"Another actor must run `efface approve {summary.id}`"
    else:
        next_step = f"`efface start {summary.id}` ends its grace period now"
    display.warn(f"Nothing is erased yet. {next_step}, and `efface cancel {summary.id}` stops it.")
    # A script that asked for no grace period expects an erasure when the code is 0.
    return 0 if summary.starts_at else INCOMPLETE


def wait_for_batch(batch: efface.Batch, stage: Stage, timeout: float | None) -> bool:
    """Return whether `batch` reached `stage` within `timeout`. The workers continue regardless."""
    if timeout is None:
        timeout = 60 + len(batch) / 50
    try:
        with _show_stage_progress(len(batch)) as advance:
            batch.wait(stage, timeout=timeout, on_progress=advance)
    except (efface.CascadeIncomplete, efface.BatchIncomplete) as error:
        display.warn(f"{error}.")
    except KeyboardInterrupt:
        display.warn(f"Interrupted, but not cancelled: `efface cancel {batch.id}` does that.")
    else:
        return True
    display.warn(f"Follow it with `efface batch {batch.id}`.")
    return False


def describe_batch(summary: efface.BatchSummary) -> None:
    stages = ("queued", "fenced", "erased", "scrubbed", "held", "cancelled")
    display.print_fields(
        {
            "Batch": summary.id,
            "Case": summary.case,
            "Status": summary.status,
            "Because": summary.refusal,
            "Submitted by": summary.actor,
            "Grace period ends": summary.starts_at,
            "Approved by": summary.approved_by,
            "Cancelled by": summary.cancelled_by,
            "Not scrubbed": display.format_unscrubbed_stores(summary.not_scrubbed),
            "Requests": summary.requests,
            **{f"  {stage}": getattr(summary, stage) or None for stage in stages},
            "Records taken": summary.records,
            "Matched nothing": summary.matched_nothing,
            "Asked before": summary.replayed or None,
            "Reinstated since": summary.reinstated or None,
            "Not run, with new data": summary.covered_with_data or None,
            "Callback failing": summary.callback_error,
        }
    )
    display.print_table_rows(
        [(store, item) for store, items in summary.tables.items() for item in items]
    )


@contextmanager
def _show_stage_progress(total: int) -> Iterator[Callable[[Stage, int], None]]:
    """Yield a progress callback that shows one bar for each stage, in sequence."""
    with ExitStack() as exit_stack:
        bars: dict[Stage, Callable[[int], None]] = {}

        def advance(stage: Stage, completed_count: int) -> None:
            if stage not in bars:
                exit_stack.close()
                bars[stage] = exit_stack.enter_context(
                    display.show_progress(_STAGE_LABELS[stage], total)
                )
            bars[stage](completed_count)

        yield advance
