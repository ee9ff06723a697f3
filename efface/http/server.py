"""Running the service on a socket."""

import logging
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn

from efface.http.app import create_app
from efface.http.connections import KEEP_ALIVE_SECONDS, BoundedHttpProtocol, reserve_descriptors
from efface.http.state import Service
from efface_registry.config.settings import Settings
from efface_registry.errors import SetupError
from efface_workers.runtime import logs


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


def get_listener_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(
    settings: Settings, listener: socket.socket, on_ready: Callable[[], None] = lambda: None
) -> None:
    """Serve until SIGTERM."""
    logs.configure_logging("service")
    BoundedHttpProtocol.max_connections = reserve_descriptors()
    with closing(Service(settings)) as service:
        config = uvicorn.Config(
            create_app(service),
            http=BoundedHttpProtocol,
            ws="none",
            log_config=None,
            access_log=False,  # It would log URLs. AuthenticationMiddleware logs route patterns.
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        config.load()
        logging.getLogger("efface.service").info("Listening on %s", get_listener_url(listener))
        on_ready()
        uvicorn.Server(config).run([listener])
