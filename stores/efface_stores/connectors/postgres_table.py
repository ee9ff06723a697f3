"""A table in the application's Postgres, as an erasure plan of that one table."""

from dataclasses import dataclass, field, replace

from sqlalchemy import func, select

from efface_stores.people import ANY_TYPE
from efface_stores.protocol import StoreError
from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import Session, SqlDatabase
from efface_stores.sql.dialect_postgres import PostgresDialect
from efface_stores.sql.plan import Match, Plan, TablePlan


@dataclass
class PostgresTable(PlanConnector):
    url: str = field(repr=False)
    table: str
    column: str
    schema: str | None = None
    set_null: list[str] | None = None
    scrub: bool = False
    id_type: str | None = None
    detach: list[str] = field(default_factory=list)
    allow_triggers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.set_null == []:
            raise ValueError("`set_null` is empty: name columns, or leave it out to delete rows")
        self.database = SqlDatabase(PostgresDialect(self.url))

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def get_plan(self) -> Plan:
        table = TablePlan(
            f"{self.schema}.{self.table}" if self.schema else self.table,
            "mask" if self.set_null else "delete",
            matches=(Match(self.column, self.id_type or ANY_TYPE),),
            set_null=tuple(self.set_null or ()),
            detach=tuple(self.detach),
            allow_triggers=tuple(self.allow_triggers),
        )
        return Plan((table,), is_complete=False)

    def adapt_plan(self, session: Session) -> Plan:
        """Without `schema`, the table may be anywhere on the search path."""
        plan, catalog = self.get_plan(), session.catalog
        if self.schema or self.table in catalog.tables:
            return plan
        [(schemas,)] = session.read_rows(select(func.current_schemas(False)))
        names = [catalog.format_name(schema, self.table) for schema in schemas]
        name = next((name for name in names if name in catalog.tables), self.table)
        return replace(plan, tables=(replace(plan.tables[0], name=name),))

    def has_integer_ids(self) -> bool:
        with self._open_graph({"": self}, is_strict=False) as (_, graph):
            return any(
                item.field.kind == "integer" for node in graph.nodes for item in node.lookups
            )

    def check(self) -> None:
        super().check()
        if self.scrub:
            with self.database.open_session() as session:
                table = session.catalog.find_table(self.adapt_plan(session).tables[0].name)
            if table and table.kind != "table":
                raise StoreError(
                    "only a plain table can be scrubbed, not a view or a partitioned one. "
                    "A store of type `sql` scrubs partitions"
                )
