"""The keyring in `up`, `status`, `doctor`, receipts, certificates, metrics and the dashboard."""

import json
import shutil
from contextlib import contextmanager
from datetime import datetime

import pytest
from harness import Stack, wait_until
from http_helpers import ApiClient, get_listener_url

from efface import KeyringUnavailable
from efface.certificates import sign_claims
from efface.diagnostics.doctor import run_checks
from efface.http.problems import make_problem
from efface_registry.config.keys import read_signing_key
from efface_registry.repositories import keyring
from efface_workers import keyring_admin

BACKUP_COMMAND = "efface keyring backup DIR"
KEY_DESTROYED_TEXT = "the records are encrypted, and the scrub destroys their keys"
BACKUP_AGE_METRICS = [
    (f"efface_keyring_{name}_backup_age_seconds",) for name in ("newest", "oldest")
]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A separate stack, because these tests record backups and damage the keyring."""
    keyring_stack = Stack(tmp_path_factory.mktemp("keyring-operations")).start()
    try:
        wait_until(lambda: get_results(keyring_stack, "keyring file") == ["ok"])
        yield keyring_stack
    finally:
        keyring_stack.stop()


@pytest.fixture
def api(stack, mem):
    with ApiClient(get_listener_url(stack), mem.create_token("admin")) as client:
        yield client


@pytest.fixture
def write_backup(stack, mem, tmp_path):
    """Yield a function that records a backup, and returns its directory."""

    def write_named_backup(name="backup"):
        keyring_admin.write_backup(mem.session.database, mem.session.keys, tmp_path / name)
        return tmp_path / name

    yield write_named_backup
    stack.run_sql("DELETE FROM efface.keyring_backups")


def find_checks(stack, name):
    return [check for check in run_checks(str(stack.home)) if check.name == name]


def get_results(stack, name):
    return [check.result for check in find_checks(stack, name)]


@contextmanager
def replace_contents(path, contents):
    original_contents = path.read_bytes()
    path.write_bytes(contents)
    try:
        yield
    finally:
        path.write_bytes(original_contents)


def test_a_missing_backup_is_advised_everywhere_and_does_not_fail_doctor(stack, api):
    report = stack.run_cli_json("doctor")
    [warning] = [check for check in report["checks"] if check["result"] != "ok"]
    assert (report["ok"], warning["result"]) == (True, "warning")
    assert BACKUP_COMMAND in warning["detail"]
    for command in ("up", "status"):
        assert stack.run_cli(command).stdout.count(BACKUP_COMMAND) == 1
    assert api.request_json("/v1/status")["keyring"] == {
        "instances": [{"name": "keyring", "verified": True}],
        "backups": [],
        "has_second_copy": False,
    }
    metrics = api.get_metrics()
    assert metrics["efface_keyring_verified", "keyring"] == 1
    assert metrics["efface_keyring_second_copy",] == 0
    assert not metrics.keys() & BACKUP_AGE_METRICS
    overview = api.get("/").text
    assert "The keyring has no backup" in overview
    assert BACKUP_COMMAND in overview
    assert "a full copy, verified" in stack.run_cli("stores").stdout


def test_backups_are_dated_and_their_directories_stay_out_of_http(stack, api, write_backup):
    old_directory, new_directory = write_backup("old"), write_backup("new")
    stack.run_sql(
        "UPDATE efface.keyring_backups SET started_at = '2026-01-05Z' WHERE directory = %s",
        str(old_directory),
    )
    assert {check.result for check in run_checks(str(stack.home))} == {"ok"}
    assert BACKUP_COMMAND not in stack.run_cli("up").stdout
    assert "2026-01-05 00:00:00 UTC" in stack.run_cli("status").stdout
    status = api.request_json("/v1/status")["keyring"]
    assert status == stack.run_cli_json("status")["keyring"]
    assert (status["backups"][1:], status["has_second_copy"]) == (["2026-01-05T00:00:00Z"], True)
    newest_date, oldest_date = map(datetime.fromisoformat, status["backups"])
    newest_age, oldest_age = map(api.get_metrics().get, BACKUP_AGE_METRICS)
    assert oldest_age - newest_age == pytest.approx((newest_date - oldest_date).total_seconds())
    overview = api.get("/").text
    assert "5 Jan 2026, 00:00:00 UTC" in overview
    assert "All is well" in overview
    for path in ("/", "/metrics", "/v1/status"):
        assert str(new_directory.parent) not in api.get(path).text


def test_doctor_reports_a_backup_that_is_damaged_or_deleted(stack, write_backup):
    damaged_directory, deleted_directory = write_backup("damaged"), write_backup("deleted")
    write_backup("intact")
    path = damaged_directory / "keyring.db"
    path.write_bytes(path.read_bytes()[:-1].replace(b"\xff", b"\xfe"))
    shutil.rmtree(deleted_directory)
    assert get_results(stack, "keyring backup") == ["ok", "warning", "warning"]


@pytest.mark.parametrize(
    ("instances", "expected"),
    [
        ([("http://a:7000", True), ("http://b:7000", True)], True),
        ([("http://a:7000", True), ("http://b:7000", False)], False),
        ([("http://a:7000", True), ("http://a:7001", True)], False),
        ([("http://a:7000", True), ("unix:/run/search", True), (None, True)], False),
    ],
)
def test_only_a_verified_instance_on_another_host_is_a_second_copy(
    mem, monkeypatch, instances, expected
):
    rows = [
        keyring.KeyringInstance(f"keyring-{index}", *instance)
        for index, instance in enumerate(instances)
    ]
    monkeypatch.setattr(keyring, "list_instances", lambda database: rows)
    assert mem.status().keyring.has_second_copy is expected


def test_doctor_fails_for_a_keyring_that_is_attached_to_another_database(stack):
    record = json.dumps({"addresses": ["other:5432/efface"], "epoch": "other"}).encode()
    with (
        stack.pause_processes("keyring"),
        replace_contents(stack.home / "keyring/database.json", record),
    ):
        journal_check, keyring_check = find_checks(stack, "attachment")
    assert (journal_check.result, keyring_check.result) == ("ok", "problem")
    assert "efface keyring attach" in keyring_check.detail


def test_receipts_certificates_and_pages_state_the_method_and_the_other_copies(
    stack, mem, api, write_backup, tmp_path
):
    mem.write("user:ana", "note", "tea")
    mem.write("user:ben", "note", "coffee")
    write_backup()
    stack.run_sql("UPDATE efface.keyring_backups SET started_at = '2026-01-05Z'")
    batch = mem.forget_subjects(["ana"], wait="scrubbed")
    [receipt] = batch
    backup_text = "A keyring backup of 2026-01-05 00:00:00 UTC is older than the scrub"
    outputs = [stack.run_cli("receipt", receipt.id, tenant=mem.tenant).stdout]
    (key_path := tmp_path / "key.pem").write_text(mem.public_key())
    for request_id in (receipt.id, batch.id):
        certificate = mem.certificate(request_id)
        outputs.append(stack.run_cli("verify", "-", "--key", key_path, input=certificate).stdout)
    for output in outputs:
        assert KEY_DESTROYED_TEXT in output
        assert backup_text in output
    request_page = api.get(f"/requests/{receipt.id}").text
    assert "Destroyed 1 key." in request_page
    assert backup_text in request_page
    assert backup_text in api.get(f"/batches/{batch.id}").text

    write_backup()
    assert "A keyring backup" not in api.get(f"/requests/{receipt.id}").text
    assert mem.read("user:ben", "note").value == "coffee"


def test_verify_describes_each_limit_that_a_certificate_has(stack, mem, tmp_path):
    (key_path := tmp_path / "key.pem").write_text(mem.public_key())

    def verify_claims(**claims):
        certificate = sign_claims({"kind": "batch"} | claims, read_signing_key(stack.settings))
        process = stack.run_cli("verify", "-", "--key", key_path, input=certificate)
        assert process.returncode == 0, process.stderr
        return process.stdout

    output = verify_claims(
        keyring_backup_at=None,
        plaintext_backups_before="2026-02-01T09:30:00Z",
        unknown_keys_until="2026-03-01T09:30:00.5Z",
    )
    assert "The database was encrypted on 2026-02-01 09:30:00 UTC" in output
    assert "are kept until 2026-03-01 09:30:00 UTC" in output
    assert "A keyring backup" not in output
    assert "Other copies" not in verify_claims()  # As the certificate of an earlier release.


def test_a_damaged_keyring_is_reported_until_a_backup_repairs_it(stack, mem, api, write_backup):
    mem.write("user:ben", "note", "coffee")
    backup_directory = write_backup()
    unmounted_directory = backup_directory.rename(backup_directory.with_name("unmounted"))
    (stack.home / "keyring/keyring.db").write_bytes(b"")
    try:
        wait_until(lambda: str(backup_directory) in str(mem.status().stores["keyring"].last_error))
        assert api.get_metrics()["efface_keyring_verified", "keyring"] == 0
        checks = stack.run_cli_json("doctor", code=1)["checks"]
        problem_names = {check["name"] for check in checks if check["result"] == "problem"}
        assert "record keys" in problem_names
        assert [check["result"] for check in checks if check["name"] == "keyring file"] != ["ok"]
        assert "keyring (unverified)" in stack.run_cli("status").stdout
        assert "The file of keyring is missing, damaged" in api.get("/").text
        for path in ("/", "/metrics", "/v1/status"):
            assert str(backup_directory) not in api.get(path).text
        with pytest.raises(KeyringUnavailable, match=stack.home.name) as raised:
            mem.read("user:ben", "note")
        problem = make_problem(raised.value)
        assert (problem.status, problem.error) == (503, "KeyringUnavailable")
        assert stack.home.name not in problem.detail
    finally:
        unmounted_directory.rename(backup_directory)
    wait_until(lambda: api.get_metrics()["efface_keyring_verified", "keyring"])
    assert mem.read("user:ben", "note").value == "coffee"
    assert stack.run_cli_json("audit")["findings"] == []
