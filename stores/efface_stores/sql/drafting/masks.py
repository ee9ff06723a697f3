"""Suggesting masks. The server evaluates each candidate on constants, so no row is read."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice, product

from sqlalchemy import Select, literal_column, null, select
from sqlalchemy.sql import quoted_name

from efface_stores.sql import names
from efface_stores.sql.catalog import CheckConstraint, Column, Table
from efface_stores.sql.checks import check_mask
from efface_stores.sql.database import Session
from efface_stores.sql.fields import Field, Mask
from efface_stores.sql.graph import Node
from efface_stores.sql.live_checks import build_violation_test, try_statement
from efface_stores.sql.plan import RANDOM, MaskValue, TablePlan
from efface_stores.sql.statements import build_assignments, build_unmasked_flag

type Candidate = MaskValue | None

_MAX_COMBINATIONS = 200
_MAX_PADDING = 255
_EMAIL_DOMAIN = "@erased.invalid"
_FORMATTED_TEXTS = ("+10000000000", "000-00-0000", "000-000-0000", "https://erased.invalid")
_LITERAL = re.compile(r"'((?:[^']|'')*)'")
_VALUE_LIST = re.compile(r"\bIN\s*\(\s*(_\w+)?'|= ANY \(+ARRAY\['|^(enum|set)\(", re.IGNORECASE)


@dataclass
class MaskSuggestion:
    values: dict[str, Candidate] = field(default_factory=dict)
    """By column. None is NULL."""
    kept_columns: list[str] = field(default_factory=list)
    unsolved_columns: list[str] = field(default_factory=list)
    """Columns that may be personal, and that accept no candidate."""


def suggest_masks(
    session: Session, table: Table, key_columns: Collection[str], id_columns: Collection[str]
) -> MaskSuggestion:
    """Decide on each column of `table`: `key_columns` are kept, and `id_columns` are masked."""
    session.connection.exec_driver_sql("SAVEPOINT efface_check")
    suggestion, candidates_by_column = MaskSuggestion(), {}
    columns_by_check = {
        check: [name for name in table.columns if names.is_mentioned(name, check.definition)]
        for check in table.checks
    }
    joint_checks = [check for check, columns in columns_by_check.items() if len(columns) > 1]
    for name, column in table.columns.items():
        if column.is_generated:
            continue
        checks = [check for check, columns in columns_by_check.items() if columns == [name]]
        if name in key_columns or not (name in id_columns or _may_be_personal(column, checks)):
            suggestion.kept_columns.append(name)
            continue
        is_joint = any(name in columns_by_check[check] for check in joint_checks)
        candidates = list(dict.fromkeys(_iter_candidates(table, column, checks)))
        if is_joint or _is_unique(table, column):  # Such a constraint may treat NULL as a value.
            candidates.sort(key=lambda value: value is None)
        accepted = (
            value for value in candidates if _accepts(session, table, {name: value}, checks)
        )
        if choices := list(islice(accepted, None if is_joint else 1)):
            candidates_by_column[name] = choices
            suggestion.values[name] = choices[0]
        elif column.kind == "other" and not names.is_personal(column):
            suggestion.kept_columns.append(name)  # Probably an enumeration.
        else:
            suggestion.unsolved_columns.append(name)
    for index, check in enumerate(joint_checks):
        columns = [name for name in columns_by_check[check] if name in candidates_by_column]
        solved = [
            other for other in joint_checks[: index + 1] if {*columns_by_check[other]} & {*columns}
        ]
        combinations = product(*(candidates_by_column[name] for name in columns))
        for combination in islice(combinations, _MAX_COMBINATIONS) if columns else ():
            values = suggestion.values | dict(zip(columns, combination, strict=True))
            if _accepts(session, table, values, solved):
                suggestion.values = values
                break
    return suggestion


def _may_be_personal(column: Column, checks: Sequence[CheckConstraint]) -> bool:
    """Free-form values are assumed to be personal, and numbers and dates only by their name."""
    if column.kind == "boolean" or column.type.lower() == "tinyint(1)":
        return False
    if names.is_personal(column):
        return True
    definitions = (column.type, *(check.definition for check in checks))
    is_free_form = column.kind in ("text", "json", "binary", "other")
    return is_free_form and not (
        names.is_category(column) or any(map(_VALUE_LIST.search, definitions))
    )


def _is_unique(table: Table, column: Column) -> bool:
    return column.name in table.primary_key or any(
        column.name in index.columns
        or (None in index.columns and names.is_mentioned(column.name, index.definition))
        for index in table.indexes
        if index.is_unique
    )


def _iter_candidates(
    table: Table, column: Column, checks: Sequence[CheckConstraint]
) -> Iterator[Candidate]:
    """Yield the possible masks of `column`, the preferred one first."""
    if column.is_nullable and column.name not in table.primary_key:
        yield None
    if _is_unique(table, column):
        if names.is_email(column):
            yield RANDOM + _EMAIL_DOMAIN
            yield f"{RANDOM}@x.test"
        yield from (f"erased-{RANDOM}", RANDOM, f"anon{RANDOM}")
        return
    definitions = " ".join(check.definition for check in checks)
    literals = [text.replace("''", "'") for text in _LITERAL.findall(column.type + definitions)]
    numbers = [int(digits) for digits in re.findall(r"\b\d{1,9}\b", definitions)]
    match column.kind:
        case _ if _VALUE_LIST.search(column.type) or _VALUE_LIST.search(definitions):
            yield from literals
        case "integer" | "number":
            yield from (0, 1, *numbers, *(number + 1 for number in numbers))
        case "date":
            yield from (date(1970, 1, 2), date(2000, 1, 1))
        case "time":
            yield "00:00:00"
        case "uuid":
            yield RANDOM
        case "json":
            yield from ("{}", "[]")
        case "binary":
            yield ""
        case "other" if column.type.endswith("[]"):
            yield "{}"
        case "other" if column.type.lower().startswith("inet"):
            yield "::" if column.type.lower() == "inet6" else "0.0.0.0"
        case _:
            if names.is_email(column):
                yield f"erased{_EMAIL_DOMAIN}"
            if "json" in definitions.lower():
                yield "{}"
            yield from ("erased", "ERASED", "x", f"erased{_EMAIL_DOMAIN}", *_FORMATTED_TEXTS)
            lengths = {*numbers, *(number + 1 for number in numbers), column.max_length or 5, 10}
            for length in sorted(length for length in lengths if 0 < length <= _MAX_PADDING):
                yield from (character * length for character in "0Xx")
                yield "+" + "1" * length
            yield from ("", "(0,0)")


def _accepts(
    session: Session,
    table: Table,
    values: Mapping[str, Candidate],
    checks: Sequence[CheckConstraint],
) -> bool:
    """Return whether a row with `values` satisfies its types and `checks`, and counts as masked."""
    dialect, node = session.dialect, Node("", TablePlan(table.name, "mask"), table)
    node.masks = [Mask(Field(table.columns[name]), value) for name, value in values.items()]
    if any(check_mask(node, mask) for mask in node.masks):
        return False
    is_plain = all(
        mask.value is None or (mask.field.kind == "text" and dialect.name != "postgresql")
        for mask in node.masks
    )
    if is_plain and not checks:
        return True
    assignments = build_assignments(dialect, node)
    outputs = [
        # As kind `other`, text is cast to its declared type, which applies a domain's constraints.
        dialect.build_assignment(
            Field(replace(column, kind="other")), assignments.get(name, null())
        ).label(quoted_name(name, quote=True))
        for name, column in table.columns.items()
        if name in values or any(names.is_mentioned(name, check.definition) for check in checks)
    ]
    row = select(*outputs).subquery(quoted_name(table.local_name, quote=True))
    failures = [build_violation_test(dialect, check) for check in checks]
    if dialect.name == "postgresql":  # Only there has the constant the column's type.
        failures.append(build_unmasked_flag(dialect, node) == 1)
    query: Select[int] = select(literal_column("1")).select_from(row)
    return all(try_statement(session, table.name, query.where(test)) is False for test in failures)
