"""What an index's worker does to its files without a request."""

import os

import pytest
from harness import Stack, make_canary, search_keys, wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A separate stack: the tests damage every tenant's index, and depend on its size."""
    module_stack = Stack(tmp_path_factory.mktemp("maintenance")).start()
    yield module_stack
    module_stack.stop()


@pytest.fixture(autouse=True)
def write_records(mem):
    for key in "abc":
        mem.write("org:a", key, f"note {key}", subjects=[key])
    mem.sync()


@pytest.mark.parametrize("pattern", ["catalog", "*.segments"])
def test_an_idle_worker_repairs_a_truncated_file(stack, mem, pattern):
    with stack.pause_processes("inverted_index"):
        for path in stack.get_data_directory("inverted_index").glob(pattern):
            os.truncate(path, 10)
    wait_until(lambda: path.stat().st_size > 10)
    wait_until(lambda: search_keys(mem, "org:a", "note") == ["a", "b", "c"])
    mem.sync()
    assert mem.audit().findings == []


def test_an_idle_worker_compacts_its_file_after_a_large_forget(stack, mem):
    directory, value = stack.get_data_directory("inverted_index"), f"{make_canary()} " * 40_000
    for key in "xyz":
        mem.write("org:a", key, value + " ".join(map(str, range(20_000))), subjects=["large"])
    mem.sync()
    old_paths = set(directory.glob("*.segments"))
    mem.forget_subject("large", wait="scrubbed")
    wait_until(lambda: old_paths.isdisjoint(directory.glob("*.segments")))
    assert search_keys(mem, "org:a", "note") == ["a", "b", "c"]
