"""Erasure on a primary with WAL archiving and a streaming standby, and after a failover."""

import base64
import struct
from contextlib import contextmanager, suppress

import pytest
from backup_helpers import run_postgres_tool
from decryptor import decrypt_by_trial, derive_secrets, read_heap
from harness import make_canary, search_keys, wait_until
from production_helpers import Deployment, Person
from prometheus_client.parser import text_string_to_metric_families
from service.http_helpers import ApiClient, get_listener_url
from stores.keyring_helpers import read_windows

import efface

_CASE = "PLAINTEXT-CONTROL-1"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("production")
    with Deployment(directory, crm="subject", uploads="reference") as deployment:
        deployment.start(deployment.secondary, deployment.primary)  # The standby is listed first.
        deployment.secondary.start_as_standby(deployment.primary)
        yield deployment


@pytest.fixture
def memory(deployment):
    with deployment.connect() as client:
        yield client


def find_needles(directory, needles):
    """Return the members of `needles` that occur in a file under `directory`."""
    found = set()
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                content = path.read_bytes().rstrip(b"\0")
                found |= {needle for needle in needles if needle in content}
    return found


def encode_variants(data):
    """Return `data` raw, in hex, and in base64 at each of its three alignments."""
    aligned = (data[offset:] for offset in range(3))
    return {data, data.hex().encode()} | {
        base64.b64encode(part[: len(part) // 3 * 3]) for part in aligned
    }


def write_and_roll_back(memory, person):
    value = make_canary()
    with suppress(InterruptedError), memory.session.database.transaction():
        memory.write(person.scope, "rolled back", value, subjects=[person.subject])
        raise InterruptedError
    return value


def forget_and_decrypt(deployment, memory, directory):
    """Forget a person, and assert that an earlier backup then opens only another's record."""
    stack, primary = deployment.stack, deployment.primary
    [(heap_path,)] = stack.run_sql("SELECT pg_relation_filepath('efface.contents')")
    primary.execute_as_admin("CHECKPOINT")
    earlier_rows = read_heap(primary.data_directory / heap_path)
    memory.write(f"user:{make_canary()}", "note", kept_value := make_canary())
    forgotten = Person(memory)
    rolled_back_value = write_and_roll_back(memory, forgotten)
    ciphertexts = read_heap(primary.take_base_backup(directory / "base") / heap_path)

    assert memory.forget_subject(forgotten.subject, wait="scrubbed").status == "scrubbed"

    # The forget itself stores the subject's id for the connected store.
    primary.execute_as_admin("CHECKPOINT")
    ciphertexts = (ciphertexts | read_heap(primary.data_directory / heap_path)) - earlier_rows
    first_keyring = (deployment.keyring_backup / "keyring.db").read_bytes()
    secrets = {item: derive_secrets(first_keyring, item) for item in ciphertexts}
    plaintexts = {item: item.try_decrypt(secrets[item][-1]) for item in ciphertexts}
    [kept] = [item for item in ciphertexts if kept_value.encode() in plaintexts[item]]
    assert len(ciphertexts) == 8
    for word in (*forgotten.words, rolled_back_value):
        assert word.encode() in b"".join(plaintexts.values())

    opened = decrypt_by_trial(ciphertexts, read_windows(stack.home / "keyring"))
    assert opened.pop(kept) == plaintexts[kept]
    assert not opened, f"{len(opened)} forgotten ciphertexts open"

    # The other files are too large for trial decryption, so they are searched for the secrets.
    forgotten_secrets = {seed for item in ciphertexts - {kept} for seed in secrets[item]}
    needles = set().union(*map(encode_variants, forgotten_secrets))
    assert find_needles(stack.home, needles) == set()
    assert find_needles(stack.home, secrets[kept])


@contextmanager
def disable_key_destruction(stack):
    """Replace the functions that list the keys to destroy with ones that list none."""
    bodies = {
        "list_epoch_keys": "BEGIN END",
        "find_dead_keys": "BEGIN SELECT '{}', '{}', p_first, true INTO first_key_ids, end_key_ids, "
        "next_key_id, is_last_page; END",
    }
    query = "SELECT pg_get_functiondef(%s::regproc)"
    originals = {name: stack.run_sql(query, f"efface.{name}")[0][0] for name in bodies}
    try:
        for name, body in bodies.items():
            signature = originals[name].partition(" LANGUAGE ")[0]
            stack.run_sql(f"{signature} LANGUAGE plpgsql AS $${body}$$")
        yield
    finally:
        for definition in originals.values():
            stack.run_sql(definition)


def test_an_earlier_backup_opens_no_forgotten_record_with_any_value_in_the_keyring(
    deployment, memory, tmp_path
):
    forget_and_decrypt(deployment, memory, tmp_path)


def test_the_same_check_fails_without_key_destruction(deployment, memory, tmp_path):
    memory.forget_subject(make_canary(), wait="scrubbed")
    with (
        disable_key_destruction(deployment.stack),
        pytest.raises(AssertionError, match=r"^7 forgotten ciphertexts open"),
    ):
        forget_and_decrypt(deployment, memory, tmp_path)


def test_the_server_has_an_archive_a_standby_a_slot_and_an_unprivileged_role(deployment):
    assert deployment.primary.execute_as_admin(
        """
        SELECT current_setting('archive_mode'), state, active
        FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
        """
    ) == [("on", "streaming", True)]
    assert deployment.primary.execute_as_admin(
        """
        SELECT DISTINCT rolname, rolsuper OR rolreplication OR rolcreaterole OR rolcreatedb,
            EXISTS (SELECT FROM pg_auth_members WHERE member = r.oid)
        FROM pg_stat_activity JOIN pg_roles r ON r.oid = usesysid WHERE application_name ~ '^efface'
        """
    ) == [("app", False, False)]


def test_a_forget_is_scrubbed_and_doctor_and_the_alert_metrics_are_clean(deployment, memory):
    stack, person = deployment.stack, Person(memory)
    receipt = memory.forget_subject(person.subject, wait="scrubbed")
    assert (receipt.status, receipt.residue, receipt.records) == ("scrubbed", [], 2)
    checks = stack.run_cli_json("doctor")["checks"]
    assert [check for check in checks if check["result"] == "problem"] == []

    with ApiClient(get_listener_url(stack), memory.create_token("viewer")) as api:
        families = text_string_to_metric_families(api.get("/metrics").text)
    values = {family.name: {sample.value for sample in family.samples} for family in families}
    assert values["efface_store_up"] == {1}
    assert values["efface_scrub_watermark"] == values["efface_ledger_position"]
    for name in (
        *("store_failing", "store_residue", "store_audit_findings", "legal_clocks_overdue"),
        *("oldest_unerased_seconds", "oldest_unscrubbed_seconds", "legal_clocks_due_soon"),
    ):
        assert values[f"efface_{name}"] == {0}, name


def test_no_plaintext_reaches_a_server_the_archive_a_dump_or_a_base_backup(
    deployment, memory, tmp_path
):
    primary, standby = deployment.primary, deployment.secondary
    kept, forgotten = Person(memory), Person(memory)
    memory.sync()
    # A case code is stored as plaintext, so it shows that each scan can find text.
    memory.forget_subject(forgotten.subject, wait="scrubbed", case=_CASE)
    sent_ids = {id for call in deployment.processor.calls for id in call["data"].get("ids", ())}
    assert {forgotten.subject, forgotten.upload} <= sent_ids
    assert kept.read_values(memory) == [kept.value] * 2

    (tmp_path / "dump").mkdir()
    run_postgres_tool("pg_dump", "-f", tmp_path / "dump" / "efface.sql", primary.url)
    primary.take_base_backup(tmp_path / "base")
    primary.archive_wal()
    standby.wait_for_replay(primary)
    standby.execute_as_admin("CHECKPOINT")
    # Every canary has this prefix, so other tests' people are covered too.
    plaintexts = [b"canary"]
    plaintexts += [struct.pack("<4f", *person.vector[:4]) for person in (kept, forgotten)]
    needles = set().union(*map(encode_variants, plaintexts))
    for directory in (primary.home, standby.home, deployment.archive, *tmp_path.iterdir()):
        assert find_needles(directory, {*needles, _CASE.encode()}) == {_CASE.encode()}, directory


def test_failover_keeps_every_record_and_every_forget(deployment, memory):
    stack, primary, standby = deployment.stack, deployment.primary, deployment.secondary
    kept, forgotten, unreplicated, later = (Person(memory) for _ in range(4))
    key_ids = [
        deployment.get_key_id(person.generation) for person in (forgotten, unreplicated, later)
    ]
    memory.forget_subject(forgotten.subject, wait="scrubbed")
    standby.wait_for_replay(primary)
    standby.execute_as_admin(
        "ALTER SYSTEM SET primary_conninfo = ''",
        "ALTER SYSTEM SET restore_command = ''",
        "SELECT pg_reload_conf()",
    )
    wait_until(lambda: not primary.execute_as_admin("SELECT pid FROM pg_stat_replication"))
    receipt = memory.forget_subject(unreplicated.subject, wait="scrubbed")
    assert not standby.execute_as_admin(f"SELECT id FROM efface.ledger WHERE id = '{receipt.id}'")
    primary.stop()
    standby.execute_as_admin("SELECT pg_promote()")

    def assert_forgotten(client, *people):
        assert wait_until(lambda: kept.read_values(client)) == [kept.value] * 2
        for person in people:
            with pytest.raises(efface.MemoryForgotten):
                client.write(person.scope, person.key, "late", subjects=[person.subject])
            with pytest.raises((efface.MemoryForgotten, efface.MemoryNotFound)):
                person.read_values(client)

    # With a multi-host URL, the running workers and clients follow.
    assert_forgotten(memory, forgotten, unreplicated)
    # The journal holds no ids, so a store that is purged by subject needs the id again.
    memory.forget_subject(unreplicated.subject, wait="scrubbed")
    wait_until(lambda: memory.receipt(receipt.id).status == "scrubbed")
    written_after = Person(memory)
    assert [*map(deployment.has_key, key_ids)] == [False, False, True]

    # After a restart, nothing shows that a changed URL is the same database.
    stack.stop()
    standby.stop()
    standby.start()
    deployment.configure_database(standby)
    with pytest.raises(efface.SetupError, match="efface keyring attach"):
        stack.start()
    stack.run_cli_json("keyring", "attach")
    stack.start()
    with deployment.connect() as client:
        assert client.forget_subject(later.subject, wait="scrubbed").status == "scrubbed"
        assert not deployment.has_key(key_ids[2])
        assert_forgotten(client, forgotten, unreplicated, later)
        assert written_after.read_values(client) == [written_after.value] * 2
        client.sync()
        assert search_keys(client, kept.scope, kept.value) == [kept.key]
