"""Run a sentence model from a directory or the Hugging Face hub, in ONNX Runtime."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from efface_stores.protocol import StoreError
from efface_stores.vector.model_files import ModelFiles
from efface_stores.vector.sentence_config import (
    POOLING_FUNCTIONS,
    SentenceConfig,
    read_sentence_config,
)

type TextKind = Literal["query", "document"]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# Pinned, so that every host gets the same files, and can name them without a download.
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_DEFAULT_NAME = "onnx:cdac830411c9500a"
_DEFAULT_DIMENSION = 384

_GRAPH_PATHS = "onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx"
_MAX_TOKENS = 256
_MAX_CHARACTERS = 64 * _MAX_TOKENS

# Both libraries send telemetry unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class _Config(msgspec.Struct):
    hidden_size: int = 0
    dim: int = 0  # DistilBERT's name for it.


def _map_in_threads[T](
    function: Callable[[str], T], texts: Sequence[str], thread_count: int
) -> list[T]:
    """Return `function` of each text, or raise its first error. The caller is one of the threads.

    The others are daemons: an executor's threads would delay the process's exit by a whole batch.
    """
    pending = deque(enumerate(texts))
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def process_pending() -> None:
        with suppress(IndexError):  # `pending` is empty.
            while not errors:
                index, text = pending.popleft()
                try:
                    results[index] = function(text)
                except Exception as error:
                    errors.append(error)

    threads = [
        threading.Thread(target=process_pending, name="efface-embedding", daemon=True)
        for _ in range(min(thread_count, len(texts)) - 1)
    ]
    for thread in threads:
        thread.start()
    process_pending()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(texts))]


class OnnxEmbedder:
    """Embeds the first 256 tokens of each text. Nothing is read or fetched until it is needed.

    Up to `thread_count` texts are embedded at once, on one copy of the model. That scales better
    than ONNX Runtime's own threads, which divide each small matrix product.
    """

    def __init__(self, model: str, text_kind: TextKind = "query", thread_count: int = 1) -> None:
        self._thread_count = thread_count
        self._model = model
        self._text_kind = text_kind
        self._files = ModelFiles(model, _DEFAULT_REVISION if model == DEFAULT_MODEL else None)
        self._is_default = model == DEFAULT_MODEL and not self._files.is_local
        self._load_lock = threading.Lock()

    @cached_property
    def name(self) -> str:
        """A digest of all that determines a document's vector, wherever the model is kept."""
        if self._is_default:
            return _DEFAULT_NAME
        digest = hashlib.sha256()
        graph_path, tensor_paths = self._weights
        weights = sorted({*graph_path.parent.glob(f"{graph_path.name}*"), *tensor_paths})
        for path in self._files.get_path("tokenizer.json"), *weights:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        # Plain mean pooling adds nothing, so that vectors that were stored that way stay valid.
        if (config := replace(self._sentence_config, query_prompt="")) != SentenceConfig():
            digest.update(msgspec.json.encode(config))
        return f"onnx:{digest.hexdigest()[:16]}"

    @cached_property
    def dimension(self) -> int:
        if self._is_default:
            return _DEFAULT_DIMENSION
        config = self._files.read_json("config.json", _Config)
        if (dimension := config.hidden_size or config.dim) < 1:
            raise StoreError(f"config.json of the model {self._model!r} has no hidden_size")
        return dimension

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        with self._load_lock:
            tokenizer, session = self._runtime
        config = self._sentence_config
        prompt = config.query_prompt if self._text_kind == "query" else config.document_prompt
        input_names = [model_input.name for model_input in session.get_inputs()]

        # One at a time: a quantized model scales by the whole batch, so a text's vector would
        # vary with the texts beside it, and carry a trace of them after they were forgotten.
        def embed_text(text: str) -> Any:
            prompted = prompt + text[:_MAX_CHARACTERS]
            encoding = tokenizer.encode(prompted.lower() if config.lower_case else prompted)
            ids = np.array([encoding.ids], np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
                "position_ids": np.arange(ids.size, dtype=np.int64)[None],
            }
            tokens = session.run(None, {name: inputs[name] for name in input_names})[0][0]
            pooled = POOLING_FUNCTIONS[config.pooling](np.atleast_2d(tokens))
            return pooled / (np.linalg.norm(pooled) or 1)

        return np.array(_map_in_threads(embed_text, texts, self._thread_count), np.float32)

    @cached_property
    def _runtime(self) -> tuple[Any, Any]:
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Its errors can quote token ids.
        vocabulary, (weights, _) = self._files.get_path("tokenizer.json"), self._weights
        try:
            tokenizer = Tokenizer.from_file(vocabulary)
            tokenizer.padding = None
            tokenizer.truncation = Truncation(max_length=_MAX_TOKENS)
            session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            return tokenizer.compile(), session
        except Exception as error:
            raise StoreError(f"the model {self._model!r} could not be loaded: {error}") from None

    @cached_property
    def _sentence_config(self) -> SentenceConfig:
        return SentenceConfig() if self._is_default else read_sentence_config(self._files)

    @cached_property
    def _weights(self) -> tuple[Path, list[Path]]:
        """The path of the graph, and those of its external tensors."""
        for name in _GRAPH_PATHS[:1] if self._is_default else _GRAPH_PATHS:
            if graph_path := self._files.find_path(name):
                return graph_path, [] if self._is_default else self._files.get_tensor_paths(name)
        raise StoreError(f"the model {self._model!r} has no {' or '.join(_GRAPH_PATHS)}")
