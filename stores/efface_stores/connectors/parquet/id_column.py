"""Read the ids in a Parquet file's column, and find the rows of a selection."""

import re
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efface_stores.connectors.parquet.rewrite import open_parquet
from efface_stores.connectors.shared_entries import find_held_entries
from efface_stores.protocol import Selection, StoreError

_MAY_NEED_NORMALISING = r"[^A-Za-z0-9@._+\-]"
_NORMAL_CHARACTERS = b"abcdefghijklmnopqrstuvwxyz0123456789@._+-"
_MIN_DISTINCTIVE_LENGTH = 16
_EMPTY_CHUNK_BYTES = 32
_METADATA_ERROR = (
    "the id is in a Parquet file's schema or key-value metadata, such as a Polars Enum, which a "
    "rewrite keeps. Write the file again without it"
)
_ID_TYPES = ("string", "large_string", "string_view", "null", "integer", "floating", "decimal")
_LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_BINARY_TYPES = ("binary", "large_binary", "binary_view", "fixed_size_binary")


@dataclass
class FileMatches:
    row_indexes: dict[int, Any] = field(default_factory=dict)
    """The matching rows that no hold keeps, by row group."""
    shared_rows: set[tuple[int, int]] = field(default_factory=set)
    """The row group and index of each matching row that also names someone else."""
    counts: Counter[str] = field(default_factory=Counter)
    errors: dict[str, StoreError] = field(default_factory=dict)
    unused_values: set[str] = field(default_factory=set)
    """The selection's stored ids that a dictionary page holds although no row uses them."""
    has_held_rows: bool = False
    has_hidden_values: bool = False
    """Whether a dictionary page holds, or may hold, other values of the selection."""

    @property
    def row_count(self) -> int:
        return sum(map(len, self.row_indexes.values()))

    @property
    def needs_rewrite(self) -> bool:
        return bool(self.row_indexes or self.unused_values or self.has_hidden_values)

    def get_ids(self, selection: Selection) -> set[str]:
        """Return the ids that the file holds, or all ids if its hidden values could be anyone's."""
        unused_ids = filter(None, map(selection.match, self.unused_values))
        return {*self.counts, *self.errors, *unused_ids} or set(selection.ids)


class IdColumn:
    """The column `name` of a file. Dots select a struct's member, and a list holds several ids."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.parquet = open_parquet(file)
        schema = self.parquet.schema_arrow
        # Spark and DuckDB ignore the case of a column's name.
        for path in ([name], name.split(".")):
            names = [column for column in schema.names if column.lower() == path[0].lower()]
            if names:
                break
        self._name = path[0] if path[0] in names else next(iter(names), "")
        self._members = path[1:]
        self.exists = bool(names) and self._has_members(schema.field(self._name).type)
        self._reader = self.parquet
        if self.exists and self._is_dictionary_encoded():
            metadata = self.parquet.metadata
            self._reader = open_parquet(file, metadata=metadata, read_dictionary=[self._name])

    def _is_dictionary_encoded(self) -> bool:
        """Return whether pyarrow can return the column's dictionary pages as they are."""
        paths = [leaf.path for leaf in self.parquet.schema]
        if self._name not in paths:
            return False
        metadata, index = self.parquet.metadata, paths.index(self._name)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return not any(
            encoding.startswith("DELTA")
            for group in groups
            for encoding in group.column(index).encodings
        )

    def _format_metadata(self) -> str:
        schema = self.parquet.schema_arrow
        mappings = [self.parquet.metadata.metadata, *(item.metadata for item in schema)]
        texts = [
            text.decode(errors="replace")
            for mapping in filter(None, mappings)
            for pair in mapping.items()
            for text in pair
        ]
        return "\n".join([*schema.names, *texts])

    def _has_members(self, column_type: Any) -> bool:
        try:
            values, _ = _flatten_column(pa.nulls(0, column_type), self._members)
        except KeyError:
            return False
        _format_ids(values.dictionary if pa.types.is_dictionary(values.type) else values)
        return True

    def _iter_chunks(self, group_index: int) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the stored ids, the index into them of each value, and each value's row."""
        table = self._reader.read_row_group(group_index, [self._name], use_threads=False)
        offset = 0
        for chunk in table[self._name].chunks:
            values, rows = _flatten_column(chunk, self._members)
            encoded = pc.dictionary_encode(values)
            codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
            yield _format_ids(encoded.dictionary), codes, rows + offset
            offset += len(chunk)

    def iter_ids(self) -> Iterator[list[str]]:
        """Yield the stored ids, including those that only a dictionary page holds."""
        for group_index in range(self.parquet.num_row_groups):
            for stored_ids, _, _ in self._iter_chunks(group_index):
                yield stored_ids.drop_null().to_pylist()

    def find_matches(self, matcher: IdMatcher) -> FileMatches:
        named_ids = matcher.search_metadata(self._format_metadata())
        matches = FileMatches(errors=dict.fromkeys(named_ids, StoreError(_METADATA_ERROR)))
        for group_index in range(self.parquet.num_row_groups):
            dictionary_values: set[str] = set()
            used_values: set[str] = set()
            parts = []
            for stored_ids, codes, rows in self._iter_chunks(group_index):
                ids_by_code = matcher.match_ids(stored_ids)
                if not ids_by_code:
                    continue
                is_match = np.isin(codes, list(ids_by_code))
                code_counts = np.bincount(codes[is_match], minlength=len(stored_ids))
                dictionary_values.update(stored_ids.take(list(ids_by_code)).to_pylist())
                used_values.update(stored_ids.filter(code_counts > 0).to_pylist())
                if np.all(np.diff(rows) > 0):  # No row has a second id.
                    matches.counts.update(ids_by_code[code] for code in codes[is_match].tolist())
                    parts.append(rows[is_match])
                    continue
                is_relevant = np.isin(rows, rows[is_match]) & (codes >= 0)
                values = stored_ids.take(codes[is_relevant]).to_pylist()
                pairs = zip(rows[is_relevant].tolist(), values, strict=True)
                parts.append(_match_shared_rows(pairs, group_index, matcher.selection, matches))
            matches.unused_values |= dictionary_values - used_values
            if any(map(len, parts)):
                matches.row_indexes[group_index] = np.concatenate(parts)
        return matches

    def has_unreadable_dictionary(self) -> bool:
        """Return whether a row group without rows has dictionary values, which readers skip."""
        metadata = self.parquet.metadata
        return any(
            group.column(index).total_uncompressed_size > _EMPTY_CHUNK_BYTES
            for group in map(metadata.row_group, range(metadata.num_row_groups))
            if not group.num_rows
            for index in range(group.num_columns)
        )


class IdMatcher:
    """Matches arrays of stored ids. Most are plain ASCII, and are ruled out without Python."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self._spellings = pa.array(list(selection.spellings), pa.string())
        self._ids = np.array(list(selection.spellings.values()), object)
        self._folded = pc.ascii_lower(self._spellings)
        self._last_metadata: tuple[str, set[str]] = "", set()

    def match_ids(self, stored_ids: Any) -> dict[int, str]:
        """Return the selected id for each index of `stored_ids` that matches one."""
        positions = pc.index_in(stored_ids, self._spellings).fill_null(-1).to_numpy()
        indexes = np.flatnonzero(positions >= 0)
        ids_by_index = dict(zip(indexes.tolist(), self._ids[positions[indexes]], strict=True))
        characters = bytes(stored_ids.buffers()[2] or b"")
        if self.selection.exact or not characters.translate(None, _NORMAL_CHARACTERS):
            return ids_by_index
        is_candidate = pc.or_(
            pc.is_in(pc.ascii_lower(stored_ids), self._folded),
            pc.match_substring_regex(stored_ids, _MAY_NEED_NORMALISING),
        )
        indexes = pc.indices_nonzero(is_candidate)
        candidates = zip(indexes.to_pylist(), stored_ids.take(indexes).to_pylist(), strict=True)
        return {index: id for index, stored in candidates if (id := self.selection.match(stored))}

    def search_metadata(self, text: str) -> set[str]:
        """Return the ids in `text` that are too distinctive to occur there by chance."""
        if text != self._last_metadata[0]:  # A dataset's files usually share their metadata.
            folded_text = text.lower()
            ids = {
                id
                for spelling, id in self.selection.spellings.items()
                if ("@" in spelling or len(spelling) >= _MIN_DISTINCTIVE_LENGTH)
                and spelling.lower() in folded_text
                and re.search(rf"(?<![a-z._+-]){re.escape(spelling.lower())}", folded_text)
            }
            self._last_metadata = text, ids
        return self._last_metadata[1]


def _match_shared_rows(
    pairs: Iterator[tuple[int, str | None]],
    group_index: int,
    selection: Selection,
    matches: FileMatches,
) -> Any:
    """Record rows, given as `pairs` of row index and stored id. Return those that no hold keeps."""
    stored_values: dict[int, list[str]] = {}
    for row, value in pairs:
        if value is not None:
            stored_values.setdefault(row, []).append(value)
    errors = find_held_entries(selection, stored_values)
    matches.has_held_rows |= bool(errors)
    for row, values in stored_values.items():
        ids = set(map(selection.match, values))
        if None in ids:
            matches.shared_rows.add((group_index, row))
        for id in filter(None, ids):
            if row in errors:
                matches.errors[id] = errors[row]
            else:
                matches.counts[id] += 1
    return np.array([row for row in stored_values if row not in errors], np.int64)


def _flatten_column(array: Any, members: list[str]) -> tuple[Any, Any]:
    """Return the values under `members`, and the row of each. Raises KeyError for no member."""
    rows, members = np.arange(len(array)), list(members)
    while True:
        if isinstance(array, _LIST_ARRAYS) and not pa.types.is_map(array.type):
            rows = np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy())
            array = array.flatten()
        elif not members:
            return array.storage if isinstance(array, pa.ExtensionArray) else array, rows
        elif pa.types.is_struct(array.type) and members[0] in array.type.names:
            array = pc.struct_field(array, [members.pop(0)])
        else:
            raise KeyError(members[0])


def _format_ids(values: Any) -> Any:
    """Return `values` as strings, with null for a value that cannot be an id."""
    if not any(getattr(pa.types, f"is_{name}")(values.type) for name in _ID_TYPES + _BINARY_TYPES):
        raise StoreError("`field` must hold strings, numbers or UUIDs, or lists of them")
    if pa.types.is_integer(values.type) or "string" in str(values.type):
        return values.cast(pa.string())
    if values.type == pa.binary(16):
        return pa.array(
            [value and str(uuid.UUID(bytes=value)) for value in values.to_pylist()], pa.string()
        )
    # Past the mantissa's range, a float may be the rounded form of another id.
    limit = {pa.float16(): 2**11, pa.float32(): 2**24}.get(values.type, 2**53)
    return pa.array([_format_id(value, limit) for value in values.to_pylist()], pa.string())


def _format_id(value: object, float_limit: int) -> str | None:
    match value:
        case bytes():
            return value.decode(errors="replace")
        case float() if value.is_integer() and abs(value) < float_limit:
            return str(int(value))
        case Decimal() if value == value.to_integral_value():
            return str(int(value))
    return None
