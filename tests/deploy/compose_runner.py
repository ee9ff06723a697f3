"""Runs the services of docker-compose.yml as plain processes.

Each gets its own command and environment, with three substitutions: a container's paths move to
a directory in which its volumes are symlinks; hosts become the loopback address; and ports become
free ports. Postgres and Redis run from the system's binaries.
"""

import json
import re
import shlex
import signal
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import yaml
from deploy_helpers import LOOPBACK, Daemon, find_free_ports
from harness import wait_until

from efface.local.accounts import transfer_ownership
from efface.local.process import stop_processes
from efface.local.programs import find_postgres, find_redis

ROOT = Path(__file__).parents[2]
COMPOSE_FILE = ROOT / "docker-compose.yml"
PORTS = ("5432", "6379", "7000", "8000")


def read_services(variables):
    def substitute(match):
        name, operator, text = match.groups()
        if not name:
            return "$"
        return variables[name] if operator == "?" else variables.get(name, text)

    as_json = json.dumps(yaml.safe_load(COMPOSE_FILE.read_text())["services"])
    return json.loads(re.sub(r"\$\$|\$\{(\w+):([-?])([^}]*)\}", substitute, as_json))


def read_dockerfile_instructions(name):
    """Return the arguments of each `name` instruction in the Dockerfile's last stage."""
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").rpartition("\nFROM ")[2]
    return re.findall(f"^{name} (.*)", stage, re.MULTILINE)


def get_mounts(service):
    """Return the source of each volume of `service`, keyed by its path in the container."""
    return {volume.split(":")[1]: volume.split(":")[0] for volume in service.get("volumes", [])}


class ComposeRunner:
    def __init__(self, directory, variables, env_files):
        self.directory = directory
        self.services = read_services(variables)
        self.ports = dict(zip(PORTS, find_free_ports(len(PORTS)), strict=True))
        self.running = {}
        self._env_files = env_files
        programs = Path(sys.executable).parent, find_postgres(), find_redis().parent
        self._path = ":".join([*map(str, programs), "/usr/bin", "/bin"])

    def up(self, *names):
        """Start these services in the order of `depends_on`, and wait until they are healthy."""
        dependencies = {
            name: self.services[name].get("depends_on", {}).keys() & names for name in names
        }
        order = TopologicalSorter(dependencies)
        order.prepare()
        while ready_names := order.get_ready():
            for name in ready_names:
                self._start(name)
            for name in ready_names:
                wait_until(lambda name=name: self._has_started(name), 200)
            order.done(*ready_names)

    def stop(self, *names):
        """Stop the services in `names`, and return their exit codes by name."""
        stopping = {name: self.running.pop(name) for name in names}
        stop_processes(list(stopping.values()))
        return {name: process.get_exit_code() for name, process in stopping.items()}

    def down(self):
        self.stop(*self.running.keys() - {"postgres", "redis"})
        self.stop(*list(self.running))

    def exec(self, name, *command):
        """Run `command` in the environment of service `name`, like `docker compose exec`."""
        command = [self.localize_text(name, argument) for argument in command]
        return subprocess.run(
            command, capture_output=True, text=True, **self._get_process_options(name)
        )

    def is_healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        return self.exec(name, *(test if kind == "CMD" else ["sh", "-c", *test])).returncode == 0

    def get_volume_path(self, name):
        return self.directory / "volumes" / name

    def localize_text(self, name, text):
        hosts = "|".join(self.services)
        text = re.sub(rf"\b({hosts})(?=:\d{{4}})|0\.0\.0\.0", LOOPBACK, text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: str(self.ports[port[0]]), text)
        return text.replace("/var/lib/", f"{self.directory}/containers/{name}/var/lib/")

    def _has_started(self, name):
        process = self.running[name]
        if self.services[name]["restart"] == "no":
            assert process.get_exit_code() in (None, 0), process.log.read_text()
            return process.get_exit_code() == 0
        assert process.get_exit_code() is None, process.log.read_text()
        return self.is_healthy(name)

    def _get_process_options(self, name):
        service, environment, directory = self.services[name], {}, self.directory
        if "build" in service:
            environment = dict(line.split("=", 1) for line in read_dockerfile_instructions("ENV"))
            directory = self.localize_text(name, read_dockerfile_instructions("WORKDIR")[-1])
        for file in service.get("env_file", []):
            environment |= self._env_files[file["path"]]
        environment |= service.get("environment", {})
        environment = {key: self.localize_text(name, value) for key, value in environment.items()}
        return {"env": environment | {"PATH": self._path}, "cwd": directory}

    def _start(self, name):
        service = self.services[name]
        command = service["command"]
        if "build" in service:
            command = (
                service.get("entrypoint", json.loads(*read_dockerfile_instructions("ENTRYPOINT")))
                + command
            )
            self._mount(name)
        command = [self.localize_text(name, argument) for argument in command]
        if name == "postgres":
            self.running[name] = self._start_postgres(command, service)
        else:
            self.running[name] = Daemon(
                self.directory, name, command, **self._get_process_options(name)
            )
            self.running[name].start()

    def _mount(self, name):
        service = self.services[name]
        sources = {
            path: self.get_volume_path(source) for path, source in get_mounts(service).items()
        }
        for path in (option.partition(":")[0] for option in service["tmpfs"]):
            sources[path] = self.directory / "tmpfs" / name / Path(path).name
        for path, source in sources.items():
            source.mkdir(parents=True, exist_ok=True)
            link = self.directory / "containers" / name / path.lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(source)

    def _start_postgres(self, command, service):
        """Initialize the cluster as the image's entry point does, then start `command`."""
        environment, directory = (
            service["environment"],
            self.get_volume_path(*get_mounts(service).values()),
        )
        directory.mkdir(parents=True, exist_ok=True)
        with transfer_ownership(directory, named_account=True) as ((data,), options):
            options["env"] = {"PATH": self._path, "PGDATA": data}
            if not any(directory.iterdir()):
                user, password = environment["POSTGRES_USER"], environment["POSTGRES_PASSWORD"]
                initdb = ["initdb", "-U", user, *shlex.split(environment["POSTGRES_INITDB_ARGS"])]
                subprocess.run(initdb, check=True, capture_output=True, **options)
                setup = f"CREATE DATABASE {environment['POSTGRES_DB']}\n"
                setup += f"ALTER ROLE {user} PASSWORD '{password}'\n"
                single_user_command = ["postgres", "--single", "--exit_on_error=on", "postgres"]
                subprocess.run(
                    single_user_command,
                    input=setup.encode(),
                    check=True,
                    capture_output=True,
                    **options,
                )
                with (directory / "postgresql.conf").open("a") as conf:
                    conf.write("unix_socket_directories = ''\n")  # Not the system's directory.
            server = Daemon(self.directory, "postgres", command, **options)
            server.stop_signal = signal.SIGINT  # The image's STOPSIGNAL.
            server.start()
        return server
