import os
import random
import stat
from collections import defaultdict

import psutil
import pytest
from store_helpers import make_entries

from efface_stores.protocol import StoreCorrupt, StoreError
from efface_stores.segments import catalog
from efface_stores.segments import store as store_module
from efface_stores.segments.catalog import CatalogCorrupt
from efface_stores.segments.reader import IndexRebuilding
from efface_stores.segments.scope_map import ScopeMap

MAX_NUMBER = 2**63 - 1
OPERATION_WEIGHTS = {
    "add": 40,
    "purge": 16,
    "scrub step": 14,
    "compaction step": 14,
    "scrub": 4,
    "drop": 1,
    "open": 1,
}


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("seed", range(2))
def test_a_store_agrees_with_a_plain_model(harness, seed):
    rng = random.Random(seed)
    store, find = harness.open_store(), harness.create_finder()
    model = defaultdict(set)
    scrub_steps = compaction_steps = iter(())
    purged_before_scrub = set()
    purged = set()
    for _ in range(300):
        scope = rng.randrange(3)
        universe = range(scope * 1000 + 1, scope * 1000 + 90)
        match rng.choices(list(OPERATION_WEIGHTS), OPERATION_WEIGHTS.values()):
            case ["add"]:
                added = rng.choices(universe, k=rng.choice([1, 1, 1, 2, 5, 40]))
                store.add(make_entries(scope, added))
                model[scope].update(added)
                purged.difference_update(added)
                purged_before_scrub.difference_update(added)
            case ["purge"]:
                targets = set(rng.sample(universe, rng.choice([1, 3, 10, 80])))
                assert store.purge({scope: targets}) == targets & model[scope]
                model[scope] -= targets
                purged |= targets
            case ["scrub step"]:
                if next(scrub_steps, "finished") == "finished":
                    assert not harness.find_residue(purged_before_scrub)
                    scrub_steps, purged_before_scrub = store.scrub(range(3)), set(purged)
            case ["compaction step"]:
                if next(compaction_steps, "finished") == "finished":
                    compaction_steps = store.compact()
            case ["scrub"]:
                list(store.scrub([scope]))
                assert harness.find_residue(universe) == model[scope]
            case ["drop"]:
                store.drop(scope)
                model[scope].clear()
                assert not harness.find_residue(universe)
            case ["open"]:
                store, purged_before_scrub = harness.open_store(), set()
                scrub_steps = compaction_steps = iter(())
        assert store.generations(scope) == find(scope) == sorted(model[scope])
        assert set(store.scopes()) == {scope for scope, stored in model.items() if stored}
        assert not store.needs_reconciliation
    assert find([0, 1, 2, 2]) == sorted(set().union(*model.values()))


def test_a_scope_map_agrees_with_a_dict():
    rng, model, scope_map = random.Random(1), {}, ScopeMap()
    for _ in range(200):
        changes = {rng.randrange(30): rng.randbytes(rng.randrange(3)) for _ in range(8)}
        scope_map.changes.update(changes)
        model = {scope: value for scope, value in (model | changes).items() if value}
        if rng.random() < 0.5:
            scope_map = ScopeMap(*scope_map.build_arrays())
        assert scope_map.list_scopes() == sorted(model)
        assert all(scope_map.get_value(scope) == model.get(scope, b"") for scope in range(31))


@pytest.mark.parametrize("row_count", [3, 100])
def test_a_purge_hides_an_entry_and_a_scrub_zeroes_it_in_place(harness, row_count):
    store, generations = harness.open_store(), range(1, row_count + 1)
    store.add(make_entries(1, generations))
    [segment] = harness.read_segments(1)
    assert store.purge({1: [1, 999], 5: [2]}) == {1}
    assert harness.create_finder()(1) == list(generations[1:])
    assert harness.find_residue([1, 2]) == {1, 2}
    list(store.scrub([1]))
    assert harness.find_residue([1, 2]) == {2}
    assert harness.create_finder()(1) == list(generations[1:])
    assert [current.extent for current in harness.read_segments(1)] == [segment.extent]


@pytest.mark.parametrize("action", ["a scrub of any scope", "a restart"])
def test_a_fully_purged_scope_leaves_no_bytes_even_if_it_was_written_again(harness, action):
    store = harness.open_store()
    store.add(make_entries(1, [1, 2, 3]) + make_entries(2, [4]))
    store.purge({1: [1]})
    assert store.purge({1: [2, 3]}) == {2, 3}
    store.add(make_entries(1, [5]))
    assert store.purge({1: [5]}) == {5}
    assert (store.scopes(), harness.create_finder()(1)) == ([2], [])
    assert harness.find_residue([2, 3]) == {2, 3}
    harness.open_store() if action == "a restart" else list(store.scrub([]))
    assert harness.find_residue(range(1, 6)) == {4}


def test_the_number_of_files_and_fsyncs_does_not_depend_on_the_scopes(harness, monkeypatch):
    store, fsync_calls, real_fsync = harness.open_store(), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: fsync_calls.append(real_fsync(descriptor)))
    scopes = {scope: range(scope * 40 + 1, scope * 40 + 41) for scope in range(60)}
    store.add([entry for scope in scopes for entry in make_entries(scope, scopes[scope])])
    assert len(fsync_calls) == 2
    store.purge({scope: scopes[scope][: 40 if scope % 2 else 3] for scope in scopes})
    assert len(fsync_calls) == 3
    list(store.scrub(scopes))
    assert (len(fsync_calls), len(harness.list_files())) == (5, 2)


def test_a_purge_that_does_not_reach_the_file_is_an_error(harness, monkeypatch):
    store = harness.open_store()
    store.add(make_entries(1, [1, 2]))
    monkeypatch.setattr(catalog, "write_fully", lambda *_: None)
    with pytest.raises(StoreError, match="lacks a change"):
        store.purge({1: [1]})


def test_the_largest_and_smallest_numbers_are_stored(harness):
    store = harness.open_store()
    store.add(make_entries(MAX_NUMBER, [MAX_NUMBER, 1]) + make_entries(0, [2]))
    assert store.scopes() == [0, MAX_NUMBER]
    assert harness.create_finder()(MAX_NUMBER) == [1, MAX_NUMBER]
    assert store.purge({MAX_NUMBER: [MAX_NUMBER]}) == {MAX_NUMBER}
    assert harness.create_finder()(MAX_NUMBER) == [1]


def test_single_writes_and_churn_leave_few_segments_and_bounded_space(harness, monkeypatch):
    monkeypatch.setattr(store_module, "_MIN_COMPACTION_BYTES", 0)
    monkeypatch.setattr(catalog, "_MIN_CHECKPOINT_BYTES", 2000)
    store, rng, live, sizes = harness.open_store(), random.Random(1), [], []
    for entry in make_entries(1, range(1, 501)):
        store.add([entry])
        live.append(entry.generation)
        if len(live) > 100:
            store.purge({1: [live.pop(rng.randrange(100))]})
        if entry.generation % 20 == 0:
            list(store.scrub([1]))
            if store.needs_compaction:
                list(store.compact())
            sizes.append(len(harness.read_all_bytes()))
            assert len(harness.read_segments(1)) < 45
    assert max(sizes[15:]) < 1.5 * max(sizes[:15])
    assert store.generations(1) == sorted(harness.find_residue(range(1, 501))) == live


def test_compaction_returns_the_space_of_erased_entries(harness, monkeypatch):
    monkeypatch.setattr(store_module, "_MIN_COMPACTION_BYTES", 0)
    store = harness.open_store()
    store.add(make_entries(1, range(1, 1001)) + make_entries(2, [1001, 1002]))
    assert not store.needs_compaction
    store.purge({1: range(1, 1001), 2: [1001]})
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "_MIN_FREE_BYTES", 2**62)
        assert not store.needs_compaction
    assert store.needs_compaction
    list(store.compact())
    [data_path], [segment] = harness.list_files("*.segments"), harness.read_segments(2)
    assert (data_path.stat().st_size, segment.row_count) == (segment.size, 1)
    assert (store.needs_compaction, harness.find_residue([1, 1001, 1002])) == (False, {1002})


def test_only_the_owner_can_read_the_files(harness):
    harness.open_store().add(make_entries(1, [1]))
    paths = [harness.directory, *harness.directory.rglob("*")]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_no_file_stays_open_or_mapped(harness):
    store, find = harness.open_store(), harness.create_finder()
    store.add(make_entries(1, [1, 2]))
    store.purge({1: [1]})
    assert find(1) == [2]
    process = psutil.Process()
    files = process.open_files() + getattr(process, "memory_maps", list)()
    assert not [file for file in files if str(harness.directory) in file.path]


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize("part", ["head", "row", "payload"])
def test_a_damaged_segment_is_reported_and_a_drop_removes_it(harness, part, row_count):
    store = harness.open_store()
    store.add(make_entries(1, range(1, row_count + 1)) + make_entries(2, [99]))
    [path], [segment] = harness.list_files("*.segments"), harness.read_segments(1)
    payload_offset = path.read_bytes().index(harness.get_needle(2))
    flip_bit(path, {"head": 3, "row": segment.head_size + 5, "payload": payload_offset}[part])
    find = harness.create_finder()
    for read in find, store.generations:
        with pytest.raises(StoreCorrupt) as raised:
            read(1)
        assert raised.value.scope == 1
    store.drop(1)
    assert (find(1), find(2), store.scopes()) == ([], [99], [2])
    assert harness.find_residue([1, 99]) == {99}


def test_a_damaged_scope_fails_a_purge_before_anything_is_purged(harness):
    store = harness.open_store()
    store.add(make_entries(2, [2, 3]) + make_entries(1, [1]))
    flip_bit(*harness.list_files("*.segments"), 0)
    with pytest.raises(StoreCorrupt):
        store.purge({1: [1], 2: [2]})
    assert store.purge({1: [1]}) == {1}


CATALOG_DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "of a later format": lambda path: flip_bit(path, 4),
    "changed in the first frame": lambda path: flip_bit(path, 36),
    "changed in the last frame": lambda path: flip_bit(path, -1),
}


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize("damage", CATALOG_DAMAGE)
def test_a_damaged_catalog_never_undoes_a_purge(harness, damage, is_restarted):
    store = harness.open_store()
    store.add(make_entries(1, [1, 2]))
    store.purge({1: [1]})
    CATALOG_DAMAGE[damage](harness.directory / "catalog")
    find = harness.create_finder()
    with pytest.raises(CatalogCorrupt):
        find(1)
    # A running writer restores the file from memory. A new one discards the data files.
    store, expected = (harness.open_store(), []) if is_restarted else (store, [2])
    assert (len(store.scopes()), store.needs_reconciliation) == (len(expected), True)
    with pytest.raises(IndexRebuilding):
        find(1)
    store.mark_reconciled()
    list(store.scrub([1]))
    assert find(1) == sorted(harness.find_residue([1, 2])) == expected


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5)])
def test_a_lost_or_truncated_data_file_requires_reconciliation(harness, damage):
    store = harness.open_store()
    store.add(make_entries(1, [1, 2]))
    damage(*harness.list_files("*.segments"))
    store.add(make_entries(2, [3]))
    assert store.needs_reconciliation
    assert harness.open_store().needs_reconciliation
    with pytest.raises(StoreCorrupt):
        store.generations(1)
    assert store.generations(2) == [3]
