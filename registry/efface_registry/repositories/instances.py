"""Listing, adding and retiring the instances of stores."""

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.models import Instance


def list_instances(database: Database) -> list[Instance]:
    return [Instance(*row) for row in database.call_function("list_instances")]


def list_connected_stores(database: Database, tenant: Digest) -> dict[str, int | None]:
    """Return the connected stores of `tenant`, each with its references' scope number, if any."""
    query = """
        SELECT name, scope FROM efface._get_connected_stores(%s) c
        JOIN efface.instances i ON i.id = c.instance ORDER BY name
    """
    return dict(database.fetch_rows(query, tenant))


def get_slot_owners(database: Database, store: str) -> dict[int, str]:
    """Return the name of the instance of `store` that owns each slot."""
    return dict(database.call_function("get_slot_owners", store))


def add_instance(database: Database, store: str, label: str | None, actor: str | None) -> str:
    """Register an instance of `store` with no slots, and return its name."""
    return str(database.call_function_value("add_instance", store, label, actor))


def rebalance_slots(database: Database, store: str | None) -> int:
    """Start to balance the slots of `store`, or of all stores. Returns how many will move."""
    return int(database.call_function_value("rebalance_slots", store))


def drain_instance(database: Database, name: str, reason: str, actor: str | None) -> None:
    database.call_function("drain_instance", name, reason, actor)


def retire_dead_instance(database: Database, name: str, reason: str, actor: str | None) -> None:
    database.call_function("retire_dead_instance", name, reason, actor)


def declare_destroyed(database: Database, name: str, reason: str, actor: str | None) -> None:
    database.call_function("declare_disk_destroyed", name, reason, actor)
