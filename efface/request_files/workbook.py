"""Excel workbooks. Calamine reads the values; the sheet's XML says how the user sees them."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from xml.parsers import expat

import python_calamine as calamine

from efface.request_files.ids import ConvertedCell
from efface.request_files.labels import make_choice
from efface.request_files.limits import MAX_UNPACKED_BYTES, check_limit
from efface.request_files.number_formats import apply_format
from efface.request_files.options import Ambiguous, Options
from efface.request_files.table import Line, Table, find_table, has_text, is_prose
from efface.request_files.workbook_xml import SheetMetadata, find_sheets, format_reference
from efface_registry.errors import InvalidInput

_MAX_EXACT_NUMBER = 10**15  # Excel keeps 15 digits and turns the rest into zeros.
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, expat.ExpatError, calamine.CalamineError),
    *(LookupError, ValueError, EOFError, RuntimeError),
)


def read_workbook(data: bytes, options: Options) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
            check_limit(unpacked, MAX_UNPACKED_BYTES, "bytes when unpacked")
            names, metadata = find_sheets(archive, options)
        with calamine.load_workbook(io.BytesIO(data)) as workbook:

            def load_sheet(index: int) -> Callable[[], Iterator[Line]]:
                sheet = workbook.get_sheet_by_name(names[index], load_merged_cells=False)
                return partial(_read_sheet_lines, sheet, metadata[index])

            sheet_indexes = [
                index
                for index in metadata
                if len(metadata) == 1 or not is_prose(load_sheet(index)())
            ]
            if len(sheet_indexes) != 1:
                raise Ambiguous(
                    "The workbook has several sheets, and Efface reads one at a time.",
                    [make_choice("sheet", names, index) for index in sheet_indexes or metadata],
                )
            lines = load_sheet(sheet_indexes[0])
    except _PARSE_ERRORS:
        raise InvalidInput("The file is damaged, or not xlsx. Save it as xlsx or CSV.") from None
    return replace(
        find_table(lines, options),
        hidden_rows=metadata[sheet_indexes[0]].hidden_rows,
        sheet_names=names,
        sheet_index=sheet_indexes[0],
        uncalculated_cells=metadata[sheet_indexes[0]].uncalculated,
    )


def _read_sheet_lines(sheet: calamine.CalamineSheet, metadata: SheetMetadata) -> Iterator[Line]:
    if sheet.start is None:
        return
    # Calamine leaves out empty columns on the left, but not empty rows at the top.
    margin = [""] * sheet.start[1]
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    merged: dict[int, tuple[str, int]] = {}  # By column index: the value, and its last row.
    for row, values in enumerate(rows, 1):
        cells = margin + [
            _read_cell(value, row, column, metadata)
            for column, value in enumerate(values, len(margin) + 1)
        ]
        if not has_text(cells):
            continue
        for index, cell in enumerate(cells if metadata.merged_until else ()):
            if last_row := metadata.merged_until.get((row, index)):
                merged[index] = cell, last_row
            elif index in merged and row <= merged[index][1]:
                cells[index] = merged[index][0]
        struck = metadata.struck_through.get(row)
        yield Line(row, cells, struck and f"Cell {struck} is struck through.")


def _read_cell(value: object, row: int, column: int, metadata: SheetMetadata) -> str:
    text = _format_value(value)
    if code := metadata.formats.get((row, column)):
        reference = format_reference(row, column)
        return apply_format(text, code, reference, is_text_cell=isinstance(value, str))
    return text


def _format_value(value: object) -> str:
    match value:
        case str():
            return value
        case bool():
            return ConvertedCell(value)
        case int() | float() if abs(value) < _MAX_EXACT_NUMBER and value == int(value):
            return str(int(value))
        case date():
            return ConvertedCell(value.isoformat())
        case calamine.CellError():
            return ConvertedCell(value.value)
    return ConvertedCell(value)
