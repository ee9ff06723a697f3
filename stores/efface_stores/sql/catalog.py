"""A database's schema, in the same form for every dialect."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

type ColumnKind = Literal[
    "integer", "text", "uuid", "json", "binary", "boolean", "number", "date", "time", "other"
]
"""`date` includes timestamps."""


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """The declared type, as SQL."""
    kind: ColumnKind
    is_nullable: bool = True
    max_length: int | None = None
    is_generated: bool = False
    base_type: str = ""
    """PostgreSQL: the qualified type, without its domain and modifiers."""
    collation: str | None = None
    encoding: str | None = None
    """The server's name for the character set."""
    reuses_values: bool = False
    """Whether a new row can get a deleted row's value, as with SQLite's rowid."""


@dataclass(frozen=True)
class ForeignKey:
    name: str
    table: str
    columns: tuple[str, ...]
    referred_table: str
    referred_columns: tuple[str, ...]
    on_delete: str = "NO ACTION"
    """NO ACTION, RESTRICT, CASCADE, SET NULL or SET DEFAULT."""
    on_update: str = "NO ACTION"
    is_deferrable: bool = False


@dataclass(frozen=True)
class Index:
    """An index, which may be that of a primary key or of a unique constraint."""

    name: str
    columns: tuple[str | None, ...]
    """None stands for an expression."""
    is_unique: bool = False
    is_partial: bool = False
    definition: str = ""
    """Its SQL, where it has an expression or a predicate."""


@dataclass(frozen=True)
class CheckConstraint:
    name: str
    definition: str


@dataclass(frozen=True)
class Trigger:
    """A trigger or a PostgreSQL rule."""

    name: str
    events: frozenset[str]
    """Of INSERT, UPDATE and DELETE."""
    definition: str = ""


@dataclass
class Table:
    name: str
    """As a plan names it: `schema.table` outside the default schema."""
    schema: str | None
    local_name: str
    kind: Literal["table", "partitioned", "view", "materialized view", "foreign"] = "table"
    partition_of: str | None = None
    """The root table, which also lists the foreign keys and triggers of this partition."""
    is_transactional: bool = True
    keeps_history: bool = False
    """Whether the server keeps old versions of its rows: MariaDB's system versioning."""
    columns: dict[str, Column] = field(default_factory=dict)
    primary_key: tuple[str, ...] = ()
    indexes: list[Index] = field(default_factory=list)
    checks: list[CheckConstraint] = field(default_factory=list)
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    triggers: list[Trigger] = field(default_factory=list)

    @property
    def needs_decision(self) -> bool:
        """Whether a complete plan must list it. Views and partitions have no rows of their own."""
        return self.kind != "view" and self.partition_of is None

    def is_unique(self, columns: Iterable[str]) -> bool:
        """Return whether at most one row can have given non-NULL values in `columns`."""
        names = set(columns)
        return bool(self.primary_key and names.issuperset(self.primary_key)) or any(
            index.is_unique and not index.is_partial and names.issuperset(index.columns)
            for index in self.indexes
        )


@dataclass
class Catalog:
    dialect: str
    """`postgresql`, `mysql` (also for MariaDB) or `sqlite`."""
    default_schema: str | None
    tables: dict[str, Table] = field(default_factory=dict)

    def format_name(self, schema: str | None, local_name: str) -> str:
        return local_name if schema == self.default_schema else f"{schema}.{local_name}"

    def find_table(self, name: str) -> Table | None:
        """Return the table `name`, which may be qualified with the default schema."""
        return self.tables.get(name) or self.tables.get(
            name.removeprefix(f"{self.default_schema}.")
        )

    def list_references(self, table: Table) -> list[ForeignKey]:
        """Return the foreign keys that refer to `table`."""
        return [
            key
            for other in self.tables.values()
            for key in other.foreign_keys
            if key.referred_table == (table.partition_of or table.name)
        ]
