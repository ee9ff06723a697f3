"""Bounds on the time and memory that one caller can take."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead
from pathlib import Path

import pytest
from harness import wait_until
from http_helpers import ANA, BEN, ApiClient, assert_problem, get_listener_url

MIB = 2**20
LARGE_VALUE = "." * (MIB - 100)
RECORD_COUNT = 24
SERVER = """
import resource, sys
from efface.cli import main
from efface.http import connections
from efface.http import exchange
from efface.http import quotas
resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
connections.HEADER_TIMEOUT_SECONDS = exchange.BODY_TIMEOUT_SECONDS = float(sys.argv[2])
connections.WRITE_TIMEOUT_SECONDS = float(sys.argv[2])
quotas.QUEUE_TIMEOUT_SECONDS = 0.2
main(["serve", "--port", "0", "--home", sys.argv[1]])
"""


@contextmanager
def run_server(stack, timeout):
    """Run the service with 400 file descriptors and the given timeouts, and yield its URL."""
    command = [sys.executable, "-c", SERVER, stack.home, str(timeout)]
    with (
        tempfile.NamedTemporaryFile("r") as log,
        Path(log.name).open("w") as stderr,
        subprocess.Popen(command, stderr=stderr) as process,
    ):
        try:
            yield json.loads(wait_until(log.readline))["message"].removeprefix("Listening on ")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def short_timeout_url(stack):
    with run_server(stack, 1) as url:
        yield url


@pytest.fixture(scope="module")
def long_timeout_url(stack):
    with run_server(stack, 600) as url:
        yield url


@pytest.fixture(scope="module")
def large_tenant(stack):
    """A client of a tenant in which Ana has RECORD_COUNT records of 1 MiB."""
    with stack.connect("large-values") as mem:
        mem.write(f"user:{BEN}", "diet", "vegan")
        for index in range(RECORD_COUNT):
            mem.write(f"user:{ANA}", str(index), ["needle", LARGE_VALUE])
        yield mem
        mem.forget_tenant(wait="scrubbed")


@pytest.fixture
def connect():
    """Yield a function that connects to an ApiClient's server and sends `data`."""
    with ExitStack() as sockets:

        def open_socket(api, data=b""):
            peer = sockets.enter_context(socket.socket())
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            peer.settimeout(30)
            peer.connect((api.base_url.host, api.base_url.port))
            peer.sendall(data)
            return peer

        yield open_socket


def build_request(api, path, body=b"", length=None, method="POST"):
    return (
        f"{method} {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        f"Authorization: {api.headers.get('authorization')}\r\n"
        f"Content-Length: {length or len(body)}\r\n\r\n"
    ).encode() + body


def build_export_request(api, subject=ANA):
    return build_request(api, "/v1/export", json.dumps({"subject": subject}).encode())


def read_headers(peer):
    response = HTTPResponse(peer)
    response.begin()
    return response


def read_until_closed(peer):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := peer.recv(2**16):
            received += chunk
    return received


def test_a_connection_without_complete_headers_is_closed(short_timeout_url, connect):
    with ApiClient(short_timeout_url) as api:
        probe = build_request(api, "/healthz", method="GET")
        silent, partial, reused = connect(api), connect(api, probe[:-2]), connect(api, probe)
        refused = connect(api, build_request(api, "/v1/search", length=100))
        for peer, status in ((reused, 200), (refused, 401)):
            response = read_headers(peer)
            assert (response.status, bool(response.read())) == (status, True)
            peer.sendall(b"G")
        assert {read_until_closed(peer) for peer in (silent, partial, reused, refused)} == {b""}


def test_silent_connections_past_the_descriptor_limit_block_nobody(long_timeout_url, connect, mem):
    with ApiClient(long_timeout_url, mem.create_token("viewer")) as api:
        oldest, *_ = [connect(api) for _ in range(450)]
        api.request_json("/v1/due")
        assert read_until_closed(oldest) == b""


@pytest.mark.parametrize(
    "data",
    [
        b"GET /healthz HTTP/1.1\r\nX-Long: " + b"x" * 2**17,
        b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n" * 100,
    ],
    ids=["headers", "pipeline"],
)
def test_unbounded_headers_or_pipelining_close_the_connection(long_timeout_url, connect, data):
    with ApiClient(long_timeout_url) as api:
        peer = connect(api)
        with suppress(ConnectionError):
            peer.sendall(data)
        assert read_until_closed(peer).count(b"200 OK") < 100
        api.request_json("/healthz")


def test_an_incomplete_body_gets_408(short_timeout_url, connect, mem):
    with ApiClient(short_timeout_url, mem.create_token("writer")) as api:
        response = read_until_closed(connect(api, build_request(api, "/v1/memories", b"{", 100)))
    assert response.startswith(b"HTTP/1.1 408 ")
    assert b'"retryable":true' in response


def test_large_bodies_share_a_quota_that_spares_small_calls_and_other_tokens(
    long_timeout_url, connect, mem
):
    write = {"scope": "org:acme", "key": "k", "value": "." * 2**17}
    with (
        ApiClient(long_timeout_url, mem.create_token("writer")) as busy,
        ApiClient(long_timeout_url, mem.create_token("writer")) as other,
    ):
        request = build_request(busy, "/v1/memories", b" " * 2**17, 16 * MIB)
        peers = [connect(busy, request) for _ in range(2)]
        wait_until(lambda: busy.send_json("/v1/memories", write).status_code == 429)
        busy.request_json("/v1/memories", **write | {"value": "small"})
        other.request_json("/v1/memories", **write)
        peers[0].close()
        wait_until(lambda: busy.send_json("/v1/memories", write).status_code == 200)


def test_json_values_are_counted_outside_strings(api):
    rows = [{"scope": "org:acme", "key": str(i), "value": '",' * 300_000} for i in range(7)]
    refused = api.request_json("/v1/memories/batch", rows=[row | {"scope": "bad"} for row in rows])[
        "refused"
    ]
    assert len(refused) == 7
    api.request_problem("/v1/memories", 413, scope="org:acme", key="k", value=[0] * 2_000_001)


def test_callers_that_disconnect_while_waiting_free_their_token(api, connect, mem, stack):
    mem.write(f"user:{BEN}", "diet", "vegan")
    with stack.pause_processes("inverted_index"):
        erasure = b'{"subject": "cy", "timeout": 300}'
        peers = [connect(api, build_request(api, "/v1/erasures", erasure))]
        receipt = wait_until(lambda: mem.lookup(subject="cy")).receipt
        path = f"/v1/erasures/{receipt.id}?wait=erased&timeout=300"
        peers += [connect(api, build_request(api, path, method="GET")) for _ in range(520)]
        wait_until(lambda: api.get("/v1/due").status_code == 429)
        for peer in peers:
            peer.close()
        wait_until(lambda: api.get("/v1/due").status_code == 200)
    assert mem.receipt(receipt.id, "erased").erased_at
    assert mem.read(f"user:{BEN}", "diet").value == "vegan"


def test_a_search_is_refused_when_its_hits_are_too_large(stack, large_tenant):
    large_tenant.sync()
    search = {"scope": f"user:{ANA}", "query": "needle", "mode": "keyword"}
    with ApiClient(get_listener_url(stack), large_tenant.create_token("writer")) as api:
        refusal = api.request_problem("/v1/search", 422, **search, limit=10_000)
        assert (refusal["error"], "limit" in refusal["detail"]) == ("InvalidInput", True)
        assert [hit["value"][1] for hit in api.request_json("/v1/search", **search)["hits"]] == [
            LARGE_VALUE
        ] * 10


def test_unread_exports_use_a_quota_and_no_transaction(
    long_timeout_url, large_tenant, connect, stack
):
    with ApiClient(long_timeout_url, large_tenant.create_token("admin")) as api:
        responses = [read_headers(connect(api, build_export_request(api))) for _ in range(2)]
        assert assert_problem(api.send_json("/v1/export", {"subject": BEN}), 429)["retryable"]
        api.request_json("/v1/memories/read", scope=f"user:{BEN}", key="diet")
        assert large_tenant.forget_subject("cy", wait="scrubbed").status == "scrubbed"
        assert json.load(responses[0])["records"] == large_tenant.export(ANA)["records"]
        responses[1].close()


def test_a_response_that_is_not_read_is_dropped(short_timeout_url, large_tenant, connect):
    with ApiClient(short_timeout_url, large_tenant.create_token("admin")) as api:
        responses = [read_headers(connect(api, build_export_request(api))) for _ in range(2)]
        # A third and a fourth export can start only after both have been dropped.
        for _ in range(2):
            wait_until(lambda: read_headers(connect(api, build_export_request(api))).status == 200)
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            responses[0].read()


def test_the_export_command_does_not_load_every_record(large_tenant, stack, tmp_path):
    script = """
import atexit, sys, tracemalloc
import efface.cli.display, efface.client
from efface.cli import main
tracemalloc.start()
atexit.register(lambda: print(tracemalloc.get_traced_memory()[1], file=sys.stderr))
main()
"""
    options = ["--subject", ANA, "--home", stack.home, "--tenant", large_tenant.tenant]
    command = [sys.executable, "-c", script, "export", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(result.stderr) < RECORD_COUNT * MIB * 0.75
    document = json.loads(result.stdout)
    assert len(document["records"]) == RECORD_COUNT
    assert result.stdout == json.dumps(document, indent=2) + "\n"


def test_a_forget_during_an_export_ends_it_without_the_remaining_records(api, connect, mem):
    for index in range(RECORD_COUNT):
        mem.write(f"user:{ANA}", str(index), LARGE_VALUE)
    mem.write(f"user:{ANA}", "last", "peanuts")
    mem.write(f"user:{BEN}", "diet", "vegan")
    mem.hold(ANA, reason="LIT-1")  # The contents stay in the database.
    response = read_headers(connect(api, build_export_request(api)))
    mem.forget_subject(ANA, wait="fenced")
    with pytest.raises(IncompleteRead) as incomplete:
        response.read()
    assert b"peanuts" not in incomplete.value.partial
    assert [
        record["value"] for record in api.request_json("/v1/export", subject=BEN)["records"]
    ] == ["vegan"]
    mem.release(ANA, reason="LIT-1", wait="scrubbed")
