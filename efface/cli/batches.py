"""Commands for batches and legal deadlines."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import INCOMPLETE, Invocation, add_wait_options, command, id_type_option

if TYPE_CHECKING:
    from efface_registry.models import Stage


@command("Forget", "batch")
@click.argument("id", required=False)
@add_wait_options(None, timeout=None)
def show_batch(
    invocation: Invocation, id: str | None, wait: Stage | None, timeout: float | None
) -> int:
    """Show the status of a batch or job, or list the latest."""
    from efface.cli import display
    from efface.cli.batch_display import describe_batch, wait_for_batch

    client = invocation.connect()
    if id is None:
        summaries = client.batches()
        headings = ("Batch", "Submitted", "From", "Status", "Requests", "Matched nothing", "Case")
        fields = ("id", "submitted_at", "source", "status", "requests", "matched_nothing", "case")
        rows = [[getattr(summary, field) for field in fields] for summary in summaries]
        invocation.show(
            summaries, (lambda: display.print_table(headings, rows)) if rows else "No batches yet."
        )
        return 0
    batch = client.batch(id)
    is_complete = wait is None or wait_for_batch(batch, wait, timeout)
    summary = batch.summary()

    def print_batch() -> None:
        describe_batch(summary)
        if summary.status in ("scheduled", "awaiting_approval"):
            _print_pending_rows(client, batch.id)

    invocation.show(summary, print_batch)
    is_data_left = summary.held or summary.refusal or summary.covered_with_data
    return INCOMPLETE if wait and (not is_complete or is_data_left) else 0


def _print_pending_rows(client: efface.Client, batch_id: str) -> None:
    from efface.cli import display
    from efface_registry.repositories.pending_rows import preview_pending_rows

    pending = preview_pending_rows(client.session.database, batch_id)
    click.echo("\nIt would erase these, and their entries in connected stores:")
    display.print_fields(
        {
            "The whole tenant": client.tenant if pending.tenants else None,
            "People": pending.people or None,
            "Whole scopes": pending.scopes or None,
            "Keys": pending.keys or None,
            "Records stored now" + ", at least" * pending.is_truncated: pending.records,
            "Records found by mention": pending.mentions or None,
        }
    )


@command("Forget", "cancel")
@click.argument("id")
def cancel_batch(invocation: Invocation, id: str) -> int:
    """Stop every row of a batch that is not fenced yet.

    The exit code is 3 if some rows were already fenced: their erasure goes on.
    """
    from efface.cli import display
    from efface.cli.batch_display import describe_batch

    summary = invocation.connect().cancel_batch(id)
    invocation.show(summary, lambda: describe_batch(summary))
    if not (fenced_count := summary.requests - summary.cancelled):
        display.warn("Cancelled in time: this batch erased nothing.")
        return 0
    display.warn(
        f"Too late for {fenced_count:,} of {display.format_count(summary.requests, 'request')}, "
        f"which took {display.format_count(summary.records, 'record')}. "
        f"`efface results {summary.id}` lists each row."
    )
    return INCOMPLETE


@command("Forget", "approve")
@click.argument("id")
def approve_batch(invocation: Invocation, id: str) -> None:
    """Approve a batch that another actor submitted."""
    from efface.cli.batch_display import describe_batch

    summary = invocation.connect().approve_batch(id)
    invocation.show(summary, lambda: describe_batch(summary))


@command("Forget", "start")
@click.argument("id")
def start_batch(invocation: Invocation, id: str) -> None:
    """End a batch's grace period now."""
    from efface.cli.batch_display import describe_batch

    summary = invocation.connect().start_batch(id)
    invocation.show(summary, lambda: describe_batch(summary))


@command("Forget", "results")
@click.argument("id")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT.csv",
    help="Default: standard output.",
)
def write_results(invocation: Invocation, id: str, output: Path | None) -> None:
    """Write the ticket id, result and receipt of each row of a batch, as CSV."""
    from efface.batch_results import iter_results_csv
    from efface_registry.filesystem import replace_file

    if output and output.suffix.lower() != ".csv":
        raise efface.InvalidInput("--output writes CSV: give it a name that ends in .csv")
    results = invocation.connect().batch(id).iter_results()
    if invocation.json and output is None:
        invocation.show(list(results), "")
        return
    chunks = (chunk.encode() for chunk in iter_results_csv(results))
    if output:
        replace_file(output, chunks)
        invocation.show({"output": output}, f"Wrote {output}.")
    else:
        with click.open_file("-", "wb") as stream:
            stream.writelines(chunks)


@command("Forget", "requests")
@click.argument("search", required=False)
@click.option("--missed", is_flag=True, help="Only those that were not erased by their due date.")
@click.option("--before", type=click.IntRange(1, 2**63 - 1), help="The last page's `next`.")
@click.option("--limit", default=50, show_default=True, help="How many to list.")
def list_requests(
    invocation: Invocation, search: str | None, missed: bool, before: int | None, limit: int
) -> None:
    """List requests, newest first. SEARCH is a case, a ticket id, or the start of an id."""
    from efface.cli import display

    page = invocation.connect().find_requests(search, missed=missed, before=before, limit=limit)
    rows = [(item.id, item.fenced_at, item.status, item.records, item.case) for item in page.items]
    headings = ("Request", "Fenced", "Status", "Records", "Case")
    invocation.show(page, (lambda: display.print_table(headings, rows)) if rows else "No requests.")
    if page.next:
        display.warn(f"There may be more: add --before {page.next}.")


@command("Forget", "due")
@click.option("--limit", default=100, show_default=True, help="How many to list.")
def list_due_requests(invocation: Invocation, limit: int) -> None:
    """List the requests whose legal clocks are running, soonest first."""
    from efface.cli import display

    deadlines = invocation.connect().due(limit)
    rows = [
        (
            str(deadline.due),
            "overdue" if deadline.overdue else "",
            deadline.request or f"row {deadline.row} of batch {deadline.batch}",
            deadline.status,
            deadline.law.upper(),
            str(deadline.received),
            deadline.case,
        )
        for deadline in deadlines
    ]
    headings = ("Due", "", "Request", "Status", "Law", "Received", "Case")
    invocation.show(
        deadlines, (lambda: display.print_table(headings, rows)) if rows else "Nothing is due."
    )


@command("Forget", "extend")
@click.argument("id")
def extend_deadline(invocation: Invocation, id: str) -> None:
    """Record the extension of a request's legal clock."""
    clock = invocation.connect().extend(id)
    if clock.extended_late:
        message = f"Recorded as late: the answer was due on {clock.due}, and that does not move."
    else:
        message = f"Extended under {clock.law.upper()}: the answer is due on {clock.due}."
    invocation.show(clock, message)


@command("Forget", "digest")
@click.option("--subject", required=True, metavar="ID", help="A person.")
@id_type_option
def print_digest(invocation: Invocation, subject: str, id_type: str | None) -> None:
    """Print the digest by which a job can name a person."""
    text = invocation.connect().digest(subject, id_type=id_type)
    invocation.show({"digest": text}, text)


def get_status_fields(status: efface.Status) -> dict[str, object]:
    """Return the fields that `efface status` shows for deadlines, batches and jobs."""
    clocks, intake = status.deadlines, status.intake
    running = f"{clocks.running:,}, the first on {clocks.next_due} (`efface due`)"
    return {
        "Answers due": running if clocks.running else None,
        "  overdue": clocks.overdue if clocks.running else None,
        "  within a week": clocks.due_in_a_week or None,
        "  under a hold": clocks.held or None,
        "Deadlines missed": clocks.missed or None,
        "Queued in batches": intake.queued or None,
        "Scheduled in batches": intake.scheduled or None,
        "Awaiting approval": intake.awaiting_approval or None,
        "Callbacks pending": intake.callbacks_owed or None,
        "Jobs refused lately": intake.refused_jobs or None,
    }
