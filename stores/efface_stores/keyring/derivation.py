"""Seed derivation, and the removal of key id ranges from a sequence of seed entries.

A seed entry is a tag (uint64, little-endian: `first_key_id << 8 | level`) and a 32-byte seed.
Sequences of entries are concatenated in ascending order, and their key ids never overlap.
"""

import os
import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

type KeyRange = tuple[int, int]

ROOT_LEVEL = 14
KEY_ID_LIMIT = 16**ROOT_LEVEL
SEED_ENTRY = struct.Struct("<Q32s")
HASH_ALGORITHM = SHA256()
INDEX_MESSAGES = [bytes([index]) for index in range(16)]


def get_key_range(tag: int) -> KeyRange:
    """Return the half-open range of key ids that the seed with `tag` covers."""
    return tag >> 8, (tag >> 8) + (1 << 4 * (tag & 255))


def derive_children(tag: int, seed: bytes) -> list[tuple[int, bytes]]:
    """Return the tag and seed of the 16 children of a seed above level 0."""
    return [*zip(_get_child_tags(tag), _derive_child_seeds(seed), strict=True)]


def _get_child_tags(tag: int) -> range:
    step = 256 << 4 * ((tag - 1) & 255)
    return range(tag - 1, tag - 1 + 16 * step, step)


def _derive_child_seeds(seed: bytes) -> list[bytes]:
    copy_parent, seeds = HMAC(seed, HASH_ALGORITHM).copy, []
    for message in INDEX_MESSAGES:
        child = copy_parent()
        child.update(message)
        seeds.append(child.finalize())
    return seeds


def generate_initial_entries() -> bytes:
    """Draw a root and expand its leftmost path, so that low key ids need few derivations."""
    nodes = [(ROOT_LEVEL, os.urandom(32))]
    for _ in range(ROOT_LEVEL):
        nodes[:1] = derive_children(*nodes[0])
    return b"".join(SEED_ENTRY.pack(*node) for node in nodes)


def merge_ranges(ascending_ranges: Iterable[KeyRange]) -> Iterable[KeyRange]:
    """Join overlapping and adjacent ranges, and drop empty ones."""
    merged_start = merged_end = 0
    for start, end in ascending_ranges:
        if start > merged_end:
            if merged_start < merged_end:
                yield merged_start, merged_end
            merged_start = start
        merged_end = max(merged_end, end)
    if merged_start < merged_end:
        yield merged_start, merged_end


def remove_ranges(entries: bytes, ranges: Sequence[KeyRange]) -> bytes:
    """Return entries that cover the key ids of `entries` outside the merged `ranges`."""
    fields = list(_get_entries_struct(len(entries) // SEED_ENTRY.size).unpack(entries))
    tags, seeds = fields[::2], fields[1::2]
    for start, end in ranges:
        # Split the seeds that span either bound. Every seed is then inside or outside the range.
        removed = slice(_split_at(tags, seeds, start), _split_at(tags, seeds, end))
        del tags[removed], seeds[removed]
    fields = tags + seeds
    fields[::2], fields[1::2] = tags, seeds
    return _get_entries_struct(len(tags)).pack(*fields)


@lru_cache(maxsize=256)
def _get_entries_struct(entry_count: int) -> struct.Struct:
    return struct.Struct("<" + "Q32s" * entry_count)


def _split_at(tags: list[int], seeds: list[bytes], key_id: int) -> int:
    """Expand seeds until none spans `key_id`, and return the count of seeds below `key_id`."""
    while index := bisect_left(tags, key_id << 8):
        tag = tags[index - 1]
        if (tag >> 8) + (1 << 4 * (tag & 255)) <= key_id:
            break
        tags[index - 1 : index] = _get_child_tags(tag)
        seeds[index - 1 : index] = _derive_child_seeds(seeds[index - 1])
    return index
