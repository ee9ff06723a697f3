"""A common interface to both segment stores, so that each test runs against both."""

import multiprocessing
import zlib
from functools import cache

import numpy as np

from efface_stores.keyword.inverted_index import InvertedIndex, KeywordSearch, read_lexicon
from efface_stores.protocol import Entry
from efface_stores.segments.catalog import Catalog
from efface_stores.vector.embedding_cache import EmbeddingCache, VectorSearch

DIMENSION = 8
SEARCH_LIMIT = 1_000_000

# A fork of the test runner could inherit a lock that another test's thread holds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["efface_stores.vector.embedding_cache", "efface_stores.keyword.inverted_index"]
)


def make_canary(generation):
    return f"canary{generation}end"


@cache
def make_vector(generation):
    seed = zlib.crc32(make_canary(generation).encode())
    return np.random.default_rng(seed).normal(size=DIMENSION).astype("<f4").tobytes()


def make_entries(scope, generations):
    return [
        Entry(
            generation, scope, '"x"', f"shared {make_canary(generation)}", make_vector(generation)
        )
        for generation in generations
    ]


class StoreHarness:
    def __init__(self, directory):
        self.directory = directory

    def list_files(self, pattern="*"):
        return sorted(path for path in self.directory.rglob(pattern) if path.is_file())

    def read_all_bytes(self):
        return b"".join(path.read_bytes() for path in self.list_files())

    def find_residue(self, generations):
        """Return the members of `generations` whose bytes are in any file."""
        data = self.read_all_bytes()
        return {generation for generation in generations if self.get_needle(generation) in data}

    def read_segments(self, scope):
        catalog = Catalog(self.directory)
        catalog.read_changes()
        return catalog.get_segments(scope)

    def create_finder(self):
        """Return a function that lists every generation that a search finds in some scopes."""
        search = self.open_reader().search
        return lambda scopes: sorted(hit[0] for hit in search(scopes, self.query, SEARCH_LIMIT))


class VectorHarness(StoreHarness):
    get_needle = staticmethod(make_vector)
    query = make_vector(0)

    def open_store(self):
        return EmbeddingCache(self.directory, DIMENSION)

    def open_reader(self):
        return VectorSearch(self.directory, DIMENSION)


class KeywordHarness(StoreHarness):
    query = "shared"

    def get_needle(self, generation):
        return make_canary(generation).encode()

    def open_store(self):
        return InvertedIndex(self.directory)

    def open_reader(self):
        return KeywordSearch(self.directory)

    def find_residue(self, generations):
        in_bytes = super().find_residue(generations)
        terms = set(read_lexicon(self.directory))
        assert {number for number in generations if make_canary(number) in terms} <= in_bytes
        return in_bytes
