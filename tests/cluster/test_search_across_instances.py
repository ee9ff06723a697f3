"""One ranking of scopes whose slots are on different instances and hosts."""

import random

import pytest
from cluster_helpers import get_slot_owner

from efface_registry.repositories import search
from efface_workers.rpc import ranker

SCOPES = [f"team:{number}" for number in range(30)]
WORDS = ["soup", "bread", "olive", "lentil", "pear", "rice", "XK-42"]


def test_moving_slots_to_another_host_changes_no_ranking(stack, mem, other_host, monkeypatch):
    rng = random.Random(5)
    mem.write_many(
        {
            "scope": rng.choice(SCOPES),
            "key": str(number),
            "value": {"text": " ".join(rng.choices(WORDS, k=rng.randrange(1, 9))), "n": number},
        }
        for number in range(200)
    )
    mem.sync()
    monkeypatch.setattr(ranker, "MAX_PAGE_SIZE", 50)
    monkeypatch.setattr(search, "ROUTE_TTL_SECONDS", 3600)

    def run_searches():
        return [
            mem.search(SCOPES, "soup XK-42", mode=mode, filter=members, limit=20)
            for mode in ("keyword", "vector", "hybrid")
            for members in (None, {"n": {"$lt": 25}})
        ]

    expected = run_searches()
    assert all(len(hits) >= 10 for hits in expected)
    stores = "inverted_index", "embedding_cache"
    other_host.start(*(mem.add_instance(store, label="both") for store in stores), "search")
    for store in stores:
        mem.rebalance(store)
    assert mem.await_moves(120)
    for store in stores:
        assert len({get_slot_owner(stack, mem, store, scope) for scope in SCOPES}) > 1

    # The client still has the earlier routes in its cache.
    for hits, expected_hits in zip(run_searches(), expected, strict=True):
        assert [(hit.scope, hit.key) for hit in hits] == [
            (hit.scope, hit.key) for hit in expected_hits
        ]
        assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected_hits])
