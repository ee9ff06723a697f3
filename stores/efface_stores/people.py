"""The contract for a store that holds a person under several typed ids, and in several tables."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from efface_stores.protocol import Connector, ExportedEntry, Selection, StoreError

ANY_TYPE = "*"
"""The matched type of a store without an `id_type`. It is given addresses, UUIDs and plain ids.

A connector with a field `id_type` receives that setting."""

type TableAction = Literal["deleted", "masked", "retained", "shared"]


class TypedId(NamedTuple):
    """An id in its canonical text form, such as `TypedId("customer_id", "5")`."""

    type: str
    value: str

    def __repr__(self) -> str:
        return f"TypedId(type={self.type!r})"


@dataclass(frozen=True, slots=True)
class TableCount:
    """How many of a person's rows in `table` were treated as `action` says.

    `shared` rows stay, because another person's row also refers to them.
    """

    table: str
    action: TableAction
    rows: int
    reason: str | None = None
    """For `retained`: the code that the plan gives."""


type TableCounts = Sequence[TableCount]


def _find_no_holds(ids: Collection[TypedId]) -> set[TypedId]:
    return set()


@dataclass(frozen=True)
class People:
    """The people of one call. Each is known by an opaque key, such as a request's id."""

    ids: Mapping[str, frozenset[TypedId]] = field(repr=False)
    create_selection: Callable[[frozenset[str]], Selection] = field(default=Selection, repr=False)
    """Takes id values of one type, and returns the selection that matches their stored forms."""
    find_held: Callable[[Collection[TypedId]], set[TypedId]] = field(
        default=_find_no_holds, repr=False
    )
    """Takes ids as they are stored, and returns those whose person is under a legal hold."""
    may_have_holds: Callable[[], bool] = field(default=lambda: True, repr=False)
    """Returns False if nobody is under a legal hold, so that data with no owner can be erased."""
    record_counts: Callable[[Mapping[str, TableCounts]], None] | None = field(
        default=None, repr=False
    )
    """Call it just before each commit, with the counts that `erase_people` is going to return.
    They then reach the receipt even if the process is killed after the commit."""


class PersonConnector(Connector):
    """A connector that works on whole people. Efface calls these methods in place of `purge`,
    `count`, `export` and `iter_ids`. Every result is keyed as `People.ids` is."""

    @property
    @abstractmethod
    def matched_types(self) -> frozenset[str]:
        """The id types by which it finds a person."""

    @property
    def emitted_types(self) -> frozenset[str]:
        """The id types that `resolve_people` can add, for other stores."""
        return frozenset()

    @property
    def group_key(self) -> Hashable | None:
        """Stores of one class and tenant with equal keys share a database, and are erased by one
        call of `erase_together`. None for a store that is erased alone. It does no I/O."""
        return None

    def find_missing_types(self, id_types: Collection[str]) -> frozenset[str]:
        """Return the types that it needs besides `id_types` to find all of a person's rows."""
        return frozenset()

    def resolve_people(self, people: People) -> Mapping[str, frozenset[TypedId] | StoreError]:
        """Return every id that each person's rows hold in a matched or emitted column.

        A person is found by an id of a matched or of an emitted type. An id that another person's
        row also holds is omitted. It changes nothing.
        """
        return {}

    @abstractmethod
    def preview_people(self, people: People) -> Mapping[str, TableCounts | StoreError]:
        """Return what `erase_people` would report, and change nothing."""

    @abstractmethod
    def erase_people(self, people: People) -> Mapping[str, TableCounts | StoreError]:
        """Durably erase `people`, verify that, and return the counts of each.

        A person with a StoreError is left unchanged. One who is absent from the result has no rows.
        """

    @classmethod
    def erase_together(
        cls, stores: Mapping[str, Self], people: Mapping[str, People]
    ) -> Mapping[str, Mapping[str, TableCounts | StoreError]]:
        """As `erase_people`, for `stores` with one `group_key`. All are keyed by store name."""
        return {name: store.erase_people(people[name]) for name, store in stores.items()}

    @abstractmethod
    def export_people(self, people: People) -> Iterator[ExportedEntry]:
        """Yield the rows of `people`, retained ones included."""

    @abstractmethod
    def iter_typed_ids(self) -> Iterator[Sequence[TypedId]]:
        """Yield, in pages and as stored, the ids in rows that an erasure would still change.

        Rows that are already masked, or are retained, are omitted.
        """
