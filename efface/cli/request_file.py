"""`efface forget FILE`: read, preview, confirm, erase, report."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import efface
from efface.cli import display
from efface.cli.batch_display import describe_batch, wait_for_batch, warn_about_waiting
from efface.cli.command import BAD_INPUT, INCOMPLETE, Invocation
from efface.cli.mentions import get_mention_fields, warn_about_unsearched_ids
from efface.file_batch import (
    HAS_NEW_DATA,
    MATCHED_NOTHING,
    apply_received_date,
    count_rows,
    forecast_outcomes,
    has_uncounted_stores,
    label_columns,
    reaches_connected_stores,
    results,
)
from efface.messages import HELD_DATA_NOTE
from efface.request_files import (
    Ambiguous,
    BadRow,
    Duplicate,
    LeftOut,
    Options,
    Outcome,
    Question,
    RequestFile,
    read_requests,
    write_report,
)
from efface_registry.grace_periods import check_grace_period
from efface_registry.identifiers import check_code
from efface_registry.models import WAITING_STATUSES, Stage

_MAX_SHOWN_ROWS = 10
_NEW_DATA_WARNING = (
    "NOT RUN AGAIN, for people who have new data",
    "An earlier request covers each. If the new data must go too, use --repeat",
)


@dataclass(frozen=True)
class FileJob:
    invocation: Invocation
    file: RequestFile
    report: Path | None
    repeat: bool
    include_mentions: bool
    id_type: str | None

    def build_preview(self, client: efface.Client) -> efface.BatchPreview:
        with display.show_progress("Looking", len(self.file.requests)) as advance:
            return client.preview_batch(
                self.file,
                repeat=self.repeat,
                on_progress=advance,
                count_mentions=self.include_mentions,
                id_type=self.id_type,
            )

    def show_dry_run(self, client: efface.Client) -> int:
        preview = self.build_preview(client)
        self._write_report(forecast_outcomes(self.file, preview))
        document = {"dry_run": True, "preview": preview} | self._build_rows_document()
        self.invocation.show(document, lambda: self.print_preview(preview))
        return INCOMPLETE if self._filter_rows(BadRow) or preview.covered_with_data else 0

    def confirm(self, client: efface.Client, grace_period: str | None) -> None:
        preview = self.build_preview(client)
        with redirect_stdout(sys.stderr if self.invocation.json else sys.stdout):
            self.print_preview(preview)
        if not sys.stdin.isatty():
            raise efface.InvalidInput("Nothing was erased: without a terminal, confirm with --yes")
        mention_count = preview.mentions.erasable if preview.mentions else 0
        records, tenant = (
            display.format_count(preview.erasable + mention_count, "record"),
            display.escape_text(client.tenant),
        )
        connected_note = ", and the entries in its connected stores" * reaches_connected_stores(
            preview
        )
        held_note = f" A hold keeps {preview.held:,} more, hidden." * bool(preview.held)
        delay = f" in {grace_period.strip()}" if grace_period else ""
        question = f"\nErase {records} of tenant {tenant}{connected_note}{delay}, for good?"
        click.confirm(question + held_note, abort=True, err=True)

    def report_no_requests(self) -> int:
        self._write_report({})
        self.invocation.show({"batch": None} | self._build_rows_document(), self._print_row_counts)
        display.warn("No row asks for an erasure, so nothing was erased.")
        return BAD_INPUT if self._filter_rows(BadRow) else 0

    def erase(self, batch: efface.Batch, stage: Stage, timeout: float | None) -> int:
        click.secho(f"Batch {batch.id} is accepted.", dim=True, err=True)
        try:
            is_waiting = batch.summary().status in WAITING_STATUSES
            is_complete = is_waiting or wait_for_batch(batch, stage, timeout)
            summary = batch.summary()
            outcomes = results(batch)
        except efface.Unavailable as error:
            display.warn(f"{error}\nThe batch goes on when it is back: `efface batch {batch.id}`.")
            self.invocation.show({"batch": {"id": batch.id}, "error": "Unavailable"}, lambda: None)
            return INCOMPLETE
        unmatched_rows = [
            row for row, outcome in outcomes.items() if outcome.result == MATCHED_NOTHING
        ]
        held_rows = [row for row, outcome in outcomes.items() if outcome.result == "held"]
        new_data_rows = [row for row, outcome in outcomes.items() if outcome.result == HAS_NEW_DATA]

        def print_result() -> None:
            self._print_row_counts()
            click.echo()
            describe_batch(summary)

        document = {
            "id": summary.id,
            "status": summary.status,
            "batch": summary,
            "matched_nothing": unmatched_rows,
            "held": held_rows,
            "covered_with_data": new_data_rows,
        }
        self.invocation.show(document | self._build_rows_document(), print_result)
        _warn_about_rows(
            unmatched_rows, "MATCHED NOTHING", "Check the ids, the column and the tenant"
        )
        _warn_about_rows(held_rows, "met a legal hold", HELD_DATA_NOTE)
        _warn_about_rows(new_data_rows, *_NEW_DATA_WARNING)
        self._write_report(outcomes)
        if summary.status in WAITING_STATUSES and warn_about_waiting(summary):
            return INCOMPLETE
        errors = self._filter_rows(BadRow)
        return INCOMPLETE if not is_complete or held_rows or new_data_rows or errors else 0

    def print_preview(self, preview: efface.BatchPreview) -> None:
        self._print_row_counts()
        click.echo()
        display.print_fields(
            {
                "People": preview.people,
                "Keys": preview.keys or None,
                **display.get_preview_fields(preview),
                **(get_mention_fields(preview.mentions) if preview.mentions else {}),
                "Already forgotten": len(preview.already_forgotten) or None,
                "Covered by earlier requests, not run": len(preview.covered) or None,
            }
        )
        if preview.mentions:
            warn_about_unsearched_ids(preview.mentions)
        unmatched_warning = "would MATCH NOTHING", "Check the ids and the tenant"
        if has_uncounted_stores(preview):
            unmatched_warning = (
                "would match none of Efface's own records",
                "A connected store that could not be counted is asked too",
            )
        _warn_about_rows(preview.matched_nothing, *unmatched_warning)
        _warn_about_rows(preview.on_hold, "would meet a legal hold", HELD_DATA_NOTE)
        _warn_about_rows(preview.covered_with_data, *_NEW_DATA_WARNING)

    def _filter_rows[R](self, row_type: type[R]) -> list[R]:
        return [row for row in self.file.rows if isinstance(row, row_type)]

    def _build_rows_document(self) -> dict[str, Any]:
        counts = count_rows(self.file)
        return {
            "columns": self.file.columns,
            "first_due": counts.first_due,
            "received_in_future": counts.future_rows,
            "duplicates": [
                {"row": row.row, "of_row": row.of_row} for row in self._filter_rows(Duplicate)
            ],
            "left_out": [
                {"row": row.row, "cause": row.cause} for row in self._filter_rows(LeftOut)
            ],
            "errors": [{"row": row.row, "error": row.error} for row in self._filter_rows(BadRow)],
        }

    def _print_row_counts(self) -> None:
        counts = count_rows(self.file)
        errors = counts.errors
        columns = self.file.screen_columns if _is_on_screen(self.invocation) else self.file.columns
        display.print_fields(
            {
                **label_columns(columns),
                "Rows to erase": counts.requests,
                "Duplicates": counts.duplicates or None,
                **{f"Left out: {cause}": count for cause, count in counts.left_out.items()},
                "Rows with errors": len(errors) or None,
                "First answer due": counts.first_due and str(counts.first_due),
            }
        )
        advice = "Check the date and the order of day and month"
        _warn_about_rows(counts.future_rows, "received after today", advice)
        for row in errors[:_MAX_SHOWN_ROWS]:
            display.warn(f"Row {row.row} is not erased. {row.error}")
        if len(errors) > _MAX_SHOWN_ROWS:
            display.warn(f"--report lists the other {len(errors) - _MAX_SHOWN_ROWS:,}.")

    def _write_report(self, outcomes: Mapping[int, Outcome]) -> None:
        if self.report:
            with self.report.open("w", encoding="utf-8", newline="") as stream:
                write_report(stream, self.file, outcomes)


def forget_file(
    invocation: Invocation,
    name: str,
    options: Options,
    *,
    dry_run: bool,
    yes: bool,
    repeat: bool,
    include_mentions: bool,
    report: Path | None,
    grace_period: str | None,
    id_type: str | None,
    received: str | None,
    case: str | None,
    wait: Stage,
    timeout: float | None,
) -> int:
    if case is not None:
        check_code(case, "case")
    try:
        job = FileJob(
            invocation,
            apply_received_date(_read_request_file(name, options), received),
            report,
            repeat,
            include_mentions,
            id_type,
        )
    except Ambiguous as error:
        if not _is_on_screen(invocation):
            raise
        _show_questions(error.questions)
        return BAD_INPUT
    if report:
        _check_writable(report, name)
    if not job.file.requests:
        return job.report_no_requests()
    check_grace_period(grace_period, (request.due for request in job.file.requests))
    client = invocation.connect()
    if dry_run:
        return job.show_dry_run(client)
    if not yes:
        job.confirm(client, grace_period)
    batch = client.submit_batch(
        job.file,
        case=case,
        repeat=repeat,
        include_mentions=include_mentions,
        grace_period=grace_period,
        id_type=id_type,
    )
    return job.erase(batch, wait, timeout)


def _is_on_screen(invocation: Invocation) -> bool:
    """Return whether output goes to a terminal. Other output may be logged, so it names nobody."""
    return not invocation.json and sys.stdout.isatty() and sys.stderr.isatty()


def _show_questions(questions: Sequence[Question]) -> None:
    click.echo("efface: Nothing was erased. Add one option for each question.", err=True)
    for question in questions:
        options = (f"  {choice.format_option(on_screen=True)}" for choice in question.choices)
        click.echo(display.escape_text("\n".join(["", question.text, *options])), err=True)


def _read_request_file(name: str, options: Options) -> RequestFile:
    try:
        with click.open_file(name, "rb") as stream:
            return read_requests(stream, name, options)  # type: ignore[arg-type]
    except OSError as error:
        # The name is omitted: it may be a subject id that was passed as FILE by mistake.
        raise efface.InvalidInput(
            f"FILE cannot be read ({error.strerror}). To forget one person, use --subject ID"
        ) from None


def _check_writable(report: Path, source: str) -> None:
    """Raise InvalidInput unless `report` is a writable CSV path. An existing file is unchanged."""
    with suppress(OSError):
        source_stat = os.fstat(sys.stdin.fileno()) if source == "-" else Path(source).stat()
        if os.path.samestat(source_stat, report.stat()):
            raise efface.InvalidInput("--report names the file of requests, which it would replace")
    if report.suffix.lower() in (".xlsx", ".xls", ".json", ".jsonl"):
        raise efface.InvalidInput("--report writes CSV: give it a name that ends in .csv")
    did_exist = report.exists()
    try:
        report.open("a").close()
    except OSError as error:
        raise efface.InvalidInput(
            f"--report cannot be written ({error.strerror}), so nothing was erased"
        ) from None
    if not did_exist:
        report.resolve().unlink()


def _warn_about_rows(rows: Sequence[int], description: str, advice: str) -> None:
    if rows:
        row_list = ", ".join(map(str, rows[:_MAX_SHOWN_ROWS])) + ", ..." * (
            len(rows) > _MAX_SHOWN_ROWS
        )
        requests = display.format_count(len(rows), "request")
        noun = "row" if len(rows) == 1 else "rows"
        display.warn(f"\n{requests} {description} ({noun} {row_list}). {advice}.")
