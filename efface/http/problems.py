"""Errors as RFC 9457 problem details, which never echo the caller's input."""

import logging
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from efface_registry import errors

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[errors.EffaceError], int] = {
    errors.InvalidInput: 422,
    errors.MemoryNotFound: 404,
    errors.MemoryForgotten: 410,
    errors.WriteConflict: 409,
    errors.CascadeIncomplete: 409,
    errors.BatchIncomplete: 409,
    errors.Unavailable: 503,
    errors.SetupError: 503,
}
_MAX_VALIDATION_ERRORS = 5

log = logging.getLogger("efface.service")


class Problem(BaseModel):
    status: int = Field(examples=[410])
    title: str = Field(examples=["Gone"])
    error: str = Field(description="The name of the error.", examples=["MemoryForgotten"])
    detail: str = Field(examples=[errors.MemoryForgotten.__doc__])
    retryable: bool = Field(description="Whether trying again can succeed.", examples=[False])

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.retryable and self.status in (429, 503) else {}

    def to_response(self) -> Response:
        return Response(self.model_dump_json(), self.status, self.headers, MEDIA_TYPE)


def is_expected(error: Exception) -> bool:
    """Whether `error` has a status other than 500."""
    return isinstance(error, (RequestValidationError, HTTPException, *_STATUSES))


def make_problem(error: Exception) -> Problem:
    if isinstance(error, RequestValidationError):
        error = errors.InvalidInput(_format_validation_errors(error))
    if isinstance(error, errors.KeyringUnavailable):  # Its message names directories.
        error = errors.KeyringUnavailable("The keyring cannot be read: run `efface doctor`")
    if isinstance(error, HTTPException):
        return _build_problem(
            error.status_code, error.detail, retryable=error.status_code in (408, 429)
        )
    for error_type, status in _STATUSES.items():
        if isinstance(error, error_type):
            return _build_problem(status, str(error), type(error).__name__, error.retryable)
    log.error("A call failed", exc_info=error)
    return _build_problem(500, "The service failed. Its log says where")


def _build_problem(status: int, detail: str, name: str = "", retryable: bool = False) -> Problem:
    title = HTTPStatus(status).phrase
    name = name or title.replace(" ", "")
    return Problem(status=status, title=title, error=name, detail=detail, retryable=retryable)


def _format_validation_errors(error: RequestValidationError) -> str:
    """Return only each error's location and message: Pydantic's errors also contain the input."""
    lines = []
    for details in error.errors()[:_MAX_VALIDATION_ERRORS]:
        location, *path = details["loc"]
        if details["type"] == "json_invalid":
            lines.append(f"The body is not valid JSON, at character {path[0]}")
        elif isinstance(details.get("input"), bytes):
            lines.append("The body must be sent with Content-Type: application/json")
        else:
            lines.append(f"{'.'.join(map(str, path)) or location}: {details['msg']}")
    return "; ".join(lines)
