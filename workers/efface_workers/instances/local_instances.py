"""The built-in stores' instances on this host, read from its directories without a database."""

import logging
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from efface_registry.config.settings import Settings
from efface_workers.instances.store_names import BUILT_IN_ROLES

LABEL = "[a-z0-9]{1,24}"
_ADDED_INSTANCE_NAME = re.compile(f"({'|'.join(BUILT_IN_ROLES)})-{LABEL}")
_RETIRED_FILE = "retired"

log = logging.getLogger("efface.worker")


def list_instances(settings: Settings) -> list[str]:
    names = list(BUILT_IN_ROLES)
    with suppress(FileNotFoundError):
        directories = settings.get_store_directory("").iterdir()
        names += sorted(
            directory.name
            for directory in directories
            if _ADDED_INSTANCE_NAME.fullmatch(directory.name)
        )
    return [
        name for name in names if not (settings.get_store_directory(name) / _RETIRED_FILE).exists()
    ]


def create_instance_directory(settings: Settings, name: str) -> None:
    for directory in (settings.get_store_directory(""), settings.get_store_directory(name)):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def mark_retired(settings: Settings, name: str) -> None:
    create_instance_directory(settings, name)
    (settings.get_store_directory(name) / _RETIRED_FILE).touch()


def run_retired_worker(settings: Settings, name: str, on_ready: Callable[[], None]) -> None:
    """Idle until SIGTERM, because the supervisor would restart a worker that exited."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    mark_retired(settings, name)
    log.warning("%s is retired, so this worker has nothing to do: stop it", name)
    on_ready()
    while True:
        signal.pause()
