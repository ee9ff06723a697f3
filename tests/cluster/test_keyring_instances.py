"""Several keyring instances, on several hosts: the key service, repair, crashes and retirement.

The tests share one stack. Its instance `keyring` and `keyring-2`, on another host, run throughout.
"""

import http.client
import os
import shutil
import signal
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest
from chaos.keyring_inspector import SeedScanner
from cluster_helpers import Host, get_instance, get_slot_owner
from harness import STORES, search_keys, wait_until
from keyring_files import copy_keyring

import efface
from efface.local.state import list_processes
from efface_registry.encryption import DecryptionFailed, decrypt_bytes
from efface_registry.repositories import keyring
from efface_stores.keyring import FILE_NAME, KeyringReader, create_keyring
from efface_workers.runtime import service_client
from efface_workers.runtime.key_source import KEYS_PATH, KeyRequest, create_response_cipher

FIRST, SECOND = "keyring", "keyring-2"
CRASHING_WORKER = Path(__file__).with_name("crashing_keyring_worker.py")


class KeyringCluster:
    def __init__(self, stack, directory):
        self.stack = stack
        self.initial_copy = directory / "initial"
        copy_keyring(stack.home / FIRST, self.initial_copy)
        self.host = Host(directory / "second", stack)
        self.directories = {FIRST: stack.home / FIRST, SECOND: self.host.home / SECOND}
        self._scanner = SeedScanner(self.initial_copy)

    def find_key_holders(self, key_id):
        """Return the instances that have a seed of `key_id` anywhere in their files."""
        return {
            name
            for name, directory in self.directories.items()
            if any(start <= key_id < end for start, end in self._scanner.scan_directory(directory))
        }

    def write_record(self, memory, subject):
        """Return the key id of a new record about `subject`."""
        generation = memory.write(f"user:{subject}", "note", f"{subject} likes lentils")
        query = "SELECT key_id FROM efface.generations WHERE id = %s"
        return self.stack.run_sql(query, generation)[0][0]

    def wait_until_verified(self, name):
        query = "SELECT FROM efface.instances WHERE name = %s AND change_sequence > 0"
        wait_until(lambda: self.stack.run_sql(query, name))

    def wait_for_error(self, name, text):
        query = "SELECT error FROM efface.instances WHERE name = %s AND strpos(error, %s) > 0"
        return wait_until(lambda: self.stack.run_sql(query, name, text))[0][0]

    def wait_for_disconnection(self, name):
        query = "SELECT FROM pg_stat_activity WHERE application_name = %s"
        wait_until(lambda: not self.stack.run_sql(query, f"efface {name}"))

    @contextmanager
    def pause_second_host(self):
        for role in (SECOND, "search"):
            self.host.signal(role, signal.SIGSTOP)
        try:
            yield
        finally:
            for role in (SECOND, "search"):
                self.host.signal(role, signal.SIGCONT)

    @contextmanager
    def stop_second_worker(self):
        self.host.kill(SECOND)
        self.wait_for_disconnection(SECOND)
        try:
            yield
        finally:
            self.host.start(SECOND)


@pytest.fixture(scope="module")
def cluster(stack, tmp_path_factory):
    cluster = KeyringCluster(stack, tmp_path_factory.mktemp("hosts"))
    try:
        with stack.connect() as memory:
            cluster.forgotten_key_id = cluster.write_record(memory, "ana")
            cluster.surviving_key_id = cluster.write_record(memory, "bo")
            memory.forget_subject("ana", wait="scrubbed")
            assert memory.add_instance("keyring") == SECOND
        cluster.host.start(SECOND, "search")
        cluster.wait_until_verified(SECOND)
        yield cluster
    finally:
        cluster.host.kill()


@pytest.fixture
def remote_memory(cluster, mem, other_host):
    """A client of `mem`'s tenant, in a home that has no keyring."""
    mem.write("user:bo", "note", "bo likes lentils")
    with efface.connect(other_host.home, mem.tenant) as memory:
        yield memory


def read_note(memory, subject):
    return memory.read(f"user:{subject}", "note").value


def get_keyring_acks(receipt):
    return {
        (result.instance, result.method, result.removed)
        for result in receipt.stores
        if result.instance.startswith("keyring") and result.outcome == "purged"
    }


def forget_until_first_scrub(cluster, memory, subject):
    """Forget `subject`, and return its receipt once all instances but SECOND have scrubbed it."""
    return wait_for_other_instances(cluster, memory, memory.forget_subject(subject), SECOND)


def wait_for_other_instances(cluster, memory, receipt, excluded_name):
    """Return the current receipt, once all instances but `excluded_name` have scrubbed it."""
    query = """
        SELECT FROM efface.requests r WHERE position = %s AND scrub_epoch <= (
            SELECT min(scrubbed_epoch) FROM efface.instances
            WHERE retired_at IS NULL AND scrubs AND name <> %s)
    """
    wait_until(lambda: cluster.stack.run_sql(query, receipt.position, excluded_name))
    return memory.receipt(receipt.id)


def test_a_new_instance_copies_the_live_keys_over_the_key_service(cluster):
    assert not (cluster.host.home / FIRST).exists()
    assert cluster.find_key_holders(cluster.surviving_key_id) == {FIRST, SECOND}
    assert cluster.find_key_holders(cluster.forgotten_key_id) == set()
    log_text = (cluster.host.home / f"{SECOND}.log").read_text()
    assert "Copied the keyring" in log_text
    assert "WARNING" not in log_text.upper()


def test_a_client_without_a_keyring_reads_writes_and_forgets(cluster, mem, remote_memory):
    key_id = cluster.write_record(remote_memory, "ana")
    assert read_note(mem, "ana") == read_note(remote_memory, "ana") == "ana likes lentils"
    remote_memory.forget_subject("ana", wait="scrubbed")
    assert cluster.find_key_holders(key_id) == set()
    assert read_note(remote_memory, "bo") == "bo likes lentils"
    assert list(remote_memory.session.settings.home.rglob(FILE_NAME)) == []


def test_a_worker_without_a_keyring_indexes_records(cluster, mem, other_host):
    stack, name = cluster.stack, mem.add_instance("inverted_index")
    other_host.start(name, "search")
    mem.rebalance("inverted_index")
    assert mem.await_moves(60)
    subject = next(
        subject
        for subject in (f"person{number}" for number in range(100))
        if get_slot_owner(stack, mem, "inverted_index", f"user:{subject}") == name
    )
    cluster.write_record(mem, subject)
    mem.sync()
    assert search_keys(mem, f"user:{subject}", "lentils") == ["note"]
    assert list(other_host.home.rglob(FILE_NAME)) == []
    mem.drain_instance(name, reason="OPS-1")
    assert mem.await_moves(60)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "hang"])
def test_a_client_fails_over_to_another_key_service(
    cluster, remote_memory, monkeypatch, signal_number
):
    monkeypatch.setattr(service_client, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(service_client, "_PROBE_INTERVAL_MILLISECONDS", 200)
    with cluster.stack.pause_processes("search"):  # The client now selects SECOND's service.
        assert wait_until(lambda: read_note(remote_memory, "bo")) == "bo likes lentils"
        cluster.host.signal("search", signal_number)
        with pytest.raises(efface.KeyringUnavailable, match="key service does not answer"):
            read_note(remote_memory, "bo")
        cluster.host.kill("search")
        cluster.host.start("search")
        assert wait_until(lambda: read_note(remote_memory, "bo")) == "bo likes lentils"
    monkeypatch.setattr(service_client, "TIMEOUT_SECONDS", 3)
    cluster.host.signal("search", signal_number)
    try:
        assert read_note(remote_memory, "bo") == "bo likes lentils"
        cluster.write_record(remote_memory, "cy")
        assert read_note(remote_memory, "cy") == "cy likes lentils"
    finally:
        cluster.host.kill("search")
        cluster.host.start("search")


def test_a_local_client_reads_and_writes_with_no_worker_and_no_service(cluster, mem):
    cluster.write_record(mem, "bo")
    names = list_processes(cluster.stack.home).keys() - {"postgres", "redis"}
    assert names >= {FIRST, "search", "scheduler", *STORES}
    with (
        cluster.pause_second_host(),
        cluster.stack.pause_processes(*names),
        cluster.stack.connect(mem.tenant) as memory,
    ):
        assert read_note(memory, "bo") == "bo likes lentils"
        cluster.write_record(memory, "cy")
        assert read_note(memory, "cy") == "cy likes lentils"


def test_a_request_is_not_scrubbed_until_every_instance_has_acked(cluster, mem):
    key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
    with cluster.stop_second_worker():
        receipt = forget_until_first_scrub(cluster, mem, "ana")
        assert receipt.status == "erased"
        assert get_keyring_acks(receipt) == {(FIRST, "key_destroyed", 1)}
        assert cluster.find_key_holders(key_id) == {SECOND}
    receipt = mem.receipt(receipt.id, wait="scrubbed")
    assert get_keyring_acks(receipt) == {(name, "key_destroyed", 1) for name in (FIRST, SECOND)}
    assert cluster.find_key_holders(key_id) == set()
    assert cluster.find_key_holders(surviving_key_id) == {FIRST, SECOND}


@pytest.mark.parametrize(
    "step", ["close leases", "record", "journal", "zero pages", "destroy", "ack", "report"]
)
def test_a_kill_during_a_destruction_loses_nothing_and_claims_nothing_early(cluster, mem, step):
    host, crash_path = cluster.host, cluster.host.home / "crash"
    with cluster.stop_second_worker():
        key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
        receipt = forget_until_first_scrub(cluster, mem, "ana")
        crash_path.write_text(step)
        host.run(SECOND, CRASHING_WORKER, host.home, SECOND)
        wait_until(lambda: not crash_path.exists(), 60)
        host.kill(SECOND)
        cluster.wait_for_disconnection(SECOND)

        receipt, is_destroyed = mem.receipt(receipt.id), step in ("destroy", "ack", "report")
        assert cluster.find_key_holders(key_id) == (set() if is_destroyed else {SECOND})
        assert ((SECOND, "key_destroyed", 1) in get_keyring_acks(receipt)) == (
            step in ("ack", "report")
        )
        assert receipt.status == ("scrubbed" if step == "report" else "erased")
        if step not in ("close leases", "record"):
            assert receipt.id in (cluster.directories[SECOND] / "ledger-v1.jsonl").read_text()
        with efface.connect(host.home, mem.tenant) as memory:
            assert read_note(memory, "bo") == "bo likes lentils"
    receipt = mem.receipt(receipt.id, wait="scrubbed")
    assert get_keyring_acks(receipt) == {(name, "key_destroyed", 1) for name in (FIRST, SECOND)}
    assert cluster.find_key_holders(key_id) == set()
    assert cluster.find_key_holders(surviving_key_id) == {FIRST, SECOND}


def test_a_repair_from_a_lagging_instance_reopens_the_finished_scrub(cluster, mem):
    """SECOND destroys a key, loses its file, and copies the key back from FIRST."""
    host, crash_path = cluster.host, cluster.host.home / "crash"
    key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
    with ExitStack() as second_stopped:
        with cluster.stack.pause_processes(FIRST):
            receipt = wait_for_other_instances(cluster, mem, mem.forget_subject("ana"), FIRST)
            assert cluster.find_key_holders(key_id) == {FIRST}
            second_stopped.enter_context(cluster.stop_second_worker())
            (cluster.directories[SECOND] / FILE_NAME).unlink()
            crash_path.write_text("import")
            host.run(SECOND, CRASHING_WORKER, host.home, SECOND)
            wait_until(lambda: not crash_path.exists(), 60)
            host.kill(SECOND)
            cluster.wait_for_disconnection(SECOND)
        receipt = wait_for_other_instances(cluster, mem, receipt, SECOND)
        assert cluster.find_key_holders(key_id) == {SECOND}
        assert receipt.status == "erased"
    mem.receipt(receipt.id, wait="scrubbed")
    assert cluster.find_key_holders(key_id) == set()
    assert cluster.find_key_holders(surviving_key_id) == {FIRST, SECOND}


def test_an_audit_finds_and_repairs_silent_damage(cluster, mem):
    key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
    mem.forget_subject("ana", wait="scrubbed")
    path = cluster.directories[SECOND] / FILE_NAME
    assert mem.audit().findings == []
    status, content = path.stat(), path.read_bytes()
    with cluster.pause_second_host():
        with path.open("r+b") as file:
            file.seek(8192)
            file.write(bytes(byte ^ 1 for byte in content[8192:]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As after a media error.
    with efface.connect(cluster.host.home, mem.tenant) as memory:
        assert read_note(memory, "bo") == "bo likes lentils"  # From the other instance.

    # With `repair=True`, the indexes would schedule a scrub, which could find the damage first.
    assert [(finding.store, finding.kind) for finding in mem.audit().findings] == [
        (SECOND, "damaged_pages")
    ]
    assert mem.audit().findings == []
    assert cluster.find_key_holders(surviving_key_id) == {FIRST, SECOND}
    assert cluster.find_key_holders(key_id) == set()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_a_copy_from_an_old_backup_is_purged_again(cluster, mem, is_running):
    key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
    mem.forget_subject("ana", wait="scrubbed")
    with cluster.pause_second_host() if is_running else cluster.stop_second_worker():
        shutil.copy(cluster.initial_copy / FILE_NAME, cluster.directories[SECOND])
        assert cluster.find_key_holders(key_id) == {SECOND}
    mem.forget_subject("cy", wait="scrubbed")
    assert cluster.find_key_holders(key_id) == set()
    assert cluster.find_key_holders(cluster.forgotten_key_id) == set()
    assert cluster.find_key_holders(surviving_key_id) == {FIRST, SECOND}


def test_a_missing_keyring_with_no_source_is_an_error_and_is_not_created(cluster, mem, tmp_path):
    key_id = cluster.write_record(mem, "bo")
    paths = [directory / FILE_NAME for directory in cluster.directories.values()]
    with cluster.stack.pause_processes(FIRST), cluster.pause_second_host():
        for index, path in enumerate(paths):
            path.rename(tmp_path / f"saved-{index}")
    try:
        for name in (FIRST, SECOND):
            assert "copy the keyring's backup" in cluster.wait_for_error(
                name, "No copy of the keyring"
            )
        with pytest.raises(efface.KeyringUnavailable, match="No copy of the keyring can be read"):
            read_note(mem, "bo")
        with pytest.raises(efface.KeyringUnavailable):
            cluster.write_record(mem, "cy")
        assert not any(path.exists() for path in paths)
    finally:
        (tmp_path / "saved-1").rename(paths[1])
    mem.forget_subject("cy", wait="scrubbed")
    assert cluster.find_key_holders(key_id) == {FIRST, SECOND}
    assert read_note(mem, "bo") == "bo likes lentils"


def test_the_keyring_of_another_installation_is_refused_and_left_untouched(cluster, mem):
    def read_files():
        return {path.name: path.read_bytes() for path in directory.iterdir()}

    cluster.write_record(mem, "bo")
    directory = cluster.directories[SECOND]
    with cluster.stop_second_worker():
        shutil.rmtree(directory)
        create_keyring(directory)
        (directory / "ledger-v1.jsonl").write_text("the journal of another installation\n")
        expected_files = read_files()
    try:
        assert str(directory) in cluster.wait_for_error(SECOND, "of another installation")
        with efface.connect(cluster.host.home, mem.tenant) as memory:
            assert read_note(memory, "bo") == "bo likes lentils"  # From the other instance.
        with pytest.raises(efface.InvalidInput, match="No other keyring instance"):
            mem.drain_instance(FIRST, reason="OPS-2")
        receipt = forget_until_first_scrub(cluster, mem, "ana")
        assert receipt.status == "erased"
        assert read_files() == expected_files
    finally:
        directory.rename(directory.with_name("foreign"))
    mem.receipt(receipt.id, wait="scrubbed")


def post_key_request(url, body, token):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as connection:
        connection.request("POST", KEYS_PATH, body, {"Authorization": token} if token else {})
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("first_key_id", [None, 0], ids=["keys", "seeds"])
def test_the_key_service_requires_the_token_and_encrypts_its_responses(cluster, mem, first_key_id):
    url, secret, key_id = cluster.host.search_url, mem.session.secret, cluster.surviving_key_id
    reader = KeyringReader(cluster.directories[SECOND])
    body = msgspec.msgpack.encode(KeyRequest(SECOND, reader.keyring_id, [key_id], first_key_id))
    for wrong_token in (None, service_client.derive_access_token(bytes(32))):
        assert post_key_request(url, body, wrong_token)[0] == 401

    status, response = post_key_request(url, body, service_client.derive_access_token(secret))
    assert status == 200
    plaintext = decrypt_bytes(create_response_cipher(secret), response, body)
    if first_key_id is None:
        assert msgspec.msgpack.decode(plaintext) == reader.get_keys([key_id])
    else:
        assert plaintext[-32:] == reader.read_entries(0)[-32:]
    assert plaintext[-32:] not in response
    with pytest.raises(DecryptionFailed):
        decrypt_bytes(create_response_cipher(bytes(32)), response, body)
    with pytest.raises(DecryptionFailed):  # It does not answer any other request.
        decrypt_bytes(create_response_cipher(secret), response, body + b"\0")


def test_the_key_service_refuses_invalid_requests(cluster, mem):
    keyring_id = keyring.get_keyring_id(mem.session.database)
    token = service_client.derive_access_token(mem.session.secret)
    for request, expected_status in [
        ("not a request", 400),
        (KeyRequest(SECOND, keyring_id, [-1]), 400),
        (KeyRequest(SECOND, str(uuid.uuid4()), [1]), 503),
        (KeyRequest("keyring-9", keyring_id, [1]), 503),
    ]:
        body = msgspec.msgpack.encode(request)
        assert post_key_request(cluster.host.search_url, body, token)[0] == expected_status


def test_a_dead_instance_blocks_scrubs_until_its_disk_is_declared_destroyed(
    cluster, mem, other_host
):
    name = mem.add_instance("keyring")
    other_host.start(name)
    cluster.wait_until_verified(name)
    with pytest.raises(efface.InvalidInput, match="is not dead"):
        mem.retire_dead_instance(name, reason="OPS-3")
    other_host.kill()
    cluster.wait_for_disconnection(name)
    cluster.write_record(mem, "ana")
    request_ids = [mem.forget_subject("ana").id]
    mem.retire_dead_instance(name, reason="OPS-3")
    key_id = cluster.write_record(mem, "cy")
    assert KeyringReader(other_host.home / name).get_keys([key_id]) != [None]
    request_ids.append(mem.forget_subject("cy").id)  # Although it was written after the loss.
    for request_id in request_ids:
        with pytest.raises(efface.CascadeIncomplete, match="its disk may still hold"):
            mem.receipt(request_id, wait="scrubbed")

    cluster.write_record(mem, "bo")
    mem.declare_destroyed(name, reason="OPS-4")
    for request_id in request_ids:
        assert mem.receipt(request_id, wait="scrubbed").residue == []
    assert (get_instance(mem, name).state, read_note(mem, "bo")) == (
        "destroyed",
        "bo likes lentils",
    )


def test_a_drained_instance_erases_its_copy_and_the_last_cannot_be_retired(cluster, mem):
    """It runs last, because it retires the stack's own instance."""
    key_id, surviving_key_id = cluster.write_record(mem, "ana"), cluster.write_record(mem, "bo")
    mem.drain_instance(FIRST, reason="OPS-5")
    for retire_instance in (mem.drain_instance, mem.retire_dead_instance):
        with pytest.raises(efface.InvalidInput, match="No other keyring instance"):
            retire_instance(SECOND, reason="OPS-6")
    assert mem.await_moves(60)
    assert get_instance(mem, FIRST).state == "drained"
    assert cluster.find_key_holders(surviving_key_id) == {SECOND}
    with cluster.stop_second_worker(), pytest.raises(efface.InvalidInput, match="No other keyring"):
        mem.retire_dead_instance(SECOND, reason="OPS-6")

    receipt = mem.forget_subject("ana", wait="scrubbed")
    assert get_keyring_acks(receipt) == {(SECOND, "key_destroyed", 1)}
    assert cluster.find_key_holders(key_id) == set()
    cluster.stack.stop()
    with cluster.stack.start().connect(mem.tenant) as memory:
        assert read_note(memory, "bo") == "bo likes lentils"
    assert not (cluster.directories[FIRST] / FILE_NAME).exists()
