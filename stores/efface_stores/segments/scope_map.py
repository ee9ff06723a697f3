"""A compact map from scope numbers to byte strings."""

from array import array
from bisect import bisect_left

import numpy as np


class ScopeMap:
    """Sorted arrays, at 16 bytes of overhead for each scope, under a dict of recent changes."""

    def __init__(self, scopes: bytes = b"", ends: bytes = b"", values: bytes = b"") -> None:
        self._scopes = array("q", scopes)
        self._offsets = array("q", bytes(8) + ends)
        self._values = values
        self.changes: dict[int, bytes] = {}
        """Values that override the arrays. An empty value removes its scope."""

    def get_value(self, scope: int) -> bytes:
        """Return the value of `scope`, which is empty if it has none."""
        if (value := self.changes.get(scope)) is not None:
            return value
        index = bisect_left(self._scopes, scope)
        if index == len(self._scopes) or self._scopes[index] != scope:
            return b""
        return self._values[self._offsets[index] : self._offsets[index + 1]]

    def list_scopes(self) -> list[int]:
        unchanged = [scope for scope in self._scopes if scope not in self.changes]
        return sorted(unchanged + [scope for scope, value in self.changes.items() if value])

    def build_arrays(self) -> tuple[bytes, bytes, bytes]:
        """Return the constructor's arguments for an equal map that has no `changes`."""
        changed_scopes = np.array(sorted(self.changes), np.int64)
        changed_values = [self.changes[scope] for scope in changed_scopes.tolist()]
        scopes, offsets = np.array(self._scopes, np.int64), np.array(self._offsets, np.int64)
        starts = scopes.searchsorted(changed_scopes)
        stops = scopes.searchsorted(changed_scopes, "right")
        values, parts, position = memoryview(self._values), list[bytes | memoryview](), 0
        for start, stop, value in zip(
            offsets[starts].tolist(), offsets[stops].tolist(), changed_values, strict=True
        ):
            parts += values[position:start], value
            position = stop
        parts.append(values[position:])
        sizes = np.diff(offsets)
        sizes[starts[stops > starts]] = 0
        sizes = np.insert(sizes, starts, list(map(len, changed_values)))
        scopes = np.insert(scopes, starts, changed_scopes)
        return scopes[sizes > 0].tobytes(), sizes[sizes > 0].cumsum().tobytes(), b"".join(parts)
