"""Creation of a keyring, and destruction of its keys."""

import operator
import os
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from efface_stores.keyring import pages
from efface_stores.keyring.derivation import (
    KEY_ID_LIMIT,
    KeyRange,
    generate_initial_entries,
    merge_ranges,
)
from efface_stores.keyring.directory import create_directory, create_keyring_file, lock_directory
from efface_stores.keyring.errors import KeyringDamaged
from efface_stores.keyring.pages import FIRST_TREE_PAGE, PAGE_SIZE, StrPath
from efface_stores.keyring.tree_file import TreeFile, scan_tree
from efface_stores.protocol import StoreError


def create_keyring(directory: StrPath) -> str:
    """Create a keyring with a random root in `directory`, and return its `keyring_id`."""
    directory = Path(directory)
    create_directory(directory)
    with lock_directory(directory):
        if os.path.lexists(directory / pages.FILE_NAME):
            raise StoreError(f"{directory} already holds a keyring")
        keyring_id = uuid.uuid4()
        create_keyring_file(directory, keyring_id.bytes, [generate_initial_entries()])
    return str(keyring_id)


class KeyringWriter:
    """The only writer of a keyring, for one thread. Opening verifies the whole tree.

    A damaged keyring opens unmodified: `find_damage` works, and `destroy` raises `KeyringDamaged`.
    Close the writer before importing a copy into its directory.
    """

    def __init__(self, directory: StrPath) -> None:
        self._path = Path(directory, pages.FILE_NAME).absolute()
        self._tree: TreeFile | None = None  # None while recovery is required.
        self._is_closed = False
        with ExitStack() as resources:
            self._descriptor = pages.open_keyring_file(self._path, os.O_RDWR)
            resources.callback(os.close, self._descriptor)
            resources.enter_context(lock_directory(self._path.parent))
            with suppress(KeyringDamaged):
                self._tree = self._recover_tree()
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._resources.close()

    def destroy(self, ranges: Iterable[KeyRange]) -> None:
        """Durably destroy the keys in the half-open `ranges`, with two fsyncs (six to compact).

        After an exception or a crash, either all of them or none are destroyed: repeat the call.
        """
        sorted_ranges = sorted(
            (operator.index(start), operator.index(end)) for start, end in ranges
        )
        for start, end in sorted_ranges:
            if not 0 <= start <= end <= KEY_ID_LIMIT:
                raise ValueError(f"Range ({start}, {end}) violates 0 <= start <= end <= 2**56")
        if self._is_replaced():
            raise KeyringDamaged(f"{self._path} was modified or replaced while its writer was open")
        tree, self._tree = self._tree or self._recover_tree(), None
        tree.destroy(list(merge_ranges(sorted_ranges)))
        tree.compact_if_oversized()
        self._tree = tree

    def find_damage(self) -> int:
        """Count the headers and pages that fail verification, and free pages that are not zero.

        Pages below a damaged branch cannot be verified. A replaced file counts as one page.
        """
        if self._is_replaced():
            return 1
        if hasattr(os, "posix_fadvise"):  # Verify the disk's bytes, not the page cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            tree = self._tree = self._tree or self._recover_tree()
        except KeyringDamaged:
            tree = None
        try:
            headers = [*map(pages.decode_header, pages.read_headers(self._descriptor))]
            scans = [scan_tree(self._descriptor, root) for _, root in set(filter(None, headers))]
            tree_damage = min((scan.damaged_page_count for scan in scans), default=0)
            if tree is None or tree_damage or None in headers:
                return max(headers.count(None) + tree_damage, 1)
            page_count = os.fstat(self._descriptor).st_size // PAGE_SIZE
            return sum(
                pages.read_bytes(self._descriptor, PAGE_SIZE, page * PAGE_SIZE) != bytes(PAGE_SIZE)
                for page in set(range(FIRST_TREE_PAGE, page_count)) - scans[0].page_numbers
            )
        except KeyringDamaged:  # An I/O error in a header or a free page.
            return 1

    def _recover_tree(self) -> TreeFile:
        keyring_id = pages.find_keyring_id(pages.read_headers(self._descriptor))
        if keyring_id is None:
            raise KeyringDamaged(f"Both headers of {self._path} fail their checksums")
        tree = TreeFile(self._descriptor, keyring_id)
        tree.recover()
        return tree

    def _is_replaced(self) -> bool:
        """Detect an outside change, after which the list of free pages could name live pages."""
        if self._is_closed:
            raise ValueError("The keyring writer is closed")
        descriptor = pages.open_keyring_file(self._path, os.O_RDONLY)
        try:
            if not os.path.sameopenfile(descriptor, self._descriptor):
                return True
            tree = self._tree
            return tree is not None and pages.read_headers(descriptor) != (tree.header,) * 2
        except KeyringDamaged:
            return True
        finally:
            os.close(descriptor)
