"""The audit of a connected store: its check, its external copies, and forgotten people in it."""

from collections.abc import Iterator
from contextlib import closing

from efface_registry.errors import Unavailable
from efface_registry.repositories import audits
from efface_registry.repositories.cascade import PendingWork
from efface_stores.protocol import PlanDrift
from efface_workers.instances.forgotten_people import ForgottenPeopleScan
from efface_workers.instances.store_config import StoreConfig
from efface_workers.runtime.worker import Worker


def audit_connector(
    worker: Worker, config: StoreConfig, work: PendingWork, findings: dict[str, int]
) -> Iterator[None]:
    """Count the store's faults in `findings`, and yield between steps. It repairs nothing."""
    try:
        with closing(config.create_store()) as connector:
            connector.check()
            obstacles = list(connector.find_scrub_obstacles())
    except Exception as error:  # A connector's library has errors of its own.
        worker.report_error(error)
        findings["drift" if isinstance(error, PlanDrift) else "unusable"] = 1
    else:
        worker.record_external_copies(work, obstacles, is_exhaustive=True)
    scan = ForgottenPeopleScan(worker.context, config)
    try:
        yield from scan.run_steps()
    except Unavailable:
        raise  # The registry is down, so the audit is repeated.
    except Exception as error:
        scan.unscanned_reason = "listing its ids failed"
        if not findings:
            worker.report_error(error)
            findings["unlisted"] = 1
    audits.record_unscanned_reason(worker.database, work.instance_id, scan.unscanned_reason)
    if people_count := len(scan.people) + len(scan.unverified):
        findings["forgotten_people"] = people_count
