"""Record encryption: kept subjects, authentication, key leases and unreadable keys."""

import os
import uuid

import httpx2
import psycopg
import pytest
from harness import KEYRING, QUICK_EMBEDDER, STORES, Stack, make_canary, search_keys, wait_until
from scrub_helpers import run_scrub

import efface
from efface.local.servers import Postgres
from efface.local.state import get_local_url
from efface_registry.repositories import writes
from efface_stores.keyring import FILE_NAME

STORE_SETTINGS = """
[stores.users]
type = "postgres"
tenant = "shop"
by = "subject"
url = "{url}"
table = "users"
column = "email"
"""
LARGE_BATCH_SIZE = 300
"""More ids than one block of a lease holds."""


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    """A connection to an application's own server, which has the table `users`."""
    server = Postgres(tmp_path_factory.mktemp("application"), {"shared_buffers": "16MB"})
    server.start()
    try:
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("CREATE TABLE users (email text)")
            yield connection
    finally:
        server.stop()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, application):
    """A separate stack, since these tests damage ciphertext and the keyring."""
    settings = QUICK_EMBEDDER + STORE_SETTINGS.format(url=application.info.dsn)
    module_stack = Stack(tmp_path_factory.mktemp("encryption"), settings).start()
    yield module_stack
    module_stack.stop()


@pytest.fixture
def shop(stack):
    """A client of the tenant whose forgets reach `users`."""
    with stack.connect("shop") as memory:
        yield memory


@pytest.fixture
def other_client(stack, mem):
    """A client of the same tenant as `mem`, with its own connections and lease."""
    with stack.connect(mem.tenant) as memory:
        yield memory


@pytest.fixture
def shop_api(stack, shop):
    headers = {"Authorization": f"Bearer {shop.create_token('admin').token}"}
    url = wait_until(lambda: get_local_url(stack.home))
    with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def closed_leases(stack):
    """Close every lease, and each new one as it is granted. Only a pinned lease is then usable."""
    close_sql = "setval('efface.min_open_key_id', efface._get_next_key_id())"
    stack.run_sql(
        f"""
        CREATE FUNCTION close_leases() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM {close_sql};
            RETURN NULL;
        END $$;
        CREATE TRIGGER close_leases AFTER INSERT ON efface.key_leases
        EXECUTE FUNCTION close_leases();
        SELECT {close_sql}
        """
    )
    yield
    stack.run_sql("DROP FUNCTION close_leases CASCADE")


def hook_key_reads(monkeypatch, memory, hooks):
    """Call the next of `hooks` after each read of keys by `memory`. Return the key ids read."""
    database, pending_hooks, reads = memory.session.database, iter(hooks), []
    read_keys = database.read_keys

    def read_keys_then_call_hook(key_ids):
        keys = read_keys(key_ids)
        reads.append([*key_ids])
        if hook := next(pending_hooks, None):
            hook()
        return keys

    monkeypatch.setattr(database, "read_keys", read_keys_then_call_hook)
    return reads


def hook_subject_read(monkeypatch, hook):
    """Call `hook` once, between an overwrite's read of the live subjects and its commit."""
    read_kept_subjects = writes._read_kept_subjects

    def read_subjects_then_call_hook(*arguments):
        monkeypatch.undo()
        kept_subjects = read_kept_subjects(*arguments)
        hook()
        return kept_subjects

    monkeypatch.setattr(writes, "_read_kept_subjects", read_subjects_then_call_hook)


def insert_users(application, count):
    emails = [f"{uuid.uuid4().hex}@example.com" for _ in range(count)]
    application.execute("INSERT INTO users SELECT unnest(%s::text[])", [emails])
    return emails


def find_users(application, emails):
    query = "SELECT email FROM users WHERE email = ANY (%s)"
    return [email for (email,) in application.execute(query, [emails])]


def wait_for_open_transaction_residue(memory, receipt):
    """Wait until `receipt` reports that its scrub waits for a transaction, and return it."""
    wait_until(lambda: any("still open" in line for line in memory.receipt(receipt.id).residue))
    return memory.receipt(receipt.id)


def test_an_overwrite_keeps_the_subjects_unless_it_names_others(mem):
    for key in ("kept", "replaced"):
        mem.write("org:a", key, "first", subjects=["ana", "cy"])
    mem.write("org:a", "kept", "second")
    mem.write("org:a", "kept", "third")
    mem.write("org:a", "replaced", "second", subjects=["ben"])
    assert [record.subjects for record in mem.records("org:a")] == [["ana", "cy"], ["ben"]]
    mem.forget_subject("ana")
    assert [record.key for record in mem.records("org:a")] == ["replaced"]


def test_repeated_keys_in_one_write_many_keep_the_subjects_of_the_previous_row(mem):
    mem.write("org:a", "old", 0, subjects=["cy"])
    rows = [
        {"key": "new", "subjects": ["ana"]},
        {"key": "old"},
        {"key": "new"},
        {"key": "old", "subjects": ["ben"]},
        {"key": "new"},
        {"key": "old"},
    ]
    result = mem.write_many({"scope": "org:a", "value": n, **row} for n, row in enumerate(rows))
    assert (result.written, result.refused) == (6, [])
    assert [(record.key, record.value, record.subjects) for record in mem.records("org:a")] == [
        ("new", 4, ["ana"]),
        ("old", 5, ["ben"]),
    ]
    mem.forget_subjects(["ana", "cy"])
    assert [record.key for record in mem.records("org:a")] == ["old"]


@pytest.mark.parametrize(
    ("concurrent_change", "expected_subjects"),
    [
        ("overwrite", ["ben"]),
        ("overwrite_without_subjects", []),
        ("delete", []),
        ("expire", []),
        ("forget", []),
    ],
)
def test_an_overwrite_keeps_the_subjects_of_the_record_that_is_live_at_its_commit(
    stack, mem, other_client, monkeypatch, concurrent_change, expected_subjects
):
    generation = mem.write("org:a", "k", "first", subjects=["ana"])
    changes = {
        "overwrite": lambda: other_client.write("org:a", "k", "second", subjects=["ben"]),
        "overwrite_without_subjects": lambda: other_client.write("org:a", "k", "", subjects=[]),
        "delete": lambda: other_client.delete("org:a", "k"),
        "expire": lambda: stack.expire_record(generation),
        "forget": lambda: other_client.forget_subject("ana"),
    }
    hook_subject_read(monkeypatch, changes[concurrent_change])
    mem.write("org:a", "k", "third")
    mem.forget_subject("ana")
    record = mem.read("org:a", "k")
    assert (record.value, record.subjects) == ("third", expected_subjects)
    assert mem.forget_subject("ben").records == len(expected_subjects)


@pytest.mark.parametrize(
    "assignments",
    [
        "ciphertext = set_byte(c.ciphertext, 20, get_byte(c.ciphertext, 20) # 1)",
        "ciphertext = substring(c.ciphertext for 5)",
        "ciphertext = c.vector",
        "ciphertext = other.ciphertext",
        "ciphertext = other.ciphertext, key_id = other.key_id",
    ],
    ids=["flipped_bit", "truncated", "own_vector", "swapped", "swapped_with_key_id"],
)
def test_an_altered_ciphertext_raises_a_clear_error_and_can_still_be_forgotten(
    stack, mem, assignments
):
    word = make_canary()
    generation = mem.write("user:ana", word, word, vector=[1.0] * 384)
    other_generation = mem.write("user:ben", "k", word)
    key_id = stack.get_key_id(generation)
    mem.sync()
    stack.run_sql(
        f"UPDATE efface.contents c SET {assignments} FROM efface.contents other "
        "WHERE c.generation = %s AND other.generation = %s",
        *(generation, other_generation),
    )
    for read in (
        lambda: mem.read("user:ana", word),
        lambda: list(mem.records("user:ana")),
        lambda: mem.search("user:ana", word, mode="keyword"),
    ):
        with pytest.raises(efface.EffaceError, match=f"{generation} fails authentication") as error:
            read()
        assert not error.value.retryable
        assert word not in str(error.value)
    assert mem.forget_subject("ana", wait="scrubbed").records == 1
    assert not stack.has_key(key_id)
    assert mem.read("user:ben", "k").value == word


def test_an_altered_ciphertext_blocks_neither_the_indexing_nor_the_forget_of_others(stack, mem):
    with stack.pause_processes(*STORES):
        generations = [mem.write("org:a", name, "tea", subjects=[name]) for name in ("ana", "ben")]
        stack.run_sql(
            "UPDATE efface.contents SET ciphertext = ciphertext || 'x' WHERE generation = %s",
            generations[0],
        )
    for mode in ("keyword", "vector"):
        wait_until(lambda mode=mode: search_keys(mem, "org:a", "tea", mode) == ["ben"])
    run_scrub(mem)
    mem.forget_subject("ana", wait="scrubbed")
    mem.sync()
    assert [record.key for record in mem.records("org:a")] == ["ben"]


def test_a_write_whose_lease_closes_before_its_commit_is_encrypted_under_another_key(
    stack, mem, other_client, monkeypatch
):
    reads = hook_key_reads(monkeypatch, mem, [lambda: run_scrub(other_client)])
    generation = mem.write("user:ben", "k", "text")
    [[closed_key_id], *_, [key_id]] = reads
    assert stack.get_key_id(generation) == key_id
    assert not stack.has_key(closed_key_id)
    run_scrub(other_client)
    assert [record.value for record in mem.records("user:ben")] == ["text"]


def test_after_three_closed_leases_a_write_pins_one_and_the_scrub_waits_for_its_commit(
    stack, mem, other_client, monkeypatch
):
    receipts = []

    def scrub_to_completion():
        run_scrub(other_client)

    def start_blocked_scrub():
        receipt = other_client.forget_subject("ana")
        receipts.append(wait_for_open_transaction_residue(other_client, receipt))

    reads = hook_key_reads(monkeypatch, mem, [*[scrub_to_completion] * 3, start_blocked_scrub])
    generation = mem.write("user:ben", "k", "text")
    *closed_key_ids, pinned_key_id = (key_id for [key_id] in reads)
    assert [receipt.status for receipt in receipts] == ["erased"]
    mem.receipt(receipts[0].id, "scrubbed")
    assert stack.get_key_id(generation) == pinned_key_id
    assert [stack.has_key(key_id) for key_id in closed_key_ids] == [False] * 3
    assert [record.value for record in mem.records("user:ben")] == ["text"]


@pytest.mark.usefixtures("closed_leases")
def test_overwrites_and_forgets_commit_although_every_lease_is_closed(application, shop):
    ana, ben = insert_users(application, 2)
    for email in (ana, ben):
        shop.write("org:a", email, "first", subjects=[email])
        shop.write("org:a", email, "second")
    receipt = shop.forget_subject(ana, wait="scrubbed")
    assert (receipt.records, receipt.entries) == (1, 1)
    assert find_users(application, [ana, ben]) == [ben]
    record = shop.read("org:a", ben)
    assert (record.value, record.subjects) == ("second", [ben])


def test_a_large_batch_pins_its_lease_while_a_scrub_closes_it(
    stack, application, shop, mem, monkeypatch
):
    ben, *emails = insert_users(application, LARGE_BATCH_SIZE + 1)

    def start_blocked_scrub():
        wait_for_open_transaction_residue(mem, mem.forget_subject("ana"))

    reads = hook_key_reads(monkeypatch, shop, [start_blocked_scrub])
    summary = shop.forget_subjects(emails, wait="scrubbed").summary()
    assert (summary.requests, summary.scrubbed) == (LARGE_BATCH_SIZE, LARGE_BATCH_SIZE)
    assert find_users(application, [ben, *emails]) == [ben]
    [key_ids] = reads
    assert len(set(key_ids)) == LARGE_BATCH_SIZE
    assert not any(map(stack.has_key, key_ids))


@pytest.mark.usefixtures("closed_leases")
def test_calls_with_an_idempotency_key_commit_once_under_a_pinned_lease(
    stack, application, shop, shop_api
):
    ana, ben, *emails = insert_users(application, LARGE_BATCH_SIZE + 2)
    scope = f"org:{uuid.uuid4().hex}"

    def post_twice(path, body):
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        first, second = (shop_api.post(path, json=body, headers=headers) for _ in range(2))
        assert (first.status_code, second.status_code) == (200, 200), first.text
        assert second.headers["idempotent-replayed"] == "true"
        return first.json(), second.json()

    def count_journaled_calls():
        return stack.run_sql("SELECT count(*) FROM efface.ledger WHERE kind = 'record_call'")[0][0]

    shop.write(scope, "k", "first", subjects=[ben])
    first, second = post_twice("/v1/memories", {"scope": scope, "key": "k", "value": "second"})
    assert first == second == {"generation": shop.read(scope, "k").generation}

    for path, body in [("/v1/erasures", {"subject": ana}), ("/v1/batches", {"ids": emails})]:
        call_count = count_journaled_calls()
        first, second = post_twice(path, body)
        assert first["id"] == second["id"]
        assert count_journaled_calls() > call_count  # A restore replays the key with the forget.
    assert find_users(application, [ana, ben, *emails]) == [ben]
    assert shop.read(scope, "k").subjects == [ben]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_uses_none_of_the_key_ids_that_its_parent_has_leased(stack, mem):
    with stack.pause_processes(KEYRING):  # A scrub would end the parent's lease anyway.
        mem.write("org:a", "before", "text")
        leased_key_ids = set(mem.session.database.leased_key_ids.get())
        if not (child_pid := os.fork()):
            try:
                mem.write("org:a", "child", "text")
            finally:
                os._exit(0)
        os.waitpid(child_pid, 0)
        mem.write("org:a", "parent", "text")
    key_ids = {record.key: stack.get_key_id(record.generation) for record in mem.records("org:a")}
    assert key_ids["parent"] in leased_key_ids
    assert key_ids["child"] not in {*leased_key_ids, key_ids["before"]}


def test_an_open_enqueue_forget_delays_the_scrub_and_its_rollback_destroys_the_key_of_its_id(
    stack, application, shop, mem, monkeypatch
):
    [ben] = insert_users(application, 1)
    shop.write(f"user:{ben}", "k", "text")
    with stack.connect_postgres(autocommit=False) as connection:
        reads = hook_key_reads(monkeypatch, shop, [])
        shop.enqueue_forget(connection, [ben])
        [[key_id]] = reads
        receipt = wait_for_open_transaction_residue(mem, mem.forget_subject("ana"))
        assert (receipt.status, receipt.stalled) == ("erased", False)
        assert "enqueue_forget" in receipt.residue[0]
        assert receipt.residue[0] in mem.status().residue
        assert stack.has_key(key_id)
        mem.write("user:cy", "k", "text")
        connection.rollback()
    assert mem.receipt(receipt.id, "scrubbed").residue == []
    assert not stack.has_key(key_id)
    assert find_users(application, [ben]) == [ben]
    assert shop.read(f"user:{ben}", "k").value == mem.read("user:cy", "k").value == "text"


def test_an_enqueue_forget_that_commits_during_a_scrub_keeps_the_key_of_its_id(
    stack, application, shop, mem
):
    ana, ben = insert_users(application, 2)
    with stack.connect_postgres(autocommit=False) as connection:
        batch_id = shop.enqueue_forget(connection, [ana])
        wait_for_open_transaction_residue(mem, mem.forget_subject("cy"))
    shop.batch(batch_id).wait("scrubbed")
    assert find_users(application, [ana, ben]) == [ben]


def test_a_live_record_without_a_key_raises_key_destroyed_and_can_be_overwritten(stack, mem):
    generation = mem.write("org:a", "lost", "old", subjects=["ana"])
    mem.write("org:a", "kept", "text")
    mem.sync()
    stack.run_sql("SELECT efface._schedule_key_destruction(NULL, %s)", [generation])
    run_scrub(mem)
    with pytest.raises(efface.KeyDestroyed) as raised:
        mem.read("org:a", "lost")
    assert isinstance(raised.value, efface.MemoryNotFound)
    assert not isinstance(raised.value, efface.Unavailable)
    assert [record.key for record in mem.records("org:a")] == ["kept"]
    mem.write("org:a", "lost", "new")
    assert mem.read("org:a", "lost").value == "new"


def test_a_read_that_races_a_scrub_raises_memory_forgotten(mem, other_client, monkeypatch):
    mem.write("user:ana", "k", "text")
    read_keys = mem.session.database.read_keys

    def forget_then_read_keys(key_ids):
        other_client.forget_subject("ana", wait="scrubbed")
        return read_keys(key_ids)

    monkeypatch.setattr(mem.session.database, "read_keys", forget_then_read_keys)
    with pytest.raises(efface.MemoryForgotten):
        mem.read("user:ana", "k")


def test_an_unreadable_keyring_raises_keyring_unavailable_and_loses_nothing(stack, mem):
    for name in ("ana", "ben"):
        mem.write(f"user:{name}", "k", "text")
    mem.sync()
    path = stack.settings.get_keyring_directory() / FILE_NAME
    with stack.pause_processes(KEYRING):
        moved_path = path.rename(stack.home / FILE_NAME)
        try:
            for operation in (
                lambda: mem.read("user:ben", "k"),
                lambda: list(mem.records("user:ben")),
                lambda: mem.search("user:ben", "text", mode="keyword"),
                lambda: mem.write("user:ben", "k", "changed"),
            ):
                with pytest.raises(efface.KeyringUnavailable) as raised:
                    operation()
                assert raised.value.retryable
                assert not isinstance(raised.value, efface.MemoryNotFound)
            receipt = mem.forget_subject("ana")  # Without a connected store, it needs no key.
        finally:
            moved_path.rename(path)
    assert mem.receipt(receipt.id, "scrubbed").records == 1
    assert mem.read("user:ben", "k").value == "text"
