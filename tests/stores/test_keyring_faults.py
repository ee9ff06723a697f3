"""Kills, power losses, I/O errors and concurrent readers at each I/O call of the keyring."""

import errno
import itertools
import os
import random
import shutil
from contextlib import suppress
from unittest import mock

import pytest
from keyring_files import copy_keyring, export_keyring, list_live_ranges
from keyring_helpers import (
    create_known_keyring,
    derive_ancestors,
    destroy_ranges,
    intercept_io,
    read_windows,
    run_until_killed,
)

from efface_stores.keyring import (
    KeyringMissing,
    KeyringReader,
    KeyringWriter,
    import_keyring,
    reader,
)

ROOT_SEED = random.Random(0).randbytes(32)
KEY_IDS = [*range(1600), *(15 << 4 * level for level in range(3, 14))]
RANGES = {"destruction": [(4, 5), (700, 703), (1550, 1551)], "compaction": [(30, 1590)]}


class Scenario:
    """A fragmented keyring in `before`, and in `after` the same one without `ranges`."""

    def __init__(self, parent, ranges):
        self.ranges = ranges
        self.before, self.after, self.directory = parent / "old", parent / "new", parent / "keyring"
        create_known_keyring(self.before, ROOT_SEED)
        destroy_ranges(self.before, [(key_id, key_id + 1) for key_id in range(0, 1500, 16)])
        shutil.copytree(self.before, self.after)
        destroy_ranges(self.after, ranges)
        self.keys_before = KeyringReader(self.before).get_keys(KEY_IDS)
        self.keys_after = KeyringReader(self.after).get_keys(KEY_IDS)
        destroyed_ids = [key_id for start, end in ranges for key_id in range(start, end)]
        self.destroyed_seeds = derive_ancestors(ROOT_SEED, destroyed_ids)
        self.reset_directory()

    def reset_directory(self):
        shutil.rmtree(self.directory, ignore_errors=True)
        shutil.copytree(self.before, self.directory)

    def read_keys(self):
        return KeyringReader(self.directory).get_keys(KEY_IDS)

    def assert_no_key_lost(self, keys):
        for key, before, after in zip(keys, self.keys_before, self.keys_after, strict=True):
            assert key in (before, after)

    def assert_destroyed(self):
        assert self.read_keys() == self.keys_after
        assert not self.destroyed_seeds & read_windows(self.directory)


@pytest.fixture(params=RANGES)
def scenario(request, tmp_path):
    scenario = Scenario(tmp_path, RANGES[request.param])
    sizes = [(path / "keyring.db").stat().st_size for path in (scenario.before, scenario.after)]
    assert (sizes[1] < sizes[0] / 2) == (request.param == "compaction")
    return scenario


@pytest.mark.parametrize("is_power_loss", [False, True])
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_crash_at_each_step_is_atomic(scenario, is_copy, is_power_loss):
    directory = scenario.directory
    rng = random.Random(3)

    def run_operation():
        if is_copy:
            copy_keyring(scenario.after, directory)
        else:
            destroy_ranges(directory, scenario.ranges)

    def crash_at_step(operation, step):
        power_loss_rng = random.Random(rng.random()) if is_power_loss else None
        return run_until_killed(operation, step, directory, power_loss_rng)

    outcomes = set()
    for step in itertools.count():
        scenario.reset_directory()
        if not crash_at_step(run_operation, step):
            break
        scenario.assert_no_key_lost(scenario.read_keys())
        crash_at_step(lambda: KeyringWriter(directory), rng.randrange(8))
        scenario.assert_no_key_lost(scenario.read_keys())
        with KeyringWriter(directory) as writer:
            assert writer.find_damage() == 0
            is_rolled_back = scenario.read_keys() == scenario.keys_before
            outcomes.add(is_rolled_back)
            if is_rolled_back:
                writer.destroy(scenario.ranges)
        scenario.assert_destroyed()
    assert outcomes == {True, False}


@pytest.mark.parametrize("is_power_loss", [False, True])
def test_a_crash_in_a_first_copy_leaves_no_keyring_or_a_complete_one(tmp_path, is_power_loss):
    source, target = tmp_path / "source", tmp_path / "target"
    create_known_keyring(source, ROOT_SEED)
    expected_stream = b"".join(export_keyring(source))
    for step in itertools.count():
        shutil.rmtree(target, ignore_errors=True)
        rng = random.Random(step) if is_power_loss else None
        if not run_until_killed(lambda: copy_keyring(source, target), step, target, rng):
            break
        with suppress(KeyringMissing):
            assert b"".join(export_keyring(target)) == expected_stream
        copy_keyring(source, target)
        assert sorted(path.name for path in target.iterdir()) == ["keyring.db", "keyring.lock"]
        assert b"".join(export_keyring(target)) == expected_stream
    assert step > 10


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EIO])
def test_an_io_error_at_each_step_loses_nothing(scenario, error_number):
    def fail_from_step(name, arguments):
        if next(call_counter) >= step:
            raise OSError(error_number, os.strerror(error_number))

    for step in itertools.count():  # noqa: B007
        scenario.reset_directory()
        call_counter = itertools.count()
        with KeyringWriter(scenario.directory) as writer:
            with suppress(OSError), intercept_io(fail_from_step):
                writer.destroy(scenario.ranges)
                break
            scenario.assert_no_key_lost(scenario.read_keys())
            writer.destroy(scenario.ranges)
            assert writer.find_damage() == 0
        scenario.assert_destroyed()
    assert step > 5
    scenario.assert_destroyed()


def test_a_destruction_succeeds_when_only_its_compaction_lacks_space(tmp_path):
    scenario = Scenario(tmp_path, RANGES["compaction"])
    call_names = []

    def fail_first_compaction_write(name, arguments):
        call_names.append(name)
        if call_names.count("fsync") == 2 and call_names[-2:] == ["fsync", "pwrite"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with KeyringWriter(scenario.directory) as writer:
        with intercept_io(fail_first_compaction_write):
            writer.destroy(scenario.ranges)
        scenario.assert_destroyed()
        size_before = (scenario.directory / "keyring.db").stat().st_size
        writer.destroy([])
        assert (scenario.directory / "keyring.db").stat().st_size < size_before


def test_a_reader_succeeds_while_the_writer_is_suspended_at_each_step(scenario):
    observed_keys = []
    with intercept_io(lambda *_: observed_keys.append(scenario.read_keys())):
        destroy_ranges(scenario.directory, scenario.ranges)
        copy_keyring(scenario.after, scenario.directory)
    changes = [keys for keys, _ in itertools.groupby(observed_keys)]
    assert changes == [scenario.keys_before, scenario.keys_after]


@pytest.mark.parametrize("is_export", [False, True])
def test_a_commit_before_each_read_call_loses_no_key(scenario, tmp_path, monkeypatch, is_export):
    monkeypatch.setattr(reader, "LEAVES_PER_BATCH", 16)
    pread = os.pread

    def commit_at_step(*arguments):
        if next(call_counter) == step:
            destroy_ranges(scenario.directory, scenario.ranges)
        return pread(*arguments)

    for step in itertools.count():
        scenario.reset_directory()
        call_counter = itertools.count()
        with mock.patch("os.pread", commit_at_step):
            result = list(export_keyring(scenario.directory)) if is_export else scenario.read_keys()
        if next(call_counter) <= step:
            break
        if is_export:
            import_keyring(result, tmp_path / "copy")
            result = KeyringReader(tmp_path / "copy").get_keys(KEY_IDS)
            destroy_ranges(tmp_path / "copy", scenario.ranges)
            assert [*list_live_ranges(tmp_path / "copy")] == [*list_live_ranges(scenario.after)]
        scenario.assert_no_key_lost(result)
    assert step > 50


def test_reads_and_copies_race_a_writer_in_another_process(tmp_path):
    directory = tmp_path / "keyring"
    create_known_keyring(directory, ROOT_SEED)
    live_ids = range(0, 6000, 10)
    shared_reader = KeyringReader(directory)
    expected_keys = shared_reader.get_keys(live_ids)
    if (child_pid := os.fork()) == 0:
        exit_code = 1
        try:
            key_ids = [key_id for key_id in range(6000) if key_id % 10]
            random.Random(4).shuffle(key_ids)
            with KeyringWriter(directory) as writer:
                for batch in itertools.batched(key_ids, 10, strict=True):
                    writer.destroy((key_id, key_id + 1) for key_id in batch)
            exit_code = int(shared_reader.get_keys(live_ids) != expected_keys)
        finally:
            os._exit(exit_code)
    while not (wait_result := os.waitpid(child_pid, os.WNOHANG))[0]:
        assert shared_reader.get_keys(live_ids) == expected_keys
        copy_keyring(directory, tmp_path / "copy")
        assert KeyringReader(tmp_path / "copy").get_keys(live_ids) == expected_keys
    assert wait_result[1] == 0
    assert sum(key is not None for key in shared_reader.get_keys(range(6000))) == len(live_ids)
