"""The manual's examples run, and its links and reference tables match the product."""

import re
from pathlib import Path

import pytest
from harness import Stack

from efface.cli import main
from efface.client.session import ClientBase
from efface_registry.config.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LINKING_PAGES = sorted({*PAGES, *ROOT.glob("*.md")})


def extract_examples(page):
    """Return the `python` code blocks of `page`. Blocks marked `py` are not runnable."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def docs_stack(tmp_path_factory):
    """The examples use the default tenant, as a new installation does."""
    stack = Stack(tmp_path_factory.mktemp("docs")).start()
    yield stack
    stack.stop()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page)], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run_in_order(page, docs_stack, monkeypatch, tmp_path):
    monkeypatch.setenv("EFFACE_HOME", str(docs_stack.home))
    original_init = ClientBase.__init__

    def init_with_page_tenant(client, session, tenant, actor=None):
        # A forget without an explicit tenant is rejected once other tenants hold data.
        original_init(client, session, tenant or page.stem, actor)
        client._register_tenant()

    monkeypatch.setattr(ClientBase, "__init__", init_with_page_tenant)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: page.name)
def test_link_fragments_name_a_heading(page):
    for path, fragment in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert fragment in anchors, target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_every_command_and_setting_is_documented():
    commands = (ROOT / "docs/reference/cli.md").read_text()
    assert [name for name in main.commands if not re.search(f"`{name}[ `]", commands)] == []
    settings = (ROOT / "docs/reference/settings.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in settings] == []
