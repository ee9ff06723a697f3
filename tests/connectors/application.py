"""An application's Postgres and Redis servers, and a data processor's webhook endpoint."""

import base64
import hmac
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import redis

from efface import Selection
from efface.local.process import stop_processes
from efface.local.servers import Postgres, Redis
from efface_workers.instances.store_config import to_canonical_subject

SECRET = "whsec_" + base64.b64encode(b"a secret that only the tests know").decode()


def select_subjects(*ids):
    return Selection(frozenset(ids), to_canonical_subject, {"request": ids})


def make_email_address():
    return f"{uuid.uuid4().hex[:12]}@example.com"


class ApplicationServers:
    """Postgres and Redis outside Efface's home, so that a residue scan excludes them."""

    def __init__(self, directory):
        self.postgres, self.redis = (
            Postgres(directory, {"shared_buffers": "16MB"}),
            Redis(directory),
        )
        self.postgres.start()
        self.redis.start()
        self.redis_url = self.redis.url.replace("redis+socket", "unix")
        self.cache = redis.Redis.from_url(self.redis_url)

    def stop(self):
        self.cache.close()
        stop_processes([self.postgres, self.redis])

    def run_sql(self, query, *arguments):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            cursor = connection.execute(query, arguments or None)
            return cursor.fetchall() if cursor.description is not None else []

    def read_postgres_bytes(self):
        self.run_sql("CHECKPOINT")
        [(oid,)] = self.run_sql("SELECT oid FROM pg_database WHERE datname = current_database()")
        directories = (self.postgres.data_directory / name for name in (f"base/{oid}", "pg_wal"))
        files = (path for directory in directories for path in directory.iterdir())
        return b"".join(path.read_bytes() for path in files if path.is_file())


class WebhookProcessor(ThreadingHTTPServer):
    """A webhook receiver on an ephemeral port. It verifies signatures without Efface's code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/erase"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.calls, self.entries, self.handle_purge = [], [], self.purge
        self.check_status = 200

    def purge(self, ids):
        removed = {id: self.entries.count(id) for id in ids}
        self.entries = [entry for entry in self.entries if entry not in removed]
        return 200, {"removed": removed, "remaining": dict.fromkeys(ids, 0)}

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        signed_prefix = (
            f"{self.headers['webhook-id']}.{self.headers['webhook-timestamp']}.".encode()
        )
        digest = hmac.digest(base64.b64decode(SECRET[6:]), signed_prefix + body, "sha256")
        status, response = 401, {}
        if self.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}":
            self.server.calls.append(call := json.loads(body))
            is_check = call["type"] == "store.check"
            status, response = (
                (self.server.check_status, {})
                if is_check
                else self.server.handle_purge(call["data"]["ids"])
            )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass
