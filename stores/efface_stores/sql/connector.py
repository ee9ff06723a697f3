"""The base class of every store that a plan describes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Literal, Self

from efface_stores.people import People, PersonConnector, TableCounts, TypedId
from efface_stores.protocol import ExportedEntry, PlanDrift, Purged, Residue, Selection, StoreError
from efface_stores.sql.catalog import Catalog
from efface_stores.sql.checks import Finding, check_schema, find_missing_indexes
from efface_stores.sql.database import Session, SqlDatabase
from efface_stores.sql.erasure import erase_people
from efface_stores.sql.graph import Graph
from efface_stores.sql.live_checks import check_statements
from efface_stores.sql.ownership import resolve_rows
from efface_stores.sql.plan import Plan, PlanError
from efface_stores.sql.reading import iter_entries, iter_stored_ids

_STORE = ""
"""The name of a store that is used alone."""


class PlanConnector(PersonConnector):
    """A subclass is a dataclass of settings that sets `database` and implements `get_plan`."""

    database: SqlDatabase

    @abstractmethod
    def get_plan(self) -> Plan:
        """Return the plan, without using the database. Raises PlanError."""

    def adapt_plan(self, session: Session) -> Plan:
        """Return the plan to run in `session`. Override it if that depends on the catalogue."""
        return self.get_plan()

    @property
    def matched_types(self) -> frozenset[str]:
        return self.get_plan().matched_types

    @property
    def emitted_types(self) -> frozenset[str]:
        return self.get_plan().emitted_types

    def find_missing_types(self, id_types: Collection[str]) -> frozenset[str]:
        plan = self.get_plan()
        return plan.find_missing_types(id_types) if plan.is_complete else frozenset()

    @property
    def group_key(self) -> Hashable:
        return self.database.dialect.group_key

    @property
    def method(self) -> Literal["deleted", "masked"]:
        is_masking = any(table.action == "mask" for table in self.get_plan().tables)
        return "masked" if is_masking else "deleted"

    @cached_property
    def _graphs(self) -> dict[tuple[str, ...], tuple[Graph, list[Finding]]]:
        return {}

    @contextmanager
    def _open_graph(
        self, stores: Mapping[str, Self], *, is_write: bool = False, is_strict: bool = True
    ) -> Iterator[tuple[Session, Graph]]:
        """Yield a transaction. With `is_strict`, raise StoreError if it could overlook rows."""
        names = [table.name for store in stores.values() for table in store.get_plan().tables]
        with self.database.open_session(names, is_write=is_write) as session:
            plans = {name: store.adapt_plan(session) for name, store in stores.items()}
            graph, findings = self._graphs.get(tuple(stores), (None, []))
            if graph is None or graph.catalog is not session.catalog or graph.plans != plans:
                graph = Graph(plans, session.catalog)
                findings = check_schema(graph)
                self._graphs[tuple(stores)] = (graph, findings)
            if is_strict:
                _raise_findings([finding for finding in findings if finding.blocks_erasure])
            yield session, graph

    def read_catalog(self) -> Catalog:
        """Return the live schema. Raises StoreError if the database cannot be read."""
        with self.database.open_session(
            [table.name for table in self.get_plan().tables]
        ) as session:
            return session.catalog

    def check_plan(self, *, normalised_ids: bool = False) -> list[Finding]:
        """Compare the plan with the live database, change nothing, and return errors first.

        `normalised_ids` is the store's setting, with which a plain index suffices. Raises
        StoreError if the database cannot be reached or is read-only.
        """
        try:
            with self._open_graph({_STORE: self}, is_write=True, is_strict=False) as opened:
                session, graph = opened
                findings = [
                    *self._graphs[_STORE,][1],
                    *check_statements(session, graph),
                    *find_missing_indexes(graph, session.dialect, is_exact=normalised_ids),
                ]
        except PlanError as error:
            return [Finding("error", "plan", None, str(error), blocks_erasure=True)]
        return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)

    def check(self) -> None:
        _raise_findings([finding for finding in self.check_plan() if finding.severity == "error"])

    def resolve_people(self, people: People) -> Mapping[str, frozenset[TypedId] | StoreError]:
        with self._open_graph({_STORE: self}, is_strict=False) as (session, graph):
            resolution = resolve_rows(session, graph, {_STORE: people}, collects_ids=True)
        found_keys = {
            key for rows in resolution.rows.values() for owners in rows.values() for key in owners
        }
        ids = defaultdict[str, set[TypedId]](set)
        for (_, id_type), owners_by_id in resolution.ids.items():
            for value, owners in owners_by_id.items():
                for key in owners & found_keys:
                    ids[key].add(TypedId(id_type, value))
        return {key: frozenset(typed_ids) for key, typed_ids in ids.items()}

    def preview_people(self, people: People) -> Mapping[str, TableCounts | StoreError]:
        open_graph = partial(self._open_graph, {_STORE: self})
        return erase_people(open_graph, {_STORE: people}, is_preview=True)[_STORE]

    def erase_people(self, people: People) -> Mapping[str, TableCounts | StoreError]:
        return self.erase_together({_STORE: self}, {_STORE: people})[_STORE]

    @classmethod
    def erase_together(
        cls, stores: Mapping[str, Self], people: Mapping[str, People]
    ) -> Mapping[str, Mapping[str, TableCounts | StoreError]]:
        first_store = next(iter(stores.values()))
        return erase_people(partial(first_store._open_graph, stores, is_write=True), people)

    def export_people(self, people: People) -> Iterator[ExportedEntry]:
        with self._open_graph({_STORE: self}) as (session, graph):
            entries = list(iter_entries(resolve_rows(session, graph, {_STORE: people})))
        yield from entries

    def iter_typed_ids(self) -> Iterator[Sequence[TypedId]]:
        with self._open_graph({_STORE: self}, is_strict=False) as (session, graph):
            pages = iter_stored_ids(session, graph)
            if session.dialect.name != "sqlite":
                yield from pages
                return
            buffered_pages = list(pages)  # An open read would block the application's writes.
        yield from buffered_pages

    def _convert_selection(self, selection: Selection) -> People:
        """Return one person for each id of `selection`, keyed by that id."""

        def find_held(ids: Collection[TypedId]) -> set[TypedId]:
            held_values = selection.find_held([typed_id.value for typed_id in ids])
            return {typed_id for typed_id in ids if typed_id.value in held_values}

        plan = self.get_plan()
        types = {match.id_type for table in plan.tables for match in table.matches}
        return People(
            {id: frozenset([TypedId(_choose_type(id, types), id)]) for id in selection.ids},
            lambda ids: Selection(ids, selection.normalise, get_spellings=selection.get_spellings),
            find_held,
        )

    def count(self, selection: Selection) -> int:
        outcomes = _sum_changes(self.preview_people(self._convert_selection(selection)))
        for outcome in outcomes.values():
            if isinstance(outcome, StoreError):
                raise outcome
        return sum(outcome for outcome in outcomes.values() if isinstance(outcome, int))

    def purge(self, selection: Selection) -> Purged:
        return _sum_changes(self.erase_people(self._convert_selection(selection)))

    def export(self, selection: Selection) -> Iterable[ExportedEntry]:
        return self.export_people(self._convert_selection(selection))

    def iter_ids(self) -> Iterator[Sequence[str]]:
        return ([typed_id.value for typed_id in page] for page in self.iter_typed_ids())

    def find_scrub_obstacles(self) -> list[Residue]:
        if not self.scrubs:
            return []
        with self.database.open_session() as session:
            return session.dialect.find_scrub_obstacles(session.connection)

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        if not self.scrubs:
            return
        with self._open_graph({_STORE: self}, is_strict=False) as (_, graph):
            names = [node.table.name for node in graph.nodes if node.is_changed]
            names += [name for name, plans in graph.table_plans.items() if plans[0].detach]
            tables = [graph.catalog.tables[name] for name in dict.fromkeys(names)]
        self.close()  # On PostgreSQL, its session has the WAL segment of the erasure open.
        with self.database.convert_errors():
            yield from self.database.dialect.scrub_tables(tables, again=again)

    def close(self) -> None:
        self.database.close()


def _raise_findings(findings: Sequence[Finding]) -> None:
    if findings:
        suffix = f" (and {len(findings) - 1} more: run `efface plan check`)" * (len(findings) > 1)
        has_drift = any(finding.kind == "drift" for finding in findings)
        raise (PlanDrift if has_drift else StoreError)(findings[0].message + suffix)


def _choose_type(id: str, types: set[str]) -> str:
    """Return the type of the untyped `id`. Addresses and UUIDs are recognised by their form."""
    if len(types) == 1:
        return next(iter(types))
    if "@" in id and "email" in types:
        return "email"
    if len(id) in (32, 36) and "uuid" in types:
        return "uuid"
    if len(other_types := types - {"email", "uuid"}) > 1:
        raise StoreError(f"an id needs a type, one of {', '.join(sorted(other_types))}")
    return next(iter(other_types), "")


def _sum_changes(outcomes: Mapping[str, TableCounts | StoreError]) -> dict[str, int | StoreError]:
    totals = {
        key: outcome
        if isinstance(outcome, StoreError)
        else sum(count.rows for count in outcome if count.action in ("deleted", "masked"))
        for key, outcome in outcomes.items()
    }
    return {key: total for key, total in totals.items() if total}
