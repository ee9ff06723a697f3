"""Find what a Parquet dataset holds for a selection."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from efface_stores.connectors.parquet.footer import ENCRYPTED_MAGIC, MAGIC
from efface_stores.connectors.parquet.id_column import FileMatches, IdColumn, IdMatcher
from efface_stores.connectors.parquet.rewrite import list_categorical_fields, make_row_mask
from efface_stores.connectors.parquet.side_files import is_summary_file, parse_partitions
from efface_stores.connectors.parquet.storage import Storage, StoredFile
from efface_stores.protocol import Selection, StoreError

_SUFFIXES = (".parquet", ".parq", ".pq")
_UNREADABLE_ERROR = "a Parquet file is being written, or is damaged"


@dataclass
class Scan:
    """Only files that need work are kept, so its size does not grow with the other rows."""

    matches: dict[StoredFile, FileMatches] = field(default_factory=dict)
    """Files with the selection's rows or ids, outside its partitions."""
    owned_files: dict[StoredFile, tuple[str, int]] = field(default_factory=dict)
    """Files that belong to one id entirely, with that id and their row count."""
    categorical_files: list[StoredFile] = field(default_factory=list)
    summaries: list[StoredFile] = field(default_factory=list)
    error: StoreError | None = None
    """Why a file could not be searched."""

    def count_rows(self) -> Counter[str]:
        """Return each id's rows in current files. An id with only other traces has 0."""
        counts: Counter[str] = Counter()
        for file, matches in self.matches.items():
            counts.update(matches.counts if file.is_current else dict.fromkeys(matches.counts, 0))
        for file, (id, row_count) in self.owned_files.items():
            counts[id] += row_count if file.is_current else 0
        return counts


@dataclass
class Dataset:
    storage: Storage
    field_name: str
    allow_missing_field: bool
    include_old_versions: bool

    def iter_files(self) -> Iterator[StoredFile]:
        files = self.storage.iter_files()
        return (file for file in files if file.is_current or self.include_old_versions)

    def get_partition_ids(self, name: str) -> list[str | None]:
        """Return the value of the id's partition in the path `name`, if it has one."""
        partitions = parse_partitions(name)
        return [
            value for key, value in partitions.items() if key.lower() == self.field_name.lower()
        ]

    def match_partition(self, name: str, selection: Selection) -> str | None:
        stored_ids = filter(None, self.get_partition_ids(name))
        return next(filter(None, map(selection.match, stored_ids)), None)

    @contextmanager
    def open_column(self, file: StoredFile) -> Iterator[IdColumn | None]:
        """Yield None if `file` is not a Parquet data file. Hive gives its files no suffix."""
        if not file.size or is_summary_file(file.name):
            yield None
            return
        with self.storage.open_file(file) as stream:
            magic = stream.read(4)
            if magic == ENCRYPTED_MAGIC:
                raise StoreError("a Parquet file is encrypted, so Efface cannot read it")
            if magic != MAGIC:
                is_hidden = posixpath.basename(file.name).startswith(".")
                if not is_hidden and (not file.name or file.name.lower().endswith(_SUFFIXES)):
                    raise StoreError(_UNREADABLE_ERROR)
                yield None
                return
            try:
                column = IdColumn(stream, self.field_name)
                self._require_field(file, column)
                yield column
            except pa.ArrowException, OSError:  # The message may quote a value or a path.
                raise StoreError(_UNREADABLE_ERROR) from None

    def _require_field(self, file: StoredFile, column: IdColumn) -> None:
        if column.exists or self.allow_missing_field or self.get_partition_ids(file.name):
            return
        if column.parquet.metadata.num_rows:
            raise StoreError(
                f"a Parquet file has no column or partition named {self.field_name}: is it "
                "misspelt? If such files hold no personal data, set allow_missing_field = true"
            )

    def scan_files(self, selection: Selection) -> Scan:
        scan, matcher = Scan(), IdMatcher(selection)
        for file in self.iter_files():
            owner = self.match_partition(file.name, selection)
            if owner:
                scan.owned_files[file] = owner, 0
            elif is_summary_file(file.name) and file.size:
                scan.summaries.append(file)
            try:
                with self.open_column(file) as column:
                    if column:
                        self._scan_file(file, column, matcher, scan)
            except StoreError as error:
                if not owner:  # The person's own partition is deleted whatever it holds.
                    scan.error = error
        return scan

    def _scan_file(
        self, file: StoredFile, column: IdColumn, matcher: IdMatcher, scan: Scan
    ) -> None:
        row_count = column.parquet.metadata.num_rows
        if list_categorical_fields(column.parquet.schema_arrow):
            scan.categorical_files.append(file)
        if file in scan.owned_files:
            scan.owned_files[file] = scan.owned_files[file][0], row_count
            return
        stem = PurePosixPath(file.name).stem
        if not row_count and (id := matcher.selection.match(stem)):
            scan.owned_files[file] = id, 0  # Only its name is left.
        elif column.exists:
            matches = column.find_matches(matcher)
            matches.has_hidden_values |= column.has_unreadable_dictionary()
            if matches.needs_rewrite or matches.errors:
                scan.matches[file] = matches

    def find_removed_categories(self, scan: Scan) -> dict[str, set[object]]:
        """Return, by column, the categorical values that only the selection's rows use.

        pandas and pyarrow write all of a column's categories into every file of a dataset. Each
        file that holds one of these values is added to `scan.matches`.
        """
        removed: dict[str, set[object]] = {}
        for file in scan.categorical_files:
            if file in scan.matches or file in scan.owned_files:
                for name, values, is_removed in self._iter_categoricals(file, scan):
                    removed.setdefault(name, set()).update(_list_used(values.filter(is_removed)))
                    if name.lower() == self.field_name.lower() and file in scan.matches:
                        removed[name] |= scan.matches[file].unused_values
        if not any(removed.values()):
            return {}
        kept_files = [file for file in scan.categorical_files if file not in scan.owned_files]
        present_values = {}
        for file in kept_files:
            present_values[file] = present = set[tuple[str, object]]()
            for name, values, is_removed in self._iter_categoricals(file, scan):
                if candidates := removed.get(name):
                    candidates.difference_update(_list_used(values.filter(~is_removed)))
                    stored_values = candidates.intersection(values.dictionary.to_pylist())
                    present.update((name, value) for value in stored_values)
        for file, present in present_values.items():
            if any(value in removed[name] for name, value in present):
                scan.matches.setdefault(file, FileMatches()).has_hidden_values = True
        return removed

    def _iter_categoricals(self, file: StoredFile, scan: Scan) -> Iterator[tuple[str, Any, Any]]:
        """Yield each categorical column's name, a chunk of it, and the mask of removed rows."""
        removed_rows = scan.matches[file].row_indexes if file in scan.matches else {}
        with self.open_column(file) as column:
            assert column
            parquet = column.parquet
            for name in (item.name for item in list_categorical_fields(parquet.schema_arrow)):
                for group_index in range(parquet.num_row_groups):
                    offset = 0
                    table = parquet.read_row_group(group_index, [name], use_threads=False)
                    for chunk in table[name].chunks:
                        mask = make_row_mask(removed_rows.get(group_index), offset, len(chunk))
                        yield name, chunk, mask | (file in scan.owned_files)
                        offset += len(chunk)


def _list_used(values: Any) -> list[object]:
    used: list[object] = values.dictionary.take(pc.unique(values.indices).drop_null()).to_pylist()
    return used
