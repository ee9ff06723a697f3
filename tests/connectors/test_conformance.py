"""Every built-in store and connector against the suites in `efface.testing`."""

import contextlib
import re
import struct
import uuid
from pathlib import Path

import faiss
import numpy as np
import psycopg
import pytest
from application import SECRET
from qdrant_client import QdrantClient, models

from efface import Selection
from efface.testing import DIMENSION, ConnectorSuite, StoreSuite
from efface_stores.connectors.faiss_file import FaissFile
from efface_stores.connectors.postgres_table import PostgresTable
from efface_stores.connectors.qdrant_collection import QdrantCollection
from efface_stores.connectors.redis_keys import RedisKeys
from efface_stores.connectors.webhook import Webhook
from efface_stores.connectors.whoosh_index import WhooshIndex, fields, index
from efface_stores.keyword.inverted_index import InvertedIndex, read_lexicon
from efface_stores.replica.scope_replica import ScopeReplica, get_schema_name
from efface_stores.vector.embedding_cache import EmbeddingCache
from efface_workers.instances.store_config import to_canonical_subject

GUIDE = {}
_page = (Path(__file__).parents[2] / "docs/how-to/writing-a-store.md").read_text()
for _example in re.findall(r"^```python\n(.*?)^```", _page, re.DOTALL | re.MULTILINE):
    exec(_example, GUIDE)


class TestTheGuidesConnector(GUIDE["TestAvatars"]):
    many = 50


class TestTheGuidesStore(GUIDE["TestJsonFiles"]):
    many = 10


class TestEmbeddingCache(StoreSuite):
    def open(self, directory):
        return EmbeddingCache(directory, DIMENSION)


class TestInvertedIndex(StoreSuite):
    def open(self, directory):
        return InvertedIndex(directory)

    def stored_bytes(self, directory):
        return super().stored_bytes(directory) + " ".join(read_lexicon(directory)).encode()


class ApplicationServersMixin:
    @pytest.fixture(autouse=True)
    def _attach_servers(self, app):
        self.app, self.name = app, f"t{uuid.uuid4().hex[:12]}"

    def stored_bytes(self, directory):
        return self.app.read_postgres_bytes()


class TestScopeReplica(ApplicationServersMixin, StoreSuite):
    def open(self, directory):
        return ScopeReplica(
            lambda: psycopg.connect(self.app.postgres.url, autocommit=True), self.name
        )

    def stored_bytes(self, directory):
        """Return only the rows: this store receives ciphertext, so it does not scrub its files."""
        rows = self.app.run_sql(f"SELECT ciphertext FROM {get_schema_name(self.name)}.replicas")
        return "".join(ciphertext for (ciphertext,) in rows).encode()


class TestPostgresRows(ApplicationServersMixin, ConnectorSuite):
    kind, set_null = "text", None

    def open(self, directory, ids):
        self.app.run_sql(f"CREATE TABLE {self.name} (id {self.kind}, note text DEFAULT 'x')")
        self.app.run_sql(
            f"INSERT INTO {self.name} SELECT unnest(%s::text[])::{self.kind}", list(ids)
        )
        self.app.run_sql(f"CREATE INDEX ON {self.name} (id); ANALYZE {self.name}")
        url = self.app.postgres.url
        return PostgresTable(url, self.name, "id", set_null=self.set_null, scrub=True)

    def held(self, directory):
        return [
            id for (id,) in self.app.run_sql(f"SELECT id::text FROM {self.name} WHERE note = 'x'")
        ]

    @pytest.fixture(autouse=True)
    def _drop_table(self, app):
        yield
        app.run_sql(f"DROP TABLE IF EXISTS {self.name}")


class TestPostgresIntegerRows(TestPostgresRows):
    kind, text_ids = "bigint", False

    def trace(self, id):
        return struct.pack("=q", int(id))


class TestPostgresColumns(TestPostgresRows):
    set_null = ("id", "note")


class TestRedis(ApplicationServersMixin, ConnectorSuite):
    def open(self, directory, ids):
        self.app.cache.mset({f"{self.name}:{id}": 1 for id in ids})
        return RedisKeys(self.app.redis_url, [self.name + ":{id}"], scrub=False)

    def held(self, directory):
        return [key.decode().partition(":")[2] for key in self.app.cache.keys(f"{self.name}:*")]


class TestFaiss(ConnectorSuite):
    text_ids = False

    def open(self, directory, ids):
        faiss_index = faiss.index_factory(4, "IDMap2,Flat")
        vectors = np.frombuffer(b"".join(map(self.trace, ids)), "float32").reshape(-1, 4)
        faiss_index.add_with_ids(vectors, np.array(list(map(int, ids))))
        faiss.write_index(faiss_index, str(directory / "index"))
        return FaissFile(directory / "index")

    def trace(self, id):
        return np.random.default_rng(int(id)).random(4, "float32").tobytes()

    def held(self, directory):
        faiss_index = faiss.read_index(str(directory / "index"))
        ids = faiss.vector_to_array(faiss_index.id_map).tolist()
        assert all(faiss_index.reconstruct(id).tobytes() == self.trace(id) for id in ids)
        return map(str, ids)


class TestWhoosh(ConnectorSuite):
    def open(self, directory, ids):
        with index.create_in(
            directory, fields.Schema(owner=fields.ID(stored=True))
        ).writer() as writer:
            for id in ids:
                writer.add_document(owner=id)
        return WhooshIndex(directory, "owner")

    def held(self, directory):
        with index.open_dir(directory).searcher() as searcher:
            return [document["owner"] for document in searcher.documents()]


class TestQdrantPayloads(ConnectorSuite):
    field, many = "meta.user", 9

    @pytest.fixture(autouse=True)
    def _use_small_pages(self, monkeypatch):
        """Local mode syncs once for every point."""
        monkeypatch.setattr("efface_stores.connectors.qdrant_collection._PAGE_SIZE", 4)

    def open(self, directory, ids):
        points = [
            models.PointStruct(
                id=number if self.field else int(id), vector=[1.0], payload={"meta": {"user": id}}
            )
            for number, id in enumerate(ids)
        ]
        with contextlib.closing(QdrantClient(path=directory)) as client:
            client.create_collection("notes", models.VectorParams(size=1, distance="Dot"))
            client.upsert("notes", points)
        return QdrantCollection("notes", path=directory, field=self.field)

    def held(self, directory):
        with contextlib.closing(QdrantClient(path=directory)) as client:
            return [
                point.payload["meta"]["user"] for point in client.scroll("notes", limit=9999)[0]
            ]


class TestQdrantPoints(TestQdrantPayloads):
    field, text_ids = None, False


class TestWebhook(ConnectorSuite):
    """Matching is the processor's job, so this shows that ids and counts are transmitted intact."""

    @pytest.fixture(autouse=True)
    def _attach_processor(self, processor, request):
        self.processor = processor
        self.normalise = None if "references" in request.node.name else to_canonical_subject

    def open(self, directory, ids):
        self.entries, self.processor.handle_purge = list(ids), self.purge
        return Webhook(self.processor.url, SECRET)

    def purge(self, ids):
        match = Selection(frozenset(ids), self.normalise).match
        self.processor.entries = list(map(match, self.entries))
        self.entries = [entry for entry in self.entries if match(entry) is None]
        return self.processor.purge(ids)

    def held(self, directory):
        return self.entries


def test_the_suite_fails_a_connector_that_folds_every_id(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "efface.Selection.match",
        lambda self, stored: stored.strip().lower() if stored.strip().lower() in self.ids else None,
    )
    with pytest.raises(AssertionError, match="the count"):
        TestWhoosh().test_subjects_match_by_effaces_rules(tmp_path)


def test_the_suite_fails_a_connector_that_falsely_declares_scrubbing(tmp_path, monkeypatch):
    monkeypatch.setattr(WhooshIndex, "remove_bytes", lambda self, again: ())
    with pytest.raises(AssertionError, match="whose bytes are there"):
        TestWhoosh().test_one_that_says_it_scrubs_leaves_no_bytes(tmp_path)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [("export", [], "entries exported before"), ("iter_ids", [["7"]], "ids listed before")],
)
def test_the_suite_fails_a_connector_that_omits_entries(
    tmp_path, monkeypatch, method, result, message
):
    monkeypatch.setattr(WhooshIndex, method, lambda *arguments: result)
    with pytest.raises(AssertionError, match=message):
        TestWhoosh().test_subjects_are_purged_and_their_neighbours_kept(tmp_path)


def test_the_suite_fails_a_store_that_keeps_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(InvertedIndex, "purge", lambda self, targets: set())
    with pytest.raises(AssertionError, match="whose bytes are there"):
        TestInvertedIndex().test_a_scrub_leaves_no_bytes_even_after_a_restart(tmp_path)
