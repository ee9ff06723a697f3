"""A LanceDB table in a local directory."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import lancedb
import pyarrow as pa
import pyarrow.compute as pc

from efface_stores.connectors.lancedb_scrub import (
    MAX_COMMIT_SECONDS,
    TableScrub,
    find_references,
    preserve_ownership,
)
from efface_stores.connectors.shared_entries import find_held_entries, summarise_purge
from efface_stores.connectors.stored_ids import iter_id_texts
from efface_stores.protocol import (
    Connector,
    ExportedEntry,
    Purged,
    Residue,
    Selection,
    StoreError,
)

_BATCH_SIZE = 8192
_BATCHES_PER_PAGE = 8
_EXPORT_PAGE_SIZE = 256
_MATCH_CACHE_SIZE = 2**15
_CACHE_BYTES = 2**24

type StoredIds = tuple[str, ...]
"""The ids in one row, as text."""


@dataclass
class LanceDbTable(Connector):
    path: Path
    """The directory that the application passes to `lancedb.connect`."""
    table: str
    field: str
    """The column that holds the id, with dots for the members of a struct."""
    scrub: bool = True
    max_write_seconds: float = 7 * 86_400
    """The age at which an uncommitted file is removed. The default is LanceDB's own."""

    def __post_init__(self) -> None:
        if "`" in self.field or not all(self.field.split(".")):
            raise ValueError("`field` must be column names joined by dots, without backticks")
        if not self.max_write_seconds >= MAX_COMMIT_SECONDS:
            raise ValueError(f"`max_write_seconds` must be at least {MAX_COMMIT_SECONDS}")
        self._scrub = TableScrub(self._table_path, self.max_write_seconds)

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        with self._open_table() as table:
            _IdColumn(table, self.field)

    def count(self, selection: Selection) -> int:
        with self._open_table() as table:
            counts = _IdColumn(table, self.field).count_matches(selection)
        errors = find_held_entries(selection, {ids: ids for ids in counts})
        return sum(row_count for ids, row_count in counts.items() if ids not in errors)

    def purge(self, selection: Selection) -> Purged:
        with self._open_table() as table:
            column = _IdColumn(table, self.field)
            counts = column.count_matches(selection)
            errors = find_held_entries(selection, {ids: ids for ids in counts})
            if len(counts) > len(errors):
                texts = set[str]().union(*counts)
                matched = set(filter(selection.match, texts))
                held = selection.find_held(texts - matched) if errors else set()
                predicate = column.build_predicate(matched)
                if held:
                    predicate += f" AND NOT {column.build_predicate(held)}"
                self._scrub.reset()
                with preserve_ownership(self._table_path):
                    table.delete(predicate)
                table.checkout_latest()
                if any(map(held.isdisjoint, column.iter_rows_with(matched))):
                    raise StoreError("rows are still there after their deletion")
        ids_by_group = {
            ids: list(set(filter(None, map(selection.match, ids)))) * row_count
            for ids, row_count in counts.items()
        }
        return summarise_purge(ids_by_group, errors)

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        with self._open_table() as table:
            column = _IdColumn(table, self.field)
            texts = set[str]().union(*column.count_matches(selection))
            if not (matched := set(filter(selection.match, texts))):
                return
            query = table.search().where(column.build_predicate(matched)).limit(None)
            for batch in query.to_batches(_EXPORT_PAGE_SIZE):
                for row in batch.to_pylist():
                    value = row
                    for name in self.field.split("."):
                        value = value[name]
                    is_shared = not matched.issuperset(iter_id_texts(value))
                    yield ExportedEntry(self.table, row, shared=is_shared)

    def iter_ids(self) -> Iterator[Sequence[str]]:
        with self._open_table() as table:
            for _, elements in _IdColumn(table, self.field).iter_pages():
                yield list(iter_id_texts(elements.unique().to_pylist()))

    def find_scrub_obstacles(self) -> list[Residue]:
        with self._open_table() as table:
            return list(find_references(table)) if self.scrub else []

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        if not self.scrub:
            return
        if not again:
            self._scrub.reset()
        with self._open_table() as table:
            yield from self._scrub.run_steps(table)

    @property
    def _table_path(self) -> Path:
        return self.path / f"{self.table}.lance"

    @contextmanager
    def _open_table(self) -> Iterator[Any]:
        if not (self._table_path / "_versions").is_dir():  # `connect` would create `path`.
            raise StoreError(f"the local directory {self.path} has no table named {self.table}")
        try:
            session = lancedb.Session(_CACHE_BYTES, _CACHE_BYTES)
            table: Any = lancedb.connect(self.path, session=session).open_table(self.table)
            if table.get_rte_spec() is not None:
                raise StoreError(
                    "the table's RTE write path keeps rows in a log that Efface cannot purge"
                )
            yield table
        except (RuntimeError, ValueError, OSError, pa.ArrowException) as error:
            # LanceDB's messages quote the predicate, which holds ids.
            raise StoreError(
                f"LanceDB failed on table {self.table} with {type(error).__name__}. A conflict "
                "with a concurrent write is retried"
            ) from None


class _IdColumn:
    """The column that holds ids: strings or numbers, or lists of them."""

    def __init__(self, table: Any, field: str) -> None:
        self._table = table
        self._expression = ".".join(f"`{name}`" for name in field.split("."))
        data_type = pa.struct(table.schema)
        for name in field.split("."):
            if not pa.types.is_struct(data_type) or data_type.get_field_index(name) < 0:
                raise StoreError(f"the table has no column {field}")
            data_type = data_type.field(name).type
        self._is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
        if self._is_list or pa.types.is_dictionary(data_type):
            data_type = data_type.value_type
        self._is_text = data_type in (pa.string(), pa.large_string())
        if not (self._is_text or pa.types.is_integer(data_type) or data_type == pa.float64()):
            raise StoreError(
                f"column {field} holds {data_type}. It must hold strings, integers or doubles"
            )
        self._value_type = data_type

    def iter_pages(self) -> Iterator[tuple[Any, Any]]:
        """Yield each page of the column, and its scalar elements, as Arrow arrays."""
        query = self._table.search().select({"value": self._expression}).limit(None)
        for batches in batched(query.to_batches(_BATCH_SIZE), _BATCHES_PER_PAGE, strict=False):
            values = pa.concat_arrays([batch["value"] for batch in batches])
            if pa.types.is_dictionary(values.type):
                values = values.dictionary_decode()
            yield values, values.flatten() if self._is_list else values

    def count_matches(self, selection: Selection) -> Counter[StoredIds]:
        """Return the number of rows that match `selection`, by the ids that they store."""
        counts = Counter[StoredIds]()
        match = lru_cache(_MATCH_CACHE_SIZE)(selection.match)
        for values, elements in self.iter_pages() if selection.ids else ():
            texts = elements.unique().drop_null().to_pylist()
            matched = list(filter(match, texts if self._is_text else iter_id_texts(texts)))
            rows = self._filter_rows(values, elements, matched)
            if self._is_list:
                counts.update(tuple(iter_id_texts(row)) for row in rows.to_pylist())
                continue
            groups = (column.to_pylist() for column in rows.value_counts().flatten())
            for value, row_count in zip(*groups, strict=True):
                counts[tuple(iter_id_texts(value))] += row_count
        return counts

    def iter_rows_with(self, texts: Collection[str]) -> Iterator[StoredIds]:
        """Yield the ids of each row that stores one of `texts`, without using SQL or an index."""
        for values, elements in self.iter_pages():
            for row in self._filter_rows(values, elements, texts).to_pylist():
                yield tuple(iter_id_texts(row))

    def _filter_rows(self, values: Any, elements: Any, texts: Collection[str]) -> Any:
        value_set = pa.array(list(texts), pa.string()).cast(self._value_type)
        mask = pc.is_in(elements, value_set)
        if self._is_list:
            return values.take(values.value_parent_indices().filter(mask).unique())
        return values.filter(mask)

    def build_predicate(self, texts: Collection[str]) -> str:
        """Return SQL that is true for a row with one of the stored ids in `texts`."""
        literals = ", ".join(
            "'" + text.replace("'", "''") + "'" if self._is_text else str(int(text))
            for text in sorted(texts)
        )
        if self._is_list:
            return f"array_has_any({self._expression}, [{literals}])"
        return f"{self._expression} IN ({literals})"
