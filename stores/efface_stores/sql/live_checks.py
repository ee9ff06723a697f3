"""The checks that ask the server: rights, and whether masked rows satisfy their constraints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import ClauseElement, Executable, case, false, func, literal_column, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import quoted_name
from sqlalchemy.sql.compiler import SQLCompiler

from efface_stores.sql.catalog import CheckConstraint
from efface_stores.sql.checks import Finding
from efface_stores.sql.database import Session
from efface_stores.sql.dialect import Dialect, RowError
from efface_stores.sql.fields import Expression, Field
from efface_stores.sql.graph import Graph, Node, get_fields
from efface_stores.sql.guards import BLOCKING_ACTIONS, get_checked_action
from efface_stores.sql.statements import (
    build_assignments,
    build_change,
    build_null_update,
    select_node_rows,
    select_outputs,
)

_SAMPLE_SIZE = 100
_MEMBER_SAMPLE_SIZE = 1000


class _Explain(Executable, ClauseElement):
    """Plans a statement without running it, which checks the rights that it needs."""

    inherit_cache = False

    def __init__(self, statement: ClauseElement) -> None:
        self.statement = statement


@compiles(_Explain)
def _compile_explain(element: _Explain, compiler: SQLCompiler, **options: Any) -> str:
    sql = compiler.process(element.statement, **options)
    compiler.isupdate = compiler.isdelete = False
    return f"EXPLAIN {sql}"


def check_statements(session: Session, graph: Graph) -> Iterator[Finding]:
    """Yield an error for each statement that the server refuses, and each violated constraint."""
    dialect = session.dialect
    session.connection.exec_driver_sql("SAVEPOINT efface_check")
    for node in graph.nodes:
        statements: list[tuple[str, Any]] = [(node.table.name, select_node_rows(dialect, node))]
        if node.is_changed and not node.is_implied:
            statements.append((node.table.name, build_change(dialect, node)))
        can_be_shared = any(link.is_to_parent for link in node.incoming)
        for key in graph.catalog.list_references(node.table):
            table = graph.catalog.tables[key.table]
            action = get_checked_action(graph, node, key)
            if action and action not in BLOCKING_ACTIONS and not node.is_implied:
                query = select_node_rows(dialect, node).where(false()).with_for_update()
                result = try_statement(session, node.table.name, _Explain(query))
                if isinstance(result, Finding):
                    cause = f"UPDATE is needed to lock its rows, for the foreign key {key.name}"
                    yield replace(result, message=f"{result.message}. {cause}")
            if (can_be_shared or action) and not graph.list_nodes(key.table):
                outputs = list(map(dialect.build_output, get_fields(table, key.columns)))
                statements.append((table.name, select_outputs(dialect, table, outputs)))
            if names := graph.list_detached_columns(key):
                statements.append((table.name, build_null_update(dialect, table, names)))
        for table_name, statement in statements:
            result = try_statement(session, table_name, _Explain(statement.where(false())))
            if isinstance(result, Finding):
                yield result
        yield from _check_constraints(session, node)
        yield from _check_members(session, node)


def try_statement(session: Session, table_name: str, statement: Executable) -> bool | Finding:
    """Return whether `statement` has a row, or the finding for its error."""
    try:
        with session.connection.execute(statement) as result:
            return bool(result.cursor.fetchall())
    except DBAPIError as driver_error:
        error = session.dialect.convert_error(driver_error.orig)
        session.connection.exec_driver_sql("ROLLBACK TO SAVEPOINT efface_check")
        message = f"{table_name}: {error}"
        if isinstance(error, RowError):
            return Finding("error", "constraint", table_name, message)
        return Finding("error", "rights", table_name, message)


def _check_members(session: Session, node: Node) -> Iterator[Finding]:
    """Warn of each JSON member that no sampled row has, since its name may be mistyped."""
    dialect, table = session.dialect, node.table
    for field in dict.fromkeys((*node.fields, *(mask.field for mask in node.masks))):
        if not field.path:
            continue
        flag = case((dialect.build_member_test(field), literal_column("1")))
        sample = select_outputs(dialect, table, [flag]).limit(_MEMBER_SAMPLE_SIZE).subquery()
        query = select(func.count()).select_from(sample)
        query = query.having(func.count() > 0, func.count(sample.c[0]) == 0)
        if try_statement(session, table.name, query) is True:
            message = (
                f"no sampled row of {table.name} has the JSON member {field.name}. "
                f"Check its spelling (the sample is up to {_MEMBER_SAMPLE_SIZE:,} rows)"
            )
            yield Finding("warning", "plan", table.name, message)


def build_violation_test(dialect: Dialect, check: CheckConstraint) -> Expression:
    condition = check.definition.removesuffix(" NOT VALID").removesuffix(" NO INHERIT")
    if condition.upper().startswith("CHECK") and dialect.name != "mysql":
        condition = condition[len("CHECK") :]
    return literal_column(f"NOT ({condition})")


def _check_constraints(session: Session, node: Node) -> Iterator[Finding]:
    """Evaluate each CHECK constraint on a masked copy of a sample of the rows."""
    dialect, table = session.dialect, node.table
    assignments = build_assignments(dialect, node)
    for check in table.checks:
        if not any(name in check.definition for name in assignments):
            continue
        outputs = []
        for name, column in table.columns.items():
            if name in assignments:
                output = dialect.build_assignment(Field(column), assignments[name])
            else:
                output = dialect.build_field(Field(column))
            outputs.append(output.label(quoted_name(name, quote=True)))
        sample = select(*outputs).select_from(dialect.build_table(table)).limit(_SAMPLE_SIZE)
        query: Any = select(literal_column("1")).select_from(
            sample.subquery(quoted_name(table.local_name, quote=True))
        )
        result = try_statement(
            session, table.name, query.where(build_violation_test(dialect, check))
        )
        if result is True:
            message = f"a masked row of {table.name} violates the constraint {check.name}"
            yield Finding("error", "constraint", table.name, message)
