"""Search quality.

Each top 10 is compared with a brute-force ranking, before and after forgets. With `--data`, it is
also compared on that file's texts, with the default model.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.helpers import Bench, Figure, Row, Stack, check_result
from benchmarks.helpers.corpus import filter_rows
from efface.load_file import read_rows
from efface_registry.config.settings import DEFAULT_MODEL
from efface_stores.keyword.analysis import Analyzer
from efface_stores.vector.embedder import load_embedder

_SCOPE = "org:library"
_TOP_K = 10
_B, _K1 = 0.75, 1.2
_FUSION_DEPTH, _FUSION_RANK_CONSTANT = 50, 60

type Scores = dict[int, float]
"""Keyed by the row's index in write order."""


def run(bench: Bench) -> Iterator[Figure]:
    corpus = bench.corpus
    subjects = corpus.generate_subjects(bench.select_size(20, 500))
    rows = corpus.generate_rows(subjects, scopes=[_SCOPE])
    for row in rows:  # Varied lengths exercise BM25's length normalisation.
        row["value"] = " ".join(row["value"].split()[: corpus.random.integers(5, 21)])
    queries = [
        (" ".join(row["value"].split()[1:4]), row["vector"] + 2 * noise)
        for row, noise in zip(
            rows, corpus.generate_vectors(bench.select_size(10, 200)), strict=False
        )
    ]
    with bench.start_stack() as stack:
        stack.load_rows(rows)
        yield from _measure_recalls(stack, rows, queries, "After the load")
        quarter = len(subjects) // 4
        stack.client.forget_subjects(subjects[:quarter])
        rows = filter_rows(subjects[quarter:], rows)
        yield from _measure_recalls(stack, rows, queries, "A quarter forgotten")
        stack.wait_until_scrubbed(force=True)
        yield from _measure_recalls(stack, rows, queries, "And scrubbed")
    if bench.data_path:
        yield from _measure_real_text(bench, bench.data_path)


def _measure_real_text(bench: Bench, data_path: Path) -> Iterator[Figure]:
    """Search the file's distinct texts in one scope, for phrases of two to six of their words."""
    with data_path.open("rb") as file:
        values = [row["value"] for _, row in read_rows(file)]
    texts = list(dict.fromkeys(text for text in values if isinstance(text, str) and text.strip()))
    texts = texts[: bench.select_size(300, 5000)]
    check_result(len(texts) > _TOP_K, f"a file with more than {_TOP_K} different texts")
    embedder, rng = load_embedder(DEFAULT_MODEL, None), bench.corpus.random
    rows = [
        Row(scope=_SCOPE, key=str(index), value=text, subjects=[], vector=vector)
        for index, (text, vector) in enumerate(zip(texts, embedder.embed(texts), strict=True))
    ]
    phrases = []
    for text in bench.corpus.shuffle(texts)[: bench.select_size(30, 200)]:
        words = text.split()
        start = rng.integers(max(1, len(words) - 2))
        phrases.append(" ".join(words[start : start + rng.integers(2, 7)]))
    queries = list(zip(phrases, embedder.embed(phrases), strict=True))
    with bench.start_stack() as stack:
        stack.load_rows(rows)
        yield from _measure_recalls(stack, rows, queries, "Real text")


def _measure_recalls(
    stack: Stack, rows: Sequence[Row], queries: Sequence[tuple[str, np.ndarray]], column: str
) -> Iterator[Figure]:
    reference = _Reference(rows)
    index_by_key = {row["key"]: index for index, row in enumerate(rows)}
    recalls: dict[str, list[float]] = {"keyword": [], "vector": [], "hybrid": []}
    for text, vector in queries:
        keyword_scores, vector_scores = reference.score_bm25(text), reference.score_cosine(vector)
        expected_scores = {
            "keyword": keyword_scores,
            "vector": vector_scores,
            "hybrid": _fuse_rankings(keyword_scores, vector_scores),
        }
        for mode, scores in expected_scores.items():
            hits = stack.client.search(_SCOPE, text, vector=vector, mode=mode, limit=_TOP_K)
            check_result(all(hit.key in index_by_key for hit in hits), "only live records")
            recalls[mode].append(_compute_recall({index_by_key[hit.key] for hit in hits}, scores))
    for mode, values in recalls.items():
        name = f"{mode.capitalize()} search, recall at 10"
        yield Figure(name, 100 * statistics.fmean(values), "%", at_least=99.5, column=column)


class _Reference:
    """Scores from the textbook formulas. Only the conversion of text to terms is Efface's code."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._analyzer = Analyzer()
        self._texts = [Counter(self._analyzer.encode_text(row["value"]).split()) for row in rows]
        lengths = np.array([text.total() for text in self._texts])
        self._length_norms = (_K1 * (1 - _B + _B * lengths / lengths.mean())).tolist()
        self._vectors = np.array([row["vector"] for row in rows], np.float64)

    def score_bm25(self, query: str) -> Scores:
        """Each exact code or address adds the upper bound of BM25 for `query`."""
        terms, exact_terms = self._analyzer.parse_query(query)
        scores, max_score = Counter[int](), 0.0
        for term in sorted(terms):
            counts = {index: text[term] for index, text in enumerate(self._texts) if term in text}
            idf = math.log(1 + (len(self._texts) - len(counts) + 0.5) / (len(counts) + 0.5))
            max_score += idf * (_K1 + 1) if counts else 0
            for index, count in counts.items():
                scores[index] += idf * count * (_K1 + 1) / (count + self._length_norms[index])
        for index in scores:
            scores[index] += max_score * sum(term in self._texts[index] for term in exact_terms)
        return scores

    def score_cosine(self, vector: np.ndarray) -> Scores:
        return dict(enumerate((self._vectors @ vector / np.linalg.norm(vector)).tolist()))


def _fuse_rankings(*rankings: Scores) -> Scores:
    """Return the reciprocal rank fusion of each ranking's top 50. Ties rank newest first."""
    fused_scores = Counter[int]()
    for scores in rankings:
        top_scores = sorted(zip(scores.values(), scores, strict=True), reverse=True)[:_FUSION_DEPTH]
        for rank, (_, index) in enumerate(top_scores, 1):
            fused_scores[index] += 1 / (_FUSION_RANK_CONSTANT + rank)
    return fused_scores


def _compute_recall(hit_indexes: set[int], scores: Scores) -> float:
    """Return recall at 10. A record that ties with the tenth counts as correct."""
    top_scores = sorted(scores.values(), reverse=True)[:_TOP_K]
    if not top_scores:
        return float(not hit_indexes)
    return sum(
        scores.get(index, -math.inf) >= top_scores[-1] - 1e-6 for index in hit_indexes
    ) / len(top_scores)
