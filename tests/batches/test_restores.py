"""A forget stays in effect after the restore of an earlier backup."""

import shutil
import subprocess
import uuid

import httpx2
import psycopg
import pytest
from backup_helpers import dump_database, restore_database, run_admin_statements, run_postgres_tool
from harness import KEYRING, Stack, compute_scope_number, make_canary, search_keys, wait_until

import efface
from efface.local.servers import Postgres
from efface.local.state import get_local_url
from efface_registry.repositories import cascade

FILE_STORES = ["embedding_cache", "inverted_index"]
ALL_ROLES = ["scheduler", *FILE_STORES, "scope_replica", KEYRING, "search", "service"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    module_stack = Stack(tmp_path_factory.mktemp("restores")).start()
    yield module_stack
    module_stack.stop()


class RestoreScenario:
    """One subject is forgotten after the backup; a second subject's record must remain."""

    def __init__(self, stack):
        self.stack, self.tenant = stack, f"tenant-{uuid.uuid4().hex[:8]}"
        self.subject, self.secret, self.late_canary = make_canary(), make_canary(), make_canary()
        self.scope = f"user:{self.subject}"
        with self.connect() as mem:
            generation = mem.write(self.scope, "diet", f"peanuts {self.secret}")
            self.key_id = stack.get_key_id(generation)
            mem.write(
                "org:acme", "menu", f"no peanuts {self.secret}", sources=[(self.scope, "diet")]
            )
            mem.replicate(self.scope, "diet", to="org:acme")
            self.kept_generation = mem.write("org:acme", "other", "likes peanuts", subjects=["bo"])
            mem.sync()

    def connect(self):
        return self.stack.connect(self.tenant)

    def forget(self):
        with self.connect() as mem:
            self.newest_generation = mem.write(
                "org:acme", "late", f"peanuts {self.late_canary}", subjects=["cy"]
            )
            mem.sync()
            self.receipt = mem.forget_subject(self.subject, wait="scrubbed")
        assert self.stack.find_residue(self.subject, self.secret) == {}
        assert not self.stack.has_key(self.key_id)

    def check_unreadable(self):
        with self.connect() as mem:
            with pytest.raises(efface.MemoryForgotten):
                mem.read(self.scope, "diet")
            with pytest.raises(efface.MemoryNotFound):
                mem.read("org:acme", "menu")
            with pytest.raises(efface.MemoryForgotten):
                mem.write(self.scope, "again", "text")
            assert mem.export(self.subject)["records"] == []

    def check_erased_again(self):
        with self.connect() as mem:
            replayed = mem.receipt(self.receipt.id, wait="scrubbed")
            assert (replayed.position, replayed.hash) == (self.receipt.position, self.receipt.hash)
            assert replayed.records == 3
            # What was written after the backup is lost, so no store may keep it either.
            assert self.stack.find_residue(self.subject, self.secret, self.late_canary) == {}
            assert not self.stack.has_key(self.key_id)
            new_generation = mem.write("org:acme", "fresh", "peanuts")
            assert new_generation > self.newest_generation
            mem.sync()
            assert search_keys(mem, "org:acme", "peanuts") == ["fresh", "other"]
            stored_generations = self.stack.read_store_generations(mem, "org:acme")
            assert (
                stored_generations["embedding_cache"]
                == stored_generations["inverted_index"]
                == {self.kept_generation, new_generation}
            )
            assert stored_generations["scope_replica"] == set()


def replace_directory(directory, backup):
    shutil.rmtree(directory)
    copy_directory(backup, directory)


def copy_directory(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)


def create_remote_host(stack, directory):
    """Create a home in `directory` that uses the database of `stack` and has no journal."""
    host = Stack(directory, f'database_url = "{stack.settings.database_url}"\n')
    (directory / "keys").symlink_to(stack.home / "keys")
    return host


def test_a_forget_persists_after_a_restore_from_pg_dump(stack, tmp_path):
    scenario = RestoreScenario(stack)
    backup = dump_database(stack, tmp_path)
    scenario.forget()
    restore_database(stack, backup)
    scenario.check_unreadable()
    scenario.check_erased_again()


def test_a_revoked_token_stays_revoked_after_a_restore(stack, tmp_path):
    with stack.connect("tokens") as mem:
        leaked, kept = mem.create_token("admin"), mem.create_token("admin")
        backup = dump_database(stack, tmp_path)
        mem.revoke_token(leaked.id)
    restore_database(stack, backup)

    def get_status_code(token):
        headers = {"Authorization": f"Bearer {token.token}"}
        url = f"{get_local_url(stack.home)}/v1/due"
        return httpx2.get(url, headers=headers, trust_env=False).status_code

    assert get_status_code(leaked) in (401, 503)
    wait_until(lambda: get_status_code(kept) == 200)
    assert get_status_code(leaked) == 401


def test_a_forget_persists_after_a_restore_of_the_data_directory(stack, tmp_path):
    scenario = RestoreScenario(stack)
    stack.stop()
    copy_directory(stack.home / "postgres", tmp_path / "backup")
    stack.start()
    scenario.forget()
    with create_remote_host(stack, tmp_path / "host").connect(scenario.tenant) as mem:
        stack.stop()
        replace_directory(stack.home / "postgres", tmp_path / "backup")
        (postgres := Postgres(stack.home)).launch()
        try:
            wait_until(postgres.is_ready)
            scope_query = "SELECT FROM efface.records WHERE scope = %s"
            with psycopg.connect(postgres.url) as connection:
                scope_number = compute_scope_number(mem, scenario.scope)
                assert connection.execute(scope_query, [scope_number]).rowcount
            for attempt in (
                lambda: mem.read(scenario.scope, "diet"),
                lambda: mem.write(scenario.scope, "again", "text"),
                lambda: mem.export(scenario.subject),
                lambda: mem.lookup(subject=scenario.subject),
                lambda: list(mem.scopes()),
                lambda: mem.forget_subject("someone"),
            ):
                with pytest.raises(efface.Unavailable, match="journal"):
                    attempt()
        finally:
            stack.start()
    scenario.check_unreadable()
    scenario.check_erased_again()


@pytest.mark.parametrize("restart", [True, False], ids=["stopped", "running"])
def test_an_old_copy_of_a_store_directory_is_purged_and_backfilled(stack, tmp_path, restart):
    scenario = RestoreScenario(stack)
    with stack.pause_processes(*FILE_STORES):
        for store in FILE_STORES:
            copy_directory(stack.home / "stores" / store, tmp_path / store)
    scenario.forget()
    with stack.pause_processes(*FILE_STORES), scenario.connect() as mem:
        for store in FILE_STORES:
            replace_directory(stack.home / "stores" / store, tmp_path / store)
        assert stack.find_residue(scenario.secret)
        assert len(stack.read_store_generations(mem, scenario.scope)["embedding_cache"]) == 1
        for mode in ("keyword", "vector"):
            assert search_keys(mem, scenario.scope, scenario.secret, mode) == []
            assert "menu" not in search_keys(mem, "org:acme", scenario.secret, mode)
        for store in FILE_STORES if restart else ():
            stack.kill(store)
    with scenario.connect() as mem:
        expected_generations = {
            store: {scenario.kept_generation, scenario.newest_generation} for store in FILE_STORES
        }
        wait_until(
            lambda: (
                expected_generations.items()
                <= stack.read_store_generations(mem, "org:acme").items()
            )
        )
        wait_until(lambda: stack.find_residue(scenario.subject, scenario.secret) == {})
        assert not any(stack.read_store_generations(mem, scenario.scope).values())


def test_holds_aliases_and_reinstatements_are_replayed_in_order(stack, mem, tmp_path):
    canaries = {name: make_canary() for name in ("held", "released", "alias", "back")}
    for name, canary in canaries.items():
        mem.write(f"user:{name}", "note", canary)
    mem.hold("released", reason="CASE-1")
    backup = dump_database(stack, tmp_path)
    mem.hold("held", reason="CASE-2")
    mem.link("main", "alias")
    mem.forget_subjects(["held", "released", "main", "back", *map(str, range(300))], wait="fenced")
    mem.release("released", reason="CASE-1", wait="fenced")
    ticket = mem.reinstate(subject="back", reason="NEW-CONSENT")
    original_ledger = stack.run_cli("ledger", "export").stdout

    restore_database(stack, backup)
    assert stack.run_cli("ledger", "export").stdout == original_ledger
    wait_until(lambda: mem.status().scrub_watermark >= ticket)
    assert stack.find_residue(*canaries.values()).keys() <= {canaries["held"]}
    assert stack.find_decryptable(*canaries.values()) == {canaries["held"]}
    assert [hold.reason for hold in mem.holds()] == ["CASE-2"]
    for name in ("held", "released", "alias"):
        with pytest.raises(efface.MemoryForgotten):
            mem.read(f"user:{name}", "note")
    with pytest.raises(efface.MemoryForgotten):
        mem.write("user:back", "note", "queued before the forget")
    assert mem.write("user:back", "note", "new", ticket=ticket)
    mem.release("held", reason="CASE-2", wait="scrubbed")


def test_a_forget_that_no_worker_has_seen_is_journalled_by_its_caller(stack, mem, tmp_path):
    mem.write("user:ana", "diet", "vegan")
    backup = dump_database(stack, tmp_path)
    with stack.pause_processes("scheduler", *FILE_STORES, "scope_replica", KEYRING):
        mem.forget_subject("ana", wait="fenced")
        restore_database(stack, backup)
        with pytest.raises(efface.MemoryForgotten):
            mem.read("user:ana", "diet")


def test_an_ack_from_before_a_restore_does_not_count_after_it(stack, mem, tmp_path):
    backup = dump_database(stack, tmp_path)
    # No worker replays the journal, so receipt() must.
    with stack.pause_processes(*ALL_ROLES):
        receipt = mem.forget_subject("ana", wait="fenced")
        work = cascade.get_pending_work(mem.session.database, "inverted_index", 1000)
        restore_database(stack, backup)
        assert "inverted_index" in mem.receipt(receipt.id).pending
        with pytest.raises(efface.Unavailable, match="repeated"):
            cascade.ack_requests(
                mem.session.database, work, dict.fromkeys(work.positions, 0), work.change_sequence
            )
        assert "inverted_index" in mem.receipt(receipt.id).pending
    mem.receipt(receipt.id, wait="scrubbed")


def test_a_dump_loaded_over_the_database_counts_as_a_restore(stack, tmp_path):
    scenario = RestoreScenario(stack)
    backup = dump_database(stack, tmp_path)
    scenario.forget()
    with stack.pause_processes(*ALL_ROLES):
        run_postgres_tool("pg_restore", "-c", "-d", stack.settings.database_url, backup)
    scenario.check_unreadable()
    scenario.check_erased_again()


def test_a_copy_of_the_database_within_the_server_counts_as_a_restore(stack, tmp_path):
    scenario = RestoreScenario(stack)
    run_admin_statements(
        stack,
        "ALTER DATABASE efface ALLOW_CONNECTIONS false",
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'efface'",
        "CREATE DATABASE spare TEMPLATE efface",
        "ALTER DATABASE efface ALLOW_CONNECTIONS true",
    )
    with scenario.connect() as mem:
        mem.forget_subject(scenario.subject)
    with stack.pause_processes(*ALL_ROLES):
        run_admin_statements(
            stack, "DROP DATABASE efface WITH (FORCE)", "ALTER DATABASE spare RENAME TO efface"
        )
        with pytest.raises(efface.Unavailable, match="journal"):
            create_remote_host(stack, tmp_path / "host").connect()
    scenario.check_unreadable()


def test_a_host_with_a_longer_journal_overrides_one_with_a_shorter(stack, tmp_path):
    scenario = RestoreScenario(stack)
    backup, host = dump_database(stack, tmp_path), create_remote_host(stack, tmp_path / "host")
    copy_directory(stack.home / "journal", host.home / "journal")
    scenario.forget()
    with stack.pause_processes(*ALL_ROLES):
        restore_database(stack, backup)
        assert host.run_cli_json("ledger", "replay")["replayed"] == 0
        scenario.check_unreadable()
    scenario.check_erased_again()


def test_a_journal_that_is_lost_while_postgres_runs_is_written_again(stack, mem):
    mem.forget_subject("ana")
    original_bytes = (file := mem.session.journal.path).read_bytes()
    file.unlink()
    wait_until(lambda: file.exists() and file.read_bytes() == original_bytes)


def test_without_its_journal_a_restored_database_waits_for_an_export(stack, tmp_path):
    scenario = RestoreScenario(stack)
    backup, export = dump_database(stack, tmp_path), tmp_path / "ledger.jsonl"
    scenario.forget()
    export.write_text(stack.run_cli("ledger", "export").stdout, encoding="utf-16")
    with stack.pause_processes("scheduler", *FILE_STORES, "scope_replica", KEYRING):
        shutil.rmtree(stack.home / "journal")
        restore_database(stack, backup)
    assert stack.run_cli("migrate").returncode == 0
    with pytest.raises(efface.Unavailable, match="ledger replay"):
        scenario.connect()

    assert "is missing" in stack.run_cli_json("ledger", "replay", code=1)["message"]
    replayed = stack.run_cli_json("ledger", "replay", export, "--trust-database")
    assert replayed == {"replayed": 1, "position": scenario.receipt.position}
    scenario.check_unreadable()
    scenario.check_erased_again()
    assert stack.run_cli_json("ledger", "verify")["hash"] == scenario.receipt.hash


def test_an_export_is_appended_to_a_diverged_ledger(stack, tmp_path):
    scenario = RestoreScenario(stack)
    backup, export = dump_database(stack, tmp_path), tmp_path / "ledger.jsonl"
    copy_directory(stack.home / "journal", tmp_path / "journal")
    scenario.forget()
    export.write_text(stack.run_cli("ledger", "export").stdout)
    with stack.pause_processes("scheduler", *FILE_STORES, "scope_replica", KEYRING):
        replace_directory(stack.home / "journal", tmp_path / "journal")
        restore_database(stack, backup)
    with scenario.connect() as mem:
        mem.forget_subject("someone else")
    assert "differs" in stack.run_cli_json("ledger", "replay", export, code=1)["message"]
    assert stack.run_cli_json("ledger", "replay", export, "--append")["replayed"] == 1
    scenario.check_unreadable()
    assert stack.run_cli_json("ledger", "replay", export, "--append")["replayed"] == 0


def test_a_tenants_forget_is_replayed_after_a_restore_and_keeps_held_records(stack, mem, tmp_path):
    other = mem.for_tenant(f"other-{uuid.uuid4().hex}", new_tenant=True)
    other.write("org:a", "ana", "kept")
    erased, held = (mem.write("org:a", name, "text", subjects=[name]) for name in ("ana", "bo"))
    key_ids = [stack.get_key_id(generation) for generation in (erased, held)]
    mem.hold("bo", reason="CASE-1")
    backup = dump_database(stack, tmp_path)
    receipt = mem.forget_tenant()

    with stack.pause_processes(*ALL_ROLES):
        restore_database(stack, backup)
        replayed = mem.receipt(receipt.id)
        for key in ("ana", "bo"):
            with pytest.raises(efface.MemoryForgotten):
                mem.read("org:a", key)

    assert (replayed.hash, replayed.records, replayed.held) == (receipt.hash, 2, 1)
    wait_until(lambda: [*map(stack.has_key, key_ids)] == [False, True])
    assert other.read("org:a", "ana").value == "kept"
