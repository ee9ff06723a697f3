import io
import pickle
import zipfile
from dataclasses import replace
from datetime import date

import pytest
import xlsxwriter

from efface.request_files import (
    Ambiguous,
    BadRow,
    Cause,
    Duplicate,
    Key,
    LeftOut,
    Options,
    Request,
    limits,
    read_requests,
)
from efface_registry.deadlines import Law
from efface_registry.errors import InvalidInput

ANA, BO = "ana@example.com", "bo@example.com"


def read_file(content, name=None, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_requests(data, name, Options(**options))


def read_subjects(content, name=None, **options):
    return [request.target.id for request in read_file(content, name, **options).requests]


def get_ambiguity_error(content, **options):
    with pytest.raises(Ambiguous) as raised:
        read_file(content, **options)
    return raised.value


def get_choices(content, **options):
    return [
        (choice.option, choice.value) for choice in get_ambiguity_error(content, **options).choices
    ]


def apply_choice(options, choice):
    """Return `options` with `choice` applied, as the dashboard does."""
    before = getattr(options, choice.option)
    value = (*before, choice.value) if isinstance(before, tuple) else choice.value
    return replace(options, **{choice.option: value})


def build_workbook(fill_workbook):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True}) as book:
        fill_workbook(book, book.add_worksheet())
    return output.getvalue()


class TestFormats:
    @pytest.mark.parametrize(
        "content",
        [
            f"{ANA}\n{BO}",
            f"subject\r{ANA}\r\r{BO}\r",
            f"Januar;\r\n;\r\nName;E-Mail\r\nAna; ANA@Example.com \r\n;\r\nBo;{BO}\r\n",
            f"sep=|\nNom|Adresse électronique|Courriel\nAna||{ANA}\nBo||{BO}\n",
            f"Correo electrónico\tNota\n{ANA}\tuno, dos\n{BO}\t\n",
            f'name, emailAddress\n"Lee, Ana", "{ANA}"\nBo, {BO}\n',
            f"```csv\nemail,\n{ANA},\n{BO},\n```\n",
            f"email,note\n{ANA},a,\n{BO},b,\n",
            f"Exported by:,dpo@example.com\nemail,note\n{ANA},a\n{BO},b\n",
            f"email,note\n{ANA},a\n\ufeffemail,note\n{BO},b\n",
            f"email\nAna Lee <{ANA}>\nmailto:{BO}\u200b\n",
            f'{{"identity": {{"email": "{ANA}"}}}}\n\n{{"identity": {{"email": "{BO}"}}}}\n',
        ],
    )
    def test_files_as_people_save_them_give_the_same_requests(self, content):
        assert read_subjects(content) == [ANA, BO]
        assert len(read_file(content).rows) == 2

    def test_a_stream_reads_like_bytes(self):
        assert read_requests(io.BytesIO(ANA.encode())) == read_file(ANA)

    @pytest.mark.parametrize("header", ["", "subject\n"])
    def test_ids_in_a_list_keep_their_commas_spaces_and_zeros(self, header):
        expected = ["007", "Lee, Ana", "Ana Post", "mail-7", "123e45"]
        assert read_subjects(header + "\n".join(expected)) == expected

    def test_a_list_in_which_every_id_has_a_comma_needs_a_header_or_a_hint(self):
        content, expected = "Lee, Ana\nRay, Bo\n", ["Lee, Ana", "Ray, Bo"]
        assert get_choices(content) == [("separator", ","), ("separator", "none")]
        assert (
            read_subjects(content, separator="none")
            == read_subjects(content, "ids.txt")
            == expected
        )
        assert read_subjects("subject\n" + content) == expected

    def test_an_unknown_first_line_is_neither_erased_nor_dropped(self):
        content = "Mitglieder\n1001\n1002\n"
        assert get_choices(content) == [("header_row", 1), ("header_row", 0)]
        assert read_subjects(content, header_row=1) == ["1001", "1002"]

    def test_requests_above_something_like_a_header_are_not_dropped(self):
        assert get_choices("ana\nlogin\nbo\n") == [("header_row", 2), ("header_row", 0)]
        assert read_subjects("ana\nlogin\nbo\n", header_row=0) == ["ana", "login", "bo"]

    def test_rows_are_numbered_as_a_spreadsheet_shows_them(self):
        file = read_file(f'Title\n\nemail,note\n{ANA},"two\nlines"\n\n{BO},x\n')
        assert (file.header_row, [row.row for row in file.rows]) == (3, [4, 6])

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
    def test_unicode_files_need_no_option(self, encoding):
        assert read_subjects("subject\nJörg\n".encode(encoding)) == ["Jörg"]

    def test_a_guessed_encoding_matters_only_when_an_id_depends_on_it(self):
        assert read_subjects(f"Name;E-Mail\nJörg Müller;{ANA}\n".encode("cp1252")) == [ANA]
        content = "subject\nJörg Müller\n".encode("cp1252")
        assert ("encoding", "cp1252") in get_choices(content)
        assert read_subjects(content, encoding="cp1252") == ["Jörg Müller"]

    def test_a_plus_in_an_address_is_not_taken_for_an_encoding(self):
        assert read_subjects("ana+AGEAYgBj-@example.com\n") == ["ana+ageaygbj-@example.com"]

    def test_json_numbers_keep_their_digits_and_a_bad_line_stops_nothing(self):
        lines = [
            '{"user_id": 12345678901234567890}',
            '{"user_id": 1.5}',
            '{"user_id": "a", "user_id": "b"}',
            '{"user_id": ["a", "b"]}',
            '{"user_id": "cut',
            '{"a":' * 40 + "1" + "}" * 40,
            "[" * 200_000,
            '{"user_id": "1.0"}',
        ]
        assert read_subjects("\n".join(lines)) == ["12345678901234567890", "1.0"]
        assert sum(isinstance(row, BadRow) for row in read_file("\n".join(lines)).rows) == 6

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (b"", "no requests"),
            (b"email\n", "no requests"),
            (b"email,name\n,Ana\n", "No row has an id"),
            (b'[{"email": "a@b.c"},', "not valid JSON: see line 1"),
            (b"PK\x03\x04 cut short", "damaged"),
            (b"\xd0\xcf\x11\xe0", "xls or has a password"),
            (b"\x89PNG\r\n\x1a\n\0\0\0", "binary"),
            (b'email,note\na@b.c,"open\nd@e.f,x\n', "Line 2 has a stray quote"),
            (b"email,note\na@b.c,x\nstatus,user id\ndenied,7\n", "second table starts at row 3"),
        ],
    )
    def test_a_file_that_cannot_be_read_is_refused_with_the_cause(self, content, cause):
        with pytest.raises(InvalidInput, match=cause):
            read_file(content)


class TestWorkbooks:
    def test_ids_read_as_the_user_sees_them_and_rows_keep_their_numbers(self):
        def fill_workbook(book, sheet):
            sheet.write_row("C3", ["User ID", "Received"])
            sheet.write_column("C4", [90210, "007", 1.5, 1234567890123456789, True])
            sheet.write("D4", date(2026, 2, 1), book.add_format({"num_format": "dd/mm/yyyy"}))
            sheet.write("C9", 123, book.add_format({"num_format": "00000"}))
            sheet.write("C10", 123, book.add_format({"num_format": '"K-"0'}))
            sheet.write("C11", date(2026, 1, 2), book.add_format({"num_format": "d-mmm"}))
            sheet.write_formula("C12", "=NA()", None, "#N/A")

        file = read_file(build_workbook(fill_workbook))
        assert {r.row: r.target.id for r in file.requests} == {4: "90210", 5: "007", 9: "00123"}
        assert file.requests[0].received == date(2026, 2, 1)
        assert [row.row for row in file.rows if isinstance(row, BadRow)] == [6, 7, 8, 10, 11, 12]
        assert read_subjects(build_workbook(fill_workbook), column="3") == ["90210", "007", "00123"]

    def test_rows_that_a_filter_hides_are_left_out(self):
        def fill_workbook(book, sheet):
            sheet.write_column("A1", ["email", ANA, BO])
            sheet.set_row(1, options={"hidden": True})

        assert read_file(build_workbook(fill_workbook)).rows[0] == LeftOut(2, None, Cause.HIDDEN)
        assert read_subjects(build_workbook(fill_workbook)) == [BO]

    def test_one_of_several_sheets_must_be_chosen(self):
        def fill_workbook(book, sheet):
            book.add_worksheet("Requests").write_column("A1", ["email", ANA])
            book.add_worksheet("Bo Ray").write_column("A1", ["email", BO])
            hidden = book.add_worksheet("Staff")
            hidden.write("A1", "email")
            hidden.hide()

        assert get_choices(build_workbook(fill_workbook)) == [("sheet", "Requests"), ("sheet", "3")]
        assert (
            read_subjects(build_workbook(fill_workbook), sheet="3")
            == read_subjects(build_workbook(fill_workbook), sheet="Bo Ray")
            == [BO]
        )

    def test_a_sheet_of_notes_is_skipped_but_one_of_bare_ids_is_not(self):
        def build_with_second_sheet(cells):
            def fill_workbook(book, sheet):
                sheet.write_column("A1", cells)
                book.add_worksheet().write_column("A1", ["email", ANA])

            return build_workbook(fill_workbook)

        assert read_subjects(
            build_with_second_sheet(["Notes", "Exported for the January review"])
        ) == [ANA]
        assert get_choices(build_with_second_sheet(["bo", "Cy Ray"])) == [
            ("sheet", "Sheet1"),
            ("sheet", "Sheet2"),
        ]

    def test_two_cells_far_apart_are_refused_before_memory_is_taken(self):
        def fill_workbook(book, sheet):
            sheet.write("A1", "email")
            sheet.write("ZZ1000000", ANA)

        with pytest.raises(InvalidInput, match="limit of 25,000,000 cells"):
            read_file(build_workbook(fill_workbook))

    def test_a_workbook_that_unpacks_past_the_limit_is_refused(self):
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            archive.writestr("xl/workbook.xml", "")
            archive.filelist[0].file_size = limits.MAX_UNPACKED_BYTES + 1
        with pytest.raises(InvalidInput, match="when unpacked"):
            read_file(output.getvalue())


class TestWhoIsErased:
    TICKETS = f"Id,Requester email,Subject,Assignee email\n7,{ANA},Erase me,{BO}\n"

    def test_a_help_desk_export_needs_its_column_named(self):
        error = get_ambiguity_error(self.TICKETS)
        assert [c.value for c in error.choices] == ["Requester email", "Subject", "Assignee email"]
        assert '--column "Requester email"' in str(error)
        assert pickle.loads(pickle.dumps(error)).choices == error.choices
        (request,) = read_file(self.TICKETS, column="requester_email").rows
        assert (request.request_id, request.target.id) == ("7", ANA)

    @pytest.mark.parametrize(
        "content",
        [
            f"Name,Assignee email\nAna,{BO}\n",
            f"Assignee email\n{BO}\n",
            f"Email,Handled by\n{ANA},{BO}\n",
            f"User ID,Email\n7,{ANA}\n",
            f"Email,Email\n{ANA},{BO}\n",
            "Id,Subject\n7,Erase me\n",
            "Ticket,Subject\n7,GDPR\n",
            f"{ANA},{BO}\n",
        ],
    )
    def test_an_id_column_that_is_ambiguous_is_not_guessed(self, content):
        assert {option for option, _ in get_choices(content)} == {"column"}

    def test_the_error_for_a_missing_column_lists_the_existing_columns(self):
        assert get_choices(f"name,email\nAna,{ANA}\n", column="mail") == [
            ("column", "name"),
            ("column", "email"),
        ]

    def test_an_empty_key_never_means_the_whole_scope(self):
        rows = read_file(
            f"scope,key,email\norg:acme,007,\norg:acme,,\n,diet,\norg:acme,a,{BO}\n,,{ANA}\n"
        ).rows
        assert [type(row) for row in rows] == [Request, BadRow, BadRow, BadRow, Request]
        assert rows[0].target == Key("org:acme", "007")
        assert "whole scope" in read_file("scope\norg:acme\n").rows[0].error

    def test_a_tenant_column_is_not_silently_ignored(self):
        assert get_choices(f"tenant,email\nacme,{ANA}\n") == [("ignore_column", "tenant")]

    @pytest.mark.parametrize(
        "row",
        [
            *("1.23E+15,x", "90210.0,x", '"1,234",x', "'007,x", "#REF!,x", "N/A,x", ",x"),
            *("Lee, Ana,x", "7", "7,x,", '"7"7,x', '"7\n8",x', f"{ANA}; {BO},x"),
        ],
    )
    def test_a_mangled_or_shifted_row_is_an_error_and_the_rest_go_on(self, row):
        rows = read_file(f'user id,note\n1,x\n{row}\n="002",x\n').rows
        assert [type(row) for row in rows] == [Request, BadRow, Request]
        assert rows[2].target.id == "002"

    def test_a_footer_under_addresses_is_not_a_person(self):
        assert read_subjects(f"email\n{ANA}\nTotal: 1\n") == [ANA]

    @pytest.mark.parametrize(
        ("column", "passes", "stops", "cause"),
        [
            ("Request Type", "ERASURE", "Access", Cause.ACCESS),
            ("Antragsart", "Löschung", "Berichtigung", Cause.NOT_ERASURE),
            ("Status", "approved.", "DENIED", Cause.DENIED),
            ("Statut", "Approuvée", "En attente", Cause.PENDING),
            ("Outcome", "Accepted", "Withdrawn", Cause.WITHDRAWN),
            ("isTest", "", "TRUE", Cause.TEST),
            ("Identity verified at", "2026-01-02", "", Cause.UNVERIFIED),
            ("Legal hold", "no", "yes", Cause.ON_HOLD),
            ("Do not delete", "", "x", Cause.ON_HOLD),
            ("Delete?", "Y", "N", Cause.NOT_ERASURE),
        ],
    )
    def test_rows_that_ask_for_no_erasure_are_left_out(self, column, passes, stops, cause):
        file = read_file(f"email,{column}\n{ANA},{passes}\n{BO},{stops}\n")
        assert [request.target.id for request in file.requests] == [ANA]
        assert file.rows[1] == LeftOut(3, None, cause)

    @pytest.mark.parametrize(
        ("column", "value"),
        [
            *(("Status", value) for value in ("Escalated", "", "approved?", "Ask Maria")),
            ("Type", "Anonymise"),
            ("Test", "maybe"),
            ("Test", "✓"),
        ],
    )
    def test_an_unknown_value_stops_the_file_until_a_choice_resolves_it(self, column, value):
        content = f"email,{column}\n{ANA},{value}\n{BO},{value}\n".encode()
        erased = [
            len(read_requests(content, None, apply_choice(Options(), choice)).requests)
            for choice in get_ambiguity_error(content).choices
        ]
        assert erased == [2, 0, 2]

    @pytest.mark.parametrize(
        ("column", "first", "second"),
        [
            ("What they want", "Erasure", "A printout"),
            ("Type of data subject request", "Wipe", "A printout"),
            ("Approved by counsel", "yes", "no"),
        ],
    )
    def test_a_deciding_column_under_an_unusual_name_is_not_overlooked(self, column, first, second):
        offered = get_choices(f"email,{column}\n{ANA},{first}\n{BO},{second}\n")
        assert [option for option, _ in offered] == ["accept", "leave_out", "ignore_column"]

    def test_no_option_erases_a_denied_row(self):
        content = f"email,status\n{ANA},pending\n{BO},denied\n"
        assert read_subjects(content, accept=("pending", "denied")) == [ANA]

    def test_a_request_that_another_row_withdraws_is_not_erased(self):
        content = (
            f"ticket,email,status\n1,{ANA},approved\n1,{ANA},withdrawn\n"
            f"2,{BO},denied\n3,{BO},approved\n"
        )
        assert read_subjects(content) == [BO]
        assert "Row 3" in read_file(content).rows[0].error


class TestClocks:
    @pytest.mark.parametrize(
        "written",
        [
            *("2026-01-31", "2026/1/31", "20260131", "31.01.2026", "1/31/26 4:05 PM", "46053"),
            *("31 janvier 2026", "Jan 31st, 2026", "31-Jan-26", "Sat, 31 Jan 2026 09:00:00 GMT"),
            *("2026-01-31T23:30:00-08:00", "2026-02-01T00:30:00+01:00", "1769860800"),
        ],
    )
    def test_dates_are_read_as_exports_write_them(self, written):
        (request,) = read_file(f"email;received\n{ANA};{written}\n").requests
        assert (request.received, request.due) == (date(2026, 1, 31), date(2026, 2, 28))

    def test_day_and_month_are_resolved_by_another_row_or_an_option(self):
        content = f"email,received\n{ANA},01/02/2026\n"
        assert get_choices(content) == [("date_order", "dmy"), ("date_order", "mdy")]
        assert read_file(content, date_order="mdy").rows[0].received == date(2026, 1, 2)
        assert read_file(f"{content}{BO},13/02/2026\n").rows[0].received == date(2026, 2, 1)
        assert get_choices(f"{content}{BO},13/02/2026\n{BO},02/13/2026\n")[0][0] == "date_order"

    def test_an_impossible_date_is_an_error_and_a_missing_one_starts_no_clock(self):
        invalid_row, blank = read_file(f"email,received\n{ANA},31/02/2026\n{BO},\n").rows
        assert isinstance(invalid_row, BadRow)
        assert blank.due is None

    def test_the_law_comes_from_the_row_and_else_from_the_option(self):
        content = f"email,date,law,extended\n{ANA},2026-01-31,DSGVO,yes\n{BO},2026-01-31,LGPD,\n"
        assert ("law", "ccpa") in get_choices(content)
        due_dates = [request.due for request in read_file(content, law=Law.CCPA).requests]
        assert due_dates == [date(2026, 4, 30), date(2026, 3, 17)]

    def test_duplicates_keep_the_clock_with_the_earliest_deadline(self):
        first, *other_requests = read_file(
            f"email,received,law\n{ANA},,\n{ANA.upper()},2026-01-05,GDPR\n{ANA},2026-01-01,CCPA\n"
        ).rows
        assert (first.row, first.law, first.due) == (2, Law.GDPR, date(2026, 2, 5))
        assert other_requests == [Duplicate(3, None, 2), Duplicate(4, None, 2)]
