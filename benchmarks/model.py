"""With the default model.

Texts come without vectors, so Efface embeds them.
"""

from collections.abc import Iterator

from benchmarks.helpers import (
    Bench,
    Figure,
    Row,
    Timings,
    calls,
    check_result,
    sample_latency,
    time_call,
)
from benchmarks.helpers.figures import SPEED_RATIO
from efface_registry.config.settings import DEFAULT_MODEL
from efface_stores.vector.embedder import load_embedder


def run(bench: Bench) -> Iterator[Figure]:
    corpus = bench.corpus
    subjects = corpus.generate_subjects(bench.select_size(4, 100))
    rows = _remove_vectors(corpus.generate_rows(subjects))
    texts = [row["value"] for row in rows[: len(rows) // 3]]
    model = load_embedder(DEFAULT_MODEL, None)
    model.embed(texts[:5])
    seconds, vectors = time_call(lambda: model.embed(texts))
    check_result(len(vectors) == len(texts), "a vector for each text")
    model_rate = len(texts) / seconds
    yield Figure("The model by itself, on one core", model_rate, "texts/s")

    with bench.start_stack() as stack:
        first_write_seconds = stack.load_rows(
            _remove_vectors(corpus.generate_rows(corpus.generate_subjects(1), per_subject=1))
        )
        yield Figure(
            "The first write until searchable, which loads the model", first_write_seconds, "s"
        )
        rate = len(rows) / stack.load_rows(rows)
        yield Figure("Load until searchable", rate, "records/s")
        yield Figure(
            "Load with the default model",
            rate / model_rate,
            SPEED_RATIO,
            at_least=1.7,
            baseline="the model on one core",
            is_headline=True,
        )

        def time_searches(mode: str) -> Timings:
            return sample_latency(
                lambda row: stack.client.search(row["scope"], row["value"], mode=mode),
                rows[: bench.select_size(5, 100)],
                lambda row, hits: hits[0].key == row["key"] and len(hits) == 10,
                warm_up=1,
            )

        for mode in ("vector", "hybrid"):
            name = f"{mode.capitalize()} search by a text of 20 words, median"
            yield Figure(name, time_searches(mode).median_ms, "ms")

        stack.client.write_many(
            _remove_vectors(corpus.generate_rows(corpus.generate_subjects(3 * len(subjects))))
        )
        searches = time_searches("hybrid")
        forgets = calls.time_forgets(stack, subjects)
        check_result(
            stack.client.status().stores["embedding_cache"].to_index, "texts to be pending still"
        )
        name = "One person to `erased` while texts wait for the model"
        yield Figure(f"{name}, median", forgets.median_ms, "ms")
        yield Figure(f"{name}, p99", forgets.p99_ms, "ms", at_most=100)
        name = "Hybrid search by a text while texts wait for the model"
        yield Figure(f"{name}, median", searches.median_ms, "ms")
        yield Figure(f"{name}, p99", searches.p99_ms, "ms", at_most=100)


def _remove_vectors(rows: list[Row]) -> list[dict[str, object]]:
    return [row | {"vector": None} for row in rows]
