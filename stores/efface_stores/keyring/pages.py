"""The format of `keyring.db`: a B+ tree of seed entries in 1,024-byte pages.

Integers are little-endian. A checksum is the first 8 bytes of a SHA-256 digest.

- Header, at offsets 0 (pending) and 4,096 (committed): magic (8 bytes), keyring id (16), a random
  commit id (8), the root's height (1), the root's pointer (12) and the header's checksum (8).
- Pointer: a page number (4) and the checksum of that page (8). A page that was damaged, zeroed or
  reused therefore fails verification.
- Leaf page (height 0): up to 25 seed entries, padded with 0xFF.
- Branch page: up to 51 entries of a child's first tag (8) and its pointer (12), padded with 0xFF.
- Tree pages start at page 8. Free pages hold zeros.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from efface_stores.keyring.derivation import SEED_ENTRY
from efface_stores.keyring.errors import KeyringDamaged, KeyringMissing

type StrPath = str | os.PathLike[str]

FILE_NAME = "keyring.db"
MAGIC = b"EFFKEYR1"
PAGE_SIZE = 1024
FIRST_TREE_PAGE = 8
PENDING_OFFSET = 0
COMMITTED_OFFSET = 4096
HEADER_FIELDS = struct.Struct("<8s16s8sBI8s")
HEADER_SIZE = HEADER_FIELDS.size + 8
BRANCH_ENTRY = struct.Struct("<QI8s")
LEAF_CAPACITY = PAGE_SIZE // SEED_ENTRY.size
BRANCH_CAPACITY = PAGE_SIZE // BRANCH_ENTRY.size
LEAF_TAGS = struct.Struct("<" + "Q32x" * LEAF_CAPACITY)
BRANCH_TAGS = struct.Struct("<" + "Q12x" * BRANCH_CAPACITY)
PADDING_TAG = 2**64 - 1


class Node(NamedTuple):
    """A verifiable reference to a page of the tree."""

    height: int
    page_number: int
    checksum: bytes


def compute_checksum(content: bytes) -> bytes:
    return sha256(content).digest()[:8]


def open_keyring_file(path: StrPath, flags: int) -> int:
    try:
        return os.open(path, flags)
    except OSError as error:
        raise KeyringMissing(f"Cannot open the keyring file {path}: {error.strerror}") from error


def read_bytes(descriptor: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(descriptor, size, offset)
    except OSError as error:
        message = f"Cannot read the keyring file at offset {offset}: {error.strerror}"
        raise KeyringDamaged(message) from error


def read_headers(descriptor: int) -> tuple[bytes, bytes]:
    """Return the pending and the committed header, unverified."""
    content = read_bytes(descriptor, COMMITTED_OFFSET + HEADER_SIZE, PENDING_OFFSET)
    return content[:HEADER_SIZE], content[COMMITTED_OFFSET:]


def encode_header(keyring_id: bytes, root: Node) -> bytes:
    fields = HEADER_FIELDS.pack(MAGIC, keyring_id, os.urandom(8), *root)
    return fields + compute_checksum(fields)


@lru_cache(maxsize=8)  # A header holds no seed.
def decode_header(header: bytes) -> tuple[bytes, Node] | None:
    """Return the keyring id and the root, or None if `header` fails verification."""
    if header[:8] != MAGIC or compute_checksum(header[:-8]) != header[HEADER_FIELDS.size :]:
        return None
    _, keyring_id, _, height, page_number, checksum = HEADER_FIELDS.unpack_from(header)
    return keyring_id, Node(height, page_number, checksum)


def find_keyring_id(headers: tuple[bytes, bytes]) -> bytes | None:
    """Return the keyring id of the first valid header."""
    return next((decoded[0] for decoded in map(decode_header, headers) if decoded), None)


def read_page(descriptor: int, page_number: int, checksum: bytes) -> bytes:
    page = read_bytes(descriptor, PAGE_SIZE, page_number * PAGE_SIZE)
    if compute_checksum(page) != checksum:
        raise KeyringDamaged(f"Page {page_number} of the keyring file fails its checksum")
    return page


def read_entries(descriptor: int, node: Node) -> tuple[tuple[int, ...], bytes]:
    """Return the tags and the concatenated entries of `node`, without padding."""
    page = read_page(descriptor, node.page_number, node.checksum)
    tags = (BRANCH_TAGS if node.height else LEAF_TAGS).unpack_from(page)
    entry_count = bisect_left(tags, PADDING_TAG)
    entry_size = (BRANCH_ENTRY if node.height else SEED_ENTRY).size
    return tags[:entry_count], page[: entry_count * entry_size]


def get_child(parent_height: int, entries: bytes, index: int) -> Node:
    _, page_number, checksum = BRANCH_ENTRY.unpack_from(entries, index * BRANCH_ENTRY.size)
    return Node(parent_height - 1, page_number, checksum)


def find_entry_index(tags: tuple[int, ...], key_id: int) -> int:
    """Return the index of the last entry that starts at or below `key_id`, or -1."""
    return bisect_right(tags, key_id << 8 | 254) - 1


def iterate_leaves(descriptor: int, node: Node, first_key_id: int = 0) -> Iterator[bytes]:
    """Yield the entries of each leaf, from the leaf that could cover `first_key_id`."""
    tags, entries = read_entries(descriptor, node)
    if node.height == 0:
        yield entries
        return
    for index in range(max(find_entry_index(tags, first_key_id), 0), len(tags)):
        yield from iterate_leaves(descriptor, get_child(node.height, entries, index), first_key_id)
