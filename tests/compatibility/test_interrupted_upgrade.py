"""An upgrade that is refused changes nothing, and one that is killed can be repeated."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import killed_migration
import psycopg
import pytest
from click.testing import CliRunner
from psycopg.conninfo import make_conninfo
from released_home import EXPECTED, assert_erased, assert_records_match, extract_home, load_dump

import efface
from efface.cli import operations
from efface.local.programs import find_postgres
from efface.local.servers import Postgres
from efface_registry.encryption import RecordKey, decrypt_contents
from efface_stores.keyring import KeyringReader, create_keyring
from efface_workers.provision import provision_installation
from efface_workers.runtime.context import Context

# The release starts a new table every 3 MB. The fixture has one, so this divides it into three.
SPLIT_TABLE_SQL = """
    INSERT INTO efface.buckets (id) VALUES ({0});
    CREATE TABLE efface_buckets.bucket_{0} (LIKE efface_buckets.bucket_1 INCLUDING ALL);
    WITH moved AS (DELETE FROM efface_buckets.bucket_1 WHERE generation % 3 + 1 = {0} RETURNING *)
    INSERT INTO efface_buckets.bucket_{0} SELECT * FROM moved
"""
database_numbers = count()


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):

    server = Postgres(tmp_path_factory.mktemp("server"), {"fsync": "off"})
    server.start()
    yield server.url
    server.stop()


@pytest.fixture(scope="module")
def plaintext_rows(server_url):
    """Load the template database `efface`, and return its plaintext by generation."""
    load_dump(server_url)
    with psycopg.connect(server_url) as connection:
        rows = connection.execute("SELECT * FROM efface_buckets.bucket_1").fetchall()
        for table_number in (2, 3):
            connection.execute(SPLIT_TABLE_SQL.format(table_number))
    assert {(scope, key) for _, scope, key, *_ in rows} >= {
        ("user:held@example.com", "plan"),  # A held record.
        ("team:kitchen", "diet"),  # A replica.
        ("reference:chunks", "101"),
        ("", "open@example.com"),  # An id that a connected store has yet to purge.
    }
    assert any(vector for *_, vector in rows)
    return {generation: tuple(fields) for generation, *fields in rows}


@pytest.fixture
def released_stack(server_url, plaintext_rows, tmp_path):
    name = f"released_{next(database_numbers)}"
    with psycopg.connect(server_url, dbname="postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE efface")
    stack = extract_home(tmp_path / "home")
    settings = (stack.home / "efface.toml").read_text()
    stack.configure(f'database_url = "{make_conninfo(server_url, dbname=name)}"\n{settings}')
    yield stack
    stack.stop()


def run_migrate(stack, *arguments):
    arguments = ["--home", stack.home, *arguments]
    return CliRunner().invoke(operations.migrate_database, [*map(str, arguments)])


def kill_migration(stack, step, backup_directory):
    arguments = [step, "migrate", "--home", stack.home, "--keyring-backup", backup_directory]
    process = subprocess.run(
        [sys.executable, killed_migration.__file__, *arguments], capture_output=True, text=True
    )
    assert process.returncode == -signal.SIGKILL, process.stderr


def read_state(stack):
    """Return the database's dump, and the contents of the home's files."""
    command = [find_postgres() / "pg_dump", stack.settings.database_url]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return (
        [line for line in lines if not line.startswith((b"\\restrict", b"\\unrestrict"))],
        {path: path.read_bytes() for path in stack.home.rglob("*") if path.is_file()},
    )


def decrypt_rows(stack, keyring_directory):
    reader, decrypted_rows = KeyringReader(keyring_directory), {}
    for generation, key_id, digest, ciphertext, vector in stack.run_sql(
        "SELECT c.* FROM efface.contents c JOIN efface.generations g "
        "ON (g.id, g.key_id, g.key) = (generation, c.key_id, digest)"
    ):
        key = RecordKey(key_id, *reader.get_keys([key_id]))
        row = decrypt_contents(key, digest.bytes, generation, ciphertext, vector)
        fields = row.scope, row.key, row.subjects_json, row.value_json, row.vector
        decrypted_rows[generation] = fields
    return decrypted_rows


def assert_encrypted(stack, backup_directory, plaintext_rows):
    assert decrypt_rows(stack, stack.home / "keyring") == plaintext_rows
    assert decrypt_rows(stack, backup_directory) == plaintext_rows
    schemas = stack.run_sql("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'efface%'")
    assert schemas == [("efface",)]
    backups = stack.run_sql("SELECT directory FROM efface.keyring_backups")
    assert backups == [(str(backup_directory),)]
    assert not list(backup_directory.parent.rglob("keyring.tmp"))


def test_migrate_without_a_backup_directory_changes_nothing(released_stack):
    state_before = read_state(released_stack)
    result = run_migrate(released_stack)
    assert result.exit_code == 1
    [message] = result.stderr.splitlines()
    assert "`--keyring-backup DIR`" in message
    assert "the previous release can still run" in message
    assert read_state(released_stack) == state_before


def test_an_unusable_backup_directory_is_refused_before_the_schema_changes(
    released_stack, tmp_path
):
    (tmp_path / "file").touch()
    create_keyring(tmp_path / "foreign")
    state_before = read_state(released_stack)
    for directory, expected_message in {
        tmp_path / "file": "is not a directory",
        tmp_path / "file/backup": "cannot be written",
        tmp_path / "foreign": "another installation",
        released_stack.home / "backup": "inside the home",
    }.items():
        result = run_migrate(released_stack, "--keyring-backup", directory)
        assert result.exit_code != 0
        assert expected_message in result.stderr
    assert read_state(released_stack) == state_before


@pytest.mark.parametrize("step", killed_migration.STEPS)
def test_a_killed_migration_serves_nothing_and_a_repeat_completes_it(
    released_stack, plaintext_rows, tmp_path, step
):
    backup_directory = tmp_path / "backup"
    kill_migration(released_stack, step, backup_directory)

    with pytest.raises(efface.SetupError, match="interrupted"), released_stack.connect() as client:
        client.read("user:ana@example.com", "plan")
    with (
        closing(Context(released_stack.settings)) as worker_context,
        pytest.raises(efface.SetupError, match="interrupted"),
    ):
        worker_context.notify_stores()
    refusal = run_migrate(released_stack)
    assert refusal.exit_code == 1
    assert "was interrupted" in refusal.stderr
    assert "can still run" not in refusal.stderr

    result = run_migrate(released_stack, "--keyring-backup", backup_directory)
    assert result.exit_code == 0, result.stderr
    assert "still hold plaintext" in result.stderr
    assert_encrypted(released_stack, backup_directory, plaintext_rows)


def test_concurrent_migrations_encrypt_each_row_once(released_stack, plaintext_rows, tmp_path):
    def migrate_database(name):
        provision_installation(released_stack.settings, keyring_backup=tmp_path / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(migrate_database, "ab"))
    for name in "ab":
        assert decrypt_rows(released_stack, tmp_path / name) == plaintext_rows


def test_the_workers_run_on_a_home_whose_upgrade_was_killed_repeatedly(released_stack, tmp_path):
    for step in ("after_keyring_creation", "inside_first_table", "before_committing_a_table"):
        kill_migration(released_stack, step, tmp_path / "backup")
    result = released_stack.run_cli("up", "--keyring-backup", tmp_path / "backup")
    assert result.returncode == 0, result.stderr
    with released_stack.connect("shop") as shop:
        assert_records_match(shop)
        shop.receipt(EXPECTED["open_request"], "scrubbed")
        assert_erased(released_stack, shop, "open@example.com")
        assert shop.receipt(EXPECTED["held_request"]["id"]).status == "held"
        shop.sync()
        assert shop.audit().findings == []
