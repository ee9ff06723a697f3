"""The demo's first part: a drafted plan erases a customer from a shop's SQLite database."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

import efface
from efface.cli import display
from efface.cli.demo.output import print_heading, require_condition

TENANT = "shop"

_MARY = "mary@example.com"
_ERASED_TEXTS = (b"mary@", b"okonkwo", b"larkspur")
_DECISIONS = {
    "customer": 'action = "mask"',
    "address": 'action = "mask"',
    "payment": 'action = "retain"\nreason = "TAX-LAW"',
    "newsletter": 'action = "delete"',
}
_SETTINGS = f"""
[stores.shop]
type = "sql"
url = "sqlite:///shop.db"
plan = "shop-plan.toml"
tenant = "{TENANT}"
"""
_CUSTOMERS_SQL = """
    SELECT name, email, street, (SELECT count(*) FROM payment WHERE customer_id = customer.id)
    FROM customer JOIN address ON address.id = address_id ORDER BY customer.id
"""


def create_shop(home: Path) -> Path:
    """Create the database, its plan and the settings in `home`, and return the database's path."""
    path = home / "shop.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((files(__name__) / "shop.sql").read_text("utf-8"))
    plan = efface.draft_plan(f"sqlite:///{path}", table="customer", column="email")
    for table, decision in _DECISIONS.items():
        heading = f"[tables.{table}]\n"
        plan = plan.replace(f'{heading}action = "review"', heading + decision)
    (home / "shop-plan.toml").write_text(plan, "utf-8")
    (home / "efface.toml").write_text(_SETTINGS)
    return path


def erase_customer(client: efface.Client, path: Path) -> dict[str, Any]:
    print_heading("A shop's own SQL database, with a plan that `efface plan draft` wrote")
    before = _show_customers(path)
    require_condition(_find_erased_texts(path), "the scan cannot see what is in the database")

    print_heading(f"Forgetting {_MARY}")
    receipt = client.forget_subject(_MARY, wait="scrubbed", case="DEMO-0")
    after = _show_customers(path)
    display.print_table_rows([(ack.store, item) for ack in receipt.stores for item in ack.tables])
    require_condition(after[1:] == before[1:], "another customer has changed")
    require_condition(after[0][-1] == before[0][-1], "a retained payment is lost")
    require_condition(not _find_erased_texts(path), "forgotten bytes remain in the database")

    certificate = client.certificate(receipt.id)
    claims = efface.verify(certificate, client.public_key())
    click.echo("\nHer name, e-mail address and street are gone from the raw bytes of the file.")
    click.echo(f"Her signed certificate verifies, with the status {claims['status']}.")
    return {"receipt": receipt, "certificate": certificate}


def _show_customers(path: Path) -> list[tuple[object, ...]]:
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute(_CUSTOMERS_SQL).fetchall()
    display.print_table(("Name", "E-mail", "Street", "Payments"), rows)
    return rows


def _find_erased_texts(path: Path) -> list[bytes]:
    content = path.read_bytes().lower()
    return [text for text in _ERASED_TEXTS if text in content]
