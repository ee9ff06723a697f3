import shutil

import pytest
from dashboard_helpers import DashboardClient
from playwright.sync_api import expect, sync_playwright

from efface.local.state import get_local_url


@pytest.fixture
def make_client(stack, mem):
    """Yield a factory of dashboard clients, signed in with `role` unless it is None."""
    clients = []

    def create_client(role="admin", memory=mem):
        clients.append(dashboard := DashboardClient(stack))
        if role:
            assert dashboard.sign_in(memory.create_token(role).token).status_code == 303
        return dashboard

    yield create_client
    for dashboard in clients:
        dashboard.close()


# Not session-scoped: while Playwright is open, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH: `make test` installs it"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_tab(browser):
    """Yield a factory of tabs, each of which fails its test on a script or CSP error."""
    contexts, errors = [], []

    def create_tab(base_url, **options):
        contexts.append(context := browser.new_context(base_url=base_url, **options))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        return page

    yield create_tab
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def tab(open_tab, stack):
    return open_tab(get_local_url(stack.home))


@pytest.fixture
def page(tab, stack, mem):
    """A tab that is signed in as an admin."""
    tab.goto(mem.sign_in_link(get_local_url(stack.home)))
    expect(tab.get_by_role("heading", name="Overview")).to_be_visible()
    return tab
