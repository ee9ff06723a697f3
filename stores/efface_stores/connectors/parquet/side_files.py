"""Files that describe a dataset's data files: `_metadata` and the partitions' directory names."""

import posixpath
from collections.abc import Mapping
from typing import IO
from urllib.parse import unquote

from efface_stores.connectors.parquet import footer as thrift
from efface_stores.connectors.parquet.footer import Struct
from efface_stores.connectors.parquet.storage import Storage, StoredFile
from efface_stores.protocol import StoreError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DATA_PAGE_OFFSET = 9


def parse_partitions(name: str) -> dict[str, str | None]:
    """Return the values of the Hive partitions, `key=value/`, in the path `name`."""
    pairs = (part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs
    }


def is_summary_file(name: str) -> bool:
    return posixpath.basename(name) in ("_metadata", "_common_metadata")


def refresh_summary(
    storage: Storage, summary: StoredFile, current_files: Mapping[str, StoredFile]
) -> None:
    """Give `summary` the present row groups of the files that it lists, if they differ.

    It repeats each file's path, statistics and offsets.
    """
    footer, present_groups = _read_summary(storage, summary, current_files)
    if _list_layouts(footer[thrift.ROW_GROUPS]) == _list_layouts(present_groups):
        return
    footer[thrift.ROW_GROUPS] = present_groups
    footer[thrift.ROW_COUNT] = sum(group[thrift.GROUP_ROW_COUNT] for group in present_groups)

    def write_summary(source: IO[bytes], output: IO[bytes]) -> None:
        output.write(thrift.MAGIC + thrift.encode_footer(footer))

    storage.replace_file(summary, write_summary)


def is_summary_stale(
    storage: Storage, summary: StoredFile, current_files: Mapping[str, StoredFile]
) -> bool:
    """Return whether `summary` describes a row group that no current file has."""
    footer, present_groups = _read_summary(storage, summary, current_files)
    return not set(_list_layouts(footer[thrift.ROW_GROUPS])) <= set(_list_layouts(present_groups))


def _read_summary(
    storage: Storage, summary: StoredFile, current_files: Mapping[str, StoredFile]
) -> tuple[Struct, list[Struct]]:
    with storage.open_file(summary) as stream:
        footer = thrift.read_footer(stream)
    paths = [group[thrift.COLUMNS][0].get(thrift.FILE_PATH) for group in footer[thrift.ROW_GROUPS]]
    present_groups = []
    for path in dict.fromkeys(paths):
        if not path or path.startswith((b"/", b"../")) or b"://" in path:
            raise StoreError("a `_metadata` file does not give its files' relative paths")
        name = posixpath.normpath(posixpath.join(posixpath.dirname(summary.name), path.decode()))
        if name not in current_files:
            continue
        with storage.open_file(current_files[name]) as stream:
            for group in thrift.read_footer(stream)[thrift.ROW_GROUPS]:
                for chunk in group[thrift.COLUMNS]:
                    chunk.set_field(thrift.FILE_PATH, thrift.BINARY, path)
                present_groups.append(group)
    return footer, present_groups


def _list_layouts(groups: list[Struct]) -> list[tuple[object, ...]]:
    return [
        (
            group[thrift.COLUMNS][0][thrift.FILE_PATH],
            group[thrift.GROUP_ROW_COUNT],
            group[thrift.GROUP_BYTES],
            *(chunk[thrift.COLUMN_METADATA][_DATA_PAGE_OFFSET] for chunk in group[thrift.COLUMNS]),
        )
        for group in groups
    ]
