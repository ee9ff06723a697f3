"""Connected stores: tracking the application's entries, and confirming their purges."""

import uuid
from collections.abc import Iterable, Iterator
from itertools import batched
from numbers import Integral

from efface.client.erasures import ErasureOperations, check_id
from efface.client.memories import MemoryOperations, Source
from efface_registry.errors import EffaceError, InvalidInput, MemoryNotFound
from efface_registry.identifiers import check_key
from efface_registry.models import Receipt
from efface_registry.repositories import erasures, instances, receipts, retention
from efface_registry.repositories.writes import write_records
from efface_workers.instances.store_config import get_reference_scope

type Reference = str | int | uuid.UUID

_CHUNK_SIZE = 128
_MAX_REMOVED = 10**9


class ConnectorOperations(MemoryOperations, ErasureOperations):
    def track(
        self,
        store: str,
        refs: Iterable[Reference],
        *,
        subjects: Iterable[str] = (),
        sources: Iterable[Source] = (),
        ticket: int | None = None,
    ) -> None:
        """Record whom the entries `refs` of the connected `store` are about, before writing them.

        A forget of one of `subjects`, or of a record in `sources`, then purges those entries.
        Tracking a reference again adds to both. `ticket` is as for `write`. Raises MemoryForgotten
        if a subject or source is forgotten, and InvalidInput if `store` is not connected by
        reference.
        """
        scope, keys = self._get_reference_scope(store), _convert_references(refs)
        subjects, sources = _materialise(subjects), _materialise(sources)
        if not subjects and not sources:
            raise InvalidInput("Name subjects or sources, or no forget would reach these")
        for chunk in batched(keys, _CHUNK_SIZE, strict=False):
            writes = [
                self._write_builder.build_write(
                    *(scope, key, None),
                    subjects=subjects,
                    sources=sources,
                    ttl=None,
                    ticket=ticket,
                    kind="reference",
                )
                for key in chunk
            ]
            for outcome in write_records(self._database, self._digests.tenant, writes, set()):
                if isinstance(outcome, EffaceError):
                    raise outcome
        self._sync_journal()

    def untrack(self, store: str, refs: Iterable[Reference]) -> int:
        """Stop tracking the entries `refs`, which the application has removed from `store`.

        Returns how many were tracked. Raises InvalidInput if `store` is not connected by reference.
        """
        scope = self._get_reference_scope(store)
        digests = [
            self._digests.get_reference_address(scope, key).key for key in _convert_references(refs)
        ]
        untracked_count = sum(
            retention.untrack_references(self._database, self._digests.tenant, list(chunk))
            for chunk in batched(digests, _CHUNK_SIZE, strict=False)
        )
        self._sync_journal()
        return untracked_count

    def confirm(self, store: str, id: str, *, removed: int = 0) -> Receipt:
        """Declare that the connected `store` has purged the request `id`. Returns its receipt.

        This is the deferred ack of a webhook's processor, or of a manual purge. `removed` is the
        number of entries removed. The receipt and the certificate say `confirmed`, because Efface
        did not verify it. Raises MemoryNotFound if this tenant has no such request.
        """
        if type(removed) is not int or not 0 <= removed <= _MAX_REMOVED:
            raise InvalidInput("removed must be a count of entries")
        position = erasures.confirm_purge(
            self._database,
            self._digests.tenant,
            check_key(store, "store"),
            check_id(id),
            removed,
            self.actor,
        )
        if position is None:
            raise MemoryNotFound("This tenant has no request with that id")
        self._sync_journal()
        [receipt] = receipts.fetch_receipts(self._database, [(position, False)])
        return receipt

    def _get_reference_scope(self, store: str) -> str:
        check_key(store, "store")
        if instances.list_connected_stores(self._database, self._digests.tenant).get(store) is None:
            raise InvalidInput(
                'store is not a connected store of this tenant with by = "reference"'
            )
        return get_reference_scope(store)


def _materialise[T](items: Iterable[T]) -> Iterable[T]:
    return list(items) if isinstance(items, Iterator) else items


def _convert_references(refs: Iterable[Reference]) -> list[str]:
    if isinstance(refs, str | bytes) or not isinstance(refs, Iterable):
        raise InvalidInput("refs must be a list")
    return list(dict.fromkeys(map(_convert_reference, refs)))


def _convert_reference(reference: object) -> str:
    # NumPy's integers, which FAISS's ids often are, count as Integral.
    if isinstance(reference, uuid.UUID | Integral) and not isinstance(reference, bool):
        return str(reference)
    return check_key(reference, "an item of refs")
