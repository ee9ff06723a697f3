"""The `sql` store: a PostgreSQL, MySQL, MariaDB or SQLite database, and its plan file."""

from dataclasses import dataclass, field
from pathlib import Path

from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import SqlDatabase, create_dialect
from efface_stores.sql.plan import Plan, load_plan


@dataclass
class SqlStore(PlanConnector):
    url: str = field(repr=False)
    """A relative SQLite path is in the directory of `plan`."""
    plan: Path
    scrub: bool | None = None
    """Whether to remove the bytes of erased rows. The default is True only for SQLite."""

    def __post_init__(self) -> None:
        self.plan = Path(self.plan)
        self.database = SqlDatabase(create_dialect(self.url, self.plan.parent))
        self._loaded: tuple[object, Plan] | None = None

    @property
    def scrubs(self) -> bool:
        return self.database.dialect.name == "sqlite" if self.scrub is None else self.scrub

    def get_plan(self) -> Plan:
        """Return the plan, which is read again when its file changes. Raises PlanError."""
        try:
            status = self.plan.stat()
        except OSError:
            return load_plan(self.plan)
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._loaded is None or self._loaded[0] != version:
            self._loaded = (version, load_plan(self.plan))
        return self._loaded[1]
