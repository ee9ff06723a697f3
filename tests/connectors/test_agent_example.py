"""examples/agent and a mem0 store, through a running stack."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from chroma_helpers import open_client
from harness import QUICK_EMBEDDER, Stack
from langgraph.checkpoint.sqlite import SqliteSaver
from mem0_helpers import add_fact, open_memory
from s3_server import s3_server  # noqa: F401
from vector_helpers import ANA, ANA_WORD

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect")

EXAMPLE = Path(__file__).parents[2] / "examples" / "agent"
BO = "bo@example.com"
OTHER_TENANT_SETTINGS = """
[stores.memories]
type = "mem0"
by = "subject"
tenant = "assistant"
path = "{directory}/mem0/vectors"
history_path = "{directory}/mem0/history.db"
deleted_history = "clear"
"""


class Example:
    def __init__(self, directory, server, bucket):
        self.directory, self.server, self.bucket = directory, server, bucket
        self.run_agent = runpy.run_path(str(EXAMPLE / "agent.py"))["main"]

    def find_stores(self, text):
        """Return the stores whose bytes contain `text`."""
        contents = {"transcripts": self.server.read_all_bytes(self.bucket)}
        for name in ("checkpoints", "notes", "mem0"):
            paths = (path for path in (self.directory / name).rglob("*") if path.is_file())
            contents[name] = b"".join(map(Path.read_bytes, paths))
        return {name for name, content in contents.items() if text.encode() in content}


@pytest.fixture(scope="module")
def example(s3_server, tmp_path_factory):  # noqa: F811
    directory, bucket = tmp_path_factory.mktemp("agent"), s3_server.create_bucket()
    (directory / "checkpoints").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENT_CHECKPOINT_URL", f"sqlite:///{directory}/checkpoints/agent.db")
        patch.setenv("AGENT_CHROMA_PATH", str(directory / "notes"))
        patch.setenv("AGENT_S3_URL", s3_server.endpoint_url)
        patch.setenv("AGENT_BUCKET", bucket)
        example = Example(directory, s3_server, bucket)
        example.run_agent(["chat", BO, "I cycle to work"])
        with open_memory(directory / "mem0", "qdrant") as memory:
            add_fact(memory, ANA, "keeps tortoises")
            memory.delete(add_fact(memory, ANA, "kept axolotls"))
            add_fact(memory, BO, "rides a bicycle")
        settings = (EXAMPLE / "efface.toml").read_text() + OTHER_TENANT_SETTINGS.format(
            directory=directory
        )
        example.stack = Stack(directory / "home", QUICK_EMBEDDER + settings).start()
        yield example
        example.stack.stop()


def test_one_command_erases_a_person_from_all_three_stores(example, capsys):
    stores = ["checkpoints", "notes", "transcripts"]
    example.run_agent(["chat", ANA, f"I am allergic to {ANA_WORD}"])
    example.run_agent(["chat", ANA, "What am I allergic to?"])
    assert f"Earlier you said: I am allergic to {ANA_WORD}" in capsys.readouterr().out
    assert example.find_stores(ANA_WORD) == set(stores)

    receipt = example.stack.run_cli_json("forget", "--subject", ANA, "--tenant", "default")
    assert (receipt["status"], receipt["cascaded"]) == ("scrubbed", stores)
    assert example.find_stores(ANA_WORD) == set()
    assert example.find_stores(ANA) == {"mem0"}  # It is another tenant's store.
    example.run_agent(["show"])
    assert json.loads(capsys.readouterr().out) == {store: [BO] for store in stores}
    example.run_agent(["chat", BO, "How do I get to work?"])
    assert capsys.readouterr().out == "Earlier you said: I cycle to work\n"


def test_stores_scrub_after_a_skip(example):
    user_id, word = "cy@example.com", "wombatqzx"
    example.run_agent(["chat", user_id, word])
    with SqliteSaver.from_conn_string(f"{example.directory}/checkpoints/agent.db") as saver:
        saver.conn.execute("PRAGMA secure_delete = OFF")  # The default depends on the build.
        saver.delete_thread(f"chat-{user_id}")
    with open_client(example.directory / "notes") as client:
        client.get_collection("notes").delete(where={"user_id": user_id})
    assert example.find_stores(word) >= {"checkpoints", "notes"}

    with example.stack.connect("default") as memory:
        receipt = memory.forget_subject(user_id, wait="scrubbed", timeout=60)
    assert {"checkpoints", "notes"} <= set(receipt.skipped)
    assert example.find_stores(word) == set()


def test_mem0_keeps_ownerless_history_under_a_hold_and_is_erased_again_after_a_restore(example):
    directory, backup = example.directory / "mem0", example.directory / "backup"
    shutil.copytree(directory, backup)
    with example.stack.connect("assistant") as memory:
        memory.hold(BO, reason="CASE-1")
        receipt = memory.forget_subject(ANA, wait="scrubbed", timeout=60)
        assert receipt.not_scrubbed == {"memories": "retained"}
        assert (example.find_stores("tortoises"), example.find_stores("axolotls")) == (
            set(),
            {"mem0"},
        )
        memory.release(BO, reason="CASE-1")
        shutil.copytree(backup, directory, dirs_exist_ok=True)
        example.stack.run_cli_json(
            "stores", "reapply", "memories", "--yes", "--tenant", "assistant"
        )
    assert example.find_stores("tortoises") == example.find_stores("axolotls") == set()
    assert example.find_stores("bicycle") == {"mem0"}
