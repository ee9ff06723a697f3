"""Validation and encoding of values, vectors and TTLs. Errors never quote the data."""

import json
import math
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from efface_registry.errors import InvalidInput
from efface_registry.identifiers import check_text

MAX_VALUE_BYTES = 1024 * 1024
MAX_DEPTH = 64
MAX_TTL_SECONDS = 200 * 365 * 86_400
INDEXED = "$efface:indexed"
"""In an object, the key whose value names the only member to index."""
_MAX_FLOAT32 = 3.4e38
_SMALL_FLOAT32_TOP_BYTES = bytes(byte for byte in range(256) if byte & 0x7F < 0x60)
"""Those of the numbers below 2**65 in magnitude."""


def encode_value(value: object) -> str:
    """Return JSON that decodes to a value equal to `value`, or raise InvalidInput."""
    _check_json(value, MAX_DEPTH, [MAX_VALUE_BYTES])
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise InvalidInput("value holds NaN, infinity or a number too long for JSON") from None
    return check_text(encoded, "value", MAX_VALUE_BYTES)


def _check_json(value: object, remaining_depth: int, byte_budget: list[int]) -> None:
    byte_budget[0] -= 1
    if byte_budget[0] < 0:
        raise InvalidInput(f"value is longer than {MAX_VALUE_BYTES:,} bytes")
    if isinstance(value, str):
        check_text(value, "value", MAX_VALUE_BYTES)
        byte_budget[0] -= len(value)
    elif isinstance(value, dict | list | tuple):
        if remaining_depth == 0:
            raise InvalidInput(f"value is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise InvalidInput("value has an object key that is not a string")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_json(item, remaining_depth - 1, byte_budget)
    elif value is not None and not isinstance(value, int | float):
        raise InvalidInput(f"value holds a {type(value).__name__}, which is not JSON")


def extract_searchable_text(encoded: str) -> str:
    """Return the strings and numbers in the JSON `encoded`, without its object keys."""
    value = json.loads(encoded)
    if isinstance(value, dict) and isinstance(member := value.get(INDEXED), str):
        value = value.get(member)
    return "\n".join(_iter_leaves(value))


def _iter_leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def encode_vector(vector: Any, dimension: int) -> bytes:
    """Pack `vector` as `dimension` little-endian float32 numbers, or raise InvalidInput."""
    message = f"vector must be {dimension} finite numbers"
    if isinstance(vector, str | bytes | dict):
        raise InvalidInput(message)
    try:
        if len(vector) != dimension:
            raise InvalidInput(f"{message}, not {len(vector)}")
        if _is_small_float32_array(vector):
            return bytes(vector.tobytes())
        numbers = vector.tolist() if hasattr(vector, "tolist") else vector
        packed = struct.pack(f"<{dimension}f", *numbers)
        length = math.hypot(*numbers)
    except TypeError, OverflowError, struct.error:
        raise InvalidInput(message) from None
    if not length < _MAX_FLOAT32:
        raise InvalidInput(message)
    return packed


def _is_small_float32_array(vector: Any) -> bool:
    """Whether `vector` is a NumPy array that is already packed, and whose length is finite."""
    is_packed = type(vector).__name__ == "ndarray" and vector.dtype == "<f4" and vector.ndim == 1
    # The last byte of a float32 has its sign and the top seven bits of its exponent.
    return is_packed and not vector.tobytes()[3::4].translate(None, _SMALL_FLOAT32_TOP_BYTES)


def decode_vector(packed: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(packed) // 4}f", packed))


def to_ttl_seconds(ttl: object) -> float | None:
    if ttl is None:
        return None
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidInput("ttl must be seconds, a timedelta, or None for never")
    if not 0 < seconds <= MAX_TTL_SECONDS:
        raise InvalidInput("ttl must be above zero and at most 200 years; None means never")
    return seconds


def check_count(number: object, field: str, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or not minimum <= number <= maximum:
        raise InvalidInput(f"{field} must be a whole number from {minimum} to {maximum:,}")
    return number
