"""HTTP calls to the search service, on kept-alive connections.

`http.client` connects, and `httptools` parses the response. The parser of `http.client`, and more
so urllib3 and httpx, take several times the CPU for each request.
"""

import http.client
import socket
import ssl
import time
from contextlib import closing
from functools import cache
from urllib.parse import urlsplit

import httptools

from efface_registry.config import keys
from efface_registry.config.settings import Settings
from efface_registry.process_local import ProcessLocal

TIMEOUT_SECONDS = 8
_PROBE_INTERVAL_MILLISECONDS = 2000
_RECEIVE_BYTES = 64 * 1024
_MAX_SEARCH_SECONDS = 120
"""The first query may have to wait for the model to download."""


def derive_access_token(secret: bytes) -> str:
    return f"Bearer {keys.derive_secret(secret, 'search')}"


def get_advertised_url(settings: Settings) -> str | None:
    listen = settings.search_listen
    if settings.search_url or not listen or listen.startswith("unix:"):
        return settings.search_url or listen
    host, _, port = listen.rpartition(":")
    return f"http://{socket.gethostname() if host in ('', '0.0.0.0') else host}:{port}"


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=TIMEOUT_SECONDS)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class _Response:
    """One response. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.body_parts: list[bytes] = []
        self.on_body = self.body_parts.append
        self.is_complete = self.keep_alive = False
        self.parser = httptools.HttpResponseParser(self)

    def on_message_complete(self) -> None:
        self.is_complete, self.keep_alive = True, self.parser.should_keep_alive()


type _IdleConnections = dict[str, list[http.client.HTTPConnection]]


class ServiceClient:
    """Thread-safe and fork-safe. Each process keeps its own connections to each URL."""

    def __init__(self, secret: bytes) -> None:
        self._token = derive_access_token(secret)
        self._idle_connections: ProcessLocal[_IdleConnections] = ProcessLocal(dict)

    def post_request(self, url: str, path: str, body: bytes) -> tuple[int, bytes]:
        """Return the status and body of the response. Raises OSError or HTTPException."""
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {_get_host_header(url)}\r\n"
            f"Authorization: {self._token}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        idle_connections = self._idle_connections.get().setdefault(url, [])
        while True:
            try:
                connection, is_reused = idle_connections.pop(), True
            except IndexError:
                connection, is_reused = _create_connection(url), False
            try:
                if not is_reused:
                    connection.connect()
                connection.sock.settimeout(TIMEOUT_SECONDS)
                connection.sock.sendall(head.encode() + body)
                status, response_body, keep_alive = _read_response(connection.sock, url)
            except BaseException as error:
                connection.close()
                if is_reused and isinstance(error, ConnectionError | ssl.SSLEOFError):
                    continue  # The service has closed the idle connection, or restarted.
                raise
            if keep_alive:
                idle_connections.append(connection)
            else:
                connection.close()
            return status, response_body

    def close(self) -> None:
        """Close this process's idle connections. The client remains usable."""
        connections_by_url = self._idle_connections.get()
        for url in list(connections_by_url):
            for connection in connections_by_url.pop(url, []):
                connection.close()


@cache
def _get_host_header(url: str) -> str:
    return "localhost" if url.startswith("unix:") else urlsplit(url).netloc.encode("idna").decode()


def _read_response(connection: socket.socket, url: str) -> tuple[int, bytes, bool]:
    """Return the response's status and body, and whether `connection` can be reused.

    It blocks while the service at `url` passes health checks, up to _MAX_SEARCH_SECONDS.
    """
    deadline = time.monotonic() + _MAX_SEARCH_SECONDS
    connection.settimeout(_PROBE_INTERVAL_MILLISECONDS / 1000)
    response = _Response()
    try:
        while not response.is_complete:
            try:
                data = connection.recv(_RECEIVE_BYTES)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
                ping(url)
                continue
            if not data:
                raise ConnectionResetError("The service closed the connection")
            response.parser.feed_data(data)
        return response.parser.get_status_code(), b"".join(response.body_parts), response.keep_alive
    except httptools.HttpParserError, httptools.HttpParserUpgrade:
        raise http.client.HTTPException("The response is not valid HTTP/1.1") from None
    finally:
        del response.parser  # The reference cycle would keep the body until a garbage collection.


def ping(url: str) -> None:
    """Raise OSError or HTTPException unless an HTTP server responds at `url`."""
    with closing(_create_connection(url)) as connection:
        connection.request("GET", "/healthz")
        connection.getresponse()


def _create_connection(url: str) -> http.client.HTTPConnection:
    if url.startswith("unix:"):
        return _UnixConnection(url.removeprefix("unix:"))
    parts = urlsplit(url)
    if parts.scheme == "https":
        return http.client.HTTPSConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
    return http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
