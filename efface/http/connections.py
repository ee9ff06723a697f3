"""Limits on connections, which uvicorn leaves open while a request's headers are incomplete."""

import asyncio
import resource
from contextlib import suppress
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 75
"""Longer than a proxy's, so that the proxy closes first."""
MAX_HEADER_BYTES = 64 * 2**10
MAX_CONNECTIONS = 2048
MAX_PIPELINED_REQUESTS = 16

_RESERVED_DESCRIPTORS = 256


def reserve_descriptors() -> int:
    """Raise the soft limit on open files as needed, and return how many connections it allows."""
    required = MAX_CONNECTIONS + _RESERVED_DESCRIPTORS
    soft, hard = (
        required if limit == resource.RLIM_INFINITY else min(limit, required)
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    with suppress(OSError, ValueError):
        if soft < hard:
            limits = hard, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            soft = hard
    return max(soft - _RESERVED_DESCRIPTORS, soft // 2)


class BoundedHttpProtocol(HttpToolsProtocol):
    """Closes a connection that sends its headers, or reads its response, too slowly.

    At `max_connections`, the connection that has been without a request for longest is closed.
    """

    max_connections: ClassVar[int] = MAX_CONNECTIONS
    _idle: ClassVar[dict[BoundedHttpProtocol, None]] = {}

    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle[self] = None
        self._start_read_timer()
        if len(self.connections) > self.max_connections:
            next(iter(self._idle))._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        self._cancel_read_timer()
        self._cancel_write_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self in self._idle:
            self._start_read_timer()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._abort()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._abort()
            raise ConnectionAbortedError  # Stops the parser.
        super().on_headers_complete()
        self._header_bytes = 0
        self._idle.pop(self, None)
        self._cancel_read_timer()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self in self._idle:  # The response was sent before the body had arrived.
            self._cancel_read_timer()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        if self.transport.is_closing():
            self._start_write_timer()  # close() waits for the peer to read what is buffered.
        elif not self.pipeline:
            self._idle[self] = None
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._cancel_write_timer()

    def timeout_keep_alive_handler(self) -> None:
        self._abort()

    def _abort(self) -> None:
        self._idle.pop(self, None)
        self.connections.discard(self)
        self.transport.abort()

    def _start_read_timer(self) -> None:
        if self._read_timer is None:
            self._read_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._abort)

    def _cancel_read_timer(self) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None

    def _start_write_timer(self) -> None:
        if self._write_timer is None:
            self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self._abort)

    def _cancel_write_timer(self) -> None:
        if self._write_timer is not None:
            self._write_timer.cancel()
            self._write_timer = None
