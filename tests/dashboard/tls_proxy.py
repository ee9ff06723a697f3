"""A reverse proxy on loopback that terminates TLS, and alternates between its upstreams."""

import http.client
import itertools
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_HOP_HEADERS = {"connection", "content-length", "host", "transfer-encoding"}


class TlsProxy(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.upstreams = []
        self.calls = []
        """The (method, path, upstream) of each forwarded call."""
        self.lost_reply_path = None
        """The next POST to this path is forwarded, and gets 502 in place of its reply."""
        self.counters = {"GET": itertools.count(), "POST": itertools.count()}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(_write_certificate(directory / "proxy.pem"))
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        """A browser drops its spare connections, which is not an error."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_call(self):
        proxy = self.server
        upstream = proxy.upstreams[next(proxy.counters[self.command]) % len(proxy.upstreams)]
        proxy.calls.append((self.command, self.path, upstream))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        connection = http.client.HTTPConnection(urlsplit(upstream).netloc, timeout=60)
        connection.request(self.command, self.path, body, dict(_filter_headers(self.headers)))
        response = connection.getresponse()
        status, headers, body = response.status, _filter_headers(response.headers), response.read()
        connection.close()
        if (self.command, self.path) == ("POST", proxy.lost_reply_path):
            proxy.lost_reply_path, status, headers, body = None, 502, [], b"Bad Gateway"
        self.send_response_only(status)
        for name, value in [*headers, ("content-length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = forward_call


def _filter_headers(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_HEADERS]


def _write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    validity = now - timedelta(days=1), now + timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()) + certificate)
    return path
