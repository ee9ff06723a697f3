"""Erasure plans: how each table is reached from a person, and what is done to its rows."""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from efface_stores.protocol import StoreError

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement

type Action = Literal["delete", "mask", "retain", "ignore", "review"]
type MaskValue = str | int | float | bool | date | datetime | time

RANDOM = "{random}"
MAX_PLAN_BYTES = 4 * 1024 * 1024

_ID_TYPE = re.compile(r"[a-z][a-z0-9_]{0,39}")
_CODE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/#-]{0,63}")
_ROUTE_KEYS = {"match", "emit", "join"}
_MASK_KEYS = {"set", "set_null", "keep"}
_KEYS = _ROUTE_KEYS | _MASK_KEYS | {"action", "reason", "detach", "allow_triggers"}
# A draft has the keys of every action, so that choosing one is the only edit that it needs.
_UNUSED_KEYS = {"delete": _MASK_KEYS, "retain": _MASK_KEYS, "ignore": _ROUTE_KEYS | _MASK_KEYS}
_NOTHING_TO_MASK = "NOTHING-TO-MASK"


class PlanError(StoreError):
    """A plan that cannot be read, or that contradicts itself."""


@dataclass(frozen=True)
class Match:
    """Rows whose `column` holds an id of `id_type`. A JSON member is `column.member`."""

    column: str
    id_type: str
    extract: Callable[[ColumnElement[Any], str], ColumnElement[Any]] | None = None
    """For plans built in code. Takes the column and the dialect's name (`postgresql`, `mysql` or
    `sqlite`), and returns a text expression for the id, such as one label of a namespace."""


@dataclass(frozen=True)
class Join:
    """Rows whose `columns` equal `source_columns` of one of the person's rows in `source_table`."""

    columns: tuple[str, ...]
    source_table: str
    source_columns: tuple[str, ...]
    exclusive: bool = False
    """For plans built in code: the rows are the person's even if other rows lead to them too."""


@dataclass(frozen=True)
class TablePlan:
    """One table. A row is the person's if any of `matches`, `emits` or `joins` finds it."""

    name: str
    action: Action
    matches: tuple[Match, ...] = ()
    emits: tuple[Match, ...] = ()
    joins: tuple[Join, ...] = ()
    set_values: Mapping[str, MaskValue] = field(default_factory=dict)
    set_null: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    reason: str | None = None
    detach: tuple[str, ...] = ()
    """Foreign key columns that are set to NULL in any row that refers to a deleted row."""
    allow_triggers: tuple[str, ...] = ()
    """Triggers of this table that may write to rows that are not the person's."""

    @property
    def identities(self) -> tuple[Match, ...]:
        """The columns whose value identifies the row's own person, and so may be followed.

        Any other matched column may name a second person, such as a recipient.
        """
        if not self.emits or self.joins:
            return self.emits
        types = [match.id_type for match in self.matches]
        return (*self.emits, *(item for item in self.matches if types.count(item.id_type) == 1))


@dataclass(frozen=True)
class PlanEdge:
    """How `target_table` is reached: by a join, or by an id that `source_table` emits."""

    source_table: str
    source_columns: tuple[str, ...]
    target_table: str
    target_columns: tuple[str, ...]
    id_type: str | None = None
    """None for a join."""


@dataclass(frozen=True)
class Plan:
    tables: tuple[TablePlan, ...]
    is_complete: bool = True
    """False for a plan built in code that covers only part of its database. Other tables and
    columns are then no drift, and the schema's own ON DELETE actions apply to other tables."""

    @property
    def emitted_types(self) -> frozenset[str]:
        return frozenset(emit.id_type for table in self.tables for emit in table.emits)

    @property
    def matched_types(self) -> frozenset[str]:
        """The id types that find a person, which include the emitted ones."""
        types = frozenset(match.id_type for table in self.tables for match in table.matches)
        return types | self.emitted_types

    def find_missing_types(self, id_types: Collection[str]) -> frozenset[str]:
        """Return the id types of the tables that a person with only `id_types` does not reach."""
        known_types, reached = set(id_types), set[str]()
        while additions := [
            table
            for table in self.tables
            if table.name not in reached
            and (
                any(match.id_type in known_types for match in (*table.matches, *table.emits))
                or any(join.source_table in reached for join in table.joins)
            )
        ]:
            reached.update(table.name for table in additions)
            known_types.update(item.id_type for table in additions for item in table.identities)
        return frozenset(
            match.id_type
            for table in self.tables
            if table.name not in reached
            for match in (*table.matches, *table.emits)
        )

    def list_edges(self) -> list[PlanEdge]:
        """Return the edges of the graph whose nodes are `tables`. It needs no database."""
        joins = [
            PlanEdge(join.source_table, join.source_columns, table.name, join.columns)
            for table in self.tables
            for join in table.joins
        ]
        return joins + [
            PlanEdge(source.name, (emit.column,), target.name, (match.column,), emit.id_type)
            for source in self.tables
            for emit in source.emits
            for target in self.tables
            for match in target.matches
            if match.id_type == emit.id_type and target is not source
        ]


def load_plan(path: Path, *, allow_review: bool = False) -> Plan:
    """Read the plan file at `path`. Raises PlanError, which names the file and the fault."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_PLAN_BYTES + 1)
        if len(content) > MAX_PLAN_BYTES:
            raise PlanError(f"it is larger than {MAX_PLAN_BYTES:,} bytes")
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return parse_plan(content.decode(encoding), allow_review=allow_review)
    except OSError as error:
        raise PlanError(f"the plan {path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise PlanError(f"the plan {path} is invalid: it is not UTF-8 text") from None
    except PlanError as error:
        raise PlanError(f"the plan {path} is invalid: {error}") from None


def parse_plan(text: str, *, allow_review: bool = False) -> Plan:
    """Parse TOML `text`, or raise PlanError. `allow_review` accepts a draft, for display only."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"it is not TOML: {error}") from None
    sections = document.pop("tables", None)
    if document:
        raise PlanError(f"`{next(iter(document))}` is unknown: a plan has only [tables.NAME]")
    if not isinstance(sections, dict) or not sections:
        raise PlanError("it has no [tables.NAME] section")
    tables = []
    for name, section in sections.items():
        try:
            tables.append(_parse_table(name, section, list(sections)))
        except PlanError as error:
            raise PlanError(f"[tables.{name}]: {error}") from None
    plan = Plan(tuple(tables))
    if not allow_review:
        validate_plan(plan)
    return plan


def validate_plan(plan: Plan) -> None:
    """Raise PlanError if a table of `plan` is undecided, or cannot be reached from an id."""
    if undecided := [table.name for table in plan.tables if table.action == "review"]:
        raise PlanError(
            f'action = "review" in {", ".join(undecided)}: choose delete, mask, retain or ignore'
        )
    reached = {table.name for table in plan.tables if table.matches or table.emits}
    if not reached:
        raise PlanError("no table has `match`, so no person can be found")
    while additions := {
        table.name
        for table in plan.tables
        if table.name not in reached and any(join.source_table in reached for join in table.joins)
    }:
        reached |= additions
    for table in plan.tables:
        if table.action != "ignore" and table.name not in reached:
            raise PlanError(f"[tables.{table.name}]: no `match` or `join` leads to it from an id")
        for join in table.joins:
            if join.source_table not in reached:
                raise PlanError(
                    f"[tables.{table.name}]: `join` names {join.source_table}, "
                    "which has no rows of the person"
                )


def _parse_table(name: str, section: object, table_names: list[str]) -> TablePlan:
    if not isinstance(section, dict):
        raise PlanError("it must be a section with an `action`")
    action = section.get("action")
    if action not in get_args(Action.__value__):
        is_nested = any(isinstance(value, dict) and "action" in value for value in section.values())
        hint = '. Quote a name that has a schema: [tables."sales.customer"]' if is_nested else ""
        raise PlanError(f"`action` must be delete, mask, retain or ignore{hint}")
    if unknown := sorted(section.keys() - _KEYS):
        raise PlanError(f"`{unknown[0]}` is not a key: a table takes {', '.join(sorted(_KEYS))}")
    unused_keys = _UNUSED_KEYS.get(cast("str", action), set())
    section = {key: value for key, value in section.items() if key not in unused_keys}
    reason = section.get("reason")
    if (reason is not None or action == "retain") and not (
        isinstance(reason, str) and _CODE.fullmatch(reason)
    ):
        raise PlanError("`reason` must be a code such as TAX-LAW: up to 64 of A-Z 0-9 . _ : / # -")
    joins = section.get("join", [])
    table = TablePlan(
        name,
        cast("Action", action),
        matches=_parse_matches(section, "match"),
        emits=_parse_matches(section, "emit"),
        joins=tuple(
            join
            for pairs in (joins if isinstance(joins, list) else [joins])
            for join in _parse_joins(pairs, table_names)
        ),
        set_values=_flatten_members(section.get("set", {}), "set"),
        set_null=_parse_names(section, "set_null"),
        keep=_parse_names(section, "keep"),
        reason=reason,
        detach=_parse_names(section, "detach"),
        allow_triggers=_parse_names(section, "allow_triggers"),
    )
    if action == "mask" and table.keep and not (table.set_values or table.set_null):
        return replace(table, action="retain", reason=reason or _NOTHING_TO_MASK)
    _validate_mask(table)
    return table


def _validate_mask(table: TablePlan) -> None:
    if table.action == "mask" and not (table.set_values or table.set_null):
        raise PlanError('action = "mask" needs `set` or `set_null`')
    columns = [*table.set_values, *table.set_null, *table.keep]
    for column in columns:
        if columns.count(column) > 1:
            raise PlanError(f"{column} is named more than once in `set`, `set_null` and `keep`")
    for column, value in table.set_values.items():
        if isinstance(value, list):
            raise PlanError(f"`set` of {column} must be a string, number, boolean or date")
        if isinstance(value, str) and (value.count(RANDOM) > 1 or "\0" in value):
            raise PlanError(f"`set` of {column} may have {RANDOM} once, and no NUL character")


def _flatten_members(pairs: object, key: str) -> dict[str, Any]:
    """Return `pairs` with dotted keys: TOML parses an unquoted `a.b` as a nested table."""
    if not isinstance(pairs, dict):
        raise PlanError(f"`{key}` must be a table, such as {key} = {{ column = … }}")
    flat = {}
    for name, value in pairs.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif not value:
            raise PlanError(f"`{key}` of {name} is an empty table. Write JSON as a string")
        else:
            members = _flatten_members(value, key)
            flat |= {f"{name}.{member}": leaf for member, leaf in members.items()}
    return flat


def _parse_matches(section: dict[str, Any], key: str) -> tuple[Match, ...]:
    pairs = _flatten_members(section.get(key, {}), key)
    for column, id_type in pairs.items():
        if not isinstance(id_type, str) or not _ID_TYPE.fullmatch(id_type):
            raise PlanError(
                f"`{key}` of {column} must be an id type: up to 40 lower-case letters, digits and _"
            )
    return tuple(Match(column, id_type) for column, id_type in pairs.items())


def _parse_joins(pairs: object, table_names: list[str]) -> list[Join]:
    """Pairs that name different columns of one table are one composite join."""
    pairs_by_table: dict[str, list[tuple[str, str]]] = {}
    for column, source in _flatten_members(pairs, "join").items():
        prefixes = [name for name in table_names if str(source).startswith(f"{name}.")]
        if not isinstance(source, str) or not prefixes:
            raise PlanError(f"`join` of {column} must be TABLE.COLUMN, with a table of this plan")
        table = max(prefixes, key=len)
        pairs_by_table.setdefault(table, []).append((column, source[len(table) + 1 :]))
    joins = []
    for table, table_pairs in pairs_by_table.items():
        columns, source_columns = zip(*table_pairs, strict=True)
        if len(set(source_columns)) == len(columns):
            joins.append(Join(columns, table, source_columns))
        elif len(set(source_columns)) == 1:
            joins += [Join((column,), table, source_columns[:1]) for column in columns]
        else:
            raise PlanError(f"`join` to {table} is ambiguous: write a list, join = [{{…}}, {{…}}]")
    return joins


def _parse_names(section: dict[str, Any], key: str) -> tuple[str, ...]:
    names = section.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise PlanError(f'`{key}` must be a list of names, such as {key} = ["name"]')
    return tuple(names)
