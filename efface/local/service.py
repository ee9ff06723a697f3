"""The process that runs a home's HTTP service, on loopback."""

import socket
import sys
import zlib
from contextlib import suppress

from efface.http.server import get_listener_url, listen, serve
from efface.local.state import SERVICE, get_url_path
from efface_registry.config.settings import Settings, load_settings
from efface_registry.errors import EffaceError, SetupError
from efface_workers.main import declare_ready

_LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)  # Below the ephemeral port range.


def _create_listener(settings: Settings) -> socket.socket:
    """Listen on `service_port`, or else on a stable port derived from the home's path."""
    if settings.service_port:
        return listen(_LOOPBACK, settings.service_port)
    path_hash = zlib.crc32(settings.home.as_uri().encode())
    for offset in range(20):
        with suppress(SetupError):
            return listen(_LOOPBACK, _PORTS[(path_hash + offset) % len(_PORTS)])
    return listen(_LOOPBACK, 0)


if __name__ == "__main__":
    try:
        settings = load_settings(sys.argv[1])
        listener = _create_listener(settings)
        get_url_path(settings.home).write_text(get_listener_url(listener))
        serve(settings, listener, lambda: declare_ready(settings, SERVICE))
    except EffaceError as error:
        sys.exit(str(error))
