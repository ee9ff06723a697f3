"""Questions and reruns on the upload page."""

from datetime import UTC, datetime

import pytest
from dashboard_helpers import get_field_value, get_page_text
from harness import make_canary

ANA, BO = "ana@example.com", "bo@example.com"


def test_all_questions_are_shown_with_the_files_own_text_as_text(make_client):
    value = f"<i>{make_canary()}"
    content = f"Email,Wish,Status\n{ANA},Delete my account,Open\n{BO},{value},Approved\n"
    page = make_client().upload(content)
    assert "The file leaves 2 questions" in get_page_text(page)
    assert f"Leave out rows with {value}" in get_page_text(page)
    assert "<i>" not in page.text

    preview = make_client().upload(content, accept="Open", leave_out="r3c2")
    assert "Rows to erase 1" in get_page_text(preview)
    assert 'Read as type and status column "Wish", column "Status"' in get_page_text(preview)


def test_a_rerun_spares_a_reinstated_persons_new_data_unless_repeated(mem, make_client):
    mem.write(f"user:{BO}", "plan", "untouched")
    mem.forget_subject(ANA)
    mem.reinstate(subject=ANA, reason="SIGNED-UP")
    mem.write(f"user:{ANA}", "plan", "new account", ticket=mem.ticket())
    dashboard, content = make_client("eraser"), f"Email\n{ANA}\n"

    preview = dashboard.upload(content)
    assert "1 request would not run again, for people who have new data" in get_page_text(preview)
    seal = get_field_value(preview, "confirm")
    assert "not what was previewed" in get_page_text(
        dashboard.upload(content, confirm=seal, repeat="yes")
    )
    batch_path = dashboard.upload(content, confirm=seal, delay="0").headers["location"]
    mem.batch(batch_path.rpartition("/")[2]).wait("erased")
    for text in (dashboard.get_text(batch_path), dashboard.get(f"{batch_path}/results.csv").text):
        assert "“Repeat rows” erases the new data" in text
    assert mem.preview(subject=ANA).records == 1

    seal = get_field_value(dashboard.upload(content, repeat="yes"), "confirm")
    response = dashboard.upload(content, confirm=seal, repeat="yes", delay="0")
    batch_path = response.headers["location"]
    mem.batch(batch_path.rpartition("/")[2]).wait("erased")
    assert [mem.preview(subject=subject).records for subject in (ANA, BO)] == [0, 1]


@pytest.mark.parametrize(
    ("column", "values", "is_warned"),
    [
        ("Status", ("Approved", "Denied"), True),
        ("Status", ("Approved", "Frobbed"), True),
        ("Tenant", ("acme", "acme"), False),
        ("Notes", ("", "called"), False),
    ],
)
def test_ignoring_a_status_column_gives_a_warning(make_client, column, values, is_warned):
    content = f"Email,{column}\n{ANA},{values[0]}\n{BO},{values[1]}\n"
    text = get_page_text(make_client().upload(content, ignore_column=column))
    assert "Rows to erase 2" in text
    assert (f"A type or status column is ignored ( {column} )" in text) == is_warned


def test_the_button_counts_what_no_hold_keeps_and_the_law_sets_the_clock(mem, make_client):
    for subject, key in ((ANA, "diet"), (ANA, "plan"), (BO, "diet")):
        mem.write(f"user:{subject}", key, "note")
    mem.write("org:acme", "lunch", f"With {BO}")
    mem.hold(ANA, reason="LIT-1")
    dashboard, content = make_client(), f"Email\n{ANA}\n{BO}\n"
    fields = {"law": "ccpa", "received": str(datetime.now(UTC).date())}
    preview = dashboard.upload(content, **fields)
    assert "1 other record mentions an id" in get_page_text(preview)
    assert "Erase 1 record Erase 2 records" in get_page_text(preview)  # Without and with it.

    fields |= {"confirm": get_field_value(preview, "confirm"), "include_mentions": "yes"}
    assert dashboard.upload(content, **fields, delay="1").status_code == 422
    dashboard.upload(content, **fields)
    [summary] = mem.batches()
    assert round((summary.starts_at - summary.submitted_at).total_seconds() / 60) == 10
    assert [deadline.law for deadline in mem.due()] == ["ccpa", "ccpa"]
    mem.start_batch(summary.id)
    assert [receipt.records for receipt in mem.batch(summary.id)] == [2, 2]
    mem.release(ANA, reason="LIT-1")
