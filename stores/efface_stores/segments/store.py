"""The single writer of an index.

An add appends segments to the data file, and commits them to the catalog. A purge commits only
marks. A scrub overwrites the marked rows, and every removed segment, with zeros. The number of
fsyncs does not depend on the number of scopes: two for an add, one for a purge, two for a scrub.
"""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from efface_stores.protocol import Entry, StoreCorrupt, StoreError
from efface_stores.segments.catalog import Catalog, IndexState
from efface_stores.segments.files import DataFiles, Extent, sync_path
from efface_stores.segments.recovery import recover_directory, remove_unlisted_files
from efface_stores.segments.segment import (
    Segment,
    SegmentFormat,
    decode_bitmap,
    encode_bitmap,
    read_segment,
)
from efface_stores.segments.transaction import Transaction

_STEP_SECONDS = 0.003
_STEP_BYTES = 1 << 20
_EXTENTS_PER_STEP = 256
_MAX_UNCOMMITTED_COUNT = 10_000
"""A scrub commits after this many segments, which bounds the duration of its fsync."""
_MIN_COMPACTION_BYTES = 1 << 20
_MIN_FREE_BYTES = 32 << 20
_IDLE_SECONDS = 2.0

type _ScopeSegment = tuple[int, Segment]


class SegmentStore:
    """A Store in `directory`, which contains nothing else. No file stays open between calls."""

    def __init__(self, directory: Path, segment_format: SegmentFormat) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync_path(str(directory.parent))
        self._directory = directory
        self._format = segment_format
        self._catalog = Catalog(directory)
        self._files = DataFiles(directory, os.O_RDWR | os.O_CREAT)
        self._zeroed_garbage: list[Extent] = []
        """Garbage that is overwritten, and that the next commit after an fsync releases."""
        self._needs_recovery = True
        self._recovery_count = 0
        self._changed_at = time.monotonic()
        self._remove_garbage()  # In a restored directory, no scrub may be pending for it.

    @property
    def needs_reconciliation(self) -> bool:
        """Also checks the files' sizes, so that an idle writer notices a truncation."""
        with self._begin_transaction() as transaction:
            return transaction.state.needs_reconciliation

    @property
    def needs_compaction(self) -> bool:
        """Whether unused space exceeds the segments' size, or a quarter of it in an idle store.

        It is False while the disk lacks the space: a full disk would also stop purges.
        """
        state = self._catalog.state
        unused_bytes = sum(size for _, size in state.file_sizes) - state.segment_bytes
        is_idle = time.monotonic() - self._changed_at > _IDLE_SECONDS
        max_unused_bytes = state.segment_bytes // (4 if is_idle else 1) + _MIN_COMPACTION_BYTES
        is_started = len(state.file_sizes) > 1
        if not is_started and unused_bytes <= max_unused_bytes:
            return False
        required_bytes = _MIN_FREE_BYTES + (0 if is_started else state.segment_bytes)
        return shutil.disk_usage(self._directory).free > required_bytes

    def mark_reconciled(self) -> None:
        with self._begin_transaction() as transaction:
            transaction.state = replace(transaction.state, needs_reconciliation=False)
            transaction.commit()

    def add(self, entries: Sequence[Entry]) -> None:
        payloads_by_scope = defaultdict[int, dict[int, bytes]](dict)
        for entry, payload in zip(entries, self._format.encode_entries(entries), strict=True):
            payloads_by_scope[entry.scope][entry.generation] = payload
        self._changed_at = time.monotonic()
        if self._catalog.state.segment_bytes:
            check_kind(self._catalog.state.kind, self._format.kind)
        with self._begin_transaction() as transaction:
            transaction.state = replace(transaction.state, kind=self._format.kind)
            for scope, payloads in payloads_by_scope.items():
                for _, rows in transaction.find_rows(scope, payloads):
                    for generation in rows:
                        del payloads[generation]
                if payloads:
                    transaction.add_rows(scope, list(payloads.items()))
            released_extents = self._zeroed_garbage
            self._commit_and_zero(transaction)
            self._files.deallocate_extents(released_extents)

    def purge(self, targets: Mapping[int, Collection[int]]) -> set[int]:
        """The catalog reads its change back from the file, which verifies the removal."""
        self._changed_at = time.monotonic()
        removed = set[int]()
        with self._begin_transaction() as transaction:
            for scope, generations in targets.items():
                removed |= transaction.purge_rows(scope, generations)
            transaction.commit()
        return removed

    def drop(self, scope: int) -> None:
        with self._begin_transaction() as transaction:
            transaction.remove_segments(scope, transaction.get_segments(scope))
            transaction.commit()
        self._remove_garbage()

    def scopes(self) -> list[int]:
        """Verifies the whole catalog, so an audit also repairs its file."""
        self._needs_recovery = self._needs_recovery or not self._catalog.is_intact()
        with self._begin_transaction():
            return self._catalog.scopes.list_scopes()

    def generations(self, scope: int) -> list[int]:
        """Verifies every live row, so an audit also finds damage."""
        generations = list[int]()
        with self._begin_transaction() as transaction:
            for segment in transaction.get_segments(scope):
                data = read_segment(self._files, scope, segment)
                self._format.verify_body(data)
                generations += (data.generations[row] for row in segment.list_live_rows())
        return sorted(generations)

    def scrub(self, scopes: Collection[int]) -> Iterator[None]:
        with self._begin_transaction():
            recovery_count = self._recovery_count
        redacted: list[_ScopeSegment] = []
        pending = self._iterate_unredacted(scopes)
        is_finished = False
        while not is_finished:
            with self._begin_transaction() as transaction:
                is_finished = self._redact_segments(transaction, pending, redacted)
                if transaction.garbage:
                    self._commit_and_zero(transaction)
            if len(redacted) >= _MAX_UNCOMMITTED_COUNT:
                self._commit_redactions(redacted, recovery_count)
            yield None
        # Last, since a merge between the steps can turn a marked segment into garbage.
        yield from self._zero_garbage()
        self._commit_redactions(redacted, recovery_count)

    def compact(self) -> Iterator[None]:
        """Move every segment to a new data file, in short steps, and delete the old file."""
        with self._begin_transaction() as transaction:
            if len(file_sizes := transaction.state.file_sizes) == 1:
                file_sizes = (*file_sizes, (self._files.create_file(), 0))
                transaction.state = replace(transaction.state, file_sizes=file_sizes)
                transaction.commit()
            pending_scopes = self._catalog.scopes.list_scopes()
            old_file_id, recovery_count = file_sizes[0][0], self._recovery_count
        while pending_scopes:
            with self._begin_transaction() as transaction:
                self._move_segments(transaction, pending_scopes, old_file_id)
                self._commit_and_zero(transaction)
            yield None
        yield from self._zero_garbage()
        with self._begin_transaction() as transaction:
            (first_file_id, _), *later_files = transaction.state.file_sizes
            # After a recovery the list of scopes may be stale, so the next call starts again.
            if (first_file_id, self._recovery_count) == (old_file_id, recovery_count):
                transaction.state = replace(transaction.state, file_sizes=tuple(later_files))
                self._commit_and_zero(transaction)
                remove_unlisted_files(self._directory, self._catalog, self._files)

    def close(self) -> None:
        """No file stays open between calls."""

    def _reset_index(self) -> None:
        """Replace the index with an empty one of this format, which needs reconciliation."""
        self._catalog = Catalog(self._directory)
        file_sizes = ((self._files.create_file(), 0),)
        self._catalog.write_checkpoint(IndexState(self._format.kind, file_sizes, 0, True))
        remove_unlisted_files(self._directory, self._catalog, self._files)

    @contextmanager
    def _begin_transaction(self) -> Iterator[Transaction]:
        """Recover first if the last call failed, or if anything else has changed the files."""
        try:
            if self._needs_recovery or not self._are_files_current():
                self._needs_recovery = True
                self._recovery_count += 1
                self._zeroed_garbage = []
                self._files.close()
                self._files = DataFiles(self._directory, os.O_RDWR | os.O_CREAT)
                recover_directory(self._directory, self._catalog, self._files, self._format.kind)
            self._needs_recovery = True
            transaction = Transaction(self._catalog, self._files, self._format)
            try:
                yield transaction
            except StoreCorrupt:  # A failed read changes nothing.
                self._needs_recovery = bool(transaction.appended_bytes)
                raise
            self._needs_recovery = False
        finally:
            self._files.close()

    def _are_files_current(self) -> bool:
        return self._catalog.is_current() and all(
            self._files.get_size(file_id) == size
            for file_id, size in self._catalog.state.file_sizes
        )

    def _commit_and_zero(self, transaction: Transaction) -> None:
        """Commit, and then overwrite the replaced segments, so that no row has a second copy."""
        transaction.commit(self._zeroed_garbage)
        self._files.zero_extents(transaction.garbage)
        self._zeroed_garbage = list(transaction.garbage)

    def _iterate_unredacted(self, scopes: Collection[int]) -> Iterator[tuple[int, Extent | None]]:
        """Yield each scope's marked segments, and then None, so that any scope can end a step."""
        for scope in scopes:
            for segment in self._catalog.get_segments(scope):
                if segment.unredacted:
                    yield scope, segment.extent
            yield scope, None

    def _redact_segments(
        self,
        transaction: Transaction,
        pending: Iterator[tuple[int, Extent | None]],
        redacted: list[_ScopeSegment],
    ) -> bool:
        """Process `pending` for one step, and return whether it is exhausted."""
        deadline = time.monotonic() + _STEP_SECONDS
        for scope, extent in pending:
            segments = transaction.get_segments(scope) if extent else []
            if extent and (index := _find_segment(segments, extent)) is not None:
                segment = segments[index]
                is_sparse = 2 * segment.live_count < segment.row_count and not segment.is_buffer
                if not is_sparse and self._format.redact_segment(self._files, scope, segment):
                    redacted.append((scope, segment))
                else:
                    transaction.rewrite_segment(scope, segment)
            # A step that rewrites ends in two fsyncs, so it does more work.
            if time.monotonic() > deadline + (5 * _STEP_SECONDS if transaction.garbage else 0):
                return False
        return True

    def _commit_redactions(self, redacted: list[_ScopeSegment], recovery_count: int) -> None:
        """Sync the data files, and clear the marks that `redacted` had when it was overwritten."""
        with self._begin_transaction() as transaction:
            if self._recovery_count != recovery_count:  # A failed fsync may have lost the zeros.
                raise StoreError("the index was recovered during a scrub, which must be repeated")
            for scope, old_segment in redacted:
                segments = transaction.get_segments(scope)
                if (index := _find_segment(segments, old_segment.extent)) is not None:
                    bits = decode_bitmap(segments[index].unredacted)
                    bits &= ~decode_bitmap(old_segment.unredacted)
                    segments[index] = replace(segments[index], unredacted=encode_bitmap(bits))
            self._commit_and_zero(transaction)
        redacted.clear()

    def _zero_garbage(self) -> Iterator[None]:
        """Overwrite all current garbage. The caller must then commit."""
        extents = sorted(self._catalog.garbage.difference(self._zeroed_garbage))
        for batch in _split_extents(extents):
            with self._begin_transaction() as transaction:
                # A compaction between the steps may have released some, and deleted their file.
                remaining = self._catalog.garbage.intersection(batch)
                self._files.zero_extents(remaining)
                self._zeroed_garbage += remaining
                if len(self._zeroed_garbage) >= _MAX_UNCOMMITTED_COUNT:
                    self._commit_and_zero(transaction)
            yield None

    def _remove_garbage(self) -> None:
        with self._begin_transaction() as transaction:
            self._files.zero_extents(self._catalog.garbage)
            self._zeroed_garbage = list(self._catalog.garbage)
            self._commit_and_zero(transaction)

    def _move_segments(self, transaction: Transaction, scopes: list[int], file_id: int) -> None:
        """Move one step's segments out of the file `file_id`. Pop each finished scope."""
        for _ in range(_EXTENTS_PER_STEP):
            segments = transaction.get_segments(scope := scopes[-1])
            while segment := next((item for item in segments if item.file_id == file_id), None):
                if segment.purged:
                    transaction.rewrite_segment(scope, segment)
                else:
                    transaction.move_segment(scope, segment)
                if transaction.appended_bytes >= _STEP_BYTES:
                    return
            scopes.pop()
            if not scopes or len(transaction.garbage) >= _EXTENTS_PER_STEP:
                return


def check_kind(stored_kind: str, expected_kind: str) -> None:
    if stored_kind != expected_kind:
        raise StoreError(f"this store's files hold {stored_kind}, not {expected_kind}")


def _find_segment(segments: list[Segment], extent: Extent) -> int | None:
    file_id, offset, _ = extent
    for index, segment in enumerate(segments):
        if segment.offset == offset and segment.file_id == file_id:
            return index
    return None


def _split_extents(extents: list[Extent]) -> Iterator[list[Extent]]:
    batch, batch_bytes = list[Extent](), 0
    for extent in extents:
        batch.append(extent)
        batch_bytes += extent[2]
        if len(batch) == _EXTENTS_PER_STEP or batch_bytes >= 4 * _STEP_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
