"""The Stores page: each store's check, plan, method and audit, and reapplying forgets to it."""

from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from fastapi import Request, Response
from starlette.datastructures import FormData

from efface.client.audits import FINDINGS
from efface.http.dashboard import health
from efface.http.dashboard.actions import require_confirmation
from efface.http.dashboard.forms import Form, create_csrf_router, get_form_text, get_optional_text
from efface.http.dashboard.pages import build_url, make_redirect, render_page
from efface.http.dashboard.plan_graph import PlanGraph, build_plan_graph
from efface.http.state import Admin, Caller, Viewer
from efface_registry.errors import InvalidInput, WriteConflict
from efface_registry.repositories.status import read_tenant_status
from efface_workers.instances.store_config import load_store_config

if TYPE_CHECKING:
    from efface_stores.sql.checks import Finding

router = create_csrf_router()


class PlanView(NamedTuple):
    graph: PlanGraph
    findings: list[Finding]


@router.get("/stores")
async def show_stores(request: Request, caller: Viewer) -> Response:
    return await caller.service.run_bulk(_render_stores, request, caller)


def _render_stores(request: Request, caller: Caller) -> Response:
    status = read_tenant_status(caller.database, caller.tenant, allows_cache=True)
    connected = caller.client.list_connected_stores()
    return render_page(
        request,
        "stores",
        status=status,
        health=health,
        finding_descriptions=FINDINGS,
        built_in=[store for store in health.list_stores(status) if store.role != "connected"],
        connected=connected,
        plans={store.name: _load_plan_view(caller, store.name) for store in connected},
    )


def _load_plan_view(caller: Caller, store: str) -> PlanView | None:
    """Return None if `store` has no plan, or it cannot be read. Its check then says why."""
    from efface.plan_types import check_id_types
    from efface_stores.sql.connector import PlanConnector  # Slow to import.

    view = None
    with suppress(Exception):  # A connector's library has errors of its own.
        config = load_store_config(caller.service.session.settings, store)
        if issubclass(config.load_class(), PlanConnector):
            with closing(config.create_store()) as connector:
                view = PlanView(build_plan_graph(connector.get_plan()), [])
                view.findings.extend(check_id_types(caller.service.session.settings, config))
                view.findings.extend(connector.check_plan(normalised_ids=config.normalised_ids))
    return view


@router.post("/stores/reapply/preview")
async def preview_reapply(request: Request, caller: Admin, form: Form) -> Response:
    preview = await caller.async_client.preview_reapply(get_form_text(form, "store"))
    return render_page(request, "reapply", preview=preview)


@router.post("/stores/reapply")
async def reapply_forgets(caller: Admin, form: Form) -> Response:
    """A duplicate erases nobody twice, and its case leads to the first call's requests."""
    require_confirmation(form, "Nothing was erased: check the box to confirm")
    if not (case := get_optional_text(form, "case")):
        raise InvalidInput("Give a case, by which the new requests can be found")
    includes_unverified = bool(get_form_text(form, "include_unverified"))
    max_people = _parse_count(form, "people")
    if includes_unverified:
        max_people += _parse_count(form, "unverified")
    try:
        await caller.async_client.reapply(
            get_form_text(form, "store"),
            include_unverified=includes_unverified,
            max_people=max_people,
            case=case,
            wait="fenced",
        )
    except WriteConflict:
        raise WriteConflict(
            "Nothing was erased: the store now holds more forgotten people. Search it again"
        ) from None
    return make_redirect(build_url("/requests", case=case))


def _parse_count(form: FormData, name: str) -> int:
    text = get_form_text(form, name)
    if not (text.isascii() and text.isdigit() and len(text) < 12):
        raise InvalidInput("Nothing was erased: search the store first")
    return int(text)
