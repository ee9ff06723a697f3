"""The entry point: parse a file's bytes into classified rows."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import BinaryIO

from efface.request_files.classifier import RowClassifier
from efface.request_files.columns import Columns, find_columns
from efface.request_files.delimited import read_delimited
from efface.request_files.embedded_objects import expand_objects
from efface.request_files.json_files import is_json, read_json
from efface.request_files.labels import format_label
from efface.request_files.limits import MAX_BYTES, check_limit
from efface.request_files.options import Ambiguous, Options, Question
from efface.request_files.rows import RequestFile
from efface.request_files.table import Table
from efface.request_files.text import TextSource
from efface_registry.errors import InvalidInput

_ZIP = b"PK\x03\x04"
_OLD_OR_ENCRYPTED_WORKBOOK = b"\xd0\xcf\x11\xe0"


def read_requests(
    data: bytes | BinaryIO, name: str | None = None, options: Options | None = None
) -> RequestFile:
    """Parse and classify a whole file of erasure requests.

    `data` is the file, or a buffered binary stream such as standard input, which is read to its
    end or to the size limit. The content decides the format; the suffix of `name` is only a hint.

    Raises `Ambiguous` if `options` must resolve an ambiguity, and `InvalidInput` for a file that is
    empty, damaged or past a limit. An invalid row becomes a `BadRow` instead.
    """
    options = options or Options()
    content = data if isinstance(data, bytes) else data.read(MAX_BYTES + 1)
    check_limit(len(content), MAX_BYTES, "bytes")
    table = _read_table(content, PurePath(name or "").suffix.lower(), options)
    questions: list[Question] = []
    try:
        columns = find_columns(table, options, questions)
        rows = RowClassifier(table, columns, options, questions).classify_rows()
    except Ambiguous as error:
        questions += error.questions
    except InvalidInput:
        if not questions:  # Otherwise the error may only follow from a provisional answer.
            raise
    if questions:
        raise Ambiguous(questions[0].text, questions[0].choices, questions[1:])
    labels = (_label_columns(table, columns, on_screen=on_screen) for on_screen in (False, True))
    return RequestFile(rows, table.header_row, *labels)


def _read_table(content: bytes, suffix: str, options: Options) -> Table:
    if content.startswith(_ZIP):
        from efface.request_files.workbook import read_workbook

        return expand_objects(read_workbook(content, options))
    if content.startswith(_OLD_OR_ENCRYPTED_WORKBOOK):
        raise InvalidInput("The workbook is xls or has a password. Save it as plain xlsx or CSV.")
    text = TextSource(content, options)
    if is_json(text, suffix):
        return read_json(text, suffix)
    return expand_objects(read_delimited(text, suffix, options))


def _label_columns(table: Table, columns: Columns, *, on_screen: bool) -> dict[str, str]:
    indexes_by_role: dict[str, Sequence[int | None]] = {
        "subject": [columns.subject],
        "scope": [columns.scope],
        "key": [columns.key],
        "request id": [columns.request_id],
        "received": [columns.received],
        "law": [columns.law],
        "extended": [columns.extended],
        "type and status": list(columns.filters),
        "ignored": columns.unused,
    }
    labels = {
        role: ", ".join(
            format_label(table.names, i, on_screen=on_screen) for i in indexes if i is not None
        )
        for role, indexes in indexes_by_role.items()
    }
    if table.sheet_index is not None:
        sheet = format_label(table.sheet_names, table.sheet_index, "sheet", on_screen=on_screen)
        labels = {"sheet": sheet} | labels
    return {role: text for role, text in labels.items() if text}
