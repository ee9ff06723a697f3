"""The sender's side of Standard Webhooks, for callbacks and for the webhook connector."""

import base64
import hmac
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from efface_stores import webhooks
from efface_stores.connectors.webhook import Webhook as WebhookConnector
from efface_stores.protocol import Selection
from efface_stores.webhooks import Webhook, WebhookError
from efface_workers.scheduler.callbacks import get_callback_endpoint

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.headers, body))
        self.send_response(self.server.status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(b'{"remaining": {"ana": 0}}')

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.retry_after = [], 200, None
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(webhooks, "time", clock)
    return clock


@pytest.fixture(params=["callback", "connector"])
def send(request, server):
    get_callback_endpoint.cache_clear()
    if request.param == "callback":
        return lambda: get_callback_endpoint(server.url, SECRET).send("id", {})
    connector = WebhookConnector(server.url, SECRET)

    def purge():
        connector.close()  # As its worker does after a failure.
        connector.purge(Selection(frozenset(["ana"])))

    return purge


@pytest.mark.parametrize("key_length", [24, 25, 32, 64])
def test_an_unpadded_secret_signs_with_the_same_key(server, key_length):
    key = bytes(range(key_length))
    Webhook(server.url, f"whsec_{base64.b64encode(key).decode().rstrip('=')}").send("id", {})
    [(headers, body)] = server.requests
    digest = hmac.digest(key, f"id.{headers['webhook-timestamp']}.".encode() + body, "sha256")
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_an_endpoint_that_is_gone_is_not_called_again(server, clock, send):
    server.status = 410
    for clock.now in (0, 1, 10**9):
        with pytest.raises(WebhookError, match="410, so it is disabled"):
            send()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "retry_after", "delay"),
    [
        (503, "120", 120),
        (429, "date", 600),
        (503, "9" * 400, 86_400),
        (429, None, 1),
        (502, "soon", 1),
        (504, "-5", 1),
    ],
    ids=lambda value: str(value)[:8],
)
def test_an_endpoint_is_not_called_until_its_delay_has_passed(
    server, clock, send, status, retry_after, delay
):
    is_date = retry_after == "date"
    server.status = status
    server.retry_after = formatdate(time.time() + delay, usegmt=True) if is_date else retry_after
    for clock.now in (0, delay * 0.9):
        with pytest.raises(WebhookError, match=str(status)) as raised:
            send()
        assert raised.value.retry_after_seconds == pytest.approx(delay - clock.now, abs=delay / 20)
    server.status, clock.now = 200, delay
    send()
    assert len(server.requests) == 2


def test_another_failure_delays_nothing(server, clock, send):
    server.status = 500
    with pytest.raises(WebhookError, match="500"):
        send()
    server.status = 200
    send()
    assert len(server.requests) == 2
