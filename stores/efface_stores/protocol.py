"""The contracts for stores that Efface fills (`Store`) or only purges (`Connector`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, Protocol


class StoreError(Exception):
    """A store's failure. The message is logged and displayed, so it must hold no user data."""


class PlanDrift(StoreError):
    """Raised by `check` when the store's schema has a table or column that its plan lacks."""


class CollectionMissing(StoreError):
    """A vector database has no collection with the configured name."""


class StoreCorrupt(StoreError):
    """A scope's files cannot be read. Efface drops the scope and fills it from the primary."""

    def __init__(self, scope: int) -> None:
        super().__init__(f"the files of scope {scope} are damaged")
        self.scope = scope


@dataclass(frozen=True, slots=True)
class Entry:
    """One generation of a record. A store learns neither its key nor its scope's name."""

    generation: int
    scope: int
    value: str = field(repr=False)
    """The record's value, as JSON."""
    text: str = field(repr=False)
    """The words in the value, for searching."""
    vector: bytes | None = field(default=None, repr=False)
    """Little-endian float32, not normalised."""


@dataclass(frozen=True, slots=True)
class Residue:
    """Bytes that a scrub has not removed. `text` states what they are, the cause and the fix."""

    text: str
    lasting: bool = False
    """Whether it remains until an operator acts, so that callers must not wait for it."""
    blocking: bool = False
    """Whether the scrub is suspended, and retries the same step when it is resumed."""
    external: bool = False
    """Whether it is a copy outside the store, such as a WAL archive, that no scrub can reach. It
    raises no alarm, and certificates name it until its retention has passed or its removal is
    confirmed."""


class Store(Protocol):
    """One process writes to a store, from one thread. A call that returns is durable."""

    def add(self, entries: Sequence[Entry]) -> None:
        """Store `entries`. Idempotent: adding a generation twice leaves one copy."""

    def purge(self, targets: Mapping[int, Collection[int]]) -> set[int]:
        """Remove the generations in `targets`, keyed by scope, and return those that existed.

        Verify the removal before returning, and raise StoreError if any remains.
        """

    def drop(self, scope: int) -> None:
        """Remove every entry of `scope`, even if its files are unreadable."""

    def scopes(self) -> Iterable[int]:
        """Return every scope that has stored data."""

    def generations(self, scope: int) -> Sequence[int]:
        """Return the generations stored for `scope`, with a duplicate for each extra copy."""

    def scrub(self, scopes: Collection[int]) -> Iterable[Residue | None]:
        """Remove the bytes of every entry that was purged or dropped from `scopes`.

        Yield None between short steps, where the worker runs other calls such as `purge`. Yield a
        Residue for any bytes that remain.
        """

    def close(self) -> None:
        """Release files and connections."""


def _find_no_holds(stored_values: Collection[str]) -> set[str]:
    return set()


@dataclass(frozen=True)
class Selection:
    """The subject ids, or the tracked references, that a connector must match."""

    ids: frozenset[str] = field(repr=False)
    normalise: Callable[[str], str | None] | None = None
    """Converts a stored value to its id. None if matching is exact."""
    requests: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """The ids of each request, by the id on its receipt. Empty in a preview."""
    find_held: Callable[[Collection[str]], set[str]] = field(default=_find_no_holds, repr=False)
    """Takes stored values, and returns those whose person is under a legal hold."""
    get_spellings: Callable[[str], Sequence[str]] | None = field(default=None, repr=False)
    """Returns every normal form of a subject's id, the canonical one first. None for references."""

    @property
    def exact(self) -> bool:
        """Whether `spellings` can be looked up as they are, with no need to scan."""
        return self.normalise is None

    @cached_property
    def spellings(self) -> Mapping[str, str]:
        """Every normal form of the ids, mapped to its id. A UUID has two, for example."""
        alternatives = {
            spelling: id for id in sorted(self.ids) for spelling in self._list_spellings(id)
        }
        return alternatives | {id: id for id in self.ids}

    def _list_spellings(self, id: str) -> Sequence[str]:
        normalised = (self.normalise and self.normalise(id)) or id
        return self.get_spellings(normalised) if self.get_spellings else (normalised,)

    def match(self, stored: str) -> str | None:
        """Return the member of `ids` that the value `stored` matches, or None."""
        id = self.spellings.get(stored)
        if id is None and self.normalise and (normalised := self.normalise(stored)):
            return self.spellings.get(normalised)
        return id

    def merge_spellings(self, purged: Purged) -> Purged:
        """Return `purged` with one combined result for all ids that spell the same subject.

        `match` attributes an entry to one id, but an error must keep every such request open.
        """
        results: dict[str, int | StoreError] = {}
        for id, result in purged.items():
            canonical = self._list_spellings(id)[0]
            previous = results.get(canonical, 0)
            if isinstance(previous, int):
                results[canonical] = previous + result if isinstance(result, int) else result
        canonical_ids = {id: self._list_spellings(id)[0] for id in self.ids}
        return {id: results[key] for id, key in canonical_ids.items() if key in results}

    def integers(self, bounds: range = range(-(2**63), 2**63)) -> dict[int, str]:
        """Map integers within `bounds` to the ids that are their plain form: "7", not "007"."""
        ids_by_number = {}
        for id in self.ids:
            if len(id) <= 20 and id.removeprefix("-").isdecimal():
                number = int(id)
                if str(number) == id and number in bounds:
                    ids_by_number[number] = id
        return ids_by_number


class Deferred(Exception):
    """Raised by `purge` when another system has accepted the request and will confirm it later."""

    def __init__(self, resend_seconds: float) -> None:
        super().__init__("it has taken the request, and has yet to confirm it")
        self.resend_seconds = resend_seconds


@dataclass(frozen=True, slots=True)
class ExportedEntry:
    """One row, document or object of a person, for their export."""

    table: str | None
    """The table, collection or file that holds it. It must not be personal."""
    data: Mapping[str, object] = field(repr=False)
    """Values that `msgspec` can encode as JSON. Any other is exported as its `str`."""
    shared: bool = False
    """Whether it is also about someone else, so that it needs a review before disclosure."""


type Purged = Mapping[str, int | StoreError]
"""For each id that had entries: the count removed, or the error that prevented removal."""


class Connector(ABC):
    """A store that the application fills.

    Implement it as a dataclass whose fields are its settings. The constructor must do no I/O.
    """

    batch_size: ClassVar[int] = 10_000
    """The maximum number of requests in one `purge` call."""

    @property
    def method(self) -> Literal["deleted", "masked"]:
        """Whether `purge` deletes entries or only clears fields. Certificates state this."""
        return "deleted"

    @property
    def scrubs(self) -> bool:
        """Whether `remove_bytes` clears the store's files. Certificates state this."""
        return False

    @abstractmethod
    def count(self, selection: Selection) -> int | None:
        """Return how many entries `purge(selection)` would remove, or None if that is unknown."""

    @abstractmethod
    def purge(self, selection: Selection) -> Purged:
        """Durably remove the entries that match `selection`, verify that, and return the counts.

        An id absent from the result is recorded as having no entries. Raise StoreError if that
        cannot be established.
        """

    def export(self, selection: Selection) -> Iterable[ExportedEntry] | None:
        """Return the entries that match `selection`, or None if the store cannot give them."""
        return None

    def iter_ids(self) -> Iterable[Sequence[str]] | None:
        """Return every stored id, as stored and in pages, or None if the store cannot list them.

        An audit compares them with the fences. An id may repeat.
        """
        return None

    def has_integer_ids(self) -> bool:
        """Return whether it can only hold integer ids, so that no address could ever match."""
        return False

    def check(self) -> None:
        """Raise StoreError if a purge could not work, or could overlook entries.

        It runs before every skip, so it must be cheap, pass on an empty store and change nothing.
        """
        self.count(Selection(frozenset()))

    def find_scrub_obstacles(self) -> Iterable[Residue]:
        """Return the residue that `remove_bytes` would leave, for `doctor`. Change nothing."""
        return ()

    def remove_bytes(self, *, again: bool) -> Iterable[Residue | None]:
        """Remove the bytes of every purged entry, yielding as `Store.scrub` does.

        `again` is True if the previous pass left residue and nothing has been purged since.
        """
        return ()

    def close(self) -> None:  # noqa: B027
        """Release files and connections. The connector may be used again afterwards."""
