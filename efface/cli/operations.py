"""Commands that run and maintain an installation."""

import dataclasses
from pathlib import Path
from typing import Any

import click

import efface
from efface.cli.batches import get_status_fields
from efface.cli.command import FAILED, Invocation, command
from efface.cli.keyring import keyring_backup_option, migrate_with_progress, upgrade_local_stack
from efface.cli.service import get_service_url
from efface.messages import KEYRING_BACKUP_ADVICE, OUTAGE_CAUSES, OUTAGE_REMEDIES


def _get_home(invocation: Invocation) -> Path:
    from efface_registry.config.settings import find_home

    return find_home(invocation.home)


@command("Run", "demo")
def show_demo(invocation: Invocation) -> None:
    """Demonstrate an erasure on sample data, in a temporary home."""
    from efface.cli.demo import run_demo

    invocation.show(run_demo(quiet=invocation.json), lambda: None)


@command("Run", "up")
@keyring_backup_option
def start_stack(invocation: Invocation, keyring_backup: Path | None) -> None:
    """Create or start the local stack, in the background."""
    from efface.local import stack

    if keyring_backup:
        upgrade_local_stack(invocation.settings, keyring_backup)
    stack.start_stack(_get_home(invocation), lambda step: click.secho(step, dim=True, err=True))
    client = invocation.connect()
    status = client.status()
    document = _build_status_document(invocation, client, status)

    def print_urls() -> None:
        click.echo(f"Efface is up in {_get_home(invocation)}.")
        if url := document["url"]:
            click.echo(f"HTTP API:  {url}/v1 (`efface token create` makes a token)")
            _print_dashboard_link(client, url)
        if not status.keyring.has_second_copy:
            click.secho(f"{KEYRING_BACKUP_ADVICE}.", fg="yellow")

    invocation.show(document, print_urls)


def _print_dashboard_link(client: efface.Client, url: str) -> None:
    try:
        link = client.sign_in_link(url)
    except efface.InvalidInput:  # Only other tenants hold data.
        click.echo(f"Dashboard: {url} (`efface dashboard --tenant NAME` prints a sign-in link)")
    else:
        click.echo(f"Dashboard: {link}")
        click.echo("That link signs in once, within 15 minutes. `efface dashboard` makes more.")


@command("Run", "down")
def stop_stack(invocation: Invocation) -> None:
    """Stop the local stack. Its data stays."""
    from efface.local import stack

    stopped = stack.stop_stack(_get_home(invocation))
    invocation.show({"stopped": stopped}, "Stopped." if stopped else "It was not running.")


@command("Run", "status")
def show_status(invocation: Invocation) -> None:
    """Show the watermarks, the keyring, and each store's pending work."""
    client = invocation.connect()
    status = client.status()
    document = _build_status_document(invocation, client, status)
    invocation.show(document, lambda: _print_status(status, document["job_problems"]))


def _build_status_document(
    invocation: Invocation, client: efface.Client, status: efface.Status
) -> dict[str, Any]:
    from efface.local.state import list_processes

    document = dataclasses.asdict(status) | {
        "residue": status.residue,
        "job_problems": _list_job_problems(client),
        "url": get_service_url(invocation),
    }
    processes = list_processes(_get_home(invocation))
    return document | {"processes": processes} if processes else document


def _list_job_problems(client: efface.Client) -> list[str]:
    if not client.session.settings.jobs_broker_url:
        return []
    from efface.diagnostics.doctor import check_jobs  # Slow to import.

    return [check.detail for check in check_jobs(client.session) if check.result == "problem"]


def _print_status(status: efface.Status, job_problems: list[str]) -> None:
    from efface.cli import display

    def format_watermark(watermark: int) -> str:
        return f"{watermark:,}" + (
            f" ({status.position - watermark:,} behind)" * (watermark < status.position)
        )

    display.print_fields(
        {
            "Problem": status.outage
            and f"{OUTAGE_CAUSES[status.outage]}: {OUTAGE_REMEDIES[status.outage]}",
            "Ledger position": status.position,
            "Erased up to": format_watermark(status.watermark),
            "Scrubbed up to": format_watermark(status.scrub_watermark),
            "Legal holds": status.holds or None,
            **get_status_fields(status),
            "Keyring": ", ".join(
                f"{instance.name} ({'verified' if instance.verified else 'unverified'})"
                for instance in status.keyring.instances
            ),
            "Keyring backups": "\n".join(map(display.format_timestamp, status.keyring.backups))
            or ("none" if status.keyring.has_second_copy else KEYRING_BACKUP_ADVICE),
            "Jobs": "\n".join(job_problems) or None,
            "Residue": "\n".join(status.residue) or None,
        }
    )
    click.echo()
    display.print_table(
        ("Store", "Worker", "Forgets pending", "To index", "To purge", "Last ack", ""),
        [
            (
                *(store.name, status.get_worker_state(store)),
                *(store.pending, store.to_index, store.to_purge, store.last_ack),
                store.last_error if store.failing else None,
            )
            for store in (status.primary, *status.stores.values())
        ],
    )


@command("Run", "doctor")
def check_installation(invocation: Invocation) -> int:
    """Check the installation, and say how to fix each problem."""
    from efface.cli import display
    from efface.diagnostics.doctor import run_checks

    checks = list(run_checks(invocation.home))
    rows = [(check.result, check.name, check.detail) for check in checks]
    is_healthy = all(check.result != "problem" for check in checks)
    invocation.show(
        {"ok": is_healthy, "checks": checks}, lambda: display.print_table(("", "", ""), rows)
    )
    return 0 if is_healthy else FAILED


@command("Deploy", "migrate")
@click.option(
    "--re-embed", is_flag=True, help="Drop all vectors, for the model now in the settings."
)
@keyring_backup_option
def migrate_database(invocation: Invocation, re_embed: bool, keyring_backup: Path | None) -> None:
    """Create or upgrade the schema, the keys and the keyring, and register the stores."""
    applied = migrate_with_progress(invocation.settings, keyring_backup, re_embed=re_embed)
    invocation.show(
        {"applied": applied}, f"The database is up to date (migrations run: {len(applied)})."
    )


@command("Deploy", "worker")
@click.argument("role")
def run_worker(invocation: Invocation, role: str) -> None:
    """Run one process: a store's worker, the scheduler, search or jobs.

    ROLE is the name of a store instance, or scheduler, search or jobs.
    """
    from efface_workers import main

    main.run_role(invocation.settings, role)


@command("Deploy", "probe")
@click.argument("role")
def probe_worker(invocation: Invocation, role: str) -> int:
    """Exit with 0 if a worker is responding: a container's health check.

    ROLE is as for `efface worker`.
    """
    from efface.diagnostics.doctor import is_worker_alive

    is_alive = is_worker_alive(invocation.home, role)
    invocation.show(
        {"answering": is_alive}, f"{role} {'is responding' if is_alive else 'is unresponsive'}."
    )
    return 0 if is_alive else FAILED
