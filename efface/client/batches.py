"""Batches of forgets. An accepted batch finishes even if its caller exits."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from itertools import batched
from typing import Any

import psycopg

from efface.batch_results import make_file_rows
from efface.client.batch_handle import Batch as Batch
from efface.client.clocks import check_limit
from efface.client.counting import ConnectedView, find_targets_with_entries, open_view
from efface.client.erasures import ErasureOperations, check_id
from efface.client.session import DEFAULT_TIMEOUT, check_timeout
from efface.client.waiting import check_stage
from efface.mentions.results import MentionCounts
from efface.request_files import BadRow, Duplicate, LeftOut, Request, RequestFile, Subject
from efface_registry.actors import get_os_actor
from efface_registry.deadlines import Clock, start_clock
from efface_registry.errors import InvalidInput, MemoryNotFound
from efface_registry.grace_periods import GracePeriod, check_grace_period
from efface_registry.models import BatchSource, BatchSummary, Count, Stage
from efface_registry.repositories import activity, batch_control, batches
from efface_registry.repositories.batches import Item, Submission

_MAX_PREVIEW_PROBES = 64
_PREVIEW_CHUNK_SIZE = 500


@dataclass(frozen=True, slots=True)
class BatchPreview:
    people: int
    keys: int
    records: int
    """The number of distinct records to hide. The next four counts are overlapping subsets."""
    derived: int
    replicas: int
    shared: int
    """About more than one person."""
    held: int
    matched_nothing: list[int]
    """Row numbers, as are `already_forgotten` and `on_hold`. A row with entries in a connected
    store is not listed. Stores other than SQL ones count only sets, so in a large file, some
    rows without entries may be missing too."""
    already_forgotten: list[int]
    on_hold: list[int]
    connected: dict[str, Count]
    """The entries to remove from each connected store."""
    covered: list[int]
    """Rows of a file that would not run, since an earlier request covers them."""
    covered_with_data: list[int]
    """The `covered` rows whose subjects have data that was written since."""
    mentions: MentionCounts | None = None
    """With `count_mentions`: what `include_mentions` would add."""

    @property
    def erasable(self) -> int:
        """The number of `records` that no hold keeps, which the batch erases at once."""
        return self.records - self.held


class BatchOperations(ErasureOperations):
    def forget_subjects(
        self,
        ids: Iterable[str],
        *,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
        include_mentions: bool = False,
        grace_period: GracePeriod | None = None,
        id_type: str | None = None,
    ) -> Batch:
        """Forget each subject in `ids`, and return the batch once it has reached `wait`.

        Every id is validated before any is forgotten. `wait`, `timeout`, `case`, `received` and
        `law` are as for `forget`. Raises CascadeIncomplete after `timeout` seconds.
        `include_mentions` also erases the records that hold one of the ids, found in one scan.

        `grace_period` is a timedelta, seconds, or text such as `7d`. With it, or with the setting
        `require_approval`, the batch is returned at once, and nothing is touched until it starts.
        Raises InvalidInput if `grace_period` ends past the legal deadline.

        `id_type` is the type of the `ids` that are not e-mail addresses, as for `forget_subject`.
        """
        stage, seconds = check_stage(wait), check_timeout(timeout)
        items = self._convert_ids(ids, start_clock(received, law), id_type)
        batch = self._stage_batch(
            self._make_submission("list", case, items, grace_period), items, include_mentions
        )
        if not batch._is_deferred:
            batch.wait(stage, timeout=seconds)
        return batch

    def submit_batch(
        self,
        file: RequestFile,
        *,
        case: str | None = None,
        repeat: bool = False,
        include_mentions: bool = False,
        grace_period: GracePeriod | None = None,
        id_type: str | None = None,
    ) -> Batch:
        """Accept the requests of `file`, a result of `read_requests`, and return the batch.

        This does not wait. The workers start within seconds, and `Batch.wait` starts immediately.
        `case` is a reference for the ledger. A row that an earlier request covers is run again only
        with `repeat`. `include_mentions`, `grace_period` and `id_type` are as for
        `forget_subjects`. Raises InvalidInput if `file` has no request.
        """
        row_types = {"duplicates": Duplicate, "left_out": LeftOut, "errors": BadRow}
        counts = {
            name: sum(type(row) is row_type for row in file.rows)
            for name, row_type in row_types.items()
        }
        if not (items := self._convert_requests(file.requests, id_type)):
            raise InvalidInput("The file has no row that asks for an erasure")
        batch = self._make_submission(
            "file", case, items, grace_period, skips_covered=not repeat, **counts
        )
        batch.file_rows = make_file_rows(file)
        if not repeat and self.session.settings.stores:
            self._find_covered_rows(items)
        return self._stage_batch(batch, items, include_mentions)

    def enqueue_forget(
        self,
        connection: psycopg.Connection[Any],
        ids: Iterable[str],
        *,
        idempotency_key: str | None = None,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
        grace_period: GracePeriod | None = None,
        id_type: str | None = None,
    ) -> str:
        """Queue a forget of the subjects `ids` in the current transaction of `connection`.

        Returns the id for `batch`. The workers start when that transaction commits. A repeated call
        with the same `idempotency_key` returns the same id. `case`, `received` and `law` are as for
        `forget`, and `grace_period` and `id_type` as for `forget_subjects`.
        """
        if not isinstance(connection, psycopg.Connection):
            raise InvalidInput("connection must be a psycopg.Connection")
        items = self._convert_ids(ids, start_clock(received, law), id_type)
        batch = self._make_submission(
            "transaction", case, items, grace_period, idempotency_key=idempotency_key
        )
        return batches.stage_in_transaction(
            self._database, connection, batch, items, self._is_tenant_named
        )

    def digest(self, subject: str, *, id_type: str | None = None) -> str:
        """Return a permanent token by which a job can name `subject` without its id."""
        return batches.sign_digest(
            self._digests, self._resolve_subject_target(subject, id_type).digest
        )

    def preview_batch(
        self,
        requests: RequestFile | Iterable[str],
        *,
        repeat: bool = False,
        on_progress: Callable[[int], None] | None = None,
        count_mentions: bool = False,
        id_type: str | None = None,
    ) -> BatchPreview:
        """Return what a file's `requests`, or a list of subject ids, would erase.

        Nothing is erased. `repeat` and `id_type` are as for `submit_batch`. `on_progress` is called
        with the number of requests examined so far. `count_mentions` scans the tenant once for
        their ids.
        """
        if isinstance(requests, RequestFile):
            items = self._convert_requests(requests.requests, id_type)
        else:
            items = self._convert_ids(requests, None, id_type)
        self._require_known_tenant()
        is_filtered = isinstance(requests, RequestFile) and not repeat
        covered = self._find_covered_rows(items) if is_filtered else {}
        runnable = [item for item in items if item.row not in covered]
        with open_view(self, runnable) as view:
            preview = self._preview_items(items, covered, view, on_progress)
        if count_mentions:
            return replace(preview, mentions=self._scan_mentions(runnable).count_mentions())
        return preview

    def _preview_items(
        self,
        items: list[Item],
        covered: dict[int, bool],
        view: ConnectedView,
        on_progress: Callable[[int], None] | None,
    ) -> BatchPreview:
        emitted, held_people = view.get_emitted_digests(), view.find_held_people()
        key_count = sum(item.parent is not None for item in items)
        generations = [array("q") for _ in range(5)]
        unmatched, forgotten, on_hold = [], [], []
        for chunk_index, chunk in enumerate(batched(items, _PREVIEW_CHUNK_SIZE, strict=False)):
            for item, preview in zip(
                chunk, batches.preview_items(self._database, chunk, emitted), strict=True
            ):
                if preview.forgotten:
                    forgotten.append(item.row)
                if item.row in covered:
                    continue
                if not preview.forgotten and not preview.matched:
                    unmatched.append(item)
                if preview.on_hold or item.digest in held_people:
                    on_hold.append(item.row)
                groups = (
                    preview.records,
                    preview.direct,
                    preview.replicas,
                    preview.shared,
                    preview.held,
                )
                for collected, group in zip(generations, groups, strict=True):
                    collected.extend(group or ())
            if on_progress:
                on_progress(chunk_index * _PREVIEW_CHUNK_SIZE + len(chunk))
        records, direct, replicas, shared, held = map(_count_distinct, generations)
        counts = view.count_entries()
        if any(count.entries or count.tables for count in counts.values()):
            unmatched = [item for item in unmatched if item.digest not in view.found_keys]
            matches = find_targets_with_entries(self, unmatched, _MAX_PREVIEW_PROBES)
            matched_rows = {item.row for item in matches}
            unmatched = [item for item in unmatched if item.row not in matched_rows]
        return BatchPreview(
            *(len(items) - key_count, key_count, records, records - direct - replicas, replicas),
            *(shared, held, [item.row for item in unmatched], forgotten, on_hold),
            counts,
            list(covered),
            [row for row, has_data in covered.items() if has_data],
        )

    def _find_covered_rows(self, items: list[Item]) -> dict[int, bool]:
        """Return each row that an earlier request covers, and whether it has data again.

        Sets `has_data` on the items that have entries in a connected store.
        """
        covered, erased_items = {}, []
        for chunk in batched(items, _PREVIEW_CHUNK_SIZE, strict=False):
            for item, is_erased, has_records in batches.find_covered_items(self._database, chunk):
                covered[item.row] = has_records
                if is_erased:
                    erased_items.append(item)
        for item in find_targets_with_entries(self, erased_items):
            item.has_data = covered[item.row] = True
        return covered

    def batch(self, id: str) -> Batch:
        """Return the batch `id`. Raises MemoryNotFound if this tenant has no such batch."""
        if (batch := self._find_batch(id)) is None:
            raise MemoryNotFound("This tenant has no batch with that id")
        return batch

    def _find_batch(self, batch_id: str) -> Batch | None:
        handle = batches.find_batch(self._database, self._digests.tenant, check_id(batch_id))
        return Batch(handle.id, self.session, handle.number, handle.size) if handle else None

    def batches(self, limit: int = 20) -> list[BatchSummary]:
        """Return the summaries of this tenant's latest `limit` batches, newest first."""
        return activity.find_batches(
            self._database, self._digests.tenant, None, check_limit(limit)
        ).items

    def _make_submission(
        self,
        source: BatchSource,
        case: str | None,
        items: list[Item],
        grace_period: GracePeriod | None,
        **attributes: Any,
    ) -> Submission:
        self.session.require_registered_stores()
        return batches.make_submission(
            self._digests,
            source,
            case,
            actor=self.actor,
            default_actor=get_os_actor(),
            grace_seconds=check_grace_period(grace_period, (item.due for item in items)),
            needs_approval=bool(self.session.settings.require_approval),
            **attributes,
        )

    def _stage_batch(
        self,
        batch: Submission,
        items: list[Item],
        include_mentions: bool = False,
        terms: object = (),
    ) -> Batch:
        if not isinstance(include_mentions, bool):
            raise InvalidInput("include_mentions must be True or False")
        if include_mentions:
            self._scan_mentions(items, terms).stage_mentions(batch.id, self.actor)
            batch.includes_mentions = True
        number = batches.stage_batch(self._database, batch, items, self._is_tenant_named)
        self._sync_journal()
        is_deferred = bool(batch.grace_seconds) or batch_control.is_batch_waiting(
            self._database, number
        )
        return Batch(batch.id, self.session, number, len(items), is_deferred)

    def _convert_ids(
        self, ids: Iterable[str], clock: Clock | None, id_type: str | None
    ) -> list[Item]:
        if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
            raise InvalidInput("ids must be a list")
        ids, resolver = list(ids), self._resolver.with_named_type(id_type)
        items = [
            batches.make_subject_item(resolver, row, subject, f"id {row}", id_type).set_clock(clock)
            for row, subject in enumerate(ids, 1)
        ]
        if not items:
            raise InvalidInput("ids is empty")
        self._resolver.link_legacy_digests(ids)
        return items

    def _convert_requests(self, requests: Iterable[Request], id_type: str | None) -> list[Item]:
        items, resolver = [], self._resolver.with_named_type(id_type)
        for request in requests:
            if isinstance(target := request.target, Subject):
                field = f"The id in row {request.row}"
                item = batches.make_subject_item(resolver, request.row, target.id, field, id_type)
            else:
                item = batches.make_key_item(self._resolver, request.row, target.scope, target.key)
            if request.received and request.due:
                item.set_clock(Clock(request.received, request.law, request.extended, request.due))
            items.append(item)
        self._resolver.link_legacy_digests(item.name for item in items if item.name)
        return items


def _count_distinct(numbers: array[int]) -> int:
    """Count by sorting `numbers` in place: a set would take ten times the memory."""
    import numpy

    sorted_numbers = numpy.frombuffer(numbers, numpy.int64)
    sorted_numbers.sort()
    return int(numpy.count_nonzero(sorted_numbers[1:] != sorted_numbers[:-1])) + bool(numbers)
