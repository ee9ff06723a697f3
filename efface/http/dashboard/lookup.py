"""Look up, and the actions on its result. Ids arrive by POST, and are never echoed."""

from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import Request, Response
from starlette.datastructures import FormData

from efface.client.exports import ExportStream
from efface.http.dashboard.actions import require_confirmation, run_action
from efface.http.dashboard.delays import DELAYS, parse_delay
from efface.http.dashboard.forms import Form, create_csrf_router, get_form_text, get_optional_text
from efface.http.dashboard.pages import render_page, stream_download
from efface.http.dashboard.targets import (
    LookupTarget,
    encrypt_target,
    list_id_types,
    parse_target,
    read_target,
)
from efface.http.state import Admin, Caller, Eraser, Viewer
from efface_registry.errors import InvalidInput
from efface_registry.models import Receipt
from efface_registry.repositories import holds, pending_rows

_MAX_LISTED_MENTIONS = 50

router = create_csrf_router()


@router.get("/lookup")
def show_lookup_form(
    request: Request, caller: Viewer, done: Literal["linked", "reinstated"] | None = None
) -> Response:
    return render_page(request, "lookup", id_types=list_id_types(caller), done=done)


@router.post("/lookup")
async def look_up_target(request: Request, caller: Viewer, form: Form) -> Response:
    return await caller.service.run_bulk(_render_lookup, request, caller, form)


def _render_lookup(request: Request, caller: Caller, form: FormData) -> Response:
    client, target, id_types = caller.client, parse_target(form), list_id_types(caller)
    try:
        result: dict[str, Any] = {"forgotten": client.lookup(**target.selector), "preview": None}
        result["pending_batches"] = _find_pending_batches(caller, target)
        if caller.grant.allows("eraser"):
            result |= _preview_target(caller, target, bool(get_form_text(form, "list_mentions")))
    except InvalidInput as error:
        return render_page(request, "lookup", 422, id_types=id_types, error=error)
    return render_page(request, "lookup", id_types=id_types, **result)


def _find_pending_batches(caller: Caller, target: LookupTarget) -> list[pending_rows.PendingBatch]:
    resolved = caller.client._resolve_target(
        target.subject, target.scope, target.key, target.id_type
    )
    digests = [resolved.digest, *resolved.covering_digests]
    return pending_rows.find_pending_batches(caller.database, caller.tenant, digests)


def _preview_target(caller: Caller, target: LookupTarget, lists_mentions: bool) -> dict[str, Any]:
    client, mentions, mention_error, subject_holds = caller.client, None, None, []
    preview = client.preview(**target.selector)
    if target.subject is not None:
        limit = _MAX_LISTED_MENTIONS if lists_mentions and caller.grant.allows("admin") else 0
        try:
            mentions = client.find_mentions(
                target.subject, target.terms, limit=limit, id_type=target.id_type
            )
        except InvalidInput as error:  # The person can still be erased without their mentions.
            mention_error = error
        if preview.on_hold:
            digest = client._resolve_subject_target(target.subject, target.id_type).digest
            subject_holds = holds.find_subject_holds(caller.database, digest)
    return {
        "preview": preview,
        "mentions": mentions,
        "mention_error": mention_error,
        "has_terms": bool(target.terms),
        "holds": subject_holds,
        "is_person": target.subject is not None,
        "target": encrypt_target(caller, target),
        "needs_approval": client.is_approval_required(),
        "delays": DELAYS,
        "today": datetime.now(UTC).date(),
    }


@router.post("/lookup/erase")
async def erase_target(request: Request, caller: Eraser, form: Form) -> Response:
    client, target, delay = caller.client, read_target(caller, form), parse_delay(form, 0)
    require_confirmation(form, "Nothing was erased: check the box to confirm")
    received = get_optional_text(form, "received")
    options: dict[str, Any] = {
        "case": get_optional_text(form, "case"),
        "received": received,
        "law": received and get_optional_text(form, "law"),
    }
    includes_mentions = bool(get_form_text(form, "include_mentions"))
    if includes_mentions:
        target.require_subject()
        options |= {"include_mentions": True, "terms": target.terms}

    def erase() -> str:
        if delay or client.is_approval_required():
            batch = client.submit_forget(**target.selector, grace_period=delay, **options)
            return f"/batches/{batch.id}"
        return f"/requests/{_forget_now(caller, target, options).id}"

    return await run_action(request, form, erase, is_bulk=includes_mentions)


def _forget_now(caller: Caller, target: LookupTarget, options: dict[str, Any]) -> Receipt:
    client, options = caller.client, options | {"wait": "fenced"}
    if target.subject is not None:
        return client.forget_subject(target.subject, id_type=target.id_type, **options)
    assert target.scope is not None  # A target is encrypted only after its preview.
    if target.key is None:
        return client.forget_scope(target.scope, **options)
    return client.forget(target.scope, target.key, **options)


@router.post("/lookup/export")
async def export_subject(caller: Admin, form: Form) -> Response:
    target = read_target(caller, form)
    subject = target.require_subject()
    return await stream_download(
        caller,
        lambda: ExportStream(caller.client, subject, target.id_type).iter_json(pretty=True),
        "efface-export.json",
        "application/json",
    )


@router.post("/lookup/link")
async def link_subjects(request: Request, caller: Admin, form: Form) -> Response:
    target = read_target(caller, form)

    def link() -> str:
        receipt = caller.client.link(
            target.require_subject(),
            get_form_text(form, "alias"),
            confirm=bool(get_form_text(form, "understood")),
            wait="fenced",
            id_type=target.id_type,
            alias_id_type=get_optional_text(form, "alias_id_type"),
        )
        return f"/requests/{receipt.id}" if receipt else "/lookup?done=linked"

    return await run_action(request, form, link)


@router.post("/lookup/reinstate")
async def reinstate_target(request: Request, caller: Admin, form: Form) -> Response:
    target = read_target(caller, form)

    def reinstate() -> str:
        caller.client.reinstate(**target.selector, reason=get_form_text(form, "reason").strip())
        return "/lookup?done=reinstated"

    return await run_action(request, form, reinstate)
