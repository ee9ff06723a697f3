"""What the Parquet connector needs from a file system or an object store."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from efface_stores.protocol import Residue, StoreError

TABLE_MARKERS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a Spark streaming sink",
}
_TABLE_FILES = {
    re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"): "an Iceberg table",
    re.compile(r"(^|/)ducklake-[^/]*\.parquet$"): "a DuckLake table",
}

type Writer = Callable[[IO[bytes], IO[bytes]], None]
"""Takes the original file and an empty one, and writes the replacement into the second."""


class StoredFile(NamedTuple):
    name: str
    """The path relative to `path`, with / separators. Empty for `path` itself."""
    size: int
    version: str
    """Changes whenever the content changes."""
    is_current: bool = True
    """False for an earlier version of an object, and for a delete marker."""
    version_id: str = "null"


class Storage(Protocol):
    """A method that takes a StoredFile raises StoreError if its version is no longer there."""

    def open_session(self, *, exclusive: bool = False) -> AbstractContextManager[None]:
        """Refuse a table's directory, and translate errors. `exclusive` is for a purge."""

    def iter_files(self) -> Iterator[StoredFile]:
        """Yield every file and version. Raise StoreError for one that belongs to a table."""

    def open_file(self, file: StoredFile) -> AbstractContextManager[IO[bytes]]: ...

    def check_replaceable(self, file: StoredFile) -> None:
        """Raise StoreError if `replace_file` is known to fail for `file`."""

    def replace_file(self, file: StoredFile, write: Writer) -> None:
        """Replace `file` atomically, unless the application has written it since its listing."""

    def delete_files(self, files: Sequence[StoredFile]) -> dict[str, StoreError]:
        """Delete `files` permanently, and return an error for each name that remains."""

    def delete_leftovers(self, is_selected: Callable[[str], bool]) -> None:
        """Delete the empty directories and unfinished uploads whose name `is_selected`."""

    def find_residue(self) -> Iterable[Residue]:
        """Return the copies that a purge cannot reach."""

    def close(self) -> None: ...


def refuse_table_file(name: str) -> None:
    """Raise StoreError if the path `name` shows that a table format manages the files."""
    formats = [TABLE_MARKERS[part] for part in name.split("/") if part in TABLE_MARKERS]
    formats += [table for pattern, table in _TABLE_FILES.items() if pattern.search(name)]
    if formats:
        raise StoreError(
            f"the Parquet files belong to {formats[0]}, which a rewrite would corrupt. Delete the "
            "rows with the table's engine, and expire its old snapshots"
        )
