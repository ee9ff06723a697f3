"""Reading replicas from the replica server.

The primary has already confirmed that the generation is live, and a generation never changes. So a
stale route only causes a cache miss, and the caller then reads the primary.
"""

import time

from efface_registry.db.connection_timeout import time_limit
from efface_registry.db.pool import Database
from efface_registry.digests import SLOT_SHIFT
from efface_registry.errors import EffaceError, Unavailable
from efface_registry.repositories import instances, records
from efface_stores.replica.scope_replica import build_value_query
from efface_workers.instances.store_names import SCOPE_REPLICA

_REFRESH_SECONDS = 5


class ReplicaReader:
    def __init__(self, url: str, registry: Database) -> None:
        self.server = Database(url)
        self._registry = registry
        self._owners: dict[int, str] = {}
        self._refresh_at = 0.0

    def read_ciphertext(self, scope_number: int, generation: int) -> bytes | None:
        """Return the ciphertext of `generation`, or None if the server is down or lacks it."""
        if time.monotonic() > self._refresh_at:
            self._refresh_at = time.monotonic() + _REFRESH_SECONDS
            self._owners = instances.get_slot_owners(self._registry, SCOPE_REPLICA)
        if (owner := self._owners.get(scope_number >> SLOT_SHIFT)) is None:
            return None
        try:
            with time_limit(0):
                query = build_value_query(owner)
                return records.fetch_replica_ciphertext(self.server, query, generation)
        except Unavailable:  # Back off for _REFRESH_SECONDS, so that later reads do not block.
            self._owners, self._refresh_at = {}, time.monotonic() + _REFRESH_SECONDS
            return None
        except EffaceError:  # That instance keeps its copies on another server.
            return None

    def close(self) -> None:
        self.server.close()
