"""An installation in which each process has its own host, and is restarted whenever it exits."""

import contextlib
import http.client
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from harness import STORES

import efface
from chaos.canaries import EMBEDDER
from chaos.connected_table import STORE_NAME, ConnectedTable
from chaos.sandbox import Disk, Network
from efface.local.home import prepare_home
from efface.local.members import Role
from efface.local.process import Process, get_python_environment, wait_until, wait_until_ready
from efface.local.programs import find_redis
from efface.local.servers import REDIS_SETTINGS, Postgres, Redis
from efface_registry.config.settings import load_settings
from efface_workers.provision import provision_installation

TENANT = "chaos"
CLIENTS = "clients"
EXTRA_INSTANCE = "extra_instance"
"""The host of the most recently added instance."""
APPLICATION_DATABASE = "application_database"
"""A second Postgres server, which stores the connected table."""
DATABASES = ["postgres", APPLICATION_DATABASE]
SERVERS = [*DATABASES, "redis"]
KEYRINGS = ["keyring", "keyring-2"]
WORKERS = [*STORES, *KEYRINGS, STORE_NAME, "scheduler", EXTRA_INSTANCE]
PROCESSES = [*SERVERS, *WORKERS, "search", "service"]
FILE_STORES = ["embedding_cache", "inverted_index"]
_ROLES = [*STORES, *KEYRINGS, STORE_NAME, "scheduler", "search"]
_SERVICE_PORT = 8000


class NetworkRedis(Redis):
    def launch(self):
        overrides = {"port": "6379", "protected-mode": "no", "unixsocket": str(self._socket)}
        settings = (REDIS_SETTINGS | overrides).items()
        arguments = [word for name, value in settings for word in (f"--{name}", value)]
        self._spawn([find_redis(), *arguments])


class NetworkService(Process):
    """`efface serve`, listening on `ip_address`."""

    def __init__(self, home, ip_address):
        super().__init__(home, "service")
        self._ip_address, self._ready_pid = ip_address, None
        self.url = f"http://{ip_address}:{_SERVICE_PORT}"

    def launch(self):
        options = ["--host", self._ip_address, "--port", str(_SERVICE_PORT), "--home", self.home]
        self._spawn(
            [sys.executable, "-m", "efface", "serve", *options], env=get_python_environment()
        )

    def is_ready(self):
        if (pid := self.pid) and pid != self._ready_pid:
            connection = http.client.HTTPConnection(self._ip_address, _SERVICE_PORT, timeout=1)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request("GET", "/healthz")
                if connection.getresponse().status == 200:
                    self._ready_pid = pid
        return pid is not None and pid == self._ready_pid


class HookedIndexWorker(Role):
    """An index's worker with the hook of `chaos.redaction_hook`."""

    def _spawn(self, command, **options):
        hooked_command = [sys.executable, "-m", "chaos.redaction_hook", self.home, self.name]
        super()._spawn(hooked_command, **options)


class Cluster:
    """Must run inside the sandbox, which also terminates it."""

    def __init__(self, directory: Path):
        self.home = home = directory / "home"
        self.network = Network([CLIENTS, *PROCESSES])
        self.disks = {
            "postgres": Disk(home, 4096),
            "journal": Disk(home / "journal", 256),
            **{name: Disk(home / name, 256) for name in KEYRINGS},
            **{store: Disk(home / "stores" / store, 256) for store in FILE_STORES},
        }
        self.service_home = home / "service"
        """It has no journal and no keyring, so the HTTP service depends on the key service."""
        for path in (home / "run", home / "logs", self.service_home):
            Disk(path, 128)
        Disk(Path("/dev/shm"), 512).path.chmod(0o1777)  # A killed Postgres leaves files there.
        # These two contain canaries that Efface does not scrub, so they are outside the home.
        self.backup_directory = Disk(directory / "backup", 4096).path
        application_home = Disk(directory / "application", 512).path
        prepare_home(home)
        prepare_home(self.service_home)
        prepare_home(application_home)
        self.processes = {
            "postgres": Postgres(home, {"listen_addresses": "*", "shared_buffers": "128MB"}),
            APPLICATION_DATABASE: Postgres(
                application_home, {"listen_addresses": "*", "shared_buffers": "16MB"}
            ),
            "redis": NetworkRedis(home),
            "service": NetworkService(self.service_home, self.network.get_ip_address("service")),
            **{name: Role(home, name) for name in _ROLES if name not in FILE_STORES},
            **{name: HookedIndexWorker(home, name) for name in FILE_STORES},
        }
        self.table = ConnectedTable(self._get_database_url(APPLICATION_DATABASE))
        self.launch_counts = Counter()
        self.restart_locks = {name: threading.Lock() for name in PROCESSES}
        """A process is not restarted while its lock is held."""

    def _get_database_url(self, host):
        return f"postgresql://efface@{self.network.get_ip_address(host)}/efface"

    def start_processes(self):
        get_ip_address = self.network.get_ip_address
        settings_text = (
            # Frequent routine scrubs, so that faults also interrupt those.
            f"{EMBEDDER}routine_scrub_seconds = 5\n"
            f'database_url = "{self._get_database_url("postgres")}"\n'
            f'broker_url = "redis://{get_ip_address("redis")}"\n'
            f'search_listen = "{get_ip_address("search")}:8400"\n'
            f"{self.table.format_settings(TENANT)}"
        )
        (self.home / "efface.toml").write_text(settings_text)
        (self.service_home / "efface.toml").write_text(
            f'keys = "{self.home / "keys"}"\n{settings_text}'
        )
        self._start_group(SERVERS)
        self._allow_remote_connections()
        self.table.create_table()
        provision_installation(load_settings(self.home))
        with efface.connect(self.home, TENANT) as memory:
            memory.add_instance("keyring")
        self._start_group([*_ROLES, "service"])
        threading.Thread(target=self._supervise_processes, daemon=True).start()

    def _start_group(self, names):
        for name in names:
            self._launch_process(name)
        wait_until_ready([self.processes[name] for name in names])

    def _launch_process(self, name):
        self.network.call_on_host(name, self.processes[name].launch)
        self.launch_counts[name] += 1

    def _allow_remote_connections(self):
        for name in DATABASES:
            with (self.processes[name].data_directory / "pg_hba.conf").open("a") as rules:
                rules.write("host all all samenet trust\n")
            self.processes[name].stop()
        self._start_group(DATABASES)

    def _supervise_processes(self):
        while True:
            time.sleep(0.2)
            for name in list(self.processes):
                if self.restart_locks[name].acquire(blocking=False):
                    with contextlib.suppress(OSError):  # Its disk may be full.
                        if not self.processes[name].pid:
                            self._launch_process(name)
                    self.restart_locks[name].release()

    def start_extra_instance(self, instance):
        with self.restart_locks[EXTRA_INSTANCE]:
            if EXTRA_INSTANCE in self.processes:
                self.processes[EXTRA_INSTANCE].stop()
            self.processes[EXTRA_INSTANCE] = Role(self.home, instance)

    @contextlib.contextmanager
    def lock_files(self, name, *, stops_worker):
        """Keep the disk `name` from filling during the block, and optionally its worker stopped."""
        with self.disks[name].capacity_lock, contextlib.ExitStack() as locks:
            if stops_worker:
                locks.enter_context(self.restart_locks[name])
                self.processes[name].stop()
            yield

    def wait_for_processes(self, names, timeout=120):
        def are_ready():
            return all(self.processes[name].is_ready() for name in names)

        assert wait_until(are_ready, timeout), f"{names} not ready after {timeout} s"
