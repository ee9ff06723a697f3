"""The methods that the `features` suite calls on each interface."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from benchmarks.helpers import Stack

TEAM_SCOPES = [f"team:{number}" for number in range(10)]
"""Scopes that it may search, besides its own."""
STORE = "shop"
"""The name of the connected `sql` store, on a stack that has one."""
GRACE_PERIOD = "7d"

type Address = tuple[str, str]
type Filter = Mapping[str, Any] | None
type JsonRows = Sequence[Mapping[str, Any]]


@dataclass
class Interface:
    """A call that an interface lacks raises NotImplementedError, and leaves its cell empty."""

    name: ClassVar[str]
    stack: Stack
    scope: str
    """The scope of its writes and reads."""

    @contextmanager
    def connect(self) -> Iterator[None]:
        yield

    def write(self, key: str, value: str, sources: Sequence[Address] = ()) -> int:
        """Return the generation."""
        raise NotImplementedError

    def prepare_load(self, rows: JsonRows) -> Callable[[], int]:
        """Return a function that writes `rows`, waits for indexing and returns their count."""
        raise NotImplementedError

    def read(self, key: str) -> str:
        raise NotImplementedError

    def search(self, query: str, scopes: Sequence[str], members: Filter = None) -> list[str]:
        """Return the keys. `members` is the filter."""
        raise NotImplementedError

    def replicate(self, key: str, to: str) -> int:
        raise NotImplementedError

    def preview(self, subject: str) -> int:
        """Return the number of records."""
        raise NotImplementedError

    def forget(self, subject: str, wait: str) -> tuple[str, str]:
        """Return the request's id and status."""
        raise NotImplementedError

    def export(self, subject: str) -> dict[str, Any]:
        raise NotImplementedError

    def get_certificate(self, request_id: str) -> str:
        raise NotImplementedError

    def audit(self) -> list[Any]:
        """Return the findings."""
        raise NotImplementedError

    def count_mentions(self, subject: str) -> int:
        raise NotImplementedError

    def schedule_batch(self, subjects: Sequence[str]) -> str:
        """Submit a batch with GRACE_PERIOD, and return its id."""
        raise NotImplementedError

    def cancel_batch(self, batch_id: str) -> int:
        """Return the number of cancelled rows."""
        raise NotImplementedError

    def get_results_csv(self, batch_id: str) -> bytes:
        raise NotImplementedError

    def get_pdf_certificate(self, batch_id: str) -> bytes:
        raise NotImplementedError

    def get_report(self, from_date: str, to_date: str, format: str) -> bytes:
        raise NotImplementedError

    def back_up_keyring(self, directory: Path) -> None:
        raise NotImplementedError

    def check_plan(self, store: str) -> bool:
        """Return whether the plan of `store` has no error."""
        raise NotImplementedError

    def preview_entries(self, subject: str) -> int | None:
        """Return the number of entries in STORE."""
        raise NotImplementedError

    def reapply_forgets(self, max_people: int) -> list[str]:
        """Erase the forgotten people in STORE, wait for `erased`, and return the requests' ids."""
        raise NotImplementedError
