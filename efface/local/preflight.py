"""The process that checks a home's settings while its stack is still running."""

import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

from efface.local.home import read_addresses
from efface.local.one_shot import exit_on_error
from efface.local.state import get_local_url
from efface_registry.config.settings import Settings, load_settings
from efface_registry.errors import SetupError, Unavailable
from efface_workers.jobs.queue import connect_broker, get_transport_options
from efface_workers.provision import provision_installation, validate_settings
from efface_workers.runtime.notifier import TRANSPORT_OPTIONS


def check_settings(settings: Settings) -> None:
    """Raise if a restart would fail. The stack's own servers may be down: a restart fixes that."""
    local_addresses = read_addresses(settings.home)
    validate_settings(settings)
    _check_service_port(settings)
    for setting, options in (
        ("broker_url", TRANSPORT_OPTIONS),
        ("jobs_broker_url", get_transport_options(settings)),
    ):
        if (url := getattr(settings, setting)) not in (None, local_addresses.get("broker_url")):
            with connect_broker(url, options, setting):
                pass
    if settings.database_url:
        try:
            # Last, since it registers new stores.
            provision_installation(settings, runs_keyring=True)
        except Unavailable:
            if settings.database_url != local_addresses.get("database_url"):
                raise


def _check_service_port(settings: Settings) -> None:
    current_port = urlsplit(get_local_url(settings.home) or "").port
    if settings.service_port and current_port not in (None, settings.service_port):
        try:
            socket.create_server(("127.0.0.1", settings.service_port)).close()
        except OSError:
            raise SetupError(f"service_port {settings.service_port} is not available") from None


if __name__ == "__main__":
    with exit_on_error():
        check_settings(load_settings(Path(sys.argv[1])))
