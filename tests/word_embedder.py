"""A fast bag-of-words embedder, loaded through the `embedder` setting.

Two words are test hooks. `gate<N>` creates `gate<N>.reached` in the worker's working directory and
blocks until `gate<N>.open` exists there. `poison` raises ValueError.
"""

import re
import time
import zlib
from pathlib import Path

import numpy as np


class WordEmbedder:
    name = "words"
    dimension = 384

    def embed(self, texts):
        vectors = np.zeros((len(texts), self.dimension), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"\w+", text.lower()):
                if word == "poison":
                    raise ValueError(text)
                if word.startswith("gate") and word[4:].isdigit():
                    _wait_for_gate(word)
                vector[zlib.crc32(word.encode()) % self.dimension] += 1
        return vectors


class OtherEmbedder(WordEmbedder):
    name = "other words"
    dimension = 64


def _wait_for_gate(gate):
    Path(f"{gate}.reached").touch()
    while not Path(f"{gate}.open").exists():
        time.sleep(0.01)
