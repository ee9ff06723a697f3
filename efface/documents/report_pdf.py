"""The report of a period as a PDF: totals, and the requests that are open or were late."""

from collections.abc import Iterator
from datetime import UTC, datetime

from reportlab.graphics.shapes import Drawing, Rect
from reportlab.platypus import Flowable, KeepTogether

from efface.documents import layout
from efface.documents.fonts import RENDER_LOCK
from efface.documents.layout import MUTED, RED, TEXT, make_note, make_table, make_text
from efface.documents.period import Period, get_deadline_result, get_outcome
from efface.documents.report_summary import MAX_LISTED, ReportSummary, RequestList
from efface.documents.wording import format_count, format_date, format_duration, format_time
from efface_registry.repositories.reports import HoldCounts, ReportRequest

_TITLE = "Report on erasure requests"
_OUTCOMES = {
    "scrubbed": ("Erased and cleaned", "Removed, and cleaned from the files that Efface manages"),
    "erased": ("Erased", "Removed; cleaning of the files is not complete"),
    "matched_nothing": ("No data found", "No system held matching data"),
    "fenced": ("In progress", "Open: access is blocked, and a system has yet to confirm"),
    "held": ("Legal hold", "Open: access is blocked, and a hold keeps some data"),
    "queued": ("Queued", "Open: accepted, and about to start"),
    "scheduled": ("Scheduled", "Open: in its grace period, and nothing is erased yet"),
    "awaiting_approval": ("Awaiting approval", "Open: nothing is erased until it is approved"),
    "cancelled": ("Cancelled", "Stopped before anything was erased"),
    "repeated": ("Repeated", "An earlier request covers it"),
    "not_run": ("Not run again", "Erased earlier, then reinstated or stored again; new data stays"),
}
_DURATION_LABELS = (
    *("Under 1 minute", "1 minute to 1 hour", "1 hour to 1 day"),
    *("1 to 7 days", "7 to 30 days", "30 days or more"),
)
_DEADLINE_COLUMNS = {
    "met": "Met",
    "missed": "Erased late",
    "overdue": "Open, overdue",
    "running": "Open, not yet due",
    "extended": "Extended, in total",
}
_ROW_ACTIONS = {
    "masked": "Masked: fields were overwritten",
    "retained": "Retained: {}",
    "shared": "Retained: shared with another person",
}
_STORE_METHODS = {
    "deleted": "Deleted; the system's files were not cleaned",
    "masked": "Masked; the rows remain",
    "confirmed": "Removal was reported, but not checked",
    "retained": "Data was retained",
}
_BAR_WIDTH = 270


def render_report(
    tenant: str,
    period: Period,
    issued_at: datetime,
    summary: ReportSummary,
    holds: list[HoldCounts],
    earlier_open_count: int,
) -> bytes:
    """Return the PDF of `summary`. `holds` starts with the totals of all reasons."""
    dates = f"{format_date(period.from_date)} to {format_date(period.to_date)}"
    with RENDER_LOCK:
        sections = {
            "Outcomes": _describe_outcomes(summary),
            "Legal deadlines": _describe_deadlines(summary),
            "Time to erase": _describe_durations(summary),
            "Legal holds": _describe_holds(summary, holds),
            "Retained data": _describe_retained_data(summary),
            "Open requests": _describe_open_requests(summary, earlier_open_count),
            "Requests erased after their deadline": _list_requests(summary.late_requests, summary),
        }
        flowables: list[Flowable] = [
            layout.make_title(_TITLE),
            make_text(f"{dates}  ·  Tenant {tenant}", 11),
            make_note(
                "This report covers the requests that were submitted to Efface on those days, both "
                f"included, in UTC. Their state is that of {format_time(issued_at)}. It names "
                "nobody whose data was erased. Its CSV form lists every request."
            ),
            _make_totals(summary),
        ]
        for heading, content in sections.items():
            flowables.append(KeepTogether([layout.make_heading(heading), *content]))
        return layout.build_pdf(_TITLE, f"{_TITLE}, {dates}", flowables, numbered=True)


def _make_totals(summary: ReportSummary) -> Flowable:
    missed_count = summary.count_deadlines("missed", "overdue")
    totals = (
        ("Requests", summary.outcomes.total(), TEXT),
        ("Completed", summary.seconds_to_erase.count, TEXT),
        ("Open", summary.open_requests.count, TEXT),
        ("Deadlines met", summary.count_deadlines("met"), TEXT),
        ("Deadlines missed", missed_count, RED if missed_count else TEXT),
    )
    return layout.make_panel(
        [
            [make_text(f"{count:,}", 15, color, bold=True), make_text(label, 8.5, MUTED)]
            for label, count, color in totals
        ]
    )


def _describe_outcomes(summary: ReportSummary) -> Iterator[Flowable]:
    if not summary.outcomes:
        yield make_text("No request was submitted in this period.")
        return
    rows = [
        (*texts, summary.outcomes[name])
        for name, texts in _OUTCOMES.items()
        if summary.outcomes[name]
    ]
    yield make_table(("Outcome", "Meaning", "Requests"), rows, (24, 62, 14), {2})
    yield make_note(
        f"The completed requests erased {format_count(summary.erased_record_count, 'record')} "
        "from the main database. For data that they left in connected systems, see Retained data."
    )


def _describe_deadlines(summary: ReportSummary) -> Iterator[Flowable]:
    rows: list[list[str | int]] = [
        [law.upper(), *(summary.deadlines[law, result] for result in _DEADLINE_COLUMNS)]
        for law in sorted({law for law, _ in summary.deadlines})
    ]
    if rows:
        headings = ("Law", *_DEADLINE_COLUMNS.values())
        yield make_table(headings, rows, (12, 14, 16, 18, 20, 20), range(1, 6))
        yield make_note(
            "A deadline is met if the data is erased by the end of the due date, in UTC. Missed "
            "deadlines are those erased late and those overdue, also under a legal hold."
        )
    else:
        yield make_text("No request has a recorded deadline.")
    if summary.no_clock_count:
        yield make_note(
            f"No date of receipt, and so no deadline, is recorded for "
            f"{format_count(summary.no_clock_count, 'request')}."
        )


def _describe_durations(summary: ReportSummary) -> Iterator[Flowable]:
    seconds, days = summary.seconds_to_erase, summary.days_to_erase
    if not seconds.count:
        yield make_text("No request is completed.")
        return
    counts = [summary.duration_buckets[index] for index in range(len(_DURATION_LABELS))]
    rows = [
        (label, _make_bar(count / max(counts)), count)
        for label, count in zip(_DURATION_LABELS, counts, strict=True)
    ]
    yield make_table(("From submission", "", "Requests"), rows, (24, 62, 14), {2})
    note = (
        f"From submission, including grace periods and holds: {format_duration(seconds.mean)} on "
        f"average, and {format_duration(seconds.maximum)} at most."
    )
    if days.count:
        note += (
            f" From the date of receipt, where it is recorded: {days.mean:,.1f} days on average, "
            f"and {format_count(int(days.maximum), 'day')} at most."
        )
    yield make_note(note)


def _make_bar(fraction: float) -> Drawing:
    drawing = Drawing(_BAR_WIDTH, 11)
    if fraction:
        bar = Rect(0, 1, max(1.0, _BAR_WIDTH * fraction), 7)
        bar.fillColor, bar.strokeColor = layout.ACCENT, None
        drawing.add(bar)
    return drawing


def _describe_holds(summary: ReportSummary, holds: list[HoldCounts]) -> Iterator[Flowable]:
    totals, *reasons = holds
    if reasons:
        rows = [(item.reason or "All reasons", *item[1:]) for item in (*reasons, totals)]
        headings = ("Reason", "Placed in the period", "Released in the period", "In force now")
        yield make_table(headings, rows, (40, 21, 23, 16), {1, 2, 3})
    else:
        yield make_text("No hold was placed or released in this period, and none is in force.")
    if len(reasons) == MAX_LISTED:
        yield make_note(f"The table names the {MAX_LISTED} most used reasons.")
    if count := summary.outcomes["held"]:
        yield make_note(f"Holds now delay {format_count(count, 'request')} of this period.")
    if count := summary.released_count:
        yield make_note(f"Holds that have since ended delayed {format_count(count, 'request')}.")


def _describe_retained_data(summary: ReportSummary) -> Iterator[Flowable]:
    if summary.retained_rows:
        table_rows = [
            (store, table, _ROW_ACTIONS[action].format(reason or "no reason stated"), count)
            for (store, table, action, reason), count in sorted(summary.retained_rows.items())
        ]
        headings = ("System", "Table", "What remains, and why", "Rows")
        yield make_table(headings, table_rows, (18, 26, 42, 14), {3})
    if summary.unscrubbed_stores:
        store_rows = [
            (store, _STORE_METHODS.get(method, method), count)
            for (store, method), count in sorted(summary.unscrubbed_stores.items())
        ]
        table = make_table(
            ("System", "Limit of the erasure", "Requests"), store_rows, (18, 68, 14), {2}
        )
        table.spaceBefore = 10 if summary.retained_rows else 0
        yield table
    elif not summary.retained_rows:
        yield make_text("No connected system reported retained, masked or uncleaned data.")
    if summary.external_copy_count:
        yield make_note(
            "External copies, such as log archives or standby servers, may still hold data of "
            f"{format_count(summary.external_copy_count, 'request')}."
        )
    yield make_note(
        "Each request's certificate states its limits in full, including backups of the database "
        "and of its encryption keys."
    )


def _describe_open_requests(summary: ReportSummary, earlier_open_count: int) -> Iterator[Flowable]:
    yield from _list_requests(summary.open_requests, summary)
    if earlier_open_count:
        yield make_note(
            "Also open, and not counted in this report: "
            f"{format_count(earlier_open_count, 'request')} submitted before this period."
        )


def _list_requests(request_list: RequestList, summary: ReportSummary) -> Iterator[Flowable]:
    if not request_list.count:
        yield make_text("None in this period.")
        return
    rows = [_format_request(request, summary) for request in request_list.requests]
    headings = ("Request", "Ticket or case", "Submitted", "Due", "State")
    yield make_table(headings, rows, (25, 22, 14, 14, 25))
    if request_list.count > len(rows):
        yield make_note(
            f"These are the {len(rows)} with the earliest deadlines, of {request_list.count:,}. "
            "The CSV form lists all of them."
        )


def _format_request(request: ReportRequest, summary: ReportSummary) -> list[layout.Cell]:
    state = _OUTCOMES[get_outcome(request)][0]
    if request.result and request.result.erased_at:
        state = f"Erased {format_date(request.result.erased_at)}"
    is_overdue = get_deadline_result(request, summary.today) == "overdue"
    return [
        request.id[:8] if request.id else f"Batch {str(request.batch)[:8]}, row {request.row}",
        request.ticket_id or request.case or "",
        request.submitted_at.astimezone(UTC).date().isoformat(),
        request.clock.due.isoformat() if request.clock else "",
        make_text(f"{state}, overdue", color=RED) if is_overdue else state,
    ]
