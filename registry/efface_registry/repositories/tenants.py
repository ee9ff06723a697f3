"""The tenants that the registry knows."""

from efface_registry.db.pool import Database
from efface_registry.digests import Digest


def require_known_tenant(database: Database, tenant: Digest, is_tenant_named: bool) -> None:
    """Raise InvalidInput if `tenant` is probably not the one that the caller means."""
    database.call_function("check_tenant", tenant, is_tenant_named)


def is_unknown(database: Database, tenant: Digest) -> bool:
    """Return whether `tenant` is unregistered while another is registered."""
    return bool(database.call_function_value("is_tenant_unknown", tenant))


def register_tenant(database: Database, tenant: Digest) -> None:
    database.call_function("register_tenant", tenant)
