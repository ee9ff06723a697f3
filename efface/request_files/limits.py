"""Size limits of a request file."""

from efface_registry.errors import InvalidInput

MAX_BYTES = 256 * 2**20
MAX_UNPACKED_BYTES = 2**30
MAX_LINES = 2_000_000
MAX_LINE_CHARACTERS = 2**20
MAX_COLUMNS = 1_000
MAX_CELLS = 25_000_000
MAX_JSON_DEPTH = 32
MAX_JSON_DOCUMENT_BYTES = 16 * 2**20


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidInput(f"The file is past the limit of {limit:,} {unit}.")


def check_grid(rows: int, columns: int) -> None:
    """Workbooks and JSON leave empty cells out, so a small file can describe a vast table."""
    check_limit(columns, MAX_COLUMNS, "columns")
    check_limit(rows * columns, MAX_CELLS, "cells (rows times columns)")
