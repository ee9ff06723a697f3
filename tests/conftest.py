import os
import signal
import uuid
from pathlib import Path

import pytest
from cluster_template import DIRECTORY_VARIABLE, install_cluster_template
from fork_server import install_process_factory
from harness import QUICK_EMBEDDER, Stack

for name in [name for name in os.environ if name.startswith("EFFACE_")]:
    del os.environ[name]  # Otherwise the tests could connect to a developer's own data.
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # Workers import the tests' embedder.
install_process_factory()
install_cluster_template()

SLOW_PATHS = (
    "tests/chaos/test_short_fault_run.py",
    "tests/core/test_model.py",
    "tests/production/",
    "tests/deploy/",
    "tests/cluster/",
    "tests/chaos/",
    "tests/test_docs.py",
    "tests/compatibility/",
    "tests/dashboard/",
    "tests/local/",
    "tests/stores/test_keyring_faults.py",
    "tests/connectors/",
)
"""Prefixes of the files that start first, so that no xdist worker runs a long file at the end."""


def pytest_collection_modifyitems(items):
    def get_priority(item):
        indexes = (index for index, path in enumerate(SLOW_PATHS) if item.nodeid.startswith(path))
        return next(indexes, len(SLOW_PATHS))

    items.sort(key=get_priority)


@pytest.fixture(scope="session", autouse=True)
def _set_cluster_template_directory(tmp_path_factory):
    os.environ[DIRECTORY_VARIABLE] = str(tmp_path_factory.mktemp("cluster-template"))


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """The stack shared by all non-destructive tests. Each test uses a separate tenant."""
    shared_stack = Stack(tmp_path_factory.mktemp("shared")).start()
    yield shared_stack
    shared_stack.stop()


@pytest.fixture
def mem(stack):
    with stack.connect(f"tenant-{uuid.uuid4().hex[:8]}") as memory:
        yield memory


@pytest.fixture
def new_stack(tmp_path):
    """A factory of unstarted stacks for destructive tests."""
    stacks = []

    def create_stack(settings=QUICK_EMBEDDER):
        stacks.append(Stack(tmp_path / f"home-{len(stacks)}", settings))
        return stacks[-1]

    yield create_stack
    for created_stack in stacks:
        created_stack.stop()
