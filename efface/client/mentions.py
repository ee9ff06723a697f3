"""Finding the records that name a person without being marked as about them."""

from collections.abc import Sequence
from dataclasses import astuple
from itertools import islice

from efface.client.erasures import ErasureOperations
from efface.mentions.results import Mentions
from efface_registry.values import check_count

MAX_MENTION_ITEMS = 100_000


class MentionOperations(ErasureOperations):
    def find_mentions(
        self,
        subject: str,
        terms: Sequence[str] = (),
        *,
        limit: int = 100,
        id_type: str | None = None,
    ) -> Mentions:
        """Scan this tenant's values, keys and scope names for the ids of `subject`, and `terms`.

        Returns the counts of what `include_mentions` would add to a forget, and the first `limit`
        records. Matches are whole words, and a term ignores case and accents. Nothing is changed or
        stored. Raises InvalidInput for more than 100 terms or 100,000 mentions.
        `id_type` is as for `forget_subject`.
        """
        check_count(limit, "limit", maximum=MAX_MENTION_ITEMS)
        scan = self._scan_mentions([self._resolve_subject_target(subject, id_type)], terms)
        items = list(islice(scan.iter_mentions(), limit))
        return Mentions(*astuple(scan.count_mentions()), items=items)  # type: ignore[misc]
