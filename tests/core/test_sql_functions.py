"""SQL functions are called by name in strings, so mypy detects neither stale nor unused ones."""

import ast
import re
from pathlib import Path

import efface_registry
from efface_registry.repositories.writes import WriteRequest

REGISTRY_DIRECTORY = Path(efface_registry.__file__).parent
SQL_SOURCE = re.sub(
    r"--.*",
    "",
    "\n".join(path.read_text() for path in REGISTRY_DIRECTORY.glob("sql/functions/*.sql")),
)
DEFINED_NAMES = set(re.findall(r"CREATE FUNCTION efface\.(\w+)\(", SQL_SOURCE))
CALL_BY_NAME = re.compile(r"(call_function\w*|commit_if_same_epoch|_iter_rows|_iter_pages)$")


def find_sql_calls(sql):
    return set(re.findall(r"(?<!CREATE FUNCTION )\befface\.(\w+)\(", sql))


def find_python_calls():
    """Return the SQL functions that the registry names in a query or passes by name."""
    names = set()
    for path in REGISTRY_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Constant(value=str(text)):
                    names |= find_sql_calls(text)
                case ast.Call(func=function) if CALL_BY_NAME.search(ast.unparse(function)):
                    names.update(find_string_literals(node.args)[:1])
                case ast.Call(func=ast.Name(id="partial"), args=[function, *arguments]) if (
                    CALL_BY_NAME.search(ast.unparse(function))
                ):
                    names.update(find_string_literals(arguments)[:1])
                case ast.Assign(
                    targets=[ast.Name(id="function_name")], value=ast.IfExp() as choice
                ):
                    names.update(find_string_literals([choice.body, choice.orelse]))
    return names


def find_string_literals(arguments):
    literals = []
    for argument in arguments:
        match argument:
            case ast.Constant(value=str(text)):
                literals.append(text)
            case ast.Starred(value=ast.Tuple(elts=elements)):
                literals += find_string_literals(elements)
    return literals


def test_every_sql_function_that_is_called_exists():
    assert (find_python_calls() | find_sql_calls(SQL_SOURCE)) - DEFINED_NAMES == set()


def test_every_sql_function_is_called():
    assert "forget" in DEFINED_NAMES
    assert DEFINED_NAMES - find_python_calls() - find_sql_calls(SQL_SOURCE) == set()


def test_write_request_has_the_fields_of_its_sql_type():
    """`jsonb_populate_recordset` ignores unknown keys, and sets missing attributes to null."""
    [definition] = re.findall(r"TYPE efface\.write_request AS \((.*?)\);", SQL_SOURCE, re.DOTALL)
    attribute_names = tuple(attribute.split()[0] for attribute in definition.split(","))
    assert attribute_names == WriteRequest.__struct_encode_fields__
