"""`efface up --keyring-backup` on the released local stack: what it removes, finishes and says."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from backup_helpers import run_admin_statements
from harness import wait_until
from released_home import EXPECTED, assert_erased, assert_records_match, extract_home, load_dump

import efface
from efface.local.stack import run_database_only
from efface.local.state import list_processes
from efface_stores.keyring import KeyringReader

PLAINTEXTS = (
    "Allergic to peanuts",  # Also in the replica store.
    "Αθήνα, Łódź, 東京",
    "ana@example.com",
    "held@example.com",
    "open@example.com",  # Also pending for a connected store.
    "reference:chunks",
)
# Erased requests in each state that the release can leave: in a scrub that left residue (round 5),
# in a scrub that has not finished (round 6), and in no scrub yet (round 4, which becomes null).
UNDO_SCRUBS_SQL = """
    WITH reopened AS (
        UPDATE efface.requests SET scrubbed_at = NULL, round = nullif(round, 4)
        WHERE round BETWEEN 4 AND 6 RETURNING position, round
    ), reopened_targets AS (
        UPDATE efface.targets SET round = NULL WHERE round = 4
    ), primary_instance AS (
        UPDATE efface.instances SET rewritten_round = 5, scrubbed_round = 4,
            residue = '{"a WAL segment is archived"}', residue_lasting = true
        WHERE name = 'primary'
    )
    SELECT position, round FROM reopened
"""


def find_plaintext_in_postgres(stack):
    """Return {plaintext: names of the top-level directories of Postgres that contain it}."""
    data_directory, locations = stack.home / "postgres", {}
    for path in data_directory.rglob("*"):
        try:
            contents = path.read_bytes()
        except IsADirectoryError, FileNotFoundError:
            continue
        for plaintext in PLAINTEXTS:
            if plaintext.encode() in contents:
                locations.setdefault(plaintext, set()).add(
                    path.relative_to(data_directory).parts[0]
                )
    return locations


def read_schema_version(stack):
    return stack.run_sql("SELECT * FROM efface.schema_version")


def get_claims(client, request_id):
    return efface.verify(client.certificate(request_id), EXPECTED["public_key"])


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    """Run `up` without and then with `--keyring-backup`, and record the state at each point."""
    stack = extract_home(tmp_path_factory.mktemp("upgrade"))
    upgrade = SimpleNamespace(stack=stack, backup_directory=tmp_path_factory.mktemp("backup"))
    try:
        with run_database_only(stack.home) as settings:
            stack.run_sql("ALTER DATABASE efface SET wal_skip_threshold = '1GB'")  # As in writes.
            load_dump(settings.database_url)
            upgrade.unscrubbed_rounds = dict(stack.run_sql(UNDO_SCRUBS_SQL))
            upgrade.released_version = read_schema_version(stack)
        upgrade.plaintext_before = find_plaintext_in_postgres(stack)

        upgrade.refusal = stack.run_cli("up")
        upgrade.processes_after_refusal = list_processes(stack.home)
        upgrade.has_keyring_after_refusal = (stack.home / "keyring").exists()
        with run_database_only(stack.home):
            upgrade.version_after_refusal = read_schema_version(stack)

        upgrade.started_at = datetime.now(UTC)
        upgrade.result = stack.run_cli("up", "--keyring-backup", upgrade.backup_directory)
        assert upgrade.result.returncode == 0, upgrade.result.stderr
        upgrade.finished_at = datetime.now(UTC)
        upgrade.plaintext_after = find_plaintext_in_postgres(stack)
        yield upgrade
    finally:
        stack.stop()


@pytest.fixture
def shop(upgrade):
    with upgrade.stack.connect("shop") as client:
        yield client


def test_up_without_a_backup_directory_refuses_in_one_line_and_changes_nothing(upgrade):
    assert upgrade.refusal.returncode == 1
    message = upgrade.refusal.stderr.splitlines()[-1]
    assert message.startswith("efface: This upgrade encrypts every record")
    assert "`--keyring-backup DIR`" in message
    assert message.endswith("the previous release can still run on this database")
    assert upgrade.version_after_refusal == upgrade.released_version
    assert (upgrade.processes_after_refusal, upgrade.has_keyring_after_refusal) == ({}, False)


def test_no_plaintext_is_left_in_the_files_of_postgres(upgrade):
    assert upgrade.plaintext_before == {plaintext: {"base", "pg_wal"} for plaintext in PLAINTEXTS}
    assert upgrade.plaintext_after == {}


def test_the_notice_about_earlier_backups_is_printed_once(upgrade):
    notice = "Earlier backups, dumps and WAL of the database still hold plaintext"
    assert notice in upgrade.result.stderr
    repeat = upgrade.stack.run_cli("migrate")
    assert (repeat.returncode, repeat.stderr) == (0, "")


def test_certificates_say_that_earlier_backups_hold_plaintext(upgrade, shop):
    new_request_id = shop.forget("org:acme", "never-written", wait="scrubbed").id
    for request_id in (new_request_id, EXPECTED["requests"][1]["receipt"]["id"]):
        date = datetime.fromisoformat(get_claims(shop, request_id)["plaintext_backups_before"])
        assert upgrade.started_at < date < upgrade.finished_at


def test_requests_that_were_fenced_or_erased_are_scrubbed(upgrade, shop):
    assert set(upgrade.unscrubbed_rounds.values()) == {None, 5, 6}
    receipt = shop.receipt(EXPECTED["open_request"], "scrubbed")
    assert_erased(upgrade.stack, shop, "open@example.com")
    assert [ack.outcome for ack in receipt.stores if ack.store == "keyring"] == ["purged"]
    query = "SELECT FROM efface.requests WHERE scrubbed_at IS NULL AND position = ANY (%s)"
    wait_until(lambda: not upgrade.stack.run_sql(query, [*upgrade.unscrubbed_rounds]))
    assert shop.status().residue == []


def test_a_released_dump_is_migrated_again_without_harming_the_keyring(upgrade, shop):
    """It replaces the database, so it comes last."""
    stack = upgrade.stack
    shop.batch(EXPECTED["queued_batch"]["id"]).wait("scrubbed")
    kept_key_id = stack.get_key_id(shop.write("org:acme", "new", "Only in later backups"))
    forgotten_key_id = stack.get_key_id(shop.read("user:tracked@example.com", "plan").generation)
    shop.forget("user:tracked@example.com", "plan", wait="scrubbed")
    reader = KeyringReader(stack.home / "keyring")
    keyring_id, [kept_key] = reader.keyring_id, reader.get_keys([kept_key_id])

    with run_database_only(stack.home) as settings:
        run_admin_statements(stack, "DROP DATABASE efface WITH (FORCE)", "CREATE DATABASE efface")
        load_dump(settings.database_url)
    result = stack.run_cli("up", "--keyring-backup", upgrade.backup_directory)
    assert result.returncode == 0, result.stderr

    assert_records_match(shop)
    with pytest.raises(efface.MemoryForgotten):  # The journal has that forget.
        shop.read("user:tracked@example.com", "plan")
    shop.forget("org:acme", "after-the-restore", wait="scrubbed")
    assert_erased(stack, shop, "open@example.com")
    for directory in (stack.home / "keyring", upgrade.backup_directory):
        reader = KeyringReader(directory)
        assert reader.keyring_id == keyring_id
        assert reader.get_keys([kept_key_id, forgotten_key_id]) == [kept_key, None]
    assert kept_key is not None
    # The journal has no ids, so `contacts` waits for those of the replayed forgets.
    findings = {(finding.store, finding.kind) for finding in shop.audit().findings}
    assert findings <= {("contacts", "lagging")}
