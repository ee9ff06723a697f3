"""JSON Lines, and JSON documents. Each object is a row, and each of its fields a column."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial

from efface.request_files import ids
from efface.request_files.json_fields import DECODER, TOO_DEEP, flatten_value
from efface.request_files.limits import MAX_JSON_DOCUMENT_BYTES, check_grid, check_limit
from efface.request_files.names import Role, get_role
from efface.request_files.table import Line, Table
from efface.request_files.text import TextSource
from efface_registry.errors import InvalidInput

_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\{\s*"|\[\s*[{"]|\[[\s\d,]*\]\s*$')
_FIRST_OF_SEVERAL_LINES = re.compile(r'\{[ \t]*"[^\r\n]*\}[ \t]*[\r\n]\s*\S')
_TOKEN = re.compile(r"\S")
_HEAD_CHARACTERS = 2**21

type _Record = tuple[int, dict[str, str], str | None]
"""A row number, the cells by column name, and the error if the row is unreadable."""


def is_json(text: TextSource, suffix: str) -> bool:
    has_json_suffix = suffix == ".json" or suffix in _JSON_LINES_SUFFIXES
    return has_json_suffix or bool(_JSON_START.match(text.read(_HEAD_CHARACTERS)))


def read_json(text: TextSource, suffix: str) -> Table:
    head = text.read(_HEAD_CHARACTERS)
    is_indented_or_array = head.startswith(("[", "{\n", "{\r"))
    read_records: Callable[[], Iterator[_Record]]
    if _FIRST_OF_SEVERAL_LINES.match(head) or (
        suffix in _JSON_LINES_SUFFIXES and not is_indented_or_array
    ):
        read_records = partial(_read_line_records, text)
    else:
        read_records = partial(_read_document_records, *_find_items(_decode_document(text)))
    names: dict[str, str] = {}
    for row, fields, _ in read_records():
        names |= fields
        check_grid(row, len(names))

    def read_lines() -> Iterator[Line]:
        for row, fields, error in read_records():
            yield Line(row, [fields.get(name, "") for name in names], error)

    return Table(list(names), None, read_lines, exact=True, guessed_encoding=text.guessed_encoding)


def _read_line_records(text: TextSource) -> Iterator[_Record]:
    for row, line in enumerate(text.read_lines(), 1):
        if not line.strip():
            continue
        try:
            yield _make_record(row, DECODER.decode(line), {})
        except json.JSONDecodeError:
            yield row, {}, "The line is not valid JSON."
        except RecursionError:
            yield row, {}, TOO_DEEP


def _read_document_records(items: list[object], shared: dict[str, str]) -> Iterator[_Record]:
    return (_make_record(row, item, shared) for row, item in enumerate(items, 1))


def _make_record(row: int, value: object, shared: dict[str, str]) -> _Record:
    if not isinstance(value, tuple | str):
        return row, {}, "The row is neither a JSON object nor an id."
    try:
        fields = flatten_value(value, "" if isinstance(value, tuple) else "subject")
    except InvalidInput as error:
        return row, {}, str(error)
    except RecursionError:
        return row, {}, TOO_DEEP
    return row, fields | shared, None


def _decode_document(text: TextSource) -> list[object]:
    """Return the top-level values. `jq` writes several indented objects in sequence."""
    check_limit(text.byte_count, MAX_JSON_DOCUMENT_BYTES, "bytes in a JSON document")
    source = text.read(MAX_JSON_DOCUMENT_BYTES)
    values, offset = [], 0
    try:
        while offset < len(source):
            value, offset = DECODER.raw_decode(source, offset)
            values.append(value)
            offset = token.start() if (token := _TOKEN.search(source, offset)) else len(source)
    except json.JSONDecodeError as error:
        problem = f"The file is not valid JSON: see line {error.lineno}, column {error.colno}."
    except RecursionError:
        problem = TOO_DEEP
    else:
        return values
    raise InvalidInput(problem)  # Outside the handler, whose exception holds the whole text.


def _find_items(values: list[object]) -> tuple[list[object], dict[str, str]]:
    """Return the requests of a document, and the fields of its envelope, which apply to each."""
    match values:
        case [tuple() as members]:
            return _open_envelope(members) or (values, {})
        case _:
            return [item for value in values for item in _as_list(value)], {}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _open_envelope(
    members: tuple[tuple[str, object], ...],
) -> tuple[list[object], dict[str, str]] | None:
    """Unwrap `{"requests": [...]}`. Return None if the object is itself one request."""
    arrays = {
        name: value for name, value in members if isinstance(value, list) and _has_rows(name, value)
    }
    others = tuple(member for member in members if member[0] not in arrays)
    if not arrays or any(
        get_role(name) in {Role.SUBJECT, Role.SCOPE} for name in flatten_value(others)
    ):
        return None
    if len(members) - len(others) > 1:
        raise InvalidInput("The JSON document has several arrays. Give the one to erase alone.")
    [(name, items)] = arrays.items()
    # The array's name is a cell too: it may be "access_requests".
    return items, flatten_value(others, "document") | {"document array": name}


def _has_rows(name: str, array: list[object]) -> bool:
    return any(
        isinstance(item, tuple)
        or (isinstance(item, str) and ids.is_address(item))
        or get_role(name) in {Role.SUBJECT, Role.BARE_ID}
        for item in array[:1]
    )
