"""The scheduler's periodic threads."""

import logging
import threading
from collections.abc import Callable

from efface_workers.runtime.logs import ErrorLogger


def start_periodic_thread(
    action: Callable[[], None], interval_seconds: float, stop: threading.Event, log: logging.Logger
) -> None:
    """Call `action` in a daemon thread until `stop` is set, and write its errors to `log`."""
    errors = ErrorLogger(log)

    def run_loop() -> None:
        while not stop.wait(interval_seconds):
            try:
                action()
                errors.clear_error()
            except Exception as error:
                errors.log_error(error)

    threading.Thread(target=run_loop, name=log.name, daemon=True).start()
