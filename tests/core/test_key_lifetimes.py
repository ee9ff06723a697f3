"""When each kind of generation loses its key."""

import pytest
from harness import KEYRING, Stack, wait_until
from scrub_helpers import run_routine_scrub, run_scrub, write_and_roll_back


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A stack of its own, since the tests age tombstones and start routine scrubs."""
    stack = Stack(tmp_path_factory.mktemp("key-lifetimes")).start()
    yield stack
    stack.stop()


def test_a_forgotten_record_loses_its_key_with_the_request(stack, mem):
    key_ids = [stack.get_key_id(mem.write(f"user:{name}", "k", "text")) for name in ("ana", "ben")]
    mem.forget_subject("ana", wait="scrubbed")
    assert [*map(stack.has_key, key_ids)] == [False, True]


def test_a_held_record_keeps_its_key_until_the_release(stack, mem):
    key_ids = [
        stack.get_key_id(mem.write("org:a", str(index), "text", subjects=subjects))
        for index, subjects in enumerate([["ana"], ["ana", "ben"], ["ben"]])
    ]
    mem.hold("ben", reason="CASE-1")
    assert mem.forget_subject("ana", wait="fenced").held == 1
    mem.sync()
    run_scrub(mem)
    wait_until(lambda: not stack.has_key(key_ids[0]))
    assert [*map(stack.has_key, key_ids)] == [False, True, True]
    mem.release("ben", reason="CASE-1", wait="scrubbed")
    assert [*map(stack.has_key, key_ids)] == [False, False, True]


def test_an_expired_record_loses_its_key_at_the_routine_scrub(stack, mem):
    generations = [mem.write(f"user:{name}", "k", "text") for name in ("ana", "ben")]
    key_ids = [*map(stack.get_key_id, generations)]
    stack.expire_record(generations[0])
    run_routine_scrub(stack, generations[:1])
    assert [*map(stack.has_key, key_ids)] == [False, True]


def overwrite_and_delete(memory, name):
    """Return an overwritten and a deleted generation of the subject `name`."""
    generations = [memory.write("org:a", f"{name}-{n}", "old", subjects=[name]) for n in range(2)]
    memory.write("org:a", f"{name}-0", "new", subjects=["cy"])
    memory.delete("org:a", f"{name}-1")
    return generations


def test_overwritten_and_deleted_records_keep_their_keys_for_tombstone_seconds(stack, mem):
    generations = [*overwrite_and_delete(mem, "ana"), *overwrite_and_delete(mem, "ben")]
    key_ids = [*map(stack.get_key_id, generations)]
    run_routine_scrub(stack, generations)
    stack.kill(KEYRING)  # The new worker destroys every key that it considers dead.
    run_scrub(mem)
    assert all(map(stack.has_key, key_ids))

    stack.run_sql(
        "UPDATE efface.tombstones SET retired_at = retired_at - make_interval(secs => %s) "
        "WHERE generation = ANY (%s)",
        *(stack.settings.tombstone_seconds, generations[:2]),
    )
    wait_until(lambda: not any(map(stack.has_key, key_ids[:2])))
    assert all(map(stack.has_key, key_ids[2:]))
    assert [record.value for record in mem.records("org:a")] == ["new", "new"]


@pytest.mark.parametrize("is_ciphertext_deleted", [False, True])
def test_a_forget_destroys_the_keys_of_overwritten_and_deleted_records(
    stack, mem, is_ciphertext_deleted
):
    generations = [*overwrite_and_delete(mem, "ana"), *overwrite_and_delete(mem, "ben")]
    key_ids = [*map(stack.get_key_id, generations)]
    if is_ciphertext_deleted:
        run_routine_scrub(stack, generations)
    mem.forget_subject("ana", wait="scrubbed")
    assert [*map(stack.has_key, key_ids)] == [False, False, True, True]
    assert [record.value for record in mem.records("org:a")] == ["new", "new"]


def test_a_rolled_back_write_loses_its_key_although_the_forget_finds_nothing(stack, mem):
    with stack.pause_processes(KEYRING):
        kept_key_id = stack.get_key_id(mem.write("user:ben", "k", "text"))
        key_id, _ = write_and_roll_back(mem, "user:ana", "k", "text")
        assert stack.has_key(key_id)
    assert mem.forget_subject("ana", wait="scrubbed").reason == "absent"
    assert (stack.has_key(key_id), stack.has_key(kept_key_id)) == (False, True)
