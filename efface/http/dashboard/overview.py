"""The overview page."""

from typing import Literal

from fastapi import Request, Response

from efface.client.audits import FINDINGS
from efface.http.dashboard import charts, health
from efface.http.dashboard.forms import create_csrf_router
from efface.http.dashboard.pages import render_page
from efface.http.state import Viewer
from efface.messages import OUTAGE_CAUSES
from efface_registry.repositories import activity, clocks, receipts
from efface_registry.repositories.status import CACHED_CLOCK_COUNT, read_tenant_status

router = create_csrf_router()


@router.get("/")
def show_overview(
    request: Request, caller: Viewer, period: Literal["hour", "day", "month"] = "day"
) -> Response:
    database, tenant, chart_period = caller.database, caller.tenant, charts.PERIODS[period]
    status = read_tenant_status(database, tenant, allows_cache=True)
    series = activity.get_series(database, tenant, chart_period.span, chart_period.length)
    deadline = caller.service.session.settings.scrub_deadline_seconds
    # The watermarks are the installation's, so another tenant's request can block one.
    blocking_requests = {
        watermark: receipts.find_receipt_at(database, tenant, watermark + 1)
        for watermark in {status.watermark, status.scrub_watermark} - {status.position}
    }
    return render_page(
        request,
        "overview",
        status=status,
        health=health,
        alerts=health.list_alerts(status, deadline),
        blocking_requests=blocking_requests,
        due=clocks.list_due(
            database, tenant, CACHED_CLOCK_COUNT, cached=status.counted_at is not None
        )
        if status.deadlines.running
        else [],
        finding_descriptions=FINDINGS,
        outage_cause=OUTAGE_CAUSES[status.outage] if status.outage else None,
        period=period,
        periods=charts.PERIODS,
        totals=series.totals,
        throughput=charts.build_throughput_chart(series, chart_period),
        latency=charts.build_latency_chart(series, chart_period),
    )
