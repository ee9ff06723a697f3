"""Lock-free reads of a keyring. No descriptor, seed or key is kept between calls."""

import operator
import os
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from cryptography.hazmat.primitives.hmac import HMAC

from efface_stores.keyring import pages
from efface_stores.keyring.derivation import (
    HASH_ALGORITHM,
    INDEX_MESSAGES,
    KEY_ID_LIMIT,
    SEED_ENTRY,
    get_key_range,
    remove_ranges,
)
from efface_stores.keyring.errors import KeyringDamaged
from efface_stores.keyring.pages import BRANCH_ENTRY, BRANCH_TAGS, LEAF_TAGS, Node, StrPath

LEAVES_PER_BATCH = 64


class KeyringReader:
    """Derives record keys. It is safe to share between threads and across a fork.

    The constructor reads `keyring_id`. If a different keyring later replaces the file, reads
    raise `KeyringDamaged`, since its keys would be wrong.
    """

    def __init__(self, directory: StrPath) -> None:
        self._path = str(Path(directory, pages.FILE_NAME).absolute())
        self._keyring_id: bytes | None = None
        self._read_tree(lambda descriptor, root: None)
        self.keyring_id = str(uuid.UUID(bytes=self._keyring_id))

    def get_keys(self, key_ids: Sequence[int]) -> list[bytes | None]:
        """Return the record key of each of `key_ids`, or None for a destroyed key."""
        keys: list[bytes | None] = []
        self._read_tree(partial(_append_keys, [*map(operator.index, key_ids)], keys))
        return keys

    def read_entries(self, first_key_id: int) -> bytes:
        """Return the next batch of seed entries from `first_key_id`, which is empty at the end."""
        return self._read_tree(partial(_read_batch, first_key_id))

    def _read_tree[Result](self, operation: Callable[[int, Node], Result]) -> Result:
        """Call `operation` with a descriptor and a root, again if a commit invalidates its pages.

        The writer changes a header before it overwrites any page of that header's tree. A checksum
        failure is therefore damage only if the headers are unchanged afterwards.
        """
        failed_headers = None
        reason = "Both headers of the keyring file fail their checksums"
        while True:
            descriptor = pages.open_keyring_file(self._path, os.O_RDONLY)
            try:
                headers = pages.read_headers(descriptor)
                if headers == failed_headers:
                    raise KeyringDamaged(f"{reason}: {self._path}")
                # After a power loss, the pending header can point to pages that were not written.
                for header in headers:
                    if decoded := pages.decode_header(header):
                        keyring_id, root = decoded
                        if keyring_id != self._keyring_id:
                            self._set_keyring_id(keyring_id)
                        try:
                            return operation(descriptor, root)
                        except KeyringDamaged as error:
                            reason = str(error)
                failed_headers = headers
            finally:
                os.close(descriptor)

    def _set_keyring_id(self, keyring_id: bytes) -> None:
        if self._keyring_id is not None:
            raise KeyringDamaged(
                f"{self._path} now has keyring_id {uuid.UUID(bytes=keyring_id)}; "
                f"expected {self.keyring_id}"
            )
        self._keyring_id = keyring_id


def iterate_entries(read_entries: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield all seed entries in ascending batches, each from the tree current at that time."""
    next_key_id = 0
    while batch := read_entries(next_key_id):
        yield batch
        last_tag, _ = SEED_ENTRY.unpack(batch[-SEED_ENTRY.size :])
        _, next_key_id = get_key_range(last_tag)


def _read_batch(first_key_id: int, descriptor: int, root: Node) -> bytes:
    leaves = islice(pages.iterate_leaves(descriptor, root, first_key_id), LEAVES_PER_BATCH)
    return remove_ranges(next(leaves), [(0, first_key_id)]) + b"".join(leaves)


def _append_keys(
    key_ids: Sequence[int], keys: list[bytes | None], descriptor: int, root: Node
) -> None:
    """Append the keys that `keys` still lacks, so that a retry resumes where it failed."""
    leaf = b""
    tags: tuple[int, ...] = ()
    leaf_start = leaf_end = 0
    parent_prefix = None  # `key_id >> 4` of the level-1 seed that is the key of `parent`.
    level_2_seeds: dict[int, bytes] = {}  # Derived in this call, by `key_id >> 8`.
    for key_id in key_ids[len(keys) :]:
        if key_id >> 4 != parent_prefix:
            if not 0 <= key_id < KEY_ID_LIMIT:
                raise ValueError(f"key_id {key_id} is outside [0, 2**56)")
            search_tag = key_id << 8 | 254
            if not leaf_start <= search_tag < leaf_end:
                leaf, leaf_start, leaf_end = _find_leaf(descriptor, root, search_tag)
                tags = LEAF_TAGS.unpack_from(leaf)
            index = bisect_right(tags, search_tag) - 1
            if index < 0:
                keys.append(None)
                continue
            tag, seed = SEED_ENTRY.unpack_from(leaf, index * SEED_ENTRY.size)
            bit_count = 4 * (tag & 255)
            if (key_id - (tag >> 8)) >> bit_count:
                keys.append(None)
                continue
            if bit_count == 0:
                keys.append(seed)
                continue
            if bit_count > 8 and (known_seed := level_2_seeds.get(key_id >> 8)):
                seed, bit_count = known_seed, 8
            parent = HMAC(seed, HASH_ALGORITHM)
            for shift in range(bit_count - 4, 0, -4):
                parent.update(INDEX_MESSAGES[key_id >> shift & 15])
                parent = HMAC(seed := parent.finalize(), HASH_ALGORITHM)
                if shift == 8:
                    level_2_seeds[key_id >> 8] = seed
            parent_prefix = key_id >> 4
        child = parent.copy()
        child.update(INDEX_MESSAGES[key_id & 15])
        keys.append(child.finalize())


def _find_leaf(descriptor: int, root: Node, search_tag: int) -> tuple[bytes, int, int]:
    """Return the leaf page for `search_tag`, and the half-open range of tags that lead to it."""
    height, page_number, checksum = root
    start, end = 0, pages.PADDING_TAG
    for _ in range(height):
        page = pages.read_page(descriptor, page_number, checksum)
        tags = BRANCH_TAGS.unpack_from(page)
        index = bisect_right(tags, search_tag, 1) - 1
        if index:
            start = tags[index]
        if index + 1 < len(tags) and tags[index + 1] < end:
            end = tags[index + 1]
        _, page_number, checksum = BRANCH_ENTRY.unpack_from(page, index * BRANCH_ENTRY.size)
    return pages.read_page(descriptor, page_number, checksum), start, end
