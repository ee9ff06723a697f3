"""Commands that show that erasure happened: audits, certificates and reports."""

import logging
import textwrap
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO

import click

import efface
from efface.cli.command import FAILED, INCOMPLETE, Invocation, command

_MAX_FILE_BYTES = 64 * 1024 * 1024
_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


@command("Prove", "audit")
@click.option("--repair", is_flag=True, help="Purge orphans, and index what is missing.")
def run_audit(invocation: Invocation, repair: bool) -> int:
    """Compare every store with the registry."""
    from efface.cli import display

    with display.show_progress("Auditing", None):
        result = invocation.connect().audit(repair=repair)

    def print_audit() -> None:
        for title, findings in (("Repaired", result.repaired), ("Found", result.findings)):
            if findings:
                rows = [(finding.store, finding.count, finding.meaning) for finding in findings]
                display.print_table(("Store", title, ""), rows)
        if not result.findings:
            click.echo("Every store agrees with the registry, and the ledger's chain is whole.")
        for store, reason in result.unscanned.items():
            click.echo(display.escape_text(f"{store} was not searched for people: {reason}."))
        for description, requests in (
            ("nothing", result.found_nothing),
            ("only expired records", result.found_only_expired),
        ):
            if requests.count:
                forgets = display.format_count(requests.count, "forget")
                click.echo(f"\n{forgets} found {description}. The latest:")
                click.echo("\n".join(f"  {id}" for id in requests.latest))

    invocation.show(result, print_audit)
    return INCOMPLETE if result.findings else 0


@command("Prove", "certificate")
@click.argument("id")
@click.option(
    "--output",
    type=_OUTPUT_FILE,
    metavar="FILE.pdf",
    help="Write one readable page, or the JWS if the name ends in .jws.",
)
def issue_certificate(invocation: Invocation, id: str, output: Path | None) -> None:
    """Print the signed certificate of a finished request or batch, or write it as a PDF."""
    from efface_registry.filesystem import replace_file

    if output is None:
        certificate = invocation.connect().certificate(id)
        invocation.show({"certificate": certificate}, certificate)
        return
    _check_output(output, ".pdf", ".jws")
    client = invocation.connect()
    is_pdf = output.suffix.lower() == ".pdf"
    data = client.render_certificate(id) if is_pdf else f"{client.certificate(id)}\n".encode()
    replace_file(output, data)
    invocation.show({"output": output}, f"Wrote {output}.")


@command("Prove", "report")
@click.option("--from", "from_date", required=True, metavar="DATE", help="The first day, in UTC.")
@click.option("--to", "to_date", required=True, metavar="DATE", help="The last day, included.")
@click.option(
    "--output",
    type=_OUTPUT_FILE,
    required=True,
    metavar="FILE",
    help="FILE.csv lists every request, and FILE.pdf has the totals.",
)
def write_report(invocation: Invocation, from_date: str, to_date: str, output: Path) -> None:
    """Report a period's requests, outcomes and deadlines, for a regulator."""
    from efface.cli import display

    _check_output(output, ".csv", ".pdf")
    with display.show_progress("Writing the report", None):
        invocation.connect().write_report(from_date, to_date, output)
    invocation.show({"output": output}, f"Wrote {output}.")


def _check_output(output: Path, *suffixes: str) -> None:
    if output.suffix.lower() not in suffixes:
        raise efface.InvalidInput(f"--output must end in {' or '.join(suffixes)}")
    if not output.parent.is_dir():
        raise efface.InvalidInput("The directory of --output does not exist")


@command("Prove", "public-key")
def print_public_key(invocation: Invocation) -> None:
    """Print the key with which certificates are verified."""
    from efface.certificates import get_public_pem
    from efface_registry.config.keys import read_signing_key

    pem = get_public_pem(read_signing_key(invocation.settings))
    invocation.show({"public_key": pem}, pem.rstrip())


@command("Prove", "verify")
@click.argument("file", type=click.File("rb"))
@click.option("--key", type=click.File("rb"), required=True, metavar="PEM", help="The public key.")
def verify_certificate(invocation: Invocation, file: BinaryIO, key: BinaryIO) -> int:
    """Check a certificate, as JWS or PDF, offline, and print what it states."""
    from efface.certificates import decode_text

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It logs parts of a malformed file.
    try:
        claims = efface.verify(_read_file(file, "FILE"), decode_text(_read_file(key, "--key")))
    except efface.CertificateAltered as error:
        signed_claims = error.claims
        document = {"error": type(error).__name__, "message": str(error), "retryable": False}
        heading = (
            "This PDF was altered. Ignore its page: only the claims printed here are verified."
        )
        invocation.show(
            document | {"claims": signed_claims}, lambda: _print_claims(heading, signed_claims)
        )
        click.echo(f"efface: {error}", err=True)
        return FAILED
    invocation.show(claims, lambda: _print_claims("The signature is good. It states:", claims))
    return 0


def _read_file(file: BinaryIO, parameter: str) -> bytes:
    data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise efface.InvalidInput(
            f"{parameter} exceeds the limit of {_MAX_FILE_BYTES // 2**20} MiB"
        )
    return data


def _print_claims(heading: str, claims: dict[str, Any]) -> None:
    from efface.certificates import list_methods
    from efface.cli import display
    from efface.documents.statement import build_statement
    from efface.scrub_limits import describe_limits

    def print_section(title: str, lines: Sequence[str]) -> None:
        if lines:
            click.echo(display.escape_text("\n  ".join([f"\n{title}", *lines])))

    statement = build_statement(claims)
    click.echo(f"{heading}\n\n{statement.headline}.\n{textwrap.fill(statement.summary, 100)}\n")
    ledger_entry = f"{claims['position']}, hash {claims['hash']}" if "hash" in claims else None
    display.print_fields(
        dict(statement.references + statement.times)
        | {"Status": claims.get("status"), "Ledger entry": ledger_entry}
    )
    click.echo()
    display.print_table(("System", "Result", "Details"), map(astuple, statement.actions))
    print_section("Limits:", statement.limits)
    methods = [
        f"{name}: {display.describe_method(method)}" for name, method in list_methods(claims)
    ]
    print_section("Methods:", methods)
    print_section("Residue:", claims.get("residue", []))
    print_section("Other copies, when it was issued:", describe_limits(claims))
