"""Opening the index directories that release 0.1.0 wrote."""

import itertools
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from efface_stores.keyword.inverted_index import InvertedIndex
from efface_stores.segments import released
from efface_stores.segments.reader import IndexRebuilding
from efface_stores.vector import embedding_cache
from efface_stores.vector.embedding_cache import EmbeddingCache, VectorSearch

ARCHIVE_PATH = Path(__file__).parents[1] / "compatibility/fixtures/home.tar.xz"
DIMENSION = 384
KIND = f"vectors of {DIMENSION} dimensions"


@pytest.fixture
def stores_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        members = [member for member in archive if member.name.startswith("stores/")]
        archive.extractall(tmp_path, members, filter="tar")
    return tmp_path / "stores"


def read_released_generations(directory):
    return {
        scope: sorted(
            generation
            for rows, _ in released.read_released_segments(directory, scope, KIND)
            for generation in rows
        )
        for scope in released.list_released_scopes(directory)
    }


def read_generations(store):
    return {scope: store.generations(scope) for scope in store.scopes()}


def test_vectors_are_converted_bit_for_bit_and_no_old_file_remains(stores_directory):
    directory = stores_directory / "embedding_cache/data"
    expected = read_released_generations(directory)
    old_bytes = b"".join(path.read_bytes() for path in directory.glob("*/*.seg"))
    entries = list(embedding_cache._read_released_entries(directory, list(expected), KIND))
    search = VectorSearch(directory, DIMENSION).search
    with pytest.raises(IndexRebuilding):
        search(entries[0].scope, entries[0].vector, 1)
    store = EmbeddingCache(directory, DIMENSION)
    assert (read_generations(store), store.needs_reconciliation) == (expected, True)
    store.mark_reconciled()
    [data_path] = {*directory.iterdir()} - {directory / "catalog"}
    new_bytes = data_path.read_bytes()
    assert len(entries) > 20
    for entry in entries:
        assert entry.vector in old_bytes
        assert entry.vector in new_bytes
        assert dict(search(entry.scope, entry.vector, 100))[entry.generation] == pytest.approx(1)


def test_a_conversion_resumes_after_an_interruption_at_any_step(stores_directory, monkeypatch):
    source, directory = stores_directory / "embedding_cache/data", stores_directory / "copy"
    for scope in released.list_released_scopes(source)[4:]:
        shutil.rmtree(source / str(scope))
    expected = read_released_generations(source)
    monkeypatch.setattr(embedding_cache, "_CONVERSION_SCOPE_COUNT", 2)

    def fail_at_call(real_call, counter, call_index):
        def call(*arguments, **options):
            if next(counter) >= call_index:
                raise InterruptedError
            return real_call(*arguments, **options)

        return call

    for call_index in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(source, directory)
        counter = itertools.count()
        with monkeypatch.context() as patch:
            for name in "pwrite", "fsync", "replace", "unlink", "rmdir":
                patch.setattr(os, name, fail_at_call(getattr(os, name), counter, call_index))
            try:
                EmbeddingCache(directory, DIMENSION)
                break
            except InterruptedError:
                pass
        store = EmbeddingCache(directory, DIMENSION)
        assert (read_generations(store), store.needs_reconciliation) == (expected, True)
        assert len(list(directory.iterdir())) == 2
    assert call_index > 20


def test_a_damaged_released_scope_is_left_to_reconciliation(stores_directory):
    directory = stores_directory / "embedding_cache/data"
    expected = read_released_generations(directory)
    damaged_scope, _ = expected.popitem()
    os.truncate(next((directory / str(damaged_scope)).glob("*.seg")), 50)
    store = EmbeddingCache(directory, DIMENSION)
    assert (read_generations(store), store.needs_reconciliation) == (expected, True)
    assert len(list(directory.iterdir())) == 2


def test_a_released_keyword_index_is_removed_for_a_rebuild(stores_directory):
    directory = stores_directory / "inverted_index/data"
    assert released.list_released_scopes(directory)
    store = InvertedIndex(directory)
    assert (store.scopes(), store.needs_reconciliation) == ([], True)
    assert len(list(directory.iterdir())) == 2
