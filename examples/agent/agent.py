"""A LangGraph agent with checkpoints, notes in Chroma and files in S3. It imports no Efface code.

python agent.py chat USER MESSAGE
python agent.py show
"""

import json
import os
import sys
import zlib
from contextlib import closing
from pathlib import Path

import boto3
import chromadb
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

CHECKPOINT_PATH = Path(os.environ["AGENT_CHECKPOINT_URL"].removeprefix("sqlite:///"))
CHROMA_PATH = os.environ["AGENT_CHROMA_PATH"]
BUCKET = os.environ["AGENT_BUCKET"]
DIMENSION = 32


def embed_text(text: str) -> list[float]:
    """Hash the words of `text`, so that the example needs no model."""
    vector = [0.0] * DIMENSION
    for word in text.lower().split():
        vector[zlib.crc32(word.encode()) % DIMENSION] += 1
    return vector


class Agent:
    def __init__(self, checkpointer: SqliteSaver, notes: chromadb.Collection) -> None:
        self.checkpointer, self.notes = checkpointer, notes
        self.s3 = boto3.client("s3", endpoint_url=os.environ["AGENT_S3_URL"])
        builder = StateGraph(MessagesState)
        builder.add_sequence([self.write_reply, self.save_note, self.upload_transcript])
        self.graph = builder.add_edge(START, "write_reply").compile(checkpointer)

    def write_reply(self, state: MessagesState, config: RunnableConfig) -> dict:
        """Recall the user's closest note. A real agent would pass it to a language model."""
        vector = embed_text(state["messages"][-1].content)
        where = {"user_id": config["configurable"]["user_id"]}
        [notes] = self.notes.query([vector], n_results=1, where=where)["documents"]
        return {"messages": [("ai", f"Earlier you said: {notes[0]}" if notes else "Noted.")]}

    def save_note(self, state: MessagesState, config: RunnableConfig) -> None:
        message, metadata = state["messages"][-2], {"user_id": config["configurable"]["user_id"]}
        self.notes.add(message.id, embed_text(message.content), metadata, message.content)

    def upload_transcript(self, state: MessagesState, config: RunnableConfig) -> None:
        key = f"transcripts/{config['configurable']['user_id']}/latest.txt"
        text = "\n".join(message.content for message in state["messages"])
        self.s3.put_object(Bucket=BUCKET, Key=key, Body=text.encode())

    def send_message(self, user_id: str, text: str) -> str:
        config = {"configurable": {"thread_id": f"chat-{user_id}", "user_id": user_id}}
        return self.graph.invoke({"messages": [("user", text)]}, config)["messages"][-1].content

    def list_users(self) -> dict[str, list[str]]:
        """Return the users who have data in each store."""
        objects = self.s3.list_objects_v2(Bucket=BUCKET).get("Contents", [])
        users = {
            "checkpoints": {item.metadata["user_id"] for item in self.checkpointer.list(None)},
            "notes": {metadata["user_id"] for metadata in self.notes.get()["metadatas"]},
            "transcripts": {item["Key"].split("/")[1] for item in objects},
        }
        return {store: sorted(ids) for store, ids in users.items()}


def main(arguments: list[str]) -> None:
    settings = chromadb.Settings(anonymized_telemetry=False)
    with (
        SqliteSaver.from_conn_string(str(CHECKPOINT_PATH)) as checkpointer,
        closing(chromadb.PersistentClient(CHROMA_PATH, settings)) as client,
    ):
        notes = client.get_or_create_collection("notes", embedding_function=None)
        match arguments:
            case ["chat", user_id, text]:
                print(Agent(checkpointer, notes).send_message(user_id, text))
            case ["show"]:
                print(json.dumps(Agent(checkpointer, notes).list_users()))
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
