"""A scrub destroys record keys and rewrites index files. Postgres never receives plaintext."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import KEYRING, QUICK_EMBEDDER, Stack, make_canary, search_keys, wait_until
from scrub_helpers import run_routine_scrub, run_scrub, write_and_roll_back

import efface
from efface.local.servers import Postgres
from efface_workers.scheduler.relay import is_scrub_due

CIPHERTEXT_QUERY = "SELECT ciphertext FROM efface.contents WHERE generation = %s"


def get_keyring_result(receipt):
    [result] = [result for result in receipt.stores if result.store == KEYRING]
    return result


def test_a_scrub_leaves_no_plaintext_and_no_key_of_a_forgotten_person(stack, mem):
    kinds = "subject scope key short long overwritten expired deleted replica derived rolled_back"
    word = {kind: make_canary() for kind in kinds.split()}
    kept, refused = make_canary(), make_canary()
    person, scope = word["subject"], f"org:{word['scope']}"
    vector, kept_vector = np.random.default_rng().standard_normal((2, 384), np.float32)
    about = {"subjects": [person]}

    kept_generation = mem.write("org:shared", "kept", kept, subjects=["ben"], vector=kept_vector)
    generations = [
        mem.write("org:shared", "expiring", word["expired"], **about),
        mem.write("org:shared", word["key"], word["short"], vector=vector, **about),
        mem.write(scope, "long", f"{word['long']} compressible " * 5000, **about),
        mem.write("org:shared", "edited", word["overwritten"], **about),
        mem.write("org:shared", "deleted", word["deleted"], **about),
        mem.write(f"user:{person}", "origin", word["replica"]),
        mem.replicate(f"user:{person}", "origin", to="team:copy"),
        mem.write("org:shared", "derived", word["derived"], sources=[(scope, "long")]),
    ]
    mem.sync()
    mem.search("org:shared", word["short"])
    generations.append(mem.write("org:shared", "edited", "second version"))
    mem.delete("org:shared", "deleted")
    stack.expire_record(generations[0])
    key_ids = [stack.get_key_id(generation) for generation in generations]
    needles = [*word.values(), vector[:8].tobytes(), vector[-8:].tobytes()]
    with stack.pause_processes(KEYRING):  # Otherwise another test's scrub could destroy a key.
        key_id, ciphertext = write_and_roll_back(
            mem, "org:shared", "lost", word["rolled_back"], **about
        )
        key_ids.append(key_id)
        assert all(map(stack.has_key, key_ids[1:]))
    stack.run_sql("ANALYZE")
    stack.run_sql("CHECKPOINT")
    before = stack.find_residue(*needles, ciphertext)
    assert "Postgres tables" in before.pop(ciphertext)
    assert not [name for counts in before.values() for name in counts if "Postgres" in name]
    assert {"Whoosh lexicon", "inverted_index files"} <= before[word["short"]].keys()
    assert "embedding_cache files" in before[needles[-1]]

    receipt = mem.forget_subject(person, wait="scrubbed")
    with pytest.raises(efface.MemoryForgotten):
        mem.write("org:shared", refused, refused, **about)
    stack.run_sql("CHECKPOINT")
    assert (receipt.status, receipt.residue) == ("scrubbed", [])
    assert stack.find_residue(*needles, refused) == {}
    assert not any(map(stack.has_key, key_ids))
    assert not any(stack.run_sql(CIPHERTEXT_QUERY, generation) for generation in generations)
    assert stack.has_key(stack.get_key_id(kept_generation))
    assert len(stack.find_residue(kept, kept_vector[:8].tobytes())) == 2
    assert search_keys(mem, "org:shared", kept) == ["kept"]
    assert mem.search("org:shared", vector=kept_vector)[0].key == "kept"
    assert mem.status().scrub_watermark >= receipt.position


def test_an_idle_client_loses_its_leased_keys_and_its_next_write_succeeds(stack, mem):
    with stack.connect(mem.tenant) as idle_client:
        idle_client.write("user:ben", "first", "text")
        unused_key_ids = [*idle_client.session.database.leased_key_ids.get()]
        run_scrub(mem)
        assert unused_key_ids
        assert not any(map(stack.has_key, unused_key_ids))
        idle_client.write("user:ben", "second", "text")
    assert [record.key for record in mem.records("user:ben")] == ["first", "second"]


def test_a_scrub_starts_without_a_waiting_caller(stack, mem):
    key_id = stack.get_key_id(mem.write("user:ana", "k", word := make_canary()))
    mem.sync()
    assert stack.find_residue(word)
    receipt = mem.forget_subject("ana", wait="fenced")
    wait_until(lambda: mem.status().scrub_watermark >= receipt.position)
    assert stack.find_residue(word) == {}
    assert not stack.has_key(key_id)


def test_the_routine_scrub_removes_expired_overwritten_and_deleted_data(stack, mem):
    words = [make_canary() for _ in range(3)]
    generations = [mem.write("org:a", str(n), word) for n, word in enumerate(words)]
    mem.sync()
    assert len(stack.find_residue(*words)) == 3
    stack.expire_record(generations[0])
    mem.write("org:a", "1", "new")
    mem.delete("org:a", "2")
    run_routine_scrub(stack, generations)
    assert stack.find_residue(*words) == {}
    assert not any(stack.run_sql(CIPHERTEXT_QUERY, generation) for generation in generations)
    assert mem.read("org:a", "1").value == "new"
    with pytest.raises(efface.MemoryExpired):
        mem.read("org:a", "0")


def test_callers_who_wait_together_share_an_epoch(stack, mem):
    mem.forget_subject("settle", wait="scrubbed")
    with stack.pause_processes("scheduler"), ThreadPoolExecutor(8) as pool:
        receipts = [mem.forget_subject(str(n)) for n in range(8)]
        [(before,)] = stack.run_sql("SELECT scrub_epoch FROM efface.installation")
        waits = [pool.submit(mem.receipt, one.id, "scrubbed") for one in receipts]
        os.kill(stack.get_pid("scheduler"), signal.SIGCONT)
    assert {wait.result().status for wait in waits} == {"scrubbed"}
    assert stack.run_sql("SELECT scrub_epoch FROM efface.installation") == [(before + 1,)]


@pytest.mark.parametrize(
    ("outlook", "due"),
    [
        ({}, False),
        ({"idle_time": 1}, True),
        ({"time_since_scrub": 20}, True),
        ({"idle_time": 1, "is_running": True}, False),
        ({"request_age": 1900, "is_running": True}, True),
    ],
)
def test_an_epoch_opens_when_idle_after_the_cooldown_or_before_the_deadline(outlook, due):
    under_load = {
        "request_age": 5,
        "deadline": 3600,
        "is_running": False,
        "idle_time": 0,
        "last_duration": 1,
        "time_since_scrub": 18,
    }
    assert is_scrub_due(**under_load | outlook) == due


def test_a_request_stays_erased_until_the_keyring_has_destroyed_its_keys(stack, mem):
    key_ids = [stack.get_key_id(mem.write("user:ana", key, "text")) for key in "ab"]
    mem.write("user:ben", "k", "text")
    with stack.pause_processes(KEYRING):
        receipt = mem.forget_subject("ana", wait="erased")
        with pytest.raises(efface.CascadeIncomplete) as raised:
            mem.receipt(receipt.id, "scrubbed", timeout=0.5)
        assert raised.value.receipt.status == "erased"
        assert mem.status().scrub_watermark < receipt.position
        assert all(map(stack.has_key, key_ids))
    receipt = mem.receipt(receipt.id, "scrubbed")
    result = get_keyring_result(receipt)
    assert (result.outcome, result.method, result.removed) == ("purged", "key_destroyed", 2)
    assert KEYRING not in receipt.cascaded + receipt.skipped
    assert not any(map(stack.has_key, key_ids))
    assert mem.read("user:ben", "k").value == "text"


def test_an_older_snapshot_does_not_delay_the_scrub_and_sees_ciphertext_without_a_key(stack, mem):
    generation = mem.write("user:ana", "k", "text")
    key_id = stack.get_key_id(generation)
    with stack.connect_postgres() as older:
        older.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        assert mem.forget_subject("ana", wait="scrubbed").residue == []
        assert older.execute(CIPHERTEXT_QUERY, [generation]).fetchall()
        assert not stack.has_key(key_id)


@pytest.fixture
def managed_server(tmp_path):
    """A server that retains all WAL, whose database belongs to a role without any grants."""
    server = Postgres(tmp_path / "server", {"wal_level": "replica", "max_wal_senders": "2"})
    server.start()
    try:
        admin = Stack(tmp_path / "admin", f"database_url = '{server.url}'")
        admin.run_sql("CREATE ROLE owner LOGIN")
        admin.run_sql("ALTER DATABASE efface OWNER TO owner")
        admin.run_sql("SELECT pg_create_physical_replication_slot('standby', true)")
        yield server
    finally:
        server.stop()


def test_a_scrub_needs_no_grant_and_retained_wal_holds_only_ciphertext(managed_server, new_stack):
    stack = new_stack(f"{QUICK_EMBEDDER}database_url = '{managed_server.url}&user=owner'").start()
    person, word = make_canary(), make_canary()
    with stack.connect() as mem:
        generation = mem.write(f"user:{person}", word, word)
        mem.write("user:ben", "k", "text")
        key_id = stack.get_key_id(generation)
        [(ciphertext,)] = stack.run_sql(CIPHERTEXT_QUERY, generation)
        receipt = mem.forget_subject(person, wait="scrubbed")
        claims = efface.verify(mem.certificate(receipt.id), mem.public_key())
        assert (claims["status"], claims["residue"]) == ("scrubbed", [])
        assert mem.read("user:ben", "k").value == "text"
    wal_paths = (managed_server.data_directory / "pg_wal").glob("0*")
    wal = b"".join(path.read_bytes() for path in wal_paths)
    # A WAL page header can split one half of the ciphertext.
    assert ciphertext[:16] in wal or ciphertext[-16:] in wal
    assert person.encode() not in wal
    assert word.encode() not in wal
    assert not stack.has_key(key_id)
