"""Additional hosts for a local stack: separate homes, whose processes the test starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from harness import QUICK_EMBEDDER, wait_until

from efface_registry.digests import SLOT_SHIFT, get_scope_number


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Host:
    """A home that shares a stack's servers and keys, and serves search over HTTP on loopback."""

    def __init__(self, home: Path, stack, settings=""):
        self.home = home
        self.search_url = f"http://127.0.0.1:{find_free_port()}"
        self._running = {}
        home.mkdir()
        stack_settings = stack.settings
        (home / "efface.toml").write_text(
            f"""{QUICK_EMBEDDER}
            database_url = "{stack_settings.database_url}"
            broker_url = "{stack_settings.broker_url}"
            keys = "{stack_settings.keys_directory}"
            search_listen = "{self.search_url.removeprefix("http://")}"
            {settings}
            """
        )

    def start(self, *roles):
        for role in roles:
            self.run(role, "-m", "efface", "worker", role, "--home", self.home)
        for role in roles:
            wait_until(lambda role=role: self._is_ready(role), 60)
        return self

    def run(self, role, *arguments):
        with (self.home / f"{role}.log").open("a") as log:
            command = [sys.executable, *arguments]
            self._running[role] = subprocess.Popen(command, stdout=log, stderr=log)

    def _is_ready(self, role):
        assert self._running[role].poll() is None, (self.home / f"{role}.log").read_text()
        ready_path = self.home / "run" / f"{role}.ready"
        return ready_path.exists() and ready_path.read_text() == str(self._running[role].pid)

    def signal(self, role, signal_number):
        os.kill(self._running[role].pid, signal_number)

    def stop(self, role):
        """Send SIGTERM to `role`, as an orchestrator does, and return the exit code."""
        self._running[role].terminate()
        exit_code = self._running[role].wait(30)
        del self._running[role]
        return exit_code

    def kill(self, *roles):
        for role in roles or list(self._running):
            process = self._running.pop(role)
            process.kill()
            process.wait()


def find_words_in_files(directory, *words):
    """Return the subset of `words` that occur in any file under `directory`."""
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return {word for word in words if any(word.encode() in content for content in contents)}


def get_slot(mem, scope):
    return get_scope_number(mem._digests.digest_scope(scope)) >> SLOT_SHIFT


def get_slot_owner(stack, mem, store, scope):
    return dict(stack.run_sql("SELECT * FROM efface.get_slot_owners(%s)", store))[
        get_slot(mem, scope)
    ]


def get_instance(mem, name):
    return next(instance for instance in mem.instances() if instance.name == name)
