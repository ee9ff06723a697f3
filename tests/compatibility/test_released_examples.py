"""The Python examples of the released docs run unchanged."""

from functools import partial
from pathlib import Path

import pytest
from harness import Stack

import efface

EXAMPLES = Path(__file__).parent / "fixtures/examples"


def run_examples(page):
    """Run the examples of `page` in order, and return the names that they define."""
    path = EXAMPLES / f"{page}.txt"
    namespace = {"__name__": __name__}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return namespace


# That page's examples are a custom connector and a custom store, each with its conformance suite.
_custom_stores = run_examples("writing-a-store")
TestAvatars, TestJsonFiles = _custom_stores["TestAvatars"], _custom_stores["TestJsonFiles"]


@pytest.fixture(scope="module")
def example_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("examples")).start()
    yield stack
    stack.stop()


@pytest.fixture
def example_environment(example_stack, monkeypatch, tmp_path):
    monkeypatch.setenv("EFFACE_HOME", str(example_stack.home))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("example_environment")
def test_the_readme_example_runs_in_a_new_home():
    """It names no tenant, so it comes first, while no other tenant holds data."""
    assert run_examples("README")["receipt"].status == "scrubbed"


@pytest.mark.usefixtures("example_environment")
@pytest.mark.parametrize("page", ["async", "batches", "holds", "jobs", "langgraph", "python"])
def test_the_examples_of_a_page_run(page, monkeypatch):
    # The pages forget the same people, so one that names no tenant gets its own, with data in it.
    monkeypatch.setattr(efface, "connect", partial(efface.connect, tenant=page))
    with efface.connect() as client:
        client.write("org:other", "note", "About nobody")
        run_examples(page)
        assert client.read("org:other", "note").value == "About nobody"
