"""The comments of a draft: why a table is there, and which actions its constraints allow."""

from collections.abc import Iterator

from efface_stores.sql import names
from efface_stores.sql.catalog import Table
from efface_stores.sql.drafting.masks import MaskSuggestion
from efface_stores.sql.drafting.traversal import Route, Traversal
from efface_stores.sql.triggers import format_names

HEADER = """\
# An erasure plan, drafted from names and constraints. No row was read, so check each table.
# Replace every "review" with one of these actions, and then run `efface plan check`:
#
#   delete   Deletes the person's rows.
#   mask     Applies `set` and `set_null` to them. The columns in `keep` stay.
#   retain   Leaves them, and reports them in the certificate. Add a code: reason = "TAX-LAW".
#   ignore   The table does not hold the person. Also ignore the tables that join only to it.
#
# Keys that the chosen action does not use have no effect. `detach` lists foreign keys that are set
# to NULL in a row that stays, when the row that they refer to is deleted."""
IGNORED_HEADER = "# No route leads from the person to the remaining tables. Confirm each."

_RECORD_NOUNS = {"payment", "invoice", "refund", "transaction", "charge", "receipt", "ledger"}


def iter_route_notes(traversal: Traversal, route: Route, masks: MaskSuggestion) -> Iterator[str]:
    """Yield the sentences for a table under review."""
    table = route.table
    if table is traversal.root:
        yield "Each row is one person."
    elif route.matches:
        yield f"The column {' or '.join(route.matches)} may hold the person's id."
    for reference in route.owners:
        columns, parent = ", ".join(reference.columns), reference.parent.name
        if reference.key:
            yield f"{columns} refers to the person's rows of {parent}."
        else:
            yield f"{columns} has no foreign key, but its name suggests {parent}: confirm that."
    for reference in route.referrers:
        yield f"{reference.label} refers to it{'' if reference.key else ', by its name'}."
    if route.referrers:
        yield "A row to which someone else's row also refers is left unchanged."
        for reference in traversal.incoming[table.name]:
            if not reference.key and reference not in route.referrers:
                yield f"That excludes {reference.label}, until it has a foreign key."
    if table.kind == "partitioned":
        yield "This covers all of its partitions."
    yield from _iter_unfollowed_notes(traversal, table)
    yield from _iter_constraint_notes(traversal, route, masks)
    if masks.unsolved_columns:
        columns = ", ".join(masks.unsolved_columns)
        yield f"No mask was found for {columns}: to mask the table, add each to `set` or `keep`."
    elif not masks.values:
        yield "No column looks personal, so mask would leave its rows unchanged."
    if not _RECORD_NOUNS.isdisjoint(names.get_singular_words(table)):
        yield "Choose retain if the law requires these records, and otherwise delete."
    else:
        yield "Choose delete, or mask if the rows must stay."


def _iter_constraint_notes(
    traversal: Traversal, route: Route, masks: MaskSuggestion
) -> Iterator[str]:
    blocking = [
        reference
        for reference in traversal.incoming[route.table.name]
        if reference.key and not reference.nullable_columns
        if not route.referrers or reference in route.referrers
    ]
    if children := dict.fromkeys(reference.child.name for reference in blocking):
        yield f"Delete works only if the rows of {', '.join(children)} are deleted too."
    for reference in blocking:
        is_cascaded = reference.key and reference.key.on_update == "CASCADE"
        if not is_cascaded and not masks.values.keys().isdisjoint(reference.parent_columns):
            yield f"So does mask, for {reference.child.name}, since it changes the key."
    triggers = [item for item in route.table.triggers if item.events != {"INSERT"}]
    if triggers:
        yield f"`plan check` reports if the trigger {format_names(triggers)} writes other rows."


def _iter_unfollowed_notes(traversal: Traversal, table: Table) -> Iterator[str]:
    route = traversal.routes.get(table.name)
    for reference in traversal.outgoing[table.name]:
        parent_route = traversal.routes.get(reference.parent.name)
        if not parent_route or reference in (
            *parent_route.referrers,
            *(route.owners if route else ()),
        ):
            continue
        if not parent_route.referrers:
            yield (
                f"{', '.join(reference.columns)} is not followed from {reference.parent.name}, "
                "since such a row may be someone else's."
            )


def iter_ignored_notes(traversal: Traversal, table: Table) -> Iterator[str]:
    """Yield the sentences for an ignored table that has some connection to people."""
    yield from _iter_unfollowed_notes(traversal, table)
    if table.kind == "materialized view":
        yield "A materialized view cannot be changed. If it holds people, refresh it on a schedule."
    elif emails := [column.name for column in table.columns.values() if names.is_email(column)]:
        yield (
            f"{', '.join(emails)} seems to belong to other people. If it can be the person's, "
            "add `match` and choose an action."
        )
    for name, column in table.columns.items():
        is_polymorphic = name.endswith("_id") and f"{name[:-3]}_type" in table.columns
        if column.kind == "json" or is_polymorphic:
            yield f"Check whether {name} can hold the person's id."
