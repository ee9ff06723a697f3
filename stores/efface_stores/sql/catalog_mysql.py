"""Reading the catalogue of MySQL or MariaDB."""

from collections.abc import Collection, Sequence
from itertools import groupby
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

_USER_SCHEMA = "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_KEY_COLUMNS_SQL = f"""
    SELECT table_schema, table_name, constraint_name, referenced_table_schema,
        referenced_table_name, column_name, referenced_column_name
    FROM information_schema.key_column_usage
    WHERE table_schema {_USER_SCHEMA} AND referenced_table_name IS NOT NULL
    ORDER BY BINARY table_schema, BINARY table_name, constraint_name, ordinal_position
"""
_KEY_RULES_SQL = """
    SELECT table_name, constraint_name, delete_rule, update_rule
    FROM information_schema.referential_constraints WHERE constraint_schema = %s
"""
_TABLES_SQL = """
    SELECT table_name, table_type, engine FROM information_schema.tables
    WHERE table_schema = %s AND table_type <> 'SEQUENCE' ORDER BY table_name
"""
_COLUMNS_SQL = """
    SELECT table_name, column_name, column_type, data_type, is_nullable = 'YES',
        character_maximum_length, coalesce(generation_expression, '') <> '', collation_name,
        character_set_name
    FROM information_schema.columns WHERE table_schema = %s ORDER BY ordinal_position
"""
_INDEXES_SQL = """
    SELECT table_name, index_name, non_unique = 0, column_name FROM information_schema.statistics
    WHERE table_schema = %s ORDER BY BINARY table_name, index_name, seq_in_index
"""
_TRIGGERS_SQL = """
    SELECT event_object_table, trigger_name, event_manipulation, action_statement
    FROM information_schema.triggers WHERE event_object_schema = %s
"""
_MARIADB_CHECKS_SQL = """
    SELECT table_name, constraint_name, check_clause FROM information_schema.check_constraints
    WHERE constraint_schema = %s
"""
_MYSQL_CHECKS_SQL = """
    SELECT table_name, constraint_name, check_clause FROM information_schema.check_constraints
    JOIN information_schema.table_constraints USING (constraint_schema, constraint_name)
    WHERE constraint_schema = %s
"""
_TYPES_BY_KIND: dict[ColumnKind, str] = {
    "integer": "tinyint smallint mediumint int bigint",
    "text": "char varchar tinytext text mediumtext longtext",
    "uuid": "uuid",
    "json": "json",
    "binary": "binary varbinary tinyblob blob mediumblob longblob",
    "number": "decimal float double",
    "date": "date datetime timestamp",
    "time": "time",
}
_KINDS = {name: kind for kind, names in _TYPES_BY_KIND.items() for name in names.split()}


def read_mysql_catalog(connection: Connection, table_names: Collection[str]) -> Catalog:
    """Read the URL's database, those in `table_names`, and those that refer to one of these."""
    execute = connection.exec_driver_sql
    catalog = Catalog("mysql", execute("SELECT database()").scalar())
    key_rows = execute(_KEY_COLUMNS_SQL).all()
    schemas = {name.partition(".")[0] for name in table_names if "." in name}
    schemas.add(catalog.default_schema or "")
    schemas |= {row[0] for row in key_rows if row[3] in schemas}
    for schema in sorted(schemas):
        tables = _read_tables(connection, catalog, schema)
        rules = {(row[0], row[1]): row[2:] for row in execute(_KEY_RULES_SQL, (schema,))}
        for (key_schema, table, name, *target), rows in groupby(key_rows, lambda row: row[:5]):
            if key_schema == schema and table in tables:
                columns, referred_columns = zip(*(row[5:] for row in rows), strict=True)
                # A role without rights on the table cannot see its rules, so assume the worst.
                on_delete, on_update = rules.get((table, name), ("CASCADE", "CASCADE"))
                referred = (catalog.format_name(*target), referred_columns)
                tables[table].foreign_keys.append(
                    ForeignKey(name, tables[table].name, columns, *referred, on_delete, on_update)
                )
        catalog.tables |= {table.name: table for table in tables.values()}
    return catalog


def _read_tables(connection: Connection, catalog: Catalog, schema: str) -> dict[str, Table]:
    tables: dict[str, Table] = {}

    def read_rows(query: str) -> Sequence[Any]:
        return [row for row in connection.exec_driver_sql(query, (schema,)) if row[0] in tables]

    for name, table_type, engine in connection.exec_driver_sql(_TABLES_SQL, (schema,)):
        tables[name] = Table(
            catalog.format_name(schema, name),
            schema,
            name,
            "view" if table_type == "VIEW" else "table",
            is_transactional=engine in (None, "InnoDB", "ROCKSDB"),
            keeps_history=table_type == "SYSTEM VERSIONED",
        )
    is_mariadb = getattr(connection.dialect, "is_mariadb", False)
    for table, name, clause in read_rows(_MARIADB_CHECKS_SQL if is_mariadb else _MYSQL_CHECKS_SQL):
        tables[table].checks.append(CheckConstraint(name, clause))
    for row in read_rows(_COLUMNS_SQL):
        table, name, declared_type, type_name, is_nullable, length, is_generated = row[:7]
        kind = _KINDS.get(type_name, "other")
        if CheckConstraint(name, f"json_valid(`{name}`)") in tables[table].checks:
            kind = "json"  # MariaDB's JSON is LONGTEXT with this constraint.
        tables[table].columns[name] = Column(
            name, declared_type, kind, bool(is_nullable), length, bool(is_generated), "", *row[7:]
        )
    for (table, name, is_unique), rows in groupby(read_rows(_INDEXES_SQL), lambda row: row[:3]):
        columns = tuple(row[3] for row in rows)
        tables[table].indexes.append(Index(name, columns, bool(is_unique)))
        if name == "PRIMARY":
            tables[table].primary_key = columns
    for table, name, event, body in read_rows(_TRIGGERS_SQL):
        tables[table].triggers.append(Trigger(name, frozenset([event]), body or ""))
    return tables
