"""The batch list, each batch's results, and starting, approving or cancelling it."""

from dataclasses import replace
from typing import Annotated

from fastapi import Query, Request, Response

from efface.batch_results import iter_results_csv
from efface.http.api.batches import LAST_ROW, get_result_page
from efface.http.dashboard.forms import create_csrf_router
from efface.http.dashboard.messages import translate_message
from efface.http.dashboard.pages import (
    PAGE_SIZE,
    build_url,
    get_actor_names,
    make_redirect,
    render_page,
    stream_download,
)
from efface.http.state import Eraser, Viewer
from efface.scrub_limits import describe_limits, fetch_limit_claims
from efface_registry.repositories import activity, pending_rows

_BATCH_PAGE_SIZE = 15

router = create_csrf_router()


@router.get("/batches")
def list_batches(request: Request, caller: Viewer, before: str | None = None) -> Response:
    page = activity.find_batches(caller.database, caller.tenant, before, _BATCH_PAGE_SIZE)
    return render_page(request, "batches", page=page, before=before)


@router.get("/batches/{id}")
def show_batch(
    request: Request,
    caller: Viewer,
    id: str,
    after: Annotated[int, Query(ge=0, le=LAST_ROW)] = 0,
    too_late: bool = False,
) -> Response:
    batch = caller.client.batch(id)
    summary = batch.summary()
    is_waiting = summary.status in ("scheduled", "awaiting_approval")
    return render_page(
        request,
        "batch",
        is_waiting=is_waiting,
        pending=is_waiting and pending_rows.preview_pending_rows(caller.database, batch.id),
        batch=summary,
        rows=get_result_page(batch, after, PAGE_SIZE),
        after=after,
        is_too_late=too_late and not summary.cancelled and not summary.queued,
        limits=describe_limits(fetch_limit_claims(caller.client.session, summary)),
        actor_names=get_actor_names(caller),
    )


@router.get("/batches/{id}/results.csv")
async def download_results(caller: Viewer, id: str) -> Response:
    batch = (await caller.async_client.batch(id)).blocking
    return await stream_download(
        caller,
        lambda: iter_results_csv(
            replace(row, detail=translate_message(row.detail)) if row.detail else row
            for row in batch.iter_results()
        ),
        f"efface-results-{batch.id}.csv",
        "text/csv",
    )


# The next three actions are idempotent, so they need no nonce.


@router.post("/batches/{id}/cancel")
def cancel_batch(caller: Eraser, id: str) -> Response:
    summary = caller.client.cancel_batch(id)
    return make_redirect(build_url(f"/batches/{summary.id}", too_late=not summary.cancelled))


@router.post("/batches/{id}/start")
def start_batch(caller: Eraser, id: str) -> Response:
    return make_redirect(f"/batches/{caller.client.start_batch(id).id}")


@router.post("/batches/{id}/approve")
def approve_batch(caller: Eraser, id: str) -> Response:
    return make_redirect(f"/batches/{caller.client.approve_batch(id).id}")
