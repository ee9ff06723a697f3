"""The command that runs the MCP server."""

import click

import efface
from efface.cli.command import Invocation, command


@command("Deploy", "mcp")
@click.option(
    "--scope", metavar="SCOPE", multiple=True, help="A scope to read, write and forget keys in."
)
@click.option("--read-scope", metavar="SCOPE", multiple=True, help="A scope only to read.")
@click.option("--may-forget-scopes", is_flag=True, help="Let it forget a whole --scope.")
@click.option(
    "--may-forget", metavar="ID", multiple=True, help="A person whom it may forget everywhere."
)
@click.option("--may-forget-anyone", is_flag=True, help="Let it forget any person everywhere.")
@click.option(
    "--ticket", type=click.IntRange(0), metavar="N", help="From reinstate: goes with every write."
)
def serve_mcp(
    invocation: Invocation,
    scope: tuple[str, ...],
    read_scope: tuple[str, ...],
    may_forget_scopes: bool,
    may_forget: tuple[str, ...],
    may_forget_anyone: bool,
    ticket: int | None,
) -> None:
    """Serve an agent over MCP on stdio, confined to the scopes given."""
    import asyncio

    from efface.extras import require_extra
    from efface.mcp.grant import Grant
    from efface_workers.runtime import logs

    require_extra("mcp", "mcp")
    from efface.mcp.server import build_server, serve_stdio

    grant = Grant(
        scope,
        read_scope,
        forget_scopes=may_forget_scopes,
        forget_subjects=may_forget,
        forget_anyone=may_forget_anyone,
    )
    client = efface.AsyncClient(
        efface.Client(invocation.connect().session, invocation.tenant, "mcp")
    )
    logs.configure_logging("mcp")
    asyncio.run(serve_stdio(build_server(client, grant, ticket)))
