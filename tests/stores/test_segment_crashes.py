"""Stops the writer at each system call that changes the disk, with one run for each."""

import errno
import itertools
import os
import random
import shutil
import signal
import stat
from contextlib import contextmanager

import pytest
from store_helpers import make_entries, processes

SYSTEM_CALLS = "pwrite", "fsync", "replace", "ftruncate", "unlink"
ALL_GENERATIONS = range(1, 20)
LIVE = set(range(2, 14))
SECTOR_BYTES = 64
"""Smaller than a real sector, so that small files tear in many places."""


class Killed(BaseException):
    pass


class SimulatedDisk:
    """Tracks each file's contents at its last fsync, and the names at the directory's last."""

    def __init__(self, directory):
        self._directory = directory
        self._contents = {path.stat().st_ino: path.read_bytes() for path in directory.iterdir()}
        self._inodes = self._list_inodes()
        self._retained = []

    def _list_inodes(self):
        return {path: path.stat().st_ino for path in self._directory.iterdir()}

    def record_fsync(self, descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            self._inodes = self._list_inodes()
        for path, inode in self._list_inodes().items():
            if inode == status.st_ino:
                self._contents[inode] = path.read_bytes()

    def retain_inodes(self):
        """Keep the files open, so that a new file cannot reuse a deleted one's inode number."""
        self._retained += [path.open("rb") for path in self._directory.iterdir()]

    def lose_power(self, rng, survival_probability):
        """Revert unsynced names, and each unsynced sector that does not survive."""
        current = {inode: path.read_bytes() for path, inode in self._list_inodes().items()}
        shutil.rmtree(self._directory)
        self._directory.mkdir()
        for path, inode in self._inodes.items():
            old = self._contents.get(inode, b"")
            new = current.get(inode, old)
            size = len(new if rng.random() < survival_probability else old)
            versions = old.ljust(size, b"\0"), new.ljust(size, b"\0")
            sectors = (
                versions[rng.random() < survival_probability][start : start + SECTOR_BYTES]
                for start in range(0, size, SECTOR_BYTES)
            )
            path.write_bytes(b"".join(sectors)[:size])

    def close(self):
        for file in self._retained:
            file.close()


@contextmanager
def fail_at_call(call_index, error, disk):
    """Allow `call_index` calls. Tear the next if it is a write, and fail it and all later ones."""
    counter = itertools.count()

    def wrap_call(name, real_call):
        def call(*arguments, **options):
            disk.retain_inodes()
            if (index := next(counter)) < call_index:
                if name == "fsync":
                    return disk.record_fsync(*arguments)
                return real_call(*arguments, **options)
            if name == "pwrite" and index == call_index:
                descriptor, data, offset = arguments
                real_call(descriptor, data[: len(data) // 2], offset)
            raise error

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in SYSTEM_CALLS:
            patch.setattr(os, name, wrap_call(name, getattr(os, name)))
        yield


def fill_store(store):
    """Leave a large segment with a purged row, and a buffer that one more row would fill."""
    store.add(make_entries(1, range(1, 11)))
    store.add(make_entries(1, [11, 12]))
    store.add(make_entries(1, [13]) + make_entries(2, [15, 16]))
    store.purge({1: [1], 2: [15, 16]})


# Each operation, and the generations that it adds or removes.
OPERATIONS = {
    "merge": (lambda store: store.add(make_entries(1, [14])), {14}),
    "purge": (lambda store: store.purge({1: [2, 11, 13]}), {2, 11, 13}),
    "redaction": (lambda store: list(store.scrub([1, 2])), set()),
    "rewrite": (
        lambda store: (store.purge({1: range(2, 9)}), list(store.scrub([1, 2]))),
        set(range(2, 9)),
    ),
    "compaction": (lambda store: list(store.compact()), set()),
    "drop": (lambda store: store.drop(1), LIVE),
}


def check_recovery(harness, store, allowed_states):
    """The state is that before or after the operation, and a scrub then leaves no other bytes."""
    generations = store.generations(1)
    assert set(generations) in allowed_states
    assert not store.needs_reconciliation
    assert store.purge({1: [4, 14]}) == {4, 14}.intersection(generations)
    list(store.scrub([1, 2]))
    expected = [generation for generation in generations if generation not in (4, 14)]
    assert sorted(harness.find_residue(ALL_GENERATIONS)) == expected
    list(store.compact())
    assert store.generations(1) == harness.create_finder()(1) == expected
    assert len(harness.list_files()) == 2


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("failure", ["kill", "full disk", "power loss"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_stopped_writer_loses_nothing_and_hides_nothing_from_a_scrub(harness, operation, failure):
    run_operation, changed = OPERATIONS[operation]
    error = OSError(errno.ENOSPC, "full") if failure == "full disk" else Killed()
    for call_index in itertools.count():
        shutil.rmtree(harness.directory, ignore_errors=True)
        fill_store(store := harness.open_store())
        disk = SimulatedDisk(harness.directory)
        try:
            with fail_at_call(call_index, error, disk):
                run_operation(store)
        except type(error):
            is_complete = False
        else:
            is_complete = True
        allowed_states = [LIVE ^ changed] if is_complete else [LIVE, LIVE ^ changed]
        if failure == "power loss":
            disk.lose_power(random.Random(call_index), 0 if is_complete else 0.5)
            if is_complete and operation in ("redaction", "rewrite", "drop"):
                assert harness.find_residue(ALL_GENERATIONS) == LIVE ^ changed
        else:  # Searches work before any recovery.
            assert set(harness.create_finder()(1)) in allowed_states
        disk.close()
        store = store if failure == "full disk" else harness.open_store()
        check_recovery(harness, store, allowed_states)
        if is_complete:
            break
    assert call_index >= 3


def scrub_until_killed(harness):
    store, real_pwrite = harness.open_store(), os.pwrite

    def write_and_die(descriptor, data, offset):
        real_pwrite(descriptor, data[: len(data) // 2], offset)
        os.kill(os.getpid(), signal.SIGKILL)

    os.pwrite = write_and_die
    list(store.scrub([1]))


def test_a_process_that_is_killed_in_the_middle_of_a_redaction(harness):
    store, generations = harness.open_store(), range(1, 1001)
    store.add(make_entries(1, generations))
    purged = store.purge({1: generations[::250]})
    original_bytes = harness.read_all_bytes()
    writer = processes.Process(target=scrub_until_killed, args=(harness,))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert harness.read_all_bytes() != original_bytes
    assert harness.find_residue(purged)
    expected = sorted(set(generations) - purged)
    assert harness.create_finder()(1) == expected
    list(harness.open_store().scrub([1]))
    assert harness.create_finder()(1) == sorted(harness.find_residue(generations)) == expected


def test_a_scrub_writes_its_zeros_again_after_a_failed_fsync(harness, monkeypatch):
    store = harness.open_store()
    store.add(make_entries(1, range(1, 41)))
    store.purge({1: [1]})
    [path], [segment] = harness.list_files("*.segments"), harness.read_segments(1)
    on_disk, real_pwrite = bytearray(path.read_bytes()), os.pwrite

    def fail_fsync(descriptor):
        raise OSError(errno.EIO, "the kernel has marked the pages clean")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="pages clean"):  # noqa: PT012
        patch.setattr(os, "fsync", fail_fsync)
        list(store.scrub([1]))

    def record_write(descriptor, data, offset):
        if os.fstat(descriptor).st_ino == path.stat().st_ino and offset < segment.size:
            on_disk[offset : offset + len(data)] = data
        return real_pwrite(descriptor, data, offset)

    assert harness.get_needle(1) in on_disk
    monkeypatch.setattr(os, "pwrite", record_write)
    list(store.scrub([1]))
    assert harness.get_needle(1) not in on_disk
    assert store.generations(1) == list(range(2, 41))
