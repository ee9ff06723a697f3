"""Writes docs/images/dashboard.png, from real erasures of synthetic people in a temporary home."""

import random
import shutil
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from playwright.sync_api import sync_playwright

import efface
from efface.local import stack
from efface.local.state import get_local_url
from efface_registry.repositories import activity
from efface_workers.keyring_admin import write_backup

IMAGE_PATH = Path(__file__).parent.parent / "docs/images/dashboard.png"
REQUESTS_BY_HOUR = (
    *(9, 7, 5, 3, 2, 3, 2, 4, 6, 11, 18, 26),
    *(31, 27, 22, 25, 34, 29, 23, 19, 16, 14, 11, 8),
)


def create_erasures(client: efface.Client) -> None:
    """Simulate a day of erasures, by moving the charts' counts back an hour after each batch."""
    generator, database = random.Random(1), client.session.database
    people = [f"person-{number}@example.com" for number in range(sum(REQUESTS_BY_HOUR) + 40)]
    client.write_many(
        {"scope": f"user:{person}", "key": f"note-{note}", "value": f"Note {note} about {person}"}
        | {"vector": [generator.random() for _ in range(384)]}
        for person in people
        for note in range(generator.randint(2, 14))
    )
    client.sync(timeout=600)
    for number, days in enumerate((9, 16)):
        received = datetime.now(UTC) - timedelta(days)
        client.hold(person := people.pop(), reason=f"LIT-01{number}")
        client.forget_subject(person, case=f"DSR-198{number}", received=received)
    for hour, request_count in enumerate(REQUESTS_BY_HOUR):
        database.fetch_rows(
            """
            WITH moved AS (DELETE FROM efface.latency_histograms WHERE span = 'hour' RETURNING *)
            INSERT INTO efface.latency_histograms
            SELECT tenant, span, start - interval '1 hour', stage,
                bound, requests, records, seconds, max_seconds FROM moved ORDER BY start
            """
        )
        for index in range(request_count):
            receipt = client.forget_subject(people.pop(), case=f"DSR-2{hour:02}{index:02}")
        client.receipt(receipt.id, "scrubbed", timeout=600)
        while (
            database.fetch_value("SELECT min(position) FROM efface.histogram_cursors")
            < receipt.position
        ):
            activity.update_histograms(database)
            time.sleep(0.05)
    client.audit()


def capture_screenshot(sign_in_url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 1000})
        page.goto(sign_in_url)
        page.get_by_text("All is well").wait_for()
        bounds = page.locator("#due").bounding_box()
        assert bounds is not None
        # End the picture below the deadlines.
        page.set_viewport_size({"width": 1360, "height": int(bounds["y"] + bounds["height"]) + 15})
        page.screenshot(path=IMAGE_PATH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as backup:
        stack.start_stack(home := Path(directory))
        try:
            with efface.connect(home, "acme") as client:
                create_erasures(client)
                write_backup(client.session.database, client.session.keys, Path(backup))
                capture_screenshot(client.sign_in_link(str(get_local_url(home))))
        finally:
            stack.stop_stack(home)
