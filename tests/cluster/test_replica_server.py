"""Replicas on a separate Postgres server."""

from base64 import b64decode, b64encode

import psycopg
import pytest
from cluster_helpers import find_words_in_files, get_slot_owner
from harness import QUICK_EMBEDDER, Stack, compute_scope_number, make_canary, wait_until

import efface
from efface.local.home import prepare_home
from efface.local.process import wait_until_ready
from efface.local.servers import Postgres

SCHEMA = "efface_scope_replica"
FORMAT_1_SQL = f"""
    DROP SCHEMA IF EXISTS {SCHEMA} CASCADE;
    CREATE SCHEMA {SCHEMA};
    CREATE TABLE {SCHEMA}.format AS SELECT 1 AS version;
    CREATE TABLE {SCHEMA}.replicas (
        shard smallint, scope_number bigint, generation bigint, value text NOT NULL,
        PRIMARY KEY (generation, shard)
    ) PARTITION BY LIST (shard);
    CREATE TABLE {SCHEMA}.shard_0 PARTITION OF {SCHEMA}.replicas FOR VALUES IN (0);
    CREATE TABLE {SCHEMA}.dirt (shard smallint PRIMARY KEY, count bigint NOT NULL DEFAULT 0)
"""


def start_server(server):
    server.launch()
    wait_until_ready([server], lambda: None)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    prepare_home(home := tmp_path_factory.mktemp("replicas"))
    replica_server = Postgres(home, {"shared_buffers": "16MB"})
    start_server(replica_server)
    yield replica_server
    replica_server.stop()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, server):
    settings = f'{QUICK_EMBEDDER}replica_url = "{server.url}"\n'
    module_stack = Stack(tmp_path_factory.mktemp("primary"), settings).start()
    yield module_stack
    module_stack.stop()


def run_on_server(server, query, *arguments):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(query, arguments or None)
        return cursor.fetchall() if cursor.description is not None else []


def read_server_ciphertexts(server, schema=SCHEMA):
    rows = run_on_server(server, f"SELECT generation, ciphertext FROM {schema}.replicas")
    return {generation: b64decode(ciphertext) for generation, ciphertext in rows}


def read_primary_ciphertexts(stack, generations):
    query = "SELECT generation, ciphertext FROM efface.contents WHERE generation = ANY (%s)"
    return dict(stack.run_sql(query, [*generations]))


def test_a_format_1_schema_is_not_read_and_is_dropped_and_refilled(stack, server, mem):
    mem.write("user:ana", "note", canary := make_canary())
    mem.replicate("user:ana", "note", to="team:ana")
    mem.sync()
    generation = mem.read("team:ana", "note").generation
    with stack.pause_processes("scope_replica"):
        run_on_server(server, FORMAT_1_SQL)
        run_on_server(
            *(server, f"INSERT INTO {SCHEMA}.replicas VALUES (0, %s, %s, %s)"),
            *(compute_scope_number(mem, "team:ana"), generation, f'"{canary}"'),
        )
        run_on_server(server, "CHECKPOINT")
        assert find_words_in_files(server.data_directory, canary)
        assert mem.read("team:ana", "note").value == canary
        # As the registry's migration does.
        stack.run_sql("UPDATE efface.instances SET rebuild = true WHERE role = 'replica'")

    wait_until(lambda: not stack.run_sql("SELECT FROM efface.instances WHERE rebuild"))
    mem.sync()

    assert read_server_ciphertexts(server) == read_primary_ciphertexts(stack, [generation]) != {}
    tables = run_on_server(server, "SELECT tablename FROM pg_tables WHERE schemaname = %s", SCHEMA)
    assert sorted(tables) == [("format",), ("replicas",)]
    assert not find_words_in_files(server.data_directory, canary)
    assert mem.read("team:ana", "note").value == canary
    assert "scope_replica" in mem.forget_subject("ana", wait="scrubbed").cascaded


def test_a_second_server_receives_only_ciphertext_and_is_read_purged_and_waited_for(stack, server):
    """It comes last, since it removes `replica_url`."""
    canaries = {f"person-{number}": make_canary() for number in range(30)}

    with stack.connect() as mem:
        for subject, canary in canaries.items():
            mem.write(f"user:{subject}", "note", canary)
            mem.replicate(f"user:{subject}", "note", to=f"team:{subject}")
        mem.sync()
        stack.run_cli_json("stores", "add", "scope_replica")
        stack.run_cli_json("stores", "rebalance")
        generations = {id: mem.read(f"team:{id}", "note").generation for id in canaries}
        key_ids = dict(stack.run_sql("SELECT generation, key_id FROM efface.contents"))

        def has_key(subject):
            return stack.has_key(key_ids[generations[subject]])

        def read_all_ciphertexts():
            return read_server_ciphertexts(server) | read_server_ciphertexts(server, f"{SCHEMA}_2")

        ciphertexts = read_primary_ciphertexts(stack, generations.values())
        assert read_all_ciphertexts() == ciphertexts
        assert 0 < len(read_server_ciphertexts(server)) < len(ciphertexts) == len(canaries)
        run_on_server(server, "CHECKPOINT")
        control = b64encode(ciphertexts[generations["person-0"]]).decode()
        words = control, *canaries, *canaries.values()
        assert find_words_in_files(server.data_directory, *words) == {control}

        # While the primary's ciphertext is corrupt, a read can only succeed from the second server.
        update_query = "UPDATE efface.contents SET ciphertext = %s WHERE generation = %s"
        for generation, ciphertext in ciphertexts.items():
            stack.run_sql(update_query, ciphertext[::-1], generation)
        with stack.connect() as reader:
            assert {id: reader.read(f"team:{id}", "note").value for id in canaries} == canaries
        for generation, ciphertext in ciphertexts.items():
            stack.run_sql(update_query, ciphertext, generation)

        # Conversely, a corrupt copy is only a cache miss.
        for schema in (SCHEMA, f"{SCHEMA}_2"):
            run_on_server(server, f"UPDATE {schema}.replicas SET ciphertext = lower(ciphertext)")
        assert {id: mem.read(f"team:{id}", "note").value for id in canaries} == canaries

        assert "scope_replica" in mem.forget_subject("person-0", wait="scrubbed").cascaded
        assert ciphertexts.keys() - read_all_ciphertexts().keys() == {generations["person-0"]}
        assert (has_key("person-0"), has_key("person-1")) == (False, True)

        server.stop()
        assert mem.read("team:person-1", "note").value == canaries["person-1"]
        with pytest.raises(efface.CascadeIncomplete) as raised:
            mem.forget_subject("person-1", timeout=1)
        request = raised.value.receipt
        assert "scope_replica" in request.pending
        assert mem.status().watermark < request.position
        with pytest.raises(efface.MemoryNotFound):
            mem.read("team:person-1", "note")
        start_server(server)
        mem.receipt(request.id, wait="scrubbed")
        assert generations["person-1"] not in read_all_ciphertexts()
        assert not has_key("person-1")

        # The second instance's worker dies, but the server with its copies does not.
        lost_instance = "scope_replica-2"
        subject = next(
            candidate
            for candidate in list(canaries)[3:]
            if get_slot_owner(stack, mem, "scope_replica", f"team:{candidate}") == lost_instance
        )
        with stack.pause_processes(lost_instance):
            stack.run_sql(
                "UPDATE efface.instances SET seen_at = NULL WHERE name = %s", lost_instance
            )
            mem.retire_dead_instance(lost_instance, reason="OPS-1")
        request = mem.forget_subject(subject)
        with pytest.raises(efface.InvalidInput, match="DROP SCHEMA efface_scope_replica_2"):
            mem.declare_destroyed(lost_instance, reason="OPS-1")
        run_on_server(server, "DROP SCHEMA efface_scope_replica_2 CASCADE")
        mem.declare_destroyed(lost_instance, reason="OPS-1")
        mem.receipt(request.id, wait="scrubbed")
        assert not has_key(subject)

    stack.configure(QUICK_EMBEDDER)
    with stack.start().connect() as mem:
        with pytest.raises(efface.CascadeIncomplete):
            mem.forget_subject("person-2", timeout=0.5)
        last_error = wait_until(lambda: mem.status().stores["scope_replica"].last_error)
        assert "Put replica_url back" in last_error
