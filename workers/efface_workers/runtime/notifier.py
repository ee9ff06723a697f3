"""Notifying workers through the broker.

A message holds a store's name and a ledger position, and is only a hint: the work is in Postgres,
and the relay notifies every worker that has some pending. So an unsendable message is dropped.
"""

import logging
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from typing import Any

from efface_registry.process_local import FORK_LOCK, ProcessLocal

PENDING_WORK_TASK = "efface.process_pending_work"
TRANSPORT_OPTIONS = {
    "global_keyprefix": "efface:",
    "socket_timeout": 3,  # Longer than a consumer's 1 s blocking read.
    "socket_connect_timeout": 1,
    "socket_keepalive": True,
    "health_check_interval": 2,
    "confirm_publish": True,
    "read_timeout": 3,
    "write_timeout": 3,
}
_SEND_TIMEOUT_SECONDS = 1
_SENDER_OPTIONS = TRANSPORT_OPTIONS | {"socket_timeout": _SEND_TIMEOUT_SECONDS, "max_retries": 0}
_RETRY_DELAY_SECONDS = 0.25

log = logging.getLogger("efface.broker")


def get_queue_name(instance: str) -> str:
    return f"efface.{instance}"


class WorkerNotifier:
    """A thread-safe and fork-safe sender of notifications, with one producer in each process."""

    def __init__(self, broker_url: str | None) -> None:
        self._publisher = ProcessLocal(lambda: _Publisher(broker_url))

    def notify_workers(self, instances: Iterable[str], position: int = 0) -> bool:
        """Notify `instances` of `position`, and return whether the broker accepted the messages.

        After a failure, callers do not block: a background thread retries the broker.
        """
        return self._publisher.get().notify_instances(instances, position)

    def close(self) -> None:
        self._publisher.get().close()


class _Publisher:
    def __init__(self, broker_url: str | None) -> None:
        self._url = broker_url
        self._producer: Any = None
        self._lock = threading.Lock()
        self._retry_at: float | None = None
        """Set while the broker is failing."""

    def notify_instances(self, instances: Iterable[str], position: int) -> bool:
        if not self._url:
            return False
        with self._lock:
            if self._retry_at is None:
                return self._send_messages(instances, position)
            if (names := list(instances)) and time.monotonic() > self._retry_at:
                self._retry_at = inf  # That thread owns the producer until its attempt ends.
                threading.Thread(
                    target=self._send_messages, args=[names, position], daemon=True
                ).start()
        return False

    def _send_messages(self, instances: Iterable[str], position: int) -> bool:
        try:
            for instance in instances:
                self._publish_message(instance, position)
        except Exception as error:  # Each transport has errors of its own.
            if self._retry_at is None:
                log.info("The broker cannot be reached: %s", type(error).__name__)
            self._disconnect()
            self._retry_at = time.monotonic() + _RETRY_DELAY_SECONDS
            return False
        self._retry_at = None
        return True

    def _publish_message(self, instance: str, position: int) -> None:
        if self._producer is None:
            self._producer = self._create_producer()
        # Celery's message protocol, written here so that callers need not import Celery.
        self._producer.publish(
            ([instance, position], {}, {}),
            routing_key=get_queue_name(instance),
            headers={"lang": "py", "task": PENDING_WORK_TASK, "id": os.urandom(8).hex()},
            delivery_mode=1,
            timeout=_SEND_TIMEOUT_SECONDS,
            confirm_timeout=_SEND_TIMEOUT_SECONDS,
        )

    def _create_producer(self) -> Any:
        with FORK_LOCK:  # These lines import kombu and its transport, and do not connect.
            import kombu

            connection = kombu.Connection(
                self._url, connect_timeout=_SEND_TIMEOUT_SECONDS, transport_options=_SENDER_OPTIONS
            )
            connection.get_transport_cls()
            return connection.Producer(serializer="json")

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with suppress(Exception):
                producer.connection.collect(socket_timeout=0)

    def close(self) -> None:
        with self._lock:
            self._disconnect()
