"""What calamine does not report about a workbook, read from its XML parts."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from xml.parsers import expat

from efface.request_files.labels import find_by_name
from efface.request_files.limits import check_grid
from efface.request_files.number_formats import is_plain_format
from efface.request_files.options import Options
from efface_registry.errors import InvalidInput

_CELL_REFERENCE = re.compile(r"([A-Za-z]{1,3})(\d+)")

type Attributes = dict[str, str]


@dataclass(slots=True)
class SheetMetadata:
    has_values: bool = False
    hidden_rows: set[int] = field(default_factory=set)
    formats: dict[tuple[int, int], str] = field(default_factory=dict)
    """By row and column: formats such as 00000, under which 123 shows as another id."""
    uncalculated: dict[tuple[int, int], str] = field(default_factory=dict)
    """By row and column index: the references of formulas that have no calculated value."""
    struck_through: dict[int, str] = field(default_factory=dict)
    """By row: the reference of a cell whose text is struck through."""
    merged_until: dict[tuple[int, int], int] = field(default_factory=dict)
    """By the row and column index of a merged range's first cell: its last row."""


@dataclass(frozen=True, slots=True)
class _Styles:
    formats: dict[str, str]
    """By style number, the formats that pad a whole number or add text to it."""
    struck_through: set[str]


def find_sheets(
    archive: zipfile.ZipFile, options: Options
) -> tuple[list[str], dict[int, SheetMetadata]]:
    """Return the sheet names, and the metadata of each candidate sheet by index.

    Indexes count the visible tabs. A hidden sheet is read only if `options` gives its exact name.
    """
    all_sheets = _read_elements(archive, "xl/workbook.xml", "sheet")
    sheets = [sheet for sheet in all_sheets if sheet.get("state", "visible") == "visible"]
    if options.sheet and not options.sheet.removeprefix("#").isdecimal():
        sheets += [
            sheet for sheet in all_sheets if sheet["name"] == options.sheet and sheet not in sheets
        ]
    is_recalculated_on_load = any(
        settings.get("fullCalcOnLoad") in {"1", "true"}
        for settings in _read_elements(archive, "xl/workbook.xml", "calcPr")
    )
    links = _read_elements(archive, "xl/_rels/workbook.xml.rels", "Relationship")
    targets = {link["Id"]: link["Target"] for link in links}
    styles = _read_styles(archive)
    names = [sheet["name"] for sheet in sheets]

    def scan_sheet_at(index: int) -> SheetMetadata:
        link = next(value for name, value in sheets[index].items() if name.endswith(":id"))
        target = targets[link]
        path = target[1:] if target[0] == "/" else f"xl/{target}"
        return _scan_sheet(archive, path, styles, is_recalculated_on_load)

    if options.sheet is not None:
        index = find_by_name(names, options.sheet, "sheet")
        return names, {index: scan_sheet_at(index)}
    filled = {i: metadata for i in range(len(sheets)) if (metadata := scan_sheet_at(i)).has_values}
    if not filled:
        raise InvalidInput("The workbook has no visible sheet with anything in it.")
    return names, filled


def _read_styles(archive: zipfile.ZipFile) -> _Styles:
    codes: dict[str, str] = {}
    is_font_struck: list[bool] = []
    cell_styles: list[Attributes] = []
    section = ""

    def visit(tag: str, attributes: Attributes) -> None:
        nonlocal section
        if tag in {"numFmts", "fonts", "cellXfs", "cellStyleXfs", "dxfs"}:
            section = tag
        elif (section, tag) == ("numFmts", "numFmt"):
            codes[attributes["numFmtId"]] = attributes["formatCode"]
        elif (section, tag) == ("fonts", "font"):
            is_font_struck.append(False)
        elif (section, tag) == ("fonts", "strike"):
            is_font_struck[-1] = attributes.get("val", "1") in {"1", "true"}
        elif (section, tag) == ("cellXfs", "xf"):
            cell_styles.append(attributes)

    if "xl/styles.xml" in archive.namelist():
        _walk_xml(archive, "xl/styles.xml", visit)
    struck_fonts = {str(number) for number, is_struck in enumerate(is_font_struck) if is_struck}
    styles = _Styles({}, set())
    for number, style in enumerate(cell_styles):
        if not is_plain_format(code := codes.get(style.get("numFmtId", ""), "")):
            styles.formats[str(number)] = code
        if style.get("fontId") in struck_fonts:
            styles.struck_through.add(str(number))
    return styles


def _scan_sheet(
    archive: zipfile.ZipFile, path: str, styles: _Styles, is_recalculated_on_load: bool
) -> SheetMetadata:
    """Also refuses a sheet that is too large, before calamine allocates its whole rectangle."""
    metadata = SheetMetadata()
    row = column = height = width = 0
    style = cell_type = open_tag = ""

    def visit_text(text: str) -> None:
        # Libraries that cannot calculate store 0, and request a recalculation on load.
        is_placeholder = is_recalculated_on_load and text == "0"
        if metadata.uncalculated and open_tag == "v" and text.strip() and not is_placeholder:
            metadata.uncalculated.pop((row, column - 1), None)

    def visit(tag: str, attributes: Attributes) -> None:
        nonlocal row, column, height, width, style, cell_type, open_tag
        open_tag = tag
        if tag == "f" and cell_type:
            metadata.has_values = True
            metadata.uncalculated[row, column - 1] = format_reference(row, column)
        elif tag == "extLst":  # Its data validation rules have `f` elements too.
            cell_type = ""
        elif tag == "c":
            column, style = column + 1, attributes.get("s", "0")
            cell_type = attributes.get("t", "n")
            if reference := _CELL_REFERENCE.fullmatch(attributes.get("r", "")):
                row, column = int(reference[2]), _parse_column_number(reference[1])
        elif tag in {"v", "is"}:
            metadata.has_values = True
            if tag == "is" or (cell_type == "str" and not is_recalculated_on_load):
                metadata.uncalculated.pop((row, column - 1), None)  # The result may be "".
            if row > height or column > width:
                height, width = max(height, row), max(width, column)
                check_grid(height, width)
            if style in styles.formats:
                metadata.formats[row, column] = styles.formats[style]
            if style in styles.struck_through:
                metadata.struck_through.setdefault(row, format_reference(row, column))
        elif tag == "mergeCell" and (corners := _CELL_REFERENCE.findall(attributes["ref"])):
            (letters, first_row), (_, last_row) = corners[0], corners[-1]
            metadata.merged_until[int(first_row), _parse_column_number(letters) - 1] = int(last_row)
        elif tag == "row":
            row, column = int(attributes.get("r", row + 1)), 0
            if attributes.get("hidden") in {"1", "true"}:
                metadata.hidden_rows.add(row)

    _walk_xml(archive, path, visit, visit_text)
    return metadata


def format_reference(row: int, column: int) -> str:
    letters = ""
    while column:
        column, remainder = divmod(column - 1, 26)
        letters = chr(ord("A") + remainder) + letters
    return f"{letters}{row}"


def _parse_column_number(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number


def _read_elements(archive: zipfile.ZipFile, path: str, element_name: str) -> list[Attributes]:
    elements: list[Attributes] = []
    _walk_xml(
        archive, path, lambda tag, values: elements.append(values) if tag == element_name else None
    )
    return elements


def _walk_xml(
    archive: zipfile.ZipFile,
    path: str,
    visit: Callable[[str, Attributes], None],
    visit_text: Callable[[str], None] | None = None,
) -> None:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.CharacterDataHandler = visit_text
    parser.StartElementHandler = lambda tag, values: visit(tag.rpartition(":")[2], values)
    with archive.open(path) as part:
        parser.ParseFile(part)
