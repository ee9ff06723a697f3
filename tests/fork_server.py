"""Start the Python processes of a stack, and commands, without repeating their imports.

Imports are most of the CPU time of both. Each test process therefore starts one server that imports
`_PRELOADED_MODULES` and forks for each request, and a forked process forks its own children. Each
is still a separate process that runs the same module, with its own environment and descriptors.

A new interpreter is used for the tests in `_EXEC_TEST_PREFIXES`, for an environment that affects
the interpreter's start-up, and everywhere if TESTS_NO_FORK_SERVER is set.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from cluster_template import install_cluster_template
from forked_process import Launch, fork_module

from efface.local import process as local_process

_PRELOADED_MODULES = (
    *("celery.apps.worker", "celery.concurrency.solo", "kombu.transport.redis"),
    *("celery.app.amqp", "celery.app.control", "celery.backends.base", "celery.events.receiver"),
    *("celery.worker.components", "celery.worker.strategy", "billiard.pool"),
    *("efface.cli", "efface.cli.display", "efface.client"),
    *("efface.local.service", "efface.local.supervisor"),
    *("efface_workers.provision", "efface_workers.rpc.server", "efface_workers.tasks"),
    *(f"efface_workers.instances.{kind}_worker" for kind in ("connector", "index", "keyring")),
    *("efface_workers.instances.primary_worker", "efface_workers.celery_app"),
)
_EXEC_TEST_PREFIXES = ("tests/local/test_stack.py", "tests/production/")
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "TMPDIR")
_TESTS_DIRECTORY = Path(__file__).parent
_MAX_REQUEST_BYTES = 2**17
_MAX_DESCRIPTOR_COUNT = 16
_INITIAL_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith("EFFACE_")
}
_IS_PRELOADED = __name__ == "__main__"
_server_lock = threading.Lock()


class ForkedChild:
    """The attributes of `Popen` that `efface.local.process` uses."""

    def __init__(self, pid, read_exit_code):
        self.pid, self.returncode, self.stdin = pid, None, None
        self._read_exit_code = read_exit_code
        self._lock = threading.Lock()

    def wait(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._read_exit_code()
        return self.returncode


def install_process_factory():
    """Make `efface.local.process` start its processes with `spawn_process`."""
    local_process.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": spawn_process})


def spawn_process(command, **options):
    """Return `subprocess.Popen(command, **options)`, or an equivalent ForkedChild."""
    environment = dict(options.get("env") or os.environ)
    if not _can_fork(command, environment):
        return subprocess.Popen(command, **options)
    inherited = list(options.get("pass_fds", ()))
    launch = Launch(
        arguments=[str(argument) for argument in command[2:]],
        environment=environment,
        working_directory=str(options.get("cwd") or Path.cwd()),
        descriptor_numbers=[0, 1, 2, *inherited],
        start_new_session=options.get("start_new_session", False),
        umask=options.get("umask", -1),
    )
    with contextlib.ExitStack() as cleanup:
        stdin, stdin_writer = options["stdin"], None
        if stdin == subprocess.PIPE:
            read_fd, write_fd = os.pipe()
            stdin = cleanup.enter_context(os.fdopen(read_fd, "rb"))
            stdin_writer = os.fdopen(write_fd, "wb", buffering=0)
        elif stdin == subprocess.DEVNULL:
            stdin = cleanup.enter_context(Path(os.devnull).open("rb"))
        streams = (stdin, options["stdout"], options["stderr"])
        descriptors = [*(stream.fileno() for stream in streams), *inherited]
        child = (_fork_child if _IS_PRELOADED else _request_child)(launch, descriptors)
    child.stdin = stdin_writer
    return child


def run_command(command, input_text):
    """Run `command` with `input_text` on stdin, and return a CompletedProcess with text output."""
    if not _can_fork(command, os.environ):
        return subprocess.run(command, input=input_text, capture_output=True, text=True)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        child = spawn_process(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(input_text.encode())
            exit_code = child.wait()
        except BaseException:  # For example, the test's timeout.
            os.kill(child.pid, signal.SIGKILL)
            raise
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, exit_code, stdout.read(), stderr.read())


def _can_fork(command, environment):
    return (
        sys.platform == "linux"
        and list(command[:2]) == [sys.executable, "-m"]
        and not environment.get("TESTS_NO_FORK_SERVER")
        and not environment.get("PYTEST_CURRENT_TEST", "").startswith(_EXEC_TEST_PREFIXES)
        and _get_startup_variables(environment) == _get_startup_variables(_INITIAL_ENVIRONMENT)
        and not _shadows_loaded_module(environment.get("PYTHONPATH", ""))
    )


def _get_startup_variables(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_STARTUP_VARIABLE_PREFIXES) and name != "PYTHONPATH"
    }


def _shadows_loaded_module(python_path):
    directories = {Path(path) for path in python_path.split(os.pathsep) if path}
    return any(
        path.stem in sys.modules or path.stem == "sitecustomize"
        for directory in directories - {_TESTS_DIRECTORY}
        for path in directory.glob("*")
    )


def _fork_child(launch, descriptors):
    with warnings.catch_warnings():  # A supervisor's other threads only wait for its children.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        pid = fork_module(launch, descriptors)
    return ForkedChild(pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _request_child(launch, descriptors):
    read_fd, write_fd = os.pipe()
    with _server_lock, os.fdopen(write_fd, "wb"):
        connection, _ = _start_server()
        socket.send_fds(connection, [pickle.dumps(launch)], [write_fd, *descriptors])
    replies = os.fdopen(read_fd)

    def read_exit_code():
        with replies:
            return int(replies.readline())

    return ForkedChild(int(replies.readline()), read_exit_code)


@cache
def _start_server():
    """Return a connection and the server's process, which exits when the connection closes."""
    connection, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        return connection, subprocess.Popen(
            [sys.executable, __file__],
            stdin=server_end,
            stdout=subprocess.DEVNULL,
            env=_INITIAL_ENVIRONMENT,
        )


def _serve_requests():
    """For each request, fork a monitor that replies with its child's pid and then its exit code."""
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    # Celery caches this scan of all installed distributions.
    importlib.import_module("celery.app.backends").by_name("disabled")
    install_process_factory()
    install_cluster_template()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the monitors.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, fixtures still run commands.
    connection = socket.socket(fileno=os.dup(0))
    while True:
        request, received, *_ = socket.recv_fds(
            connection, _MAX_REQUEST_BYTES, _MAX_DESCRIPTOR_COUNT
        )
        if not request:
            return
        if os.fork() == 0:
            try:
                _monitor_child(pickle.loads(request), *received)
            finally:
                os._exit(0)
        for descriptor in received:
            os.close(descriptor)


def _monitor_child(launch, reply_fd, *descriptors):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child = _fork_child(launch, descriptors)
    for descriptor in (0, 2, *descriptors):
        os.close(descriptor)
    os.write(reply_fd, f"{child.pid}\n".encode())
    os.write(reply_fd, f"{child.wait()}\n".encode())


if __name__ == "__main__":
    _serve_requests()
