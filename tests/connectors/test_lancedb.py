"""The LanceDB connector, on tables that LanceDB's own API has filled."""

import os
import shutil
import stat
import time
from dataclasses import replace

import lancedb
import pyarrow as pa
import pytest
from lancedb.index import FTS, Bitmap, BTree, HnswSq, IvfFlat, IvfPq, ZoneMap
from vector_helpers import ANA, DIMENSION, Entries, erase_and_kill, list_residue, select_subjects

from efface import StoreError
from efface.testing import ConnectorSuite
from efface_stores.connectors import lancedb_indexes, lancedb_scrub, lancedb_table
from efface_stores.connectors.lancedb_table import LanceDbTable

ENTRIES = Entries(300)
ROWS = pa.table(
    {
        "id": ENTRIES.ids,
        "user": ENTRIES.users,
        "text": ENTRIES.texts,
        "vector": pa.FixedSizeListArray.from_arrays(ENTRIES.vectors.ravel(), DIMENSION),
    }
)
ANA_PREDICATE = f"lower(user) = '{ANA}'"


def open_table(path):
    return lancedb.connect(path).open_table("notes")


def read_state(path):
    """Return the table's schema, index settings, rows and search results."""
    table = open_table(path)
    indexes = {
        index.name: (index.index_type, index.columns, index.index_details)
        for index in table.list_indices()
    }
    nearest = [
        table.search(vector).limit(5).to_arrow()["id"].to_pylist() for vector in ENTRIES.vectors[:6]
    ]
    matches = table.search("topic4", query_type="fts").limit(1000).to_arrow()["id"].to_pylist()
    rows = table.to_arrow().sort_by("id").to_pylist()
    return table.schema, indexes, rows, nearest, sorted(matches)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("lancedb")
    table = lancedb.connect(path).create_table("notes", ROWS[:200])
    table.add(ROWS[200:])
    table.create_index("user", config=ZoneMap(), name="bounds")
    table.create_index("id", config=BTree())
    table.create_index("text", config=FTS(with_position=True, stem=False))
    table.create_index("vector", config=IvfFlat(distance_type="dot", target_partition_size=100))
    return path


@pytest.fixture(scope="module")
def control(template, tmp_path_factory):
    """A table from which LanceDB's own delete has removed Ana."""
    path = shutil.copytree(template, tmp_path_factory.mktemp("control") / "lancedb")
    open_table(path).delete(ANA_PREDICATE)
    return path


@pytest.fixture(scope="module")
def expected_state(control):
    return read_state(control)


@pytest.fixture
def path(template, tmp_path):
    return shutil.copytree(template, tmp_path / "lancedb")


@pytest.fixture
def connector(path):
    return LanceDbTable(path, "notes", "user")


def erase_ana(connector):
    assert connector.purge(select_subjects(ANA)) == {ANA: ENTRIES.ana_count}
    assert list_residue(connector) == []


class TestTextColumn(ConnectorSuite):
    @pytest.fixture(autouse=True)
    def _reduce_page_size(self, monkeypatch):
        monkeypatch.setattr(lancedb_table, "_BATCH_SIZE", 100)

    def open(self, folder, ids):
        lancedb.connect(folder).create_table("notes", pa.table({"user": ids}))
        return LanceDbTable(folder, "notes", "user")

    def held(self, folder):
        return open_table(folder).to_arrow()["user"].to_pylist()


def test_lancedbs_own_delete_leaves_the_bytes(control):
    assert ENTRIES.find_traces(control) == {"id", "text", "vector"}


def test_a_scrub_after_a_skip_rewrites_only_a_table_that_has_changed(connector, path):
    assert list_residue(connector) == []
    version = open_table(path).version
    assert list_residue(connector) == []
    assert open_table(path).version == version
    open_table(path).delete(ANA_PREDICATE)
    assert connector.purge(select_subjects(ANA)) == {}
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(path) == set()


def test_an_erasure_leaves_no_bytes_and_changes_nothing_else(connector, path, expected_state):
    erase_ana(connector)
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state
    table = open_table(path)
    for version in table.list_versions():
        table.checkout(version["version"])
        assert table.stats()["num_deleted_rows"] == table.count_rows(ANA_PREDICATE) == 0


@pytest.mark.parametrize("config", [None, Bitmap()])
def test_a_fragment_of_one_person_leaves_no_index_entry_or_predicate(tmp_path, config):
    table = lancedb.connect(tmp_path).create_table("notes", ROWS.filter(~ENTRIES.is_ana))
    table.add(ROWS.filter(ENTRIES.is_ana))
    if config:
        table.create_index("user", config=config)
    erase_ana(LanceDbTable(tmp_path, "notes", "user"))
    assert ENTRIES.find_traces(tmp_path) == set()
    assert open_table(tmp_path).to_arrow() == ROWS.filter(~ENTRIES.is_ana)


@pytest.mark.parametrize(
    "config",
    [
        HnswSq("cosine", m=7, ef_construction=40, target_partition_size=200),
        IvfPq(num_sub_vectors=4, num_bits=4, max_iterations=3, target_partition_size=200),
    ],
)
def test_a_trained_index_keeps_its_settings(tmp_path, config):
    table = lancedb.connect(tmp_path).create_table("notes", ROWS)
    table.create_index("vector", config=config)
    (before,) = table.list_indices()
    erase_ana(LanceDbTable(tmp_path, "notes", "user"))
    (after,) = open_table(tmp_path).list_indices()
    assert (after.index_type, after.index_details) == (before.index_type, before.index_details)


def test_an_index_with_too_few_rows_left_to_train_is_kept(tmp_path):
    table = lancedb.connect(tmp_path).create_table("notes", ROWS[:260])
    table.create_index("vector", config=IvfPq(num_sub_vectors=2, max_iterations=2))
    connector = LanceDbTable(tmp_path, "notes", "user")
    connector.purge(select_subjects(ANA))
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(tmp_path) == set()
    table = open_table(tmp_path)
    assert [index.name for index in table.list_indices()] == ["vector_idx"]
    assert table.search(ENTRIES.vectors[0]).limit(1).to_list()[0]["id"] == ENTRIES.ids[0]


def test_an_index_of_an_unknown_type_is_named_until_it_is_dropped(connector, path, monkeypatch):
    monkeypatch.delitem(lancedb_indexes._CONFIG_CLASSES, "zonemap")
    connector.purge(select_subjects(ANA))
    (residue,) = list_residue(connector)
    assert residue.lasting
    assert "index bounds" in residue.text
    open_table(path).drop_index("bounds")
    assert list_residue(connector, again=True) == []
    assert ENTRIES.find_traces(path) == set()


def test_erasing_everyone_leaves_a_usable_table(connector, path):
    connector.purge(select_subjects(*ENTRIES.users))
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(path) == set()
    table = open_table(path)
    table.add(ROWS[:1])
    assert len(table.list_indices()) == 4
    assert table.search(ENTRIES.vectors[1]).to_arrow()["id"].to_pylist() == ENTRIES.ids[:1]


@pytest.mark.parametrize("kind", ["tag", "branch"])
def test_a_tag_or_branch_is_named_until_it_is_deleted(connector, path, kind):
    table = open_table(path)
    references = table.tags if kind == "tag" else table.branches
    references.create("release", *([table.version] if kind == "tag" else []))
    connector.purge(select_subjects(ANA))
    (residue,) = list_residue(connector)
    assert residue.lasting
    assert f"{kind} release" in residue.text
    assert connector.find_scrub_obstacles() == [residue]
    references.delete("release")
    assert list_residue(connector, again=True) == []
    assert ENTRIES.find_traces(path) == set()


def test_an_uncommitted_file_delays_the_cleanup_and_is_then_named(connector, path, expected_state):
    data_directory = path / "notes.lance/data"
    uncommitted = data_directory / "uncommitted.lance"
    shutil.copyfile(next(data_directory.iterdir()), uncommitted)
    connector.purge(select_subjects(ANA))
    (residue,) = list_residue(connector)
    assert "write in progress" in residue.text
    assert not residue.lasting
    assert open_table(path).list_versions()[0]["version"] == 1
    os.utime(uncommitted, (time.time() - 3600,) * 2)
    (residue,) = list_residue(connector, again=True)
    assert residue.lasting
    assert open_table(path).list_versions()[0]["version"] > 1
    assert "1 files belong to an unfinished or failed write" in residue.text
    assert list_residue(replace(connector, max_write_seconds=1800)) == []
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state


def test_the_files_of_a_failed_commit_are_removed(connector, path, expected_state, tmp_path):
    copy_path = shutil.copytree(path, tmp_path / "copy")
    open_table(copy_path).create_index("user", config=Bitmap())
    open_table(copy_path).delete(ANA_PREDICATE)
    for name in ("_indices", "_transactions"):
        directory = f"notes.lance/{name}"
        shutil.copytree(copy_path / directory, path / directory, dirs_exist_ok=True)
    for file in path.rglob("*"):
        os.utime(file, (time.time() - 3600,) * 2)
    erase_ana(connector)
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state


@pytest.mark.parametrize("function_name", ["rebuild_index", "_remove_old_versions"])
def test_concurrent_writes_are_kept(connector, path, monkeypatch, function_name):
    stale_table, function = open_table(path), getattr(lancedb_scrub, function_name)
    new_ids = []

    def add_row():
        new_ids.append(f"new{len(new_ids)}")
        stale_table.add([ROWS.to_pylist()[0] | {"id": new_ids[-1]}])

    def write_around_call(*arguments):
        add_row()
        function(*arguments)
        add_row()

    monkeypatch.setattr(lancedb_scrub, function_name, write_around_call)
    erase_ana(connector)
    assert ENTRIES.find_traces(path) == set()
    expected_ids = ROWS.filter(~ENTRIES.is_ana)["id"].to_pylist() + new_ids
    assert new_ids
    assert sorted(open_table(path).to_arrow()["id"].to_pylist()) == sorted(expected_ids)


@pytest.mark.parametrize(
    ("owner_name", "function_name"),
    [
        ("lancedb_scrub", "build_index_config"),
        ("lancedb_scrub", "rebuild_index"),
        ("lancedb_scrub:TableScrub", "_rewrite_table"),
    ],
)
def test_a_kill_at_any_step_loses_nothing(
    connector, path, expected_state, owner_name, function_name
):
    erase_and_kill(connector, owner_name, function_name)
    assert read_state(path) == expected_state
    assert list_residue(connector) == []
    assert ENTRIES.find_traces(path) == set()
    assert read_state(path) == expected_state


def test_new_files_get_the_tables_owner_and_mode(connector, path):
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    for file in path.rglob("*"):
        file.chmod(0o770 if file.is_dir() else 0o660)
        os.chown(file, owner, -1)
    previous_umask = os.umask(0o077)
    try:
        erase_ana(connector)
    finally:
        os.umask(previous_umask)
    stats = [file.stat() for file in path.rglob("*")]
    assert {(file.st_uid, stat.filemode(file.st_mode)) for file in stats} == {
        (owner, "drwxrwx---"),
        (owner, "-rw-rw----"),
    }


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("user", pa.array([7, 70, None], pa.int32())),
        ("user", pa.array([7, 2**64 - 1, None], pa.uint64())),
        ("user", pa.array([7.0, 7.5, None])),
        ("user", pa.array(["7", "70", None]).dictionary_encode()),
        ("user", pa.array([[8, 7, 7], [70, None], None], pa.list_(pa.int32()))),
        ("user", pa.array([["8", "7"], [], None], pa.large_list(pa.large_string()))),
        ("user.Owner Id", pa.array([{"Owner Id": "7"}, {"Owner Id": "70"}, {"Owner Id": None}])),
    ],
)
def test_ids_are_found_in_each_column_type(tmp_path, field, values):
    lancedb.connect(tmp_path).create_table("notes", pa.table({"user": values, "n": [0, 1, 2]}))
    connector = LanceDbTable(tmp_path, "notes", field)
    assert [entry.data["n"] for entry in connector.export(select_subjects("7"))] == [0]
    assert connector.purge(select_subjects("7", "9" * 30)) == {"7": 1}
    assert open_table(tmp_path).to_arrow()["n"].to_pylist() == [1, 2]


def test_a_row_shared_with_a_held_person_stays(tmp_path):
    users = [[ANA], [ANA.upper(), "bo"], [ANA, "cy"], ["cy"]]
    lancedb.connect(tmp_path).create_table("notes", pa.table({"users": users}))
    connector, selection = (
        LanceDbTable(tmp_path, "notes", "users"),
        select_subjects(ANA, held=["bo"]),
    )
    assert [entry.shared for entry in connector.export(selection)] == [False, True, True]
    assert connector.count(selection) == 2
    assert "legal hold" in str(connector.purge(selection)[ANA])
    assert open_table(tmp_path).to_arrow()["users"].to_pylist() == [users[1], users[3]]
    assert connector.purge(select_subjects(ANA)) == {ANA: 1}


def test_wrong_settings_fail_the_check(path):
    for arguments, message in [
        ((path, "notes", "usr"), "no column usr"),
        ((path, "notes", "vector"), "must hold strings"),
        ((path, "note", "user"), "no table named note"),
        ((path / "missing", "notes", "user"), "no table named notes"),
    ]:
        with pytest.raises(StoreError, match=message):
            LanceDbTable(*arguments).check()
    assert not (path / "missing").exists()
