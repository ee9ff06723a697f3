"""`efface plan`: drafting and checking the erasure plans of SQL databases."""

import click

import efface
from efface.cli.command import COMMANDS, FAILED, Invocation, add_shared_options, with_invocation


@click.group()
@add_shared_options
def plan() -> None:
    """Draft and check the erasure plan of a SQL database."""


COMMANDS["Deploy"].append(plan)


@plan.command("draft")
@click.option(
    "--url", required=True, metavar="URL", help="postgresql://…, mysql://… or sqlite:///PATH."
)
@click.option("--table", required=True, metavar="TABLE", help="It has one row for each person.")
@click.option("--column", required=True, metavar="COLUMN", help="The id that requests name.")
@with_invocation
def draft_plan(invocation: Invocation, url: str, table: str, column: str) -> None:
    """Print a plan from a database's catalogue, without reading its rows.

    Each table that may hold the person has action = "review". Replace it with your decision.
    """
    text = efface.draft_plan(url, table=table, column=column)
    # TOML is UTF-8, whatever the locale.
    invocation.show({"plan": text}, lambda: click.echo(text.encode(), nl=False))


@plan.command("check")
@click.argument("store", required=False)
@with_invocation
def check_plans(invocation: Invocation, store: str | None) -> int:
    """Compare each plan with its database, and name the missing indexes.

    It changes nothing, and exits with 1 if a plan has drifted or cannot run.
    """
    checks = efface.check_plans(store, home=invocation.home)
    is_ok = all(check.ok for check in checks)
    lines = [line for check in checks for line in _format_check(check)]
    invocation.show({"ok": is_ok, "stores": checks}, "\n".join(lines))
    return 0 if is_ok else FAILED


def _format_check(check: efface.PlanCheck) -> list[str]:
    from efface.cli import display

    lines = []
    for finding in check.findings:
        lines.append(f"{check.store}: {finding.severity}: {finding.message}")
        if finding.statement:
            lines.append(f"    {finding.statement}")
    error_count = sum(finding.severity == "error" for finding in check.findings)
    errors = display.format_count(error_count, "error")
    warnings = display.format_count(len(check.findings) - error_count, "warning")
    lines.append(f"{check.store}: {'passed' if check.ok else 'failed'} ({errors}, {warnings})")
    return list(map(display.escape_text, lines))
