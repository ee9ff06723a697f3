"""The connections that clients share, and the base class of the client's mixins."""

from contextlib import suppress

from efface.client.replicas import ReplicaReader
from efface_registry.config.settings import Settings
from efface_registry.db.notifications import NotificationListener
from efface_registry.digests import Digests, get_scope_number
from efface_registry.errors import InvalidInput, Unavailable
from efface_registry.identifiers import DEFAULT_TENANT, check_code, check_key
from efface_registry.repositories import installation, ledger, tenants
from efface_registry.repositories.search import RouteCache
from efface_registry.repositories.subjects import SubjectResolver
from efface_registry.values import encode_vector
from efface_workers.rpc.client import SearchClient
from efface_workers.runtime.context import Context

DEFAULT_TIMEOUT = 60.0


class Session(Context):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.database.requires_verified = True
        self.listener = NotificationListener(self.database)
        self.searches = SearchClient(self.secret)
        self.routes = RouteCache(self.database)
        self.replicas = (
            ReplicaReader(settings.replica_url, self.database) if settings.replica_url else None
        )
        self._dimension: int | None = None

    def encode_vector(self, vector: object) -> bytes | None:
        if vector is None:
            return None
        if self._dimension is None:
            _, self._dimension = installation.get_model_and_dimension(self.database)
        try:
            return encode_vector(vector, self._dimension)
        except InvalidInput:
            self._dimension = None  # It may have been changed since it was read.
            raise

    def close(self) -> None:
        self.listener.close()
        self.searches.close()
        if self.replicas:
            self.replicas.close()
        super().close()


class ClientBase:
    def __init__(self, session: Session, tenant: str | None, actor: str | None = None) -> None:
        self.session = session
        self.tenant = DEFAULT_TENANT if tenant is None else check_key(tenant, "tenant")
        self.actor = None if actor is None else check_code(actor, "actor")
        self._is_tenant_named = tenant is not None
        self._database = session.database
        self._digests = Digests(session.secret, self.tenant)
        self._resolver = SubjectResolver(self._database, self._digests)

    def _get_scope_number(self, scope: str) -> int:
        return get_scope_number(self._digests.digest_scope(self._resolver.resolve_scope(scope)))

    def _require_known_tenant(self) -> None:
        """In the wrong tenant a hold protects nothing, and an export or preview looks empty."""
        tenants.require_known_tenant(self._database, self._digests.tenant, self._is_tenant_named)

    def _register_tenant(self) -> None:
        tenants.register_tenant(self._database, self._digests.tenant)

    def _sync_journal(self) -> None:
        """Make the journal durable up to the ledger's head, if this process can reach it."""
        with suppress(Unavailable):
            self.session.try_write_journal(ledger.get_head(self._database))


def check_timeout(timeout: object) -> float:
    """Return `timeout` in seconds, with infinity for None."""
    if timeout is None:
        return float("inf")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise InvalidInput("timeout must be a number of seconds, or None")
    return timeout
