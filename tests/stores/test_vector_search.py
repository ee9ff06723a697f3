import numpy as np
import pytest

from efface_stores.protocol import Entry, StoreError
from efface_stores.vector.embedding_cache import EmbeddingCache, VectorSearch


def pack_vector(numbers):
    return np.array(numbers, "<f4").tobytes()


def make_entry(generation, numbers, scope=1):
    return Entry(generation, scope, "", "", pack_vector(numbers))


@pytest.mark.usefixtures("small_segments")
def test_results_are_the_exact_nearest_by_cosine(tmp_path):
    rng = np.random.default_rng(7)
    vectors = (rng.normal(size=(300, 24)) * rng.uniform(0.01, 100, (300, 1))).astype("f4")
    store, search = EmbeddingCache(tmp_path, 24), VectorSearch(tmp_path, 24)
    for batch in np.array_split(rng.permutation(300), 70):
        store.add([make_entry(int(row) + 1, vectors[row]) for row in batch])
    store.add([make_entry(999, vectors[0], scope=2)])
    purged = store.purge({1: range(1, 301, 3)})
    for query, limit in zip(vectors[:4].astype(float), [1, 10, 50, 1000], strict=True):
        cosines = vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)
        rows = [row for row in np.argsort(-cosines) if row + 1 not in purged][:limit]
        assert search.search(1, pack_vector(query), limit) == [
            (row + 1, pytest.approx(cosines[row], abs=1e-5)) for row in rows
        ]


def test_zero_huge_and_tiny_vectors_get_true_scores(tmp_path):
    EmbeddingCache(tmp_path, 2).add(
        [
            make_entry(1, [0, 0]),
            make_entry(2, [3e38, 3e38]),
            make_entry(3, [1e-44, 0]),
            make_entry(4, [-1, 0]),
        ]
    )
    search = VectorSearch(tmp_path, 2).search
    expected = [(3, 1), (2, pytest.approx(0.5**0.5)), (1, 0), (4, -1)]
    assert search(1, pack_vector([1e30, 0]), 9) == expected
    assert [score for _, score in search(1, pack_vector([0, 0]), 9)] == [0, 0, 0, 0]
    assert search(1, pack_vector([1, 0]), 0) == []


@pytest.mark.parametrize("numbers", [[], [1, 2, 3], [1, np.nan], [np.inf, 1]])
def test_a_bad_vector_is_refused_and_nothing_is_written(tmp_path, numbers):
    with pytest.raises(StoreError, match="a vector"):
        EmbeddingCache(tmp_path, 2).add([make_entry(1, [1, 0]), make_entry(2, numbers, scope=2)])
    with pytest.raises(StoreError, match="a vector"):
        VectorSearch(tmp_path, 2).search(1, pack_vector(numbers), 1)
    assert [path.stat().st_size for path in tmp_path.glob("*.segments")] == [0]


def test_dimensions_are_never_mixed_but_old_vectors_can_still_be_erased(tmp_path):
    EmbeddingCache(tmp_path, 2).add([make_entry(1, [1, 0]), make_entry(2, [0, 1])])
    wider = EmbeddingCache(tmp_path, 3)
    with pytest.raises(StoreError, match="2 dimensions, not vectors of 3"):
        wider.add([make_entry(3, [1, 0, 0])])
    with pytest.raises(StoreError, match="2 dimensions, not vectors of 3"):
        VectorSearch(tmp_path, 3).search(1, pack_vector([1, 0, 0]), 1)
    assert wider.purge({1: [1]}) == {1}
    list(wider.scrub([1]))
    assert VectorSearch(tmp_path, 2).search(1, pack_vector([0, 1]), 9) == [(2, 1)]
