import uuid

import pytest
from harness import Stack

from chaos.canaries import EMBEDDER


@pytest.fixture(scope="module")
def isolated_stack(tmp_path_factory):
    """A stack for one test module, whose tests may leave it inconsistent."""
    stack = Stack(tmp_path_factory.mktemp("isolated"), EMBEDDER).start()
    yield stack
    stack.stop()


@pytest.fixture
def isolated_memory(isolated_stack):
    with isolated_stack.connect(f"tenant-{uuid.uuid4().hex[:8]}") as memory:
        yield memory
