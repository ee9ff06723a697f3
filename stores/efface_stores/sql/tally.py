"""Counting each person's rows by store, table and action."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from efface_stores.people import TableAction, TableCount, TableCounts
from efface_stores.sql.graph import Graph, Node
from efface_stores.sql.guards import Detachment
from efface_stores.sql.resolution import Owners, OwnersByRow, Resolution

type _Label = tuple[str, TableAction, str | None]
"""A table, an action and a reason."""

_ACTIONS: dict[str, TableAction] = {"delete": "deleted", "mask": "masked", "retain": "retained"}


class Tally:
    def __init__(self) -> None:
        self._counts = defaultdict[str, defaultdict[_Label, Counter[Owners]]](
            lambda: defaultdict(Counter)
        )

    def add_resolution(self, resolution: Resolution, *, is_first: bool) -> None:
        for node in reversed(resolution.graph.nodes):
            if node.is_changed:
                self._add_rows(resolution, node, resolution.get_pending_rows(node), None)
            elif is_first:
                self._add_rows(resolution, node, resolution.rows[node], None)
            if is_first:
                own_rows, shared_rows = resolution.rows[node], resolution.shared_rows[node]
                rows = {row: owners for row, owners in shared_rows.items() if row not in own_rows}
                self._add_rows(resolution, node, rows, "shared")

    def _add_rows(
        self, resolution: Resolution, node: Node, rows: OwnersByRow, action: TableAction | None
    ) -> None:
        if not rows or node.is_implied:
            return
        action = action or _ACTIONS[node.plan.action]
        reason = node.plan.reason if action == "retained" else None
        totals = self._counts[node.store][node.plan.name, action, reason]
        totals.update(rows.values())
        if duplicate_counts := resolution.duplicate_counts[node]:
            for row in duplicate_counts.keys() & rows.keys():
                totals[rows[row]] += duplicate_counts[row]

    def add_detachments(self, graph: Graph, detachments: Iterable[Detachment]) -> None:
        for detachment in detachments:
            store = graph.list_nodes(detachment.key.referred_table)[0].store
            for owners, row_count in detachment.row_counts:
                self._counts[store][detachment.key.table, "masked", None][owners] += row_count

    def get_outcomes(self) -> dict[str, dict[str, TableCounts]]:
        """Return the counts by store, then by person."""
        return {store: _group_by_person(counts) for store, counts in self._counts.items()}


def _group_by_person(counts: dict[_Label, Counter[Owners]]) -> dict[str, TableCounts]:
    """People with equal counts share one tuple, so the work for each is a lookup."""
    people = set[Owners]().union(*counts.values())
    for owners in [owners for owners in people if len(owners) > 1]:
        people.remove(owners)
        for person in (frozenset([key]) for key in owners):
            people.add(person)
            for totals in counts.values():
                totals[person] += totals[owners]
    vectors = list(zip(*(map(totals.get, people) for totals in counts.values()), strict=True))
    table_counts = {
        vector: tuple(
            TableCount(table, action, row_count, reason)
            for (table, action, reason), row_count in zip(counts, vector, strict=True)
            if row_count
        )
        for vector in set(vectors)
    }
    return {key: table_counts[vector] for (key,), vector in zip(people, vectors, strict=True)}
