"""The FastAPI application: routes, health probes and the background task."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from efface.http import api, dashboard, metrics
from efface.http.authentication import AuthenticationMiddleware
from efface.http.problems import make_problem
from efface.http.state import ROUTE_THREADS, Service
from efface_registry.repositories import activity, ledger, status
from efface_workers.runtime.logs import describe_error

_AGGREGATION_INTERVAL_SECONDS = 2

log = logging.getLogger("efface.service")


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        current_default_thread_limiter().total_tokens = ROUTE_THREADS
        aggregation_task = asyncio.create_task(_aggregate_activity(service))
        yield
        aggregation_task.cancel()

    app = FastAPI(
        title="Efface",
        description=api.DESCRIPTION,
        version=version("efface"),
        lifespan=lifespan,
        docs_url=None,  # Its page loads scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # May record bodies.
        exception_handlers={HTTPException: _handle_error, RequestValidationError: _handle_error},
    )
    app.state.service = service
    app.add_middleware(AuthenticationMiddleware, service=service, handle_error=_handle_error)
    api.register_routes(app)
    dashboard.register_routes(app)
    app.include_router(metrics.router)

    @app.get("/healthz", tags=["Operations"], name="healthz", operation_id="healthz")
    async def check_liveness() -> dict[str, str]:
        """The process is responding."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["Operations"], name="readyz", operation_id="readyz")
    async def check_readiness() -> dict[str, str]:
        """The database is available. A store that is down does not affect the result."""
        await service.query_unauthenticated(ledger.get_head)
        return {"status": "ok"}

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    problem = make_problem(error)
    response = dashboard.render_problem_page(request, problem, error) or problem.to_response()
    response.headers.update(getattr(error, "headers", None) or {})
    return response


async def _aggregate_activity(service: Service) -> None:
    """Periodically add finished requests to the latency histograms, and count a backlog."""
    last_failure = None
    while True:
        try:
            await service.query(status.refresh_status_cache)
            has_more, last_failure = await service.query(activity.update_histograms), None
        except Exception as error:  # Nothing would restart this task.
            if (failure := describe_error(error)) != last_failure:
                log.warning("Finished requests could not be counted: %s", failure)
            has_more, last_failure = False, failure
        await asyncio.sleep(0.02 if has_more else _AGGREGATION_INTERVAL_SECONDS)
