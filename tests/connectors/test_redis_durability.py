"""A Redis purge is acked only by a primary, and only once it would survive a crash."""

import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis
from application import select_subjects
from harness import wait_until

from efface import StoreError
from efface.local.programs import find_redis
from efface_stores.connectors import redis_persistence
from efface_stores.connectors.redis_keys import RedisKeys

ANA, BEN = "ana@example.com", "ben@example.com"


class RedisServer:
    """A server with Redis's default settings, apart from `options`."""

    def __init__(self, directory, options):
        self.directory, self._options = directory, options
        self.get_socket_path = directory / "redis.sock"
        self.url = f"unix://{self.get_socket_path}"
        self.client = redis.Redis.from_url(self.url, retry=None)

    def start(self):
        command = [find_redis(), "--port", "0", "--unixsocket", self.get_socket_path]
        command += ["--rdbcompression", "no", *self._options]
        self._process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def _is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def read_files(self):
        return b"".join(path.read_bytes() for path in self.directory.rglob("*") if path.is_file())

    def purge(self, id, **settings):
        with closing(RedisKeys(self.url, ["u:{id}"], **settings)) as connector:
            connector.check()
            return connector.purge(select_subjects(id))


@pytest.fixture
def start_server():
    servers = []
    with tempfile.TemporaryDirectory() as root:  # A socket's path must be short.

        def start(*options):
            (directory := Path(root, str(len(servers)))).mkdir()
            servers.append(server := RedisServer(directory, options))
            server.start()
            server.client.mset({f"u:{ANA}": 1, f"u:{BEN}": 1})
            return server

        yield start
        for server in servers:
            server.kill()


@pytest.mark.parametrize("options", [(), ("--save", ""), ("--appendonly", "yes")])
@pytest.mark.parametrize("is_restarted_first", [False, True])
def test_a_purged_key_is_in_no_file_and_stays_deleted_after_a_crash(
    start_server, options, is_restarted_first
):
    server = start_server(*options)
    server.client.save()
    if is_restarted_first:
        server.kill()
        server.start()
    assert ANA.encode() in server.read_files()
    assert server.purge(ANA) == {ANA: 1}
    server.kill()
    assert ANA.encode() not in server.read_files()
    server.start()
    assert server.client.keys() == [f"u:{BEN}".encode()]


def test_a_key_that_is_only_in_the_snapshot_is_removed_from_it(start_server):
    server = start_server()
    server.client.save()
    server.client.delete(f"u:{ANA}")
    assert server.purge(ANA) == {}
    assert (ANA.encode() in server.read_files(), BEN.encode() in server.read_files()) == (
        False,
        True,
    )


def test_a_server_without_persistence_gets_no_file(start_server):
    server = start_server("--save", "")
    assert server.purge(ANA) == {ANA: 1}
    assert server.read_files() == b""


def test_a_failed_snapshot_is_not_acked(start_server):
    server = start_server()
    (server.directory / "dump.rdb").mkdir()
    with pytest.raises(StoreError, match="BGSAVE failed"):
        server.purge(ANA)


def test_a_server_that_became_a_replica_acks_nothing(start_server):
    server = start_server()
    with closing(RedisKeys(server.url, ["u:{id}"])) as connector:
        connector.check()
        server.client.replicaof("127.0.0.1", 0)  # Port 0 makes it a replica that never connects.
        with pytest.raises(StoreError, match="is a replica"):
            connector.purge(select_subjects("cy@example.com"))


def test_a_purge_waits_for_replicas_and_a_scrub_reports_their_files(start_server, monkeypatch):
    server = start_server("--save", "", "--repl-diskless-sync-delay", "0")
    monkeypatch.setattr(redis_persistence, "_REPLICATION_TIMEOUT_SECONDS", 0)
    # To the server, this connection is a replica that never acknowledges a write.
    replica = redis.UnixDomainSocketConnection(path=str(server.get_socket_path))
    replica.send_command("PSYNC", "?", "-1")
    wait_until(lambda: server.client.info()["connected_slaves"])
    with closing(RedisKeys(server.url, ["u:{id}"])) as connector:
        with pytest.raises(StoreError, match="waiting for its replicas"):
            connector.purge(select_subjects(ANA))
        [residue] = connector.remove_bytes(again=False)
        assert (residue.external, "replicas" in residue.text) == (True, True)
        replica.disconnect()
        wait_until(lambda: not server.client.info()["connected_slaves"])
        assert connector.purge(select_subjects(ANA)) == {}
        assert (connector.scrubs, connector.remove_bytes(again=False)) == (True, [])


def test_a_check_names_each_missing_permission_and_changes_nothing(start_server):
    server = start_server("--appendonly", "yes")
    server.client.set("u:id", 1)
    server.client.save()
    rules = ["on", ">secret", "~*", "+@all", "-@dangerous", "-unlink"]
    server.client.execute_command("ACL", "SETUSER", "purger", *rules)
    url = f"unix://purger:secret@{server.get_socket_path}"
    with closing(RedisKeys(url, ["u:{id}"])) as connector:
        for permission in ("info", "unlink", "bgrewriteaof", "bgsave"):
            with pytest.raises(StoreError, match=rf"grant it \+{permission}$"):
                connector.check()
            server.client.execute_command("ACL", "SETUSER", "purger", f"+{permission}")
        connector.check()
        assert server.client.dbsize() == 3
        assert connector.purge(select_subjects(ANA)) == {ANA: 1}
    assert ANA.encode() not in server.read_files()


def test_a_server_that_disables_bgsave_needs_persist_off_and_is_then_not_scrubbed(start_server):
    server = start_server("--rename-command", "BGSAVE", "")
    with pytest.raises(StoreError, match=r"disabled BGSAVE.*persist = false"):
        server.purge(ANA)
    assert server.purge(ANA, persist=False) == {ANA: 1}
    assert not RedisKeys(server.url, ["u:{id}"], persist=False).scrubs
