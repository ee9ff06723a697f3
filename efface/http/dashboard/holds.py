"""Legal holds. The registry has no subject's id, so a hold is known by its ledger position."""

from typing import Annotated

from fastapi import Path, Query, Request, Response

from efface.http.api.erasures import Before
from efface.http.api.people import get_hold_page
from efface.http.dashboard.actions import require_confirmation, run_action
from efface.http.dashboard.forms import Form, create_csrf_router, get_form_text
from efface.http.dashboard.pages import build_url, get_actor_names, render_page
from efface.http.dashboard.targets import list_id_types, parse_target, read_target
from efface.http.state import Admin, Viewer
from efface.messages import EMPTY_HOLD_WARNING
from efface_registry.models import MAX_POSITION
from efface_registry.repositories import holds, receipts

_HOLD_PAGE_SIZE = 20
_MAX_WAITING_REQUESTS = 3

router = create_csrf_router()


@router.get("/holds")
def list_holds(
    request: Request,
    caller: Viewer,
    before: Before = None,
    protected: Annotated[int | None, Query(ge=0)] = None,
    unresolved: bool = False,
    connected: bool = False,
    released: bool = False,
) -> Response:
    page = get_hold_page(caller, before, _HOLD_PAGE_SIZE)
    positions = [hold.position for hold in page.items]
    coverage = holds.describe_holds(caller.database, positions, _MAX_WAITING_REQUESTS)
    waiting = {(position, False) for item in coverage.values() for position in item.requests}
    return render_page(
        request,
        "holds",
        page=page,
        before=before,
        coverage=coverage,
        waiting_requests={
            receipt.position: receipt
            for receipt in receipts.fetch_receipts(caller.database, sorted(waiting))
        },
        actor_names=get_actor_names(caller),
        id_types=list_id_types(caller),
        protected_count=protected,
        is_unresolved=unresolved,
        has_connected_data=connected,
        is_released=released,
        empty_hold_warning=EMPTY_HOLD_WARNING,
    )


@router.post("/holds")
async def place_hold(request: Request, caller: Admin, form: Form) -> Response:
    target = read_target(caller, form) if "target" in form else parse_target(form)

    def place() -> str:
        reason = get_form_text(form, "reason").strip()
        hold = caller.client.hold(target.subject or "", reason=reason, id_type=target.id_type)
        return build_url(
            "/holds",
            protected=str(hold.records),
            unresolved=bool(hold.unresolved),
            connected=bool(hold.stores),
        )

    return await run_action(request, form, place)


@router.post("/holds/{position}/release")
async def release_hold(
    request: Request,
    caller: Admin,
    form: Form,
    position: Annotated[int, Path(ge=1, le=MAX_POSITION)],
) -> Response:
    require_confirmation(form, "Nothing was released: confirm that what the hold kept is erased")

    def release() -> str:
        receipt = caller.client.release_at_position(position)
        return f"/requests/{receipt.id}" if receipt else "/holds?released=True"

    return await run_action(request, form, release)
