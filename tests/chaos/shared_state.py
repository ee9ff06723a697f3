"""The state that the threads of a run share."""

import contextlib
import itertools
import threading
from collections import deque

from chaos.canaries import CanaryGenerator
from chaos.history import Address


class ReadWriteLock:
    """A lock for many shared holders or one exclusive holder, who blocks new shared holders."""

    def __init__(self):
        self._entry_lock = threading.Lock()
        self._condition = threading.Condition()
        self._shared_count = 0

    @contextlib.contextmanager
    def acquire_shared(self):
        with self._entry_lock, self._condition:
            self._shared_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._shared_count -= 1
                self._condition.notify_all()

    @contextlib.contextmanager
    def acquire_exclusive(self):
        with self._entry_lock:
            with self._condition:
                self._condition.wait_for(lambda: not self._shared_count)
            yield


class SharedState:
    """The pools keep a name after it is forgotten, so that clients go on using it."""

    def __init__(self):
        self.history = []
        self.canaries = CanaryGenerator()
        create_name = self.canaries.create_name
        self.subjects = deque([create_name() for _ in range(8)], maxlen=16)
        self.scopes = deque([f"team:{create_name()}" for _ in range(3)], maxlen=6)
        self.addresses = deque([Address(self.scopes[0], create_name())], maxlen=32)
        self.contended_addresses = deque(self.addresses, maxlen=8)
        """Any client overwrites these. Every other address is written once."""
        self.recent_writes = deque(maxlen=24)
        self.replication_origins = deque(maxlen=12)
        """Writes to addresses that are written once, so that a replica's content is known."""
        self.bulk_scope = self.scopes[0]
        """The scope that `BulkClient` writes to."""
        self.hold_numbers = itertools.count(1)
        self.held_subjects = {}
        """The subject of each hold that was attempted, by reason."""
        self.named_selectors = []
        """The selectors of all ledger changes, appended before each call starts."""
        self.ledger_lock = ReadWriteLock()
        """Shared by each call that changes the ledger, and exclusive during a restore."""
        self.forget_count = 0
        """The number of forgets that the observer has seen in the ledger."""
        self.restore_count = 0
        self.watermark = 0
        self.backlog_size = 0
        """The number of ledger entries above the watermark."""
        self.extra_instance = None
        """The store and the name of the most recently added instance."""
