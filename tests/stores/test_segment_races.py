"""Searches while the writer merges, redacts and moves segments."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_helpers import make_entries, processes

from efface_stores.keyword import inverted_index
from efface_stores.segments.files import DataFiles
from efface_stores.segments.scope_cache import ScopeCache
from efface_stores.vector import embedding_cache

WRITES = {
    "merge": (lambda store: store.add(make_entries(1, [13])), {13}),
    "redaction": (lambda store: (store.purge({1: [2, 11]}), list(store.scrub([1]))), {2, 11}),
    "compaction": (lambda store: list(store.compact()), set()),
}


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("read_index", range(2))
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_the_reads_of_a_search(harness, monkeypatch, write, read_index):
    run_write, changed = WRITES[write]
    store = harness.open_store()
    store.add(make_entries(1, range(1, 10)))
    store.add(make_entries(1, [10, 11, 12]))
    real_read, offsets = DataFiles.read_bytes, []

    def read_after_write(files, file_id, offset, size):
        offsets.append(offset)
        if len(offsets) == read_index + 1:
            run_write(store)
        return real_read(files, file_id, offset, size)

    monkeypatch.setattr(DataFiles, "read_bytes", read_after_write)
    assert harness.create_finder()(1) == sorted(set(range(1, 13)) ^ changed)
    assert len(offsets) > 2


def test_a_search_after_each_write_of_a_redaction(harness, monkeypatch):
    store, generations = harness.open_store(), range(1, 1001)
    store.add(make_entries(1, generations))
    expected = sorted(set(generations) - store.purge({1: generations[::250]}))
    real_pwrite, results = os.pwrite, []

    def write_and_search(*arguments):
        written_count = real_pwrite(*arguments)
        results.append(harness.create_finder()(1))
        return written_count

    monkeypatch.setattr(os, "pwrite", write_and_search)
    list(store.scrub([1]))
    assert len(results) > 4
    assert all(result == expected for result in results)


def run_churn(harness, last_added, last_purged):
    """Add 1 to 400 one at a time, and purge and scrub the odd ones a little later."""
    store = harness.open_store()
    for generation in range(1, 401):
        store.add(make_entries(1, [generation]))
        last_added.value = generation
        if generation % 2 and generation > 10:
            store.purge({1: [generation - 10]})
            last_purged.value = generation - 10
        if generation % 7 == 0:
            list(store.scrub([1]))
        if generation % 30 == 0:
            list(store.compact())


def test_threads_search_while_another_process_writes(harness):
    last_added, last_purged = processes.RawValue("i"), processes.RawValue("i")
    writer = processes.Process(target=run_churn, args=(harness, last_added, last_purged))
    find, is_done = harness.create_finder(), threading.Event()

    def search_until_done():
        observed = set()
        while not is_done.is_set():
            added, purged = last_added.value, last_purged.value
            generations = find(1)
            assert len(generations) == len(set(generations))
            assert set(generations) >= set(range(2, added + 1, 2))
            assert set(generations).isdisjoint(range(1, purged + 1, 2))
            observed.add(added)
        return observed

    writer.start()
    with ThreadPoolExecutor(3) as pool:
        searches = [pool.submit(search_until_done) for _ in range(3)]
        writer.join()
        is_done.set()
    assert writer.exitcode == 0
    assert len(set().union(*(search.result() for search in searches))) > 3


@pytest.mark.usefixtures("small_segments")
def test_a_scope_larger_than_the_cache_is_searched_in_full(harness, monkeypatch):
    monkeypatch.setattr(embedding_cache, "_CACHE_BYTES", 8_000)
    monkeypatch.setattr(inverted_index, "_CACHE_BYTES", 50_000)
    harness.open_store().add(make_entries(1, range(1, 161)))
    find = harness.create_finder()
    assert find(1) == list(range(1, 161))
    reads, real_read = [], DataFiles.read_bytes
    monkeypatch.setattr(
        DataFiles, "read_bytes", lambda *arguments: reads.append(1) or real_read(*arguments)
    )
    assert find(1) == list(range(1, 161))
    assert 0 < len(reads) < 10


def test_a_reader_evicts_what_was_purged_without_another_search(harness):
    store, reader = harness.open_store(), harness.open_reader()
    for scope in 1, 2, 3:
        store.add(make_entries(scope, [scope, scope + 10]))
        assert reader.search(scope, harness.query, 1)
    store.purge({1: [1, 11], 2: [2]})
    reader.release_removed()
    assert reader._reader._cache.list_scopes() == [3]


def test_the_cache_evicts_the_least_recent_scope_and_drops_replaced_segments():
    cache = ScopeCache(30)
    for scope in 1, 2, 3:
        cache.add(scope, "old", scope, 10)
    cache.retain_keys(1, ["old"])
    cache.add(4, "old", 4, 10)
    assert [cache.get(scope, "old") for scope in (1, 2, 3, 4)] == [1, None, 3, 4]
    cache.retain_keys(4, ["new"])
    cache.add(4, "new", 5, 10)
    assert [cache.get(scope, "old") for scope in (1, 3, 4)] == [1, 3, None]
