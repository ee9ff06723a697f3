"""The report of a period, for a regulator."""

from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from fastapi import Query, Request, Response

from efface.client.documents import ReportFormat
from efface.http.api.documents import make_report_response
from efface.http.dashboard.forms import create_csrf_router
from efface.http.dashboard.pages import render_page
from efface.http.state import Viewer
from efface_registry.errors import InvalidInput

type Period = tuple[date, date]

router = create_csrf_router()


def list_periods(today: date) -> dict[str, Period]:
    """Return the usual periods by name, each with its first and last day."""
    month_start, year_start = today.replace(day=1), today.replace(month=1, day=1)
    quarter_start = month_start.replace(month=today.month - (today.month - 1) % 3)
    month_end, quarter_end, year_end = (
        start - timedelta(days=1) for start in (month_start, quarter_start, year_start)
    )
    return {
        "This year so far": (year_start, today),
        "Last month": (month_end.replace(day=1), month_end),
        "Last quarter": (quarter_end.replace(month=quarter_end.month - 2, day=1), quarter_end),
        "Last year": (year_end.replace(month=1, day=1), year_end),
    }


@router.get("/reports")
def show_report_form(request: Request, caller: Viewer) -> Response:
    today = datetime.now(UTC).date()
    return _render_form(request, (today.replace(day=1), today))


@router.get("/reports/download")
async def download_report(
    request: Request,
    caller: Viewer,
    from_date: Annotated[date, Query(alias="from")],
    to_date: Annotated[date, Query(alias="to")],
    format: ReportFormat,
) -> Response:
    if from_date > to_date:
        error = InvalidInput("The first day is after the last day")
        return _render_form(request, (from_date, to_date), error)
    return await make_report_response(caller, str(from_date), str(to_date), format)


def _render_form(request: Request, period: Period, error: Exception | None = None) -> Response:
    periods = list_periods(datetime.now(UTC).date())
    return render_page(
        request, "reports", 422 if error else 200, period=period, periods=periods, error=error
    )
