"""The list of requests, each one's timeline, and the legal clocks that are running."""

import uuid
from contextlib import suppress
from typing import Any, Literal

from fastapi import Request, Response

from efface.certificates import is_finished
from efface.http.api.documents import download_certificate_pdf
from efface.http.api.erasures import Before
from efface.http.dashboard.forms import create_csrf_router
from efface.http.dashboard.pages import (
    PAGE_SIZE,
    get_actor_names,
    make_download,
    make_redirect,
    render_page,
)
from efface.http.quotas import LARGE_RESPONSE_BYTES
from efface.http.state import Eraser, Viewer
from efface.scrub_limits import describe_limits, fetch_limit_claims
from efface_registry.errors import MemoryNotFound
from efface_registry.models import Reason, RequestKind, RequestStatus
from efface_registry.repositories import activity, holds
from efface_registry.repositories.status import read_tenant_status

_MAX_DUE_ROWS = 200
_MAX_MISSED_ROWS = 20
_MAX_BATCHES = 5

router = create_csrf_router()


@router.get("/requests")
def list_requests(
    request: Request,
    caller: Viewer,
    case: str = "",
    status: RequestStatus | Literal[""] = "",
    reason: Reason | Literal[""] = "",
    kind: RequestKind | Literal[""] = "",
    missed: Literal["True", ""] = "",
    before: Before = None,
) -> Response:
    case = case.strip()
    with suppress(ValueError, MemoryNotFound):  # A case reference can be a UUID too.
        return make_redirect(f"/requests/{caller.client.receipt(str(uuid.UUID(case))).id}")
    database, tenant = caller.database, caller.tenant
    filters: dict[str, Any] = {"status": status, "reason": reason, "kind": kind}
    filters["missed"] = bool(missed)
    filters = {name: value for name, value in filters.items() if value}
    page = activity.find_requests(
        database, tenant, search=case or None, before=before, limit=PAGE_SIZE, **filters
    )
    return render_page(
        request,
        "requests",
        page=page,
        filters=filters | {"case": case} if case else filters,
        before=before,
        batch_ids=activity.search_batch_ids(database, tenant, case, _MAX_BATCHES) if case else [],
    )


@router.get("/requests/{id}")
def show_request(request: Request, caller: Viewer, id: str) -> Response:
    receipt, clock = caller.client.receipt(id), caller.client.clock(id)
    limits = describe_limits(fetch_limit_claims(caller.client.session, receipt))
    return render_page(
        request,
        "request",
        receipt=receipt,
        clock=clock,
        finished=is_finished(receipt),
        limits=limits,
        cases=caller.client.list_cases(id),
        holds=holds.find_request_holds(caller.database, receipt.position) if receipt.held else [],
        actor_names=get_actor_names(caller),
    )


@router.post("/requests/{id}/extend")
def extend_deadline(caller: Eraser, id: str) -> Response:
    caller.client.extend(id)
    return make_redirect(f"/requests/{uuid.UUID(id.strip())}")


@router.get("/due")
def list_due_requests(request: Request, caller: Viewer) -> Response:
    client = caller.client
    deadlines = read_tenant_status(caller.database, caller.tenant, allows_cache=True).deadlines
    missed = []
    if deadlines.missed > deadlines.overdue:
        missed = client.find_requests(missed=True, limit=_MAX_MISSED_ROWS).items
    return render_page(
        request,
        "due",
        deadlines=deadlines,
        due=client.due(_MAX_DUE_ROWS),
        limit=_MAX_DUE_ROWS,
        erased_late=[(item, client.clock(item.id)) for item in missed if item.erased_at],
    )


@router.get("/requests/{id}/certificate")
@router.get("/batches/{id}/certificate")
async def download_certificate(caller: Viewer, id: str) -> Response:
    await caller.exchange.reserve_response(LARGE_RESPONSE_BYTES)
    certificate = await caller.service.run_bulk(caller.client.certificate, id)
    return make_download(certificate, f"efface-{uuid.UUID(id.strip())}.jws", "application/jose")


router.add_api_route("/requests/{id}/certificate.pdf", download_certificate_pdf)
router.add_api_route("/batches/{id}/certificate.pdf", download_certificate_pdf)


@router.get("/public-key")
def download_public_key(caller: Viewer) -> Response:
    return make_download(
        caller.client.public_key(), "efface-public-key.pem", "application/x-pem-file"
    )
