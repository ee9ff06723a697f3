"""Reading a Redis key's value for an export, one page of a collection at a time."""

import base64
from collections.abc import Iterable, Iterator
from itertools import batched, count
from typing import Any

_PAGE_SIZE = 1000


def read_key(client: Any, key: bytes) -> Iterator[dict[str, object]]:
    """Yield the key, type and value of `key`, once for each page. Nothing if it does not exist."""
    key_type = client.type(key).decode()
    for value in _read_pages(client, key, key_type):
        if value is not None:
            yield {"key": _decode_value(key), "type": key_type, "value": _decode_value(value)}


def _read_pages(client: Any, key: bytes, key_type: str) -> Iterable[object]:
    match key_type:
        case "none":
            return ()
        case "string":
            return [client.get(key)]
        case "ReJSON-RL":
            return [client.execute_command("JSON.GET", key)]
        case "hash":
            items = client.hscan_iter(key, count=_PAGE_SIZE)
        case "set":
            items = client.sscan_iter(key, count=_PAGE_SIZE)
        case "zset":
            items = client.zscan_iter(key, count=_PAGE_SIZE)
        case "list":
            items = _iter_list(client, key)
        case "stream":
            items = _iter_stream(client, key)
        case _:  # A module's type can be read only in its serialised form.
            return [client.dump(key)]
    pages = batched(items, _PAGE_SIZE, strict=False)
    return map(dict, pages) if key_type in ("hash", "zset", "stream") else pages


def _iter_list(client: Any, key: bytes) -> Iterator[bytes]:
    for start in count(0, _PAGE_SIZE):
        if not (items := client.lrange(key, start, start + _PAGE_SIZE - 1)):
            return
        yield from items


def _iter_stream(client: Any, key: bytes) -> Iterator[tuple[bytes, object]]:
    start = b"-"
    while entries := client.xrange(key, start, count=_PAGE_SIZE):
        yield from entries
        start = b"(" + entries[-1][0]


def _decode_value(value: object) -> object:
    """Convert bytes to text. Bytes that are not UTF-8 become `base64:` and their encoding."""
    match value:
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return f"base64:{base64.b64encode(value).decode()}"
        case dict():
            return {_decode_value(name): _decode_value(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_decode_value, value))
    return value
