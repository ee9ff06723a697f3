"""The text of a drafted plan."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from difflib import get_close_matches

from efface_stores.sql import names
from efface_stores.sql.catalog import Catalog, Table
from efface_stores.sql.database import Session, SqlDatabase, create_dialect
from efface_stores.sql.drafting import notes
from efface_stores.sql.drafting.masks import MaskSuggestion, suggest_masks
from efface_stores.sql.drafting.toml_text import format_comment, format_entry, format_key
from efface_stores.sql.drafting.traversal import Route, Traversal
from efface_stores.sql.references import ID_KINDS

_MAX_LISTED_NAMES = 20


def draft_plan(url: str, table_name: str, column_name: str) -> str:
    """Return a plan, as TOML, for the people whom `column_name` of `table_name` identifies.

    Raises ValueError for a bad argument, and StoreError if the database cannot be read.
    """
    with (
        closing(SqlDatabase(create_dialect(url))) as database,
        database.open_session([table_name]) as session,
    ):
        root = _find_root(session.catalog, table_name)
        traversal = Traversal(
            session.catalog, root, _find_column(session.catalog, root, column_name)
        )
        sections = [_format_route(session, traversal, route) for route in traversal.routes.values()]
        ignored_sections = [
            _format_section(
                table,
                notes.iter_ignored_notes(traversal, table),
                {"action": "ignore", "detach": _list_detached_columns(traversal, table)},
            )
            for name, table in session.catalog.tables.items()
            if table.needs_decision and name not in traversal.routes
        ]
    if ignored_sections:
        sections += [notes.IGNORED_HEADER, *ignored_sections]
    return "\n\n".join([notes.HEADER, *sections]) + "\n"


def _find_name(name: str, choices: Collection[str], parameter: str, container: str) -> str:
    """Return the choice that `name` spells. The error omits a `name` that may be a URL."""
    matches = [choice for choice in choices if choice.lower() == name.lower()]
    if name in choices or len(matches) == 1:
        return name if name in choices else matches[0]
    similar = [choice for choice in choices if choice.lower().endswith(f".{name.lower()}")]
    if similar := matches or similar or get_close_matches(name, choices):
        hint = f"Did you mean {' or '.join(similar)}?"
    else:
        suffix = ", …" * (len(choices) > _MAX_LISTED_NAMES)
        hint = f"It has {', '.join(list(choices)[:_MAX_LISTED_NAMES]) or 'none'}{suffix}"
    label = f" {name}" if re.fullmatch(r"[\w.$ -]{1,130}", name) else ""
    raise ValueError(f"`{parameter}`{label} is not a {parameter} of {container}. {hint}")


def _find_root(catalog: Catalog, name: str) -> Table:
    table = catalog.find_table(name)
    table = table or catalog.tables[_find_name(name, catalog.tables, "table", "the database")]
    if table.kind in ("view", "materialized view"):
        raise ValueError(f"{table.name} is a {table.kind}. Name the table that holds its rows")
    return catalog.tables[table.partition_of or table.name]


def _find_column(catalog: Catalog, table: Table, name: str) -> str:
    column = table.columns[_find_name(name, table.columns, "column", table.name)]
    is_untyped = catalog.dialect == "sqlite" and column.kind == "other"
    is_binary_uuid = column.kind == "binary" and column.max_length == 16
    if column.kind not in ID_KINDS and not is_untyped and not is_binary_uuid:
        raise ValueError(
            f"{table.name}.{column.name} is of type {column.type}: "
            "`column` must be text, an integer or a uuid"
        )
    return column.name


def _format_route(session: Session, traversal: Traversal, route: Route) -> str:
    table = route.table
    joins = [(item.columns, item.parent, item.parent_columns) for item in route.owners]
    joins += [(item.parent_columns, item.child, item.columns) for item in route.referrers]
    join_entries = [
        {name: f"{source.name}.{other}" for name, other in zip(columns, others, strict=True)}
        for columns, source, others in joins
    ]
    masks = _suggest_route_masks(session, traversal, route)
    entries = {
        "action": "review",
        "match": route.matches,
        "emit": route.emits,
        "join": join_entries[0] if len(join_entries) == 1 else join_entries,
        "set": {name: value for name, value in masks.values.items() if value is not None},
        "set_null": [name for name, value in masks.values.items() if value is None],
        "keep": masks.kept_columns,
        "detach": _list_detached_columns(traversal, table),
    }
    return _format_section(table, notes.iter_route_notes(traversal, route, masks), entries)


def _suggest_route_masks(session: Session, traversal: Traversal, route: Route) -> MaskSuggestion:
    table = route.table
    id_columns = {
        name
        for name in route.matches
        if table.columns[name].kind == "text" and (name,) != table.primary_key
    }
    referred_columns = [
        name for item in traversal.incoming[table.name] for name in item.parent_columns
    ]
    # A natural key, such as an address, is personal although other rows refer to it.
    key_columns = {
        name
        for name in (*table.primary_key, *referred_columns)
        if not (table.columns[name].kind == "text" and names.is_personal(table.columns[name]))
    } - id_columns
    key_columns |= {
        name
        for reference in traversal.outgoing[table.name]
        for name in reference.columns
        if reference.key or not names.is_email(table.columns[name])
    }
    return suggest_masks(session, table, key_columns, id_columns)


def _list_detached_columns(traversal: Traversal, table: Table) -> list[str]:
    """Return the foreign keys of `table` that would otherwise stop the deletion of their parent."""
    columns = []
    for reference in traversal.outgoing[table.name]:
        route = traversal.routes.get(reference.parent.name)
        # Any other reference to a row that can be shared keeps that row.
        if reference.key and route and (not route.referrers or reference in route.referrers):
            columns += reference.nullable_columns[-1:]
    return list(dict.fromkeys(columns))


def _format_section(table: Table, sentences: Iterable[str], entries: Mapping[str, object]) -> str:
    lines = [*format_comment(" ".join(sentences)), f"[tables.{format_key(table.name)}]"]
    lines += [line for key, value in entries.items() if value for line in format_entry(key, value)]
    return "\n".join(lines)
