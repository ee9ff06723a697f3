"""Every Celery task, and the Celery applications that serve them.

`efface.process_pending_work` is the link between a client's forget and each store's purge:

1. The client commits the fence and one outbox row for each store instance in a single transaction
   (`efface/client/erasures.py`, `repositories/erasures.py`). It then sends this task to the queue
   `efface.INSTANCE` of each instance, through `WorkerNotifier`, which does not import Celery.
2. The task runs the instance's worker loop. The loop reads the unacked requests from the outbox,
   writes them to the journal, and passes them to the worker's `process_requests`.
3. `process_requests` purges the store and acks: see `instances/index_worker.py` for a store that
   Efface fills, and `instances/connector_worker.py` for a connected store.

That message is only a notification. The work is in Postgres, and the relay resends the task to
every instance with pending work, so a lost, repeated or reordered message is harmless.

`efface.forget` is public: other applications send it by name, through their own broker. Its message
is the only copy of the request, so it is acked late, once the request is fenced.
"""

from typing import TYPE_CHECKING, Any

from celery import signals
from kombu import Exchange, Queue

from efface_workers.celery_app import create_app
from efface_workers.jobs.queue import FORGET_TASK, QUEUE, get_transport_options
from efface_workers.runtime.notifier import PENDING_WORK_TASK, TRANSPORT_OPTIONS, get_queue_name
from efface_workers.runtime.worker import Worker

if TYPE_CHECKING:
    from efface_workers.jobs.handler import JobHandler


def create_instance_app(broker_url: str, worker: Worker) -> Any:
    """Create the application that serves `efface.process_pending_work` for `worker`'s instance."""
    queue = Queue(get_queue_name(worker.name), Exchange(""), no_ack=True, max_length=1000)
    app = create_app(broker_url, queue, TRANSPORT_OPTIONS | {"ack_emulation": False})

    def process_pending_work(instance: str, position: int) -> None:
        worker.process_pending_work()

    app.task(name=PENDING_WORK_TASK, shared=False, lazy=False)(process_pending_work)
    return app


def create_jobs_app(broker_url: str, handler: JobHandler) -> Any:
    """Create the application that serves `efface.forget` on the queue `efface.jobs`."""
    queue = Queue(QUEUE, Exchange(QUEUE), routing_key=QUEUE)
    app = create_app(broker_url, queue, get_transport_options(handler.context.settings))
    app.conf.worker_prefetch_multiplier = 1

    def forget(task: Any, /, *positional: object, **arguments: object) -> None:
        handler.process_job(task.request, positional, arguments)

    app.task(name=FORGET_TASK, bind=True, acks_late=True, shared=False, lazy=False)(forget)
    signals.task_unknown.connect(handler.refuse_unreadable_message, weak=False)
    signals.task_rejected.connect(handler.refuse_unreadable_message, weak=False)
    signals.task_received.connect(handler.record_delayed_job, weak=False)
    signals.task_revoked.connect(handler.refuse_expired_job, weak=False)
    return app
