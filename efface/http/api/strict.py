"""Strict request parsing. Unknown input is rejected: it may be meant to restrict an erasure."""

import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator
from pydantic_core import PydanticCustomError

from efface.http.state import RoleRequirement
from efface_registry.errors import InvalidInput

MAX_WAIT_SECONDS = 300

Stage = Literal["fenced", "erased", "scrubbed"]
Timeout = Annotated[
    float, Field(ge=0, le=MAX_WAIT_SECONDS, description="How many seconds to wait.")
]
Code = Annotated[
    str, Field(description="A code or case reference. The ledger keeps it permanently.")
]
FAIL_FAST = FailFast()
"""Stops the validation of a list at its first invalid item, which bounds the cost of errors."""


def make_validation_error(message: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{message}", {"message": message})


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: object) -> object:
        """Reject unknown fields without echoing their names, which may be misplaced ids."""
        if isinstance(data, dict) and data.keys() - cls.model_fields.keys():
            raise make_validation_error(f"A field is not one of {', '.join(cls.model_fields)}")
        return data

    def get_sent_fields(self, *names: str) -> dict[str, Any]:
        """Return the fields present in the request, restricted to `names` if any are passed."""
        sent_names = self.model_fields_set
        return {
            name: getattr(self, name) for name in (sent_names & set(names) if names else sent_names)
        }


def make_example_config(*bodies: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": list(bodies)})


class _StrictRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        await self.state.caller.exchange.reserve_json(body)
        return json.loads(body, object_pairs_hook=_reject_duplicate_fields)


def _reject_duplicate_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise HTTPException(422, "An object in the body has the same field twice")
    return fields


class _StrictRoute(APIRoute):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Require exactly one RoleRequirement, and publish its role in the OpenAPI schema."""
        super().__init__(*arguments, **options)
        calls = (dependency.call for dependency in self.dependant.dependencies)
        [role] = (call.role for call in calls if isinstance(call, RoleRequirement))
        self.openapi_extra = {"security": [{"token": [role]}]}

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parameter_names = [parameter.alias for parameter in self.dependant.query_params]
        allowed = (
            f"only {', '.join(parameter_names)}, once each"
            if parameter_names
            else "no query parameters"
        )

        async def handle_strictly(request: Request) -> Response:
            if request.scope["query_string"]:
                query = request.query_params
                if query.keys() - parameter_names or len(query.multi_items()) > len(query):
                    raise InvalidInput(f"This call takes {allowed}")
            return await handle(_StrictRequest(request.scope, request.receive))

        return handle_strictly


def create_strict_router(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_StrictRoute,
        generate_unique_id_function=lambda route: route.name,
    )
