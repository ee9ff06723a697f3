"""Items that a store or the embedder raises on, every time."""

from pathlib import Path

import pytest
from cluster_helpers import get_instance, get_slot_owner
from harness import compute_scope_number, make_canary, search_keys, wait_until

import efface

FAULTY_WORKER = Path(__file__).with_name("faulty_worker.py")


def build_rows(scope, count, word):
    return [{"scope": scope, "key": f"{word}-{n}", "value": f"{word} note"} for n in range(count)]


def test_texts_that_cannot_be_embedded_block_no_write_tenant_or_slot(stack, mem):
    # They come first in their scope, and are too many to all be in backoff at once.
    mem.write_many(build_rows("org:a", 60, "poison") + build_rows("org:a", 20, "valid"))
    try:
        wait_until(lambda: len(search_keys(mem, "org:a", "note", "vector")) == 20)
        other = mem.for_tenant(f"{mem.tenant}-other")
        other.write_many(build_rows("org:a", 20, "valid"))
        other.sync()
        assert len(search_keys(other, "org:a", "note", "vector")) == 20
        with pytest.raises(efface.Unavailable, match="embedding_cache"):
            mem.sync(timeout=0.1)

        owner = get_slot_owner(stack, mem, "embedding_cache", "org:a")
        new_owner = stack.run_cli_json("stores", "add", "embedding_cache")["name"]
        mem.drain_instance(owner, reason="OPS-1")
        assert mem.await_moves(120)
        assert get_instance(mem, new_owner).slots > 0
        assert len(search_keys(mem, "org:a", "note", "vector")) == 20
        assert stack.run_sql("SELECT count(*) FROM efface.backlog") == [(60,)]
    finally:
        mem.forget_tenant()
    wait_until(lambda: not stack.run_sql("SELECT 1 FROM efface.backlog"))


def test_items_that_a_store_raises_on_block_no_others_and_finish_once_the_fault_is_removed(
    stack, mem, other_host
):
    name = mem.add_instance("inverted_index", label="faulty")
    other_host.run(name, FAULTY_WORKER, other_host.home, name)
    other_host.start("search")
    mem.rebalance("inverted_index")
    assert mem.await_moves(120)
    scopes = (f"org:{number}" for number in range(1000))
    owned_scopes = (
        scope for scope in scopes if get_slot_owner(stack, mem, "inverted_index", scope) == name
    )
    failing_scope, healthy_scope = next(owned_scopes), next(owned_scopes)
    subjects = [f"person-{number}" for number in range(400)]
    mem.write_many(
        {"scope": failing_scope, "key": subject, "value": "old", "subjects": [subject]}
        for subject in subjects
    )
    mem.write_many(
        build_rows(failing_scope, 40, "deleted") + build_rows(healthy_scope, 1, "deleted")
    )
    mem.write(healthy_scope, "ana", "old", subjects=["ana"])
    mem.sync()

    (fault_path := other_host.home / "faults").write_text(
        str(compute_scope_number(mem, failing_scope))
    )
    try:
        # So many that one of them is always due for a retry.
        failing_requests = list(mem.forget_subjects(subjects, wait="fenced"))
        mem.delete_scope(failing_scope)
        mem.delete(healthy_scope, "deleted-0")
        unstorable = f"unstorable {(word := make_canary())}"
        mem.write_many(
            build_rows(healthy_scope, 40, unstorable) + build_rows(healthy_scope, 20, "valid")
        )

        assert "inverted_index" in mem.forget_subject("ana", wait="scrubbed").cascaded
        wait_until(lambda: len(search_keys(mem, healthy_scope, "note")) == 20)
        backlog_query = "SELECT task::text, count(*) FROM efface.backlog GROUP BY 1 ORDER BY 1"
        wait_until(lambda: stack.run_sql(backlog_query) == [("index", 40), ("purge", 40)])
        assert mem.receipt(failing_requests[-1].id).pending == ["inverted_index"]
        assert mem.status().watermark == failing_requests[0].position - 1
        assert word not in (other_host.home / f"{name}.log").read_text()
    finally:
        fault_path.unlink()

    for request in failing_requests:
        assert "inverted_index" in mem.receipt(request.id, wait="erased").cascaded
    wait_until(lambda: stack.run_sql(backlog_query) == [])
    assert len(search_keys(mem, healthy_scope, "note")) == 60
    assert mem.audit().findings == []
    mem.drain_instance(name, reason="OPS-1")
    assert mem.await_moves(120)
