"""Synthetic records, which depend only on a seed."""

import string
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

DIMENSION = 384
RECORDS_PER_SUBJECT = 20
_WORDS_PER_TEXT = 20
_VOCABULARY_SIZE = 5000
_LETTERS = np.frombuffer(string.ascii_lowercase.encode(), np.uint8)


class Row(TypedDict):
    """Arguments of `write`. The value's first word is a marker that no other record has."""

    scope: str
    key: str
    value: str
    subjects: list[str]
    vector: NDArray[np.float32]


def build_query(row: Row) -> str:
    """Return a query of the row's marker and two ordinary words."""
    return " ".join(row["value"].split()[:3])


def filter_rows(subjects: Iterable[str], rows: Iterable[Row]) -> list[Row]:
    selected_subjects = set(subjects)
    return [row for row in rows if row["subjects"][0] in selected_subjects]


def sort_by_subject(rows: Iterable[Row]) -> list[Row]:
    """Group each subject's rows, as in an import. That order is the fastest to index."""
    return sorted(rows, key=lambda row: row["subjects"])


class Corpus:
    """Texts of twenty Zipf-distributed words, with random unit vectors."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        lengths = self.random.integers(3, 10, _VOCABULARY_SIZE)
        words = zip(self.generate_words(_VOCABULARY_SIZE), lengths, strict=True)
        self._vocabulary = np.array([word[:length] for word, length in words], object)

    def generate_words(self, count: int) -> list[str]:
        """Return `count` unique words of sixteen random letters."""
        return self.random.choice(_LETTERS, (count, 16)).view("S16").ravel().astype(str).tolist()

    def generate_subjects(self, count: int) -> list[str]:
        return [f"{word}@example.com" for word in self.generate_words(count)]

    def generate_rows(
        self,
        subjects: Sequence[str],
        per_subject: int = RECORDS_PER_SUBJECT,
        scopes: Sequence[str] = (),
    ) -> list[Row]:
        """Return `per_subject` shuffled rows for each subject, in `scopes` or its `user:` scope."""
        owners = self.shuffle([*subjects] * per_subject)
        count = len(owners)
        if scopes:
            row_scopes = [scopes[index] for index in self.random.integers(len(scopes), size=count)]
        else:
            row_scopes = [f"user:{owner}" for owner in owners]
        texts = self._vocabulary[self.draw_zipf(_VOCABULARY_SIZE, (count, _WORDS_PER_TEXT))]
        texts[:, 0] = self.generate_words(count)
        return [
            Row(scope=scope, key=key, value=" ".join(text), subjects=[owner], vector=vector)
            for scope, key, text, owner, vector in zip(
                row_scopes,
                self.generate_words(count),
                texts.tolist(),
                owners,
                self.generate_vectors(count),
                strict=True,
            )
        ]

    def generate_vectors(self, count: int) -> NDArray[np.float32]:
        vectors = self.random.standard_normal((count, DIMENSION), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def draw_zipf(self, choice_count: int, shape: int | tuple[int, ...]) -> NDArray[np.int64]:
        """Return integers below `choice_count`. The nth is drawn 1/n as often as the first."""
        weights = 1 / np.arange(1, choice_count + 1)
        return self.random.choice(choice_count, shape, p=weights / weights.sum())

    def shuffle[T](self, items: Sequence[T]) -> list[T]:
        return [items[index] for index in self.random.permutation(len(items))]
