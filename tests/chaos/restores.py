"""Backs up the database, lets clients work, and restores the backup under the current journal."""

import contextlib
import shutil
import subprocess
import time

from harness import wait_until

from chaos.history import Batch, Forget, Hold, Link, Release, Restore, Write

RESTORED_CALL_TYPES = (Write, Forget, Hold, Release, Link, Batch)
"""At least one call of each type is acknowledged between a backup and its restore."""
_JOURNAL_TIMEOUT_SECONDS = 120


class BackupRestorer:
    def __init__(self, cluster, pool):
        self._cluster, self._state, self._stop_event = cluster, pool.state, pool.stop_event
        self._session = pool.open_memory().session
        self._data_directory = cluster.processes["postgres"].data_directory
        self._backup_directory = cluster.backup_directory / "postgres"

    def run_cycle(self):
        """Return False if the run stopped before the restore."""
        backup_start = time.monotonic()
        with self._stop_database():
            _replace_directory(self._backup_directory, source=self._data_directory)
            backup_end, first_index = time.monotonic(), len(self._state.history)
        while not self._has_required_calls(first_index, backup_end):
            if self._stop_event.wait(0.5):
                return False
        # An entry that is not in the journal yet cannot survive a restore. So block ledger
        # changes, and wait until Efface itself has journalled them. Reads and writes continue.
        with self._state.ledger_lock.acquire_exclusive():
            wait_until(self._is_journal_current, _JOURNAL_TIMEOUT_SECONDS)
            start = time.monotonic()
            with self._stop_database():
                journal_position = self._session.journal.read_last_entry().position
                _replace_directory(self._data_directory, source=self._backup_directory)
                self._state.restore_count += 1
                self._state.history.append(
                    Restore(
                        start=start,
                        end=time.monotonic(),
                        backup_start=backup_start,
                        backup_end=backup_end,
                        journal_position=journal_position,
                    )
                )
        return True

    @contextlib.contextmanager
    def _stop_database(self):
        self._cluster.wait_for_processes(["postgres"])
        with self._cluster.disks["postgres"].capacity_lock, self._cluster.restart_locks["postgres"]:
            self._cluster.processes["postgres"].stop()
            yield

    def _has_required_calls(self, first_index, min_start):
        """Whether each call type, a held forget and an HTTP forget were acknowledged."""
        calls = [
            event
            for event in self._state.history[first_index:]
            if isinstance(event, RESTORED_CALL_TYPES)
            and event.outcome == "done"
            and event.start > min_start
        ]
        forgets = [call for call in calls if isinstance(call, Forget)]
        return (
            set(map(type, calls)) == set(RESTORED_CALL_TYPES)
            and any(forget.status == "held" for forget in forgets)
            and any(forget.interface == "http" for forget in forgets)
        )

    def _is_journal_current(self):
        """A batch from an application's transaction enters the ledger when a worker sees it."""
        [(head, has_queued_transaction)] = self._session.database.fetch_rows(
            """
            SELECT efface.get_ticket(),
                EXISTS (SELECT FROM efface.batches
                    WHERE source = 'transaction' AND processed_count < size)
            """
        )
        return (
            not has_queued_transaction and self._session.journal.read_last_entry().position >= head
        )


def _replace_directory(directory, source):
    shutil.rmtree(directory, ignore_errors=True)
    subprocess.run(["cp", "-a", source, directory], check=True)
