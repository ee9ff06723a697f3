"""Only efface_registry runs SQL on the registry. Other packages call its repositories."""

import ast
from pathlib import Path

import pytest

from efface_registry.db.pool import Database

ROOT = Path(__file__).parent.parent
QUERY_METHODS = {name for name in vars(Database) if name.startswith(("fetch_", "call_function"))}


def find_query_lines(source):
    """Return the numbers of the lines of `source` that refer to one of QUERY_METHODS."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr in QUERY_METHODS
    ]


@pytest.mark.parametrize("package", ["efface", "workers/efface_workers", "stores/efface_stores"])
def test_only_the_registry_calls_query_methods(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert not [f"{path}:{line}" for path in paths for line in find_query_lines(path.read_bytes())]


def test_both_calls_and_references_are_detected():
    source = "database.fetch_rows(query)\nrun(Database.call_function, name)\ndatabase.close()"
    assert find_query_lines(source) == [1, 2]
