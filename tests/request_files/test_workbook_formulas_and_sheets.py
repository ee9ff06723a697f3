import io
import re
import zipfile

import pytest
import xlsxwriter

from efface.request_files import Ambiguous, BadRow, Options, read_requests
from efface_registry.errors import InvalidInput

ANA, BO = "ana@example.com", "bo@example.com"


def build_workbook(fill_workbook):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True}) as book:
        fill_workbook(book)
    return output.getvalue()


def replace_xml(data, pattern, replacement):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(pattern, replacement, source.read(name)))
    return output.getvalue()


def read_subjects(data, **options):
    return [request.target.id for request in read_requests(data, None, Options(**options)).requests]


def build_formula_column(name, results=(0, 0)):
    def fill_workbook(book):
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["Email", ANA, BO])
        sheet.write("B1", name)
        for row, result in enumerate(results, 1):
            sheet.write_formula(row, 1, '=IF(A2="x","Yes","No")', None, result)

    return build_workbook(fill_workbook)


def test_an_id_formula_with_a_placeholder_result_is_refused_by_cell():
    def fill_workbook(book):
        book.add_worksheet().write_column("A1", ["User ID", "7", '="00123"'])

    with pytest.raises(InvalidInput, match="Cell A3 is a formula with no calculated value"):
        read_requests(build_workbook(fill_workbook))


@pytest.mark.parametrize("value_element", [b"<v>0</v>", b"<v/>", b""])
@pytest.mark.parametrize("name", ["Legal hold", "Lookup"])
def test_an_uncalculated_formula_that_may_decide_is_refused_by_cell(name, value_element):
    data = replace_xml(build_formula_column(name), rb"(?<=</f>)<v>0</v>", value_element)
    with pytest.raises(InvalidInput, match="Cell B2 is a formula with no calculated value"):
        read_requests(data)
    assert read_subjects(data, ignore_column=(name,)) == [ANA, BO]


def test_an_uncalculated_formula_in_a_descriptive_column_needs_no_option():
    assert read_subjects(build_formula_column("Full name")) == [ANA, BO]


def test_calculated_formulas_are_read_as_their_results():
    assert read_subjects(build_formula_column("Legal hold", ("Yes", "No"))) == [BO]
    saved = replace_xml(build_formula_column("Legal hold", (1, 0)), rb' fullCalcOnLoad="1"', b"")
    assert read_subjects(saved) == [BO]


def build_formatted_id(value, number_format):
    def fill_workbook(book):
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["User ID", "7"])
        sheet.write("A3", value, book.add_format({"num_format": number_format}))

    return build_workbook(fill_workbook)


@pytest.mark.parametrize(
    ("value", "number_format"),
    [(124, r"\C\-0"), (124, r"0\-0"), (124, '#"/A"'), (124000, "0,"), ("124", '"C-"@')],
)
def test_an_id_that_its_format_displays_differently_is_a_row_error(value, number_format):
    other, formatted = read_requests(build_formatted_id(value, number_format)).rows
    assert other.target.id == "7"
    assert isinstance(formatted, BadRow)
    assert "number format of cell A3" in formatted.error


@pytest.mark.parametrize("number_format", ["0_);[Red](0)", "[Blue]0", "@", "#,##0", "0.000"])
def test_a_format_that_only_changes_the_layout_keeps_the_id(number_format):
    assert read_subjects(build_formatted_id(124, number_format)) == ["7", "124"]


def build_sheets(first_name, second_name):
    def fill_workbook(book):
        hidden = book.add_worksheet("Lookup values")
        hidden.write_column("A1", ["Email", "cy@example.com"])
        for name, subject in ((first_name, ANA), (second_name, BO)):
            (sheet := book.add_worksheet(name)).write_column("A1", ["Email", subject])
        sheet.activate()
        hidden.hide()

    return build_workbook(fill_workbook)


def test_sheet_numbers_count_visible_tabs_and_the_result_names_the_sheet():
    file = read_requests(build_sheets("Canary one", "Canary two"), None, Options(sheet="2"))
    assert [request.target.id for request in file.requests] == [BO]
    assert file.columns["sheet"] == "sheet 2"
    assert file.screen_columns["sheet"] == 'sheet "Canary two"'


@pytest.mark.parametrize("names", [("Canary one", "Canary two"), ("2", "1")])
def test_each_offered_sheet_carries_its_name_and_selects_that_sheet(names):
    data = build_sheets(*names)
    with pytest.raises(Ambiguous) as raised:
        read_requests(data)
    choices = raised.value.choices
    assert tuple(choice.file_text for choice in choices) == names
    assert [read_subjects(data, sheet=choice.value) for choice in choices] == [[ANA], [BO]]
    assert "Canary" not in str(raised.value) + repr(vars(raised.value))


def test_a_merged_cell_applies_to_each_of_its_rows():
    def fill_workbook(book):
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["Email", ANA, "cy@example.com", BO])
        sheet.write("B1", "Legal hold")
        sheet.merge_range("B2:B3", "yes")

    assert read_subjects(build_workbook(fill_workbook)) == [BO]


def test_a_row_that_is_struck_through_is_a_row_error():
    def fill_workbook(book):
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["Email", ANA])
        sheet.write("A3", BO, book.add_format({"font_strikeout": True}))

    request, struck = read_requests(build_workbook(fill_workbook)).rows
    assert (request.target.id, struck.error) == (ANA, "Cell A3 is struck through.")
