"""Rows in the application's Parquet files, on a file system or in S3."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import pyarrow as pa

from efface_stores.connectors.parquet.dataset import Dataset, Scan
from efface_stores.connectors.parquet.local_storage import LocalStorage
from efface_stores.connectors.parquet.rewrite import copy_without_rows, iter_batches, make_row_mask
from efface_stores.connectors.parquet.s3_storage import S3Storage
from efface_stores.connectors.parquet.side_files import (
    is_summary_stale,
    parse_partitions,
    refresh_summary,
)
from efface_stores.connectors.parquet.storage import Storage, StoredFile
from efface_stores.connectors.s3_bucket import S3Bucket, S3Settings
from efface_stores.protocol import Connector, ExportedEntry, Purged, Residue, Selection, StoreError

# The settings resolve `path` against the home directory, which turns s3://a into HOME/s3:/a.
_URL = re.compile(r"(?:^|/)(?P<scheme>[a-z][a-z0-9]+):/+(?P<bucket>[^/]+)/?(?P<key>.*)", re.DOTALL)
_CHECKED_FILE_COUNT = 20
_REMAINING_ERROR = "rows are still there after the rewrite, or the application wrote them again"


@dataclass
class ParquetFiles(S3Settings, Connector):
    path: Path
    """A file, a directory, or s3://BUCKET/KEY for an object or a prefix."""
    field: str
    """The column or Hive partition that holds the id, with dots for a struct's member."""
    allow_missing_field: bool = False
    scrub: bool = True
    """Whether a purge also deletes the earlier S3 versions that hold the rows."""

    def __post_init__(self) -> None:
        if not self.field:
            raise ValueError("`field` must name a column or a partition")
        self._bucket: S3Bucket | None = None
        self._storage: Storage
        if (url := _URL.search(str(self.path))) is None:
            self._storage = LocalStorage(Path(self.path))
        elif url["scheme"] in ("s3", "s3a"):
            self._bucket = S3Bucket(url["bucket"], self)
            self._storage = S3Storage(self._bucket, url["key"].rstrip("/"))
        else:
            raise ValueError("`path` must be a file, a directory or s3://BUCKET/KEY")
        self._dataset = Dataset(self._storage, self.field, self.allow_missing_field, self.scrub)

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        with self._storage.open_session():
            has_field: list[bool] = []
            has_parquet_file = has_other_file = False
            current_files = (file for file in self._storage.iter_files() if file.is_current)
            for file in current_files:
                if any(has_field) and len(has_field) >= _CHECKED_FILE_COUNT:
                    continue  # The listing still refuses a table.
                with self._dataset.open_column(file) as column:
                    has_parquet_file |= column is not None
                    # Writers leave files such as _SUCCESS and .crc next to the data.
                    is_marker = PurePosixPath(file.name).name.startswith(("_", "."))
                    has_other_file |= column is None and file.size > 0 and not is_marker
                    if column and column.parquet.metadata.num_rows:
                        self._storage.check_replaceable(file)
                        is_partitioned = bool(self._dataset.get_partition_ids(file.name))
                        has_field.append(column.exists or is_partitioned)
            if has_other_file and not has_parquet_file:
                raise StoreError(
                    "`path` has files, but no Parquet file: is it the right directory?"
                )
            if has_field and not any(has_field):
                raise StoreError(f"no Parquet file has a column or partition named {self.field}")

    def count(self, selection: Selection) -> int:
        with self._storage.open_session():
            scan = self._dataset.scan_files(selection)
        if scan.error:
            raise scan.error
        return sum(
            matches.row_count for file, matches in scan.matches.items() if file.is_current
        ) + sum(count for file, (_, count) in scan.owned_files.items() if file.is_current)

    def purge(self, selection: Selection) -> Purged:
        if not selection.ids:
            return {}
        with self._storage.open_session(exclusive=True):
            scan = self._dataset.scan_files(selection)
            counts = scan.count_rows()
            categories = self._dataset.find_removed_categories(scan)
            errors = self._rewrite_files(scan, categories, selection)
            if any(file.is_current for file in scan.matches):
                # Earlier versions now include the files that were just replaced.
                scan = self._dataset.scan_files(selection)
                self._dataset.find_removed_categories(scan)
            errors |= self._delete_files(scan, selection)
            if scan.owned_files or any(not file.is_current for file in scan.matches):
                scan = self._dataset.scan_files(selection)
            self._refresh_summaries(scan)
        if scan.error:
            raise scan.error
        return {**+counts, **self._list_remaining(scan, selection), **errors}

    def _rewrite_files(
        self, scan: Scan, categories: dict[str, set[object]], selection: Selection
    ) -> dict[str, StoreError]:
        """Rewrite the current files that hold the selection. Return the errors by id."""
        errors: dict[str, StoreError] = {}
        # Files without rows go first: after a crash, only the rows can identify the categories.
        for file, matches in sorted(scan.matches.items(), key=lambda item: item[1].row_count > 0):
            if not file.is_current or not matches.needs_rewrite:
                continue
            write = partial(
                copy_without_rows, removed_rows=matches.row_indexes, removed_categories=categories
            )
            try:
                self._storage.replace_file(file, write)
            except pa.ArrowException as error:  # Its message may quote a value.
                raise StoreError(f"a file cannot be rewritten: {type(error).__name__}") from None
            except StoreError as error:
                if not matches.row_count:
                    raise
                errors |= dict.fromkeys(matches.get_ids(selection), error)
        return errors

    def _delete_files(self, scan: Scan, selection: Selection) -> dict[str, StoreError]:
        """Delete the selection's partitions and old versions. Return the errors by id."""
        ids_by_file = {file: {id} for file, (id, _) in scan.owned_files.items()}
        for file, matches in scan.matches.items():
            # An old version with a held row stays: it may be that row's only copy.
            if not file.is_current and not matches.has_held_rows:
                ids_by_file[file] = matches.get_ids(selection)
        failures = self._storage.delete_files(list(ids_by_file))
        if not failures:
            self._storage.delete_leftovers(
                lambda name: self._dataset.match_partition(name, selection) is not None
            )
        return {
            id: failures[file.name]
            for file, ids in ids_by_file.items()
            if file.name in failures
            for id in ids
        }

    def _list_remaining(self, scan: Scan, selection: Selection) -> dict[str, StoreError]:
        """Return an error for each id that the read-back `scan` still found."""
        error = StoreError(_REMAINING_ERROR)
        errors = {id: error for id, _ in scan.owned_files.values()}
        for matches in scan.matches.values():
            cause = next(iter(matches.errors.values()), error)
            errors |= dict.fromkeys(matches.get_ids(selection), cause) | matches.errors
        return errors

    def _refresh_summaries(self, scan: Scan) -> None:
        if not scan.summaries:
            return
        current_files = {file.name: file for file in self._storage.iter_files() if file.is_current}
        for summary in scan.summaries:
            if summary.is_current:
                refresh_summary(self._storage, summary, current_files)
        names = {summary.name for summary in scan.summaries}
        stale_versions = [
            file
            for file in self._dataset.iter_files()
            if file.name in names and file.size and not file.is_current
            if is_summary_stale(self._storage, file, current_files)
        ]
        for error in self._storage.delete_files(stale_versions).values():
            raise error

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        # A hold prevents the removal of a shared row, and not its export.
        selection = replace(selection, find_held=lambda stored_values: set())
        with self._storage.open_session():
            scan = self._dataset.scan_files(selection)
            for file in (*scan.matches, *scan.owned_files):
                if file.is_current:
                    yield from self._export_file(file, scan)
        if scan.error:
            raise scan.error

    def _export_file(self, file: StoredFile, scan: Scan) -> Iterator[ExportedEntry]:
        matches, partitions = scan.matches.get(file), parse_partitions(file.name)
        with self._dataset.open_column(file) as column:
            if column is None:
                return
            for group in matches.row_indexes if matches else range(column.parquet.num_row_groups):
                for offset, batch in iter_batches(column.parquet, group):
                    indexes = list(range(batch.num_rows))
                    if matches:
                        mask = make_row_mask(matches.row_indexes[group], offset, batch.num_rows)
                        indexes = mask.nonzero()[0].tolist()
                    for index in indexes:
                        is_shared = bool(matches and (group, offset + index) in matches.shared_rows)
                        row = {name: _to_python(batch[name][index]) for name in batch.schema.names}
                        yield ExportedEntry(None, partitions | row, is_shared)

    def iter_ids(self) -> Iterator[list[str]]:
        with self._storage.open_session():
            for file in self._dataset.iter_files():
                if stored_ids := list(filter(None, self._dataset.get_partition_ids(file.name))):
                    yield stored_ids
                with self._dataset.open_column(file) as column:
                    if column and column.exists:
                        yield from column.iter_ids()

    def find_scrub_obstacles(self) -> list[Residue]:
        with self._storage.open_session():
            locks = self._bucket.find_object_lock() if self._bucket and self.scrub else []
        return locks + self.remove_bytes(again=False)

    def remove_bytes(self, *, again: bool) -> list[Residue]:
        """The purge has already rewritten the files, and read every version back."""
        if not self.scrub:
            return []
        with self._storage.open_session():
            return list(self._storage.find_residue())

    def close(self) -> None:
        self._storage.close()


def _to_python(scalar: pa.Scalar) -> object:
    try:
        return scalar.as_py()
    except ValueError, OverflowError:  # `datetime` lacks nanoseconds and years after 9999.
        return scalar.cast(pa.string()).as_py()
