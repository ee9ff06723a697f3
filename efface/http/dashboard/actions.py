"""Running a form's action exactly once, however often the browser sends it."""

import asyncio
import time
from collections.abc import Callable

from fastapi import HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from efface.http.dashboard.forms import get_form_text
from efface.http.dashboard.pages import make_redirect
from efface.http.idempotency import Idempotency
from efface.http.state import Caller
from efface_registry.errors import InvalidInput, Unavailable, WriteConflict

_DUPLICATE_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.1


async def run_action(
    request: Request, form: FormData, action: Callable[[], str], *, is_bulk: bool = False
) -> Response:
    """Run `action` once for the form's `nonce`, and redirect to the path that it returns.

    A duplicate, sent to any process, waits for the first call and gets the same redirect. The path
    is stored, so it must hold no personal data.
    """
    caller: Caller = request.state.caller
    nonce = get_form_text(form, "nonce")
    key = f"dashboard {caller.grant.actor} {nonce}" if nonce else None
    fields = repr([item for item in form.multi_items() if isinstance(item[1], str)])
    deadline, has_started = time.monotonic() + _DUPLICATE_TIMEOUT_SECONDS, False

    async def start_action() -> str:
        nonlocal has_started
        has_started = True
        return await (caller.service.run_bulk if is_bulk else run_in_threadpool)(action)

    while True:
        try:
            return make_redirect(
                await Idempotency(request, Response(), key).run_once(start_action, fields)
            )
        except HTTPException:
            if has_started:
                raise
            raise InvalidInput(
                "This form was already sent with other values, and those took effect"
            ) from None
        except WriteConflict:
            if has_started:
                raise
            if time.monotonic() > deadline:
                raise Unavailable("This action is still running") from None
        await asyncio.sleep(_POLL_SECONDS)


def require_confirmation(form: FormData, message: str) -> None:
    """Raise InvalidInput with `message` unless the form's `understood` box is checked."""
    if not get_form_text(form, "understood"):
        raise InvalidInput(message)
