"""Handling the jobs that applications send as `efface.forget` tasks.

A job's message contains identifiers, so no unvalidated part of it is logged or stored.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from celery.exceptions import Reject
from celery.worker import state

from efface_registry.deadlines import start_clock
from efface_registry.digests import Digests
from efface_registry.errors import InvalidInput
from efface_registry.grace_periods import check_grace_period
from efface_registry.identifiers import DEFAULT_TENANT, check_code, check_key
from efface_registry.repositories import batch_control, batches, scheduling
from efface_registry.repositories.batches import Item
from efface_registry.repositories.revocations import RevocationStore
from efface_registry.repositories.subjects import SubjectResolver
from efface_workers.jobs.queue import FORGET_TASK
from efface_workers.runtime.context import Context
from efface_workers.runtime.logs import ErrorLogger
from efface_workers.scheduler.batch_processor import control_batch, process_batch

MAX_TARGETS = 10_000
LISTENER_TIMEOUT_SECONDS = 20
"""Without a listener, as when the broker denies it access, jobs with no delay must still run."""

_LIST_ARGUMENTS = ("subjects", "digests", "keys")
_ARGUMENTS = (
    *_LIST_ARGUMENTS,
    "tenant",
    "idempotency_key",
    "case",
    "received",
    "law",
    "grace_period",
    "id_type",
)
_CONTROL_ARGUMENTS = ("action", "tenant", "batch", "idempotency_key")
_JOB_ACTOR = "job"
_RETRY_SECONDS = 0.5
_UNKNOWN_REVOCATION = (
    "Efface was not listening for revocations during part of the task's delay, so the task may "
    "have been revoked. Send it again, with a new task id, if it is still required"
)

log = logging.getLogger("efface.jobs")


class JobHandler:
    """`role` is the source under which this process's RevocationListener records coverage."""

    def __init__(self, context: Context, role: str) -> None:
        self.context = context
        self._role = role
        self._revocations = RevocationStore(context.database, context.secret)

    def process_job(
        self, request: Any, positional: Sequence[object], arguments: Mapping[str, object]
    ) -> None:
        """Fence or refuse the job in the Celery `request`. Raises Reject if the worker stops."""
        revocations, task_id, due_at = (
            self._revocations,
            _parse_task_id(request.id),
            datetime.now(UTC),
        )
        stamps = request.stamps if isinstance(request.stamps, dict) else {}

        def run_job() -> None:
            if revocations.is_revoked(request.id, stamps):
                _cancel_job(self.context, task_id, arguments, "The task was revoked")
            elif request.eta and not revocations.is_delay_covered(
                request.id, due_at, has_stamps=bool(stamps)
            ):
                _cancel_job(self.context, task_id, arguments, _UNKNOWN_REVOCATION)
            else:
                _accept_job(self.context, task_id, positional, arguments)

        if request.eta:  # Let the listener record what was broadcast up to now.
            polls = iter(range(int(LISTENER_TIMEOUT_SECONDS / _RETRY_SECONDS), -1, -1))
            _retry_until_done(
                lambda: revocations.is_listening(self._role, after=due_at) or not next(polls)
            )
        _retry_until_done(run_job)

    def record_delayed_job(self, request: Any, **_: object) -> None:
        if request.eta:
            is_redelivered = bool(request.delivery_info.get("redelivered"))
            add_job = self._revocations.add_delayed_job
            with suppress(Reject):  # The worker is stopping, and returns the job to the queue.
                _retry_until_done(lambda: add_job(request.id, is_redelivered=is_redelivered))

    def refuse_unreadable_message(self, **_: object) -> None:
        reason = f"The message is not a Celery task named {FORGET_TASK}, in JSON"
        with suppress(Exception):
            _refuse_job(self.context, None, {}, reason)

    def refuse_expired_job(self, request: Any, **_: object) -> None:
        reason = "The task expired in the queue"
        with suppress(Exception):
            _refuse_job(self.context, _parse_task_id(request.id), request.kwargs, reason)


def _accept_job(
    context: Context,
    task_id: uuid.UUID | None,
    positional: Sequence[object],
    arguments: Mapping[str, object],
) -> None:
    """Fence the job's targets, or record its refusal. Both are idempotent."""
    try:
        if "action" in arguments and not positional:
            _control_batch(context, arguments)
            return
        if positional or arguments.keys() - _ARGUMENTS:
            raise InvalidInput(f"A job takes only these, by keyword: {', '.join(_ARGUMENTS)}")
        context.require_registered_stores()
        digests = _get_tenant_digests(context, arguments)
        clock = start_clock(arguments.get("received"), arguments.get("law"))
        resolver = SubjectResolver(context.database, digests).with_named_type(
            arguments.get("id_type")
        )
        items = [item.set_clock(clock) for item in _parse_items(resolver, arguments)]
        resolver.link_legacy_digests(item.name for item in items if item.name)
        key = arguments.get("idempotency_key")
        if key is None and task_id:
            key = str(task_id)  # A message that is delivered again is the same job.
        job = batches.make_submission(digests, "job", arguments.get("case"), key, task=task_id)
        job.grace_seconds = check_grace_period(
            arguments.get("grace_period"), (item.due for item in items)
        )
        job.needs_approval = bool(context.settings.require_approval)
        job.default_actor = _JOB_ACTOR
        number = batches.stage_batch(
            context.database, job, items, arguments.get("tenant") is not None
        )
    except InvalidInput as error:
        _refuse_job(context, task_id, arguments, str(error))
    else:
        process_batch(context, number)
        if context.settings.callback_url:
            scheduling.schedule_waiting_callback(context.database, number)


def _control_batch(context: Context, arguments: Mapping[str, object]) -> None:
    """Cancel or start an earlier batch. A message has no authenticated actor, so cannot approve."""
    database, digests = context.database, _get_tenant_digests(context, arguments)
    if arguments["action"] not in ("cancel", "start") or arguments.keys() - _CONTROL_ARGUMENTS:
        raise InvalidInput(
            f"action must be cancel or start, and takes only {', '.join(_CONTROL_ARGUMENTS[1:])}"
        )
    if ("batch" in arguments) == ("idempotency_key" in arguments):
        raise InvalidInput("action needs either batch or idempotency_key")
    if "batch" in arguments:
        batch_id = _parse_task_id(arguments["batch"])
    else:
        first_id = batches.derive_batch_id(digests, arguments["idempotency_key"])
        batch_id = batch_control.find_latest_batch_id(database, first_id)
    if not (batch := batch_id and batches.find_batch(database, digests.tenant, batch_id)):
        raise InvalidInput("This tenant has no batch with that id or idempotency_key")
    action: batch_control.Action = "cancel" if arguments["action"] == "cancel" else "start"
    control_batch(context, batch.number, action, _JOB_ACTOR)


def _refuse_job(
    context: Context, task_id: uuid.UUID | None, arguments: Mapping[str, object], reason: str
) -> None:
    """Record a refused job, so that it is listed and its callback is sent."""
    digests, case = Digests(context.secret, DEFAULT_TENANT), None
    with suppress(InvalidInput):
        digests = _get_tenant_digests(context, arguments)
    with suppress(InvalidInput):
        case = check_code(arguments.get("case"))
    key = task_id and f"refusal of {task_id}"
    job = batches.make_submission(digests, "job", case, key, task=task_id, refusal=reason)
    batches.stage_batch(context.database, job, [], True)
    log.error("Job %s was refused: %s", job.id, reason)


def _cancel_job(
    context: Context, task_id: uuid.UUID | None, arguments: Mapping[str, object], reason: str
) -> None:
    """Refuse a job, unless an earlier delivery of the same task was accepted."""
    if not scheduling.is_job_accepted(context.database, task_id):
        _refuse_job(context, task_id, arguments, reason)


def _get_tenant_digests(context: Context, arguments: Mapping[str, object]) -> Digests:
    tenant = arguments.get("tenant")
    name = DEFAULT_TENANT if tenant is None else check_key(tenant, "tenant")
    return Digests(context.secret, name)


def _parse_items(resolver: SubjectResolver, arguments: Mapping[str, object]) -> Iterator[Item]:
    targets: list[tuple[str, int, object]] = []
    for name in _LIST_ARGUMENTS:
        if not isinstance(values := arguments.get(name, []), list):
            raise InvalidInput(f"{name} must be a list")
        targets += [(name, index, target) for index, target in enumerate(values[: MAX_TARGETS + 1])]
    if not 0 < len(targets) <= MAX_TARGETS:
        raise InvalidInput(f"A job must name from 1 to {MAX_TARGETS:,} subjects, digests and keys")
    for row, (name, index, target) in enumerate(targets, 1):
        match name, target:
            case "subjects", _:
                yield batches.make_subject_item(
                    resolver, row, target, f"subjects[{index}]", arguments.get("id_type")
                )
            case "digests", _:
                yield batches.make_digest_item(resolver.digests, row, target, f"digests[{index}]")
            case _, [scope, key]:
                yield batches.make_key_item(resolver, row, scope, key)
            case _:
                raise InvalidInput(f"keys[{index}] must be a pair, [scope, key]")


def _parse_task_id(value: object) -> uuid.UUID | None:
    """Return `value` only if it is a UUID: any other task id may contain personal data."""
    with suppress(ValueError):
        return uuid.UUID(str(value))
    return None


def _retry_until_done(action: Callable[[], bool | None]) -> None:
    """Repeat `action` while it raises or returns False, since Celery acks a task that fails."""
    errors = ErrorLogger(log, "A job is waiting: %s")
    while True:
        try:
            if action() is not False:
                return
        except Exception as error:
            errors.log_error(error)
        if state.should_stop is not None or state.should_terminate is not None:
            raise Reject(requeue=True)
        time.sleep(_RETRY_SECONDS)
