"""The application's queue of jobs: its connection options and its backlog."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from efface_registry.config.settings import Settings
from efface_registry.errors import SetupError, Unavailable
from efface_workers.runtime.notifier import TRANSPORT_OPTIONS

QUEUE = "efface.jobs"
FORGET_TASK = "efface.forget"

_SCAN_TIMEOUT_SECONDS = 5
# The sender is an ordinary Celery application.
_DEFAULT_OPTIONS = TRANSPORT_OPTIONS | {"global_keyprefix": "", "visibility_timeout": 30}
# With the sender's keys, the short visibility_timeout would also redeliver the sender's own tasks.
_FIXED_OPTIONS = {
    "ack_emulation": True,
    **{f"unacked{part}_key": f"efface.unacked{part}" for part in ("", "_index", "_mutex")},
}


@dataclass(frozen=True, slots=True)
class QueueBacklog:
    name: str
    job_count: int
    is_consumed: bool
    """Whether the jobs worker reads this queue under the current settings."""


def get_transport_options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = _DEFAULT_OPTIONS | settings.jobs_transport_options | _FIXED_OPTIONS
    match options:
        case {"global_keyprefix": prefix} if not isinstance(prefix, str):
            raise SetupError("jobs_transport_options.global_keyprefix must be a string")
        # kombu cuts a key at the separator, and drops a message whose queue it then cannot find.
        case {"sep": separator} if not isinstance(separator, str) or separator in QUEUE:
            raise SetupError(f"jobs_transport_options.sep must be a string that is not in {QUEUE}")
        case {"priority_steps": steps} if not (
            isinstance(steps, list) and all(type(step) is int for step in steps) and 0 in steps
        ):
            raise SetupError("jobs_transport_options.priority_steps must list integers, from 0")
    return options


@contextmanager
def connect_broker(url: str | None, options: dict[str, Any], setting: str) -> Iterator[Any]:
    """Open a kombu connection. Its errors become Unavailable, naming `setting` and never `url`."""
    import kombu

    connection = None
    try:
        connection = kombu.Connection(
            url, connect_timeout=3, transport_options=options | {"max_retries": 0}
        )
        yield connection.ensure_connection(max_retries=0)
        connection.release()
    except Exception as error:  # Each transport has errors of its own.
        raise Unavailable(f"The broker at {setting} failed: {type(error).__name__}") from None
    finally:
        if connection is not None:
            connection.collect(socket_timeout=0)


def count_waiting_jobs(connection: Any) -> int:
    """The number of jobs that no worker has received. Declares the queue if it is missing."""
    from kombu import Exchange, Queue

    queue = Queue(QUEUE, Exchange(QUEUE), routing_key=QUEUE).bind(connection.default_channel)
    return int(queue.queue_declare().message_count)


def list_backlogs(settings: Settings) -> list[QueueBacklog]:
    """Every non-empty job queue, including those that other transport options would fill."""
    options = get_transport_options(settings)
    unprefixed = options | {"global_keyprefix": ""}
    with connect_broker(settings.jobs_broker_url, unprefixed, "jobs_broker_url") as connection:
        if connection.transport.driver_type != "redis":
            job_count = count_waiting_jobs(connection)
            return [QueueBacklog(QUEUE, job_count, True)] if job_count else []
        channel = connection.default_channel
        base_key = options["global_keyprefix"] + QUEUE
        consumed_keys = {
            f"{base_key}{channel.sep}{step}" if step else base_key
            for step in channel.priority_steps
        }
        lengths = {key: channel.client.llen(key) for key in _scan_queue_keys(channel.client)}
    return [
        QueueBacklog(key, length, key in consumed_keys)
        for key, length in sorted(lengths.items())
        if length
    ]


def _scan_queue_keys(client: Any) -> Iterator[str]:
    deadline, cursor = time.monotonic() + _SCAN_TIMEOUT_SECONDS, 0
    while time.monotonic() < deadline:
        cursor, keys = client.scan(cursor, match=f"*{QUEUE}*", count=10_000, _type="list")
        yield from (key.decode(errors="replace") for key in keys)
        if not cursor:
            return
    raise TimeoutError
