"""Readable certificates, and reports of a period."""

import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Query, Response
from fastapi.responses import StreamingResponse

from efface.client.documents import ReportFormat
from efface.documents.period import parse_period
from efface.http.api.strict import create_strict_router
from efface.http.quotas import LARGE_RESPONSE_BYTES
from efface.http.state import Caller, Viewer

router = create_strict_router("Documents")

FromDate = Annotated[
    str, Query(alias="from", description="The first day, in UTC.", examples=["2027-01-01"])
]
ToDate = Annotated[
    str, Query(alias="to", description="The last day, which is included.", examples=["2027-03-31"])
]

_MEDIA_TYPES = {"csv": "text/csv", "pdf": "application/pdf"}
_REPORT_PAGE_BYTES = 4 * 2**20


def _describe_download(format: ReportFormat) -> dict[str, Any]:
    content = {_MEDIA_TYPES[format]: {"schema": {"type": "string"}}}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def _make_download_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}


@router.get("/erasures/{id}/certificate.pdf", **_describe_download("pdf"))
@router.get(
    "/batches/{id}/certificate.pdf",
    name="download_batch_certificate_pdf",
    **_describe_download("pdf"),
)
async def download_certificate_pdf(caller: Viewer, id: str) -> Response:
    """The certificate as one page in plain language, with its JWS. 409 until it is finished."""
    await caller.exchange.reserve_response(LARGE_RESPONSE_BYTES)
    pdf = await caller.service.run_bulk(caller.client.render_certificate, id)
    headers = _make_download_headers(f"certificate-{uuid.UUID(id.strip())}.pdf")
    return Response(pdf, media_type=_MEDIA_TYPES["pdf"], headers=headers)


@router.get("/report.csv", **_describe_download("csv"))
async def download_report_csv(caller: Viewer, from_date: FromDate, to_date: ToDate) -> Response:
    """Every request submitted in the period, streamed as CSV that is safe in a spreadsheet."""
    return await make_report_response(caller, from_date, to_date, "csv")


@router.get("/report.pdf", **_describe_download("pdf"))
async def download_report_pdf(caller: Viewer, from_date: FromDate, to_date: ToDate) -> Response:
    """The period's outcomes, deadlines, holds, retained data and open requests."""
    return await make_report_response(caller, from_date, to_date, "pdf")


async def make_report_response(
    caller: Caller, from_date: str, to_date: str, format: ReportFormat
) -> Response:
    """Stream the report. An error after the first chunk aborts the response."""
    period, run_bulk = parse_period(from_date, to_date), caller.service.run_bulk
    await caller.exchange.reserve_response(_REPORT_PAGE_BYTES)
    chunks = await run_bulk(caller.client.stream_report, period.from_date, period.to_date, format)

    async def read_chunk() -> bytes | None:
        while (chunk := await run_bulk(lambda: next(chunks, None))) == b"":
            pass
        return chunk

    first_chunk = await caller.exchange.cancel_on_disconnect(read_chunk())

    async def stream_chunks() -> AsyncIterator[bytes]:
        chunk = first_chunk
        while chunk:
            yield chunk
            chunk = await read_chunk()

    headers = _make_download_headers(f"report-{period.from_date}-to-{period.to_date}.{format}")
    return StreamingResponse(stream_chunks(), media_type=_MEDIA_TYPES[format], headers=headers)
