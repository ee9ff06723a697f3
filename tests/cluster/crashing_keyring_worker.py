"""Runs a keyring instance that kills itself: crashing_keyring_worker.py HOME NAME.

HOME/crash holds the name of a step. The worker deletes that file and sends itself SIGKILL at that
step of its next repair or scrub. Its reconciliation destroys nothing, so that the scrub has to.
"""

import os
import signal
import sys
from pathlib import Path

from efface_registry.config.settings import load_settings
from efface_registry.repositories import keyring, scrubs
from efface_stores.keyring import KeyringWriter, tree_file
from efface_workers import main
from efface_workers.instances.keyring_copy import KeyringCopy
from efface_workers.instances.keyring_worker import KeyringWorker

home, name = sys.argv[1:]
crash_path = Path(home) / "crash"
crash_step = None


def crash_at(step):
    if step == crash_step:
        crash_path.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def install_hook(owner, function_name, step):
    original = getattr(owner, function_name)

    def call_with_hook(*arguments, **keywords):
        global crash_step
        if step in ("import", "close leases") and crash_path.exists():
            crash_step = crash_path.read_text()
        if step == "zero pages":
            crash_at(step)
        result = original(*arguments, **keywords)
        crash_at(step)
        return result

    setattr(owner, function_name, call_with_hook)


def skip_reconciliation(worker, work):
    worker._is_reconciled = True
    yield None


install_hook(KeyringCopy, "_import_copy", "import")
install_hook(keyring, "close_leases", "close leases")
install_hook(keyring, "record_closed_leases", "record")
install_hook(KeyringCopy, "sync_journal", "journal")
install_hook(tree_file, "write_zeros", "zero pages")  # Before it: the old seeds are still on disk.
install_hook(KeyringWriter, "destroy", "destroy")
install_hook(keyring, "ack_destruction", "ack")
install_hook(scrubs, "record_scrub", "report")
KeyringWorker._reconcile_keys = skip_reconciliation
main.run_role(load_settings(home), name)
