"""JSON logging that excludes personal data by emitting only fields known to be safe."""

import json
import logging
import sys
import threading
import traceback
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType

from efface_registry.errors import EffaceError
from efface_stores.protocol import StoreError


def describe_error(error: BaseException) -> str:
    """Return a safe description. Only Efface's messages are kept: others may quote their input."""
    if isinstance(error, EffaceError | StoreError):
        return str(error)
    code = error.strerror if isinstance(error, OSError) else getattr(error, "sqlstate", None)
    return f"{type(error).__name__}: {code}" if code else type(error).__name__


class ErrorLogger:
    """Writes errors to `log` with the format `template`, omitting consecutive duplicates."""

    def __init__(self, log: logging.Logger, template: str = "%s") -> None:
        self._log = log
        self._template = template
        self._last_message = ""

    def log_error(self, error: Exception) -> None:
        if (message := describe_error(error)) != self._last_message:
            self._log.error(self._template, message)
        self._last_message = message

    def clear_error(self) -> None:
        self._last_message = ""


class SafeFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
        }
        if record.name.startswith("efface"):
            line["message"] = record.getMessage()
            line |= getattr(record, "fields", {})
        else:  # For a library's record, log the format string without its arguments.
            line["message"] = str(record.msg) if record.args else ""
            line["source"] = f"{record.filename}:{record.lineno}"
        if record.exc_info and (error := record.exc_info[1]):
            line["error"] = describe_error(error)
            line["stack"] = [
                f"{Path(frame.filename).name}:{frame.lineno} {frame.name}"
                for frame in traceback.extract_tb(error.__traceback__)
            ]
        return json.dumps(line)


def configure_logging(role: str) -> None:
    """Route this process's logs, warnings and uncaught exceptions through SafeFormatter."""
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter(role))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("efface").setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").setLevel(logging.ERROR)
    sys.excepthook = _log_uncaught_error
    threading.excepthook = lambda hook: _log_uncaught_error(hook.exc_type, hook.exc_value, None)


def _log_uncaught_error(
    error_type: type, error: BaseException | None, trace: TracebackType | None
) -> None:
    logging.getLogger("efface").critical("Stopped by an error", exc_info=error)
