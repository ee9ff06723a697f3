"""Waiting for requests to progress: notifications for latency, polling for correctness."""

import threading
import time
from collections.abc import Callable

import psycopg

from efface_registry.db.pool import Database
from efface_registry.errors import EffaceError
from efface_registry.process_local import ProcessLocal

POLL_SECONDS = 0.2


class _ListenerState:
    def __init__(self) -> None:
        self.subscribers: set[Callable[[], None]] = set()
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None
        self.closed = threading.Event()


class NotificationListener:
    """One listening connection serves every waiter in a process."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._state = ProcessLocal(_ListenerState)
        self.notification_count = 0
        """The count of notifications so far."""

    def subscribe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` on the listener thread whenever a request may have progressed.

        Returns a function that unsubscribes it.
        """
        state = self._state.get()
        with state.lock:
            if state.thread is None or not state.thread.is_alive():
                state.thread = threading.Thread(
                    target=self._run_listener, args=[state], name="efface-progress", daemon=True
                )
                state.thread.start()
        state.subscribers.add(callback)
        return lambda: state.subscribers.discard(callback)

    def wait_for_notification(self, seen_count: int, timeout: float) -> None:
        """Block until the notification count differs from `seen_count`.

        Returns after `timeout` seconds or POLL_SECONDS at the latest, whichever is less.
        """
        notified = threading.Event()
        unsubscribe = self.subscribe(notified.set)
        try:
            if self.notification_count == seen_count:
                notified.wait(min(timeout, POLL_SECONDS))
        finally:
            unsubscribe()

    def close(self) -> None:
        self._state.get().closed.set()

    def _run_listener(self, state: _ListenerState) -> None:
        while not state.closed.is_set():
            try:
                with self._database.open() as connection:
                    connection.execute("LISTEN efface_progress")
                    self._notify_subscribers(state)  # Notifications before LISTEN were missed.
                    while not state.closed.is_set():
                        for _ in connection.notifies(timeout=POLL_SECONDS):
                            self._notify_subscribers(state)
            except psycopg.Error, EffaceError:
                time.sleep(POLL_SECONDS)

    def _notify_subscribers(self, state: _ListenerState) -> None:
        self.notification_count += 1
        for callback in state.subscribers.copy():
            callback()
