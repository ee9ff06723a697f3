"""Search: the stores rank generations, and the registry returns only the live ones that match."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

from efface.client.filters import Predicate, compile_filter
from efface.client.session import ClientBase
from efface_registry.digests import get_scope_number
from efface_registry.encryption import Contents
from efface_registry.errors import InvalidInput, SetupError, Unavailable
from efface_registry.identifiers import check_text
from efface_registry.models import Hit
from efface_registry.repositories import records
from efface_registry.repositories.search import RoutedScopes, RoutesChanged
from efface_registry.values import check_count
from efface_workers.rpc.client import Method, Ranking
from efface_workers.rpc.ranker import Query, Ranker

type Mode = Literal["hybrid", "keyword", "vector"]

MAX_LIMIT = 10_000
MAX_SCOPES = 10_000
MAX_QUERY_BYTES = 64 * 1024
_FUSION_DEPTH = 50
"""A hybrid search fuses at least this many hits from each ranking."""
_FUSION_DAMPING = 60
_MIN_FILTERED_PAGE_SIZE = 200
_MAX_CACHED_VERDICTS = 100_000


class SearchOperations(ClientBase):
    def search(
        self,
        scope: str | Sequence[str],
        query: str | None = None,
        *,
        vector: Sequence[float] | None = None,
        mode: Mode = "hybrid",
        limit: int = 10,
        filter: Mapping[str, Any] | None = None,
    ) -> list[Hit]:
        """Return the `limit` live records of `scope` that best match `query`, best first.

        `scope` is one scope, or a list of up to 10,000 that are ranked as one. `mode` is keyword,
        vector, or hybrid for both. `vector` replaces the embedding of `query`. `filter` maps
        members of the value to what they must equal, or to conditions with `$eq`, `$ne`, `$gt`,
        `$gte`, `$lt` and `$lte`, and applies before `limit`. A write is found once it is indexed:
        see `sync`. Raises Unavailable if the search service cannot be reached.
        """
        check_count(limit, "limit", 1, MAX_LIMIT)
        scopes, predicate = self._resolve_scopes(scope), compile_filter(filter)
        return self._rank_records(scopes, self._parse_query(query, vector, mode), limit, predicate)

    def _resolve_scopes(self, scope: object) -> set[str]:
        if isinstance(scope, str | bytes | Mapping) or not isinstance(scope, Iterable):
            return {self._resolver.resolve_scope(scope)}
        if not 0 < len(scopes := list(islice(scope, MAX_SCOPES + 1))) <= MAX_SCOPES:
            raise InvalidInput(f"scope must be one scope, or a list of 1 to {MAX_SCOPES:,}")
        return set(map(self._resolver.resolve_scope, scopes))

    def _parse_query(self, text: str | None, vector: object, mode: str) -> Query:
        encoded_vector = self.session.encode_vector(vector)
        if text is not None and not check_text(text, "query", MAX_QUERY_BYTES).strip():
            text = None
        if mode not in ("hybrid", "keyword", "vector"):
            raise InvalidInput("mode must be hybrid, keyword or vector")
        if text is None and (vector is None or mode == "keyword"):
            raise InvalidInput("query is blank")
        methods: list[Method] = [] if mode == "vector" or text is None else ["keyword"]
        return Query(text, encoded_vector, methods if mode == "keyword" else [*methods, "vector"])

    def _rank_records(
        self, scopes: set[str], query: Query, limit: int, predicate: Predicate | None
    ) -> list[Hit]:
        """Search the resolved `scopes`, and repeat that if it used an outdated route."""
        numbers = [get_scope_number(self._digests.digest_scope(scope)) for scope in scopes]
        routes = self.session.routes.get_routes()
        while True:
            try:
                ranker = Ranker(self.session.searches, routes, numbers, query)
                return self._collect_hits(ranker, scopes, limit, predicate)
            except RoutesChanged:
                routes = self.session.routes.refresh_routes()
            except Unavailable, SetupError:
                failed_routes, routes = routes, self.session.routes.refresh_routes()
                if routes == failed_routes:
                    raise

    def _collect_hits(
        self, ranker: Ranker, scopes: set[str], limit: int, predicate: Predicate | None
    ) -> list[Hit]:
        depth = limit if len(ranker.query.methods) == 1 else max(limit, _FUSION_DEPTH)
        page_size = max(depth, _MIN_FILTERED_PAGE_SIZE) if predicate else depth
        first_pages = ranker.fetch_first_pages(page_size)
        if predicate is None:
            hits = self._build_hits(ranker.scopes, scopes, list(first_pages.values()), limit)
            # Stores still rank what has expired or been forgotten, until they have purged it.
            if len(hits) == limit or max(map(len, first_pages.values())) < ranker.first_page_size:
                return hits
        verdicts: dict[int, bool] = {}
        streams = [
            self._iter_matches(ranker.iter_pages(method, page), scopes, predicate, depth, verdicts)
            for method, page in first_pages.items()
        ]
        rankings: list[Ranking] = [[] for _ in streams]
        while True:
            for ranking, stream in zip(rankings, streams, strict=True):
                ranking += islice(stream, depth - len(ranking))
            # The values are read again, since a forget may have committed during the scan.
            hits = self._build_hits(ranker.scopes, scopes, rankings, limit)
            if len(hits) == limit or all(len(ranking) < depth for ranking in rankings):
                return hits
            depth += limit

    def _iter_matches(
        self,
        pages: Iterator[Ranking],
        scopes: set[str],
        predicate: Predicate | None,
        expected_count: int,
        verdicts: dict[int, bool],
    ) -> Iterator[tuple[int, float]]:
        """Yield the candidates in `pages` that are live, in `scopes`, and satisfy `predicate`.

        `verdicts` caches the result for each generation, so that two rankings decrypt it once.
        """
        batch_size = expected_count
        for candidates in map(iter, pages):
            while batch := list(islice(candidates, batch_size)):
                if len(verdicts) > _MAX_CACHED_VERDICTS:
                    verdicts.clear()
                unchecked = [generation for generation, _ in batch if generation not in verdicts]
                verdicts.update(dict.fromkeys(unchecked, False))
                for record in records.iter_candidates(
                    self._database, self._digests.tenant, unchecked
                ):
                    verdicts[record.generation] = record.scope in scopes and (
                        predicate is None or predicate(record.decode_value())
                    )
                yield from [candidate for candidate in batch if verdicts[candidate[0]]]
                batch_size *= 2

    def _build_hits(
        self, routed_scopes: RoutedScopes, scopes: set[str], rankings: list[Ranking], limit: int
    ) -> list[Hit]:
        scores = dict(rankings[0]) if len(rankings) == 1 else _fuse_rankings(rankings)
        return [
            Hit(hit.key, hit.decode_value(), scores[hit.generation], hit.generation, hit.scope)
            for hit in self._fetch_hits(routed_scopes, list(scores), min(limit, len(scores)))
            if hit.scope in scopes
        ]

    def _fetch_hits(
        self, scopes: RoutedScopes, generations: list[int], limit: int
    ) -> list[Contents]:
        return records.fetch_hits(self._database, self._digests.tenant, scopes, generations, limit)


def _fuse_rankings(rankings: list[Ranking]) -> dict[int, float]:
    scores: defaultdict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, (generation, _) in enumerate(ranking, _FUSION_DAMPING + 1):
            scores[generation] += 1 / rank
    return dict(sorted(scores.items(), key=lambda item: item[1], reverse=True))
