"""The interface that each compared product implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from benchmarks.helpers import Bench, Row

TOP_K = 10


class Product(ABC):
    name: ClassVar[str]
    search_modes: ClassVar[tuple[str, ...]] = ()
    """The modes that it supports, of "vector" and "hybrid"."""
    bulk_method: ClassVar[str]
    scrub_method: ClassVar[str]
    """The steps that remove deleted bytes from disk, or "" if there are none."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.directory: Path = bench.directory / self.name
        """Contains every file that the running product writes."""

    @abstractmethod
    def start(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def load(self, rows: Sequence[Row]) -> None:
        """Return once every row is searchable."""

    @abstractmethod
    def read(self, row: Row) -> str | None: ...

    def search(self, row: Row, mode: str) -> list[str]:
        """Return the top values in the scope of `row`, for its vector and, if hybrid, its query."""
        raise NotImplementedError

    @abstractmethod
    def erase(self, subject: str) -> None: ...

    @abstractmethod
    def erase_many(self, subjects: Sequence[str]) -> None: ...

    def scrub_many(self, subjects: Sequence[str]) -> None:
        """Erase `subjects`, then run the `scrub_method`."""
        raise NotImplementedError

    def wait_until_idle(self) -> None:  # noqa: B027
        """Wait for the product's background work after a deletion."""

    def list_files(self) -> Iterator[Path]:
        return (path for path in self.directory.rglob("*") if path.is_file())
