"""The state of the installation, as one tenant may see it."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Query
from fastapi.responses import PlainTextResponse

from efface.client.clocks import MAX_LISTED
from efface.http.api.strict import create_strict_router
from efface.http.state import Viewer
from efface_registry.models import Due
from efface_registry.repositories.status import read_tenant_status
from efface_registry.status_models import Status

router = create_strict_router("Operations")


@dataclass(frozen=True)
class DueList:
    items: list[Due]


@router.get("/status", name="status")
def get_status(caller: Viewer) -> Status:
    """The installation's watermarks and stores, with this tenant's holds, clocks and intake."""
    return read_tenant_status(caller.database, caller.tenant)


@router.get("/due", name="due")
async def list_due_requests(
    caller: Viewer, limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100
) -> DueList:
    """Requests that have a legal clock and are not erased yet, soonest first."""
    return DueList(await caller.async_client.due(limit))


@router.get("/public-key", response_class=PlainTextResponse, name="public_key")
async def get_public_key(caller: Viewer) -> str:
    """The PEM with which anyone can verify this installation's certificates."""
    return await caller.async_client.public_key()
