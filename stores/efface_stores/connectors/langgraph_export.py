"""Making LangGraph's serialised rows readable, without importing or running their classes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from efface_stores.connectors.stored_ids import iter_id_texts
from efface_stores.protocol import ExportedEntry, Selection

_SERIALISED_COLUMNS = ("blob", "value", "checkpoint", "metadata")


def decode_entries(
    entries: Sequence[ExportedEntry], field: str, selection: Selection
) -> Iterator[ExportedEntry]:
    """Decode `entries`, and mark as shared the threads whose `field` also names someone else."""
    rows = [_decode_row(entry.data) for entry in entries]
    shared_threads = {
        row["thread_id"]
        for row in rows
        if not all(map(selection.match, iter_id_texts(_get_member(row.get("metadata"), field))))
    }
    for entry, row in zip(entries, rows, strict=True):
        yield ExportedEntry(entry.table, row, row.get("thread_id") in shared_threads)


def _get_member(document: object, field: str) -> object:
    for key in field.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _decode_row(row: Mapping[str, object]) -> dict[str, Any]:
    """A value in another format, such as a pickle or a ciphertext, remains bytes."""
    decoded = dict(row)
    for name in _SERIALISED_COLUMNS:
        if not isinstance(content := row.get(name), bytes | str):
            continue
        is_msgpack = name != "metadata" and row.get("type") == "msgpack"
        try:
            if is_msgpack and isinstance(content, bytes):
                decoded[name] = _decode_msgpack(content)
            else:
                decoded[name] = msgspec.json.decode(content)
        except ValueError, RecursionError:
            continue
    return decoded


def _decode_msgpack(content: bytes | memoryview) -> object:
    """LangGraph's extension types are nested documents: a module, a class and its arguments."""
    return msgspec.msgpack.decode(content, ext_hook=lambda _, nested: _decode_msgpack(nested))
