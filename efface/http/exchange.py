"""One request and its response, with bounds on their time and memory."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from efface.http.quotas import MAX_JSON_VALUES, Quota, Quotas, count_json_values

BODY_TIMEOUT_SECONDS = 10.0
MIN_BODY_BYTES_PER_SECOND = 16 * 2**10
UNMETERED_BODY_BYTES = 64 * 2**10
"""A body up to this size needs no quota, so a token's large calls never delay its small ones."""

_UNMETERED_JSON_VALUES = 2000
_WRITE_BYTES = 64 * 2**10
_CLOSE = {"Connection": "close"}


class Exchange(ExitStack):
    """Wraps ASGI's `receive` and `send`. Exiting it releases the quotas that the call acquired."""

    def __init__(self, receive: Receive, send: Send, quotas: Quotas) -> None:
        super().__init__()
        self._receive = receive
        self._send = send
        self._quotas = quotas
        self.token = ""
        self._max_bytes = 0
        self._declared_bytes = 0
        self._received_bytes = 0
        self._body_complete = False
        self._body_reserved = False
        self._remaining_seconds = BODY_TIMEOUT_SECONDS
        self._response_quota = self.enter_context(ExitStack())

    def limit_body(self, max_bytes: int, declared_bytes: int) -> None:
        """`declared_bytes` is the Content-Length, or 0 if there is none."""
        self._max_bytes, self._declared_bytes = max_bytes, declared_bytes
        self._check_size(declared_bytes)

    async def receive(self) -> Message:
        if self._body_complete:
            return await self._receive()
        await self._reserve_body()
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(self._remaining_seconds):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, "The request body arrived too slowly", _CLOSE) from None
        size = len(message.get("body", b""))
        self._remaining_seconds = min(
            BODY_TIMEOUT_SECONDS,
            self._remaining_seconds
            - (time.monotonic() - started_at)
            + size / MIN_BODY_BYTES_PER_SECOND,
        )
        self._body_complete = not message.get("more_body")
        self._received_bytes += size
        self._check_size(self._received_bytes)
        await self._reserve_body()
        return message

    async def send(self, message: Message) -> None:
        """Send a large body in slices, so that the call keeps its quota until the peer has it."""
        body = message.get("body", b"")
        if len(body) <= _WRITE_BYTES:
            return await self._send(message)
        for start in range(0, len(body), _WRITE_BYTES):
            end = start + _WRITE_BYTES
            more_body = end < len(body) or message.get("more_body", False)
            await self._send({**message, "body": body[start:end], "more_body": more_body})
        return None

    async def reserve_json(self, body: bytes) -> None:
        """Call this before parsing `body`."""
        if (count := count_json_values(body)) > MAX_JSON_VALUES:
            raise HTTPException(413, f"The body has more than {MAX_JSON_VALUES:,} JSON values")
        if count > _UNMETERED_JSON_VALUES:
            await self._reserve(self._quotas.body_values, count)

    async def reserve_response(self, byte_count: int) -> None:
        """Call this before building a response of up to `byte_count` bytes. It replaces an
        earlier reservation."""
        self._response_quota.close()
        release = await self._quotas.response_bytes.acquire(self.token, byte_count)
        self._response_quota.callback(release)

    async def cancel_on_disconnect[R](self, wait: Awaitable[R]) -> R:
        """Await something that changes nothing, or raise ClientDisconnect if the peer leaves."""
        result, disconnect = asyncio.ensure_future(wait), asyncio.ensure_future(self._drain())
        try:
            await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            result.cancel()
            disconnect.cancel()

    async def _reserve_body(self) -> None:
        byte_count = max(self._declared_bytes, self._received_bytes)
        if byte_count > UNMETERED_BODY_BYTES and not self._body_reserved:
            self._body_reserved = True
            await self._reserve(self._quotas.body_bytes, self._declared_bytes or self._max_bytes)

    async def _drain(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _reserve(self, quota: Quota, amount: int) -> None:
        self.callback(await quota.acquire(self.token, amount))

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            raise HTTPException(413, f"The body exceeds the limit of {self._max_bytes:,} bytes")
