"""Reading PostgreSQL's catalogue in a fixed number of queries, whatever the number of tables."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from efface_stores.sql.catalog import (
    Catalog,
    CheckConstraint,
    Column,
    ColumnKind,
    ForeignKey,
    Index,
    Table,
    Trigger,
)

# Any DDL adds, removes or rewrites a row of one of these catalogues.
VERSION_SQL = """
    SELECT concat_ws(' ', current_schemas(false),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_namespace),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_class WHERE oid >= 16384),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_attribute WHERE attrelid >= 16384),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_constraint WHERE oid >= 16384),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_index WHERE indrelid >= 16384),
        (SELECT (count(*), sum(xmin::text::int8)) FROM pg_rewrite WHERE oid >= 16384),
        (SELECT (count(*), sum(t.xmin::text::int8), sum(p.xmin::text::int8))
            FROM pg_trigger t LEFT JOIN pg_proc p ON p.oid = tgfoid AND NOT tgisinternal))
"""
_TABLES_SQL = """
    SELECT c.oid, nspname, relname, relkind, coalesce(pg_partition_root(c.oid)::oid, c.oid),
        relkind = 'r' AND relhassubclass
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_|^information_schema$'
        AND NOT EXISTS (SELECT FROM pg_depend
            WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
    ORDER BY nspname, relname
"""
_COLUMNS_SQL = """
    WITH RECURSIVE types (oid, base, modifier, is_required) AS (
        SELECT oid, oid, -1, false FROM pg_type WHERE typtype <> 'd'
        UNION ALL
        SELECT d.oid, base, greatest(modifier, typtypmod), is_required OR typnotnull
        FROM pg_type d JOIN types ON typbasetype = types.oid
    )
    SELECT attrelid, attnum, attname, format_type(atttypid, atttypmod), typname,
        typnamespace::regnamespace || '.' || quote_ident(typname), attnotnull OR is_required,
        greatest(atttypmod, modifier), attgenerated <> '',
        CASE collname WHEN 'default' THEN datctype::text ELSE collname::text END,
        current_setting('server_encoding')
    FROM pg_attribute JOIN types ON types.oid = atttypid JOIN pg_type t ON t.oid = base
        LEFT JOIN pg_collation c ON c.oid = attcollation
        JOIN pg_database ON datname = current_database()
    WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum
"""
_INDEXES_SQL = """
    SELECT indrelid, relname, (indkey::int2[])[0:indnkeyatts - 1], indisunique, indisprimary,
        indpred IS NOT NULL,
        CASE WHEN indpred IS NOT NULL OR indexprs IS NOT NULL THEN pg_get_indexdef(indexrelid) END
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid >= 16384 AND indisvalid ORDER BY relname
"""
_CONSTRAINTS_SQL = """
    SELECT conrelid, conname, conkey, confrelid, confkey, confdeltype, confupdtype, condeferrable,
        CASE contype WHEN 'c' THEN pg_get_constraintdef(oid) END
    FROM pg_constraint WHERE contype IN ('c', 'f') AND conparentid = 0 ORDER BY conname
"""
_TRIGGERS_SQL = """
    SELECT tgrelid, tgname, tgtype::int, (SELECT prosrc FROM pg_proc WHERE oid = tgfoid)
    FROM pg_trigger WHERE NOT tgisinternal AND tgenabled IN ('O', 'A')
    UNION ALL
    SELECT ev_class, rulename, CASE ev_type WHEN '2' THEN 16 WHEN '3' THEN 4 ELSE 8 END,
        pg_get_ruledef(oid)
    FROM pg_rewrite WHERE ev_type <> '1' AND ev_class >= 16384 AND ev_enabled IN ('O', 'A')
"""
_TABLE_KINDS: dict[str, Any] = {
    "r": "table",
    "p": "partitioned",
    "v": "view",
    "m": "materialized view",
    "f": "foreign",
}
_TYPES_BY_KIND: dict[ColumnKind, str] = {
    "integer": "int2 int4 int8",
    "text": "text varchar bpchar citext",
    "uuid": "uuid",
    "json": "json jsonb",
    "binary": "bytea",
    "boolean": "bool",
    "number": "numeric float4 float8",
    "date": "date timestamp timestamptz",
    "time": "time timetz",
}
_KINDS = {name: kind for kind, names in _TYPES_BY_KIND.items() for name in names.split()}
_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
_EVENT_BITS = {"INSERT": 4, "DELETE": 8, "UPDATE": 16}


def read_postgres_catalog(connection: Connection) -> Catalog:
    execute = connection.exec_driver_sql
    catalog = Catalog("postgresql", execute("SELECT current_schema()").scalar())
    table_rows = execute(_TABLES_SQL).all()
    tables = {
        oid: Table(catalog.format_name(schema, name), schema, name, _TABLE_KINDS[kind])
        for oid, schema, name, kind, _, _ in table_rows
    }
    catalog.tables = {table.name: table for table in tables.values()}
    roots = {row[0]: tables.get(row[4], tables[row[0]]) for row in table_rows}
    for oid, root in roots.items():
        tables[oid].partition_of = None if root is tables[oid] else root.name
    column_names = _read_columns(connection, tables)

    # A unique index of a parent table does not cover the rows of the tables that inherit from it.
    inherited_oids = {row[0] for row in table_rows if row[5]}
    for oid, name, numbers, is_unique, is_primary, is_partial, sql in execute(_INDEXES_SQL):
        if oid in tables:
            names = tuple(column_names.get((oid, number)) for number in numbers)
            is_key = is_unique and oid not in inherited_oids
            tables[oid].indexes.append(Index(name, names, is_key, is_partial, sql or ""))
            if is_primary and is_key:
                tables[oid].primary_key = tuple(filter(None, names))

    for oid, name, numbers, target, target_numbers, *rules, check in execute(_CONSTRAINTS_SQL):
        if oid in tables and check:
            tables[oid].checks.append(CheckConstraint(name, check))
        elif oid in tables and target in tables:
            key = ForeignKey(
                name,
                roots[oid].name,
                tuple(column_names[oid, number] for number in numbers),
                roots[target].name,
                tuple(column_names[target, number] for number in target_numbers),
                _ACTIONS[rules[0]],
                _ACTIONS[rules[1]],
                rules[2],
            )
            if all(replace(other, name=name) != key for other in roots[oid].foreign_keys):
                roots[oid].foreign_keys.append(key)

    for oid, name, bits, definition in execute(_TRIGGERS_SQL):
        events = frozenset(event for event, bit in _EVENT_BITS.items() if bits & bit)
        for table in (tables[oid], roots[oid]) if oid in tables else ():
            if all((other.name, other.events) != (name, events) for other in table.triggers):
                table.triggers.append(Trigger(name, events, definition))
    return catalog


def _read_columns(connection: Connection, tables: dict[int, Table]) -> dict[tuple[int, int], str]:
    """Add the columns to `tables`, and return their names by table oid and column number."""
    names = {}
    for row in connection.exec_driver_sql(_COLUMNS_SQL):
        oid, number, name, declared_type, type_name, base_type, is_required, modifier = row[:8]
        if oid in tables:
            kind = _KINDS.get(type_name, "other")
            max_length = modifier - 4 if kind == "text" and modifier > 0 else None
            tables[oid].columns[name] = Column(
                name, declared_type, kind, not is_required, max_length, row[8], base_type, *row[9:]
            )
            names[oid, number] = name
    return names
