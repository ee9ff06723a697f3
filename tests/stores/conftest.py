import pytest
from store_helpers import KeywordHarness, VectorHarness

from efface_stores.keyword.term_format import TermFormat
from efface_stores.segments import catalog, store
from efface_stores.vector import embedding_cache


@pytest.fixture(params=[VectorHarness, KeywordHarness], ids=["embedding_cache", "inverted_index"])
def harness(request, tmp_path):
    return request.param(tmp_path / "store")


@pytest.fixture
def small_segments(monkeypatch):
    """Low limits, so that a few dozen entries cause merges, checkpoints and many short steps."""
    for segment_format in embedding_cache._VectorFormat, TermFormat:
        monkeypatch.setattr(segment_format, "tier_weights", (4, 8))
        monkeypatch.setattr(segment_format, "max_weight", 16)
    monkeypatch.setattr(catalog, "_MIN_CHECKPOINT_BYTES", 500)
    monkeypatch.setattr(store, "_STEP_SECONDS", -1)
    monkeypatch.setattr(store, "_EXTENTS_PER_STEP", 2)
