import csv
import io
import traceback

import pytest

from efface.request_files import Options, Outcome, read_requests, write_report
from efface_registry.errors import InvalidInput

ANA, BO = "ana@example.com", "bo@example.com"


def read_file(content, name=None, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_requests(data, name, Options(**options))


class TestPrivacy:
    @pytest.mark.parametrize(
        "content",
        [
            f"email,status\n{ANA},Canary\n",
            f"email,status\n{ANA},denied by canary\n",
            f"email,law\n{ANA},canary\n",
            f"email,Canary email\n{ANA},{BO}\n",
            f"Canary,canary@example.com\nBo,{BO}\n",
            "canary\n1\n2\n",
            b"\xef\xbb\xbfsubject\ncanary\xff\n",
        ],
    )
    def test_errors_repeat_no_cell_that_could_be_personal(self, content):
        with pytest.raises(InvalidInput) as raised:
            read_file(content)
        error_text = "".join(traceback.format_exception(raised.value)) + repr(vars(raised.value))
        assert "canary" not in error_text.casefold()

    @pytest.mark.parametrize(
        ("content", "options"),
        [
            ("id\ncanary1\n", {}),
            ("id,email\ncanary1,canary@example.com\n", {}),
            ("request id,note\ncanary1,x\n", {"column": "request id"}),
            ("ticket,user id\ndel-canary1,canary1\ncanary2,canary2\ncanary3,\n", {}),
            (f"ticket,user id,email\ncanary1,canary1,{ANA}\n", {"column": "email"}),
            ("ticket,email\ncanary,canary@example.com,x\n1,a@b.c\n2,d@e.f\n", {}),
        ],
    )
    def test_a_persons_id_is_never_reported_as_the_requests(self, content, options):
        file, output = read_file(content, **options), io.StringIO()
        write_report(output, file, {})
        assert file.rows
        assert "canary" not in output.getvalue() + repr(file.rows)


class TestReport:
    @staticmethod
    def report(content, outcomes):
        output = io.StringIO(newline="")
        write_report(output, read_file(content), outcomes)
        return list(csv.reader(io.StringIO(output.getvalue())))[1:]

    def test_every_row_gets_one_result(self):
        content = (
            f"ticket,email,type,date\nr-1,{ANA},delete,2026-01-31\nr-2,{ANA},delete,\n"
            f"r-3,{BO},access,\nr-4,,delete,\nr-5,{BO},delete,\n"
        )
        assert self.report(content, {2: Outcome("erased", 0, "x9")}) == [
            ["2", "r-1", "erased", "", "0", "x9", "2026-01-31", "gdpr", "2026-02-28"],
            ["3", "r-2", "duplicate", "of row 2", "", "x9", "", "", ""],
            ["4", "r-3", "left out", "access request", "", "", "", "", ""],
            ["5", "r-4", "error", "The row has no id.", "", "", "", "", ""],
            ["6", "r-5", "not run", "", "", "", "", "gdpr", ""],
        ]

    @pytest.mark.parametrize(
        ("request_id", "cell"),
        [
            *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "007", "1-2", "1E5", "MAR-1")),
            ("1234567890123456", "'1234567890123456"),
            ("a;=1+1", "a;'=1+1"),
            ("501", "501"),
        ],
    )
    def test_cells_stay_text_in_a_spreadsheet(self, request_id, cell):
        assert self.report(f"ticket,email\n{request_id},{ANA}\n", {})[0][1] == cell
