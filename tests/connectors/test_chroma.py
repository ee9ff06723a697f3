"""The Chroma connector, on directories and servers that Chroma's own API has filled."""

import multiprocessing
import os
import shutil
import sqlite3
import uuid
from contextlib import closing

import numpy as np
import psutil
import pytest
from chroma_helpers import connect_client, open_client, run_server
from harness import wait_until
from vector_helpers import (
    ANA,
    ANA_WORD,
    DIMENSION,
    Entries,
    erase_and_kill,
    list_residue,
    select_subjects,
)

from efface import Selection, StoreError
from efface.testing import ConnectorSuite
from efface_stores.connectors import chroma_scrub, chroma_server
from efface_stores.connectors.chroma_collection import ChromaCollection
from efface_stores.connectors.exclusive_files import is_any_file_open

ENTRIES = Entries(330)
SYNC_THRESHOLD = 300
"""The first 300 entries reach the index's files, and the others stay in the queue."""


def create_collection(client, name, metadatas, **hnsw):
    collection = client.create_collection(
        name, embedding_function=None, configuration={"hnsw": hnsw} if hnsw else None
    )
    if metadatas:
        vectors = [[float(index), 1.0] for index in range(len(metadatas))]
        collection.add([f"e{index}" for index in range(len(metadatas))], vectors, metadatas)
    return collection


def add_entries(collection, part):
    metadatas = [{"user": user, "copies": [user, "x"], "flag": True} for user in ENTRIES.users]
    collection.add(ENTRIES.ids[part], ENTRIES.vectors[part], metadatas[part], ENTRIES.texts[part])


def fill_directory(path, space="l2"):
    with open_client(path) as client:
        create_collection(client, "other", [{"user": "bo"}, {"user": "cy"}], space="cosine")
        notes = create_collection(client, "notes", [], sync_threshold=SYNC_THRESHOLD, space=space)
        add_entries(notes, slice(SYNC_THRESHOLD))
        add_entries(notes, slice(SYNC_THRESHOLD, None))


def read_state(path):
    """Return the settings, entries and search results of every collection."""
    state = {}
    with open_client(path) as client:
        for collection in client.list_collections():
            entries = collection.get(include=["embeddings", "documents", "metadatas"])
            vectors = entries.pop("embeddings")
            state[collection.name] = [collection.id, collection.configuration_json, entries]
            state[collection.name].append(vectors.tolist())
        notes = client.get_collection("notes")
        state["nearest"] = notes.query(ENTRIES.vectors[::3], n_results=5)
        state["full text"] = notes.get(where_document={"$contains": "topic4"})
    return state


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("chroma")
    fill_directory(path)
    return path


@pytest.fixture(scope="module")
def control(template, tmp_path_factory):
    """A directory from which Chroma's own delete has removed Ana."""
    path = shutil.copytree(template, tmp_path_factory.mktemp("control") / "chroma")
    with open_client(path) as client:
        client.get_collection("notes").delete(where={"user": {"$in": [ANA, ANA.title()]}})
    return path


@pytest.fixture(scope="module")
def expected_state(control):
    return read_state(control)


@pytest.fixture
def path(template, tmp_path):
    return shutil.copytree(template, tmp_path / "chroma")


@pytest.fixture
def connector(path):
    return ChromaCollection("notes", path, field="user")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server")) as url:
        yield url


def has_anas_trigrams(path):
    with closing(sqlite3.connect(path / "chroma.sqlite3")) as database:
        blocks = database.execute("SELECT block FROM embedding_fulltext_search_data").fetchall()
    trigrams = [ANA_WORD[start : start + 3].encode() for start in range(len(ANA_WORD) - 2)]
    return any(trigram in block for (block,) in blocks for trigram in trigrams)


def add_entry(path):
    with open_client(path) as client:
        client.get_collection("notes").add(["concurrent"], [[9.0] * DIMENSION])


def erase_ana(connector):
    assert connector.purge(select_subjects(ANA)) == {ANA: ENTRIES.ana_count}
    assert list_residue(connector) == []


class TestDirectory(ConnectorSuite):
    many = 30

    @pytest.fixture(autouse=True)
    def _reduce_page_size(self, monkeypatch):
        monkeypatch.setattr("efface_stores.connectors.chroma_directory._PAGE_SIZE", 7)

    def open(self, folder, ids):
        with open_client(folder) as client:
            create_collection(client, "notes", [{"user": id} for id in ids])
        return ChromaCollection("notes", folder, field="user")

    def held(self, folder):
        with open_client(folder) as client:
            return [entry["user"] for entry in client.get_collection("notes").get()["metadatas"]]


class TestServer(ConnectorSuite):
    many = 30

    @pytest.fixture(autouse=True)
    def _connect(self, url, monkeypatch):
        monkeypatch.setattr(chroma_server, "_PAGE_SIZE", 7)
        self.url = url
        with connect_client(url) as self.client:
            yield

    def open(self, folder, ids):
        metadatas = [{"user": id} for id in ids]
        self.collection = create_collection(self.client, uuid.uuid4().hex, metadatas)
        return ChromaCollection(self.collection.name, url=self.url, field="user", scrub=False)

    def held(self, folder):
        return [entry["user"] for entry in self.collection.get()["metadatas"]]

    def test_a_concurrent_deletion_does_not_make_the_scan_skip_entries(self, tmp_path):
        ids = [f"user{number}" for number in range(30)]
        pages = self.open(tmp_path, ids).iter_ids()
        listed_ids = set(next(pages))
        self.collection.delete([f"e{number}" for number in range(5)])
        assert listed_ids.union(*pages) == set(ids)

    def test_a_remote_server_is_named_as_residue(self):
        connector = ChromaCollection("notes", url=self.url, field="user")
        (residue,) = list_residue(connector)
        assert residue.lasting
        assert "Chroma server" in residue.text
        assert connector.find_scrub_obstacles() == [residue]
        with pytest.raises(StoreError, match="no collection named notes"):
            connector.check()


def test_chromas_own_delete_leaves_the_bytes(control):
    assert ENTRIES.find_traces(control) == {"id", "text", "vector"}
    assert has_anas_trigrams(control)


def test_an_erasure_leaves_no_bytes_and_changes_nothing_else(connector, path, expected_state):
    erase_ana(connector)
    assert ENTRIES.find_traces(path) == set()
    with closing(sqlite3.connect(path / "chroma.sqlite3")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not has_anas_trigrams(path)
    assert read_state(path) == expected_state


def test_a_purge_alone_is_applied_by_chroma(connector, path, expected_state):
    connector.purge(select_subjects(ANA))
    assert read_state(path) == expected_state
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(path) == set()


def test_a_cosine_index_keeps_its_vectors(tmp_path):
    fill_directory(tmp_path, "cosine")
    erase_ana(ChromaCollection("notes", tmp_path, field="user"))
    with open_client(tmp_path) as client:
        vectors = client.get_collection("notes").get(include=["embeddings"])["embeddings"]
    np.testing.assert_allclose(vectors, ENTRIES.vectors[~ENTRIES.is_ana], rtol=1e-5)


def test_writes_after_a_scrub_are_kept_and_found(connector, path):
    erase_ana(connector)
    vectors = ENTRIES.vectors + 5
    ids = [ENTRIES.ids[3], *(f"new{number}" for number in range(1, ENTRIES.count))]
    with open_client(path) as client:
        client.get_collection("notes").add(ids, vectors)
    with open_client(path) as client:
        notes = client.get_collection("notes")
        assert notes.count() == 2 * ENTRIES.count - ENTRIES.ana_count
        assert notes.query(vectors[:20], n_results=1)["ids"] == [[id] for id in ids[:20]]


def test_erasing_everyone_removes_the_copies_in_deleted_elements(connector, path):
    erase_ana(connector)
    connector.purge(select_subjects(*ENTRIES.users))
    assert list_residue(connector) == []
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert not any(vector.tobytes() in stored for vector in ENTRIES.vectors)
    connector.check()
    with open_client(path) as client:
        notes = client.get_collection("notes")
        notes.add(["new"], ENTRIES.vectors[:1])
        assert notes.query(ENTRIES.vectors[1], n_results=3)["ids"] == [["new"]]


@pytest.mark.parametrize(
    ("owner_name", "function_name"),
    [
        ("chroma_directory:ChromaDirectory", "apply_queued_deletions"),
        ("chroma_hnsw", "_copy_id_map"),
        ("chroma_scrub", "exchange_directories"),
        ("chroma_scrub", "_verify_tables"),
        ("chroma_scrub", "_clean_tables"),
    ],
)
def test_a_kill_at_any_step_loses_nothing(
    connector, path, expected_state, tmp_path, owner_name, function_name
):
    erase_and_kill(connector, owner_name, function_name)
    is_purged = function_name != "apply_queued_deletions"
    assert connector.count(select_subjects(ANA)) == (0 if is_purged else ENTRIES.ana_count)
    if is_purged:
        assert read_state(shutil.copytree(path, tmp_path / "killed")) == expected_state
    connector.purge(select_subjects(ANA))
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state


def test_an_open_directory_is_read_but_not_written(connector, path):
    connector.purge(select_subjects(ANA))
    with open_client(path) as client:
        client.get_collection("notes").query(ENTRIES.vectors[0])
        assert is_any_file_open(list(path.glob("*/header.bin")))
        assert connector.count(select_subjects("user1@example.com")) > 0
        assert connector.purge(select_subjects("nobody@example.com")) == {}
        with pytest.raises(StoreError, match="open"):
            connector.purge(select_subjects("user1@example.com"))
        (residue,) = list_residue(connector)
        assert not residue.lasting
        assert "open" in residue.text
        client.get_collection("notes").add(["concurrent"], ENTRIES.vectors[:1])
    assert list_residue(connector, again=True) == []
    assert ENTRIES.find_traces(path) == set()
    assert "concurrent" in read_state(path)["notes"][2]["ids"]


def test_a_client_that_starts_during_a_scrub_keeps_its_write(connector, path, monkeypatch):
    writer = multiprocessing.get_context("forkserver").Process(target=add_entry, args=(path,))
    exchange_directories = chroma_scrub.exchange_directories

    def start_writer_and_exchange(*paths):
        writer.start()
        process = psutil.Process(writer.pid)
        wait_until(lambda: any(file.path.endswith(".sqlite3") for file in process.open_files()))
        exchange_directories(*paths)

    connector.purge(select_subjects(ANA))
    with monkeypatch.context() as patch:
        patch.setattr(chroma_scrub, "exchange_directories", start_writer_and_exchange)
        assert not any(residue.lasting for residue in list_residue(connector))
    writer.join()
    assert writer.exitcode == 0
    assert list_residue(connector, again=True) == []
    assert ENTRIES.find_traces(path) == set()
    with open_client(path) as client:
        notes = client.get_collection("notes")
        assert notes.count() == ENTRIES.count - ENTRIES.ana_count + 1
        assert notes.query([9.0] * DIMENSION, n_results=1)["ids"] == [["concurrent"]]


def test_a_servers_directory_is_scrubbed_once_it_stops(path, template, expected_state):
    with run_server(path) as url:
        with pytest.raises(StoreError, match="no collection named other"):
            ChromaCollection("other", url=url, database="missing").check()
        connector = ChromaCollection("notes", path, url, "user")
        assert connector.purge(select_subjects(ANA)) == {ANA: ENTRIES.ana_count}
        (residue,) = list_residue(connector)
        assert residue.lasting
        shutil.copytree(template, other_path := path.with_name("other"))
        with open_client(other_path) as client:
            client.delete_collection("notes")
            create_collection(client, "notes", [])
        with pytest.raises(StoreError, match="not the directory of the server"):
            ChromaCollection("notes", other_path, url).check()
    with pytest.raises(StoreError, match="cannot be reached"):
        connector.check()
    assert list_residue(connector, again=True) == []
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state


def test_a_queued_write_that_chroma_has_not_applied_is_purged(connector, path, expected_state):
    with closing(sqlite3.connect(path / "chroma.sqlite3")) as database, database:
        database.execute(
            """INSERT INTO embeddings_queue (operation, topic, id, vector, encoding, metadata)
            SELECT 0, topic, 'queued', vector, encoding, json_object('user', ?)
            FROM embeddings_queue ORDER BY seq_id DESC LIMIT 1""",
            (ANA,),
        )
    assert connector.purge(select_subjects(ANA)) == {ANA: ENTRIES.ana_count + 1}
    assert list_residue(connector) == []
    assert read_state(path) == expected_state


def test_a_scrub_keeps_owners_and_modes(connector, path):
    def read_permissions():
        stats = {file: file.stat() for file in path.rglob("*")}
        return {file: (stat.st_uid, stat.st_gid, stat.st_mode) for file, stat in stats.items()}

    for file in path.rglob("*"):
        file.chmod(0o770 if file.is_dir() else 0o660)
        if os.geteuid() == 0:
            os.chown(file, 4321, 4321)
    expected = read_permissions()
    erase_ana(connector)
    assert read_permissions() == expected


def test_numbers_lists_and_holds(tmp_path):
    values = [7, 7.0, "7", True, 7.5, [7, 8], ["7", "bo"], ["cy", "dee"], 70]
    with open_client(tmp_path) as client:
        create_collection(client, "notes", [{"user": value} for value in values])
    connector = ChromaCollection("notes", tmp_path, field="user")
    exported = {
        entry.data["id"]: (entry.data["metadata"]["user"], entry.shared)
        for entry in connector.export(select_subjects("7"))
    }
    assert exported == {f"e{index}": (values[index], index > 2) for index in (0, 1, 2, 5, 6)}
    selection = select_subjects("7", "1", held=["bo"])
    assert connector.count(selection) == 4
    assert "legal hold" in str(connector.purge(selection)["7"])
    assert connector.purge(select_subjects("7")) == {"7": 1}
    by_entry_id = ChromaCollection("notes", tmp_path)
    assert by_entry_id.purge(Selection(frozenset(["e8"]))) == {"e8": 1}
    with open_client(tmp_path) as client:
        assert client.get_collection("notes").get()["ids"] == ["e3", "e4", "e7"]


def test_wrong_settings_fail_the_check(path, tmp_path):
    for connector, message in [
        (ChromaCollection("notes", path, field="usr"), "misspelt"),
        (ChromaCollection("note", path, field="user"), "no collection"),
        (ChromaCollection("notes", path, chroma_tenant="other"), "no collection"),
        (ChromaCollection("notes", tmp_path / "missing"), "not a Chroma directory"),
    ]:
        with pytest.raises(StoreError, match=message):
            connector.check()
    with closing(sqlite3.connect(path / "chroma.sqlite3")) as database, database:
        database.execute("INSERT INTO migrations VALUES ('metadb', 99, '', '', '')")
    with pytest.raises(StoreError, match="version 99"):
        ChromaCollection("notes", path).check()
