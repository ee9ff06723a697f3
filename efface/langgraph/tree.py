"""Scopes as a tree of namespaces, so that a prefix is found without listing the whole tenant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from efface.client.filters import Predicate
from efface.client.memories import MemoryOperations
from efface.client.searching import MAX_SCOPES, SearchOperations
from efface.langgraph.items import StoredItem, is_indexed_item
from efface.langgraph.namespaces import Namespace, parse_namespace, scope_of
from efface_registry.digests import Digest
from efface_registry.errors import InvalidInput
from efface_registry.models import Record
from efface_registry.repositories import records, retention
from efface_registry.repositories.writes import Write

_PAGE_SIZE = 200


class NamespaceTree(MemoryOperations, SearchOperations):
    def _prepare_row(self, row: Mapping[str, Any]) -> Write:
        write = super()._prepare_row(row)
        namespace = parse_namespace(write.scope) or ()
        write.request.lineage_digests += [
            self._digest_prefix(namespace[:end]) for end in range(1, len(namespace))
        ]
        return write

    def _digest_prefix(self, prefix: Namespace) -> Digest:
        """Return the lineage digest of all items under `prefix`.

        It is the digest of a blank key, which is invalid input, so no forget can fence it.
        """
        return self._digests.digest_key(scope_of(prefix), "")

    def list_namespaces(self, prefix: Namespace) -> list[Namespace]:
        """Return the sorted namespaces that start with `prefix` and contain a live record."""
        if prefix:
            scopes = records.find_scope_names(self._database, self._digest_prefix(prefix))
            scopes += [record.scope for record in self._fetch_page([scope_of(prefix)], None, 1)]
        else:
            scopes = list(self.scopes())
        # A record derived from an item inherits its lineage digests, even in another scope.
        namespaces = filter(None, map(parse_namespace, scopes))
        return sorted({namespace for namespace in namespaces if namespace[: len(prefix)] == prefix})

    def rank_items(
        self, scopes: Sequence[str], query: str, predicate: Predicate | None, limit: int
    ) -> list[StoredItem]:
        """Return the `limit` indexed items nearest to `query` whose value satisfies `predicate`."""
        if len(scopes) > MAX_SCOPES:
            raise InvalidInput(f"A query can span {MAX_SCOPES:,} namespaces: give a longer prefix")
        self.sync(scopes=scopes)
        hits = self._rank_records(
            set(scopes),
            self._parse_query(query, None, "vector"),
            limit,
            lambda document: (
                is_indexed_item(document) and (predicate is None or predicate(document["value"]))
            ),
        )
        return list(filter(None, map(StoredItem.from_record, hits)))

    def iter_newest(self, scopes: Sequence[str], expected_count: int) -> Iterator[Record]:
        """Yield the live records of `scopes`, newest first. `expected_count` sizes page one."""
        page = self._fetch_page(scopes, None, size := min(expected_count, _PAGE_SIZE))
        yield from page
        while len(page) == size:
            page = self._fetch_page(scopes, page[-1].generation, size := _PAGE_SIZE)
            yield from page

    def _fetch_page(self, scopes: Sequence[str], before: int | None, size: int) -> list[Record]:
        numbers = self._get_scope_numbers(scopes)
        return records.fetch_newest_records(
            self._database, self._digests.tenant, numbers, before, size
        )

    def extend_ttls(self, seconds: Mapping[int, float]) -> None:
        """Set each live generation in `seconds` to expire that many seconds from now."""
        retention.extend_ttls(self._database, self._digests.tenant, seconds)
