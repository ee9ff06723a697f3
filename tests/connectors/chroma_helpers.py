"""Chroma's own client and server, for tests."""

import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import chromadb
import httpx
from harness import wait_until

SETTINGS = {"anonymized_telemetry": False}


def open_client(path):
    return closing(chromadb.PersistentClient(path, chromadb.Settings(**SETTINGS)))


def connect_client(url):
    return closing(chromadb.HttpClient(url, settings=chromadb.Settings(**SETTINGS)))


@contextmanager
def run_server(path):
    """Serve the directory `path` on loopback, and yield the server's URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    program = "import sys, chromadb_rust_bindings as chroma; chroma.cli(['chroma', *sys.argv[1:]])"
    arguments = ["run", "--path", str(Path(path)), "--host", "127.0.0.1", "--port", str(port)]

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/api/v2/heartbeat").is_success
        return False

    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | {"ANONYMIZED_TELEMETRY": "False"},
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            wait_until(is_ready)
            yield url
        finally:
            process.kill()
