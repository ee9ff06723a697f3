"""Unique names and values that all match `PATTERN`, so that one scan finds every one of them."""

import itertools
import re
import struct
import uuid

PATTERN = re.compile(rb"zq[a-z][0-9]{13}")
COMMON_WORD = "note"
"""Every value contains it, so a search for it lists an index's entire contents."""
CONTROL = "zqc0000000000000"
"""The test itself stores it in Postgres, to show that the scan reads those files."""
DIMENSION = 64
EMBEDDER = 'embedder = "word_embedder:OtherEmbedder"\n'


class CanaryGenerator:
    def __init__(self):
        self._numbers = itertools.count(uuid.uuid4().int % 10**4 * 10**9)

    def create_name(self):
        return f"zqn{next(self._numbers):013d}"

    def create_word(self):
        return f"zqw{next(self._numbers):013d}"


def build_value(word):
    return f"{COMMON_WORD} {word}"


def extract_word(value):
    return value.removeprefix(f"{COMMON_WORD} ")


def get_vector_canary(word):
    return f"zqv{word[3:]}"


def build_vector(word):
    """Return a vector whose stored bytes start with the vector canary of `word`."""
    data = get_vector_canary(word).encode().ljust(4 * DIMENSION, b"\0")
    return struct.unpack(f"<{DIMENSION}f", data)
