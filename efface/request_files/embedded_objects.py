"""Expand cells that hold an object, such as `{'email': 'ana@example.com'}`, into columns."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from efface.request_files.json_fields import DECODER, flatten_value
from efface.request_files.limits import check_grid
from efface.request_files.table import HEAD_ROWS, Line, Table, has_text
from efface_registry.errors import InvalidInput

_MAX_LITERAL_CHARACTERS = 10_000


def expand_objects(table: Table) -> Table:
    """Return `table` with a column appended for each field, and the objects' cells emptied."""
    width = len(table.names)
    columns = {
        index
        for line in islice(table.lines(), HEAD_ROWS)
        for index, cell in enumerate(line.cells[:width])
        if table.names[index] and _parse_object(cell, table.names[index]) is not None
    }
    if not columns:
        return table

    def split_line(line: Line) -> tuple[list[str], dict[tuple[int, str], str]]:
        cells = line.cells[:width]
        fields: dict[tuple[int, str], str] = {}
        for index in sorted(columns & set(range(len(cells)))):
            if (parsed := _parse_object(cells[index], table.names[index])) is not None:
                cells[index] = ""
                fields |= {(index, name): value for name, value in parsed.items()}
        return cells, fields

    keys: dict[tuple[int, str], str] = {}
    for line in table.lines():
        keys |= split_line(line)[1]
        check_grid(line.row, width + len(keys))

    def read_lines() -> Iterator[Line]:
        for line in table.lines():
            if table.is_header(line):
                continue
            if len(line.cells) < width or has_text(line.cells[width:]):
                error = f"The row has {len(line.cells)} cells instead of {width}."
                yield Line(line.row, [], line.error or error)
            else:
                cells, fields = split_line(line)
                yield Line(line.row, cells + [fields.get(key, "") for key in keys], line.error)

    return replace(table, names=table.names + [name for _, name in keys], lines=read_lines)


def _parse_object(cell: str, column_name: str) -> dict[str, str] | None:
    """Return the fields of a JSON object or Python dict literal, or None for any other text."""
    text = cell.strip()
    if not (text.startswith("{") and text.endswith("}")):
        return None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, InvalidInput):
        if text.startswith("{'") and len(text) <= _MAX_LITERAL_CHARACTERS:
            with warnings.catch_warnings(action="ignore"):  # A warning would quote the cell.
                text = json.dumps(ast.literal_eval(text))
        return flatten_value(DECODER.decode(text), column_name)
    return None
