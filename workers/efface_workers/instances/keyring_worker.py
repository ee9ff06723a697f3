"""The worker of a keyring instance. In each scrub it destroys record keys, and then acks."""

import time
from collections.abc import Iterator

from efface_registry.db.pool import Connection
from efface_registry.repositories import installation, keyring, scrubs, slots
from efface_registry.repositories.cascade import PendingWork
from efface_registry.repositories.keyring import KeyRange
from efface_stores.keyring import KeyringReader
from efface_stores.protocol import Residue
from efface_workers.instances.keyring_copy import KeyringCopy
from efface_workers.instances.local_instances import mark_retired
from efface_workers.runtime.context import Context
from efface_workers.runtime.job_scheduler import UNTIL_NOTIFIED, Steps
from efface_workers.runtime.service_client import get_advertised_url
from efface_workers.runtime.worker import Worker

_PAGE_SIZE = 5000
_HOLDER_POLL_SECONDS = 0.001
_HOLDER_GRACE_SECONDS = 0.25
_PREPARED = "prepared"
_OPEN_WRITE = Residue(
    "a transaction that wrote records or called enqueue_forget is still open or prepared, and its "
    "keys must be destroyed if it rolls back. Scrubbing goes on when it ends",
    blocking=True,
)


class KeyringWorker(Worker):
    """Its file may be an older copy, so after opening it, it destroys every dead key again."""

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._copy = KeyringCopy(context, name)
        self._database_epoch: str | None = None
        self._is_database_checked = False
        self._is_reconciled = False
        self._is_retired = False
        self.scheduler.add_job(lambda _: not self._is_reconciled, self._reconcile_keys)
        self.scheduler.add_job(lambda _: True, self._sync_journal)
        self.database.on_connect = self._check_connection

    def _check_connection(self, connection: Connection) -> None:
        self.lock_instance(connection)
        self._is_database_checked = False

    def process_requests(self, work: PendingWork) -> None:
        raise AssertionError("A keyring acks when it scrubs, so it has no outbox rows")

    def process_pending_work(self) -> None:
        if not self._is_retired:
            super().process_pending_work()

    def prepare_store(self, work: PendingWork) -> bool:
        if not self._is_database_checked or self._database_epoch != work.database_epoch:
            self._check_database(work)
            return False
        if work.has_moving_slots and keyring.has_other_instance(self.database, work.instance_id):
            self._retire_instance()
        elif not self._copy.is_open():
            self._check_database(work)
            self._copy.open_file()
        return True

    def _check_database(self, work: PendingWork) -> None:
        """A reconnection alone needs no reconciliation, which reads every generation."""
        self.scheduler.discard_runs()
        if self._database_epoch != work.database_epoch or not self._copy.is_open():
            self._is_reconciled = False
        # Before any check can raise: another instance may erase its copy if this one is verified.
        if not self._copy.is_open():
            keyring.set_verified(self.database, self.name, False)
        # Before a repair, which may copy back destroyed keys from an instance at an earlier epoch.
        if not self._is_reconciled:
            scrubs.withdraw_scrub_reports(self.database, work.instance_id)
        self._copy.check_database()
        # A backup of the database may lack this instance's URL, or show it as unverified.
        url = get_advertised_url(self.context.settings)
        installation.advertise_instance(self.database, self.name, url)
        if self._is_reconciled:
            keyring.set_verified(self.database, self.name, True)
        self._database_epoch, self._is_database_checked = work.database_epoch, True

    def _run_next_job(self, work: PendingWork) -> bool:
        return not self._is_retired and super()._run_next_job(work)

    def _retire_instance(self) -> None:
        self._copy.erase_file()
        self._is_retired = slots.finish_draining(self.database, self.name, [])
        mark_retired(self.context.settings, self.name)

    def report_error(self, error: Exception) -> None:
        self._is_database_checked = False  # The cause may be a restore with no other symptom.
        super().report_error(error)

    def _sync_journal(self, work: PendingWork) -> Steps:
        self._copy.sync_journal()
        yield UNTIL_NOTIFIED

    def _reconcile_keys(self, work: PendingWork) -> Steps:
        # Epochs first: when their targets are cleared, their keys count as dead.
        epoch_keys = keyring.list_epoch_keys(self.database, 0, work.scrub_epoch)
        for _ in self._destroy_keys(epoch_keys, 0):
            yield None
        keyring.set_verified(self.database, self.name, True)
        self._is_reconciled = True

    def _destroy_keys(self, ranges: list[KeyRange], first_key_id: int) -> Iterator[int]:
        """Destroy `ranges`, and the dead keys from `first_key_id`. Yields the sweep's progress."""
        while True:
            dead = keyring.find_dead_keys(self.database, first_key_id, _PAGE_SIZE)
            self._copy.destroy_keys([*ranges, *dead.ranges])
            ranges, first_key_id = [], dead.next_key_id
            yield first_key_id
            if dead.is_last_page:
                return

    def _is_scrub_due(self, work: PendingWork) -> bool:
        return self._is_reconciled and super()._is_scrub_due(work)

    def scrub_store(self, work: PendingWork) -> Iterator[Residue | None]:
        yield from self._close_leases(work)
        epoch_keys = keyring.list_epoch_keys(self.database, work.rewritten_epoch, work.scrub_epoch)
        swept_key_id = work.swept_key_id
        for swept_key_id in self._destroy_keys(epoch_keys, work.swept_key_id):  # noqa: B007
            yield None
        keyring.ack_destruction(self.database, work, swept_key_id)

    def _close_leases(self, work: PendingWork) -> Iterator[Residue | None]:
        """Close all leases of key ids, and wait for the transactions that may commit under one."""
        closed_key_id, holders = keyring.close_leases(self.database)
        grace_deadline = time.monotonic() + _HOLDER_GRACE_SECONDS
        while holders:
            if time.monotonic() < grace_deadline:
                time.sleep(_HOLDER_POLL_SECONDS)
                yield None
            else:
                yield _OPEN_WRITE
            holders = keyring.list_lease_holders(self.database) & {*holders, _PREPARED}
        keyring.record_closed_leases(self.database, work, closed_key_id)

    def audit_store(self, work: PendingWork, findings: dict[str, int]) -> Iterator[None]:
        """Verify the file, and that every live record has its key. Damage is always repaired."""
        if page_count := self._copy.count_damaged_pages():
            findings["damaged_pages"] = page_count
            self._copy.close()
            return
        reader, after = KeyringReader(self._copy.directory), -1
        while key_ids := keyring.list_live_key_ids(self.database, after, _PAGE_SIZE):
            keys = reader.get_keys(key_ids)
            destroyed = [key_id for key_id, key in zip(key_ids, keys, strict=True) if key is None]
            if destroyed and (count := keyring.count_live_records(self.database, destroyed)):
                findings["unreadable"] = findings.get("unreadable", 0) + count
            after = key_ids[-1]
            yield None

    def close(self) -> None:
        self._copy.close()
