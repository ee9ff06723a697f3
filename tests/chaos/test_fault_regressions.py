"""Each fault that once violated a guarantee, forced at the exact point at which it did."""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from harness import (
    QUICK_EMBEDDER,
    compute_scope_number,
    damage_scope,
    make_canary,
    read_catalog,
    read_indexed_generations,
    wait_until,
)
from keyring_files import copy_keyring

from chaos.connected_table import STORE_NAME, ConnectedTable
from chaos.file_damage import corrupt_file
from chaos.mutations import replace_routine
from efface.diagnostics import residue
from efface.local.servers import Postgres
from efface_stores.keyring import FILE_NAME, KeyringReader
from efface_stores.keyword.inverted_index import KeywordSearch
from efface_stores.protocol import Entry, StoreError
from efface_stores.replica.scope_replica import ScopeReplica
from efface_stores.segments.catalog import CatalogCorrupt
from efface_stores.sql.postgres_scrub import PostgresScrub
from efface_workers.instances.directory import get_data_directory

INDEX = "inverted_index"
_SET_RETRY_TIME = "UPDATE efface.outbox SET retry_at = %s WHERE position = %s AND subjects <> '{}'"


def get_index_state(stack, column):
    return stack.run_sql(f"SELECT {column} FROM efface.instances WHERE name = %s", INDEX)[0][0]


def test_an_interrupted_rebuild_loses_no_record_of_the_scope(isolated_stack, isolated_memory):
    stack, memory = isolated_stack, isolated_memory
    memory.write("team:a", "old", "note")
    memory.sync()
    with replace_routine(
        stack, "reindex_generations", "RAISE 'interrupted' USING ERRCODE = '08006';"
    ):
        damage_scope(stack.get_data_directory(INDEX), compute_scope_number(memory, "team:a"))
        # The text is long enough to start a merge, which reads the damaged segment.
        memory.write("team:a", "new", "note " * 730)
        wait_until(lambda: "08006" in (get_index_state(stack, "error") or ""))
    memory.sync()
    assert {hit.key for hit in memory.search("team:a", "note", mode="keyword")} == {"old", "new"}


@pytest.mark.parametrize("is_restarted", [False, True], ids=["running", "restarted"])
def test_a_corrupt_catalog_hides_nothing_from_a_scrub_and_loses_no_record(
    isolated_stack, isolated_memory, is_restarted
):
    stack, memory, canary = isolated_stack, isolated_memory, make_canary()
    directory = stack.get_data_directory(INDEX)
    memory.write("team:a", "ana", f"note {canary}", subjects=["ana"])
    surviving_generation = memory.write("team:a", "bo", "note", subjects=["bo"])
    memory.sync()
    assert stack.find_residue(canary)
    with stack.pause_processes(INDEX):
        corrupt_file(directory / "catalog", random.Random(0))
        with pytest.raises(CatalogCorrupt):
            read_catalog(directory)
        if is_restarted:
            stack.kill(INDEX)
    memory.forget_subject("ana", wait="scrubbed")
    assert stack.find_residue(canary) == {}
    memory.sync()
    assert memory.audit().findings == []
    scope_number = compute_scope_number(memory, "team:a")
    assert read_indexed_generations(directory, scope_number) == {surviving_generation}


def test_a_running_worker_detects_a_restore_that_undid_only_its_last_step(
    isolated_stack, isolated_memory
):
    stack, memory = isolated_stack, isolated_memory
    surviving_generation = memory.write("team:a", "surviving", "note")
    memory.sync()
    lost_generation = memory.write("team:a", "lost", "note")
    memory.sync()
    seen_at = get_index_state(stack, "seen_at")
    wait_until(lambda: get_index_state(stack, "seen_at") > seen_at)
    with (
        stack.pause_processes(INDEX),
        stack.connect_postgres() as connection,
        connection.transaction(),
    ):
        connection.execute("DELETE FROM efface.records WHERE generation = %s", [lost_generation])
        connection.execute("DELETE FROM efface.generations WHERE id = %s", [lost_generation])
        connection.execute(
            "UPDATE efface.instances SET change_sequence = change_sequence - 1 WHERE name = %s",
            [INDEX],
        )
    index = KeywordSearch(get_data_directory(stack.settings.get_store_directory(INDEX)))
    scope = compute_scope_number(memory, "team:a")
    wait_until(
        lambda: [hit[0] for hit in index.search(scope, "note", 10)] == [surviving_generation]
    )


def test_a_replica_insert_that_outlives_its_worker_cannot_commit_after_the_purge(isolated_stack):
    stack = isolated_stack
    old_writer, new_writer = (ScopeReplica(stack.connect_postgres, "late") for _ in range(2))
    assert not old_writer.scopes()
    with closing(new_writer), ThreadPoolExecutor() as executor:
        with stack.connect_postgres() as blocker, blocker.transaction(force_rollback=True):
            blocker.execute("INSERT INTO efface_late.replicas VALUES (7, 1, '')")
            delayed_insert = executor.submit(old_writer.add, [Entry(7, 1, '"note"', "note")])
            wait_until(lambda: stack.run_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            with pytest.raises(StoreError, match="earlier writer"):
                new_writer.purge({1: [7]})
        delayed_insert.result()
        old_writer.close()
        assert new_writer.purge({1: [7]}) == {7}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists deleted open files")
def test_a_scrub_over_tcp_releases_old_wal_that_an_idle_session_keeps_open(tmp_path, request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = Postgres(tmp_path, {"listen_addresses": "127.0.0.1", "port": str(port)})
    word = make_canary()

    def is_in_deleted_open_file():
        return any(
            word.encode() in path.read_bytes()
            for _, path in residue._list_deleted_open_files(tmp_path)
        )

    server.start()
    request.addfinalizer(server.stop)
    options = {"autocommit": True, "application_name": "efface"}
    with closing(psycopg.connect(server.url, **options)) as idle_connection:
        idle_connection.execute("ALTER ROLE efface PASSWORD 'sesame'")
        idle_connection.execute("CREATE TABLE notes (text text)")
        idle_connection.execute("INSERT INTO notes VALUES (%s)", [word])
        url = f"postgresql://efface:sesame@127.0.0.1:{port}/efface"
        with psycopg.connect(url, autocommit=True) as tcp_connection:
            tcp_connection.execute("SELECT pg_switch_wal(); CHECKPOINT")
            assert is_in_deleted_open_file()
            assert not any(PostgresScrub(tcp_connection).scrub_server_files())
            assert not is_in_deleted_open_file()


def test_a_link_during_a_connected_purge_finishes_without_another_forget(new_stack, tmp_path):
    server = Postgres(tmp_path / "application")
    server.start()
    with ExitStack() as cleanup:
        cleanup.callback(server.stop)
        table = ConnectedTable(server.url)
        table.create_table()
        for subject in ("ann", "alias", "bob"):
            table.insert_row(subject, word=subject)
        stack = new_stack(QUICK_EMBEDDER + table.format_settings("default")).start()
        memory = cleanup.enter_context(stack.connect())
        blocker = cleanup.enter_context(psycopg.connect(server.url, autocommit=True))
        with blocker.transaction():
            blocker.execute(f"LOCK {STORE_NAME}")
            first_receipt = memory.forget_subject("ann", wait="fenced")
            wait_until(
                lambda: blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall()
            )
            link_receipt = memory.link("ann", "alias", confirm=True, wait="fenced")
            # The link's request runs only after the first one's scrub has removed Ann's id.
            stack.run_sql(_SET_RETRY_TIME, "infinity", link_receipt.position)
        memory.receipt(first_receipt.id, wait="scrubbed")
        stack.run_sql(_SET_RETRY_TIME, "-infinity", link_receipt.position)
        memory.receipt(link_receipt.id, wait="scrubbed", timeout=20)
        assert table.fetch_words() == ["bob"]


def test_a_running_worker_registers_its_search_url_again_after_a_restore(
    isolated_stack, isolated_memory
):
    stack, memory = isolated_stack, isolated_memory
    memory.write("team:a", "key", "note")
    memory.sync()
    with stack.pause_processes(INDEX):  # The row as a replayed `add_store` entry creates it.
        stack.run_sql(
            "UPDATE efface.instances SET search_url = NULL, change_sequence = 0 WHERE name = %s",
            INDEX,
        )
    wait_until(lambda: get_index_state(stack, "change_sequence") > 0)
    assert [hit.key for hit in memory.search("team:a", "note", mode="keyword")] == ["key"]


def test_an_older_keyring_loses_the_forgotten_keys_of_leases_that_a_restart_left_open(
    new_stack, tmp_path
):
    stack = new_stack().start()
    directory = stack.settings.get_keyring_directory()
    copy_keyring(directory, tmp_path / "older")
    with stack.connect() as memory:
        for subject in ("ann", "bob"):
            memory.write(f"user:{subject}", "key", "note")
    key_ids = [
        key_id for (key_id,) in stack.run_sql("SELECT key_id FROM efface.generations ORDER BY id")
    ]
    stack.stop()
    with stack.start().connect() as memory:
        memory.forget_subject("ann", wait="scrubbed")
        wait_until(lambda: not stack.run_sql("SELECT FROM efface.targets"))
        (tmp_path / "older" / FILE_NAME).rename(directory / FILE_NAME)
        memory.forget_subject("cy", wait="scrubbed")
    assert [key is None for key in KeyringReader(directory).get_keys(key_ids)] == [True, False]
