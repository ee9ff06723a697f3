"""Installation checks. Each failed check states the problem and its remedy."""

import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPException

import efface
from efface.client.session import Session
from efface.diagnostics.check import Check
from efface.diagnostics.keyring_checks import check_keyring
from efface.messages import OUTAGE_REMEDIES
from efface.plans import check_store_plan
from efface_registry.config import keys
from efface_registry.config.settings import Settings, load_settings
from efface_registry.db.pool import Database
from efface_registry.repositories import batches, installation, server
from efface_registry.repositories.revocations import RevocationStore
from efface_stores.protocol import StoreError
from efface_workers.instances.embedding import check_model
from efface_workers.instances.store_config import load_store_config
from efface_workers.instances.store_names import BUILT_IN_ROLES
from efface_workers.jobs.queue import list_backlogs
from efface_workers.main import JOBS, SCHEDULER, SEARCH
from efface_workers.runtime.logs import describe_error
from efface_workers.runtime.service_client import get_advertised_url, ping

_LOW_DISK_BYTES = 512 * 1024 * 1024
_HEARTBEAT_TIMEOUT = timedelta(seconds=10)


def run_checks(home: str | None) -> Iterator[Check]:
    """Yield the result of every check of the installation in `home`."""
    try:
        settings = load_settings(home)
        if not settings.database_url:
            yield from _check_programs()
        client = efface.connect(home)
    except efface.EffaceError as error:
        yield Check("database", "problem", str(error))
        return
    with client:
        yield Check("database", "ok", "the schema is current, and the digest key is its own")
        yield from _check_server("server", client.session.database)
        if client.session.replicas:
            yield from _check_server("replica server", client.session.replicas.server)
        yield from _check_files(client.session)
        yield from _check_workers(client)
        yield from _check_connected_stores(client)
        yield from check_jobs(client.session)
        yield from _check_callbacks(client.session)
        yield _check_search(client)
        yield _check_model(client.session)
        yield from check_keyring(client.session, client.status())


def is_worker_alive(home: str | None, role: str) -> bool:
    """Return whether the process that `efface worker ROLE` runs for `role` is responding."""
    with efface.connect(home) as client:
        if role == SEARCH:
            if not (url := get_advertised_url(client.session.settings)):
                raise efface.SetupError("The search service needs search_listen")
            with suppress(OSError, HTTPException):
                ping(url)
                return True
            return False
        if role == JOBS:
            return _is_jobs_worker_alive(client.session)
        status = client.status()
    instance = status.primary if role == SCHEDULER else status.stores.get(role)
    if instance is None:
        raise efface.InvalidInput(f"ROLE must be {SCHEDULER}, {SEARCH}, {JOBS} or a store")
    return instance.alive


def _check_programs() -> Iterator[Check]:
    from efface.local import programs

    for name, find_program in (
        ("postgres", programs.find_postgres),
        ("redis", programs.find_redis),
    ):
        try:
            yield Check(name, "ok", str(find_program()))
        except efface.SetupError as error:
            yield Check(name, "problem", str(error))


def _check_server(name: str, database: Database) -> Iterator[Check]:
    try:
        problems = server.find_unsafe_settings(database)
    except efface.EffaceError as error:
        problems = [str(error)]
    yield from (Check(name, "problem", text) for text in problems)
    if not problems:
        yield Check(name, "ok", "it is reachable, and fsync is on")


def _check_files(session: Session) -> Iterator[Check]:
    settings = session.settings
    try:
        keys.read_signing_key(settings)
    except efface.SetupError as error:
        yield Check("signing key", "problem", str(error))
    if (settings.keys_directory / keys.DIGEST_KEY).stat().st_mode & 0o004:
        yield Check(
            "keys", "warning", f"anyone may read them: chmod -R o= {settings.keys_directory}"
        )
    if settings.home.is_dir() and shutil.disk_usage(settings.home).free < _LOW_DISK_BYTES:
        yield Check(
            "disk", "problem", "under 512 MB are free, and scrubbing needs space to copy files"
        )


def _check_workers(client: efface.Client) -> Iterator[Check]:
    is_broker_reachable = client.session.notifier.notify_workers(["primary"])
    status = client.status()
    if not is_broker_reachable:
        yield Check("broker", "problem", "it cannot be reached: check broker_url, or `efface up`")
    elif status.outage == "broker":
        detail = f"the scheduler cannot reach it: {OUTAGE_REMEDIES['broker']}"
        yield Check("broker", "problem", detail)
    else:
        yield Check("broker", "ok", "it accepts messages")
    if status.outage == "scheduler":
        yield Check("scheduler", "problem", f"it is unresponsive: {OUTAGE_REMEDIES['scheduler']}")
    for store in (status.primary, *status.stores.values()):
        role = "scheduler" if store.role == "primary" else store.name
        if role == status.outage:
            continue
        if not store.alive and status.outage:
            detail = f"its state is unknown until the {status.outage} responds"
            yield Check(store.name, "warning", detail)
        elif not store.alive:
            detail = f"its worker is unresponsive: run `efface up`, or `efface worker {role}`"
            yield Check(store.name, "problem", detail)
        elif store.failing:
            yield Check(store.name, "problem", f"its work fails: {store.last_error}")
        elif store.findings:
            detail = "its last audit found differences: run `efface audit --repair`"
            yield Check(store.name, "warning", detail)
        else:
            yield Check(store.name, "ok", "its worker is responding")
    yield from (Check("residue", "problem", line) for line in status.residue)
    if status.unscrubbed_seconds > client.session.settings.scrub_deadline_seconds:
        detail = (
            f"the request at position {status.scrub_watermark + 1} is unscrubbed after "
            f"{status.unscrubbed_seconds:.0f} s; scrub_deadline_seconds is "
            f"{client.session.settings.scrub_deadline_seconds:g}"
        )
        yield Check("scrub deadline", "problem", detail)


def _check_connected_stores(client: efface.Client) -> Iterator[Check]:
    settings, registered = client.session.settings, client.status().stores
    built_in = {name for name, store in registered.items() if store.store in BUILT_IN_ROLES}
    for name in sorted((registered.keys() - built_in) | settings.stores.keys()):
        if name not in registered:
            yield Check(name, "problem", "no forget reaches it yet: run `efface up` or `migrate`")
        elif name not in settings.stores:
            remedy = f"put it back, or run `efface stores retire {name} --dead`"
            yield Check(name, "problem", f"it has left the settings: {remedy}")
        elif registered[name].role == "connected":
            plan_checks = list(_check_plan(settings, name))
            yield from plan_checks
            if any(check.result == "problem" for check in plan_checks):
                continue
            try:
                with closing(load_store_config(settings, name).create_store()) as connector:
                    connector.check()
                    scrub_obstacles = list(connector.find_scrub_obstacles())
            except Exception as error:  # Client libraries raise their own exception types.
                yield Check(name, "problem", describe_error(error))
            else:
                problems = [residue.text for residue in scrub_obstacles if not residue.external]
                yield from (Check(name, "problem", text) for text in problems)
                if not problems:
                    copies = [f". Certificates state that {copy.text}" for copy in scrub_obstacles]
                    yield Check(name, "ok", "its connector can purge it" + "".join(copies))


def _check_plan(settings: Settings, name: str) -> Iterator[Check]:
    store = settings.stores[name]
    if store.get("type") not in ("sql", "postgres"):
        return
    findings = check_store_plan(settings, load_store_config(settings, name)).findings
    if store["type"] == "postgres":  # Its `check` reports the errors.
        grouped_tables = {
            other.get("table")
            for other_name, other in settings.stores.items()
            if other_name != name
            and all(other.get(key) == store.get(key) for key in ("type", "url", "tenant"))
        }
        findings = [
            finding
            for finding in findings
            if finding.severity == "warning"
            and finding.kind != "index"
            and finding.table not in grouped_tables
        ]
    for finding in findings:
        detail = ". ".join(filter(None, (finding.message, finding.statement)))
        yield Check(name, "problem" if finding.severity == "error" else "warning", detail)


def check_jobs(session: Session) -> Iterator[Check]:
    """Report the jobs that wait in a queue which no worker reads."""
    if not session.settings.jobs_broker_url:
        return
    try:
        backlogs = list_backlogs(session.settings)
    except efface.EffaceError as error:
        yield Check(JOBS, "problem", f"its queues could not be inspected. {error}")
        return
    problems = [
        f"the queue {backlog.name!r} is unread (jobs waiting: {backlog.job_count:,}): copy the "
        "sender's global_keyprefix, sep and priority_steps to jobs_transport_options"
        for backlog in backlogs
        if not backlog.is_consumed
    ]
    job_count_text = (
        f"jobs waiting: {sum(backlog.job_count for backlog in backlogs if backlog.is_consumed):,}"
    )
    if not _is_jobs_worker_alive(session):
        remedy = f"run `efface up`, or `efface worker {JOBS}`"
        problems.append(
            f"its worker is unresponsive, so the queue is unread ({job_count_text}): {remedy}"
        )
    yield from (Check(JOBS, "problem", text) for text in problems)
    if not problems:
        yield Check(JOBS, "ok", f"its worker reads the queue ({job_count_text})")


def _is_jobs_worker_alive(session: Session) -> bool:
    return RevocationStore(session.database, session.secret).is_listening(
        JOBS, datetime.now(UTC) - _HEARTBEAT_TIMEOUT
    )


def _check_callbacks(session: Session) -> Iterator[Check]:
    failures = batches.count_callback_failures(session.database).items()
    for error, count in failures:
        yield Check("callbacks", "problem", f"{count:,} undelivered. {error}")


def _check_search(client: efface.Client) -> Check:
    try:
        client.search("doctor:probe", "probe", mode="keyword")
    except efface.EffaceError as error:
        return Check("search", "problem", f"{error}. Run `efface up`, or `efface worker search`")
    return Check("search", "ok", "it is responding")


def _check_model(session: Session) -> Check:
    from efface_stores.vector.embedder import load_embedder

    model, dimension = installation.get_model_and_dimension(session.database)
    if session.settings.dimension == dimension and model is None:
        return Check("model", "ok", f"no text has been embedded; vectors have {dimension} numbers")
    try:
        embedder = load_embedder(session.settings.model, session.settings.embedder)
        check_model(embedder, model, dimension)
    except (efface.SetupError, StoreError) as error:
        return Check("model", "problem", str(error))
    if session.settings.dimension not in (None, dimension):
        detail = f"the stored vectors have {dimension} dimensions: see `efface migrate --re-embed`"
        return Check("model", "problem", detail)
    return Check("model", "ok", f"{embedder.name}, {dimension} dimensions")
