"""`efface keyring backup`, and `efface up` on a home whose keyring is missing."""

import errno
import json
import os
import shutil
import stat
import uuid
from datetime import datetime

import pytest
from click.testing import CliRunner
from harness import Stack, wait_until

import efface
from efface.cli.keyring import back_up_keyring
from efface.local.stack import run_database_only
from efface.local.state import list_processes
from efface_stores.keyring import FILE_NAME, KeyringReader, create_keyring
from efface_stores.keyring.tree_file import TreeFile
from efface_workers import keyring_admin


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("keyring-backup")).start()
    yield stack
    stack.stop()


@pytest.fixture
def stack(shared_stack):
    shared_stack.start().run_sql("DELETE FROM efface.keyring_backups")
    return shared_stack


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "disk" / "backup"


def run_backup(stack, directory, *options):
    arguments = [str(directory), "--home", str(stack.home), *options]
    return CliRunner().invoke(back_up_keyring, arguments)


def write_backup(stack, directory):
    """Back up the keyring, and return the backup's date."""
    result = run_backup(stack, directory, "--json")
    assert result.exit_code == 0, result.stderr
    return datetime.fromisoformat(json.loads(result.stdout)["backed_up_at"])


def list_backups(stack):
    return dict(stack.run_sql("SELECT directory, started_at FROM efface.keyring_backups"))


def write_records(stack, mem):
    """Write a record for each of Ana and Bo, and return their key ids."""
    return [stack.get_key_id(mem.write(f"user:{name}", "diet", name)) for name in ("ana", "bo")]


def has_keys(directory, key_ids):
    return [key is not None for key in KeyringReader(directory).get_keys(key_ids)]


def get_claims(mem, receipt):
    return efface.verify(mem.certificate(receipt.id), mem.public_key())


def get_claimed_backup_date(mem, receipt):
    date = get_claims(mem, receipt)["keyring_backup_at"]
    return date and datetime.fromisoformat(date)


def assert_refused(result, expected_message):
    assert result.exit_code != 0
    [message] = result.stderr.splitlines()
    assert expected_message in message


def test_the_first_backup_is_private_and_has_the_keys_of_later_writes(stack, mem, directory):
    date = write_backup(stack, directory)
    assert list_backups(stack) == {str(directory): date}
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / FILE_NAME)]
    assert modes == [0o700, 0o600]
    key_ids = write_records(stack, mem)
    keys = KeyringReader(directory).get_keys(key_ids)
    assert None not in keys
    assert keys == KeyringReader(stack.home / "keyring").get_keys(key_ids)


def test_a_certificate_names_the_oldest_backup_until_it_is_replaced(stack, mem, tmp_path):
    key_ids = write_records(stack, mem)
    dates = {tmp_path / name: write_backup(stack, tmp_path / name) for name in ("older", "newer")}
    receipt = mem.forget_subject("ana", wait="scrubbed")
    for directory, date in dates.items():
        assert get_claimed_backup_date(mem, receipt) == date
        assert has_keys(directory, key_ids) == [True, True]
        write_backup(stack, directory)
        assert has_keys(directory, key_ids) == [False, True]
    assert get_claimed_backup_date(mem, receipt) is None
    assert get_claims(mem, receipt)["plaintext_backups_before"] is None


def test_remove_overwrites_the_backup_and_certificates_stop_naming_it(
    stack, mem, directory, tmp_path
):
    write_records(stack, mem)
    date = write_backup(stack, directory)
    (tmp_path / "link").hardlink_to(directory / FILE_NAME)
    (directory / "notes.txt").write_text("The operator's")
    receipt = mem.forget_subject("ana", wait="scrubbed")
    assert get_claimed_backup_date(mem, receipt) == date

    assert "is erased" in run_backup(stack, directory, "--remove").stdout
    assert not (directory / FILE_NAME).exists()
    assert not any((tmp_path / "link").read_bytes())
    assert (directory / "notes.txt").read_text() == "The operator's"
    assert get_claimed_backup_date(mem, receipt) is None
    assert mem.read("user:bo", "diet").value == "bo"
    assert_refused(run_backup(stack, directory, "--remove"), "No keyring backup is recorded")


def test_remove_does_not_claim_to_have_erased_a_backup_that_was_moved(stack, directory, tmp_path):
    write_backup(stack, directory)
    directory.rename(tmp_path / "moved")
    assert "nothing was erased" in run_backup(stack, directory, "--remove").stdout
    assert list_backups(stack) == {}
    assert not directory.exists()


def test_an_unusable_directory_is_refused_and_not_listed(stack, tmp_path):
    (tmp_path / "file").write_text("The operator's")
    (tmp_path / "link").symlink_to(stack.home)
    (tmp_path / "instance").mkdir()
    (tmp_path / "instance/database.json").touch()
    for directory, expected_message in {
        tmp_path / "file": "is not a directory",
        tmp_path / "file/backup": "cannot be written",
        stack.home / "backup": "inside the home",
        stack.home / "keyring": "inside the home",
        tmp_path / "link/backup": "inside the home",
        tmp_path / "instance": "belongs to a keyring instance",
    }.items():
        assert_refused(run_backup(stack, directory), expected_message)
    assert list_backups(stack) == {}
    assert (tmp_path / "file").read_text() == "The operator's"
    assert not (stack.home / "backup").exists()


def test_up_with_an_unusable_directory_leaves_the_stack_running(stack, tmp_path):
    create_keyring(tmp_path / "foreign")
    (tmp_path / "file").touch()
    processes = list_processes(stack.home)
    for name, expected_message in (("foreign", "another installation"), ("file/a", "be written")):
        result = stack.run_cli("up", "--keyring-backup", tmp_path / name)
        assert result.returncode != 0
        assert expected_message in result.stderr
    assert list_processes(stack.home) == processes


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.ENOSPC])
def test_a_failed_write_keeps_the_previous_backup_and_its_date(
    stack, mem, tmp_path, monkeypatch, error_number
):
    def raise_error(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    key_ids = write_records(stack, mem)
    date = write_backup(stack, tmp_path / "existing")
    monkeypatch.setattr(TreeFile, "replace_tree", raise_error)  # Modes do not restrict root.
    for name in ("existing", "new"):
        expected_message = f"{name} cannot be written: {os.strerror(error_number)}"
        assert_refused(run_backup(stack, tmp_path / name), expected_message)
    assert list_backups(stack) == {str(tmp_path / "existing"): date}
    assert has_keys(tmp_path / "existing", key_ids) == [True, True]


def test_the_keyring_of_another_installation_is_neither_replaced_nor_removed(stack, directory):
    write_backup(stack, directory)
    shutil.rmtree(directory)
    create_keyring(directory)
    contents = (directory / FILE_NAME).read_bytes()
    for options in ((), ("--remove",)):
        assert_refused(run_backup(stack, directory, *options), "another installation")
    assert (directory / FILE_NAME).read_bytes() == contents


def test_a_backup_in_progress_excludes_another_and_a_removal(stack, mem, directory, monkeypatch):
    def copy_during_other_commands(*arguments):
        monkeypatch.undo()
        results.extend(run_backup(stack, directory, *options) for options in ((), ("--remove",)))
        keyring_admin.write_copy(*arguments)

    results, key_ids = [], write_records(stack, mem)
    monkeypatch.setattr(keyring_admin, "write_copy", copy_during_other_commands)
    date = write_backup(stack, directory)
    assert len(results) == 2
    for result in results:
        assert_refused(result, "Another process is changing the backup")
    assert list_backups(stack) == {str(directory): date}
    assert has_keys(directory, key_ids) == [True, True]


def test_a_backup_needs_no_worker_and_is_not_taken_from_an_outdated_copy(
    stack, mem, directory, tmp_path
):
    key_ids = write_records(stack, mem)
    write_backup(stack, tmp_path / "outdated")
    mem.forget_subject("ana", wait="scrubbed")
    with run_database_only(stack.home):
        date = write_backup(stack, directory)
        assert has_keys(directory, key_ids) == [False, True]

        shutil.copy(tmp_path / "outdated" / FILE_NAME, stack.home / "keyring")
        assert_refused(run_backup(stack, directory), "it is an older copy")
        assert list_backups(stack)[str(directory)] == date
        assert has_keys(directory, key_ids) == [False, True]


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "copied_by_the_operator"])
def test_a_lost_keyring_is_restored_from_a_backup_without_the_forgotten_keys(
    stack, mem, directory, tmp_path, is_recorded
):
    key_ids = write_records(stack, mem)
    write_backup(stack, directory)
    mem.forget_subject("ana", wait="scrubbed")
    mem.write("user:bo", "later", later_value := uuid.uuid4().hex)
    stack.stop()
    shutil.rmtree(stack.home / "keyring")
    if not is_recorded:
        directory = directory.rename(tmp_path / "offsite")
        result = stack.run_cli("up")
        assert result.returncode == 1
        message = result.stderr.splitlines()[-1]
        assert message.startswith("efface: No copy of the keyring can be read")
        assert f"{stack.home / 'keyring'}" in message
        assert "copy the keyring's backup" in message
        assert not (stack.home / "keyring").exists()
        assert list_processes(stack.home) == {}
        shutil.copytree(directory, stack.home / "keyring")

    stack.start()
    mem.forget("org:acme", "never-written", wait="scrubbed")
    assert [record.value for record in mem.records("user:bo")] == ["bo", later_value]
    assert has_keys(stack.home / "keyring", key_ids) == [False, True]
    assert has_keys(directory, key_ids) == [True, True]


def test_a_database_at_another_address_neither_replaces_nor_removes_a_backup(
    stack, directory, tmp_path
):
    """The copy of the database stands for a restore drill, and then for a move."""
    write_backup(stack, directory)
    backup_bytes = (directory / FILE_NAME).read_bytes()
    drill = Stack(tmp_path / "drill")
    stack.stop()
    shutil.copytree(stack.home, drill.home, symlinks=True, dirs_exist_ok=True)
    try:
        with drill.start().connect(str(uuid.uuid4())) as mem:
            key_ids = write_records(drill, mem)
            mem.forget_subject("ana", wait="scrubbed")
        for options in ((), ("--remove",)):
            result = run_backup(drill, directory, *options)
            assert (result.exit_code, "--attach" in result.stderr) == (1, True)
            assert (directory / FILE_NAME).read_bytes() == backup_bytes
        assert run_backup(drill, directory, "--attach").exit_code == 0
        assert has_keys(directory, key_ids) == [False, True]
        write_backup(drill, directory)
    finally:
        drill.stop()


def test_an_unrelated_file_with_the_keyrings_name_is_not_replaced(stack, tmp_path):
    (tmp_path / FILE_NAME).write_text("another program's data")
    assert_refused(run_backup(stack, tmp_path), "is not a keyring")
    assert (tmp_path / FILE_NAME).read_text() == "another program's data"
    assert list_backups(stack) == {}


def test_a_lost_home_is_recovered_after_the_first_instance_was_retired(tmp_path):
    stack, backup = Stack(tmp_path / "home").start(), tmp_path / "backup"
    try:
        with stack.connect() as mem:
            key_ids = write_records(stack, mem)
            stack.run_cli_json("stores", "add", "keyring")
            wait_until(lambda: all(each.verified for each in mem.status().keyring.instances))
            stack.run_cli_json("stores", "retire", "keyring", "--reason", "OPS-1")
        write_backup(stack, backup)
        stack.stop()
        for name in ("stores", "keyring-2"):
            shutil.rmtree(stack.home / name)
        retired_path = shutil.copy(backup / FILE_NAME, stack.home / "keyring")
        with pytest.raises(efface.SetupError, match=r"is retired.*move it to .*keyring-2"):
            stack.start()

        (stack.home / "keyring-2").mkdir()
        shutil.move(retired_path, stack.home / "keyring-2")
        with stack.start().connect() as mem:
            mem.forget_subject("ana", wait="scrubbed")
            assert mem.read("user:bo", "diet").value == "bo"
        assert has_keys(stack.home / "keyring-2", key_ids) == [False, True]
    finally:
        stack.stop()
