"""Celery's configuration, and the consumer that runs the tasks of `tasks.py`."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from celery import Celery, signals
from celery.worker.consumer import Consumer
from celery.worker.state import maybe_shutdown

_RECONNECT_SECONDS = 0.25

log = logging.getLogger("efface.broker")


class _FastReconnectConsumer(Consumer):  # type: ignore[misc]
    """Reconnects at a fixed interval. Celery's backoff grows to 30 s, and is not configurable."""

    def ensure_connected(self, conn: Any) -> Any:
        is_logged = False

        def log_first_error(error: Exception, interval: float) -> None:
            nonlocal is_logged
            if not is_logged:
                log.error("The broker cannot be reached: %s", type(error).__name__)
            is_logged = True

        return conn.ensure_connection(
            log_first_error,
            interval_start=_RECONNECT_SECONDS,
            interval_step=_RECONNECT_SECONDS,
            interval_max=_RECONNECT_SECONDS,
            callback=maybe_shutdown,
        )


def create_app(broker_url: str, queue: Any, transport_options: Mapping[str, object]) -> Any:
    # A host application's environment variables would override these settings.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("efface", broker=broker_url, fixups=[])
    app.conf.update(
        task_queues=[queue],
        task_default_queue=queue.name,
        task_ignore_result=True,
        accept_content=["json"],
        broker_transport_options=transport_options,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_connection_timeout=3,
        broker_channel_error_retry=True,
        broker_heartbeat=10,
        # Events, remote control and Celery's own logging would all expose task arguments.
        worker_enable_remote_control=False,
        worker_send_task_events=False,
        worker_redirect_stdouts=False,
    )
    return app


def run_consumer(app: Any, on_ready: Callable[[], None]) -> None:
    """Run tasks one at a time, in this thread, until SIGTERM."""
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(lambda **_: on_ready(), weak=False)
    app.Worker(
        pool="solo",
        consumer_cls=_FastReconnectConsumer,
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
