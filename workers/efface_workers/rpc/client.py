"""The search service's client. Queries never pass through the broker."""

import http.client
from typing import Literal

import msgspec

from efface_registry.errors import SetupError, Unavailable
from efface_stores.keyword.statistics import TermStatistics
from efface_workers.runtime.service_client import ServiceClient

type Method = Literal["keyword", "vector"]
type Ranking = list[tuple[int, float]]
"""Generations and their scores, best first."""


class Lookup(msgspec.Struct):
    instance: str
    by: Method
    scopes: list[int]


class SearchRequest(msgspec.Struct):
    lookups: list[Lookup]
    limit: int
    """The size of each ranking. With 0, a keyword lookup returns only its statistics."""
    query: str | None
    vector: bytes | None
    dimension: int
    model: str | None
    after: tuple[int, float] | None = None
    """The last hit of the previous page."""
    statistics: TermStatistics | None = None
    """What a keyword lookup scores with, instead of the statistics of its own scopes."""


class LookupResult(msgspec.Struct, array_like=True):
    ranking: Ranking
    statistics: TermStatistics | None = None
    """For a keyword lookup, those of its own scopes."""


_decode_results = msgspec.msgpack.Decoder(list[LookupResult]).decode


class SearchClient(ServiceClient):
    def send_search_request(self, url: str | None, request: SearchRequest) -> list[LookupResult]:
        """Send `request` to the service at `url`, and return a result for each of its lookups.

        Raises Unavailable if the service fails or is unreachable, and SetupError if it refuses.
        """
        names = " and ".join(lookup.instance for lookup in request.lookups)
        if url is None:
            raise SetupError(f"{names} cannot be searched: set search_listen for its worker")
        try:
            status, body = self.post_request(url, "/search", msgspec.msgpack.encode(request))
        except (OSError, http.client.HTTPException) as error:
            cause = type(error).__name__
            raise Unavailable(f"The search service of {names} does not answer: {cause}") from None
        if status != 200:
            raise (Unavailable if status >= 500 else SetupError)(body.decode(errors="replace"))
        return _decode_results(body)
