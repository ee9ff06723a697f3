from datetime import date

import pytest

from efface_registry.deadlines import Law, compute_due_date, start_clock
from efface_registry.errors import InvalidInput


@pytest.mark.parametrize(
    ("received", "law", "extended", "due"),
    [
        ("2027-01-14", Law.GDPR, False, "2027-02-14"),
        ("2027-01-31", Law.GDPR, False, "2027-02-28"),
        ("2028-01-31", Law.GDPR, False, "2028-02-29"),
        ("2027-02-28", Law.GDPR, False, "2027-03-28"),
        ("2027-12-31", Law.GDPR, False, "2028-01-31"),
        ("2027-01-31", Law.GDPR, True, "2027-04-30"),
        ("2027-11-30", Law.GDPR, True, "2028-02-29"),
        ("2027-01-31", Law.CCPA, False, "2027-03-17"),
        ("2027-01-31", Law.CCPA, True, "2027-05-01"),
    ],
)
def test_gdpr_counts_calendar_months_and_ccpa_counts_days(received, law, extended, due):
    assert compute_due_date(date.fromisoformat(received), law, extended) == date.fromisoformat(due)


@pytest.mark.parametrize(
    "unset", ["0001-01-01T00:00:00", "0001-01-01T00:00:00+01:00", "9999-12-31T23:59:59-05:00"]
)
def test_the_date_that_another_language_sends_for_none_is_bad_input(unset):
    with pytest.raises(InvalidInput, match="must be a date"):
        start_clock(unset)
