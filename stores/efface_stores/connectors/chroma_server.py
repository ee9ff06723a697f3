"""A Chroma collection on a server, through Chroma's client."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import chromadb
import httpx
from chromadb.errors import NotFoundError

from efface_stores.connectors.chroma_directory import Address, open_directory
from efface_stores.protocol import StoreError

_PAGE_SIZE = 5000
_HEARTBEAT_TIMEOUT_SECONDS = 5
_REQUEST_TIMEOUT_SECONDS = 120


class ChromaServer:
    def __init__(self, collection: Any, max_batch_size: int) -> None:
        self._collection = collection
        self._page_size = min(_PAGE_SIZE, max_batch_size)
        self.collection_id = str(collection.id)

    def iter_values(self, field: str | None) -> Iterator[Sequence[tuple[str, object]]]:
        """Chroma pages by offset, so a concurrent deletion would make a page skip entries.

        Each page must therefore overlap the previous one, or the scan steps back.
        """
        offset = 0
        previous_ids: set[str] = set()
        while True:
            page = self._collection.get(
                limit=self._page_size, offset=offset, include=["metadatas"] if field else []
            )
            entry_ids = page["ids"]
            if offset and previous_ids.isdisjoint(entry_ids):
                offset = max(0, offset - self._page_size)
                continue
            values = (
                [(metadata or {}).get(field) for metadata in page["metadatas"]]
                if field
                else entry_ids
            )
            yield [pair for pair in zip(entry_ids, values, strict=True) if pair[1] is not None]
            if len(entry_ids) < self._page_size:
                return
            offset, previous_ids = offset + len(entry_ids) - 1, set(entry_ids)

    def is_field_known(self, field: str) -> bool:
        schema = self._collection.schema
        return bool(schema and field in schema.keys) or not self._collection.count()

    def read_entries(self, entry_ids: Sequence[str]) -> Iterator[dict[str, object]]:
        page = self._collection.get(list(entry_ids), include=["documents", "uris", "metadatas"])
        columns = (page[name] for name in ("ids", "documents", "uris", "metadatas"))
        for entry_id, document, uri, metadata in zip(*columns, strict=True):
            yield {"id": entry_id, "document": document, "uri": uri, "metadata": metadata or {}}

    def delete_entries(self, entry_ids: Sequence[str]) -> None:
        for page in batched(entry_ids, self._page_size, strict=False):
            self._collection.delete(list(page))
            if self._collection.get(list(page), include=[])["ids"]:
                raise StoreError("entries are still there after their deletion")


@contextmanager
def open_server(
    url: str, headers: dict[str, str], address: Address, path: Path | None
) -> Iterator[ChromaServer]:
    """Connect to the collection at `address`. If `path` is given, it must hold that collection."""
    try:
        # Chroma's client has no timeout setting, and sends requests from its constructor.
        heartbeat_url = f"{url.rstrip('/')}/api/v2/heartbeat"
        httpx.get(heartbeat_url, headers=headers, timeout=_HEARTBEAT_TIMEOUT_SECONDS)
        client: Any = chromadb.HttpClient(
            url,
            headers=headers,
            settings=chromadb.Settings(anonymized_telemetry=False),
            tenant=address.tenant,
            database=address.database,
        )
        with closing(client):
            client._server._session.timeout = _REQUEST_TIMEOUT_SECONDS
            collection = client.get_collection(address.collection, embedding_function=None)
            server = ChromaServer(collection, client.get_max_batch_size())
            if path:
                with open_directory(path, address) as directory:
                    if directory.collection_id != server.collection_id:
                        raise StoreError(f"{path} is not the directory of the server at `url`")
            yield server
    except StoreError:
        raise
    except NotFoundError:
        raise address.make_missing_error() from None
    except httpx.TransportError:
        raise StoreError("Chroma cannot be reached") from None
    except Exception as error:  # Chroma raises plain exceptions, whose text can quote an id.
        raise StoreError(f"Chroma refused a request: {type(error).__name__}") from None
