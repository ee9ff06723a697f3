"""A Parquet file, or a directory of them, on the worker's file system."""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from efface_stores.connectors.ownership import require_owner
from efface_stores.connectors.parquet import atomic_replace
from efface_stores.connectors.parquet.atomic_replace import (
    CONCURRENT_WRITE_ERROR,
    TEMP_NAME,
    get_file_version,
)
from efface_stores.connectors.parquet.storage import (
    TABLE_MARKERS,
    StoredFile,
    Writer,
    refuse_table_file,
)
from efface_stores.protocol import Residue, StoreError
from efface_stores.segments.files import sync_path


class LocalStorage:
    """Errors name only `path`: the names below it may hold ids."""

    def __init__(self, path: Path) -> None:
        self._path = self._root = self._directory = path

    @property
    def _is_single_file(self) -> bool:
        return self._root != self._directory

    @contextmanager
    def open_session(self, *, exclusive: bool = False) -> Iterator[None]:
        try:
            self._root = self._path.resolve(strict=True)
            self._directory = self._root if self._root.is_dir() else self._root.parent
            self._refuse_enclosing_dataset(self._root)
            if exclusive:
                with self._lock_directory():
                    self._recover_temp_files()
                    yield
            else:
                yield
        except OSError as error:
            cause = error.strerror or "a file is damaged"
            raise StoreError(f"{self._path} cannot be read or written: {cause}") from None

    def _refuse_enclosing_dataset(self, path: Path) -> None:
        for parent in path.parents:
            markers = [parent / name for name in TABLE_MARKERS]
            for marker in (*markers, *parent.glob("metadata/*.metadata.json*")):
                if marker.exists():
                    refuse_table_file(marker.relative_to(parent).as_posix())
            if (parent / "_metadata").is_file():
                raise StoreError("a `_metadata` file above `path` lists it: connect its directory")

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Exclude another store's worker, such as one for a second `field` of these files."""
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"another process holds the lock on {self._directory}") from None
            yield
        finally:
            os.close(descriptor)

    def _recover_temp_files(self) -> None:
        paths = self._directory.iterdir() if self._is_single_file else self._iter_paths()
        for path in paths:
            if TEMP_NAME.fullmatch(path.name):
                atomic_replace.recover_temp_file(path)

    def _iter_paths(self) -> Iterator[Path]:
        if self._is_single_file:
            yield self._root
            return
        # `walk` lists a symbolic link to a directory as a file.
        for directory, subdirectories, names in self._directory.walk(on_error=_raise_error):
            for name in (*subdirectories, *names):
                refuse_table_file(f"{directory.name}/{name}")
            subdirectories.sort()
            yield from (directory / name for name in sorted(names))

    def iter_files(self) -> Iterator[StoredFile]:
        for path in self._iter_paths():
            if path.is_symlink():
                raise StoreError(f"{self._path} has a symbolic link: connect its target instead")
            if path.is_file() and not TEMP_NAME.fullmatch(path.name):
                file_stat = path.stat()
                name = "" if self._is_single_file else path.relative_to(self._root).as_posix()
                yield StoredFile(name, file_stat.st_size, get_file_version(file_stat))

    @contextmanager
    def open_file(self, file: StoredFile) -> Iterator[IO[bytes]]:
        with (self._root / file.name).open("rb") as stream:
            yield stream
            if get_file_version(os.fstat(stream.fileno())) != file.version:
                raise StoreError(CONCURRENT_WRITE_ERROR)

    def check_replaceable(self, file: StoredFile) -> None:
        path = self._root / file.name
        try:
            require_owner(path)
        except StoreError:
            raise StoreError(
                f"another user owns a file in {self._path}. Run this store's worker as that user"
            ) from None
        if not os.access(path.parent, os.W_OK):
            raise StoreError(f"a directory of {self._path} is not writable")
        self._refuse_hard_link(path)

    def _refuse_hard_link(self, path: Path) -> None:
        if path.stat().st_nlink > 1:
            raise StoreError(f"a file in {self._path} has another hard link, which keeps its rows")

    def replace_file(self, file: StoredFile, write: Writer) -> None:
        def write_output(output: IO[bytes]) -> None:
            with self.open_file(file) as source:
                write(source, output)

        self.check_replaceable(file)
        atomic_replace.replace_file(self._root / file.name, file.version, write_output)

    def delete_files(self, files: Sequence[StoredFile]) -> dict[str, StoreError]:
        paths = [self._root / file.name for file in files]
        for path in paths:
            self._refuse_hard_link(path)
        for path in paths:
            path.with_name(f".{path.name}.crc").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        for directory in {path.parent for path in paths}:
            sync_path(str(directory))
        return {}

    def delete_leftovers(self, is_selected: Callable[[str], bool]) -> None:
        if self._is_single_file:
            return
        parents = set()
        for directory, _, _ in self._directory.walk(top_down=False, on_error=_raise_error):
            if is_selected(f"{directory.relative_to(self._directory).as_posix()}/"):
                directory.rmdir()
                parents.add(directory.parent)
        for parent in parents:
            with suppress(FileNotFoundError):
                sync_path(str(parent))

    def find_residue(self) -> list[Residue]:
        return []

    def close(self) -> None:
        """No file stays open between calls."""


def _raise_error(error: OSError) -> None:
    """`Path.walk` would skip an unreadable directory, and its rows with it."""
    raise error
