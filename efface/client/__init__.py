"""The client for one tenant, composed of one mixin for each group of operations."""

import os
from types import TracebackType
from typing import Self

from efface.client.batch_control import BatchControlOperations
from efface.client.clocks import ClockOperations
from efface.client.connected import ConnectorOperations
from efface.client.documents import DocumentOperations
from efface.client.erasures import ErasureOperations
from efface.client.exports import ExportOperations
from efface.client.instances import InstanceOperations
from efface.client.mentions import MentionOperations
from efface.client.searching import SearchOperations
from efface.client.session import Session
from efface.client.stores import StoreOperations
from efface.client.subjects import SubjectOperations
from efface.client.tokens import TokenOperations
from efface_registry.config.settings import load_settings


class Client(
    ConnectorOperations,
    SearchOperations,
    SubjectOperations,
    MentionOperations,
    ExportOperations,
    DocumentOperations,
    BatchControlOperations,
    ClockOperations,
    TokenOperations,
    InstanceOperations,
    StoreOperations,
    ErasureOperations,
):
    """A thread-safe client for one tenant. Create one with `efface.connect`.

    Besides the errors that its docstring names, every method raises InvalidInput for an invalid
    argument, Unavailable if Postgres cannot be reached, and SetupError for a wrong key or schema
    version. In a tenant that has never held data, operations that could silently do nothing (such
    as a forget, hold, preview or export) raise InvalidInput: see `new_tenant` in `connect`.
    """

    def for_tenant(
        self, tenant: str, *, actor: str | None = None, new_tenant: bool = False
    ) -> Self:
        """Return a client for `tenant` on the same connections. Closing either closes both.

        `actor` is a code that the ledger records for the new client's operations. `new_tenant` is
        as for `connect`.
        """
        client = type(self)(self.session, tenant, actor)
        if new_tenant:
            client._register_tenant()
        return client

    def close(self) -> None:
        """Close the connections, which clients from `for_tenant` share."""
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def connect(
    home: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    *,
    new_tenant: bool = False,
) -> Client:
    """Return a client for `tenant` of a running installation. Nothing is started or created.

    `home` defaults to EFFACE_HOME, or else the user's data directory. `new_tenant` declares that
    `tenant` is spelt correctly although it has never held data, so that forgets in it are accepted.

    Raises SetupError if the settings, key or schema are wrong, and Unavailable if Postgres cannot
    be reached.
    """
    client = Client(Session(load_settings(home)), tenant)
    try:
        client.ticket()  # Report a wrong key, version or address now, not at the first forget.
        if new_tenant:
            client._register_tenant()
    except BaseException:
        client.close()
        raise
    return client
