"""Copy a Parquet file without some of its rows.

Every page is encoded again, so that statistics, dictionaries, page indexes and bloom filters
describe only the remaining rows. pyarrow cannot write every writer's schema, so the values are
copied in their physical types, and the new footer gets the original schema and metadata.
"""

import copy
import io
import math
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efface_stores.connectors.parquet import footer as thrift
from efface_stores.connectors.parquet.footer import Struct
from efface_stores.protocol import StoreError

MAX_BATCH_BYTES = 32 * 2**20
"""A row group with more uncompressed bytes is read, and written, in parts."""

_MAX_BATCH_ROWS = 2**20
_CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4", 6: "zstd", 7: "lz4"}
_INT96, _BYTE_ARRAY, _FIXED_LEN_BYTE_ARRAY = 3, 6, 7
_DECIMAL = 5
_DICTIONARY_ENCODINGS = {2, 8}
# SchemaElement
_TYPE_LENGTH, _CONVERTED_TYPE, _SCALE, _PRECISION, _LOGICAL_TYPE = 2, 6, 7, 8, 10
# ColumnMetaData
_ENCODINGS, _PATH, _CODEC, _STATISTICS, _BLOOM_FILTER_OFFSET = 2, 3, 4, 12, 14
# ColumnChunk and FileMetaData
_OFFSET_INDEX_OFFSET, _ENCRYPTION_ALGORITHM = 4, 8

type RowIndexes = Mapping[int, Any]
"""For each row group's index, an array of row indexes within it."""


def open_parquet(file: IO[bytes], **options: Any) -> Any:
    return pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20, **options)


def iter_batches(parquet: Any, group_index: int) -> Iterator[tuple[int, Any]]:
    """Yield a row group in batches of bounded size, each with the index of its first row."""
    group = parquet.metadata.row_group(group_index)
    part_count = math.ceil(group.total_byte_size / MAX_BATCH_BYTES) or 1
    batch_size = min(math.ceil(group.num_rows / part_count) or 1, _MAX_BATCH_ROWS)
    offset = 0
    for batch in parquet.iter_batches(batch_size, [group_index], use_threads=False):
        yield offset, batch
        offset += batch.num_rows


def make_row_mask(row_indexes: Any, offset: int, row_count: int) -> Any:
    """Return which of the `row_count` rows from `offset` are in `row_indexes`."""
    mask = np.zeros(row_count, bool)
    if row_indexes is not None:
        mask[row_indexes[(row_indexes >= offset) & (row_indexes < offset + row_count)] - offset] = 1
    return mask


def list_categorical_fields(schema: Any) -> list[Any]:
    """Return the top-level fields whose dictionary is stored whole, unused values included."""
    return [field for field in schema if pa.types.is_dictionary(field.type)]


def copy_without_rows(
    source: IO[bytes],
    output: IO[bytes],
    removed_rows: RowIndexes,
    removed_categories: Mapping[str, Collection[object]],
) -> None:
    """Write `source` to `output` without `removed_rows`.

    An ordered categorical column keeps its dictionary, except `removed_categories[column]`.
    """
    original_reader = open_parquet(source)
    original = thrift.read_footer(source)
    if _ENCRYPTION_ALGORITHM in original:
        raise StoreError("a Parquet file has encrypted columns, which Efface cannot rewrite")
    physical, unordered_leaves = _make_physical_footer(original)
    fields = list_categorical_fields(original_reader.schema_arrow)
    ordered_names = [field.name for field in fields if field.type.ordered]
    reader = open_parquet(
        source,
        metadata=thrift.to_file_metadata(physical),
        read_dictionary=ordered_names,
        arrow_extensions_enabled=False,
        page_checksum_verification=True,
    )
    options = _get_writer_options(reader, original, unordered_leaves)
    with _create_writer(output, reader.schema_arrow, **options) as writer:
        for group_index in range(reader.num_row_groups):
            for offset, batch in iter_batches(reader, group_index):
                if group_index in removed_rows:
                    mask = make_row_mask(removed_rows[group_index], offset, batch.num_rows)
                    batch = batch.filter(~mask)
                for name in ordered_names:
                    column = _drop_categories(batch[name], removed_categories.get(name, ()))
                    index = batch.schema.get_field_index(name)
                    batch = batch.set_column(index, batch.schema.field(index), column)
                if batch.num_rows:
                    writer.write_batch(batch, row_group_size=batch.num_rows)
    _restore_schema(output, original)
    written = pq.read_metadata(output)
    expected_count = reader.metadata.num_rows - sum(map(len, removed_rows.values()))
    if written.num_rows != expected_count or not written.schema.equals(original_reader.schema):
        raise StoreError("a rewritten Parquet file lacks the original schema or the other rows")


def _make_physical_footer(original: Struct) -> tuple[Struct, set[int]]:
    """Return a footer whose types pyarrow writes back unchanged.

    Also return the indexes of the leaves whose sort order, and so statistics, would be wrong.
    """
    footer = copy.copy(original)
    footer.pop(thrift.KEY_VALUES, None)  # ARROW:schema would convert types.
    footer[thrift.SCHEMA] = copy.deepcopy(original[thrift.SCHEMA])
    leaves = [node for node in footer[thrift.SCHEMA][1:] if thrift.PHYSICAL_TYPE in node]
    unordered_leaves = set()
    for index, leaf in enumerate(leaves):
        physical_type = leaf[thrift.PHYSICAL_TYPE]
        if physical_type == _INT96:  # No Arrow timestamp has both its range and its precision.
            leaf[thrift.PHYSICAL_TYPE] = _FIXED_LEN_BYTE_ARRAY
            leaf.set_field(_TYPE_LENGTH, thrift.I32, 12)
            unordered_leaves.add(index)
        elif leaf.get(_CONVERTED_TYPE) == _DECIMAL or _DECIMAL in leaf.get(_LOGICAL_TYPE, ()):
            leaf.pop(_LOGICAL_TYPE, None)
            if physical_type == _FIXED_LEN_BYTE_ARRAY:  # pyarrow derives the length from this.
                precision = int(math.log10(2) * (8 * leaf[_TYPE_LENGTH] - 1))
                leaf.set_field(_PRECISION, thrift.I32, precision)
                leaf.set_field(_CONVERTED_TYPE, thrift.I32, _DECIMAL)
                continue
            for field_id in (_CONVERTED_TYPE, _SCALE, _PRECISION):
                leaf.pop(field_id, None)
            if physical_type == _BYTE_ARRAY:
                unordered_leaves.add(index)
    if unordered_leaves:
        footer[thrift.ROW_GROUPS] = copy.deepcopy(original[thrift.ROW_GROUPS])
        for group in footer[thrift.ROW_GROUPS]:
            for index in unordered_leaves:
                metadata = group[thrift.COLUMNS][index][thrift.COLUMN_METADATA]
                metadata.copy_field(thrift.PHYSICAL_TYPE, leaves[index])
                metadata.pop(_STATISTICS, None)
    return footer, unordered_leaves


def _create_writer(output: IO[bytes], schema: Any, **options: Any) -> Any:
    """Version 1 data pages are the ones that every reader supports."""
    return pq.ParquetWriter(
        output,
        schema,
        data_page_version="1.0",
        store_schema=False,
        write_page_checksum=True,
        **options,
    )


def _describe_leaves(schema: Any) -> list[tuple[object, ...]]:
    return [
        (
            leaf.physical_type,
            leaf.length if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" else None,
            leaf.max_definition_level,
            leaf.max_repetition_level,
        )
        for leaf in schema
    ]


def _get_writer_options(reader: Any, original: Struct, unordered_leaves: set[int]) -> Any:
    """Return the options that reproduce each column's settings in `original`."""
    empty_file = io.BytesIO()
    _create_writer(empty_file, reader.schema_arrow).close()
    written_schema = pq.read_metadata(empty_file).schema
    if _describe_leaves(written_schema) != _describe_leaves(reader.schema):
        raise StoreError("a Parquet file has a column type that Efface cannot write unchanged")
    groups = original[thrift.ROW_GROUPS]
    max_row_count = max(group[thrift.GROUP_ROW_COUNT] for group in groups)
    options: dict[str, Any] = {
        "compression": {},
        "use_dictionary": [],
        "write_statistics": [],
        "bloom_filter_options": {},
        "write_page_index": False,
    }
    for index, leaf in enumerate(written_schema):
        chunks = [group[thrift.COLUMNS][index] for group in groups]
        columns = [chunk[thrift.COLUMN_METADATA] for chunk in chunks]
        options["compression"][leaf.path] = _CODECS[columns[0][_CODEC]]
        options["write_page_index"] |= _OFFSET_INDEX_OFFSET in chunks[0]
        if any(_DICTIONARY_ENCODINGS.intersection(column[_ENCODINGS]) for column in columns):
            options["use_dictionary"].append(leaf.path)
        if index not in unordered_leaves and any(_STATISTICS in column for column in columns):
            options["write_statistics"].append(leaf.path)
        if any(_BLOOM_FILTER_OFFSET in column for column in columns):
            options["bloom_filter_options"][leaf.path] = {"ndv": max(max_row_count, 1)}
    orders = [reader.metadata.row_group(index).sorting_columns for index in range(len(groups))]
    if orders[0] and all(order == orders[0] for order in orders):
        options["sorting_columns"] = orders[0]
    return options


def _drop_categories(column: Any, values: Collection[object]) -> Any:
    """Remove `values`, which no row uses, from the dictionary of `column`, keeping its order."""
    is_removed = pc.is_in(column.dictionary, pa.array(list(values), column.dictionary.type))
    dictionary = column.dictionary.filter(pc.invert(is_removed))
    indexes = pc.index_in(column.dictionary, dictionary).take(column.indices)
    if indexes.null_count != column.null_count:
        raise StoreError("the application rewrote a Parquet file during the purge")
    return pa.DictionaryArray.from_arrays(indexes, dictionary)


def _restore_schema(output: IO[bytes], original: Struct) -> None:
    footer = thrift.read_footer(output)
    for field_id in (thrift.VERSION, thrift.SCHEMA, thrift.KEY_VALUES):
        footer.copy_field(field_id, original)
    templates = original[thrift.ROW_GROUPS][0][thrift.COLUMNS]
    for group in footer[thrift.ROW_GROUPS]:
        for chunk, template in zip(group[thrift.COLUMNS], templates, strict=True):
            for field_id in (thrift.PHYSICAL_TYPE, _PATH):
                chunk[thrift.COLUMN_METADATA].copy_field(field_id, template[thrift.COLUMN_METADATA])
    output.seek(thrift.locate_footer(output)[0])
    output.write(thrift.encode_footer(footer))
    output.truncate()
    output.flush()
