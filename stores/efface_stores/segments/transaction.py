"""One atomic change to an index: appended segments, merges and purge marks."""

from bisect import bisect_left
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from efface_stores.segments.catalog import Catalog, Change
from efface_stores.segments.files import DataFiles, Extent
from efface_stores.segments.segment import (
    Row,
    Segment,
    SegmentFormat,
    compute_head_checksum,
    decode_bitmap,
    encode_bitmap,
    encode_head,
    encode_segments,
    read_segment,
)


class Transaction:
    """Nothing takes effect until `commit`. Recovery truncates what was appended without one."""

    def __init__(self, catalog: Catalog, files: DataFiles, segment_format: SegmentFormat) -> None:
        self._catalog = catalog
        self._files = files
        self._format = segment_format
        self.state = catalog.state
        self._file_id, self._start_offset = catalog.state.file_sizes[-1]
        self._scopes: dict[int, list[Segment]] = {}
        self._unwritten = bytearray()
        self.appended_bytes = 0
        self.garbage: list[Extent] = []
        """The extents of the segments that this transaction removes."""

    def get_segments(self, scope: int) -> list[Segment]:
        """Return the segments of `scope`, as the list that `commit` stores."""
        if (segments := self._scopes.get(scope)) is None:
            segments = self._scopes[scope] = self._catalog.get_segments(scope)
        return segments

    def find_rows(
        self, scope: int, generations: Collection[int]
    ) -> list[tuple[int, dict[int, int]]]:
        """Return the index of each segment with live `generations`, and the row of each."""
        ordered = sorted(generations)
        matches = []
        for index, segment in enumerate(self.get_segments(scope) if ordered else ()):
            if segment.max_generation < ordered[0] or segment.min_generation > ordered[-1]:
                continue
            start = bisect_left(ordered, segment.min_generation)
            candidates = ordered[start : bisect_left(ordered, segment.max_generation + 1, start)]
            if candidates and (rows := self._find_segment_rows(scope, segment, candidates)):
                matches.append((index, rows))
        return matches

    def _find_segment_rows(
        self, scope: int, segment: Segment, candidates: list[int]
    ) -> dict[int, int]:
        if segment.row_count == 1:
            return {segment.min_generation: 0}
        stored = read_segment(self._files, scope, segment, with_body=False).generations
        purged, rows = decode_bitmap(segment.purged), {}
        for generation in candidates:  # A segment's generations are in ascending order.
            row = bisect_left(stored, generation)
            if stored[row] == generation and not purged >> row & 1:
                rows[generation] = row
        return rows

    def purge_rows(self, scope: int, generations: Collection[int]) -> set[int]:
        """Mark the live rows of `generations` as purged, and return their generations."""
        segments, purged_generations = self.get_segments(scope), set[int]()
        for index, rows in reversed(self.find_rows(scope, generations)):
            purged_generations.update(rows)
            segment = segments[index]
            if len(rows) == segment.live_count:
                self.garbage.append(segments.pop(index).extent)
                continue
            bits = sum(1 << row for row in rows.values())
            segments[index] = replace(
                segment,
                purged=encode_bitmap(decode_bitmap(segment.purged) | bits),
                unredacted=encode_bitmap(decode_bitmap(segment.unredacted) | bits),
            )
        return purged_generations

    def remove_segments(self, scope: int, segments: Iterable[Segment]) -> None:
        extents = {segment.extent for segment in segments}
        current = self.get_segments(scope)
        current[:] = [segment for segment in current if segment.extent not in extents]
        self.garbage += extents

    def add_rows(self, scope: int, rows: list[Row]) -> None:
        """Append `rows`, merged with the lighter segments of `scope` if they fill a tier."""
        weight = self._compute_weight(rows)
        if merged := self._select_merge(self.get_segments(scope), weight):
            rows = self._take_rows(scope, merged) + rows
            weight = self._compute_weight(rows)
        rows.sort()
        max_weight, start = self._format.max_weight, 0
        if weight > max_weight:
            weight = 0
            for index, row in enumerate(rows):
                row_weight = self._compute_weight([row])
                if weight and weight + row_weight > max_weight:
                    self._append_segment(scope, rows[start:index], weight)
                    start, weight = index, 0
                weight += row_weight
        self._append_segment(scope, rows[start:], weight)

    def rewrite_segment(self, scope: int, segment: Segment) -> None:
        """Replace `segment` with one that has no trace of its purged rows."""
        self.add_rows(scope, self._take_rows(scope, [segment]))

    def move_segment(self, scope: int, segment: Segment) -> None:
        """Copy `segment` to the current data file, with its checksums."""
        segments = self.get_segments(scope)
        offset = self._append_bytes(self._files.read_bytes(*segment.extent))
        segments[segments.index(segment)] = replace(segment, file_id=self._file_id, offset=offset)
        self.garbage.append(segment.extent)

    def commit(self, zeroed_garbage: list[Extent] | None = None) -> None:
        """Sync the data files if the change depends on them, and then commit it to the catalog.

        `zeroed_garbage` has extents that were overwritten with zeros, for the catalog to release.
        Pass a list, even an empty one, to have every earlier write synced.
        """
        self._write_appended()
        if self.appended_bytes or zeroed_garbage is not None:
            self._files.sync_files()
        get_value = self._catalog.scopes.get_value
        scopes = {
            scope: value
            for scope, segments in self._scopes.items()
            if (value := encode_segments(segments)) != get_value(scope)
        }
        if not (scopes or zeroed_garbage or self.state != self._catalog.state):
            return
        garbage_bytes = sum(size for _, _, size in self.garbage)
        state = replace(
            self.state,
            file_sizes=tuple(
                (file_id, size + self.appended_bytes * (file_id == self._file_id))
                for file_id, size in self.state.file_sizes
            ),
            segment_bytes=self.state.segment_bytes + self.appended_bytes - garbage_bytes,
        )
        self._catalog.commit_change(Change(state, scopes, self.garbage, zeroed_garbage or []))

    def _compute_weight(self, rows: list[Row]) -> int:
        unit = self._format.bytes_per_weight
        return len(rows) + sum([len(payload) // unit for _, payload in rows])

    def _select_merge(self, segments: list[Segment], added_weight: int) -> list[Segment]:
        """Return the segments below the highest tier that they and `added_weight` now fill."""
        weights = [
            segment.weight * segment.live_count // segment.row_count
            if segment.purged
            else segment.weight
            for segment in segments
        ]
        total_weight = added_weight + sum(weights)
        for tier_weight in reversed(self._format.tier_weights):
            if not added_weight < tier_weight <= total_weight:
                continue
            indexes = [index for index, weight in enumerate(weights) if weight < tier_weight]
            selected, weight = [], added_weight
            for index in indexes:
                if weight + weights[index] <= self._format.max_weight:
                    selected.append(segments[index])
                    weight += weights[index]
            if weight >= tier_weight:
                return selected
        return []

    def _take_rows(self, scope: int, segments: list[Segment]) -> list[Row]:
        rows = []
        for segment in segments:
            if segment.file_id == self._file_id and segment.offset >= self._start_offset:
                self._write_appended()
            rows += self._format.decode_rows(read_segment(self._files, scope, segment))
        self.remove_segments(scope, segments)
        return rows

    def _append_segment(self, scope: int, rows: list[Row], weight: int) -> None:
        is_buffer = weight < self._format.tier_weights[0]
        encoded_rows, trailer = self._format.encode_rows(rows, is_buffer=is_buffer)
        head = encode_head(rows, encoded_rows)
        data = b"".join((head, *encoded_rows, trailer))
        self.get_segments(scope).append(
            Segment(
                *(self._file_id, self._append_bytes(data), len(data), len(rows), weight),
                *(rows[0][0], rows[-1][0], compute_head_checksum(scope, head), is_buffer),
            )
        )

    def _append_bytes(self, data: bytes) -> int:
        offset = self._start_offset + self.appended_bytes
        self._unwritten += data
        self.appended_bytes += len(data)
        return offset

    def _write_appended(self) -> None:
        if self._unwritten:
            offset = self._start_offset + self.appended_bytes - len(self._unwritten)
            self._files.write_bytes(self._file_id, offset, self._unwritten)
            self._unwritten = bytearray()
