"""Finds the record keys that each keyring instance's files still derive."""

import contextlib
import hmac
import struct
import time
from collections import defaultdict, deque

import numpy as np
from keyring_files import list_live_ranges

from chaos.history import KeyringContents
from efface_registry.repositories import keyring
from efface_stores.keyring import KeyringDamaged, KeyringMissing, KeyringReader
from efface_stores.keyring.reader import iterate_entries

_PAGE_SIZE = 1024
_SEED_ENTRY = struct.Struct("<Q32s")
_ROOT_LEVEL = 14


class SeedScanner:
    """Finds seeds in raw pages, whether or not the file's tree references those pages.

    It recognises a seed by deriving it, independently, from the keyring's initial state.
    """

    def __init__(self, directory):
        entries = b"".join(iterate_entries(KeyringReader(directory).read_entries))
        self._seeds_by_tag = dict(_SEED_ENTRY.iter_unpack(entries))
        self._ranges_by_page = defaultdict(dict)

    def scan_directory(self, directory):
        """Return the half-open range of key ids of each seed in the keyring's files."""
        cached_ranges, ranges_by_page = self._ranges_by_page[directory], {}
        for path in directory.glob("keyring.*"):
            with contextlib.suppress(FileNotFoundError):
                content = path.read_bytes()
                for offset in range(0, len(content), _PAGE_SIZE):
                    page = content[offset : offset + _PAGE_SIZE]
                    ranges_by_page[page] = cached_ranges.get(page) or self._scan_page(page)
        self._ranges_by_page[directory] = ranges_by_page
        return [key_range for ranges in ranges_by_page.values() for key_range in ranges]

    def _scan_page(self, page):
        entries = _SEED_ENTRY.iter_unpack(page[: len(page) - len(page) % _SEED_ENTRY.size])
        return [
            (tag >> 8, (tag >> 8) + 16 ** (tag & 255))
            for tag, seed in entries
            if seed == self._derive_seed(tag)
        ]

    def _derive_seed(self, tag):
        """Return None if the initial state has no ancestor of `tag`."""
        level, key_id = tag & 255, tag >> 8
        if tag not in self._seeds_by_tag and level < _ROOT_LEVEL:
            parent_key_id = key_id - key_id % 16 ** (level + 1)
            if parent_seed := self._derive_seed(parent_key_id << 8 | level + 1):
                index = key_id >> 4 * level & 15
                self._seeds_by_tag[tag] = hmac.digest(parent_seed, bytes([index]), "sha256")
        return self._seeds_by_tag.get(tag)


class KeyringInspector:
    def __init__(self, state, memory):
        self._history = state.history
        self._database, self._settings = memory.session.database, memory.session.settings
        self._names = [instance.name for instance in keyring.list_instances(self._database)]
        self._scanner = SeedScanner(self._settings.get_keyring_directory())
        self._key_ids = {}
        """By generation. It keeps the generations that a restore removes from the database."""
        self._cursors = deque([0], maxlen=2)  # Generations can commit out of order.
        self._derivable, self._destroyed = defaultdict(set), defaultdict(set)

    def inspect_instances(self, *, is_final=False):
        query = "SELECT id, key_id FROM efface.generations WHERE id > %s AND key_id IS NOT NULL"
        self._key_ids.update(self._database.fetch_rows(query, 0 if is_final else self._cursors[0]))
        self._cursors.append(max(self._key_ids, default=0))
        generations = np.fromiter(self._key_ids, np.int64)
        key_ids = np.fromiter(self._key_ids.values(), np.int64)
        for name in self._names:
            self._inspect_instance(name, generations, key_ids)

    def _inspect_instance(self, name, generations, key_ids):
        start, directory = time.monotonic(), self._settings.get_keyring_directory(name)
        is_derivable = _compute_coverage(self._scanner.scan_directory(directory), key_ids)
        derivable, destroyed = set(generations[is_derivable].tolist()), set()
        # A raw read can miss a seed that a commit is moving, so only the tree proves an absence.
        with contextlib.suppress(KeyringDamaged, KeyringMissing):
            is_live = _compute_coverage(list(list_live_ranges(directory)), key_ids)
            destroyed = set(generations[~is_live].tolist()) - self._destroyed[name]
        self._history.append(
            KeyringContents(
                start=start,
                end=time.monotonic(),
                instance=name,
                added=[*derivable - self._derivable[name]],
                removed=[*self._derivable[name] - derivable],
                destroyed=[*destroyed],
            )
        )
        self._derivable[name] = derivable
        self._destroyed[name] |= destroyed


def _compute_coverage(ranges, key_ids):
    """Return whether each of `key_ids` is in any of the half-open `ranges`, which may overlap."""
    starts, ends = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
    return np.searchsorted(starts, key_ids, "right") > np.searchsorted(ends, key_ids, "right")
