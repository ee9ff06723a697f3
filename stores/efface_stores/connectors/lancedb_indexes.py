"""Rebuild a LanceDB index with the settings that it has.

Compaction is not enough: it keeps a zone map's bounds and trained centroids, and skips the entries
of a fragment whose rows were all deleted.
"""

import dataclasses
from typing import Any

from lancedb import index as index_types

_CONFIG_CLASSES = {
    name.lower(): getattr(index_types, name)
    for name in (
        *("BTree", "Bitmap", "LabelList", "NGram", "ZoneMap", "Fm", "RTree", "FTS"),
        *("IvfFlat", "IvfSq", "IvfPq", "IvfRq", "IvfHnswFlat", "IvfHnswSq", "IvfHnswPq"),
    )
}
_OPTION_NAMES = {
    "metric_type": "distance_type",
    "max_connections": "m",
    "construction_ef": "ef_construction",
    "min_ngram_length": "ngram_min_length",
    "max_ngram_length": "ngram_max_length",
    "lance.ivf.max_iters": "max_iterations",
    "lance.ivf.sample_rate": "sample_rate",
}


def build_index_config(index: Any) -> Any | None:
    """Return the configuration that recreates `index`, or None if that is unknown."""
    config_class = _CONFIG_CLASSES.get(index.index_type.lower())
    if config_class is None or len(index.columns) != 1 or index.index_details is None:
        return None
    details = dict(index.index_details)
    for group in ("hnsw", "compression"):
        details |= details.pop(group, None) or {}
    hints = details.pop("runtime_hints", None) or {}
    details |= {name: int(value) for name, value in hints.items() if name in _OPTION_NAMES}
    options = {_OPTION_NAMES.get(name, name): value for name, value in details.items()}
    option_names = {option.name for option in dataclasses.fields(config_class)}
    if "distance_type" in option_names:
        if "distance_type" not in options:
            return None
        options["distance_type"] = options["distance_type"].lower()
    return config_class(**{name: options[name] for name in options.keys() & option_names})


def rebuild_index(table: Any, index: Any, config: Any) -> None:
    """Replace `index` in one commit."""
    table.create_index(index.columns[0], config=config, name=index.name, replace=True)
