import pytest
from cluster_helpers import Host
from harness import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """One stack per module, since these tests pause its servers and change its instances."""
    module_stack = Stack(tmp_path_factory.mktemp("cluster")).start()
    yield module_stack
    module_stack.stop()


@pytest.fixture
def other_host(stack, tmp_path):
    host = Host(tmp_path / "other", stack)
    yield host
    host.kill()
