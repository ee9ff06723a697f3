"""Load the embedder: the built-in ONNX model, or a custom one."""

import pkgutil
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from efface_stores.protocol import StoreError
from efface_stores.vector.onnx_embedder import OnnxEmbedder, TextKind


class Embedder(Protocol):
    @property
    def name(self) -> str:
        """An identifier that changes whenever the vectors would, so that models are never mixed."""

    @property
    def dimension(self) -> int: ...

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return an array of shape `(len(texts), dimension)`."""


def load_embedder(
    model: str, factory: str | None, text_kind: TextKind = "query", thread_count: int = 1
) -> Embedder:
    """Call `factory`, a "module:callable", or else load `model` from a directory or the hub.

    `text_kind` selects the model's prompt, and `thread_count` is how many texts it embeds at once.
    Neither applies to `factory`. The result is thread-safe, and raises only StoreError.
    """
    if not factory:
        return _ValidatingEmbedder(OnnxEmbedder(model, text_kind, thread_count), nullcontext())
    try:
        embedder = pkgutil.resolve_name(factory)()
        name, dimension, embed = embedder.name, embedder.dimension, embedder.embed
    except Exception as error:
        raise StoreError(
            f"the embedder {factory!r} could not be loaded: {type(error).__name__}: {error}"
        ) from error
    has_name = isinstance(name, str) and name.strip()
    if not (has_name and isinstance(dimension, int) and dimension > 0 and callable(embed)):
        raise StoreError(
            f"the embedder {factory!r} needs a name, a positive dimension and an embed method"
        )
    return _ValidatingEmbedder(embedder, threading.Lock())


class _ValidatingEmbedder:
    """Validates an embedder's results, and hides its error messages, which may quote the text."""

    def __init__(self, embedder: Embedder, lock: AbstractContextManager[object]) -> None:
        self._embedder = embedder
        self._lock = lock

    @property
    def name(self) -> str:
        return self._embedder.name

    @property
    def dimension(self) -> int:
        return self._embedder.dimension

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        shape = len(texts), self.dimension
        if not texts:
            return np.empty(shape, np.float32)
        try:
            with self._lock, np.errstate(over="ignore"):
                vectors = np.array(self._embedder.embed(list(texts)), np.float32, order="C")
        except StoreError:
            raise
        except Exception as error:
            problem = f"failed with {type(error).__name__}"
        else:
            if vectors.shape != shape:
                problem = f"gave an array of shape {vectors.shape}, not {shape}"
            elif not np.isfinite(vectors).all():
                problem = "gave NaN or infinity"
            else:
                return vectors
        # Raised outside the handler, so that __context__ does not hold the original error.
        raise StoreError(f"the embedder {problem}")
