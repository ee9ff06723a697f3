"""Opening stores. Each store's libraries are imported only in its own worker."""

from collections.abc import Callable
from pathlib import Path

from efface_registry.config.settings import Settings
from efface_stores.protocol import Store
from efface_workers.instances.store_config import load_store_config
from efface_workers.instances.store_names import EMBEDDING_CACHE, INVERTED_INDEX, SCOPE_REPLICA

type StoreOpener = Callable[[Path, int], Store]
"""Takes the data directory and the vector dimension."""


def get_store_opener(settings: Settings, store: str, instance: str) -> StoreOpener:
    if store == EMBEDDING_CACHE:
        from efface_stores.vector.embedding_cache import EmbeddingCache

        return EmbeddingCache
    if store == INVERTED_INDEX:
        from efface_stores.keyword.inverted_index import InvertedIndex

        return lambda directory, dimension: InvertedIndex(directory, settings.language)
    if store == SCOPE_REPLICA:
        from efface_workers.instances.replica_server import PinnedReplica

        return lambda directory, dimension: PinnedReplica(settings, instance, directory)
    config = load_store_config(settings, store)
    return lambda directory, dimension: config.create_store(directory)
