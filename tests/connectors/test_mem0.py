"""The `mem0` connector, on stores that mem0 itself fills."""

import math
import pickle
import sqlite3
import struct
from contextlib import closing
from dataclasses import replace

import pytest
from mem0_helpers import StubModels, add_fact, open_memory
from vector_helpers import (
    ANA,
    ANA_WORD,
    create_people,
    erase_and_kill,
    list_residue,
    select_subjects,
)

from efface import StoreError
from efface.testing import ConnectorSuite
from efface_stores.connectors.mem0_memories import Mem0Memories
from efface_stores.people import TableCount

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect")

BO = "bo@example.com"
ANA_FACTS = [f"lives in {ANA_WORD}", f"works at {ANA_WORD}corp"]


@pytest.fixture(params=["qdrant", "chroma"])
def vector_store(request):
    return request.param


def connect_store(directory, vector_store="qdrant", **settings):
    settings = {"path": directory / "vectors"} | settings
    return Mem0Memories(directory / "history.db", vector_store, **settings)


def fill_store(directory, vector_store="qdrant"):
    with open_memory(directory, vector_store) as memory:
        add_fact(memory, ANA, ANA_FACTS[0], agent_id="a&user_id=x", run_id="run")
        memory.update(add_fact(memory, ANA.title(), ANA_FACTS[1]), f"left {ANA_WORD}corp")
        add_fact(memory, BO, "rides a bicycle", agent_id=f"a&user_id={ANA[:-1]}")
        add_fact(memory, BO, "plays chess")


def run_sql(directory, statement):
    with closing(sqlite3.connect(directory / "history.db", autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def read_other_person(directory, vector_store):
    with open_memory(directory, vector_store) as memory:
        results = memory.search("plays chess", filters={"user_id": BO}, threshold=0)["results"]
        assert results
        return results, [memory.history(result["id"]) for result in results]


def find_traces(directory):
    stored = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    vector = StubModels().embed(ANA_FACTS[0])
    # Chroma stores float32. Local Qdrant normalises, rounds and pickles each number separately.
    numbers = [struct.pack(">d", value / math.hypot(*vector)) for value in vector]
    encodings = [struct.pack("<8f", *vector), *(pickle.BINFLOAT + item[:4] for item in numbers)]
    traces = {
        "id": ANA.encode() in stored.lower(),
        "text": ANA_WORD.encode() in stored,
        "vector": any(encoding in stored for encoding in encodings),
    }
    return {kind for kind, is_present in traces.items() if is_present}


def test_all_four_parts_are_counted_exported_erased_and_scrubbed(tmp_path, vector_store):
    fill_store(tmp_path, vector_store)
    expected_results = read_other_person(tmp_path, vector_store)
    connector = connect_store(tmp_path, vector_store)
    connector.check()
    assert find_traces(tmp_path) == {"id", "text", "vector"}
    assert connector.erase_people(create_people("ana@example.com")) == {}

    tables = [entry.table for entry in connector.export_people(create_people(ANA))]
    expected_counts = {TableCount(table, "deleted", tables.count(table)) for table in tables}
    assert set(tables) == {"mem0", "mem0_entities", "history", "messages"}
    assert (tables.count("mem0"), tables.count("history"), tables.count("messages")) == (2, 3, 2)
    assert set(connector.preview_people(create_people(ANA))[ANA]) == expected_counts
    assert set(connector.erase_people(create_people(ANA))[ANA]) == expected_counts
    assert list_residue(connector) == []
    assert find_traces(tmp_path) == set()
    assert connector.erase_people(create_people(ANA)) == {}
    assert {id for page in connector.iter_ids() for id in page} == {BO}
    assert read_other_person(tmp_path, vector_store) == expected_results
    assert len(run_sql(tmp_path, "SELECT * FROM messages")) == 2


def test_deleted_history_without_an_owner_needs_a_setting(tmp_path, vector_store):
    fill_store(tmp_path, vector_store)
    with open_memory(tmp_path, vector_store) as memory:
        memory.delete(add_fact(memory, BO, "sold a canoe"))
    history = run_sql(tmp_path, "SELECT * FROM history")
    connector = connect_store(tmp_path, vector_store)
    for method in (connector.preview_people, connector.erase_people):
        with pytest.raises(StoreError, match="Set deleted_history"):
            method(create_people(ANA))
    with pytest.raises(StoreError, match="Set deleted_history"):
        connector.check()
    assert run_sql(tmp_path, "SELECT * FROM history") == history

    connector = replace(connector, deleted_history="keep")
    counts = connector.erase_people(create_people(ANA))[ANA]
    assert TableCount("history", "retained", 2, "DELETED-HISTORY") in counts
    expected_history = [row for row in history if ANA_WORD not in repr(row)]
    assert run_sql(tmp_path, "SELECT * FROM history") == expected_history


def test_an_entity_attributes_a_deleted_memory_to_its_owner(tmp_path, vector_store):
    with open_memory(tmp_path, vector_store) as memory:
        memory_ids = [add_fact(memory, ANA, ANA_FACTS[0]), add_fact(memory, BO, "sold a canoe")]
    with open_memory(tmp_path, vector_store) as memory:  # A new instance leaves the entities.
        for memory_id in memory_ids:
            memory.delete(memory_id)
    history = run_sql(tmp_path, "SELECT * FROM history")
    connector = connect_store(tmp_path, vector_store)
    connector.check()
    tables = [entry.table for entry in connector.export_people(create_people(ANA))]
    assert tables.count("history") == 2
    expected_counts = {TableCount(table, "deleted", tables.count(table)) for table in tables}
    assert set(connector.preview_people(create_people(ANA))[ANA]) == expected_counts
    assert set(connector.erase_people(create_people(ANA))[ANA]) == expected_counts
    assert list_residue(connector) == []
    assert find_traces(tmp_path) == set()
    assert run_sql(tmp_path, "SELECT * FROM history") == [
        row for row in history if "canoe" in repr(row)
    ]
    assert connector.erase_people(create_people(ANA)) == {}


def test_the_history_file_of_another_application_is_an_error(tmp_path, vector_store):
    fill_store(tmp_path, vector_store)
    with open_memory(tmp_path / "other", vector_store) as memory:
        add_fact(memory, BO, "sold a canoe")
    connector = connect_store(tmp_path, vector_store)
    misconfigured = replace(connector, history_path=tmp_path / "other/history.db")
    for method in (misconfigured.preview_people, misconfigured.erase_people):
        with pytest.raises(StoreError, match="history_db_path"):
            method(create_people(ANA))
    assert TableCount("history", "deleted", 3) in connector.erase_people(create_people(ANA))[ANA]


def test_deleted_history_is_cleared_on_request_unless_a_hold_exists(tmp_path, vector_store):
    fill_store(tmp_path, vector_store)
    with open_memory(tmp_path, vector_store, "other") as memory:
        add_fact(memory, BO, "is in another collection")
    with open_memory(tmp_path, vector_store) as memory:
        memory.delete_all(user_id=ANA)
        memory.delete_all(user_id=ANA.title())
    expected_results = read_other_person(tmp_path, vector_store)
    history = run_sql(tmp_path, "SELECT * FROM history")
    assert ANA_WORD in repr(history)
    assert find_traces(tmp_path / "vectors") >= {"id", "text"}

    connector = connect_store(tmp_path, vector_store, deleted_history="clear")
    counts = connector.erase_people(replace(create_people(ANA), may_have_holds=lambda: True))[ANA]
    assert TableCount("history", "retained", 5, "LEGAL-HOLD") in counts
    assert run_sql(tmp_path, "SELECT * FROM history") == history

    connector.erase_people(create_people(ANA))
    assert list_residue(connector) == []
    assert find_traces(tmp_path) == set()
    remaining = run_sql(tmp_path, "SELECT * FROM history")
    assert len(remaining) == len(history)
    assert {row for row in history if ANA_WORD not in repr(row)} <= set(remaining)
    assert read_other_person(tmp_path, vector_store) == expected_results


@pytest.mark.parametrize(
    "step",
    [
        ("mem0_memories:Mem0Memories", "_erase_history"),
        ("chroma_collection:ChromaCollection", "delete_entries"),
    ],
)
def test_a_retry_after_a_kill_reaches_the_history(tmp_path, step):
    fill_store(tmp_path, "chroma")
    erase_and_kill(connect_store(tmp_path, "chroma"), *step)
    connector = connect_store(tmp_path, "chroma")
    assert connector.purge(select_subjects(ANA))[ANA] > 0
    assert list_residue(connector) == []
    assert find_traces(tmp_path) == set()
    assert len(run_sql(tmp_path, "SELECT * FROM history")) == 2


def test_a_purge_waits_while_the_application_has_the_directory_open(tmp_path, vector_store):
    fill_store(tmp_path, vector_store)
    with open_memory(tmp_path, vector_store) as memory:
        with pytest.raises(StoreError, match="open"):
            connect_store(tmp_path, vector_store).purge(select_subjects(ANA))
        assert memory.get_all(filters={"user_id": ANA})["results"]


def test_a_wrong_name_is_an_error_and_an_older_file_is_not(tmp_path):
    fill_store(tmp_path)
    with pytest.raises(StoreError, match="no collection named memo"):
        connect_store(tmp_path, collection="memo").purge(select_subjects(ANA))
    with pytest.raises(StoreError, match="does not exist"):
        replace(connect_store(tmp_path), history_path=tmp_path / "x.db").purge(select_subjects(ANA))
    run_sql(tmp_path, "DROP TABLE messages")
    connector = connect_store(tmp_path)
    connector.check()
    assert {count.table for count in connector.erase_people(create_people(ANA))[ANA]} == {
        *("mem0", "mem0_entities", "history")
    }


def test_a_qdrant_server_is_named_as_residue(tmp_path):
    connector = connect_store(tmp_path, path=None, url="http://127.0.0.1")
    [residue] = connector.find_scrub_obstacles()
    assert residue.lasting
    assert "Qdrant server" in residue.text


class TestMemories(ConnectorSuite):
    """The suite needs one entry for each id, so these have no history row or message."""

    many = 100

    @pytest.fixture(autouse=True)
    def _allow_missing_history(self, monkeypatch):
        monkeypatch.setattr(Mem0Memories, "_require_related_history", lambda *_: None)

    def open(self, folder, ids):
        with open_memory(folder, "qdrant") as memory:
            payloads = [{"user_id": id, "data": "note"} for id in ids]
            vectors = list(map(memory.embedding_model.embed, ids))
            memory.vector_store.insert(vectors, payloads, list(range(len(ids))))
        return connect_store(folder)

    def held(self, folder):
        with open_memory(folder, "qdrant") as memory:
            return [point.payload["user_id"] for point in memory.vector_store.list(top_k=999)[0]]


class TestMessages(ConnectorSuite):
    many = 100

    def open(self, folder, ids):
        with open_memory(folder, "qdrant") as memory:
            from mem0.memory.main import _build_session_scope

            for id in ids:
                scope = _build_session_scope({"agent_id": "7", "user_id": id})
                memory.db.save_messages([{"role": "user", "content": id}], scope)
        return connect_store(folder)

    def held(self, folder):
        return [content for (content,) in run_sql(folder, "SELECT content FROM messages")]
