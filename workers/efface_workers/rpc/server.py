"""The search service: read-only, for every store directory on this host.

It knows generations and scores, and no record. The caller checks each hit against the registry.
The same server also routes requests to the key service.
"""

import hmac
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from efface_registry.config import keys
from efface_registry.config.settings import Settings
from efface_registry.errors import SetupError
from efface_stores.keyword.inverted_index import KeywordSearch
from efface_stores.protocol import StoreCorrupt
from efface_stores.segments.catalog import CatalogCorrupt
from efface_stores.segments.reader import IndexRebuilding
from efface_stores.vector.embedder import load_embedder
from efface_stores.vector.embedding_cache import VectorSearch
from efface_workers.instances.directory import get_data_directory
from efface_workers.instances.embedding import check_model
from efface_workers.rpc.bounded_http import BoundedHandler, BoundedServer
from efface_workers.rpc.client import Lookup, LookupResult, SearchRequest
from efface_workers.rpc.key_service import KeyService
from efface_workers.runtime.key_source import KEYS_PATH
from efface_workers.runtime.logs import describe_error
from efface_workers.runtime.service_client import derive_access_token

_EVICTION_INTERVAL_SECONDS = 1

log = logging.getLogger("efface.search")


class Searcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._get_embedder = cache(lambda: load_embedder(settings.model, settings.embedder))
        self._get_keyword_reader = cache(
            lambda instance: self._register_reader(KeywordSearch(self._get_directory(instance)))
        )
        self._get_vector_reader = cache(
            lambda instance, dimension: self._register_reader(
                VectorSearch(self._get_directory(instance), dimension)
            )
        )
        self._readers: list[KeywordSearch | VectorSearch] = []

    def _register_reader[T: (KeywordSearch, VectorSearch)](self, reader: T) -> T:
        self._readers.append(reader)
        return reader

    def run_eviction_loop(self) -> None:
        """Evict removed segments from the readers' caches, until the process exits."""
        while True:
            time.sleep(_EVICTION_INTERVAL_SECONDS)
            for reader in self._readers:
                with suppress(OSError):
                    reader.release_removed()

    def _get_directory(self, instance: str) -> Path:
        directory = self._settings.get_store_directory(Path(instance).name)
        if not directory.is_dir():  # An empty ranking would be mistaken for "no match".
            raise SetupError(f"The search service has no directory for {instance}")
        return get_data_directory(directory)

    def run_lookup(self, lookup: Lookup, request: SearchRequest) -> LookupResult:
        if lookup.by == "keyword":
            keyword_reader = self._get_keyword_reader(lookup.instance)
            matches = keyword_reader.match_query(lookup.scopes, request.query or "")
            ranking = matches.rank_hits(request.limit, request.after, request.statistics)
            return LookupResult(ranking, matches.statistics)
        vector_reader = self._get_vector_reader(lookup.instance, request.dimension)
        request.vector = request.vector or self._embed_query(request)  # Once for all lookups.
        return LookupResult(
            vector_reader.search(lookup.scopes, request.vector, request.limit, request.after)
        )

    def _embed_query(self, request: SearchRequest) -> bytes:
        embedder = self._get_embedder()
        check_model(embedder, request.model, request.dimension)
        return embedder.embed([request.query or ""]).tobytes()


def _create_handler_class(
    searcher: Searcher, key_service: KeyService, token: str
) -> type[BoundedHandler]:
    class SearchHandler(BoundedHandler):
        def process_body(self, body: bytes) -> tuple[int, bytes]:
            authorization = self.headers.get(b"authorization", b"")
            if not hmac.compare_digest(authorization, token.encode()):
                return 401, b"The search service has another digest key"
            if self.path == KEYS_PATH:
                return key_service.process_request(body)
            try:
                request = msgspec.msgpack.decode(body, type=SearchRequest)
            except msgspec.DecodeError, UnicodeDecodeError:
                return 400, b"The body is not a search request of this version of Efface"
            try:
                results = [searcher.run_lookup(lookup, request) for lookup in request.lookups]
            except SetupError as error:
                return 409, str(error).encode()
            except IndexRebuilding:
                return 503, b"This scope's index is being converted or rebuilt: retry shortly"
            except StoreCorrupt, CatalogCorrupt:
                return 503, b"This scope's index is damaged: run `efface audit --repair`"
            except Exception as error:
                log.exception("A search failed")
                return 503, f"The search failed: {describe_error(error)}".encode()
            return 200, msgspec.msgpack.encode(results)

    return SearchHandler


def serve_searches(settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve on `settings.search_listen` until SIGTERM. Calls `on_ready` once it is listening."""
    listen = settings.search_listen
    if not listen:
        raise SetupError("The search service needs search_listen: unix:PATH or HOST:PORT")
    searcher = Searcher(settings)
    threading.Thread(target=searcher.run_eviction_loop, daemon=True).start()
    secret = keys.read_digest_secret(settings)
    handler_class = _create_handler_class(
        searcher, KeyService(settings, secret), derive_access_token(secret)
    )
    address: str | tuple[str, int]
    if listen.startswith("unix:"):
        address = listen.removeprefix("unix:")
        Path(address).unlink(missing_ok=True)
    else:
        host, _, port = listen.rpartition(":")
        address = host, int(port)
    with BoundedServer(address, handler_class) as server:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        on_ready()
        server.serve_forever()
