"""Recording the revocations that an application broadcasts to its Celery workers.

Celery's own remote control stays off: it keeps revocations only in memory, obeys commands such as
`shutdown`, and its replies hold task arguments. This listener never replies. A broadcast is lost
if nobody is subscribed, so the listener also records the intervals in which it was.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from kombu.pidbox import Mailbox

from efface_registry.errors import EffaceError
from efface_registry.repositories.revocations import PEER, RevocationStore
from efface_workers.jobs.queue import connect_broker, count_waiting_jobs, get_transport_options
from efface_workers.runtime.context import Context
from efface_workers.runtime.logs import ErrorLogger

_HEARTBEAT_SECONDS = 1
_ECHO_TIMEOUT_SECONDS = 10
_CLEANUP_SECONDS = 3600
_PEER_RETENTION_SECONDS = 10_800
"""How long a Celery worker remembers a revocation, by default."""

log = logging.getLogger("efface.jobs")


class RevocationListener:
    def __init__(self, context: Context, role: str) -> None:
        self._settings = context.settings
        self._options = get_transport_options(context.settings)
        self._store = RevocationStore(context.database, context.secret)
        self._role = role
        self._node_name = ""
        self._has_echo = False
        self._errors = ErrorLogger(log, "Revocations are not being recorded: %s")
        self.ready = threading.Event()

    def start_thread(self) -> None:
        threading.Thread(target=self._run_forever, name="revocations", daemon=True).start()

    def _run_forever(self) -> None:
        url = self._settings.jobs_broker_url
        while True:
            try:
                with connect_broker(url, self._options, "jobs_broker_url") as connection:
                    self._listen_for_revocations(connection)
            except Exception as error:
                self._errors.log_error(error)
            time.sleep(_HEARTBEAT_SECONDS)

    def _listen_for_revocations(self, connection: Any) -> None:
        """Subscribe, and extend one interval of coverage. Returns if the database was restored."""
        self._node_name = f"efface-{uuid.uuid4()}"
        mailbox = Mailbox(
            self._settings.jobs_control_exchange,
            type="fanout",
            accept=["json"],
            queue_ttl=300,
            queue_expires=10,
        )(connection)
        node = mailbox.Node(self._node_name, channel=connection.channel())
        node.listen(callback=self._handle_command)
        _drain_events(connection, 0.05)  # The Redis transport subscribes at its first poll.
        self._wait_for_echo(mailbox)
        started_at = ended_at = datetime.now(UTC)
        was_empty = not count_waiting_jobs(connection)
        self._import_peer_revocations(mailbox)
        coverage_id = self._retry_query(self._store.add_coverage, self._role, started_at, ended_at)
        cleanup_at = 0.0
        while True:
            now, is_empty = datetime.now(UTC), not count_waiting_jobs(connection)
            self._wait_for_echo(mailbox)
            # One heartbeat late, so that a job that had just left the queue has been recorded.
            empty_at = ended_at if was_empty else None
            if not self._retry_query(
                self._store.extend_coverage, coverage_id, ended_at, now, empty_at
            ):
                return
            ended_at, was_empty = now, is_empty
            self._errors.clear_error()
            self.ready.set()
            if time.monotonic() >= cleanup_at:
                self._retry_query(self._store.delete_expired_rows)
                cleanup_at = time.monotonic() + _CLEANUP_SECONDS
            _drain_events(connection, _HEARTBEAT_SECONDS)

    def _wait_for_echo(self, mailbox: Any) -> None:
        """Broadcasts arrive in order, so this one proves that all earlier ones were handled."""
        self._has_echo = False
        mailbox.cast([self._node_name], "ping")
        while not self._has_echo:
            mailbox.connection.drain_events(timeout=_ECHO_TIMEOUT_SECONDS)

    def _handle_command(self, command: object, message: object) -> None:
        match command:
            case {"method": "ping", "destination": [name]} if name == self._node_name:
                self._has_echo = True
            case {"method": "revoke", "arguments": {"task_id": task_ids}}:
                self._retry_query(self._store.add_revocations, task_ids, {})
            case {"method": "revoke_by_stamped_headers", "arguments": {"headers": dict(stamps)}}:
                self._retry_query(self._store.add_revocations, None, stamps)
            case {"method": "revoke_by_stamped_headers", "arguments": {"headers": list(pairs)}}:
                for header, _, value in (str(pair).partition("=") for pair in pairs):
                    self._retry_query(self._store.add_revocations, None, {header: value})

    def _import_peer_revocations(self, mailbox: Any) -> None:
        """The application's own workers remember what was broadcast while Efface was stopped."""
        asked_at = datetime.now(UTC)
        with mailbox.connection.clone() as connection:
            peers = mailbox(connection)
            revoked = _merge_replies(peers.multi_call("revoked"), list)
            if not revoked:
                return
            statistics = _merge_replies(peers.call([*revoked], "stats", timeout=1), dict)
        for name, task_ids in revoked.items():
            self._retry_query(self._store.add_revocations, task_ids, {})
            if isinstance(uptime := statistics.get(name, {}).get("uptime"), int):
                age = timedelta(seconds=min(uptime, _PEER_RETENTION_SECONDS))
                self._retry_query(self._store.add_coverage, PEER, datetime.now(UTC) - age, asked_at)

    def _retry_query[**P, T](self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait for Postgres without unsubscribing: the broker buffers broadcasts meanwhile."""
        while True:
            try:
                return action(*args, **kwargs)
            except EffaceError as error:
                self._errors.log_error(error)
            time.sleep(_HEARTBEAT_SECONDS)


def _merge_replies(replies: list[dict[str, Any]], expected_type: type) -> dict[str, Any]:
    pairs = (pair for reply in replies for pair in reply.items())
    return {name: value for name, value in pairs if isinstance(value, expected_type)}


def _drain_events(connection: Any, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (remaining := deadline - time.monotonic()) > 0:
        try:
            connection.drain_events(timeout=remaining)
        except TimeoutError:
            return
