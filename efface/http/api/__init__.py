"""The JSON API under /v1, and its OpenAPI schema."""

from typing import Any

from fastapi import FastAPI

from efface.http.api import (
    batches,
    documents,
    erasures,
    memories,
    mentions,
    people,
    references,
    status,
    stores,
)
from efface.http.api.examples import RESPONSE_EXAMPLES
from efface.http.authentication import PROBE_PATHS
from efface.http.problems import MEDIA_TYPE, Problem

DESCRIPTION = """\
Scoped memory in which forgetting is complete, permanent, physical and provable.

Each token is bound to a tenant and a role. An operation's `security` names the role that it needs:
every role includes `viewer`, and `admin` includes all. Identifiers travel in bodies, never in URLs.
Unknown fields and query parameters are refused.
"""


def register_routes(app: FastAPI) -> None:
    modules = memories, references, erasures, batches, documents, people, mentions, stores, status
    for module in modules:
        app.include_router(module.router)
    generate_schema = app.openapi

    def get_schema() -> dict[str, Any]:
        return app.openapi_schema or _complete_schema(generate_schema())

    app.openapi = get_schema  # type: ignore[method-assign]


def _complete_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Add the security scheme and error responses of the middleware, which FastAPI omits."""
    components = schema["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    components["schemas"]["Problem"] = Problem.model_json_schema()
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for name, example in RESPONSE_EXAMPLES.items():
        components["schemas"][name]["examples"] = [example]
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation.setdefault("security", [] if path in PROBE_PATHS else [{"token": ["viewer"]}])
            operation["responses"].pop("422", None)
            operation["responses"] |= {
                "4XX": {"description": "The call was refused.", "content": content},
                "503": {"description": "A server or worker did not respond.", "content": content},
            }
    return schema
