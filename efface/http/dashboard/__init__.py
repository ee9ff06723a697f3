"""The dashboard: pages rendered on the server, over the same client as the API."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from efface.http.authentication import API_PREFIX
from efface.http.dashboard import (
    batches,
    holds,
    lookup,
    overview,
    reports,
    requests,
    sessions,
    stores,
    upload,
)
from efface.http.dashboard.pages import render_page
from efface.http.problems import Problem

ROUTE_MODULES = sessions, overview, requests, batches, lookup, holds, upload, stores, reports


def register_routes(app: FastAPI) -> None:
    for module in ROUTE_MODULES:
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def render_problem_page(request: Request, problem: Problem, error: Exception) -> Response | None:
    """Return `problem`, made from `error`, as HTML for a browser, or None for other callers."""
    if request.url.path.startswith(API_PREFIX) or "text/html" not in request.headers.get(
        "accept", ""
    ):
        return None
    if problem.status == 401:
        return sessions.redirect_to_sign_in(request)
    message = problem.detail
    if isinstance(error, RequestValidationError):
        message = "This address is not valid"
    elif message == "Not Found":
        message = "There is no such page"
    return render_page(request, "problem", problem.status, problem=problem, message=message)
