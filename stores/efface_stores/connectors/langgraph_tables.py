"""LangGraph's checkpointer and store, in Postgres or SQLite, on the SQL engine."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import TableClause, func, select

from efface_stores.connectors.langgraph_export import decode_entries
from efface_stores.connectors.langgraph_orphans import OrphanRows
from efface_stores.connectors.langgraph_plan import (
    LABEL_TYPE,
    LabelExtractor,
    build_checkpoint_tables,
    build_store_tables,
    list_label_sources,
)
from efface_stores.people import ANY_TYPE, People, TableCount, TableCounts, TypedId
from efface_stores.protocol import ExportedEntry, Selection, StoreError
from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import Session, SqlDatabase, create_dialect
from efface_stores.sql.fields import Expression, Field, find_field
from efface_stores.sql.plan import Plan, PlanError
from efface_stores.sql.statements import iter_memberships

_UUID_LENGTH = 32
"""Without hyphens. A label of this length, or with an @, is not a person's id by coincidence."""
_UNLISTED_INDEX = (
    "a namespace in `store` has this person's label at index {index}, which `namespace_index` does "
    "not list. Add that index, or set `namespace_roots` to exclude such namespaces"
)
_AMBIGUOUS_LABEL = (
    "another id in `checkpoints` has the same namespace label once its dots are replaced, so the "
    "items may be someone else's. Erase this person by hand, and run `efface confirm`"
)

type _Outcomes = Mapping[str, TableCounts | StoreError]


@dataclass
class LangGraphTables(PlanConnector):
    url: str = dataclasses.field(repr=False)
    field: str = "user_id"
    """The key of `configurable` or `metadata` that holds the id, or `thread_id`."""
    namespace_index: int | list[int] | None = None
    """The index of the id among a namespace's labels. An empty list excludes the store's tables."""
    namespace_roots: list[str] | None = None
    """The first labels of the namespaces to which `namespace_index` applies. None means all."""
    dot_replacement: str = "_"
    """What the application writes for a dot in an id, since a label cannot contain one."""
    orphan_rows: Literal["keep", "delete"] = "keep"
    """What a forget does with the blobs and writes of threads that have no checkpoint."""
    scrub: bool | None = None
    """The default is True only for SQLite."""
    id_type: str | None = None

    def __post_init__(self) -> None:
        self.database = SqlDatabase(create_dialect(self.url))
        dialect_name = self.database.dialect.name
        if dialect_name == "mysql":
            raise ValueError("`url` must be postgresql://… or sqlite:////PATH")
        if dialect_name == "sqlite" and not self.url.partition(":///")[2].startswith(("/", "~")):
            raise ValueError("`url` must have an absolute path, as in sqlite:////srv/app/agent.db")
        index = self.namespace_index
        self._indexes = [index] if isinstance(index, int) else index or []
        if any(index < 0 for index in self._indexes):
            raise ValueError("`namespace_index` must be at least 0, which is the first label")
        if self.namespace_roots == []:
            raise ValueError("`namespace_roots` is empty: name labels, or leave it out")
        if not self.dot_replacement or "." in self.dot_replacement:
            raise ValueError("`dot_replacement` must not be empty or contain a dot")
        if self.orphan_rows not in ("keep", "delete"):
            raise ValueError('`orphan_rows` must be "keep" or "delete"')
        self._orphans = OrphanRows(self.database)

    @property
    def scrubs(self) -> bool:
        return self.database.dialect.name == "sqlite" if self.scrub is None else self.scrub

    @property
    def group_key(self) -> None:
        return None

    def get_plan(self) -> Plan:
        tables = build_checkpoint_tables(self.field, self.id_type or ANY_TYPE)
        return Plan(tuple(tables), is_complete=False)

    def adapt_plan(self, session: Session) -> Plan:
        """Return the plan of the tables that exist, since each component creates its own."""
        names = session.catalog.tables
        tables = list(self.get_plan().tables) if "checkpoints" in names else []
        if "store" in names and "prefix" in names["store"].columns:
            if self._indexes:
                tables += build_store_tables(self._indexes, self.namespace_roots)
            elif self.namespace_index is None and _has_rows(session, "store"):
                raise PlanError(
                    "the table store has items. Set `namespace_index` to the index of the "
                    "person's id in a namespace, or to [] if no item is personal"
                )
        if not tables:
            raise PlanError(
                "the database has no table checkpoints, nor a table store with a "
                "`namespace_index`: check `url`, and call LangGraph's setup()"
            )
        return Plan(tuple(table for table in tables if table.name in names), is_complete=False)

    def check(self) -> None:
        super().check()
        self._require_id_field()

    def _require_id_field(self) -> None:
        with self.database.open_session() as session:
            if (id_field := self._find_id_field(session)) and _has_rows(session, "checkpoints"):
                has_id = session.dialect.build_field(id_field).is_not(None)
                if not _has_rows(session, "checkpoints", has_id):
                    raise StoreError(
                        f"no checkpoint has {self.field} in its metadata: is `field` misspelt?"
                    )

    def preview_people(self, people: People) -> _Outcomes:
        labelled, errors = self._select_erasable(people)
        return {**self._add_retained_orphans(people, super().preview_people(labelled)), **errors}

    def erase_people(self, people: People) -> _Outcomes:
        labelled, errors = self._select_erasable(people)
        outcomes = super().erase_people(labelled)
        if self.orphan_rows == "delete" and not people.may_have_holds():
            self._orphans.delete_rows()
        return {**self._add_retained_orphans(people, outcomes), **errors}

    def _add_retained_orphans(self, people: People, outcomes: _Outcomes) -> _Outcomes:
        """Count the orphan rows that stay for each of `people`, since they may be anyone's."""
        if self.field == "thread_id":  # The plan matches them like any other row.
            return outcomes
        if self.orphan_rows == "delete" and not people.may_have_holds():
            return outcomes
        reason = "NO-CHECKPOINT" if self.orphan_rows == "keep" else "LEGAL-HOLD"
        retained = [
            TableCount(name, "retained", sum(threads.values()), reason)
            for name, threads in self._orphans.count_rows().items()
        ]
        if not retained:
            return outcomes
        return {
            key: outcome if isinstance(outcome, StoreError) else [*outcome, *retained]
            for key in people.ids
            for outcome in [outcomes.get(key, ())]
        }

    def _select_erasable(self, people: People) -> tuple[People, dict[str, StoreError]]:
        """Add the labels of `people`, and split off those whom the settings would misidentify."""
        # Store items make a result non-empty, after which the worker does not run `check`.
        self._require_id_field()
        labelled, errors = self._exclude_ambiguous(self._add_labels(people))
        errors |= self._find_unlisted_labels(labelled)
        ids = {key: typed_ids for key, typed_ids in labelled.ids.items() if key not in errors}
        return replace(labelled, ids=ids), errors

    def _find_unlisted_labels(self, people: People) -> dict[str, StoreError]:
        """Return an error for each person whose address or UUID is a label at another index.

        A namespace that has such an id at a listed index belongs to that id, and is skipped.
        """
        keys_by_label = defaultdict[str, list[str]](list)
        for key, typed_ids in people.ids.items():
            for id_type, value in typed_ids:
                if id_type == LABEL_TYPE and ("@" in value or len(value) >= _UUID_LENGTH):
                    keys_by_label[value].append(key)
        if not keys_by_label:
            return {}
        with self.database.open_session() as session:
            if not (store := session.catalog.tables.get("store")) or "prefix" not in store.columns:
                return {}
            prefix = _build_table(session, "store", "prefix").c.prefix
            query = select(prefix).distinct()
            for index in self._indexes:
                listed = LabelExtractor(index, None)(prefix, session.dialect.name)
                query = query.where(~listed.contains("@"), func.length(listed) < _UUID_LENGTH)
            namespaces = [text.split(".") for (text,) in session.read_rows(query)]
        labels = people.create_selection(frozenset(keys_by_label))
        return {
            key: StoreError(_UNLISTED_INDEX.format(index=index))
            for namespace in namespaces
            if self.namespace_roots is None or namespace[0] in self.namespace_roots
            for index, stored in enumerate(namespace)
            if (label := labels.match(stored))
            for key in keys_by_label[label]
        }

    def export_people(self, people: People) -> Iterator[ExportedEntry]:
        labelled, errors = self._select_erasable(people)
        for error in errors.values():
            raise error
        entries = list(super().export_people(labelled))
        return decode_entries(entries, self.field, _select_ids(people))

    def iter_typed_ids(self) -> Iterator[Sequence[TypedId]]:
        for page in super().iter_typed_ids():
            yield [source for typed_id in set(page) for source in self._list_sources(typed_id)]

    def _list_sources(self, typed_id: TypedId) -> list[TypedId]:
        """Return the ids that the stored `typed_id` can stand for."""
        if typed_id.type != LABEL_TYPE:
            return [typed_id]
        values = list_label_sources(typed_id.value, self.dot_replacement)
        return [TypedId(self.id_type or ANY_TYPE, value) for value in values]

    def _add_labels(self, people: People) -> People:
        if not self._indexes:
            return people

        def list_labels(ids: frozenset[TypedId]) -> set[TypedId]:
            selection = people.create_selection(frozenset(value for _, value in ids))
            return {
                TypedId(LABEL_TYPE, spelling.replace(".", self.dot_replacement))
                for spelling in selection.spellings
            }

        def find_held(ids: Collection[TypedId]) -> set[TypedId]:
            sources = {typed_id: self._list_sources(typed_id) for typed_id in ids}
            held_ids = people.find_held({item for items in sources.values() for item in items})
            return {typed_id for typed_id in ids if held_ids.intersection(sources[typed_id])}

        ids = {key: typed_ids | list_labels(typed_ids) for key, typed_ids in people.ids.items()}
        return replace(people, ids=ids, find_held=find_held)

    def _exclude_ambiguous(self, people: People) -> tuple[People, dict[str, StoreError]]:
        """Split off the people whose label is also that of an id that is not being erased."""
        keys_by_label = defaultdict[str, list[str]](list)
        for key, typed_ids in people.ids.items():
            for id_type, value in typed_ids:
                if id_type == LABEL_TYPE and self.dot_replacement.lower() in value.lower():
                    keys_by_label[value].append(key)
        selection, labels = _select_ids(people), people.create_selection(frozenset(keys_by_label))
        errors: dict[str, StoreError] = {}
        for stored in self._find_label_owners(keys_by_label):
            label = labels.match(stored.replace(".", self.dot_replacement))
            if label and not selection.match(stored):
                errors |= dict.fromkeys(keys_by_label[label], StoreError(_AMBIGUOUS_LABEL))
        ids = {key: typed_ids for key, typed_ids in people.ids.items() if key not in errors}
        return replace(people, ids=ids), errors

    def _find_label_owners(self, labels: Collection[str]) -> list[str]:
        """Return the ids in `checkpoints` that have one of `labels`, in any case."""
        if not labels:
            return []
        with self.database.open_session() as session:
            if "store" not in session.catalog.tables or not (
                id_field := self._find_id_field(session)
            ):
                return []
            label_field = replace(
                id_field,
                extract=lambda text, _: func.lower(func.replace(text, ".", self.dot_replacement)),
            )
            query = select(session.dialect.build_field(id_field)).distinct()
            query = query.select_from(_build_table(session, "checkpoints"))
            values = {(label.lower(),) for label in labels}
            return [
                stored
                for condition in iter_memberships(session.dialect, (label_field,), values)
                for (stored,) in session.read_rows(query.where(condition))
            ]

    def _find_id_field(self, session: Session) -> Field | None:
        if (table := session.catalog.find_table("checkpoints")) is None:
            return None
        return find_field(table, self.get_plan().tables[0].matches[0].column)


def _select_ids(people: People) -> Selection:
    ids = (typed_id for typed_ids in people.ids.values() for typed_id in typed_ids)
    return people.create_selection(frozenset(value for type, value in ids if type != LABEL_TYPE))


def _build_table(session: Session, name: str, *column_names: str) -> TableClause:
    return session.dialect.build_table(session.catalog.tables[name], column_names)


def _has_rows(session: Session, name: str, *conditions: Expression) -> bool:
    query = select(1).select_from(_build_table(session, name)).where(*conditions)
    return bool(session.read_rows(query.limit(1)))
