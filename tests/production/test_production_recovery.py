"""Point-in-time recovery, restore drills and rollbacks never destroy a key that should live."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from harness import Stack, make_canary, search_keys, wait_until
from production_helpers import TENANT, Deployment, Person, build_url

import efface
from efface_registry.repositories import retention


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("recovery"), uploads="reference") as deployment:
        deployment.start(deployment.primary)
        yield deployment


@pytest.fixture
def memory(deployment):
    deployment.stack.start()
    with deployment.connect() as client:
        yield client


@pytest.fixture
def base_backup(deployment, tmp_path):
    return deployment.primary.take_base_backup(tmp_path / "base")


def recover_and_scrub(deployment, memory, base_backup, restore_point):
    deployment.primary.recover_to(base_backup, restore_point)
    wait_until(memory.status)
    deployment.run_routine_scrub(memory)


def read_values(memory, scope):
    return {record.key: record.value for record in memory.records(scope)}


def assert_forgotten(deployment, memory, person, key_id):
    assert read_values(memory, person.scope) == read_values(memory, person.replica_scope) == {}
    with pytest.raises(efface.MemoryForgotten):
        memory.write(person.scope, person.key, "late", subjects=[person.subject])
    assert not deployment.has_key(key_id)


def test_recoveries_undo_overwrites_and_deletes_but_no_forget(deployment, memory, base_backup):
    stack, primary, scope = deployment.stack, deployment.primary, f"user:{make_canary()}"
    forgotten = Person(memory)
    key_id = deployment.get_key_id(forgotten.generation)
    memory.write(scope, "overwritten", "first")
    memory.write(scope, "deleted", "first")
    early_point = primary.create_restore_point()
    memory.write(scope, "overwritten", "second")
    memory.delete(scope, "deleted")
    receipt = memory.forget_subject(forgotten.subject, wait="scrubbed")
    later = Person(memory)
    deployment.run_routine_scrub(memory)
    late_point = primary.create_restore_point()

    recover_and_scrub(deployment, memory, base_backup, early_point)
    assert read_values(memory, scope) == {"overwritten": "first", "deleted": "first"}
    assert read_values(memory, later.scope) == {}
    assert_forgotten(deployment, memory, forgotten, key_id)
    assert memory.receipt(receipt.id).status == "scrubbed"
    claims = efface.verify(memory.certificate(receipt.id), memory.public_key())
    assert claims["unknown_keys_until"]

    def assert_late_state(client):
        assert read_values(client, scope) == {"overwritten": "second"}
        assert later.read_values(client) == [later.value] * 2
        assert_forgotten(deployment, client, forgotten, key_id)

    memory.write(scope, "other timeline", "value")
    recover_and_scrub(deployment, memory, base_backup, late_point)
    assert_late_state(memory)

    # The home is lost, except for the keys, the journal and the first keyring backup.
    stack.stop()
    lost_home = stack.home.rename(stack.home.with_name("lost-home"))
    for name in ("keys", "journal"):
        shutil.copytree(lost_home / name, stack.home / name)
    shutil.copytree(deployment.keyring_backup, stack.home / "keyring")
    assert deployment.has_key(key_id)
    deployment.configure_database(primary)
    primary.recover_to(base_backup, late_point)
    stack.start()
    with deployment.connect() as client:
        deployment.run_routine_scrub(client)
        assert_late_state(client)
        wait_until(lambda: search_keys(client, later.scope, later.value) == [later.key])


def test_a_recovery_keeps_holds_reinstatements_extended_ttls_and_keyring_backups(
    deployment, memory, base_backup, tmp_path
):
    stack, primary = deployment.stack, deployment.primary
    stack.run_cli_json("keyring", "backup", deployment.keyring_backup, "--remove")
    ana, bo, cy, scope = make_canary(), make_canary(), make_canary(), f"team:{make_canary()}"
    held_key_id = deployment.get_key_id(memory.write(scope, "held", 1, subjects=[ana, bo]))
    extended = memory.write(scope, "extended", 2, ttl=1000)
    memory.write(scope, "reinstated", 3, subjects=[cy])
    early_point = primary.create_restore_point()
    retention.extend_ttls(memory.session.database, memory._digests.tenant, {extended: 10**6})
    memory.hold(bo, reason="CASE-1")
    assert memory.forget_subject(ana).status == "held"
    memory.forget_subject(cy, wait="scrubbed")
    memory.reinstate(subject=cy, reason="CASE-2")
    memory.write(scope, "reinstated", 4, subjects=[cy], ticket=memory.ticket())
    late_point = primary.create_restore_point()
    backup = stack.run_cli_json("keyring", "backup", tmp_path / "keyring")
    backup_list = stack.home / "journal" / "keyring-backups.json"
    wait_until(lambda: backup_list.exists() and backup["directory"] in backup_list.read_text())

    primary.recover_to(base_backup, early_point)
    wait_until(memory.status)
    stack.expire_record(extended)
    stack.wait_for_sweep(extended)
    deployment.run_routine_scrub(memory)
    receipt = memory.forget_subject(make_canary(), wait="scrubbed")
    claims = efface.verify(memory.certificate(receipt.id), memory.public_key())
    assert claims["keyring_backup_at"]
    assert (backup["directory"],) in stack.run_sql("SELECT directory FROM efface.keyring_backups")

    recover_and_scrub(deployment, memory, base_backup, late_point)
    assert read_values(memory, scope) == {"extended": 2, "reinstated": 4}
    assert deployment.has_key(held_key_id)
    memory.release(bo, reason="CASE-1")
    wait_until(lambda: not deployment.has_key(held_key_id))


def test_an_old_keyring_copy_loses_keys_that_were_forgotten_after_a_restart(deployment, memory):
    keyring_file = deployment.stack.home / "keyring" / "keyring.db"
    deployment.stack.run_cli_json("keyring", "backup", deployment.keyring_backup)
    kept, forgotten = Person(memory), Person(memory)
    key_id = deployment.get_key_id(forgotten.generation)
    deployment.primary.stop()  # Their lease is open, so their key ids become unknown.
    deployment.primary.start()
    wait_until(memory.status)
    memory.forget_subject(forgotten.subject, wait="scrubbed")
    deployment.run_routine_scrub(memory)

    with deployment.stack.pause_processes("keyring"):
        keyring_file.unlink()
        shutil.copy(deployment.keyring_backup / keyring_file.name, keyring_file)
        assert deployment.has_key(key_id)
    memory.forget_subject(make_canary(), wait="scrubbed")
    assert not deployment.has_key(key_id)
    assert kept.read_values(memory) == [kept.value] * 2


def test_a_forget_destroys_a_shared_key_that_a_stalled_request_has_scheduled(deployment, memory):
    processor, scope = deployment.processor, f"team:{make_canary()}"
    ana, bo = make_canary(), make_canary()
    key_id = deployment.get_key_id(memory.write(scope, "shared", 1, subjects=[ana, bo]))
    memory.write(scope, "shared", 2, subjects=[])
    deployment.run_routine_scrub(memory)
    assert deployment.has_key(key_id)

    memory.track("uploads", [upload := make_canary()], subjects=[ana])
    processor.handle_purge = lambda ids: (202, {})
    stalled = memory.forget_subject(ana, wait="fenced")
    wait_until(lambda: upload in str(processor.calls))
    processor.handle_purge = processor.purge
    memory.forget_subject(bo, wait="scrubbed")
    is_stalled, has_key = memory.receipt(stalled.id).status == "fenced", deployment.has_key(key_id)
    memory.confirm("uploads", stalled.id)
    assert (is_stalled, has_key) == (True, False)
    assert read_values(memory, scope) == {"shared": 2}


def test_a_rollback_without_a_restart_makes_the_open_leases_unknown(deployment, memory):
    """The transaction that is rolled back stands for the state that a snapshot lacks."""
    key_id = deployment.get_key_id(memory.write(f"user:{make_canary()}", "note", "value"))
    with deployment.stack.connect_postgres(autocommit=False) as connection:
        connection.execute(
            """
            SELECT efface.replay_entries(jsonb_build_array(jsonb_build_object(
                'id', gen_random_uuid(), 'kind', 'unlink', 'digests', '[]'::jsonb)), true)
            """
        )
        query = "SELECT FROM efface.unknown_keys WHERE int8range(first_key_id, end_key_id) @> %s"
        unknown_count = connection.execute(f"{query}::bigint", [key_id + 256]).rowcount
        connection.rollback()
    assert unknown_count == 1


@contextmanager
def run_worker(home, role, database_url):
    with subprocess.Popen(
        [sys.executable, "-m", "efface", "worker", role, "--home", home],
        env=os.environ | {"EFFACE_DATABASE_URL": database_url},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_protected_files(home):
    paths = [*(home / "keyring").iterdir(), *(home / "journal").iterdir()]
    return {path: path.read_bytes() for path in paths}


def test_a_restore_drill_changes_neither_the_production_keyring_nor_its_journal(
    deployment, memory, base_backup, tmp_path, monkeypatch
):
    stack, drill, person = deployment.stack, deployment.secondary, Person(memory)
    key_id, drill_url = deployment.get_key_id(person.generation), build_url(drill)
    restore_point = deployment.primary.create_restore_point()
    deployment.primary.archive_wal()
    drill.recover_to(base_backup, restore_point, archive_mode="off")
    stack.stop()
    production_files = read_protected_files(stack.home)

    with monkeypatch.context() as patch:
        patch.setenv("EFFACE_DATABASE_URL", drill_url)
        with stack.connect(TENANT) as client:
            assert person.read_values(client) == [person.value] * 2
            client.forget_subject(person.subject, wait="fenced")
        with pytest.raises(efface.SetupError, match="restore drill"):
            stack.start()
    # As if the other stores had acked, so that only the attachment protects the keys.
    drill.execute_as_admin(
        "UPDATE efface.requests SET erased_at = now() WHERE erased_at IS NULL",
        "UPDATE efface.instances SET error = NULL",
        "SELECT efface.open_scrub_epoch(true)",
    )
    with (
        run_worker(stack.home, "keyring", drill_url),
        run_worker(stack.home, "uploads", drill_url) as connector,
    ):
        query = "SELECT name FROM efface.instances WHERE error ~ 'restore drill'"
        assert wait_until(lambda: drill.execute_as_admin(query)) == [("keyring",)]
        assert "restore drill" in connector.communicate(timeout=30)[1]
    assert read_protected_files(stack.home) == production_files
    assert person.upload not in str(deployment.processor.calls)

    # An attached copy of the home does obey the drill.
    drill_stack = Stack(tmp_path / "drill-home")
    for name in ("keys", "journal", "keyring"):
        shutil.copytree(stack.home / name, drill_stack.home / name)
    drill_stack.configure(f'database_url = "{drill_url}"\nbroker_url = "{deployment.broker.url}"')
    drill_stack.run_cli_json("keyring", "attach")
    with run_worker(drill_stack.home, "keyring", drill_url):
        wait_until(lambda: not deployment.has_key(key_id, drill_stack.home))
    drill.stop()
    assert person.read_values(memory) == [person.value] * 2


def test_a_keyring_instance_exposes_a_rollback_of_the_database_and_the_journal(
    deployment, memory, base_backup
):
    stack, kept, forgotten = deployment.stack, Person(memory), Person(memory)
    key_id = deployment.get_key_id(forgotten.generation)
    journal_path = stack.home / "journal" / "ledger-v1.jsonl"
    old_journal = journal_path.read_bytes()
    restore_point = deployment.primary.create_restore_point()
    receipt = memory.forget_subject(forgotten.subject, wait="scrubbed")

    stack.stop()
    journal_path.write_bytes(old_journal)
    deployment.primary.recover_to(base_backup, restore_point)
    stack.start()
    with deployment.connect() as client:
        wait_until(lambda: client.status().scrub_watermark >= receipt.position)
        assert client.receipt(receipt.id).status == "scrubbed"
        assert_forgotten(deployment, client, forgotten, key_id)
        assert kept.read_values(client) == [kept.value] * 2
    assert receipt.id in journal_path.read_text()
