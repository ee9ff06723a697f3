"""Drafting a plan, and filling in only its decisions."""

import re
import tomllib
from pathlib import Path

import efface

SHOP_SQL = (Path(__file__).parents[2] / "examples/shop-database/shop.sql").read_text()
SHOP_DECISIONS = {"customer": "mask", "address": "mask", "orders": "mask", "payment": "retain"}
SHOP_DECISIONS |= {"order_item": "retain", "newsletter": "delete"}


def create_draft(database, schema, table="customer", column="email"):
    """Run `schema`, which is split at semicolons, and return the text of a draft."""
    database.run_sql(*filter(str.strip, schema.split(";")))
    return efface.draft_plan(database.url, table=table, column=column)


def parse_reviewed_tables(draft):
    tables = tomllib.loads(draft)["tables"]
    return {name: table for name, table in tables.items() if table["action"] == "review"}


def fill_decisions(draft, default=None, **actions):
    """Replace each `review` with the table's entry in `actions`, or with `default`."""
    table_names = iter(parse_reviewed_tables(draft))

    def format_decision(_):
        action = actions.get(next(table_names), default)
        return f'action = "{action}"' + '\nreason = "TAX-LAW"' * (action == "retain")

    return re.sub(r'^action = "review"$', format_decision, draft, flags=re.MULTILINE)


def list_errors(store):
    return [finding.message for finding in store.check_plan() if finding.severity == "error"]
