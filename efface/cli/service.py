"""Commands that run the HTTP service and manage its tokens."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

import click

import efface
from efface.cli.command import COMMANDS, Invocation, command, with_invocation

if TYPE_CHECKING:
    from efface_registry.models import Role

_ROLES = click.Choice(["viewer", "writer", "eraser", "admin"])


def get_service_url(invocation: Invocation) -> str | None:
    from efface.local.state import get_local_url

    settings = invocation.settings
    return settings.service_url or get_local_url(settings.home)


@command("Run", "dashboard")
@click.option("--role", type=_ROLES, default="admin", show_default=True, help="What it may do.")
def print_sign_in_link(invocation: Invocation, role: Role) -> None:
    """Print a link that signs one browser in to the dashboard."""
    client = invocation.connect()
    if not (url := get_service_url(invocation)):
        raise efface.SetupError("Set service_url to the address at which `efface serve` is reached")
    link = client.sign_in_link(url, role)
    invocation.show({"url": url, "link": link}, link)


@command("Deploy", "serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8000, show_default=True)
def run_service(invocation: Invocation, host: str, port: int) -> None:
    """Run the HTTP API, the dashboard and the metrics."""
    from efface.http import server

    server.serve(invocation.settings, server.listen(host, port))


@click.group()
def token() -> None:
    """Create, list and revoke a tenant's tokens for the HTTP service."""


COMMANDS["Deploy"].append(token)


@token.command("create")
@click.option("--role", type=_ROLES, required=True, help="What it may do.")
@click.option("--name", metavar="CODE", help="What it is for, such as billing-api.")
@click.option("--days", type=click.IntRange(1, 36_500), help="Expire after this long.")
@with_invocation
def create_token(invocation: Invocation, role: Role, name: str | None, days: int | None) -> None:
    """Make a token and print it. It cannot be shown again."""
    client = invocation.connect()
    new_token = client.create_token(role, name=name, ttl=timedelta(days) if days else None)
    if not invocation.json:
        click.secho(
            f"Created {new_token.id} ({role}). Keep this: it is shown once.", dim=True, err=True
        )
    invocation.show(asdict(new_token) | {"tenant": client.tenant}, str(new_token.token))


@token.command("list")
@with_invocation
def list_tokens(invocation: Invocation) -> None:
    """List the tokens, without their secrets."""
    from efface.cli import display

    tokens = invocation.connect().tokens()
    headings = "Id", "Role", "Name", "Created", "Expires", "Revoked"
    rows = [(t.id, t.role, t.name, t.created_at, t.expires_at, t.revoked_at) for t in tokens]
    invocation.show(
        {"tokens": tokens},
        (lambda: display.print_table(headings, rows)) if tokens else "This tenant has no tokens.",
    )


@token.command("revoke")
@click.argument("id")
@with_invocation
def revoke_token(invocation: Invocation, id: str) -> None:
    """Revoke a token immediately, with its dashboard sessions."""
    invocation.connect().revoke_token(id)
    invocation.show({"revoked": id}, f"Revoked {id}.")
