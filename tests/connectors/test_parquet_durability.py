"""A Parquet rewrite survives a kill at each step, and keeps a concurrent write."""

import itertools
import os
import shutil
import sys

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from parquet_helpers import (
    ANA,
    BEN,
    CY,
    encode_table,
    make_table,
    purge_subjects,
    read_ids,
    read_names_and_bytes,
    write_file,
)

from efface_stores.connectors.parquet import atomic_replace


def test_a_purge_is_finished_after_a_kill_at_any_line_of_a_replacement(tmp_path):
    """A kill runs no handler, so it leaves the directory as a copy at that line has it."""
    directory, collector = tmp_path / "dataset", []
    pq.write_to_dataset(make_table(ANA, BEN), directory, metadata_collector=collector)
    pq.write_metadata(make_table(ANA).schema, directory / "_metadata", collector)
    snapshots, counter = {}, itertools.count()

    def take_snapshot(frame, event, argument):
        if frame.f_code.co_filename != atomic_replace.__file__:
            return None
        if (state := read_names_and_bytes(directory)) not in snapshots:
            snapshots[state] = shutil.copytree(directory, tmp_path / str(next(counter)))
        return take_snapshot

    previous_trace = sys.gettrace()
    sys.settrace(take_snapshot)
    try:
        purge_subjects(directory, ANA)
    finally:
        sys.settrace(previous_trace)

    assert len(snapshots) >= 10
    for snapshot in snapshots.values():
        assert read_ids(snapshot) in ([ANA, BEN], [BEN])
        assert purge_subjects(snapshot, ANA) in ({ANA: 1}, {})
        assert ANA.encode() not in read_names_and_bytes(snapshot)
        assert len(list(snapshot.iterdir())) == 2
        summarised = ds.parquet_dataset(snapshot / "_metadata").to_table()
        assert summarised["user_id"].to_pylist() == [BEN]


def overwrite_in_place(path):
    write_file(path, make_table(ANA, BEN, CY))


def overwrite_by_rename(path):
    write_file(path.with_name("new"), make_table(ANA, BEN, CY)).replace(path)


def run_before(monkeypatch, function_name, action):
    function = getattr(atomic_replace, function_name)

    def run_hook(*arguments):
        monkeypatch.setattr(atomic_replace, function_name, function)
        action()
        return function(*arguments)

    monkeypatch.setattr(atomic_replace, function_name, run_hook)


@pytest.mark.parametrize("overwrite", [overwrite_in_place, overwrite_by_rename])
@pytest.mark.parametrize(
    "step", ["copy_file_ownership", "_is_unchanged", "_exchange_files", "recover_temp_file"]
)
def test_a_concurrent_write_is_kept(tmp_path, monkeypatch, step, overwrite):
    path = write_file(tmp_path / "rows.parquet", make_table(ANA, BEN))
    run_before(monkeypatch, step, lambda: overwrite(path))
    assert "the application wrote" in str(purge_subjects(path, ANA)[ANA])
    assert read_ids(path) == [ANA, BEN, CY]
    assert purge_subjects(path, ANA) == {ANA: 1}
    assert (read_ids(path), list(tmp_path.iterdir())) == ([BEN, CY], [path])


def test_a_writer_that_opens_the_file_just_before_the_exchange_keeps_it(tmp_path, monkeypatch):
    path, descriptors = write_file(tmp_path / "rows.parquet", make_table(ANA, BEN)), []
    run_before(monkeypatch, "_exchange_files", lambda: descriptors.append(os.open(path, os.O_RDWR)))
    assert "has it open" in str(purge_subjects(path, ANA)[ANA])
    os.write(descriptors[0], encode_table(make_table(ANA, BEN, CY)))
    os.close(descriptors[0])
    assert read_ids(path) == [ANA, BEN, CY]


def test_a_write_that_a_killed_purge_displaced_is_restored(tmp_path, monkeypatch):
    path = write_file(tmp_path / "rows.parquet", make_table(ANA, BEN))

    def abort_purge():
        raise SystemExit

    run_before(monkeypatch, "_exchange_files", lambda: overwrite_by_rename(path))
    run_before(monkeypatch, "recover_temp_file", abort_purge)
    with pytest.raises(SystemExit):
        purge_subjects(path, ANA)
    assert read_ids(path) == [BEN]
    assert purge_subjects(path, ANA) == {ANA: 1}
    assert (read_ids(path), list(tmp_path.iterdir())) == ([BEN, CY], [path])
