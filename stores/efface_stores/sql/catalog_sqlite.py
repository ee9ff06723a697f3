"""Reading SQLite's catalogue."""

import re
from itertools import groupby

from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError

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

_TABLES_SQL = """
    SELECT list.name, list.type, sql FROM pragma_table_list list JOIN sqlite_master USING (name)
    WHERE schema = 'main' AND list.type <> 'shadow' AND list.name NOT GLOB 'sqlite_*'
        AND sqlite_master.type <> 'trigger'
    ORDER BY list.name
"""
_COLUMNS_SQL = """
    SELECT name, type, "notnull", pk, hidden FROM pragma_table_xinfo(:name) WHERE hidden <> 1
"""
_INDEXES_SQL = """
    SELECT list.name, "unique", partial, (SELECT sql FROM sqlite_master WHERE name = list.name),
        info.name
    FROM pragma_index_list(:name) list, pragma_index_info(list.name) info ORDER BY seq, seqno
"""
_KEYS_SQL = """
    SELECT id, "table", on_delete, on_update, "from", "to" FROM pragma_foreign_key_list(:name)
    ORDER BY id, seq
"""
_TRIGGERS_SQL = "SELECT tbl_name, name, sql FROM sqlite_master WHERE type = 'trigger'"
_KINDS_BY_PATTERN: dict[str, ColumnKind] = {
    "INT": "integer",
    "CHAR|CLOB|TEXT": "text",
    "BLOB": "binary",
    "JSON": "json",
    "BOOL": "boolean",
    "DATE|TIMESTAMP": "date",
    "TIME": "time",
    "REAL|FLOA|DOUB|NUMERIC|DECIMAL": "number",
}
_TOKEN = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^]]*]|--.*|/\*(?s:.*?)\*/|\w+|\S"""
)


def read_sqlite_catalog(connection: Connection) -> Catalog:
    execute = connection.exec_driver_sql
    catalog = Catalog("sqlite", "main")
    for name, table_type, sql in execute(_TABLES_SQL).all():
        table = Table(name, "main", name, "view" if table_type == "view" else "table")
        catalog.tables[name] = table
        try:
            _read_columns(connection, table, sql)
        except OperationalError:  # A virtual table whose module is not loaded, or a broken view.
            continue
        table.checks = _parse_checks(name, sql)
        for (index, is_unique, is_partial, definition), rows in groupby(
            execute(_INDEXES_SQL, {"name": name}), lambda row: row[:4]
        ):
            columns = tuple(row[4] for row in rows)
            table.indexes.append(
                Index(index, columns, bool(is_unique), bool(is_partial), definition or "")
            )
    # A reference may spell a name in another case than its declaration.
    tables = {name.lower(): table for name, table in catalog.tables.items()}
    for table in catalog.tables.values():
        _read_foreign_keys(connection, table, tables)
    for table_name, name, sql in execute(_TRIGGERS_SQL):
        words = (token.upper() for token in _TOKEN.findall(sql))
        event = next(word for word in words if word in ("INSERT", "UPDATE", "DELETE"))
        if table_name.lower() in tables:
            tables[table_name.lower()].triggers.append(Trigger(name, frozenset([event]), sql))
    return catalog


def _read_columns(connection: Connection, table: Table, sql: str) -> None:
    rows = connection.exec_driver_sql(_COLUMNS_SQL, {"name": table.name}).all()
    table.primary_key = tuple(row[0] for row in sorted(rows, key=lambda row: row[3]) if row[3])
    for name, declared_type, is_required, _, hidden in rows:
        upper_type = declared_type.upper()
        kinds = (kind for regex, kind in _KINDS_BY_PATTERN.items() if re.search(regex, upper_type))
        kind: ColumnKind = next(kinds, "other")
        length = re.search(r"\((\d+)\)", declared_type) if kind == "text" else None
        is_rowid = table.primary_key == (name,) and upper_type == "INTEGER"
        table.columns[name] = Column(
            name,
            declared_type,
            kind,
            is_nullable=not (is_required or is_rowid),
            max_length=int(length[1]) if length else None,
            is_generated=bool(hidden),
            reuses_values=is_rowid and not re.search("AUTOINCREMENT|WITHOUT ROWID", sql.upper()),
        )
        if is_rowid:
            table.indexes.append(Index("rowid", (name,), is_unique=True))


def _read_foreign_keys(connection: Connection, table: Table, tables: dict[str, Table]) -> None:
    key_rows = connection.exec_driver_sql(_KEYS_SQL, {"name": table.name})
    for (_, target_name, on_delete, on_update), rows in groupby(key_rows, lambda row: row[:4]):
        if (target := tables.get(target_name.lower())) is None:
            continue
        columns, spellings = zip(*(row[4:] for row in rows), strict=True)
        names = {name.lower(): name for name in target.columns}
        referred = tuple(names.get(name.lower(), name) for name in spellings if name is not None)
        referred = referred or target.primary_key
        if len(referred) != len(columns) or not target.columns.keys() >= set(referred):
            continue  # SQLite accepts such a declaration, and refuses the statements that need it.
        table.foreign_keys.append(
            ForeignKey(
                f"{table.name}_{'_'.join(columns)}_fkey",  # SQLite does not report the name.
                table.name,
                columns,
                target.name,
                referred,
                on_delete,
                on_update,
                is_deferrable=True,
            )
        )


def _parse_checks(table_name: str, sql: str) -> list[CheckConstraint]:
    checks: list[CheckConstraint] = []
    tokens = list(_TOKEN.finditer(sql))
    for start, token in enumerate(tokens):
        if token[0].upper() != "CHECK":
            continue
        depth = 0
        for end in tokens[start + 1 :]:
            depth += {"(": 1, ")": -1}.get(end[0], 0)
            if depth == 0:
                is_named = tokens[start - 2][0].upper() == "CONSTRAINT"
                name = tokens[start - 1][0].strip('"`[]') if is_named else f"{table_name}_check"
                checks.append(CheckConstraint(name, sql[token.start() : end.end()]))
                break
    return checks
