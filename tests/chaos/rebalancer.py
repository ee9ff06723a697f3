"""Moves slots continuously: an extra instance joins a store, takes half of it, and is drained."""

import contextlib
import itertools
import time

from harness import STORES, wait_until

import efface
from chaos.history import RebalanceCycle

_TIMEOUT_SECONDS = 600


class Rebalancer:
    def __init__(self, cluster, pool, seed):
        self._cluster, self._state, self._stop_event = cluster, pool.state, pool.stop_event
        self._memory = pool.open_memory()
        self._cycle_numbers = itertools.count(seed)
        self._add_instance()

    def run_cycles(self, *, once):
        """Return only when every slot is back at its store's first instance."""
        while True:
            start = time.monotonic()
            self._request_until(
                lambda: self._memory.rebalance(self._store),
                lambda instance: instance.slots and not instance.filling,
            )
            self._request_until(
                lambda: self._memory.drain_instance(self._name, reason="chaos"),
                lambda instance: instance.state == "drained",
            )
            cycle = RebalanceCycle(start=start, end=time.monotonic(), store=self._store)
            self._state.history.append(cycle)
            if once or self._stop_event.wait(5):
                return
            self._add_instance()

    def _add_instance(self):
        number = next(self._cycle_numbers)
        self._store = STORES[number % len(STORES)]
        self._name = f"{self._store}-{number}"
        self._request_until(lambda: self._memory.add_instance(self._store, label=str(number)), bool)
        self._cluster.start_extra_instance(self._name)
        self._state.extra_instance = self._store, self._name

    def _request_until(self, send_request, is_done):
        """Poll until `is_done(instance)`. Resend after an error or a restore, which may undo it."""
        sent_epoch = None

        def poll_instance():
            nonlocal sent_epoch
            time.sleep(0.3)
            with self._state.ledger_lock.acquire_shared():
                instances = self._memory.instances()
                if any(instance.name == self._name and is_done(instance) for instance in instances):
                    return True
                if sent_epoch != self._state.restore_count:
                    with contextlib.suppress(efface.InvalidInput):  # An earlier call committed.
                        send_request()
                    sent_epoch = self._state.restore_count
            return False

        wait_until(poll_instance, _TIMEOUT_SECONDS)
