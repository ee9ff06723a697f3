"""A primary with WAL archiving, a standby, a replication slot and an owner role without grants."""

import secrets
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from backup_helpers import run_postgres_tool
from connectors.application import SECRET, WebhookProcessor
from deploy.deploy_helpers import LOOPBACK, TcpPostgres, find_free_ports
from harness import QUICK_EMBEDDER, Stack, make_canary, wait_until

from efface.local.servers import Redis
from efface_stores.keyring import KeyringReader

TENANT = "shop"
_PASSWORD = secrets.token_hex()
_STORE_SETTINGS = """
[stores.{name}]
type = "webhook"
tenant = "{tenant}"
by = "{by}"
url = "{url}"
secret = "{secret}"
"""


class Server(TcpPostgres):
    """A server on `port` that archives its WAL to `archive`, and otherwise recycles it."""

    def __init__(self, directory, port, archive):
        directory.mkdir(exist_ok=True)
        settings = {
            "port": str(port),
            "wal_level": "replica",
            "max_wal_senders": "5",
            "wal_recycle": "on",
            "archive_mode": "on",
            "archive_command": f"cp %p {archive}/%f.tmp && mv {archive}/%f.tmp {archive}/%f",
            "restore_command": f"cp {archive}/%f %p",
        }
        super().__init__(directory, settings)
        self.port, self.archive = port, archive

    def take_base_backup(self, directory):
        options = ["--checkpoint=fast", "--no-sync", "--no-manifest"]
        run_postgres_tool("pg_basebackup", "-d", self.url, "-D", directory, *options)
        return directory

    def archive_wal(self):
        """Switch to a new WAL segment, and wait until the previous one is archived."""
        [(segment,)] = self.execute_as_admin(
            "SELECT pg_logical_emit_message(true, 'test', '')",
            "SELECT pg_walfile_name(pg_switch_wal() - 1)",
        )
        wait_until((self.archive / segment).exists)

    def create_restore_point(self):
        name = make_canary()
        self.execute_as_admin(f"SELECT pg_create_restore_point('{name}')")
        return name

    def recover_to(self, base_backup, restore_point, **settings):
        """Replace the data with `base_backup`, and replay its timeline to `restore_point`."""
        if self.pid:
            self.archive_wal()
            self.stop()
        shutil.rmtree(self.data_directory, ignore_errors=True)
        shutil.copytree(base_backup, self.data_directory)
        self._start_in_recovery(
            "recovery.signal",
            recovery_target_name=restore_point,
            recovery_target_timeline="current",
            recovery_target_action="promote",
            hot_standby="off",
            **settings,
        )
        wait_until(lambda: self.execute_as_admin("SELECT pg_is_in_recovery()") == [(False,)])

    def start_as_standby(self, primary):
        primary.execute_as_admin("SELECT pg_create_physical_replication_slot('standby', true)")
        shutil.rmtree(self.data_directory, ignore_errors=True)
        primary.take_base_backup(self.data_directory)
        self._start_in_recovery(
            "standby.signal",
            primary_conninfo=f"host={LOOPBACK} port={primary.port} user=sync password={_PASSWORD}",
            primary_slot_name="standby",
        )
        self.wait_for_replay(primary)

    def wait_for_replay(self, primary):
        [(lsn,)] = primary.execute_as_admin("SELECT pg_current_wal_flush_lsn()")
        query = f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'"
        wait_until(lambda: self.execute_as_admin(query) == [(True,)])

    def _start_in_recovery(self, signal_file, **settings):
        (self.data_directory / signal_file).touch()
        lines = [f"{name} = '{value}'\n" for name, value in settings.items()]
        (self.data_directory / "postgresql.auto.conf").write_text("".join(lines))
        self.start()


def build_url(*servers):
    addresses = ",".join(f"{LOOPBACK}:{server.port}" for server in servers)
    return f"postgresql://app:{_PASSWORD}@{addresses}/efface"


class _MultiHostStack(Stack):
    def connect_postgres(self, **options):
        return super().connect_postgres(target_session_attrs="primary", **options)


class Deployment(ExitStack):
    """Efface on `primary`, with the connected `stores` (name: `by`). `secondary` is not started."""

    def __init__(self, directory, **stores):
        super().__init__()
        self._stores = stores
        # Under root, Postgres runs as a user that cannot enter pytest's directories.
        self.archive = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="efface-wal-")))
        self.archive.chmod(0o1777)
        self.primary, self.secondary = (
            Server(directory / name, port, self.archive)
            for name, port in zip(("primary", "secondary"), find_free_ports(2), strict=True)
        )
        self.broker = Redis(directory / "broker")
        self.processor = WebhookProcessor()
        self.stack = _MultiHostStack(directory / "home")
        self.keyring_backup = directory / "keyring-backup"
        for service in (self.primary, self.secondary, self.broker, self.processor, self.stack):
            self.callback(service.stop)

    def start(self, *servers):
        """Start Efface with a URL that lists `servers`, and back up the new keyring."""
        self.primary.start()
        self.primary.execute_as_admin(
            f"CREATE ROLE app LOGIN PASSWORD '{_PASSWORD}'",
            f"CREATE ROLE sync LOGIN REPLICATION PASSWORD '{_PASSWORD}'",
            "ALTER DATABASE efface OWNER TO app",
        )
        self.broker.start()
        self.configure_database(*servers)
        self.stack.start()
        self.stack.run_cli_json("keyring", "backup", self.keyring_backup)

    def configure_database(self, *servers):
        stores = [
            _STORE_SETTINGS.format(
                name=name, tenant=TENANT, by=by, url=self.processor.url, secret=SECRET
            )
            for name, by in self._stores.items()
        ]
        urls = f'database_url = "{build_url(*servers)}"\nbroker_url = "{self.broker.url}"\n'
        self.stack.configure(QUICK_EMBEDDER + urls + "".join(stores))

    def connect(self):
        return self.stack.connect(TENANT)

    def get_key_id(self, generation):
        query = "SELECT key_id FROM efface.generations WHERE id = %s"
        [(key_id,)] = self.stack.run_sql(query, generation)
        return key_id

    def has_key(self, key_id, home=None):
        return KeyringReader((home or self.stack.home) / "keyring").get_keys([key_id]) != [None]

    def run_routine_scrub(self, memory):
        """Scrub the retired generations, and wait until their targets are cleared."""

        def is_cleared():
            self.stack.run_sql("UPDATE efface.installation SET routine_scrub_at = '2000-01-01'")
            return not self.stack.run_sql(
                "SELECT FROM efface.tombstones WHERE state IN ('purging', 'scrubbing') "
                "UNION ALL SELECT FROM efface.targets"
            )

        memory.forget_subject(make_canary(), wait="scrubbed")
        wait_until(is_cleared)


class Person:
    """A subject with a record of every kind. `words` are all the identifying strings."""

    def __init__(self, memory):
        self.words = [make_canary() for _ in range(8)]
        self.subject, scope, self.key, old, self.value, deleted, team, self.upload = self.words
        self.scope, self.replica_scope = f"project:{scope}", f"team:{team}"
        self.vector = [1.0 + secrets.randbelow(2**20) / 2**20 for _ in range(384)]
        subjects = [self.subject]
        memory.write(self.scope, self.key, old, subjects=subjects)
        self.generation = memory.write(
            self.scope, self.key, self.value, subjects=subjects, vector=self.vector
        )
        memory.write(self.scope, "deleted", deleted, subjects=subjects)
        memory.delete(self.scope, "deleted")
        memory.replicate(self.scope, self.key, to=self.replica_scope)
        memory.track("uploads", [self.upload], subjects=subjects)

    def read_values(self, memory):
        """Return the values of the live record and of its replica."""
        return [memory.read(scope, self.key).value for scope in (self.scope, self.replica_scope)]
