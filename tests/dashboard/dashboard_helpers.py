"""An HTTP client that uses the dashboard's forms, and steps for a browser."""

import html
import re

import httpx2

from efface.local.state import get_local_url


class DashboardClient(httpx2.Client):
    def __init__(self, stack):
        super().__init__(
            base_url=get_local_url(stack.home),
            headers={"accept": "text/html"},
            timeout=60,
            trust_env=False,
        )

    def sign_in(self, secret, **fields):
        return self.post("/sign-in", data={"secret": secret, **fields})

    @property
    def csrf(self):
        return get_field_value(self.get("/lookup"), "csrf")

    def submit(self, path, **fields):
        return self.post(path, data={"csrf": self.csrf, **fields})

    def look_up(self, subject, **fields):
        """Return the encrypted target that the forms of the result carry."""
        return get_field_value(self.submit("/lookup", subject=subject, **fields), "target")

    def upload(self, content, name="requests.csv", **fields):
        files = {"file": (name, content)}
        return self.post("/upload", data={"csrf": self.csrf, **fields}, files=files)

    def get_text(self, path):
        response = self.get(path)
        assert response.status_code == 200, response.text
        return get_page_text(response)


def get_field_value(response, name):
    return re.search(f'name="{name}" value="([^"]*)"', response.text)[1]


def get_page_text(response):
    """Return the text of the HTML in `response`, on one line."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def click_button(scope, name):
    scope.get_by_role("button", name=name).click()


def select_file(page, content):
    file = {"name": "requests.csv", "mimeType": "text/csv", "buffer": content.encode()}
    page.locator("[type=file]").set_input_files(file)
    click_button(page, "Preview")


def download_file(page, name):
    """Click the link or button with the exact text `name`, and return the downloaded bytes."""
    with page.expect_download() as download:
        page.get_by_text(name, exact=True).first.click()
    return download.value.path().read_bytes()


def look_up_person(page, subject):
    page.goto("/lookup")
    page.get_by_label("Person's id").fill(subject)
    page.keyboard.press("Enter")
    page.locator("#found").wait_for()


def sign_in_with_token(page, token):
    page.get_by_label("Sign-in link or token").fill(token.token)
    click_button(page, "Sign in")
    page.get_by_label("Sign out").wait_for()


def get_page_id(page, section):
    """Wait for the page of one item of `section`, and return that item's id."""
    page.wait_for_url(pattern := re.compile(f"/{section}/([0-9a-f-]{{36}})"))
    return pattern.search(page.url)[1]
