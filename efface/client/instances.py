"""The instances of each store, and their slots. These operations apply to all tenants."""

import re
import time
from contextlib import suppress

from efface.client.session import DEFAULT_TIMEOUT, ClientBase, check_timeout
from efface_registry.db.connection_timeout import time_limit
from efface_registry.errors import InvalidInput, Unavailable
from efface_registry.identifiers import check_code
from efface_registry.models import Instance
from efface_registry.repositories import instances, server
from efface_stores.replica.scope_replica import get_schema_name
from efface_workers.instances.local_instances import LABEL
from efface_workers.instances.store_names import BUILT_IN_ROLES, SCOPE_REPLICA


class InstanceOperations(ClientBase):
    def instances(self) -> list[Instance]:
        """Return every instance of every store, including retired ones."""
        return instances.list_instances(self._database)

    def add_instance(self, store: str, *, label: str | None = None) -> str:
        """Register an instance of the built-in `store`, with no slots. Returns its name.

        The name is STORE-LABEL, where `label` is up to 24 lower-case letters and digits. Every
        later forget waits for this instance, so start `efface worker NAME` promptly.
        """
        if label is not None and not (isinstance(label, str) and re.fullmatch(LABEL, label)):
            raise InvalidInput("label must be up to 24 small letters and digits")
        name = instances.add_instance(self._database, _check_store(store), label, self.actor)
        self._sync_journal()
        return name

    def rebalance(self, store: str | None = None) -> int:
        """Start to balance the slots of `store`, or of all stores. Returns how many will move."""
        return instances.rebalance_slots(
            self._database, None if store is None else _check_store(store)
        )

    def drain_instance(self, name: str, *, reason: str) -> None:
        """Start to move the slots off the running instance `name`.

        It retires once its files are scrubbed. `reason` is a code for the ledger.
        """
        instances.drain_instance(
            self._database, check_code(name, "name"), check_code(reason), self.actor
        )
        self._sync_journal()

    def retire_dead_instance(self, name: str, *, reason: str) -> None:
        """Stop waiting for the lost instance `name`, and rebuild its slots on the others.

        `reason` is a code for the ledger. Forgets of data that its disk may hold stay `erased`,
        with residue, until `declare_destroyed`.
        """
        instances.retire_dead_instance(
            self._database, check_code(name, "name"), check_code(reason), self.actor
        )
        self._sync_journal()

    def declare_destroyed(self, name: str, *, reason: str) -> None:
        """Record that the disk of the lost instance `name` has been destroyed or wiped.

        `reason` is a code for the ledger. Raises InvalidInput if it is a replica instance whose
        schema still exists.
        """
        if any(
            instance.name == name and _has_lost_replicas(instance) for instance in self.instances()
        ):
            self._require_schema_dropped(get_schema_name(name))
        instances.declare_destroyed(
            self._database, check_code(name, "name"), check_code(reason), self.actor
        )
        self._sync_journal()

    def _require_schema_dropped(self, schema: str) -> None:
        """A replica instance stores its data in Postgres, which may have outlived its host."""
        replicas = self.session.replicas
        for database in (self._database, *([replicas.server] if replicas else [])):
            with suppress(Unavailable):  # That server may be what was destroyed.
                if server.has_schema(database, schema):
                    raise InvalidInput(
                        f"Its copies are still in Postgres: first DROP SCHEMA {schema} CASCADE"
                    )

    def await_moves(self, timeout: float | None = DEFAULT_TIMEOUT) -> bool:
        """Wait until no slot is moving and no instance is draining.

        Returns True then, or False after `timeout` seconds.
        """
        seconds = check_timeout(timeout)
        deadline = time.monotonic() + seconds
        with time_limit(seconds):
            while True:
                with suppress(Unavailable):
                    if not any(instance.moving for instance in self.instances()):
                        return True
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.1)


def _has_lost_replicas(instance: Instance) -> bool:
    return (instance.store, instance.state) == (SCOPE_REPLICA, "lost")


def _check_store(store: str) -> str:
    if not isinstance(store, str) or store not in BUILT_IN_ROLES:
        raise InvalidInput(f"store must be one of {', '.join(BUILT_IN_ROLES)}")
    return store
