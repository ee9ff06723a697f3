"""The `langgraph` connector, on databases that LangGraph's own checkpointers and stores fill."""

from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec
import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore
from langgraph.types import interrupt
from sql_servers import create_database
from vector_helpers import ANA, ANA_WORD, create_people, list_residue, select_subjects

from efface import StoreError
from efface.testing import ConnectorSuite
from efface_stores.connectors import langgraph_orphans
from efface_stores.connectors.langgraph_tables import LangGraphTables
from efface_stores.people import TableCount

BO = "bo@example.com"
ANA_LABEL = ANA.replace(".", "_")


class Application:
    def __init__(self, database, resources):
        self.database, self.resources = database, resources
        self.is_sqlite = database.dialect == "sqlite"
        self.address = database.url.removeprefix("sqlite:///")

    def open_component(self, component_class, **options):
        context = component_class.from_conn_string(self.address, **options)
        component = self.resources.enter_context(context)
        component.setup()
        return component

    def open_store(self, **options):
        return self.open_component(SqliteStore if self.is_sqlite else PostgresStore, **options)

    def compile_graph(self, on_step=lambda state: None):
        """Return a graph that calls `on_step` in a subgraph."""
        subgraph = StateGraph(MessagesState).add_node("step", on_step).add_edge(START, "step")
        builder = StateGraph(MessagesState).add_node("inner", subgraph.compile())
        saver = self.open_component(SqliteSaver if self.is_sqlite else PostgresSaver)
        return builder.add_edge(START, "inner").compile(saver)

    def connect(self, **settings):
        return self.resources.enter_context(closing(LangGraphTables(self.database.url, **settings)))

    def read_threads(self):
        """Return the rows of every checkpointer table, by thread."""
        names = ["writes"] if self.is_sqlite else ["checkpoint_blobs", "checkpoint_writes"]
        threads = {}
        for name in ("checkpoints", *names):
            for row in self.database.run_sql(f"SELECT * FROM {name}"):
                threads.setdefault(row[0], set()).add(repr(row))
        return threads

    def list_prefixes(self, table="store"):
        return {prefix for (prefix,) in self.database.run_sql(f"SELECT prefix FROM {table}")}


@pytest.fixture(params=["postgresql", "sqlite"])
def application(request, tmp_path):
    with ExitStack() as resources:
        yield Application(create_database(request.param, tmp_path), resources)


@pytest.fixture
def sqlite_application(tmp_path):
    with ExitStack() as resources:
        yield Application(create_database("sqlite", tmp_path), resources)


def make_config(thread_id, user_id=None):
    return {"configurable": {"thread_id": thread_id} | ({"user_id": user_id} if user_id else {})}


def send_message(graph, thread_id, user_id, text="hello"):
    graph.invoke({"messages": [("user", text)]}, make_config(thread_id, user_id), durability="sync")


def test_whole_threads_are_erased_and_the_others_are_unchanged(application):
    graph, connector = application.compile_graph(), application.connect()
    send_message(graph, "first", ANA.title(), ANA_WORD)
    send_message(graph, "first", None)
    send_message(graph, "second", ANA)
    send_message(graph, "other", BO, "bicycle")
    send_message(graph, "anonymous", None)
    assert application.database.run_sql("SELECT 1 FROM checkpoints WHERE checkpoint_ns <> ''")
    threads = application.read_threads()
    row_count = len(threads.pop("first")) + len(threads.pop("second"))

    connector.check()
    assert connector.purge(select_subjects("ana@example.com")) == {}
    entries = list(connector.export(select_subjects(ANA)))
    exported = msgspec.json.encode([entry.data for entry in entries]).decode()
    assert f'"content":"{ANA_WORD}"' in exported
    assert "bicycle" not in exported
    assert [entry.shared for entry in entries] == [False] * row_count
    assert connector.count(select_subjects(ANA)) == row_count
    assert connector.purge(select_subjects(ANA)) == {ANA: row_count}
    assert application.read_threads() == threads
    assert connector.purge(select_subjects(ANA)) == {}
    send_message(graph, "other", BO, "again")
    messages = graph.get_state(make_config("other")).values["messages"]
    assert [message.content for message in messages] == ["bicycle", "again"]


def test_a_scrub_removes_what_langgraphs_own_delete_leaves(sqlite_application):
    def embed_texts(texts):
        return [[float(len(text)), 1.0] for text in texts]

    application = sqlite_application
    graph = application.compile_graph()
    store = application.open_store(index={"dims": 2, "embed": embed_texts})
    for user_id, text in ((ANA, ANA_WORD), (BO, "bicycle")):
        send_message(graph, user_id, user_id, text)
        store.put(("memories", user_id.replace(".", "_")), "note", {"text": text})
    graph.checkpointer.delete_thread(ANA)
    store.delete(("memories", ANA_LABEL), "note")
    assert ANA_WORD.encode() in application.database.read_bytes()
    assert f"memories.{ANA_LABEL}" in application.list_prefixes("store_vectors")
    expected_results = [item.dict() for item in store.search(("memories",), query="bike")]

    connector = application.connect(namespace_index=1)
    assert connector.purge(select_subjects(ANA)) == {ANA: 1}
    assert list_residue(connector) == []
    assert [item.dict() for item in store.search(("memories",), query="bike")] == expected_results
    assert graph.get_state(make_config(BO)).values["messages"][0].content == "bicycle"
    stored = application.database.read_bytes()
    assert [text for text in (ANA_WORD, ANA, ANA_LABEL) if text.encode() in stored] == []


def test_a_shared_thread_is_erased_unless_the_other_person_is_held(application):
    graph, connector = application.compile_graph(), application.connect()
    for thread_id, user_id in (("shared", ANA), ("shared", BO), ("other", BO)):
        send_message(graph, thread_id, user_id)
    threads = application.read_threads()
    assert {entry.shared for entry in connector.export(select_subjects(ANA))} == {True}
    assert "legal hold" in str(connector.purge(select_subjects(ANA, held=[BO]))[ANA])
    assert application.read_threads() == threads
    assert connector.purge(select_subjects(ANA)) == {ANA: len(threads.pop("shared"))}
    assert application.read_threads() == threads


def test_a_thread_that_a_running_graph_writes_back_is_listed_and_erased_again(application):
    connector, purges = application.connect(), []
    graph = application.compile_graph(
        lambda state: purges.append(connector.purge(select_subjects(ANA)))
    )
    send_message(graph, "running", ANA, ANA_WORD)
    assert purges[0][ANA] > 0
    assert {id for page in connector.iter_ids() for id in page} == {ANA}
    connector.purge(select_subjects(ANA))
    assert application.read_threads() == {}


def test_another_persons_in_flight_writes_are_kept_and_counted(application, monkeypatch):
    delays = []
    monkeypatch.setattr(langgraph_orphans, "sleep", delays.append)
    graph, connector = application.compile_graph(), application.connect()
    send_message(graph, "first", ANA)
    config = {"configurable": {"thread_id": "new", "checkpoint_ns": "", "checkpoint_id": "1"}}
    graph.checkpointer.put_writes(config, [("messages", "bicycle")], "task")
    expected_threads = {"new": application.read_threads()["new"]}
    table = "writes" if application.is_sqlite else "checkpoint_writes"
    for method in (connector.preview_people, connector.erase_people):
        assert TableCount(table, "retained", 1, "NO-CHECKPOINT") in method(create_people(ANA))[ANA]
    assert application.read_threads() == expected_threads
    assert len(delays) == 1
    assert application.connect(field="thread_id").erase_people(create_people(ANA)) == {}

    graph.checkpointer.put(config, empty_checkpoint() | {"id": "1"}, {"user_id": BO}, {})
    assert graph.checkpointer.get_tuple(config).pending_writes == [("task", "messages", "bicycle")]
    assert connector.erase_people(create_people(ANA)) == {}


def test_orphan_rows_are_deleted_on_request_unless_a_checkpoint_follows(application, monkeypatch):
    def erase_and_interrupt(state):
        connector.purge(select_subjects(ANA))
        interrupt(ANA_WORD)

    monkeypatch.setattr(langgraph_orphans, "sleep", lambda seconds: None)
    connector = application.connect(orphan_rows="delete")
    graph = application.compile_graph(erase_and_interrupt)
    send_message(graph, "running", ANA)
    assert application.database.run_sql("SELECT 1 FROM checkpoints") == []
    config = {"configurable": {"thread_id": "new", "checkpoint_ns": "", "checkpoint_id": "1"}}
    graph.checkpointer.put_writes(config, [("messages", "hello")], "task")
    connector.erase_people(replace(create_people(ANA), may_have_holds=lambda: True))
    assert application.read_threads().keys() == {"running", "new"}

    def save_checkpoint(seconds):
        graph.checkpointer.put(config, empty_checkpoint(), {}, {})

    monkeypatch.setattr(langgraph_orphans, "sleep", save_checkpoint)
    application.connect(orphan_rows="delete").erase_people(create_people(ANA))
    assert {thread: len(rows) for thread, rows in application.read_threads().items()} == {"new": 2}


def test_only_whole_labels_at_the_index_match(application):
    store = application.open_store()
    erased = [("users", ANA_LABEL), ("users", ANA_LABEL.title(), "diet"), ("users", "5%_")]
    kept = [("users", f"{ANA_LABEL}_au"), ("users", ANA_LABEL.replace("_", "x")), ("users", "5ab")]
    kept += [
        ("users",),
        ("users", "bo@example_com", ANA_LABEL),
        ("orgs", ANA_LABEL),
        ("users", '"\\', "é"),
    ]
    for namespace in erased + kept:
        store.put(namespace, "key", {"text": "note"})
    connector = application.connect(namespace_index=1, namespace_roots=["users"])
    connector.check()
    assert ANA in {id for page in connector.iter_ids() for id in page}
    assert [entry.data["value"] for entry in connector.export(select_subjects("5%_"))] == [
        {"text": "note"}
    ]
    assert "legal hold" in str(connector.purge(select_subjects(ANA_LABEL, held=[ANA]))[ANA_LABEL])
    assert connector.purge(select_subjects(ANA, "5%_")) == {ANA: 2, "5%_": 1}
    assert application.list_prefixes() == set(map(".".join, kept))


def test_a_label_that_another_id_shares_is_refused(application):
    owner, other = "a_b@example.com", "a.b@example.com"
    send_message(application.compile_graph(), "thread", owner)
    application.open_store().put(("users", "a_b@example_com"), "key", {})
    connector = application.connect(namespace_index=1)
    assert "same namespace label" in str(connector.purge(select_subjects(other))[other])
    assert application.list_prefixes() == {"users.a_b@example_com"}
    connector.purge(select_subjects(owner))
    assert application.list_prefixes() == set()


def test_settings_that_would_overlook_rows_are_errors(application):
    with pytest.raises(StoreError, match="no table checkpoints"):
        application.connect().purge(select_subjects(ANA))
    send_message(application.compile_graph(), "thread", ANA)
    with pytest.raises(StoreError, match="misspelt"):
        application.connect(field="userid").check()
    application.open_store().put(("users", ANA_LABEL), "key", {})
    with pytest.raises(StoreError, match="Set `namespace_index`"):
        application.connect().purge(select_subjects(ANA))
    connector = application.connect(field="thread_id", namespace_index=[])
    assert connector.purge(select_subjects("thread"))["thread"] > 0
    assert (application.read_threads(), len(application.list_prefixes())) == ({}, 1)


def test_a_wrong_field_or_index_is_an_error_although_other_rows_match(application):
    send_message(application.compile_graph(), "thread", ANA)
    store = application.open_store()
    for namespace in (("users", ANA_LABEL), (ANA_LABEL.title(), "diet"), ("users", "bo")):
        store.put(namespace, "key", {})
    with pytest.raises(StoreError, match="misspelt"):
        application.connect(field="userId", namespace_index=[0, 1]).purge(select_subjects(ANA))
    for index, unlisted_index in ((0, 1), (1, 0), ([0, 2], 1)):
        outcomes = application.connect(namespace_index=index).purge(select_subjects(ANA))
        assert f"at index {unlisted_index}" in str(outcomes[ANA])
    assert (len(application.read_threads()), len(application.list_prefixes())) == (1, 3)
    application.connect(namespace_index=[0, 1]).purge(select_subjects(ANA))
    assert (application.read_threads(), application.list_prefixes()) == ({}, {"users.bo"})


@pytest.mark.parametrize(
    "settings",
    [{"url": "sqlite:///agent.db"}, {"namespace_index": -1}, {"dot_replacement": ""}],
)
def test_an_invalid_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LangGraphTables(**{"url": "sqlite:////agent.db"} | settings)


class TestSqliteCheckpoints(ConnectorSuite):
    many = 300
    saver_class, dialect = SqliteSaver, "sqlite"

    def open(self, folder, ids):
        self.database = create_database(self.dialect, folder)
        with ExitStack() as resources:
            saver = Application(self.database, resources).open_component(self.saver_class)
            for index, id in enumerate(ids):
                config = {"configurable": {"thread_id": str(index), "checkpoint_ns": ""}}
                saver.put(config, empty_checkpoint(), {"user_id": id}, {})
        return LangGraphTables(self.database.url)

    def held(self, folder):
        rows = self.database.run_sql("SELECT metadata FROM checkpoints")
        return [
            (metadata if isinstance(metadata, dict) else msgspec.json.decode(metadata))["user_id"]
            for (metadata,) in rows
        ]


class TestPostgresCheckpoints(TestSqliteCheckpoints):
    saver_class, dialect = PostgresSaver, "postgresql"
