"""The search service's limits on silent, slow and oversized requests."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from efface_registry.errors import Unavailable
from efface_workers.rpc import bounded_http
from efface_workers.rpc.client import SearchClient, SearchRequest

TIMEOUT_SECONDS = 30
EMPTY_SEARCH = SearchRequest([], 1, None, None, 1, None)
PARTIAL_REQUESTS = [
    b"",
    b"POST /sea",
    b"POST /search HTTP/1.1\r\nContent-Le",
    b"POST /search HTTP/1.1\r\nContent-Length: 100\r\n\r\nhalf",
]


def open_socket(address, data=b""):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.connect(address)
    connection.sendall(data)
    return connection


def read_until_disconnect(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


@pytest.fixture
def server():
    """A server that returns no rankings, once its `may_respond` event is set."""

    class Handler(bounded_http.BoundedHandler):
        def process_body(self, body):
            self.server.processing.set()
            self.server.may_respond.wait()
            return 200, msgspec.msgpack.encode([])

    with bounded_http.BoundedServer(("127.0.0.1", 0), Handler) as server:
        server.processing, server.may_respond = threading.Event(), threading.Event()
        server.may_respond.set()
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.may_respond.set()
        server.shutdown()


@pytest.fixture
def client():
    with contextlib.closing(SearchClient(bytes(32))) as client:
        yield client


def test_the_service_drops_silent_and_half_sent_connections_and_keeps_searching(stack, mem):
    mem.write("org:acme", "menu", "lentil soup")
    mem.sync()
    path = stack.settings.search_listen.removeprefix("unix:")
    connections = [open_socket(path, data) for data in PARTIAL_REQUESTS * 10]
    assert [hit.key for hit in mem.search("org:acme", "soup")] == ["menu"]
    assert [read_until_disconnect(connection) for connection in connections] == [b""] * 40
    assert [hit.key for hit in mem.search("org:acme", "soup")] == ["menu"]


def test_sending_a_byte_at_a_time_does_not_extend_the_deadline(server, monkeypatch):
    monkeypatch.setattr(bounded_http, "REQUEST_TIMEOUT_SECONDS", 0.3)

    def send_slowly(connection):
        connection.settimeout(0.02)
        connection.sendall(b"POST /")
        for _ in range(1000):
            connection.sendall(b"x")
            with contextlib.suppress(TimeoutError):
                connection.recv(1)

    with open_socket(server.server_address) as connection, pytest.raises(ConnectionError):
        send_slowly(connection)


def test_a_slow_search_outlasts_the_deadline_and_the_connection_limit(server, client, monkeypatch):
    monkeypatch.setattr(bounded_http, "REQUEST_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(
        "efface_workers.runtime.service_client._PROBE_INTERVAL_MILLISECONDS", 60_000
    )
    server.may_respond.clear()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(client.send_search_request, server.url, EMPTY_SEARCH)
        try:
            assert server.processing.wait(TIMEOUT_SECONDS)
            assert read_until_disconnect(open_socket(server.server_address)) == b""
            monkeypatch.setattr(bounded_http, "REQUEST_TIMEOUT_SECONDS", 3600)
            monkeypatch.setattr(bounded_http, "MAX_CONNECTIONS", 1)
            assert read_until_disconnect(open_socket(server.server_address)) == b""
        finally:
            server.may_respond.set()
        assert future.result() == []


def test_at_the_connection_limit_the_longest_waiting_is_evicted(server, client, monkeypatch):
    monkeypatch.setattr(bounded_http, "REQUEST_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(bounded_http, "MAX_CONNECTIONS", 2)
    oldest, newest = open_socket(server.server_address), open_socket(server.server_address)
    assert client.send_search_request(server.url, EMPTY_SEARCH) == []
    assert read_until_disconnect(oldest) == b""
    newest.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    assert read_until_disconnect(newest).startswith(b"HTTP/1.1 200")


def test_a_client_reconnects_after_the_idle_timeout(server, client, monkeypatch):
    monkeypatch.setattr(bounded_http, "IDLE_TIMEOUT_SECONDS", 0.5)
    assert client.send_search_request(server.url, EMPTY_SEARCH) == []
    request = b"POST /search HTTP/1.1\r\nContent-Length: 0\r\n\r\n"
    response = read_until_disconnect(open_socket(server.server_address, request))
    assert response.startswith(b"HTTP/1.1 200")
    assert client.send_search_request(server.url, EMPTY_SEARCH) == []


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ("Content-Length: 524289", b"413"),
        ("Content-Length: -1", b"400"),
        ("Transfer-Encoding: chunked", b"411"),
        ("\r\n".join([f"X: {'x' * 1000}"] * 17), b"431"),
    ],
    ids=["long body", "negative length", "no length", "long headers"],
)
def test_an_oversized_or_unsized_request_is_refused(server, headers, expected_status):
    request = f"POST /search HTTP/1.1\r\n{headers}\r\n\r\n".encode()
    with open_socket(server.server_address, request) as connection:
        assert connection.recv(100).split()[1] == expected_status
    assert not server.processing.is_set()


@pytest.mark.parametrize(
    ("response", "is_valid"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n\x90\r\n0\r\n\r\n", True),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n\x90", False),
        (b"Not HTTP\r\n\r\n", False),
    ],
    ids=["chunked", "truncated", "another protocol"],
)
def test_a_client_accepts_only_a_complete_http_response(server, client, response, is_valid):
    def write_response(self, *arguments, **options):
        self.request.sendall(response)
        self.request.shutdown(socket.SHUT_WR)

    server.RequestHandlerClass._write_response = write_response
    if is_valid:
        assert client.send_search_request(server.url, EMPTY_SEARCH) == []
    else:
        with pytest.raises(Unavailable, match="does not answer"):
            client.send_search_request(server.url, EMPTY_SEARCH)
