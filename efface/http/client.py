"""The client through which one HTTP call acts. Each call has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

from efface.client import Client
from efface.http.quotas import MAX_JSON_VALUES, count_json_values
from efface_registry.encryption import Contents
from efface_registry.errors import InvalidInput
from efface_registry.models import Receipt
from efface_registry.repositories import holds, records
from efface_registry.repositories.batches import Submission
from efface_registry.repositories.idempotency import Claim, ExactlyOnceDatabase
from efface_registry.repositories.search import RoutedScopes


class CallClient(Client):
    _claim: Claim | None = None
    _max_hit_bytes: int | None = None

    def limit_hits(self, max_bytes: int) -> None:
        """Make later searches raise HitsTooLarge past `max_bytes`."""
        self._max_hit_bytes = max_bytes

    @override
    def _fetch_hits(
        self, scopes: RoutedScopes, generations: list[int], limit: int
    ) -> list[Contents]:
        hits = records.fetch_hits(
            self._database,
            self._digests.tenant,
            scopes,
            generations,
            limit,
            self._max_hit_bytes,
        )
        if count_json_values(",".join(hit.value_json for hit in hits).encode()) > MAX_JSON_VALUES:
            raise InvalidInput(
                f"The hits have more than {MAX_JSON_VALUES:,} JSON values: lower limit"
            )
        return hits

    def release_at_position(self, position: int) -> Receipt | None:
        """As `release`, for the hold at the ledger `position`. It does not wait."""
        self.session.require_registered_stores()
        released = holds.release_at_position(
            self._database, self._digests.tenant, position, self.actor
        )
        if released is None:
            raise InvalidInput("There is no such hold. It may have been released already")
        return self._wait_for_opened_request(released, "fenced", 0)

    @contextmanager
    def run_exactly_once(self, claim: Claim) -> Iterator[None]:
        """Within the block, do nothing that an earlier attempt of `claim` has committed."""
        self._database, self._claim = ExactlyOnceDatabase(self.session.database, claim), claim
        try:
            yield
        finally:
            self._database, self._claim = self.session.database, None

    @override
    def _make_submission(self, *arguments: Any, **options: Any) -> Submission:
        submission = super()._make_submission(*arguments, **options)
        if self._claim:  # Every attempt must give the batch the same id.
            submission.id = str(self._claim.call_id)
        return submission
