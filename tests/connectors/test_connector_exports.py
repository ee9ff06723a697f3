"""The values that the connectors export."""

import contextlib

import faiss
import numpy as np
import pytest
from application import select_subjects
from qdrant_client import QdrantClient, models

from efface import StoreError
from efface_stores.connectors.faiss_file import FaissFile
from efface_stores.connectors.qdrant_collection import QdrantCollection
from efface_stores.connectors.redis_keys import RedisKeys


@pytest.mark.parametrize("description", ["IDMap,Flat", "IVF4,Flat"])
def test_faiss_exports_the_vector_of_each_selected_id(tmp_path, description):
    vectors = np.random.default_rng(1).random((200, 4), "float32")
    index = faiss.index_factory(4, description)
    index.train(vectors)
    index.add_with_ids(vectors, np.arange(1000, 1200))
    faiss.write_index(index, str(tmp_path / "index"))
    ids = range(1000, 1200, 2)
    entries = FaissFile(tmp_path / "index", scrub=False).export(select_subjects(*map(str, ids)))
    assert {entry.data["id"]: entry.data["vector"] for entry in entries} == {
        id: vectors[id - 1000].tolist() for id in ids
    }


def test_redis_exports_every_type_in_pages(app, monkeypatch):
    monkeypatch.setattr("efface_stores.connectors.redis_values._PAGE_SIZE", 2)
    app.cache.rpush("typed:ana:list", "a", "b", "c")
    app.cache.sadd("typed:ana:set", "a")
    app.cache.zadd("typed:ana:zset", {"a": 1.5})
    for number in (1, 2, 3):
        app.cache.xadd("typed:ana:stream", {"n": number}, id=f"{number}-0")
    app.cache.set("typed:ben:string", "his")
    with contextlib.closing(RedisKeys(app.redis_url, ["typed:{id}:*"])) as connector:
        entries = list(connector.export(select_subjects("ana")))
        assert [(entry.data["type"], entry.data["value"]) for entry in entries] == [
            ("list", ["a", "b"]),
            ("list", ["c"]),
            ("set", ["a"]),
            ("stream", {"1-0": {"n": "1"}, "2-0": {"n": "2"}}),
            ("stream", {"3-0": {"n": "3"}}),
            ("zset", {"a": 1.5}),
        ]
        app.cache.set("typed:ana:two:segments", "whose?")
        with pytest.raises(StoreError, match="more segments"):
            list(connector.export(select_subjects("ana")))


def test_qdrant_marks_a_point_that_is_also_about_someone_else(tmp_path):
    points = [
        models.PointStruct(id=number, vector=[1.0], payload={"users": users})
        for number, users in enumerate([["ana"], ["ana", "ben"], ["ben"]])
    ]
    with contextlib.closing(QdrantClient(path=tmp_path)) as client:
        client.create_collection("notes", models.VectorParams(size=1, distance="Dot"))
        client.upsert("notes", points)
    entries = QdrantCollection("notes", path=tmp_path, field="users").export(select_subjects("ana"))
    assert [(entry.data["id"], entry.shared) for entry in entries] == [(0, False), (1, True)]
