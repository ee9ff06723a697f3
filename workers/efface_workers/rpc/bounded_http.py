"""A threaded HTTP server on the `httptools` parser, with limits on each caller's time and memory.

A thread for each connection costs less CPU for each search than an ASGI or WSGI server, which
passes every request from an event loop to a thread and back. The parser of `http.server` takes
about as long as ranking a small scope.
"""

import logging
import socket
import socketserver
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import responses
from typing import Any

import httptools

REQUEST_TIMEOUT_SECONDS = 5
"""For a new connection's first request, and for any request after its first byte."""
IDLE_TIMEOUT_SECONDS = 60
MAX_CONNECTIONS = 512
MAX_HEADER_BYTES = 16 * 1024
MAX_BODY_BYTES = 512 * 1024
_DRAIN_TIMEOUT_SECONDS = 5

log = logging.getLogger("efface.search")


class BoundedServer(socketserver.ThreadingTCPServer):
    """Listens on `address`, which is a Unix socket's path or a (host, port) pair."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address: Any, handler_class: type[BoundedHandler]) -> None:
        self.address_family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        # Connections that are waiting for their client, with the longest waiting first.
        self._deadlines: dict[socket.socket, float] = {}
        self._active_connections: set[socket.socket] = set()
        super().__init__(address, handler_class)

    def limit_deadline(self, connection: socket.socket, timeout: float) -> None:
        """Disconnect `connection` after `timeout` seconds, unless its deadline is earlier."""
        deadline = time.monotonic() + timeout
        self._deadlines[connection] = min(deadline, self._deadlines.get(connection, deadline))

    @contextmanager
    def track_request(self, connection: socket.socket) -> Iterator[None]:
        """Suspend `connection`'s deadline while its request is being processed."""
        self._active_connections.add(connection)
        self._deadlines.pop(connection, None)
        try:
            yield
        finally:
            self.limit_deadline(connection, IDLE_TIMEOUT_SECONDS)
            self._active_connections.discard(connection)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """At MAX_CONNECTIONS, evict the longest-waiting connection, or refuse if all are active."""
        if len(self._deadlines) + len(self._active_connections) >= MAX_CONNECTIONS:
            if (oldest := next(iter(self._deadlines.copy()), None)) is None:
                return False
            self._disconnect_client(oldest)
        self.limit_deadline(request, REQUEST_TIMEOUT_SECONDS)
        return True

    def service_actions(self) -> None:
        """Disconnect clients whose deadline has passed. `serve_forever` calls this periodically."""
        now = time.monotonic()
        for connection, deadline in self._deadlines.copy().items():
            if deadline < now:
                self._disconnect_client(connection)

    def _disconnect_client(self, connection: socket.socket) -> None:
        """Interrupt the read or write in which the handler is blocked. It closes the socket."""
        self._deadlines.pop(connection, None)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def close_request(self, request: Any) -> None:
        self._deadlines.pop(request, None)
        super().close_request(request)

    def server_close(self) -> None:
        """Stop listening, and give active requests time to finish."""
        super().server_close()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self._active_connections and time.monotonic() < deadline:
            time.sleep(0.01)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A connection failed", exc_info=True)


class _RequestRefused(Exception):
    """Its arguments are the status and the body of the response."""


class BoundedHandler(socketserver.BaseRequestHandler):
    """Serves GET /healthz, and passes the body of a POST to `process_body`.

    Pipelining is not supported. The `on_` methods are the parser's callbacks.
    """

    server: BoundedServer
    request: socket.socket
    path: str
    headers: dict[bytes, bytes]
    """By lowercase name."""

    def process_body(self, body: bytes) -> tuple[int, bytes]:
        """Return the response's status and body."""
        raise NotImplementedError

    def handle(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        try:
            while self._read_request() and self._process_request():
                pass
        except _RequestRefused as refusal:
            self._write_response(*refusal.args, keep_alive=False)

    def _read_request(self) -> bool:
        """Return False if the client disconnects first. Raises _RequestRefused."""
        self.path, self.headers = "", {}
        self._body_parts: list[bytes] = []
        self._has_headers = self._is_complete = False
        remaining_header_bytes = MAX_HEADER_BYTES
        while not self._is_complete:
            max_bytes = MAX_BODY_BYTES if self._has_headers else remaining_header_bytes
            if not max_bytes:
                raise _RequestRefused(431, f"The headers exceed {MAX_HEADER_BYTES} bytes".encode())
            if not (data := self.request.recv(max_bytes)):
                return False
            remaining_header_bytes -= len(data)
            self.server.limit_deadline(self.request, REQUEST_TIMEOUT_SECONDS)
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                if isinstance(error.__context__, _RequestRefused):
                    raise error.__context__ from None
                raise _RequestRefused(400, b"The request is not valid HTTP/1.1") from None
        return True

    def on_url(self, part: bytes) -> None:
        if self._is_complete:
            raise _RequestRefused(400, b"Pipelined requests are not supported")
        self.path += part.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._has_headers = True
        self._is_post = self._parser.get_method() == b"POST"
        self._keep_alive = self._parser.should_keep_alive()
        length = self.headers.get(b"content-length")
        if length is None and (self._is_post or b"transfer-encoding" in self.headers):
            raise _RequestRefused(411, b"Content-Length must be a number of bytes")
        if int(length or 0) > MAX_BODY_BYTES:
            raise _RequestRefused(413, f"The body exceeds {MAX_BODY_BYTES} bytes".encode())

    def on_body(self, part: bytes) -> None:
        self._body_parts.append(part)

    def on_message_complete(self) -> None:
        self._is_complete = True

    def _process_request(self) -> bool:
        """Respond to the request that was read, and return whether to keep the connection."""
        if not self._is_post:
            self._write_response(200 if self.path == "/healthz" else 404, b"", keep_alive=False)
            return False
        with self.server.track_request(self.request):
            status, body = self.process_body(b"".join(self._body_parts))
            keep_alive = self._keep_alive and status == 200
            # Also bounds the write to a client that does not read.
            self.server.limit_deadline(self.request, IDLE_TIMEOUT_SECONDS)
            self._write_response(status, body, keep_alive=keep_alive)
        return keep_alive

    def _write_response(self, status: int, body: bytes, *, keep_alive: bool) -> None:
        head = (
            f"HTTP/1.1 {status} {responses[status]}\r\nContent-Length: {len(body)}\r\n"
            f"Connection: {'keep-alive' if keep_alive else 'close'}\r\n\r\n"
        )
        self.request.sendall(head.encode() + body)
