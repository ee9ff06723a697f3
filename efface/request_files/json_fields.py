"""Flatten JSON values into columns. A nested field is named by its path, as `identity.email`."""

import json

from efface.request_files.ids import ConvertedCell
from efface.request_files.limits import MAX_JSON_DEPTH
from efface_registry.errors import InvalidInput

TOO_DEEP = f"The JSON is nested more than {MAX_JSON_DEPTH} deep."

# Unlike faster decoders, this one shows repeated fields, and a number's digits as written.
DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str, parse_float=ConvertedCell, parse_constant=ConvertedCell
)
"""Decodes an object as a tuple of (name, value) pairs."""


def flatten_value(value: object, path: str = "") -> dict[str, str]:
    """Return the cells of a value from `DECODER`, by column name, each prefixed with `path`."""
    fields: dict[str, str] = {}
    _add_fields(value, path, fields, depth=0)
    return fields


def _add_fields(value: object, path: str, fields: dict[str, str], depth: int) -> None:
    if depth > MAX_JSON_DEPTH:
        raise InvalidInput(TOO_DEEP)
    if isinstance(value, tuple):
        for name, inner in value:
            # Paths are truncated, or one long name over many fields would exhaust the memory.
            _add_fields(inner, f"{path[-200:]}.{name}" if path else name, fields, depth + 1)
    elif isinstance(value, list) and len(value) == 1:
        _add_fields(value[0], path, fields, depth + 1)
    elif path in fields:
        raise InvalidInput("The row has the same field twice.")
    elif isinstance(value, str):
        fields[path] = value
    else:
        fields[path] = "" if value is None else ConvertedCell(json.dumps(value, ensure_ascii=False))
