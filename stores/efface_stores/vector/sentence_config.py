"""The pooling and prompts that a model declares in its Sentence Transformers files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from efface_stores.protocol import StoreError
from efface_stores.vector.model_files import ModelFiles

POOLING_FUNCTIONS: dict[str, Callable[[NDArray[np.float32]], Any]] = {
    "mean": lambda tokens: tokens.mean(axis=0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
}
_POOLING_ALIASES = {
    "mean_tokens": "mean",
    "cls_token": "cls",
    "max_tokens": "max",
    "weightedmean_tokens": "weightedmean",
    "mean_sqrt_len_tokens": "mean",  # The same vector, once it is normalised.
}
_SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize")


@dataclass(frozen=True, slots=True)
class SentenceConfig:
    """The defaults apply to a model that declares nothing."""

    pooling: str = "mean"
    query_prompt: str = ""
    document_prompt: str = ""
    lower_case: bool = False


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class _Preprocessing(msgspec.Struct):
    do_lower_case: bool | None = None


def read_sentence_config(files: ModelFiles) -> SentenceConfig:
    """Raise StoreError if the model declares anything that the built-in embedder cannot do."""
    pooling_config = _read_pooling_config(files)
    query_prompt, document_prompt = _read_prompts(files)
    pooling = _get_pooling_mode(files, pooling_config)
    includes_prompt = pooling_config.get("include_prompt", True) or pooling == "lasttoken"
    if (query_prompt or document_prompt) and not includes_prompt:
        raise _build_error(files, "include_prompt = false")
    preprocessing = files.read_json("sentence_bert_config.json", _Preprocessing, _Preprocessing())
    return SentenceConfig(pooling, query_prompt, document_prompt, bool(preprocessing.do_lower_case))


def _read_pooling_config(files: ModelFiles) -> dict[str, Any]:
    no_modules: list[_Module] = []
    for module in (modules := files.read_json("modules.json", list[_Module], no_modules)):
        if module.type.rpartition(".")[2] not in _SUPPORTED_MODULES:
            raise _build_error(files, f"the module {module.type}")
    for module in modules:
        if module.type.endswith("Pooling"):
            return files.read_json(str(PurePosixPath(module.path, "config.json")), dict[str, Any])
    return files.read_json("1_Pooling/config.json", dict[str, Any], {})


def _get_pooling_mode(files: ModelFiles, config: dict[str, Any]) -> str:
    """Older files have a flag for each mode, and newer ones name the modes in `pooling_mode`."""
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    declared = config.get("pooling_mode") or flags or "mean"
    names = map(str, declared if isinstance(declared, list) else [declared])
    mode = " + ".join(_POOLING_ALIASES.get(name, name) for name in names)
    if mode not in POOLING_FUNCTIONS:
        raise _build_error(files, f"the pooling mode {mode}")
    return mode


def _read_prompts(files: ModelFiles) -> tuple[str, str]:
    """Return the prompts for queries and for documents."""
    config = files.read_json("config_sentence_transformers.json", _Prompts, _Prompts())
    prompts = {name: text for name, text in (config.prompts or {}).items() if text}

    def select_prompt(*names: str) -> str:
        candidates = (*names, config.default_prompt_name or "")
        return next((prompts[name] for name in candidates if name in prompts), "")

    selected = select_prompt("query"), select_prompt("document", "passage", "corpus")
    if prompts and not any(selected):
        raise _build_error(files, f"prompts, but none for `query` or `document` ({[*prompts]})")
    return selected


def _build_error(files: ModelFiles, feature: str) -> StoreError:
    return StoreError(
        f"the model {files.model!r} declares {feature}, which the built-in embedder does not "
        "support: choose another `model`, or run this one through the `embedder` setting"
    )
