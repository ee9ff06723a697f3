import csv
import re

import pytest
from dashboard_helpers import click_button, download_file, select_file, sign_in_with_token
from harness import make_canary, wait_until
from playwright.sync_api import expect

import efface
from efface.certificates import verify
from efface.local.state import get_local_url


def test_from_the_output_of_up_to_a_certificate(tab, stack, mem):
    ana, ben, retained_subject = (f"{make_canary()}@example.com" for _ in range(3))
    for person in (ana, ben, retained_subject):
        mem.write(f"user:{person}", "diet", "No peanuts")
    urls = []
    tab.on("request", lambda request: urls.append(request.url))

    link = re.search(r"Dashboard: (\S+)", stack.run_cli("up", tenant=mem.tenant).stdout)[1]
    tab.goto(link)
    tab.get_by_role("link", name="Upload", exact=True).click()
    select_file(
        tab, f"email,type\n{ana},erasure\n{ben},erasure\n{retained_subject},access\n,erasure\n"
    )
    expect(tab.locator("#result")).to_contain_text("Left out: access request")
    expect(tab.locator("#result")).to_contain_text("1 row with an error")
    report = csv.DictReader(download_file(tab, "Report on each row").decode().splitlines())
    assert [row["result"] for row in report] == ["would erase", "would erase", "left out", "error"]
    assert mem.read(f"user:{ana}", "diet")

    with stack.pause_processes("embedding_cache"):
        click_button(tab, "Erase 2 records")
        click_button(tab, "Start now")
        expect(tab.locator("main")).to_contain_text("0 of 2 requests erased")
        expect(tab.get_by_text("Download certificate")).to_have_count(0)
    expect(tab.locator("#status")).to_have_text("Scrubbed")

    public_key = download_file(tab, "Public key").decode()
    claims = verify(download_file(tab, "Download certificate"), public_key)
    assert verify(download_file(tab, "Signature only (JWS)"), public_key)["id"] == claims["id"]
    assert (claims["requests"], claims["records"], claims["status"]) == (2, 2, "scrubbed")
    with pytest.raises(efface.MemoryForgotten):
        mem.read(f"user:{ana}", "diet")
    assert mem.read(f"user:{retained_subject}", "diet")
    assert stack.find_residue(ana, ben) == {}
    assert all(url.startswith(get_local_url(stack.home)) for url in urls)
    assert not [url for url in urls if "canary" in url or "efface1_" in url]


def test_a_stopped_worker_is_named_as_the_blocker(page, stack, mem):
    mem.write("user:ana", "diet", "No peanuts")
    mem.sync()
    wait_until(lambda: (status := mem.status()).watermark == status.position)
    with stack.pause_processes("inverted_index"):
        receipt = mem.forget_subject("ana", wait="fenced")
        blocker = f"Held by request {receipt.id[:8]}, waiting for inverted_index."
        expect(page.locator("#cascade")).to_contain_text(blocker)
        expect(page.locator("#verdict")).to_contain_text("inverted_index is")
        page.locator("#cascade a").click()
        step = page.locator(".timeline li", has_text="inverted_index")
        expect(step).to_contain_text("Has not acknowledged it yet")
    expect(step).to_contain_text("Purged 1 entry")


def test_a_question_about_a_file_is_answered_with_a_click_and_can_be_changed(page, mem):
    mem.write("user:ana@example.com", "diet", "No peanuts")
    page.goto("/upload")
    select_file(
        page, "Requester email,Contact email,Received\nana@example.com,b@example.com,01/02/2026"
    )
    page.get_by_role("button", name="Requester email").click()
    page.get_by_role("button", name="day first").click()
    expect(page.locator("#result")).to_contain_text("1 Mar 2026")
    expect(page.get_by_role("button", name="Erase 1 record")).to_be_visible()
    click_button(page.locator("#answers li", has_text="day first"), "Change")
    click_button(page, "month first")
    expect(page.locator("#result")).to_contain_text("2 Feb 2026")
    expect(page.locator("#answers li")).to_have_count(2)
    expect(page.get_by_label("Start").locator("option")).to_have_text(["Now"])  # It is overdue.

    page.get_by_label("Case").fill("DSR-1")
    expect(page.get_by_role("button", name="Erase 1 record")).to_have_count(0)


def test_updates_keep_the_focus_and_say_when_they_stop(page, mem):
    first = mem.forget_subject("ana")
    page.clock.install()
    page.goto("/requests")
    page.get_by_role("link", name=first.id[:8]).focus()
    second = mem.forget_subject("ben")
    page.clock.run_for(2000)
    expect(page.locator("tbody a")).to_have_text([second.id[:8], first.id[:8]])
    expect(page.locator(":focus")).to_have_text(first.id[:8])

    page.get_by_role("button", name="Live").click()
    page.context.set_offline(True)
    page.clock.run_for(4000)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_role("button", name="Paused").click()
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    page.context.set_offline(False)
    page.context.clear_cookies()
    page.clock.run_for(2000)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_look_up_works_by_keyboard_alone(page, mem):
    receipt = mem.forget_subject("ana@example.com")
    page.goto("/lookup")
    for key in ("Tab", "Enter", "Tab"):  # The first tab stop skips the menu.
        page.keyboard.press(key)
    page.keyboard.type("Ana@Example.com\n")
    expect(page.locator("#result")).to_be_focused()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page).to_have_url(f"/requests/{receipt.id}")


def test_every_page_fits_a_phone_and_follows_the_theme(page, mem):
    mem.hold("ana", reason="L" * 64)
    batch = mem.forget_subjects(["ana", "ben"], case="C" * 64, received="2026-01-05")
    paths = ["/", "/requests", f"/requests/{next(iter(batch)).id}", "/due", "/batches"]
    page.set_viewport_size({"width": 360, "height": 740})
    paths += [f"/batches/{batch.id}", "/upload", "/holds", "/lookup", "/stores", "/reports"]
    has_clipped_card = "cards => cards.some(card => card.scrollWidth > card.clientWidth)"
    for path in paths:
        assert page.goto(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert not page.locator(".card").evaluate_all(has_clipped_card), path
    page.goto("/requests")
    expect(page.get_by_text("C" * 64).first).to_be_visible()
    for scheme, colour in {"light": "rgb(246, 247, 249)", "dark": "rgb(13, 16, 23)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_a_sign_in_keeps_a_links_filter_and_reloads_the_other_tabs(page, stack, mem):
    page.goto("/upload")  # It does not poll.
    expect(page.locator(".account")).to_contain_text(mem.tenant)
    with stack.connect(make_canary()) as other:
        receipt = other.forget_subject("ana", case="DSR/#7")
        other.forget_subject("ben", case="DSR-8")
        token = other.create_token("eraser")
    page.context.clear_cookies()
    second_tab = page.context.new_page()
    second_tab.goto("/requests?case=dsr%2F%237&status=")
    sign_in_with_token(second_tab, token)
    expect(second_tab.locator("tbody a")).to_have_text([receipt.id[:8]])
    expect(page.locator(".account")).to_contain_text(other.tenant)


def test_a_poll_never_shows_another_tenants_data_under_the_old_name(page, stack, mem):
    page.clock.install()
    page.goto("/requests")
    with stack.connect(make_canary()) as other:
        receipt = other.forget_subject("ana")
        page.request.post("/sign-in", form={"secret": other.create_token("viewer").token})
    page.clock.run_for(2000)
    expect(page.locator("tbody a")).to_have_text([receipt.id[:8]])
    assert other.tenant in page.locator(".account").inner_text()
