"""The inverted index's segments.

A row's payload is its terms, separated by spaces. A buffer segment stores that as it is. In any
other segment, a row is its payload's checksum and a uint32 id for each term, and the rows are
followed by the term dictionary and a CRC-32 of the whole body. A redaction replaces that CRC. If it
does not match, as after an interrupted redaction, the rows' own checksums are authoritative.
"""

from array import array
from collections.abc import Sequence
from itertools import chain
from zlib import crc32

import numpy as np

from efface_stores.keyword.analysis import Analyzer
from efface_stores.keyword.languages import DEFAULT_LANGUAGE, get_index_kind
from efface_stores.keyword.whoosh_terms import read_term, remove_terms, write_terms
from efface_stores.protocol import Entry, StoreCorrupt
from efface_stores.segments.files import DataFiles
from efface_stores.segments.segment import (
    CHECKSUM_BYTES,
    Row,
    Segment,
    SegmentData,
    SegmentFormat,
    compute_row_checksum,
    decode_bitmap,
    list_set_bits,
    read_segment,
)

_MAX_REMOVED_TERMS = 512
"""Above this, rewriting the segment is about as fast, and its worst case is better."""


class TermFormat(SegmentFormat):
    tier_weights = 16, 128, 1024
    max_weight = 2048
    bytes_per_weight = 256

    def __init__(self, language: str = DEFAULT_LANGUAGE) -> None:
        self.kind = get_index_kind(language)
        self._language = language

    def encode_entries(self, entries: Sequence[Entry]) -> list[bytes]:
        analyzer = Analyzer(self._language)  # Its cache of words must not outlive the batch.
        return [analyzer.encode_text(entry.text) for entry in entries]

    def encode_rows(self, rows: Sequence[Row], *, is_buffer: bool) -> tuple[list[bytes], bytes]:
        if is_buffer:
            return super().encode_rows(rows, is_buffer=True)
        row_terms = [payload.split() for _, payload in rows]
        dictionary, term_ids = write_terms(set(chain.from_iterable(row_terms)))
        get_id = term_ids.__getitem__
        encoded_rows = [
            compute_row_checksum(*row) + array("I", list(map(get_id, terms))).tobytes()
            for row, terms in zip(rows, row_terms, strict=True)
        ]
        checksum = crc32(dictionary, crc32(b"".join(encoded_rows)))
        return encoded_rows, dictionary + checksum.to_bytes(CHECKSUM_BYTES)

    def decode_rows(self, data: SegmentData) -> list[Row]:
        if data.segment.is_buffer:
            return super().decode_rows(data)
        scope, segment, generations, offsets, body = data
        words, dictionary = array("I", body[: offsets[-1]]), get_dictionary(data)
        row_ids = {
            index: words[offsets[index] // 4 + 1 : offsets[index + 1] // 4]
            for index in segment.list_live_rows()
        }
        terms = {
            term_id: read_term(dictionary, term_id)
            for term_id in set(chain.from_iterable(row_ids.values()))
        }
        rows = []
        for index, term_ids in row_ids.items():
            row = generations[index], b" ".join(map(terms.__getitem__, term_ids))
            if not body.startswith(compute_row_checksum(*row), offsets[index]):
                raise StoreCorrupt(scope)
            rows.append(row)
        return rows

    def verify_body(self, data: SegmentData) -> None:
        if not has_valid_dictionary(data):
            self.decode_rows(data)

    def redact_segment(self, files: DataFiles, scope: int, segment: Segment) -> bool:
        """Also remove each term that no remaining row has."""
        if segment.is_buffer:
            return super().redact_segment(files, scope, segment)
        data = read_segment(files, scope, segment)
        if not has_valid_dictionary(data):
            return False
        body, offsets = bytearray(data.body), data.offsets
        view, candidate_ids = memoryview(body), set[int]()
        for index in list_set_bits(decode_bitmap(segment.unredacted)):
            start, end = offsets[index], offsets[index + 1]
            if body.count(0, start, end) == end - start:
                return False  # An earlier attempt's zeros may be in the page cache alone.
            candidate_ids.update(view[start + CHECKSUM_BYTES : end].cast("I"))
            view[start:end] = bytes(end - start)
        dictionary = view[offsets[-1] : -CHECKSUM_BYTES]
        words = np.frombuffer(body, np.uint32, offsets[-1] // 4).astype(np.intp)
        words[np.frombuffer(offsets, np.uint32)[:-1] >> 2] = 0  # The checksums are not ids.
        is_used = np.zeros(len(dictionary), np.bool)
        is_used[words] = True
        unused_ids = [term_id for term_id in candidate_ids if not is_used[term_id]]
        if len(unused_ids) > _MAX_REMOVED_TERMS:
            return False
        remove_terms(dictionary, unused_ids)
        view[-CHECKSUM_BYTES:] = crc32(view[:-CHECKSUM_BYTES]).to_bytes(CHECKSUM_BYTES)
        files.write_changes(segment.file_id, segment.offset + segment.head_size, data.body, view)
        return True


def get_dictionary(data: SegmentData) -> bytes:
    return data.body[data.offsets[-1] : -CHECKSUM_BYTES]


def has_valid_dictionary(data: SegmentData) -> bool:
    """Return whether the segment has a term dictionary, and its body's CRC matches."""
    if data.segment.is_buffer:
        return False
    checksum = crc32(memoryview(data.body)[:-CHECKSUM_BYTES])
    return data.body.endswith(checksum.to_bytes(CHECKSUM_BYTES))
