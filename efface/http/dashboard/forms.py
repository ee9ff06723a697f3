"""Form parsing, in memory and with CSRF protection."""

import hmac
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, HTTPException, Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from efface.http.authentication import MAX_UPLOAD_BYTES
from efface.http.state import Caller


class _InMemoryParser(MultiPartParser):
    # Past this size Starlette moves a file to disk, where it would never be erased.
    spool_max_size = MAX_UPLOAD_BYTES + 1


def make_csrf_token(caller: Caller) -> str:
    return caller.service.sign("csrf", caller.session_secret or "")


def is_equal_secret(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode())


def get_form_text(form: FormData, name: str) -> str:
    value = form.get(name)
    return value if isinstance(value, str) else ""


def get_optional_text(form: FormData, name: str) -> str | None:
    """Return the field `name` without surrounding whitespace, or None if it is blank."""
    return get_form_text(form, name).strip() or None


async def _read_form(request: Request) -> FormData:
    if request.method != "POST":
        return FormData()
    if not _is_same_origin(request):
        raise HTTPException(403, "This form was sent from another site, so nothing was done")
    form = await _parse_form(request)
    caller: Caller | None = request.state.caller
    # A browser adds a cookie by itself, but never a bearer token.
    if (
        caller
        and caller.session_secret
        and not is_equal_secret(get_form_text(form, "csrf"), make_csrf_token(caller))
    ):
        raise HTTPException(403, "This form is not from this session. Load the page again")
    return form


def _is_same_origin(request: Request) -> bool:
    """Another port of this host is the same site, so the cookie's SameSite is not enough."""
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    # Over plain HTTP, other than on loopback, a browser sends only the origin.
    if (origin := request.headers.get("origin")) is None:
        return True
    public_host = urlsplit(request.app.state.service.session.settings.service_url or "").netloc
    return origin.partition("://")[2] in {request.headers.get("host"), public_host} - {""}


async def _parse_form(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await request.form(max_files=0)
    try:
        return await _InMemoryParser(request.headers, request.stream(), max_files=1).parse()
    except MultiPartException:
        raise HTTPException(400, "The form cannot be read") from None


Form = Annotated[FormData, Depends(_read_form)]


def create_csrf_router() -> APIRouter:
    """Return a router that checks every POST for CSRF, even if the route takes no form."""
    return APIRouter(dependencies=[Depends(_read_form)], include_in_schema=False)
