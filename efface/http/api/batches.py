"""Forgetting many people in one call."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from efface.batch_results import iter_results_csv
from efface.client.asynchronous import AsyncBatch
from efface.client.batches import Batch, BatchPreview
from efface.http.api.erasures import (
    CERTIFICATE_RESPONSES,
    Case,
    Erasure,
    IdType,
    Limit,
    get_certificate,
)
from efface.http.api.strict import (
    FAIL_FAST,
    Body,
    Stage,
    Timeout,
    create_strict_router,
    make_example_config,
)
from efface.http.idempotency import Idempotency, Idempotent
from efface.http.state import Caller, Eraser, Viewer
from efface_registry.errors import BatchIncomplete, CascadeIncomplete, InvalidInput
from efface_registry.models import WAITING_STATUSES, BatchSummary, RowOutcome, RowResult
from efface_registry.repositories import activity

MAX_IDS = 10_000
LAST_ROW = 2**31 - 1

router = create_strict_router("Batches")

_PEOPLE = {"ids": ["ana@example.com", "ben@example.com"]}
_INCOMPLETE_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"model": BatchSummary, "description": "Some requests are not at the awaited status."}
}


class People(Body):
    model_config = make_example_config(_PEOPLE)

    ids: Annotated[list[str], FAIL_FAST] = Field(
        min_length=1, max_length=MAX_IDS, description="Subject ids."
    )
    id_type: IdType = None


class DeferrableCase(Case):
    grace_period: str | float | None = Field(
        None, description="Such as `7d`, or seconds. Nothing is touched until it ends."
    )

    def get_case_fields(self) -> dict[str, Any]:
        return super().get_case_fields() | self.get_sent_fields("grace_period")


class BatchErasure(DeferrableCase, People):
    model_config = make_example_config(_PEOPLE | {"case": "DSR-2027-01"})

    include_mentions: bool = Field(False, description="Also erase the records that hold an id.")


class BatchPreviewRequest(People):
    count_mentions: bool = Field(False, description="Count what `include_mentions` would add.")


class SingleBatchErasure(DeferrableCase, Erasure):
    """Either `subject`, or `scope` and `key`, or `whole_scope`, or `whole_tenant`."""

    model_config = make_example_config({"subject": "ana@example.com", "grace_period": "7d"})


After = Annotated[int, Query(ge=0, le=LAST_ROW, description="The last page's `next`.")]
RowLimit = Annotated[int, Query(ge=1, le=1000)]


@dataclass(frozen=True)
class RowPage:
    items: list[RowOutcome]
    next: int | None


@dataclass(frozen=True)
class ResultPage:
    items: list[RowResult]
    next: int | None


def get_row_page(batch: Batch, after: int, limit: int) -> RowPage:
    return RowPage(*_read_page(batch.outcomes(after), limit))


def get_result_page(batch: Batch, after: int, limit: int) -> ResultPage:
    return ResultPage(*_read_page(batch.iter_results(after), limit))


def _read_page[R: (RowOutcome, RowResult)](
    rows: Iterator[R], limit: int
) -> tuple[list[R], int | None]:
    page = list(islice(rows, limit + 1))
    return page[:limit], page[limit - 1].row if len(page) > limit else None


async def _wait_for_batch(
    caller: Caller, batch: AsyncBatch, wait: Stage | None, timeout: float, response: Response
) -> BatchSummary:
    if wait:
        with suppress(CascadeIncomplete, BatchIncomplete):
            await caller.exchange.cancel_on_disconnect(batch.wait(wait, timeout=timeout))
    summary = await batch.summary()
    if summary.refusal:  # It has no requests, so all of them would count as erased.
        raise InvalidInput(f"This job was refused, and erased nothing: {summary.refusal}")
    counts_by_stage = {
        "fenced": summary.requests - summary.queued - summary.cancelled,
        "erased": summary.erased + summary.scrubbed,
        "scrubbed": summary.scrubbed,
    }
    if counts_by_stage[wait or "erased"] < summary.requests:
        response.status_code = 202
    return summary


@router.post("/batches", responses=_INCOMPLETE_RESPONSES)
async def forget_subjects(
    caller: Eraser, body: BatchErasure, idempotency: Idempotent, response: Response
) -> BatchSummary:
    """Forget many people. Every id is checked before any is forgotten.

    A batch that is `scheduled` or `awaiting_approval` returns 202 at once.
    """

    async def submit_batch() -> str:
        return (
            await caller.async_client.forget_subjects(
                body.ids,
                wait="fenced",
                include_mentions=body.include_mentions,
                id_type=body.id_type,
                **body.get_case_fields(),
            )
        ).id

    batch_id = await idempotency.run_once(submit_batch)
    return await _follow_new_batch(caller, batch_id, body, idempotency, response)


@router.post("/batches/single", responses=_INCOMPLETE_RESPONSES)
async def submit_forget(
    caller: Eraser, body: SingleBatchErasure, idempotency: Idempotent, response: Response
) -> BatchSummary:
    """Forget one target as a batch, which can have a grace period or await approval."""
    target: dict[str, Any] = (
        {"whole_tenant": True} if body.is_tenant_of(caller) else body.get_selector()
    )

    target |= body.get_sent_fields("include_mentions", "terms")

    async def submit_batch() -> str:
        return (await caller.async_client.submit_forget(**target, **body.get_case_fields())).id

    batch_id = await idempotency.run_once(submit_batch)
    return await _follow_new_batch(caller, batch_id, body, idempotency, response)


async def _follow_new_batch(
    caller: Caller, batch_id: str, body: Case, idempotency: Idempotency, response: Response
) -> BatchSummary:
    batch = await caller.async_client.batch(batch_id)
    if idempotency.is_retry:
        await idempotency.require_not_reinstated([receipt.position async for receipt in batch])
    response.headers["Location"] = f"/v1/batches/{batch.id}"
    if (summary := await batch.summary()).status in WAITING_STATUSES:
        response.status_code = 202
        return summary
    return await _wait_for_batch(caller, batch, body.wait, body.timeout, response)


@router.post("/batches/{id}/cancel")
async def cancel_batch(caller: Eraser, id: str) -> BatchSummary:
    """Stop every row that is not fenced yet. `cancelled` counts them. It is idempotent."""
    return await caller.async_client.cancel_batch(id)


@router.post("/batches/{id}/approve")
async def approve_batch(caller: Eraser, id: str) -> BatchSummary:
    """Approve a batch that another actor submitted. Any grace period still applies."""
    return await caller.async_client.approve_batch(id)


@router.post("/batches/{id}/start")
async def start_batch(caller: Eraser, id: str) -> BatchSummary:
    """End a batch's grace period now. One that awaits approval still does."""
    return await caller.async_client.start_batch(id)


@router.post("/batches/preview")
async def preview_batch(caller: Eraser, body: BatchPreviewRequest) -> BatchPreview:
    """What a batch would erase. Rows count from 1. Nothing changes."""
    return await caller.async_client.preview_batch(
        body.ids, count_mentions=body.count_mentions, id_type=body.id_type
    )


@router.get("/batches")
def list_batches(
    caller: Viewer,
    before: Annotated[str | None, Query(description="The last page's `next`.")] = None,
    limit: Limit = 20,
) -> activity.BatchPage:
    """This tenant's batches, newest first."""
    return activity.find_batches(caller.database, caller.tenant, before, limit)


@router.get("/batches/{id}", responses=_INCOMPLETE_RESPONSES, name="batch")
async def get_batch(
    caller: Viewer, id: str, response: Response, wait: Stage | None = None, timeout: Timeout = 60
) -> BatchSummary:
    """A batch's status. Without `wait` it returns at once: 200 if all is erased, else 202."""
    return await _wait_for_batch(
        caller, await caller.async_client.batch(id), wait, timeout, response
    )


@router.get("/batches/{id}/rows", name="batch_rows")
async def list_batch_rows(
    caller: Viewer, id: str, after: After = 0, limit: RowLimit = 100
) -> RowPage:
    """The outcome of each request, in the order of the list or the file."""
    batch = await caller.async_client.batch(id)
    return await caller.service.run_bulk(get_row_page, batch.blocking, after, limit)


@router.get("/batches/{id}/results")
async def list_batch_results(
    caller: Viewer, id: str, after: After = 0, limit: RowLimit = 100
) -> ResultPage:
    """The ticket id, result and receipt of every row, including those that were not requests."""
    batch = await caller.async_client.batch(id)
    return await caller.service.run_bulk(get_result_page, batch.blocking, after, limit)


@router.get(
    "/batches/{id}/results.csv",
    response_class=Response,
    responses={200: {"content": {"text/csv": {"schema": {"type": "string"}}}}},
)
async def download_batch_results(caller: Viewer, id: str) -> Response:
    """All of the results, as CSV that is safe to open in a spreadsheet."""
    batch = await caller.async_client.batch(id)
    chunks = iter_results_csv(batch.blocking.iter_results())

    async def stream_chunks() -> AsyncIterator[str]:
        while chunk := await caller.service.run_bulk(lambda: next(chunks, "")):
            yield chunk

    disposition = f'attachment; filename="results-{batch.id}.csv"'
    return StreamingResponse(
        stream_chunks(), media_type="text/csv", headers={"Content-Disposition": disposition}
    )


router.add_api_route(
    "/batches/{id}/certificate",
    get_certificate,
    name="batch_certificate",
    description="One compact JWS for the whole batch. 409 until it is finished.",
    response_class=Response,
    responses=CERTIFICATE_RESPONSES,
)
