"""Template rendering. All values are HTML-escaped."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from efface.http.dashboard import formatting, messages
from efface.http.dashboard.forms import make_csrf_token
from efface.http.quotas import LARGE_RESPONSE_BYTES
from efface.http.state import Caller
from efface_registry.repositories import tokens

PAGE_SIZE = 50


def build_url(path: str, **query: object) -> str:
    parameters = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(parameters)}" if parameters else path


_templates = Environment(
    loader=PackageLoader("efface.http.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "number": formatting.format_number,
    "count": formatting.format_count,
    "duration": formatting.format_duration,
    "age": formatting.format_age,
    "date": formatting.format_date,
    "timestamp": formatting.format_timestamp,
    "translate": messages.translate_message,
    "split_remedy": messages.split_remedy,
}
_templates.globals |= {
    "build_url": build_url,
    "formatting": formatting,
    "make_nonce": secrets.token_hex,
}


def render_page(
    request: Request, template: str, status: int = 200, /, **values: object
) -> Response:
    caller = request.state.caller
    html = _templates.get_template(f"{template}.html").render(
        values,
        grant=caller and caller.grant,
        csrf=make_csrf_token(caller) if caller else "",
        session_id=caller.service.sign("session id", caller.session_secret or "") if caller else "",
        section=request.url.path.split("/")[1],
    )
    return HTMLResponse(html, status)


def get_actor_names(caller: Caller) -> dict[str, str]:
    """Return a display name for each of the tenant's tokens, by id."""
    return {
        token.id: token.name or f"Unnamed {token.role} token"
        for token in tokens.list_tokens(caller.database, caller.tenant)
    }


def make_redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def make_download(content: str, name: str, media_type: str) -> Response:
    return Response(content, headers=_make_download_headers(name), media_type=media_type)


async def stream_download(
    caller: Caller, open_chunks: Callable[[], Iterator[str]], name: str, media_type: str
) -> Response:
    """Stream the result of `open_chunks`. An error up to the first chunk gets an error page."""
    await caller.exchange.reserve_response(LARGE_RESPONSE_BYTES)
    run_bulk = caller.service.run_bulk
    chunks = await run_bulk(open_chunks)

    def read_chunk() -> str | None:
        return next(chunks, None)

    async def iter_chunks(chunk: str | None) -> AsyncIterator[str]:
        while chunk is not None:
            yield chunk
            chunk = await run_bulk(read_chunk)

    return StreamingResponse(
        iter_chunks(await run_bulk(read_chunk)),
        headers=_make_download_headers(name),
        media_type=media_type,
    )


def _make_download_headers(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}
