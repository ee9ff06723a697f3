"""Comparing the id types of a plan with those of its tenant's other stores."""

from contextlib import closing, suppress
from difflib import get_close_matches

from efface_registry.config.settings import Settings
from efface_registry.errors import SetupError
from efface_registry.id_types import ANY_TYPE, UNDEFINED_TYPE, IdTypes, StoreTypes, get_named_types
from efface_stores.protocol import StoreError
from efface_stores.sql.checks import Finding
from efface_stores.sql.plan import load_plan
from efface_workers.instances.store_config import StoreConfig, load_store_configs

_MIN_SIMILARITY = 0.8


def check_id_types(settings: Settings, config: StoreConfig) -> list[Finding]:
    """Return a finding for each id type that seems mistyped in the plan of `config`."""
    if config.type != "sql":
        return []
    stores = {
        name: _read_types(other)
        for name, other in load_store_configs(settings).items()
        if other.by == "subject" and other.tenant == config.tenant
    }
    if config.name not in stores:
        return []
    undefined_types = IdTypes(settings.subject_id_type, stores).find_undefined_types(config.name)
    findings = [
        Finding("error", "plan", None, UNDEFINED_TYPE.format(id_type), blocks_erasure=True)
        for id_type in sorted(undefined_types)
    ]
    used_types = {settings.subject_id_type or ANY_TYPE}.union(
        *(types.matched for types in stores.values())
    )
    emitted_types = set[str]().union(*(types.emitted for types in stores.values()))
    missing_types = sorted(get_named_types(used_types - emitted_types - undefined_types))
    unused_types = get_named_types(stores[config.name].emitted - used_types)
    for id_type in sorted(unused_types) if missing_types else ():
        similar_types = get_close_matches(id_type, missing_types, 1, _MIN_SIMILARITY)
        message = (
            f"its plan emits the id type {id_type}, which nothing uses, and no plan emits "
            f"{' or '.join(similar_types or missing_types)}. If they are the same, correct `emit`"
        )
        findings.append(Finding("error" if similar_types else "warning", "plan", None, message))
    return findings


def _read_types(config: StoreConfig) -> StoreTypes:
    """Return the types of `config`, without its secrets if possible. For a plan, `matched` has
    only the types in `match`."""
    with suppress(SetupError, StoreError):
        if plan_path := config.get_plan_path():
            plan = load_plan(plan_path)
            matched = frozenset(match.id_type for table in plan.tables for match in table.matches)
            return StoreTypes(matched, plan.emitted_types)
        if not config.id_type:
            with closing(config.create_store()) as connector:
                return config.get_types(connector)
    return StoreTypes(frozenset({config.id_type or ANY_TYPE}))
