"""Removing records without a fence, and changing when they expire."""

import json
from collections.abc import Mapping

from efface_registry.db.pool import Database
from efface_registry.digests import Digest


def delete_key(database: Database, tenant: Digest, key: Digest) -> bool:
    """Retire the live record of `key`, and return whether there was one."""
    return bool(database.call_function_value("delete_key", tenant, key))


def delete_scope(database: Database, tenant: Digest, scope_number: int) -> int:
    """Retire the live records of a scope, and return their count."""
    return int(database.call_function_value("delete_scope", tenant, scope_number))


def untrack_references(database: Database, tenant: Digest, keys: list[Digest]) -> int:
    """Retire the references with the digests `keys`, and return how many were tracked."""
    return int(database.call_function_value("untrack_references", tenant, keys))


def set_scope_ttl(
    database: Database,
    tenant: Digest,
    scope: Digest,
    setting: Mapping[str, float | None],
    actor: str | None,
) -> int:
    """Store `setting`, which has `seconds` or is empty, and return its ledger position."""
    return int(database.call_function_value("set_ttl", tenant, scope, json.dumps(setting), actor))


def extend_ttls(database: Database, tenant: Digest, ttls: Mapping[int, float]) -> None:
    """Make each live generation in `ttls` expire after its number of seconds from now."""
    if ttls:
        database.call_function("extend_expiry", tenant, [*ttls], [*ttls.values()])
