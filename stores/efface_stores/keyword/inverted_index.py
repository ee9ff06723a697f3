"""The inverted index: BM25 keyword search over Whoosh's term dictionaries."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from itertools import chain, count
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from efface_stores.keyword.analysis import Analyzer, QueryTerms
from efface_stores.keyword.languages import DEFAULT_LANGUAGE, get_language
from efface_stores.keyword.scoring import PackedRows, QueryMatches, SegmentMatches
from efface_stores.keyword.term_format import TermFormat, get_dictionary, has_valid_dictionary
from efface_stores.keyword.whoosh_terms import TermsReader
from efface_stores.protocol import StoreCorrupt
from efface_stores.segments import released
from efface_stores.segments.catalog import Catalog, CatalogCorrupt
from efface_stores.segments.files import DataFiles
from efface_stores.segments.reader import SegmentReader
from efface_stores.segments.segment import SegmentData, decode_bitmap, encode_bitmap, read_segment
from efface_stores.segments.store import SegmentStore

_CACHE_BYTES = 150_000_000
_INDEX_OVERHEAD = 6000
_BYTES_PER_DICT_TERM = 120
_MIN_CACHED_POSTINGS = 16
_MAX_TERM_LOOKUPS = 2000
_FORMAT = TermFormat()
"""For decoding, which is the same in every language."""


class InvertedIndex(SegmentStore):
    """Opening it empties an index of another `language`, or of release 0.1.0, for a rebuild."""

    def __init__(self, directory: Path, language: str = DEFAULT_LANGUAGE) -> None:
        super().__init__(directory, TermFormat(language))
        if self._catalog.state.kind != self._format.kind:
            self._reset_index()
        released.remove_released_scopes(directory, [])
        released.remove_released_scopes(directory, released.list_released_scopes(directory))


class _Index:
    """The live rows of some segments. It caches the postings of common terms."""

    def __init__(self, segments: list[SegmentData]) -> None:
        self._terms: TermsReader | dict[bytes, int]
        if has_valid_dictionary(segments[0]):
            terms_size = self._load_dictionary(segments[0])
        else:
            terms_size = self._load_rows(segments)
        self._rows = np.arange(len(self._lengths), dtype=np.uint16).repeat(self._lengths)
        self._cached_postings: dict[bytes, PackedRows] = {}
        self.size = _INDEX_OVERHEAD + terms_size + 16 * len(self._lengths) + 12 * len(self._rows)

    def _load_dictionary(self, data: SegmentData) -> int:
        offsets = np.frombuffer(data.offsets, np.uint32).astype(np.int64) >> 2
        word_counts = offsets[1:] - offsets[:-1]
        purged = np.frombuffer(data.segment.purged.ljust(len(word_counts) // 8 + 1, b"\0"), "u1")
        is_live = np.unpackbits(purged, count=len(word_counts), bitorder="little") == 0
        is_term_id = is_live.repeat(word_counts)
        is_term_id[offsets[:-1]] = False  # A row starts with its checksum.
        self._term_ids = np.frombuffer(data.body, np.uint32, offsets[-1])[is_term_id]
        self._generations = np.frombuffer(data.generations, np.int64)[is_live]
        self._lengths = word_counts[is_live] - 1
        self._terms = TermsReader(dictionary := get_dictionary(data))
        return len(dictionary)

    def _load_rows(self, segments: list[SegmentData]) -> int:
        rows = [row for data in segments for row in _FORMAT.decode_rows(data)]
        row_terms = [payload.split() for _, payload in rows]
        terms = list(chain.from_iterable(row_terms))
        self._terms = term_ids = dict(zip(terms, count()))
        self._term_ids = np.fromiter(map(term_ids.__getitem__, terms), np.uint32, len(terms))
        self._generations = np.array([generation for generation, _ in rows], np.int64)
        self._lengths = np.array(list(map(len, row_terms)), np.int64)
        return _BYTES_PER_DICT_TERM * len(term_ids)

    def match_terms(self, terms: set[bytes]) -> SegmentMatches:
        if len(terms) > _MAX_TERM_LOOKUPS:
            terms = terms.intersection(self._terms)
        postings = {}
        for term in terms:
            if packed := self._cached_postings.get(term):
                postings[term] = packed
            elif (term_id := self._terms.get(term)) is not None:
                rows = self._rows[self._term_ids == term_id]
                if len(rows):
                    postings[term] = rows.tobytes()
                if len(rows) >= _MIN_CACHED_POSTINGS:
                    self._cached_postings[term] = postings[term]
        return SegmentMatches(self._generations, self._lengths, postings)


class KeywordSearch:
    """A thread-safe reader, which may run concurrently with a writer in another process."""

    def __init__(self, directory: Path) -> None:
        self._reader = SegmentReader(directory, _Index, _CACHE_BYTES)
        self.release_removed = self._reader.release_removed

    def search(
        self, scopes: int | Collection[int], query: str, limit: int
    ) -> list[tuple[int, float]]:
        """Return up to `limit` generations of `scopes`, one or several, by descending score."""
        return self.match_query(scopes, query).rank_hits(limit)

    def match_query(self, scopes: int | Collection[int], query: str) -> QueryMatches:
        """Return the entries of `scopes` that have a term of `query`."""
        query_terms = QueryTerms(set(), set())

        def create_visitor(kind: str) -> Callable[[_Index], SegmentMatches]:
            nonlocal query_terms
            query_terms = Analyzer(get_language(kind)).parse_query(query)
            return lambda index: index.match_terms(query_terms.terms)

        segments = self._reader.visit_segments(scopes, create_visitor)
        return QueryMatches(segments, query_terms.exact_terms)


def read_lexicon(directory: Path) -> Iterator[str]:
    """Yield the terms of every segment in the catalog, with duplicates, even of purged rows.

    Terms are stored uncompressed, so a byte scan finds those in any other part of a file.
    """
    catalog = Catalog(directory)
    with suppress(FileNotFoundError, CatalogCorrupt):
        catalog.read_changes()
    with closing(DataFiles(directory)) as files:
        for scope in catalog.scopes.list_scopes():
            for segment in catalog.get_segments(scope):
                with suppress(StoreCorrupt):  # A running writer has replaced it.
                    terms = _read_terms(read_segment(files, scope, segment))
                    yield from (term.decode() for term in terms)


def _read_terms(data: SegmentData) -> Iterator[bytes]:
    if has_valid_dictionary(data):
        yield from TermsReader(get_dictionary(data))
        return
    redacted = decode_bitmap(data.segment.purged) ^ decode_bitmap(data.segment.unredacted)
    segment = replace(data.segment, purged=encode_bitmap(redacted))
    for _, payload in _FORMAT.decode_rows(data._replace(segment=segment)):
        yield from payload.split()
