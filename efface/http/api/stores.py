"""Routes for a whole connected store: its state, reapplying forgets, and its external copies."""

import time
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from pydantic import Field

from efface.http.api.erasures import Waiting
from efface.http.api.strict import Body, Code, create_strict_router, make_example_config
from efface.http.state import Admin
from efface.plans import PlanCheck
from efface_registry.errors import CascadeIncomplete
from efface_registry.store_models import ConnectedStore, ReapplyPreview, ReapplyResult

router = create_strict_router("Connected stores")

_SHOP = {"store": "shop"}


class StoreName(Body):
    model_config = make_example_config(_SHOP)

    store: Code


class PlanSelection(Body):
    model_config = make_example_config(_SHOP)

    store: Code | None = Field(None, description="Default: each of this tenant's `sql` stores.")


class Reapplication(Waiting, StoreName):
    model_config = make_example_config(_SHOP | {"max_people": 12, "case": "RESTORE-7"})

    max_people: int = Field(ge=0, description="The preview's count. If there are more: 409.")
    include_unverified: bool = Field(False, description="Also erase the preview's `unverified`.")
    case: Code | None = None


class Removal(StoreName):
    model_config = make_example_config(_SHOP | {"reason": "ARCHIVE-WIPED"})

    reason: Code
    copy_id: int | None = Field(None, description="One copy's `id`. Default: all of the store's.")


@dataclass(frozen=True)
class StoreList:
    items: list[ConnectedStore]


@dataclass(frozen=True)
class PlanCheckList:
    ok: bool
    stores: list[PlanCheck]


@dataclass(frozen=True)
class LedgerPosition:
    position: int


_INCOMPLETE_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"model": ReapplyResult, "description": "A request is not at the awaited status yet."}
}


@router.get("/stores")
async def list_connected_stores(caller: Admin) -> StoreList:
    """This tenant's connected stores, each with a new check, its method and its last audit."""
    return StoreList(await caller.async_client.list_connected_stores())


@router.post("/stores/check-plans")
async def check_plans(caller: Admin, body: PlanSelection) -> PlanCheckList:
    """Compare erasure plans with their databases. `ok` is false if any finding is an error."""
    checks = await caller.async_client.check_plans(body.store)
    return PlanCheckList(all(check.ok for check in checks), checks)


@router.post("/stores/reapply/preview")
async def preview_reapply(caller: Admin, body: StoreName) -> ReapplyPreview:
    """Count the forgotten people whom a connected store holds."""
    return await caller.async_client.preview_reapply(body.store)


@router.post("/stores/reapply", responses=_INCOMPLETE_RESPONSES)
async def reapply_forgets(caller: Admin, body: Reapplication, response: Response) -> ReapplyResult:
    """Erase the forgotten people whom a connected store holds. A retry erases nobody twice."""
    client = caller.async_client
    result = await client.reapply(
        body.store,
        include_unverified=body.include_unverified,
        max_people=body.max_people,
        case=body.case,
        wait="fenced",
    )
    deadline = time.monotonic() + body.timeout
    try:
        for request_id in result.requests:
            await client.receipt(request_id, body.wait, timeout=max(0, deadline - time.monotonic()))
    except CascadeIncomplete:
        response.status_code = 202
    return result


@router.post("/stores/confirm-removal")
async def confirm_removal(caller: Admin, body: Removal) -> LedgerPosition:
    """Declare that a store's external copies, such as a WAL archive, hold no forgotten data."""
    await caller.service.run_bulk(caller.client._require_connected_store, body.store)
    return LedgerPosition(
        await caller.async_client.confirm_removal(
            body.store, reason=body.reason, copy_id=body.copy_id
        )
    )
