"""mem0 through its own API, with stand-ins for the embedder, language model and entity tagger."""

import json
import os
import random
import tempfile
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

DIMENSION = 8

_SETTINGS_DIRECTORY = tempfile.TemporaryDirectory(prefix="efface-mem0-")


class StubModels:
    """Extracts `next_fact` from any conversation, and embeds a text as a seeded random vector."""

    next_fact = None

    def embed(self, text, memory_action=None):
        generator = random.Random(text)
        return [generator.uniform(-1, 1) for _ in range(DIMENSION)]

    def embed_batch(self, texts, memory_action=None):
        return list(map(self.embed, texts))

    def generate_response(self, **_):
        return json.dumps({"memory": [{"text": self.next_fact}] if self.next_fact else []})


def _extract_entities(texts):
    return [[("PROPER", text.split()[-1])] for text in texts]


@contextmanager
def open_memory(directory, vector_store, collection="mem0"):
    """Yield a `Memory` whose files are `history.db` and `vectors` in `directory`."""
    os.environ.update(
        MEM0_TELEMETRY="False", ANONYMIZED_TELEMETRY="False", MEM0_DIR=_SETTINGS_DIRECTORY.name
    )
    from mem0 import Memory

    directory.mkdir(exist_ok=True)
    options = {"path": str(directory / "vectors"), "collection_name": collection}
    if vector_store == "qdrant":
        options |= {"embedding_model_dims": DIMENSION, "on_disk": True}
    models = StubModels()
    stubs = {
        "EmbedderFactory.create": lambda *_: models,
        "LlmFactory.create": lambda *_: models,
        "extract_entities_batch": _extract_entities,
        "extract_entities": lambda text: [],
        "lemmatize_for_bm25": str,
    }
    with ExitStack() as resources:
        for name, stub in stubs.items():
            resources.enter_context(patch(f"mem0.memory.main.{name}", stub))
        config = {
            "vector_store": {"provider": vector_store, "config": options},
            "history_db_path": str(directory / "history.db"),
        }
        memory = resources.enter_context(closing(Memory.from_config(config)))
        resources.callback(memory.vector_store.client.close)
        resources.callback(lambda: memory._entity_store and memory._entity_store.client.close())
        yield memory


def add_fact(memory, user_id, fact, **scope):
    """Add a message, and the memory and entity of `fact`. Return the memory's id."""
    memory.llm.next_fact = fact
    return memory.add(f"I say: {fact}", user_id=user_id, **scope)["results"][0]["id"]
