"""The entry point of each long-running process, by role."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing

from efface_registry.config.settings import Settings
from efface_registry.errors import SetupError, Unavailable
from efface_registry.repositories import installation
from efface_workers.instances import local_instances, store_factory
from efface_workers.instances.store_names import EMBEDDING_CACHE, KEYRING
from efface_workers.runtime import logs
from efface_workers.runtime.context import Context
from efface_workers.runtime.worker import Worker

SCHEDULER = "scheduler"
SEARCH = "search"
JOBS = "jobs"


def list_roles(settings: Settings) -> list[str]:
    """Return the roles of a single-host installation."""
    instances = [*local_instances.list_instances(settings), *settings.stores]
    return [*instances, SCHEDULER, SEARCH, *([JOBS] if settings.jobs_broker_url else [])]


def run_role(settings: Settings, role: str) -> None:
    """Run `role` until SIGTERM."""
    os.umask(0o077)
    logs.configure_logging(role)
    if role == SEARCH:
        from efface_workers.rpc.server import serve_searches

        serve_searches(settings, on_ready=lambda: declare_ready(settings, role))
        return
    with closing(Context(settings, f"efface {role}")) as context:
        context.journal.is_owner = True
        # A restore drill must not purge production stores. A keyring worker reports this itself.
        if context.journal.path.exists() and role.partition("-")[0] != KEYRING:
            attachment = context.journal.attachment
            _retry_until_available(lambda: attachment.require_attached(context.database))
        if role == SCHEDULER:
            _run_scheduler(context)
        elif role == JOBS:
            _run_jobs(context)
        elif _retry_until_available(
            lambda: installation.is_instance_retired(context.database, role)
        ):
            local_instances.run_retired_worker(
                settings, role, on_ready=lambda: declare_ready(settings, role)
            )
        else:
            _run_worker(context, role, _create_store_worker(context, role))


def declare_ready(settings: Settings, role: str) -> None:
    settings.run_directory.mkdir(parents=True, exist_ok=True)
    (settings.run_directory / f"{role}.ready").write_text(str(os.getpid()))


def _run_scheduler(context: Context) -> None:
    # Imported before the relay starts: two threads that import kombu at once can deadlock.
    import efface_workers.tasks  # noqa: F401
    from efface_workers.instances.primary_worker import PrimaryWorker
    from efface_workers.jobs.revocation_listener import RevocationListener
    from efface_workers.scheduler import batch_processor
    from efface_workers.scheduler.relay import Relay

    if context.settings.jobs_broker_url:  # Records revocations while the jobs worker is down.
        RevocationListener(context, SCHEDULER).start_thread()
    stop = threading.Event()
    Relay(context).start_thread(stop)
    batch_processor.start_threads(context, stop)
    try:
        _run_worker(context, SCHEDULER, PrimaryWorker(context))
    finally:
        stop.set()


def _run_jobs(context: Context) -> None:
    from efface_workers.celery_app import run_consumer
    from efface_workers.jobs import handler
    from efface_workers.jobs.revocation_listener import RevocationListener
    from efface_workers.tasks import create_jobs_app

    if not (broker_url := context.settings.jobs_broker_url):
        raise SetupError("The jobs worker needs the jobs_broker_url setting")
    app = create_jobs_app(broker_url, handler.JobHandler(context, JOBS))
    listener = RevocationListener(context, JOBS)
    listener.start_thread()
    listener.ready.wait(handler.LISTENER_TIMEOUT_SECONDS)
    run_consumer(app, lambda: declare_ready(context.settings, JOBS))


def _create_store_worker(context: Context, name: str) -> Worker:
    from efface_workers.instances.connector_worker import ConnectorWorker
    from efface_workers.instances.index_worker import IndexWorker
    from efface_workers.instances.keyring_worker import KeyringWorker
    from efface_workers.instances.store_config import load_store_config
    from efface_workers.runtime.service_client import get_advertised_url

    search_url = get_advertised_url(context.settings)
    instance = _retry_until_available(
        lambda: installation.advertise_instance(context.database, name, search_url)
    )
    if instance is None:
        raise SetupError(
            f"{name} is not {SCHEDULER}, {SEARCH}, {JOBS} or a store in `efface status`"
        )
    store, role = instance
    if role == "connected":
        return ConnectorWorker(context, load_store_config(context.settings, name))
    context.database.close()  # The worker's own connection takes the instance's lock.
    if role == "keyring":
        return KeyringWorker(context, name)
    open_store = store_factory.get_store_opener(context.settings, store, name)
    return IndexWorker(
        *(context, name, open_store),
        needs_vectors=store == EMBEDDING_CACHE,
        needs_ciphertext=role == "replica",
    )


def _run_worker(context: Context, role: str, worker: Worker) -> None:
    from efface_workers.celery_app import run_consumer
    from efface_workers.tasks import create_instance_app

    def on_ready() -> None:
        worker.process_pending_work()
        declare_ready(context.settings, role)

    with closing(worker):
        if not context.settings.broker_url:
            raise SetupError("A worker needs the broker_url setting")
        run_consumer(create_instance_app(context.settings.broker_url, worker), on_ready)


def _retry_until_available[T](action: Callable[[], T]) -> T:
    """Retry `action` while it raises Unavailable: a worker can start before its database."""
    while True:
        try:
            return action()
        except Unavailable:
            time.sleep(0.25)
