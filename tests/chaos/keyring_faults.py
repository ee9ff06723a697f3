"""Faults in the files of a keyring instance. Each lasts until its worker has recovered."""

import shutil
import tempfile
import time
from pathlib import Path

from harness import wait_until
from keyring_files import copy_keyring

from chaos.cluster import KEYRINGS
from chaos.file_damage import corrupt_file, truncate_file
from efface_stores.keyring import FILE_NAME, KeyringWriter

_RECOVERY_TIMEOUT_SECONDS = 300


class KeyringFaults:
    KINDS = ("truncate keyring", "corrupt keyring", "roll back keyring", "lose keyring")

    def __init__(self, cluster, pool):
        self._cluster, self._stop_event = cluster, pool.stop_event
        self._memory = pool.open_memory()
        self._database = self._memory.session.database
        self._old_copies = [cluster.backup_directory / name for name in ("initial", "recent")]
        for directory in self._old_copies:
            copy_keyring(cluster.home / KEYRINGS[0], directory)
        methods = (truncate_file, corrupt_file, self._roll_back_file, self._lose_files)
        self._methods = dict(zip(self.KINDS, methods, strict=True))

    def inject_fault(self, kind, name, generator):
        """Half of the faults occur while the worker is stopped."""
        path = self._cluster.home / name / FILE_NAME
        with self._cluster.lock_files(name, stops_worker=generator.random() < 0.5):
            self._methods[kind](path, generator)
        self._wait_for_scrub(name)
        wait_until(lambda: self._repair_by_audit(path.parent), _RECOVERY_TIMEOUT_SECONDS)
        if kind == "lose keyring":
            copy_keyring(path.parent, self._old_copies[-1])
        return True

    def _roll_back_file(self, path, generator):
        temporary_path = path.with_name("older-copy")
        shutil.copy(generator.choice(self._old_copies) / FILE_NAME, temporary_path)
        temporary_path.rename(path)

    def _lose_files(self, path, generator):
        for lost_path in list(path.parent.iterdir()):
            lost_path.unlink(missing_ok=True)

    def _wait_for_scrub(self, name):
        """Wait until the worker has finished a scrub epoch that opened after the fault."""
        [(last_epoch,)] = wait_until(
            lambda: self._database.fetch_rows("SELECT scrub_epoch FROM efface.installation"),
            _RECOVERY_TIMEOUT_SECONDS,
        )

        def has_scrubbed():
            time.sleep(0.3)
            if self._stop_event.is_set():  # No client is left to cause a scrub.
                self._database.call_function("open_scrub_epoch", True)
            query = "SELECT scrubbed_epoch > %s FROM efface.instances WHERE name = %s"
            return self._database.fetch_value(query, last_epoch, name)

        wait_until(has_scrubbed, _RECOVERY_TIMEOUT_SECONDS)

    def _repair_by_audit(self, directory):
        """Return whether the file is intact. Only an audit finds damage that no scrub reads."""
        if _is_intact(directory / FILE_NAME):
            return True
        self._memory.audit(timeout=5)
        return False


def _is_intact(path):
    """Whether a restarted worker would keep the file, and not copy the other instance's.

    That one may be rolled back by then.
    """
    with tempfile.TemporaryDirectory() as directory:
        try:
            shutil.copy(path, directory)
        except FileNotFoundError:
            return False
        with KeyringWriter(Path(directory)) as writer:
            return not writer.find_damage()
