from datetime import date

import pytest

from efface.file_batch import count_rows
from efface.request_files import BadRow, read_requests
from efface_registry.deadlines import start_clock
from efface_registry.errors import InvalidInput

ANA, BO = "ana@example.com", "bo@example.com"


@pytest.fixture(autouse=True)
def fixed_current_date(monkeypatch):
    for module in ("efface_registry.deadlines", "efface.file_batch"):
        monkeypatch.setattr(f"{module}.get_current_date", lambda: date(2026, 1, 20))


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("Received", "2026-01-15T02:00:00Z"),
        ("Received", "2026-01-15 02:00:00 UTC"),
        ("Received", "2026/01/15 3:00:00 AM GMT+1"),
        ("Received", "Thu, 15 Jan 2026 02:00:00 +0000"),
        ("Received", "1768442400"),
        ("Received (UTC)", "2026-01-15 02:00"),
        ("Received (UTC)", "46037.0833"),
    ],
)
def test_a_ccpa_request_counts_from_the_day_in_california(name, cell):
    content = f"Email;{name};Law\n{ANA};{cell};CCPA\n{BO};{cell};GDPR\n"
    ccpa, gdpr = read_requests(content.encode()).requests
    assert (ccpa.received, ccpa.due) == (date(2026, 1, 14), date(2026, 2, 28))
    assert gdpr.received == date(2026, 1, 15)


@pytest.mark.parametrize(
    ("received", "expected_day"),
    [("2026-01-15T02:00:00Z", 14), ("2026-01-15T08:00:00Z", 15), ("2026-01-15", 15)],
)
def test_start_clock_counts_a_ccpa_request_from_the_day_in_california(received, expected_day):
    assert start_clock(received, "ccpa").received == date(2026, 1, expected_day)


def test_a_date_after_the_current_month_is_a_row_error_and_a_nearer_one_a_warning():
    rows = [f"{ANA},2026-02-01", f"{BO},2026-01-31", "cy@example.com,2026-01-20"]
    file = read_requests("\n".join(["Email,Received", *rows]).encode())
    assert isinstance(file.rows[0], BadRow)
    assert "in the future" in file.rows[0].error
    assert [request.row for request in file.requests] == [3, 4]
    assert count_rows(file).future_rows == [3]


def test_start_clock_refuses_a_date_after_the_current_month():
    assert start_clock("2026-01-31").due == date(2026, 2, 28)
    with pytest.raises(InvalidInput, match="received is in the future"):
        start_clock("2026-02-01")
