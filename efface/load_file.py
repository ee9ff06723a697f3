"""Parse a load file: JSON Lines of `write`'s arguments."""

import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from efface_registry.errors import InvalidInput

MAX_LINE_CHARACTERS = 16 * 1024 * 1024


def read_rows(file: BinaryIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line number and row from the start of the seekable `file`.

    Raises InvalidInput, naming the line, if a line is not one JSON object.
    """
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    # Bytes that are not text become lone surrogates, which the checks refuse by field and line.
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    line_number = 0
    try:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            line_number += 1
            if line.strip():
                yield line_number, _parse_line(line, line_number)
    except UnicodeDecodeError:
        raise InvalidInput(f"the text after line {line_number} is not {encoding}") from None
    finally:
        text.detach()


def _parse_line(line: str, line_number: int) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InvalidInput(f"line {line_number} is longer than {MAX_LINE_CHARACTERS:,} characters")
    try:
        row = _decode(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg}, column {error.colno})"
    except InvalidInput:
        problem = "has a field twice"
    except ValueError, RecursionError:
        problem = "is nested too deeply, or has a number too long to read"
    else:
        if isinstance(row, dict):
            return row
        problem = "is not a JSON object"
    raise InvalidInput(
        f"line {line_number} {problem}. A load file has one JSON object on each line"
    )


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject duplicate keys: dropping one of two `subjects` would hide the row from a forget."""
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidInput
    return fields


_decode = json.JSONDecoder(object_pairs_hook=_build_object).decode
