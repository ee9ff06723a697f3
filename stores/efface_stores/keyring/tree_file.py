"""Copy-on-write transactions on the keyring file, for the process that holds its lock.

A commit has two fsyncs:

1. Write the new pages into free pages, write the pending header, and fsync.
2. Write the committed header, overwrite the replaced pages with zeros, and fsync.

Until the first fsync returns, the committed header's tree is intact. After it, the pending
header's tree is. Recovery keeps the pending tree if all its pages verify, else the committed one.
"""

import errno
import heapq
import os
import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from efface_stores.keyring import pages
from efface_stores.keyring.derivation import SEED_ENTRY, KeyRange, remove_ranges
from efface_stores.keyring.errors import KeyringDamaged
from efface_stores.keyring.pages import (
    BRANCH_ENTRY,
    FIRST_TREE_PAGE,
    LEAF_CAPACITY,
    PAGE_SIZE,
    Node,
)

# A compacted file has 42 bytes for each seed entry, and an entry covers at least one live key.
MAX_BYTES_PER_ENTRY = 94
MAX_OVERHEAD_BYTES = 32 * 1024
ZERO_BLOCK_SIZE = 1024 * 1024


def write_bytes(descriptor: int, content: bytes, offset: int) -> None:
    while content:
        byte_count = os.pwrite(descriptor, content, offset)
        content, offset = content[byte_count:], offset + byte_count


def write_zeros(descriptor: int, start: int, end: int) -> None:
    for offset in range(start, end, ZERO_BLOCK_SIZE):
        write_bytes(descriptor, bytes(min(ZERO_BLOCK_SIZE, end - offset)), offset)


def erase_tail(descriptor: int, offset: int) -> None:
    """Durably overwrite the file from `offset` with zeros, and truncate it there."""
    write_zeros(descriptor, offset, os.fstat(descriptor).st_size)
    os.fsync(descriptor)
    os.ftruncate(descriptor, offset)


def _group_consecutive(ascending_numbers: Iterable[int]) -> Iterator[range]:
    start = stop = -1
    for number in ascending_numbers:
        if number != stop:
            if start < stop:
                yield range(start, stop)
            start = number
        stop = number + 1
    if start < stop:
        yield range(start, stop)


@dataclass
class TreeScan:
    """The result of reading every reachable page of a tree."""

    page_numbers: set[int] = field(default_factory=set)
    entry_count: int = 0
    damaged_page_count: int = 0


def scan_tree(descriptor: int, root: Node) -> TreeScan:
    scan = TreeScan()
    nodes = [root]
    while nodes:
        node = nodes.pop()
        scan.page_numbers.add(node.page_number)
        try:
            tags, entries = pages.read_entries(descriptor, node)
        except KeyringDamaged:
            scan.damaged_page_count += 1
            continue
        if node.height:
            nodes += [pages.get_child(node.height, entries, index) for index in range(len(tags))]
        else:
            scan.entry_count += len(tags)
    return scan


class TreeFile:
    """Page allocation and commits. After any exception, call `recover` before another method."""

    root: Node

    def __init__(self, descriptor: int, keyring_id: bytes) -> None:
        self._descriptor = descriptor
        self._keyring_id = keyring_id
        self.header = b""
        self._entry_count = 0
        self._free_pages: list[int] = []  # A heap.
        self._page_count = self._read_page_count()

    def recover(self) -> None:
        """Finish or roll back an interrupted commit. Write nothing if no tree is intact."""
        headers = pages.read_headers(self._descriptor)
        for header in dict.fromkeys(headers):
            if decoded := pages.decode_header(header):
                scan = scan_tree(self._descriptor, decoded[1])
                if scan.damaged_page_count == 0:
                    break
        else:
            raise KeyringDamaged("The keyring file has damaged pages; import another copy")
        self._page_count = self._read_page_count()
        if headers[0] != headers[1]:
            # After a failed fsync the kernel marks unwritten pages clean, so write them again.
            for page_number in sorted(scan.page_numbers):
                offset = page_number * PAGE_SIZE
                write_bytes(self._descriptor, os.pread(self._descriptor, PAGE_SIZE, offset), offset)
        self._commit_whole_tree(header, decoded[1], scan)

    def replace_tree(self, batches: Iterable[bytes]) -> None:
        """Commit a tree of the seed entries in `batches`. The present tree may be damaged."""
        original_size = os.fstat(self._descriptor).st_size
        try:
            root = self._write_tree(batches)
            os.fsync(self._descriptor)
            scan = self._verify_tree(root)
        except BaseException:
            erase_tail(self._descriptor, original_size)
            raise
        self._commit_whole_tree(pages.encode_header(self._keyring_id, root), root, scan)

    def destroy(self, ranges: Sequence[KeyRange]) -> None:
        """Commit a tree without the key ids in the merged `ranges`."""
        replaced_pages: list[int] = []
        entries = self._remove_from_node(self.root, ranges, replaced_pages)
        if entries is not None:
            root = self._write_root(entries, self.root.height)
            self._commit(pages.encode_header(self._keyring_id, root), root, replaced_pages)
            for page_number in replaced_pages:
                heapq.heappush(self._free_pages, page_number)

    def compact_if_oversized(self) -> None:
        """Compact a file above its size limit. On a full disk, leave that to a later call."""
        max_size = self._entry_count * MAX_BYTES_PER_ENTRY + MAX_OVERHEAD_BYTES
        if self._page_count * PAGE_SIZE <= max_size:
            return
        try:
            self._compact()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.recover()

    def _compact(self) -> None:
        """Repack the tree beyond the pages that it will need, then at the start of the file."""
        leaf_count = self._entry_count // LEAF_CAPACITY
        packed_page_count = FIRST_TREE_PAGE + leaf_count + leaf_count // 50 + 8
        for first_page in packed_page_count, FIRST_TREE_PAGE:
            self._free_pages = sorted(page for page in self._free_pages if page >= first_page)
            root = self._write_tree(pages.iterate_leaves(self._descriptor, self.root))
            header = pages.encode_header(self._keyring_id, root)
            self._commit_whole_tree(header, root, self._verify_tree(root))

    def _read_page_count(self) -> int:
        return max(FIRST_TREE_PAGE, -(-os.fstat(self._descriptor).st_size // PAGE_SIZE))

    def _verify_tree(self, root: Node) -> TreeScan:
        scan = scan_tree(self._descriptor, root)
        if scan.damaged_page_count:
            raise KeyringDamaged(f"{scan.damaged_page_count} new keyring pages fail their checksum")
        return scan

    def _commit(self, header: bytes, root: Node, replaced_pages: Iterable[int]) -> None:
        header_block = header.ljust(pages.COMMITTED_OFFSET, b"\0")
        write_bytes(self._descriptor, header_block, pages.PENDING_OFFSET)
        os.fsync(self._descriptor)
        write_bytes(self._descriptor, header_block, pages.COMMITTED_OFFSET)
        file_size = os.fstat(self._descriptor).st_size
        for run in _group_consecutive(sorted(replaced_pages)):
            write_zeros(self._descriptor, run[0] * PAGE_SIZE, min(run.stop * PAGE_SIZE, file_size))
        os.fsync(self._descriptor)
        self.header, self.root = header, root

    def _commit_whole_tree(self, header: bytes, root: Node, scan: TreeScan) -> None:
        """Commit `root`, zero every page outside its tree, and truncate the trailing ones."""
        free_pages = set(range(FIRST_TREE_PAGE, self._page_count)) - scan.page_numbers
        self._commit(header, root, free_pages)
        self._entry_count = scan.entry_count
        self._page_count = max(scan.page_numbers) + 1
        self._free_pages = sorted(page for page in free_pages if page < self._page_count)
        os.ftruncate(self._descriptor, self._page_count * PAGE_SIZE)

    def _remove_from_node(
        self, node: Node, ranges: Sequence[KeyRange], replaced_pages: list[int]
    ) -> bytes | None:
        """Write the changed descendants of `node`. Return its new entries, or None if unchanged."""
        tags, entries = pages.read_entries(self._descriptor, node)
        if node.height == 0:
            new_entries = remove_ranges(entries, ranges)
            self._entry_count += (len(new_entries) - len(entries)) // SEED_ENTRY.size
        else:
            first_ids = [tag >> 8 for tag in tags]
            ranges_by_child = defaultdict[int, list[KeyRange]](list)
            for key_range in ranges:
                first_index = bisect_right(first_ids, key_range[0], 1) - 1
                for index in range(first_index, bisect_left(first_ids, key_range[1])):
                    ranges_by_child[index].append(key_range)
            children = list(struct.unpack(f"{BRANCH_ENTRY.size}s" * len(tags), entries))
            for index, child_ranges in ranges_by_child.items():
                child = pages.get_child(node.height, entries, index)
                changed = self._remove_from_node(child, child_ranges, replaced_pages)
                if changed is not None:
                    children[index] = self._write_nodes(changed, child.height)
            new_entries = b"".join(children)
        if new_entries == entries:
            return None
        replaced_pages.append(node.page_number)
        return new_entries

    def _write_tree(self, batches: Iterable[bytes]) -> Node:
        """Write full leaves of the seed entries in `batches`, and their branches."""
        branch_entries = []
        remainder = b""
        for batch in batches:
            remainder += batch
            size = len(remainder) - len(remainder) % (LEAF_CAPACITY * SEED_ENTRY.size)
            branch_entries.append(self._write_nodes(remainder[:size], 0))
            remainder = remainder[size:]
        return self._write_root(b"".join(branch_entries) + self._write_nodes(remainder, 0), 1)

    def _write_root(self, entries: bytes, height: int) -> Node:
        """Write `entries` at `height`, and branches above them until one page remains."""
        if not entries:
            entries, height = self._write_page(b""), 1
        while height == 0 or len(entries) > BRANCH_ENTRY.size:
            entries, height = self._write_nodes(entries, height), height + 1
        return pages.get_child(height, entries, 0)

    def _write_nodes(self, entries: bytes, height: int) -> bytes:
        """Divide `entries` evenly among the fewest pages, and return their branch entries."""
        entry_size = (BRANCH_ENTRY if height else SEED_ENTRY).size
        entry_count = len(entries) // entry_size
        page_count = -(-entry_count // (PAGE_SIZE // entry_size))
        branch_entries = []
        start = 0
        for index in range(1, page_count + 1):
            end = entry_count * index // page_count * entry_size
            branch_entries.append(self._write_page(entries[start:end]))
            start = end
        return b"".join(branch_entries)

    def _write_page(self, entries: bytes) -> bytes:
        if self._free_pages:
            page_number = heapq.heappop(self._free_pages)
        else:
            page_number = self._page_count
            self._page_count += 1
        page = entries.ljust(PAGE_SIZE, b"\xff")
        write_bytes(self._descriptor, page, page_number * PAGE_SIZE)
        first_tag = int.from_bytes(page[:8], "little")
        return BRANCH_ENTRY.pack(first_tag, page_number, pages.compute_checksum(page))
