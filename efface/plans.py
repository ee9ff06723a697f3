"""Drafting and checking erasure plans. Neither needs a running Efface."""

from contextlib import closing
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Literal

from efface.messages import format_mistyped_name
from efface_registry.config.settings import Settings, load_settings
from efface_registry.errors import InvalidInput, SetupError, Unavailable
from efface_stores.protocol import StoreError
from efface_workers.instances.store_config import StoreConfig, load_store_configs


@dataclass(frozen=True)
class PlanFinding:
    """One difference between a plan and its database. It holds no personal data."""

    severity: Literal["error", "warning"]
    kind: Literal["store", "plan", "drift", "constraint", "trigger", "rights", "index"]
    """`store`: its settings are wrong, or its database cannot be reached."""
    table: str | None
    message: str
    statement: str | None = None
    """For a missing index: the SQL that creates it."""
    blocks_erasure: bool = False
    """Whether every request stays open until it is fixed."""


@dataclass(frozen=True)
class PlanCheck:
    store: str
    ok: bool
    """Whether no finding is an error."""
    findings: list[PlanFinding]


def draft_plan(url: str, *, table: str, column: str) -> str:
    """Return an erasure plan, as TOML, for the people whom `column` of `table` identifies.

    It reads the catalogue of the database at `url`, and no rows. Each table that may hold the
    person has `action = "review"`. Raises InvalidInput for a malformed `url` or an unknown `table`
    or `column`, and Unavailable if the database cannot be read.
    """
    from efface_stores.sql.drafting import draft

    if not all(isinstance(argument, str) for argument in (url, table, column)):
        raise InvalidInput("url, table and column must be strings")
    try:
        return draft.draft_plan(url, table, column)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    except StoreError as error:
        raise Unavailable(str(error)) from None


def check_plans(store: str | None = None, *, home: str | Path | None = None) -> list[PlanCheck]:
    """Compare the plan of `store`, or of each `sql` store in `home`, with its database.

    It changes nothing. A database that cannot be reached is a finding. Raises InvalidInput if the
    settings have no such store, and SetupError if they cannot be read.
    """
    settings = load_settings(home)
    return [check_store_plan(settings, config) for config in list_plan_stores(settings, store)]


def list_plan_stores(
    settings: Settings, store: str | None, tenant: str | None = None
) -> list[StoreConfig]:
    """Return `store`, or all `sql` stores, of `tenant` or of any. Raises InvalidInput for none."""
    configs = [
        config
        for config in load_store_configs(settings).values()
        if config.type == "sql" and tenant in (None, config.tenant)
    ]
    if not configs:
        owner = "This tenant" if tenant else str(settings.home / "efface.toml")
        raise InvalidInput(f'{owner} has no store with type = "sql"')
    if matches := [config for config in configs if store in (None, config.name)]:
        return matches
    names = ", ".join(config.name for config in configs)
    suffix = format_mistyped_name(store, ", not {}")
    raise InvalidInput(f"store must be one of {names}{suffix}")


def check_store_plan(settings: Settings, config: StoreConfig) -> PlanCheck:
    from efface.plan_types import check_id_types  # Slow to import.

    try:
        with closing(config.create_store()) as connector:
            results = connector.check_plan(normalised_ids=config.normalised_ids)
        results = sorted(check_id_types(settings, config) + results, key=attrgetter("severity"))
        findings = [PlanFinding(**asdict(result)) for result in results]
    except (SetupError, StoreError) as error:
        findings = [PlanFinding("error", "store", None, str(error), blocks_erasure=True)]
    return PlanCheck(config.name, all(item.severity != "error" for item in findings), findings)
