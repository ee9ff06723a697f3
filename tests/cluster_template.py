"""Copy the test session's first Postgres cluster, which takes a fraction of initdb's time."""

import fcntl
import os
import shutil
from pathlib import Path

from efface.local.programs import find_postgres
from efface.local.servers import Postgres

DIRECTORY_VARIABLE = "TESTS_CLUSTER_TEMPLATE_DIRECTORY"
_INITDB_TEST_PREFIXES = ("tests/local/test_servers.py", "tests/local/test_stack.py")
_run_initdb = Postgres._create_cluster


def install_cluster_template():
    """Make `Postgres` copy a template whenever DIRECTORY_VARIABLE is set."""
    Postgres._create_cluster = _create_cluster


def _create_cluster(server):
    directory = os.environ.get(DIRECTORY_VARIABLE)
    if not directory or os.environ.get("PYTEST_CURRENT_TEST", "").startswith(_INITDB_TEST_PREFIXES):
        _run_initdb(server)
        return
    template = Path(directory, str(find_postgres()).replace(os.sep, "_"))
    with template.with_name(f"{template.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not template.exists():
            _run_initdb(server)
            _copy_atomically(server.data_directory, template)
            return
    _copy_atomically(template, server.data_directory)


def _copy_atomically(source, destination):
    temp_directory = destination.with_name(f"{destination.name}.new")
    shutil.rmtree(temp_directory, ignore_errors=True)
    shutil.copytree(source, temp_directory, copy_function=shutil.copy)
    temp_directory.rename(destination)
