"""Run `python -m MODULE` in a fork of a process that has already imported Efface's libraries.

`fork_server` describes when this replaces a new interpreter.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import logging
import os
import runpy
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

_SITE_PATHS = [
    path for path in sys.path[1:] if path not in os.environ.get("PYTHONPATH", "").split(os.pathsep)
]


@dataclass
class Launch:
    """The arguments after `-m`, and the process attributes that `Popen` would set."""

    arguments: list[str]
    environment: dict[str, str]
    working_directory: str
    descriptor_numbers: list[int]
    start_new_session: bool
    umask: int


def fork_module(launch, descriptors):
    """Fork, and return the pid. The child has `descriptors` as `launch.descriptor_numbers`."""
    if pid := os.fork():
        return pid
    exit_code = 1
    try:
        gc.freeze()  # A finalizer of the parent's would close a descriptor that has been reused.
        _install_descriptors(descriptors, launch.descriptor_numbers)
        _reset_interpreter(launch)
        exit_code = _run_module(launch.arguments[0])
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _install_descriptors(descriptors, numbers):
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(numbers) + 1) for source in descriptors]
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
    for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - set(numbers):
        with contextlib.suppress(OSError):  # The listing includes its own descriptor.
            os.close(number)


def _reset_interpreter(launch):
    if launch.start_new_session:
        os.setsid()
    if launch.umask >= 0:
        os.umask(launch.umask)
    os.chdir(launch.working_directory)
    os.environ.clear()
    os.environ.update(launch.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signal_number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD):
        signal.signal(signal_number, signal.SIG_DFL)
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    sys.stdin = os.fdopen(0, closefd=False, errors=sys.stdin.errors)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False, errors=sys.stdout.errors)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False, errors="backslashreplace")
    sys.argv = list(launch.arguments)
    python_path = filter(None, launch.environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [launch.working_directory, *python_path, *_SITE_PATHS]
    importlib.invalidate_caches()


def _run_module(name):
    """Run module `name` as `__main__`, and return its exit code."""
    if not hasattr(sys.modules.get(name), "__path__"):
        sys.modules.pop(name, None)  # Otherwise runpy warns that it is already imported.
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return exit_request.code or 0
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0
