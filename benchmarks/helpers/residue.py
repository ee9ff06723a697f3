"""Scans any product's files for thousands of records in one pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.helpers.corpus import Row

_PATTERN_BYTES = 16
_FILTER_SIZE = (1 << 24) - 3


def measure_residue_fraction(rows: Sequence[Row], files: Iterable[Path]) -> float:
    """Return the fraction of `rows` whose marker, key, subject or vector is in `files` as is."""
    patterns = [_get_patterns(row) for row in rows]
    matches = find_patterns(
        {pattern for row_patterns in patterns for pattern in row_patterns}, files
    )
    return sum(not matches.isdisjoint(row_patterns) for row_patterns in patterns) / len(rows)


def _get_patterns(row: Row) -> list[bytes]:
    texts = (row["value"], row["key"], row["subjects"][0])
    return [
        row["vector"].tobytes()[:_PATTERN_BYTES],
        *(text.encode()[:_PATTERN_BYTES] for text in texts),
    ]


def find_patterns(patterns: set[bytes], files: Iterable[Path]) -> set[bytes]:
    """Return the `patterns` in `files`. Any 16 bytes span an aligned word, so it indexes those."""
    patterns_by_word = defaultdict[int, list[tuple[bytes, int]]](list)
    for pattern in patterns:
        for offset in range(8):
            patterns_by_word[int.from_bytes(pattern[offset : offset + 8], "little")].append(
                (pattern, offset)
            )
    word_filter = np.zeros(_FILTER_SIZE, np.bool)
    word_filter[[word % _FILTER_SIZE for word in patterns_by_word]] = True
    matches = set()
    for path in files:
        with suppress(FileNotFoundError):  # A running server has removed it.
            data = path.read_bytes()
            words = np.frombuffer(data, "<u8", len(data) // 8)
            [indexes] = np.nonzero(word_filter[words % _FILTER_SIZE] & (words != 0))
            for index, word in zip(indexes.tolist(), words[indexes].tolist(), strict=True):
                for pattern, offset in patterns_by_word.get(word, ()):
                    if data.startswith(pattern, 8 * index - offset):
                        matches.add(pattern)
    return matches
