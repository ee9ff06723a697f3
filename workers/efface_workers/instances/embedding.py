"""Embedding in a background thread, so that a slow model does not delay a forget."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from efface_registry.errors import SetupError
from efface_registry.repositories import installation
from efface_stores.protocol import Entry
from efface_workers.runtime.context import Context

if TYPE_CHECKING:
    from efface_stores.vector.embedder import Embedder

_MAX_THREADS = 4
"""A container's CPU quota can be far below the number of cores that it sees."""


def check_model(embedder: Embedder, model: str | None, dimension: int) -> None:
    """Raise SetupError unless `embedder` matches the stored vectors' `model` and `dimension`."""
    if embedder.dimension != dimension or model not in (None, embedder.name):
        raise SetupError(
            f"The stored vectors are from {model or 'no model yet'} ({dimension} dimensions), but "
            f"the settings name {embedder.name} ({embedder.dimension}): the model, its pooling or "
            "its prompt differs. Put the settings back, or embed everything again with "
            "`efface migrate --re-embed`"
        )


def get_texts_to_embed(entries: Sequence[Entry], dimension: int) -> dict[int, str]:
    """Return the text of each entry that lacks a float32 vector of `dimension`, by generation."""
    return {
        entry.generation: entry.text
        for entry in entries
        if len(entry.vector or b"") != dimension * 4
    }


class BackgroundEmbedder:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _embedder(self) -> Embedder:
        from efface_stores.vector.embedder import load_embedder

        settings = self._context.settings
        thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
        return load_embedder(settings.model, settings.embedder, "document", thread_count)

    def submit_texts(
        self, texts: Mapping[int, str], on_done: Callable[[], None]
    ) -> Future[dict[int, bytes]]:
        future: Future[dict[int, bytes]] = Future()

        def embed_texts() -> None:
            try:
                vectors = self._embedder.embed(list(texts.values()))
                future.set_result(dict(zip(texts, map(bytes, vectors), strict=True)))
            except Exception as error:
                future.set_exception(error)
            on_done()

        # A daemon thread, so that a hung embedder cannot block the worker's shutdown.
        threading.Thread(target=embed_texts, name="efface-embedding", daemon=True).start()
        return future

    def claim_model(self) -> None:
        """Record the model before its first vector is stored, or refuse one that differs."""
        embedder = self._embedder
        stored = installation.claim_model(self._context.database, embedder.name, embedder.dimension)
        check_model(embedder, *stored)
