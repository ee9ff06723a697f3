"""A bounded cache of what was read from each scope's segments."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable


class ScopeCache[T]:
    """Thread-safe. It evicts whole scopes, the least recently used first.

    A scope that is larger than the cache keeps the segments that fit, so that each pass over it
    does not evict what the next one needs.
    """

    def __init__(self, capacity: int) -> None:
        self._free_capacity = capacity
        self._scopes: OrderedDict[int, dict[Hashable, tuple[T, int]]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, scope: int, key: Hashable) -> T | None:
        with self._lock:
            entry = self._scopes.get(scope, {}).get(key)
        return entry[0] if entry else None

    def add(self, scope: int, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            entries = self._scopes.setdefault(scope, {})
            self._scopes.move_to_end(scope)
            if key in entries:
                self._free_capacity += entries.pop(key)[1]
            while size > self._free_capacity and len(self._scopes) > 1:
                _, evicted = self._scopes.popitem(last=False)
                self._free_capacity += sum(freed for _, freed in evicted.values())
            if size <= self._free_capacity:
                entries[key] = value, size
                self._free_capacity -= size

    def list_scopes(self) -> list[int]:
        with self._lock:
            return list(self._scopes)

    def retain_keys(self, scope: int, keys: Collection[Hashable], *, used: bool = True) -> None:
        """Drop the scope's other segments. `used` puts it last in the order of eviction."""
        with self._lock:
            entries = self._scopes.get(scope, {})
            for key in entries.keys() - keys:
                self._free_capacity += entries.pop(key)[1]
            if not entries:
                self._scopes.pop(scope, None)
            elif used:
                self._scopes.move_to_end(scope)
