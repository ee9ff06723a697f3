"""One ranking of scopes that may be on several instances and hosts, a page at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from efface_registry.repositories.search import Route, RoutedScopes
from efface_stores.keyword.statistics import TermStatistics, merge_statistics
from efface_workers.instances.store_names import EMBEDDING_CACHE, INVERTED_INDEX
from efface_workers.rpc.client import (
    Lookup,
    LookupResult,
    Method,
    Ranking,
    SearchClient,
    SearchRequest,
)

MAX_PAGE_SIZE = 20_000
_PAGE_GROWTH = 10
_STORES = {"keyword": INVERTED_INDEX, "vector": EMBEDDING_CACHE}


class Query(NamedTuple):
    text: str | None
    vector: bytes | None
    methods: list[Method]


class Ranker:
    """The rankings of one search. Raises Unavailable if a scope's slot has no owner.

    Every instance and page scores keywords with the same statistics, which are those of all the
    scopes at the first page. So pages neither overlap nor leave gaps while the index is written.
    """

    def __init__(
        self, client: SearchClient, routes: list[Route], scope_numbers: list[int], query: Query
    ) -> None:
        self._client = client
        methods_by_store = {_STORES[method]: method for method in query.methods}
        self.scopes = RoutedScopes(routes, methods_by_store, scope_numbers)
        self.query = query
        self._lookups = [
            (route.url, Lookup(route.instance, methods_by_store[route.store], owned_numbers))
            for route, owned_numbers in self.scopes.groups
        ]
        self._statistics: TermStatistics | None = None
        self.first_page_size = 0

    def fetch_first_pages(self, page_size: int) -> dict[Method, Ranking]:
        """Return each method's best `page_size` generations, or MAX_PAGE_SIZE if that is fewer."""
        if sum(lookup.by == "keyword" for _, lookup in self._lookups) > 1:
            results = self._send_lookups(["keyword"], 0)["keyword"]
            self._statistics = merge_statistics(
                [result.statistics for result in results if result.statistics]
            )
        page_size = self.first_page_size = min(page_size, MAX_PAGE_SIZE)
        results_by_method = self._send_lookups(self.query.methods, page_size)
        if self._statistics is None and "keyword" in results_by_method:
            self._statistics = results_by_method["keyword"][0].statistics
        return {
            method: _merge_rankings(results, page_size)
            for method, results in results_by_method.items()
        }

    def iter_pages(self, method: Method, first_page: Ranking) -> Iterator[Ranking]:
        """Yield `first_page`, and then ever larger pages until `method`'s ranking is exhausted."""
        page, page_size = first_page, self.first_page_size
        yield page
        while len(page) == page_size:
            page_size = min(page_size * _PAGE_GROWTH, MAX_PAGE_SIZE)
            results = self._send_lookups([method], page_size, after=page[-1])[method]
            yield (page := _merge_rankings(results, page_size))

    def _send_lookups(
        self, methods: Sequence[Method], limit: int, after: tuple[int, float] | None = None
    ) -> dict[Method, list[LookupResult]]:
        """Send one request to each search service that has an instance for `methods`."""
        lookups_by_url = defaultdict[str | None, list[Lookup]](list)
        for url, lookup in self._lookups:
            if lookup.by in methods:
                lookups_by_url[url].append(lookup)
        results: dict[Method, list[LookupResult]] = {method: [] for method in methods}
        (text, vector, _), (route, _) = self.query, self.scopes.groups[0]
        for url, lookups in lookups_by_url.items():
            request = SearchRequest(
                lookups, limit, text, vector, route.dimension, route.model, after, self._statistics
            )
            response = self._client.send_search_request(url, request)
            for lookup, result in zip(lookups, response, strict=True):
                results[lookup.by].append(result)
        return results


def _merge_rankings(results: list[LookupResult], limit: int) -> Ranking:
    if len(results) == 1:
        return results[0].ranking
    hits = (hit for result in results for hit in result.ranking)
    return sorted(hits, key=itemgetter(1, 0), reverse=True)[:limit]
