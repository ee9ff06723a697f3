"""CSV, TSV and plain lists."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from efface.request_files import ids
from efface.request_files.options import Ambiguous, Choice, Options
from efface.request_files.table import (
    Line,
    Table,
    find_best_header,
    find_table,
    has_text,
    read_head,
)
from efface.request_files.text import TextSource
from efface_registry.errors import InvalidInput

_SEPARATORS = {"tab": "\t", ";": ";", ",": ",", "|": "|"}
_EXCEL_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


def read_delimited(text: TextSource, suffix: str, options: Options) -> Table:
    name = options.separator or _find_separator(text, suffix, options)
    separator = _SEPARATORS.get(name, name)
    if name == "none":
        table = find_table(partial(_read_list_lines, text), options)
    elif len(separator) == 1 and separator not in '"\r\n ':
        table = find_table(partial(_read_csv_lines, text, separator), options)
    else:
        raise InvalidInput("--separator takes one character, tab or none.")
    return replace(table, guessed_encoding=text.guessed_encoding)


def _find_separator(text: TextSource, suffix: str, options: Options) -> str:
    """Return the separator that gives the best header score.

    csv.Sniffer can't tell: titles mislead it, and it would split a list of "Doe, Jane".
    """
    heads = {"none": read_head(_read_list_lines(text), options)}
    for name, separator in _SEPARATORS.items():
        if any(separator in line.cells[0] for line in heads["none"]):
            heads[name] = read_head(_read_csv_lines(text, separator, probing=True), options)

    def score_separator(name: str) -> tuple[int, int]:
        score, header = find_best_header(heads[name], options)
        return score, len(header.cells) if header else 0

    best = max(heads, key=score_separator)
    if score_separator(best) > (0, 1):
        return best

    splitting = [name for name, head in heads.items() if _is_mostly_split(head)]
    for name in splitting:
        if name == "tab" or any(
            ids.is_address(cell) for line in heads[name] for cell in line.cells
        ):
            return name
    if not splitting or (suffix == ".txt" and not options.column):
        return "none"
    raise Ambiguous(
        "The file has no header that Efface knows, and could be a table or a list.",
        [
            *(Choice("separator", name, "it separates columns") for name in splitting),
            Choice("separator", "none", "each line is one id"),
        ],
    )


def _is_mostly_split(head: list[Line]) -> bool:
    return sum(len(line.cells) > 1 for line in head) * 2 > len(head)


def _read_source_lines(text: TextSource) -> Iterator[str]:
    for number, line in enumerate(text.read_lines(), 1):
        yield "\n" if number == 1 and _EXCEL_HINT.fullmatch(line) else line


def _read_list_lines(text: TextSource) -> Iterator[Line]:
    for row, line in enumerate(_read_source_lines(text), 1):
        quoted = _QUOTED.fullmatch(line)
        cell = quoted[1].replace('""', '"') if quoted else line.strip()
        if cell.strip():
            yield Line(row, [cell])


def _read_csv_lines(text: TextSource, separator: str, *, probing: bool = False) -> Iterator[Line]:
    reader = csv.reader(
        _read_source_lines(text), delimiter=separator, skipinitialspace=True, strict=True
    )
    for row in count(1):
        first_line = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            problem = f"a stray quote, or a cell of over {csv.field_size_limit():,} characters"
            if reader.line_num > first_line and not probing:
                # The open quote consumed later rows, whose boundaries are now unknown.
                raise InvalidInput(f"Line {first_line} has {problem}.") from None
            yield Line(row, [], f"The row has {problem}.")
            continue
        if cells is None:
            return
        if has_text(cells):
            yield Line(row, cells)
