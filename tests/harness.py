"""Local stacks for tests, and polling helpers that replace fixed sleeps."""

import contextlib
import json
import os
import signal
import struct
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import psycopg
from fork_server import run_command

import efface
from efface.diagnostics import residue
from efface.local import stack
from efface.local.state import list_processes
from efface_registry.config.settings import load_settings
from efface_registry.digests import Digests, get_scope_number
from efface_registry.encryption import RecordKey, decrypt_contents
from efface_stores.keyring import KeyringReader
from efface_stores.segments.catalog import Catalog
from efface_stores.segments.reader import SegmentReader
from efface_stores.vector.embedding_cache import VectorSearch

STORES = ["embedding_cache", "inverted_index", "scope_replica"]
KEYRING = "keyring"  # It acks in the scrub, so it is in neither `cascaded` nor `skipped`.
ANY_VECTOR = struct.pack("<384f", *[1.0] * 384)
QUICK_EMBEDDER = 'embedder = "word_embedder:WordEmbedder"\n'


def wait_until(condition, timeout=30):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(efface.Unavailable, psycopg.OperationalError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"condition still false after {timeout} s"
        time.sleep(0.02)


def make_canary():
    """Return a unique word that the keyword index stores as one term, and does not stem."""
    return f"canary{uuid.uuid4().hex[:13]}0"


class Stack:
    """A home with Postgres, Redis and the workers, as `efface up` runs them."""

    def __init__(self, home: Path, settings=QUICK_EMBEDDER):
        self.home = home
        home.mkdir(parents=True, exist_ok=True)
        self.configure(settings)

    def configure(self, settings):
        (self.home / "efface.toml").write_text(settings)

    def start(self):
        stack.start_stack(self.home)
        return self

    def stop(self):
        stack.stop_stack(self.home)

    @property
    def settings(self):
        return load_settings(self.home)

    def connect(self, tenant=None):
        return efface.connect(self.home, tenant, new_tenant=tenant is not None)

    def connect_postgres(self, **options):
        return psycopg.connect(self.settings.database_url, **{"autocommit": True} | options)

    def run_sql(self, query, *arguments):
        with self.connect_postgres() as connection:
            cursor = connection.execute(query, arguments or None)
            return cursor.fetchall() if cursor.description is not None else []

    def get_pid(self, name):
        return wait_until(lambda: list_processes(self.home).get(name))

    def wait_for_instance_lock(self, name):
        """Return the pid of the session that holds the advisory lock of the instance `name`.

        A scrub terminates idle sessions, and the worker locks again at its next notification.
        """
        query = """
            SELECT pid FROM pg_locks
            WHERE classid = 1162233348 AND objid = hashtext(%s)::oid AND granted
        """
        [(pid,)] = wait_until(lambda: self.run_sql(query, name))
        return pid

    def kill(self, name):
        """SIGKILL a process, and wait until the supervisor has started another."""
        os.kill(pid := self.get_pid(name), signal.SIGKILL)
        wait_until(lambda: list_processes(self.home).get(name, pid) != pid)

    @contextlib.contextmanager
    def pause_processes(self, *names):
        pids = [self.get_pid(name) for name in names]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def find_residue(self, *needles):
        """Scan the home and return {needle: {location: count}}, omitting needles with no match."""
        encoded = {
            needle if isinstance(needle, bytes) else needle.encode(): needle for needle in needles
        }
        counts_by_needle = residue.scan_home(self.home, encoded)
        return {
            encoded[needle]: dict(counts) for needle, counts in counts_by_needle.items() if counts
        }

    def run_cli(self, *arguments, input=None, tenant=None):
        command = [sys.executable, "-m", "efface", *map(str, arguments), "--home", self.home]
        command += ["--tenant", tenant] if tenant else []
        return run_command(command, input or "")

    def run_cli_json(self, *arguments, code=0, **options):
        process = self.run_cli(*arguments, "--json", **options)
        assert process.returncode == code, process.stderr
        return json.loads(process.stdout)

    def expire_record(self, generation):
        """Set `expires_at` of the record with `generation` to the current time."""
        self.run_sql(
            "UPDATE efface.records SET expires_at = now() WHERE generation = %s", generation
        )

    def wait_for_sweep(self, generation):
        query = "SELECT FROM efface.tombstones WHERE generation = %s"
        wait_until(lambda: self.run_sql(query, generation))

    def get_key_id(self, generation):
        query = "SELECT key_id FROM efface.generations WHERE id = %s"
        return self.run_sql(query, generation)[0][0]

    def has_key(self, key_id, instance=KEYRING):
        """Return whether the files of the keyring `instance` still derive the key `key_id`."""
        reader = KeyringReader(self.settings.get_keyring_directory(instance))
        return reader.get_keys([key_id]) != [None]

    def find_decryptable(self, *words):
        """Return those of `words` that are in a stored value that the keyring still decrypts."""
        rows = self.run_sql("SELECT generation, key_id, digest, ciphertext FROM efface.contents")
        reader = KeyringReader(self.settings.get_keyring_directory())
        secrets = reader.get_keys([row[1] for row in rows])
        values = [
            decrypt_contents(
                RecordKey(key_id, secret), digest.bytes, generation, ciphertext, None
            ).value_json
            for (generation, key_id, digest, ciphertext), secret in zip(rows, secrets, strict=True)
            if secret
        ]
        return {word for word in words if any(word in value for value in values)}

    def wait_until_blocked(self):
        """Wait until some session is waiting for an advisory lock."""
        wait_until(lambda: self.run_sql("SELECT FROM pg_locks WHERE NOT granted AND objsubid = 2"))

    def read_store_generations(self, memory, scope):
        """Return the generations of `scope` in each store, read directly from its storage."""
        scope_number = compute_scope_number(memory, scope)
        replica_query = (
            "SELECT generation FROM efface_scope_replica.replicas WHERE scope_number = %s"
        )
        vectors = VectorSearch(self.get_data_directory("embedding_cache"), 384)
        return {
            "embedding_cache": {
                generation for generation, _ in vectors.search(scope_number, ANY_VECTOR, 100_000)
            },
            "inverted_index": read_indexed_generations(
                self.get_data_directory("inverted_index"), scope_number
            ),
            "scope_replica": {
                generation for (generation,) in self.run_sql(replica_query, scope_number)
            },
        }

    def get_data_directory(self, store):
        return self.home / "stores" / store / "data"


def read_indexed_generations(directory, scope):
    """Use a reader: a second writer would delete files that the worker is using."""

    def parse_segments(segments):
        live = {data.generations[row] for data in segments for row in data.segment.list_live_rows()}
        return SimpleNamespace(generations=live, size=0)

    reader = SegmentReader(directory, parse_segments, 0)
    return set().union(*reader.visit_segments(scope, lambda _: lambda index: index.generations))


def read_catalog(directory):
    catalog = Catalog(directory)
    catalog.read_changes()
    return catalog


def damage_scope(directory, scope):
    """Overwrite the start of each segment of `scope` in the index in `directory`."""
    segments = read_catalog(directory).get_segments(scope)
    assert segments
    for segment in segments:
        with (directory / f"{segment.file_id:08x}.segments").open("r+b") as file:
            file.seek(segment.offset)
            file.write(b"damaged")


def compute_scope_number(memory, scope):
    """Return the number that identifies `scope` in the stores."""
    return get_scope_number(Digests(memory.session.secret, memory.tenant).digest_scope(scope))


def search_keys(memory, scope, query, mode="keyword"):
    return sorted(hit.key for hit in memory.search(scope, query, mode=mode, limit=100))
