"""Fork safety: state that a child process must not share with its parent."""

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

FORK_LOCK = threading.RLock()
"""`os.fork` waits for this lock. Hold it during a lazy import: a child that is forked in the
middle of one inherits the module's import lock, and deadlocks when it imports that module."""


class ProcessLocal[T]:
    """A value that each process creates for itself on first use, by calling `factory`.

    Keep sockets, locks, threads and executors in one. A child never receives its parent's value,
    so it cannot block on an inherited lock, or write to or close an inherited socket.

    Threads that race on first use may each call `factory`, and all get the same result. So
    `factory` must not open or start anything.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        # Keyed by process id, because a server that forks in C (uWSGI) runs no fork hooks.
        self._values: dict[int, T] = {}
        _instances.add(self)

    def get(self) -> T:
        """Return the current process's value."""
        process_id = os.getpid()
        if process_id not in self._values:
            self._values.setdefault(process_id, self._factory())
        return self._values[process_id]


_instances: WeakSet[ProcessLocal[Any]] = WeakSet()
_inherited_values: list[object] = []


def _detach_inherited_values() -> None:
    """Keep the parent's values referenced, so that their finalizers do not run in the child.

    Removing them from their owners also protects a descendant that reuses the parent's id.
    """
    FORK_LOCK.release()
    for instance in _instances:
        _inherited_values.extend(instance._values.values())
        instance._values.clear()


os.register_at_fork(
    before=FORK_LOCK.acquire,
    after_in_parent=FORK_LOCK.release,
    after_in_child=_detach_inherited_values,
)
