"""An independent implementation of the keyring's derivation, and hooks on its I/O calls."""

import hmac
import os
import re
import signal
import stat
import traceback
from contextlib import contextmanager
from unittest import mock

from efface_stores.keyring import KeyringWriter, create_keyring

KEY_ID_LIMIT = 2**56
SECTOR_SIZE = 512
IO_CALLS = ("pwrite", "fsync", "ftruncate", "rename", "unlink")


def create_known_keyring(directory, root_seed):
    """Create a keyring whose root is `root_seed`."""
    urandom = os.urandom
    with mock.patch("os.urandom", lambda size: root_seed if size == 32 else urandom(size)):
        return create_keyring(directory)


def derive_seed(seed, seed_level, key_id, target_level=0):
    for level in range(seed_level - 1, target_level - 1, -1):
        seed = hmac.digest(seed, bytes([key_id >> 4 * level & 15]), "sha256")
    return seed


def destroy_ranges(directory, ranges):
    with KeyringWriter(directory) as writer:
        writer.destroy(ranges)


def read_windows(directory):
    """Return every 32-byte window of every file in `directory`."""
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    contents = [re.sub(b"\0" * 33 + b"+", bytes(32), data) for data in contents]  # Same windows.
    return {data[offset : offset + 32] for data in contents for offset in range(len(data) - 31)}


def derive_ancestors(root_seed, key_ids):
    """Return the keys of `key_ids`, and all their ancestor seeds."""
    ancestors = {root_seed}
    for key_id in key_ids:
        seed = root_seed
        for level in range(14, 0, -1):
            seed = derive_seed(seed, level, key_id, level - 1)
            ancestors.add(seed)
    return ancestors


@contextmanager
def intercept_io(before_call):
    """Call `before_call(name, arguments)` before each I/O call, except for those it makes."""
    is_in_hook = False

    def wrap_call(name, original):
        def call_with_hook(*arguments, **keywords):
            nonlocal is_in_hook
            if not is_in_hook:
                is_in_hook = True
                try:
                    before_call(name, arguments)
                finally:
                    is_in_hook = False
            return original(*arguments, **keywords)

        return call_with_hook

    with mock.patch.multiple(os, **{name: wrap_call(name, getattr(os, name)) for name in IO_CALLS}):
        yield


def run_until_killed(operation, kill_step, directory, power_loss_rng=None):
    """Run `operation` in a child that is killed before I/O call `kill_step`. Return if it was.

    With `power_loss_rng`, each sector of the files in `directory` keeps either its current content
    or its content at the last fsync, and so does each file's size.
    """
    if child_pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    try:
        synced_contents = {path.stat().st_ino: path.read_bytes() for path in directory.glob("*")}
        call_count = 0

        def kill_at_step(name, arguments):
            nonlocal call_count
            if call_count == kill_step:
                if power_loss_rng:
                    for path in directory.glob("*"):
                        synced = synced_contents.get(path.stat().st_ino, b"")
                        _drop_unsynced_sectors(path, synced, power_loss_rng)
                os.kill(os.getpid(), signal.SIGKILL)
            call_count += 1
            if name == "fsync" and stat.S_ISREG((status := os.fstat(arguments[0])).st_mode):
                synced_contents[status.st_ino] = os.pread(arguments[0], status.st_size, 0)

        with intercept_io(kill_at_step):
            operation()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _drop_unsynced_sectors(path, synced, rng):
    current = path.read_bytes()
    size = rng.choice([len(synced), len(current)])
    drop_probability = rng.choice([0.1, 0.5, 0.9])
    sectors = []
    for offset in range(0, size, SECTOR_SIZE):
        is_dropped = offset >= len(current) or rng.random() < drop_probability
        source = synced if is_dropped else current
        sectors.append(source[offset : offset + SECTOR_SIZE].ljust(SECTOR_SIZE, b"\0"))
    path.write_bytes(b"".join(sectors)[:size])
