"""A forget through a running stack, with Chroma and LanceDB connected."""

import sys

import lancedb
import pytest
from chroma_helpers import open_client
from harness import QUICK_EMBEDDER, wait_until
from vector_helpers import ANA, Entries

import efface
from efface_workers.instances.store_config import StoreConfig

SETTINGS = """
[stores.notes]
type = "chroma"
by = "subject"
path = "{path}/chroma"
collection = "notes"
field = "user"

[stores.chunks]
type = "lancedb"
by = "subject"
path = "{path}/lancedb"
table = "chunks"
field = "user"
"""


def test_a_forget_waits_for_an_open_directory_and_then_scrubs_both(new_stack, tmp_path):
    entries, path = Entries(40), tmp_path / "application"
    rows = [
        {"user": user, "text": text, "vector": vector}
        for user, text, vector in zip(entries.users, entries.texts, entries.vectors, strict=True)
    ]
    table = lancedb.connect(path / "lancedb").create_table("chunks", rows)
    with open_client(path / "chroma") as client:
        notes = client.create_collection("notes", embedding_function=None)
        metadatas = [{"user": user} for user in entries.users]
        notes.add(entries.ids, entries.vectors, metadatas, entries.texts)
        stack = new_stack(QUICK_EMBEDDER + SETTINGS.format(path=path)).start()
        memory = stack.connect()
        expected_count = efface.Count(entries.ana_count)
        assert memory.preview(subject=ANA).connected == dict.fromkeys(
            ("notes", "chunks"), expected_count
        )
        receipt = memory.forget_subject(ANA, wait="fenced")
        wait_until(lambda: "second writer" in repr(memory.receipt(receipt.id)))
        assert entries.find_traces(path / "chroma") == {"id", "text", "vector"}
    with memory:
        assert memory.receipt(receipt.id, "scrubbed", timeout=60).cascaded == ["chunks", "notes"]
    assert entries.find_traces(path) == set()
    table.checkout_latest()
    with open_client(path / "chroma") as client:
        remaining_counts = client.get_collection("notes").count(), table.count_rows()
    assert remaining_counts == (entries.count - entries.ana_count,) * 2


@pytest.mark.parametrize(
    ("store_type", "module", "options"),
    [
        ("chroma", "chromadb", {"collection": "notes", "url": "http://127.0.0.1"}),
        ("lancedb", "lancedb", {}),
        ("lancedb", "pyarrow", {}),
        ("qdrant", "qdrant_client", {}),
    ],
)
def test_a_missing_extra_gives_the_install_command(
    store_type, module, options, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    for name in ("lancedb_table", "qdrant_collection"):
        monkeypatch.delitem(sys.modules, f"efface_stores.connectors.{name}", raising=False)
    config = StoreConfig("notes", store_type, "subject", "default", False, tmp_path, options)
    with pytest.raises(efface.SetupError, match=rf"pip install 'PATH/TO/CLONE\[{store_type}\]'"):
        config.create_store()
