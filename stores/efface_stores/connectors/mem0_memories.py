"""mem0: a collection of memories, its entities, and the SQLite file of history and messages."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from efface_stores.connectors.mem0_history import MEMORY_ID_TYPE, HistoryTable, ScopeExtractor
from efface_stores.connectors.shared_entries import find_held_entries
from efface_stores.people import (
    ANY_TYPE,
    People,
    TableCount,
    TableCounts,
    TypedId,
)
from efface_stores.protocol import (
    CollectionMissing,
    ExportedEntry,
    Residue,
    Selection,
    StoreError,
)
from efface_stores.sql.connector import PlanConnector
from efface_stores.sql.database import Session
from efface_stores.sql.plan import Match, Plan, TablePlan

if TYPE_CHECKING:
    from efface_stores.connectors.chroma_collection import ChromaCollection
    from efface_stores.connectors.qdrant_collection import QdrantCollection

type _VectorCollection = ChromaCollection | QdrantCollection
type _Outcomes = Mapping[str, TableCounts | StoreError]
type _OwnersByEntry = dict[Any, set[str]]
"""The keys of the people to whom each entry belongs, by the entry's id."""

_MAX_PASSES = 4
_SCOPE_FIELDS = frozenset(["user_id", "agent_id", "run_id"])
_UNATTRIBUTED_HISTORY_ERROR = (
    "`history` has the text of memories that the application deleted, and mem0 does not record "
    'whose they were. Set deleted_history = "clear" to clear that text for everyone, or "keep" '
    "to leave it and count it as retained"
)
_UNRELATED_HISTORY_ERROR = (
    "the file at `history_path` has no history of any memory in `collection`: is it the "
    "application's history_db_path?"
)
_QDRANT_SERVER_RESIDUE = Residue(
    "the Qdrant server keeps deleted points in files that Efface cannot reach. Connect mem0 with "
    "scrub = false to accept that",
    lasting=True,
)


class _Batch:
    """The people of one call, and their results so far."""

    def __init__(self, people: People, id_type: str) -> None:
        self._keys_by_id = defaultdict[str, set[str]](set)
        for key, typed_ids in people.ids.items():
            values = frozenset(value for _, value in typed_ids)
            for spelling in people.create_selection(values).spellings:
                self._keys_by_id[spelling].add(key)

        def find_held(values: Collection[str]) -> set[str]:
            return {value for _, value in people.find_held([TypedId(id_type, v) for v in values])}

        selection = people.create_selection(frozenset(self._keys_by_id))
        self.selection: Selection = dataclasses.replace(selection, find_held=find_held)
        self._counts = defaultdict[str, Counter[str]](Counter)
        self._errors: dict[str, StoreError] = {}

    def get_keys(self, stored_id: str) -> set[str]:
        """Return the keys of the people whom `stored_id` matches."""
        id = self.selection.match(stored_id)
        return self._keys_by_id[id] if id else set()

    def find_entries(self, collection: _VectorCollection) -> _OwnersByEntry:
        """Return the people's entries, except those that a hold keeps."""
        entries = collection.find_entries(self.selection)
        owners = {
            entry_id: {key for value in values for key in self.get_keys(value)}
            for entry_id, values in entries.items()
        }
        for entry_id, error in find_held_entries(self.selection, entries).items():
            self._errors |= dict.fromkeys(owners.pop(entry_id), error)
        return owners

    def add_entries(self, collection: _VectorCollection, entries: _OwnersByEntry) -> None:
        for keys in entries.values():
            for key in keys:
                self._counts[key][collection.collection] += 1

    def add_outcomes(self, outcomes: _Outcomes) -> None:
        for key, outcome in outcomes.items():
            if isinstance(outcome, StoreError):
                self._errors[key] = outcome
            else:
                self._counts[key].update({count.table: count.rows for count in outcome})

    def get_outcomes(self, keys: Collection[str], common: TableCounts) -> _Outcomes:
        """Return the results of the people `keys`, each with the counts `common` appended."""
        counts = {
            key: [TableCount(table, "deleted", rows) for table, rows in self._counts[key].items()]
            for key in keys
        }
        return {key: [*own, *common] for key, own in counts.items() if own or common} | self._errors


@dataclass
class Mem0Memories(PlanConnector):
    """Its own plan covers `messages`. Each method extends that to the other three parts."""

    history_path: Path
    """mem0's `history_db_path`."""
    vector_store: Literal["qdrant", "chroma"] = "qdrant"
    collection: str = "mem0"
    path: Path | None = None
    url: str | None = None
    api_key: str | None = dataclasses.field(default=None, repr=False)
    field: Literal["user_id", "agent_id", "run_id"] = "user_id"
    deleted_history: Literal["clear", "keep"] | None = None
    """What a forget does with the text of deleted memories that it cannot attribute to the person.
    With None, it fails while there is such text whose owner is unknown."""
    scrub: bool = True
    id_type: str | None = None

    def __post_init__(self) -> None:
        if self.deleted_history not in (None, "clear", "keep"):
            raise ValueError('`deleted_history` must be "clear" or "keep"')
        self._id_type = self.id_type or ANY_TYPE
        self._history = HistoryTable(Path(self.history_path))
        self.database = self._history.database
        self._is_history_scrubbed = False
        self._memories = self._create_collection(self.collection)
        self._entities = self._create_collection(f"{self.collection}_entities")

    def _create_collection(self, name: str) -> _VectorCollection:
        options: dict[str, Any] = {"path": self.path, "url": self.url, "api_key": self.api_key}
        if self.vector_store == "chroma":
            from efface_stores.connectors.chroma_collection import ChromaCollection

            return ChromaCollection(name, field=self.field, **options)
        from efface_stores.connectors.qdrant_collection import QdrantCollection

        return QdrantCollection(name, field=self.field, **options)

    def _share_client(self) -> AbstractContextManager[None]:
        """Local Qdrant loads every point whenever a client opens it."""
        if self.vector_store == "chroma":
            return nullcontext()
        from efface_stores.connectors.qdrant_collection import share_client

        return share_client(self._memories, self._entities)  # type: ignore[arg-type]

    def get_plan(self) -> Plan:
        match = Match("session_scope", self._id_type, ScopeExtractor(self.field))
        return Plan((TablePlan("messages", "delete", (match,)),), is_complete=False)

    def adapt_plan(self, session: Session) -> Plan:
        """The file of an older mem0 has no `messages`."""
        has_messages = "messages" in session.catalog.tables
        return self.get_plan() if has_messages else Plan((), is_complete=False)

    @property
    def group_key(self) -> None:
        return None

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        self._memories.check()
        self._history.check()
        super().check()
        self._require_attributed_history()

    def preview_people(self, people: People) -> _Outcomes:
        batch = _Batch(people, self._id_type)
        with self._share_client():
            self._require_attributed_history()
            memories = batch.find_entries(self._memories)
            self._require_related_history(memories)
            batch.add_entries(self._memories, memories)
            with suppress(CollectionMissing):  # mem0 creates it on first use.
                batch.add_entries(self._entities, batch.find_entries(self._entities))
            deleted = self._find_deleted_memories(batch)
        batch.add_outcomes(self._history.preview_people(_group_memory_ids(memories | deleted)))
        batch.add_outcomes(super().preview_people(people))
        return batch.get_outcomes(people.ids, self._count_retained_history(people, deleted))

    def erase_people(self, people: People) -> _Outcomes:
        batch = _Batch(people, self._id_type)
        with self._share_client():
            self._require_attributed_history()
            self._erase_entries(batch, self._memories)
            # Only an entity relates a deleted memory to a person, so the entity must outlive it.
            if deleted := self._find_deleted_memories(batch):
                self._erase_history(batch, deleted)
            with suppress(CollectionMissing):
                self._erase_entries(batch, self._entities)
            self._require_attributed_history()  # The application may have deleted one meanwhile.
        batch.add_outcomes(super().erase_people(people))
        if self.deleted_history == "clear" and not people.may_have_holds():
            self._history.mask_deleted_rows()
        if retained := self._count_retained_history(people):
            self._memories.check()  # The worker runs the check only after an empty result.
        return batch.get_outcomes(people.ids, retained)

    def _iter_entity_links(self, selection: Selection | None = None) -> Iterator[tuple[str, str]]:
        """Yield a memory's id and its owner's, from the entities of `selection`, or of everyone.

        mem0 leaves these links if it deletes a memory before the process has used an entity.
        """
        with suppress(CollectionMissing):
            for entry in self._entities.export(selection or _select_all(self._entities)):
                payload: Any = entry.data[
                    "payload" if self.vector_store == "qdrant" else "metadata"
                ]
                # An entity with a second scope field also links memories that have only that one.
                if {name for name in _SCOPE_FIELDS if payload.get(name)} == {self.field}:
                    for memory_id in payload.get("linked_memory_ids") or ():
                        yield memory_id, str(payload[self.field])

    def _find_deleted_memories(self, batch: _Batch) -> _OwnersByEntry:
        """Return the deleted memories that have text in `history`, and that an entity links."""
        if not (row_counts := self._history.count_deleted_rows()):
            return {}
        return {
            memory_id: batch.get_keys(owner)
            for memory_id, owner in self._iter_entity_links(batch.selection)
            if memory_id in row_counts
        }

    def _require_attributed_history(self) -> None:
        """Raise StoreError if a deleted memory has no known owner, and no setting covers it."""
        if self.deleted_history or not (memory_ids := set(self._history.count_deleted_rows())):
            return
        memory_ids.difference_update(memory_id for memory_id, _ in self._iter_entity_links())
        if memory_ids:
            raise StoreError(_UNATTRIBUTED_HISTORY_ERROR)

    def _require_related_history(self, memories: _OwnersByEntry) -> None:
        """Raise StoreError if neither `memories` nor any other memory has a row in `history`.

        A purge that was killed has deleted the rows of `memories`, so these alone prove nothing.
        """
        if not memories or self._history.has_any_memory(memories):
            return
        all_ids = self._memories.find_entries(_select_all(self._memories)).keys()
        if (other_ids := all_ids - memories.keys()) and not self._history.has_any_memory(other_ids):
            raise StoreError(_UNRELATED_HISTORY_ERROR)

    def _erase_entries(self, batch: _Batch, collection: _VectorCollection) -> None:
        for _ in range(_MAX_PASSES):
            if not (entries := batch.find_entries(collection)):
                return
            # Only its vector relates a memory's history to a person, so the vector must outlive it.
            if collection is self._memories:
                self._require_related_history(entries)
                self._erase_history(batch, entries)
            collection.delete_entries(list(entries))
            if collection is self._memories:  # mem0 writes a history row after its vector.
                self._erase_history(batch, entries)
            batch.add_entries(collection, entries)
        raise StoreError(f"{collection.collection} has new entries after {_MAX_PASSES} passes")

    def _erase_history(self, batch: _Batch, memories: _OwnersByEntry) -> None:
        outcomes = self._history.erase_people(_group_memory_ids(memories))
        for outcome in outcomes.values():
            if isinstance(outcome, StoreError):
                raise outcome
        batch.add_outcomes(outcomes)

    def _count_retained_history(
        self, people: People, excluded_ids: Collection[str] = ()
    ) -> TableCounts:
        """Count the rows of deleted memories that keep their text, except `excluded_ids`."""
        if self.deleted_history == "keep":
            reason = "DELETED-HISTORY"
        elif self.deleted_history == "clear" and people.may_have_holds():
            reason = "LEGAL-HOLD"
        else:
            return []
        row_counts = self._history.count_deleted_rows()
        row_count = sum(row_counts[id] for id in row_counts if id not in excluded_ids)
        return [TableCount("history", "retained", row_count, reason)] if row_count else []

    def export_people(self, people: People) -> Iterator[ExportedEntry]:
        batch = _Batch(people, self._id_type)
        with self._share_client():
            entries = list(self._memories.export(batch.selection))
            memories = {entry.data["id"]: {""} for entry in entries}
            memories |= {memory_id: {""} for memory_id in self._find_deleted_memories(batch)}
            with suppress(CollectionMissing):
                entries += self._entities.export(batch.selection)
        yield from entries
        yield from self._history.export_people(_group_memory_ids(memories))
        yield from super().export_people(people)

    def iter_typed_ids(self) -> Iterator[Sequence[TypedId]]:
        for collection in (self._memories, self._entities):
            try:
                for page in collection.iter_ids():
                    yield [TypedId(self._id_type, value) for value in page]
            except CollectionMissing:
                if collection is self._memories:
                    raise
        yield from super().iter_typed_ids()

    def find_scrub_obstacles(self) -> list[Residue]:
        if not self.scrub:
            return []
        if not self._memories.scrubs:
            return [_QDRANT_SERVER_RESIDUE]
        return list(self._memories.find_scrub_obstacles())

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        if not self.scrub:
            return
        if not (again and self._is_history_scrubbed):  # A retry may concern only the vectors.
            self._is_history_scrubbed, has_residue = False, False
            for residue in self._history.remove_bytes(again=again):
                has_residue |= bool(residue and not residue.blocking)
                yield residue
            self._is_history_scrubbed = not has_residue
        if obstacles := self.find_scrub_obstacles():
            yield from obstacles
            return
        yield from self._memories.remove_bytes(again=again)
        with suppress(CollectionMissing):
            yield from self._entities.remove_bytes(again=again)


def _select_all(collection: _VectorCollection) -> Selection:
    return Selection(frozenset(stored_id for page in collection.iter_ids() for stored_id in page))


def _group_memory_ids(memories: _OwnersByEntry) -> People:
    """Return the owners of `memories`, each identified by the ids of their memories."""
    ids = defaultdict[str, set[TypedId]](set)
    for memory_id, keys in memories.items():
        for key in keys:
            ids[key].add(TypedId(MEMORY_ID_TYPE, str(memory_id)))
    return People({key: frozenset(typed_ids) for key, typed_ids in ids.items()})
