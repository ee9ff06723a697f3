"""The keyring's derivation, destruction, size, copies and damage detection."""

import os
import random
import shutil
import subprocess
import sys
import uuid

import pytest
from keyring_files import copy_keyring, export_keyring, list_live_ranges
from keyring_helpers import (
    KEY_ID_LIMIT,
    create_known_keyring,
    derive_ancestors,
    derive_seed,
    destroy_ranges,
    intercept_io,
    read_windows,
)

from efface_stores.keyring import (
    KeyringDamaged,
    KeyringLocked,
    KeyringMissing,
    KeyringReader,
    KeyringWriter,
    create_keyring,
    import_keyring,
)
from efface_stores.protocol import StoreError

ROOT_SEED = random.Random(0).randbytes(32)


@pytest.fixture
def directory(tmp_path):
    create_known_keyring(tmp_path / "keyring", ROOT_SEED)
    return tmp_path / "keyring"


def derive_key(key_id):
    return derive_seed(ROOT_SEED, 14, key_id)


def subtract_range(live_ranges, start, end):
    parts = [((low, min(high, start)), (max(low, end), high)) for low, high in live_ranges]
    return [(low, high) for pair in parts for low, high in pair if low < high]


def test_creation_is_private_and_refuses_an_existing_keyring(tmp_path):
    directory = tmp_path / "home" / "keyring"
    keyring_id = create_keyring(directory)
    keys = KeyringReader(directory).get_keys([0, 1])
    with pytest.raises(StoreError, match="already holds"):
        create_keyring(directory)
    assert KeyringReader(directory).keyring_id == keyring_id == str(uuid.UUID(keyring_id))
    assert KeyringReader(directory).get_keys([0, 1]) == keys
    assert directory.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in directory.iterdir()} == {0o600}
    create_keyring(tmp_path / "other")
    assert not set(keys) & set(KeyringReader(tmp_path / "other").get_keys([0, 1]))


@pytest.mark.parametrize("open_keyring", [KeyringReader, KeyringWriter])
def test_a_missing_keyring_is_an_error_and_is_not_created(tmp_path, open_keyring):
    with pytest.raises(KeyringMissing):
        open_keyring(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_invalid_key_ids_are_refused_and_destroy_nothing(directory):
    for key_id in -1, KEY_ID_LIMIT:
        with pytest.raises(ValueError, match="key_id"):
            KeyringReader(directory).get_keys([key_id])
    for invalid_range in (-1, 3), (9, 8), (0, KEY_ID_LIMIT + 1):
        with pytest.raises(ValueError, match="Range"):
            destroy_ranges(directory, [(1, 2), invalid_range])
    destroy_ranges(directory, [(5000, 5000)])
    assert list(list_live_ranges(directory)) == [(0, KEY_ID_LIMIT)]


def test_the_writer_excludes_other_writers_and_imports(directory):
    with KeyringWriter(directory) as writer:
        with pytest.raises(KeyringLocked):
            KeyringWriter(directory)
        with pytest.raises(KeyringLocked):
            copy_keyring(directory, directory)
    with pytest.raises(ValueError, match="closed"):
        writer.destroy([(0, 1)])
    KeyringWriter(directory).close()


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_match_a_model(directory, tmp_path, seed):
    rng = random.Random(seed)
    reader = KeyringReader(directory)
    live_ranges = [(0, KEY_ID_LIMIT)]
    region_starts = [0]
    boundary_ids = []
    for _ in range(12):
        with KeyringWriter(directory) as writer:
            for _ in range(4):
                ranges = []
                if rng.random() < 0.15:  # The counter jumps after a database restart.
                    region_starts.append(region_starts[-1] + 20_000 + rng.randrange(2**45))
                    ranges.append((region_starts[-2] + 15_000, region_starts[-1]))
                for _ in range(rng.choice([1, 5, 60])):
                    start = rng.choice(region_starts) + rng.randrange(20_000)
                    ranges.append((start, start + rng.choice([1] * 20 + [2, 16, 40, 700])))
                writer.destroy(ranges)
                for start, end in ranges:
                    live_ranges = subtract_range(live_ranges, start, end)
                    boundary_ids += [max(start - 1, 0), start, end - 1, end]
                assert list(list_live_ranges(directory)) == live_ranges
            assert writer.find_damage() == 0
        key_ids = rng.sample(boundary_ids, min(len(boundary_ids), 100))
        key_ids += [*range(key_ids[0], key_ids[0] + 50), KEY_ID_LIMIT - 1]
        assert reader.get_keys(key_ids) == [
            derive_key(key_id) if any(low <= key_id < high for low, high in live_ranges) else None
            for key_id in key_ids
        ]
        if rng.random() < 0.3:
            copy_keyring(directory, tmp_path / "backup")
            copy_keyring(tmp_path / "backup", directory)
    keys = reader.get_keys(boundary_ids)
    destroyed_ids = {key_id for key_id, key in zip(boundary_ids, keys, strict=True) if key is None}
    assert not derive_ancestors(ROOT_SEED, destroyed_ids) & read_windows(directory)


def test_no_window_of_any_file_derives_a_destroyed_key(directory):
    def can_derive(key_id):
        key = derive_key(key_id)
        windows = read_windows(directory)
        return any(
            derive_seed(window, level, key_id) == key for level in range(15) for window in windows
        )

    assert can_derive(70_000)
    destroy_ranges(directory, [(70_000, 70_001)])
    assert not can_derive(70_000)
    assert can_derive(70_001)


def test_destroying_every_key_leaves_a_valid_empty_keyring(directory, tmp_path):
    destroy_ranges(directory, [(0, KEY_ID_LIMIT)])
    copy_keyring(directory, tmp_path / "backup")
    for path in directory, tmp_path / "backup":
        destroy_ranges(path, [(3, 4)])
        assert list(list_live_ranges(path)) == []
        assert KeyringReader(path).get_keys([0, KEY_ID_LIMIT - 1]) == [None, None]


def test_a_destruction_has_two_fsyncs_and_a_repeat_writes_nothing(directory):
    ranges = [(key_id, key_id + 1) for key_id in range(0, 20_000, 1000)]
    call_names = []
    with KeyringWriter(directory) as writer, intercept_io(lambda name, _: call_names.append(name)):
        writer.destroy(ranges)
        assert call_names.count("fsync") == 2
        assert call_names[-1] == "fsync"
        call_names.clear()
        writer.destroy(ranges)
        assert call_names == []


@pytest.mark.parametrize("is_random", [True, False])
@pytest.mark.parametrize("live_count", [10_000, 1_000])
def test_size_follows_the_live_keys(directory, is_random, live_count):
    rng = random.Random(1)
    key_ids, lease_tails, lease_start = [], [], 0
    while len(key_ids) < 100_000:
        lease_size = rng.choice([16, 256, 4096])
        used_end = lease_start + rng.randrange(lease_size)
        key_ids += range(lease_start, used_end)
        lease_start += lease_size
        lease_tails.append((used_end, lease_start))
    if is_random:
        rng.shuffle(key_ids)
    live_ids, destroyed_ids = key_ids[-live_count:], key_ids[:-live_count]
    expected_keys = KeyringReader(directory).get_keys(live_ids)
    with KeyringWriter(directory) as writer:
        writer.destroy(lease_tails)
        for offset in range(0, len(destroyed_ids), 10_000):
            writer.destroy((key_id, key_id + 1) for key_id in destroyed_ids[offset:][:10_000])
    assert KeyringReader(directory).get_keys(live_ids) == expected_keys
    fixed_size = 52 * 1024  # The headers, and the seeds of the key ids that are not yet leased.
    assert sum(path.stat().st_size for path in directory.iterdir()) < 94 * live_count + fixed_size


def test_damage_is_never_a_wrong_or_destroyed_key_and_a_copy_repairs_it(directory, tmp_path):
    rng = random.Random(2)
    copy_keyring(directory, tmp_path / "backup")
    ranges = [(key_id, key_id + 1) for key_id in range(0, 1500, 50)]
    destroy_ranges(directory, ranges)
    key_ids = [*range(1500), *(index << 4 * level for level in range(14) for index in range(16))]
    reader = KeyringReader(directory)
    expected_keys = reader.get_keys(key_ids)
    path = directory / "keyring.db"
    original = path.read_bytes()
    failure_count = 0
    for _ in range(90):
        offset = rng.randrange(len(original))
        content = rng.choice(
            [
                original[:offset],
                original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :],
                original[:offset] + bytes(5000) + original[offset + 5000 :],
            ]
        )
        path.write_bytes(content)
        try:
            assert reader.get_keys(key_ids) == expected_keys
        except KeyringDamaged:
            failure_count += 1
            with KeyringWriter(directory) as writer:
                assert writer.find_damage() > 0
                with pytest.raises(KeyringDamaged):
                    writer.destroy([(1, 2)])
            with pytest.raises(KeyringDamaged):
                copy_keyring(directory, tmp_path / "backup")
            assert path.read_bytes() == content
            copy_keyring(tmp_path / "backup", directory)
        destroy_ranges(directory, ranges)
        assert reader.get_keys(key_ids) == expected_keys
    assert failure_count > 30


@pytest.mark.parametrize("offset", [20, 4096 + 20, 8 * 1024, -1])
def test_an_open_writer_finds_damage_in_headers_free_pages_and_tree_pages(directory, offset):
    with KeyringWriter(directory) as writer:
        writer.destroy([(0, 1)])  # Frees page 8.
        assert writer.find_damage() == 0
        content = bytearray((directory / "keyring.db").read_bytes())
        content[offset] ^= 1
        (directory / "keyring.db").write_bytes(content)
        assert writer.find_damage() == 1


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_restored_copy_is_noticed_by_the_reader_and_the_writer(directory, tmp_path, is_in_place):
    shutil.copytree(directory, tmp_path / "old")
    reader = KeyringReader(directory)
    with KeyringWriter(directory) as writer:
        writer.destroy([(7, 8)])
        assert reader.get_keys([7]) == [None]
        if not is_in_place:
            shutil.rmtree(directory)
            with pytest.raises(KeyringMissing):
                reader.get_keys([7])
        shutil.copytree(tmp_path / "old", directory, dirs_exist_ok=True)
        assert reader.get_keys([7]) == [derive_key(7)]
        with pytest.raises(KeyringDamaged, match="replaced"):
            writer.destroy([(7, 8)])
        assert writer.find_damage() == 1


def test_a_different_keyring_is_refused(directory, tmp_path):
    reader = KeyringReader(directory)
    create_keyring(tmp_path / "other")
    with pytest.raises(StoreError, match="keyring_id"):
        copy_keyring(tmp_path / "other", directory)
    assert reader.get_keys([1]) == [derive_key(1)]
    (directory / "keyring.db").write_bytes(b"")
    copy_keyring(tmp_path / "other", directory)
    with pytest.raises(KeyringDamaged, match="keyring_id"):
        reader.get_keys([1])


def test_a_copy_overwrites_old_seeds_and_ignores_other_files(directory, tmp_path):
    target = tmp_path / "backup"
    copy_keyring(directory, target)
    (directory / "journal").write_text("source")
    (target / "date").write_text("target")
    os.link(target / "keyring.db", target / "link")  # Exposes a file that is only unlinked.
    destroy_ranges(directory, [(300, 301)])
    copy_keyring(directory, target)
    assert not derive_ancestors(ROOT_SEED, [300]) & read_windows(target)
    assert KeyringReader(target).get_keys([300, 301]) == [None, derive_key(301)]
    assert (target / "date").read_text() == "target"
    assert not (target / "journal").exists()


def test_an_import_accepts_any_chunk_size_and_refuses_a_damaged_stream(directory, tmp_path):
    stream = b"".join(export_keyring(directory))
    original = (directory / "keyring.db").read_bytes()
    flipped = stream[:500] + bytes([stream[500] ^ 1]) + stream[501:]
    for damaged in b"", stream[:24], stream[:-40], stream[:-1], stream + b"x", flipped:
        for target in directory, tmp_path / "new":
            with pytest.raises(KeyringDamaged):
                import_keyring([damaged], target)
        assert (directory / "keyring.db").read_bytes() == original
        assert not read_windows(tmp_path / "new")
    chunks = [stream[offset : offset + 7] for offset in range(0, len(stream), 7)]
    import_keyring(chunks, tmp_path / "new")
    assert b"".join(export_keyring(tmp_path / "new")) == stream


def test_importing_the_package_does_not_import_numpy():
    code = "import sys, efface_stores.keyring; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
