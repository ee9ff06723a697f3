"""Titles, other rows, columns and comments that oppose the erasure of a row."""

import io
from datetime import timedelta

import pytest
import xlsxwriter

from efface.request_files import Ambiguous, BadRow, Cause, LeftOut, Options, read_requests
from efface_registry.deadlines import get_current_date

ANA, BO = "ana@example.com", "bo@example.com"
OPPOSING_TITLES = [
    *("Access requests January", "Do not delete", "Legal holds", "Denied requests"),
    *("Data export requests", "Auskunftsersuchen Januar", "Abgelehnte Anträge", "Nicht löschen"),
]
NEUTRAL_TITLES = ["Löschanträge Januar", "Customers 2026", "CRM export", "Copy of Sheet1"]


def read_file(content, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_requests(data, None, Options(**options))


def read_subjects(content, **options):
    return [request.target.id for request in read_file(content, **options).requests]


def build_workbook(sheet_name, rows, hidden_row_index=None):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True}) as book:
        sheet = book.add_worksheet(sheet_name)
        for index, cells in enumerate(rows):
            sheet.write_row(index, 0, cells)
            sheet.set_row(index, options={"hidden": index == hidden_row_index})
    return output.getvalue()


def assert_title_needs_option(content, **options):
    with pytest.raises(Ambiguous, match="not to be erased") as raised:
        read_file(content, **options)
    accept, leave_out = raised.value.choices
    assert read_subjects(content, accept=(accept.value,), **options) == [ANA]
    assert read_subjects(content, leave_out=(leave_out.value,), **options) == []


class TestTitles:
    @pytest.mark.parametrize("title", [*OPPOSING_TITLES, "DO NOT DELETE:", "Type:,Export"])
    @pytest.mark.parametrize("options", [{}, {"header_row": 3}])
    def test_an_opposing_title_needs_an_option(self, title, options):
        assert_title_needs_option(f"{title}\n\nName,Email\nAna,{ANA}\n", **options)

    @pytest.mark.parametrize("title", OPPOSING_TITLES)
    def test_an_opposing_sheet_name_needs_an_option(self, title):
        assert_title_needs_option(build_workbook(title, [["Email"], [ANA]]))

    def test_the_header_of_a_list_is_a_title(self):
        assert_title_needs_option(f"Auskunftsersuchen Januar\n{ANA}\n", header_row=1)

    @pytest.mark.parametrize("title", NEUTRAL_TITLES)
    def test_a_neutral_title_or_sheet_name_needs_no_option(self, title):
        assert read_subjects(build_workbook(title, [[title], ["Email"], [ANA]])) == [ANA]

    def test_the_question_does_not_quote_the_title(self):
        with pytest.raises(Ambiguous) as raised:
            read_file(f"Legal hold for Zelda\nEmail\n{ANA}\n")
        assert "Zelda" not in str(raised.value)

    @pytest.mark.parametrize(
        ("title", "expected"), [("Access requests", [ANA, BO]), ("Legal holds", [BO])]
    )
    def test_a_title_applies_only_to_its_table(self, title, expected):
        content = f"{title}\nEmail\n{ANA}\ncy@example.com\nErasure requests\nEmail\n{ANA}\n{BO}\n"
        with pytest.raises(Ambiguous, match="row 1"):
            read_file(content)
        assert read_subjects(content, leave_out=("row-1",)) == expected
        assert read_subjects(content, header_row=6) == [ANA, BO]

    def test_the_title_of_a_later_table_is_not_an_id(self):
        assert read_subjects("User ID\nu1\nAccess requests\nUser ID\nu2\n") == ["u1"]

    @pytest.mark.parametrize("heading", ["Access requests", "Do not delete", "Legal holds"])
    def test_a_heading_in_a_list_of_names_stops_the_rows_below_it(self, heading):
        content = f"Subject ID\nAna Test\nBo Lee\n{heading}\nCy Park\n"
        assert read_subjects(content) == ["Ana Test", "Bo Lee"]


class TestOtherRows:
    @pytest.mark.parametrize(
        ("header", "approval", "reversal"),
        [
            ("Type,Status,Date", "Erasure,Approved,2026-01-01", "Erasure,Withdrawn,2026-01-03"),
            ("Legal hold", "no", "yes"),
            ("Delete?", "yes", "no"),
            ("Type,Legal hold", "Erasure,no", "Access,yes"),
            ("Ticket,Status", "2,Approved", "1,On hold"),
            ("Ticket,Status", "1,Approved", "2,Denied"),
            ("Ticket,Status,Date", "2,Approved,2026-02-01", "1,On hold,2026-01-01"),
            ("Ticket,Status,Date", "2,Approved,2026-01-01", "1,Withdrawn,2026-01-01"),
            ("Ticket,Status,Date", "2,Approved,2026-01-01", "1,Withdrawn,"),
            (
                "Ticket,Status,Date,Updated",
                "2,Approved,2026-01-03,",
                "1,Withdrawn,2026-01-01,2026-01-09",
            ),
        ],
    )
    @pytest.mark.parametrize("step", [1, -1])
    def test_a_reversal_for_the_same_person_is_an_error(self, header, approval, reversal, step):
        lines = [f"{ANA},{approval}", f"{ANA.upper()},{reversal}"][::step]
        file = read_file("\n".join([f"Email,{header}", *lines, f"{BO},{approval}"]))
        assert [request.target.id for request in file.requests] == [BO]
        assert [type(row) for row in file.rows[:2]][::step] == [BadRow, LeftOut]

    @pytest.mark.parametrize(
        "other", ["Erasure,Withdrawn,2026-01-01", "Access,Denied,2026-03-01", "Access,On hold,"]
    )
    def test_an_earlier_withdrawal_or_an_access_request_changes_nothing(self, other):
        content = f"Ticket,Email,Type,Status,Date\n2,{ANA},Erasure,Approved,2026-02-01\n"
        assert read_subjects(f"{content}1,{ANA},{other}\n") == [ANA]

    def test_a_hidden_withdrawal_counts(self):
        rows = [["Email", "Status"], [ANA, "Approved"], [ANA, "Withdrawn"], [BO, "Approved"]]
        assert read_subjects(build_workbook("Sheet1", rows, hidden_row_index=2)) == [BO]

    def test_a_value_that_an_option_leaves_out_counts(self):
        content = f"Email,Status\n{ANA},Approved\n{ANA},Called off\n{BO},Approved\n"
        assert read_subjects(content, leave_out=("Called off",)) == [BO]

    def test_a_row_under_a_later_hold_heading_counts(self):
        assert read_subjects(f"Email\n{ANA}\n{BO}\nDo not delete:\n{ANA}\n") == [BO]


class TestColumns:
    @pytest.mark.parametrize("name", ["restored_at", "reactivated_at", "undeleted_at"])
    def test_a_restored_account_is_left_out(self, name):
        file = read_file(f"email,{name}\n{ANA},\n{BO},2026-01-02\n")
        assert [request.target.id for request in file.requests] == [ANA]
        assert file.rows[1] == LeftOut(3, None, Cause.WITHDRAWN)

    @pytest.mark.parametrize(
        ("name", "permitting", "opposing"),
        [
            ("Account reactivation date", "", "2026-01-02"),
            ("Scheduled for", "2026-01-02", "2099-01-02"),
            ("Grace period ends", "2026-01-02", "2099-01-02"),
            ("On behalf of", "", "Cy Park"),
            ("On behalf of", "Myself", "My son"),
        ],
    )
    def test_an_opposing_cell_needs_an_option(self, name, permitting, opposing):
        ordinary = f"Email,{name}\n{ANA},{permitting}\n"
        assert read_subjects(ordinary) == [ANA]
        with pytest.raises(Ambiguous, match="Row 3"):
            read_file(f"{ordinary}{BO},{opposing}\n")
        assert read_subjects(f"{ordinary}{BO},{opposing}\n", leave_out=("r3c2",)) == [ANA]

    def test_a_grace_period_includes_its_last_day(self):
        today = get_current_date()
        with pytest.raises(Ambiguous, match=r"^Row 3"):
            read_file(f"Email,Grace period ends\n{ANA},{today - timedelta(1)}\n{BO},{today}\n")

    @pytest.mark.parametrize("name", ["Active", "is_active", "Account active"])
    def test_an_activity_flag_that_varies_needs_options(self, name):
        content = f"Email,{name}\n{ANA},no\n{BO},yes\n"
        with pytest.raises(Ambiguous):
            read_file(content)
        assert read_subjects(content, accept=("r2c2",), leave_out=("r3c2",)) == [ANA]


class TestComments:
    @pytest.mark.parametrize(
        ("content", "expected"),
        [
            (f"{ANA}\n#{BO}\n", [ANA]),
            (f"{ANA}\n# Bo <{BO}>\n", [ANA]),
            (f"#{BO}\n", []),
            ("u1\n#u2\n", ["u1"]),
            (f"Name,Email\nAna,{ANA}\n#Bo,{BO}\n", [ANA]),
        ],
    )
    def test_a_commented_row_is_an_error(self, content, expected):
        assert read_subjects(content) == expected
        assert "comment" in read_file(content).rows[-1].error

    def test_a_prefix_that_every_id_has_is_no_comment(self):
        assert read_subjects("User ID\n#1001\n#1002\n") == ["#1001", "#1002"]
        assert read_subjects(f"Ticket,Email\n#1,{ANA}\n#2,{BO}\n") == [ANA, BO]
