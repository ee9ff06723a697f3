"""Webhook callbacks for waiting and finished jobs. Pending callbacks are stored in Postgres."""

from functools import cache
from typing import Any

from efface_registry.models import WAITING_STATUSES, BatchSummary
from efface_registry.repositories import batches, scheduling
from efface_stores.webhooks import Webhook, WebhookError
from efface_workers.runtime.context import Context


@cache
def get_callback_endpoint(url: str, secret: str | None) -> Webhook:
    """One for each process, so that a 410 or a Retry-After applies to every callback."""
    return Webhook(url, secret or "")


def send_callbacks(context: Context) -> None:
    settings, database = context.settings, context.database
    while settings.callback_url and (number := scheduling.claim_callback(database)) is not None:
        summary = batches.get_summary(database, number)
        is_finished = summary.finished_at is not None
        try:
            if is_finished or summary.status in WAITING_STATUSES:  # Else the notice is outdated.
                endpoint = get_callback_endpoint(settings.callback_url, settings.callback_secret)
                endpoint.send(*_build_event(summary))
        except WebhookError as error:
            retry_seconds = error.retry_after_seconds
            scheduling.record_callback(database, number, is_finished, str(error), retry_seconds)
        else:
            scheduling.record_callback(database, number, is_finished)


def _build_event(summary: BatchSummary) -> tuple[str, dict[str, Any]]:
    """Return the `webhook-id` and the body of the callback for `summary`."""
    has_own_type = summary.status in ("refused", "cancelled", *WAITING_STATUSES)
    return summary.id if summary.finished_at else f"{summary.id}_{summary.status}", {
        "type": f"erasure.{summary.status if has_own_type else 'finished'}",
        "timestamp": summary.finished_at or summary.submitted_at,
        "data": summary,
    }
