"""Small histories on either side of the rules for record keys, and the scan that feeds them."""

import pytest

from chaos.history import Fault
from chaos.history_helpers import (
    BOB,
    check_complete_run,
    get_violation_kinds,
    make_delete,
    make_event,
    make_forget,
    make_keyring_contents,
    make_restore,
    make_write,
)
from chaos.keyring_inspector import SeedScanner
from efface_stores.keyring import FILE_NAME, KeyringWriter, create_keyring

WRITE, KEY_ADDED = make_write(0), make_keyring_contents(2, added=[1])
SCRUBBED = make_forget(4, status="scrubbed")
KEY_DESTROYED = make_keyring_contents(6, removed=[1], destroyed=[1])
ROLLBACK = Fault(start=8, end=12, kind="roll back keyring", target="keyring")
KEY_RESTORED = [WRITE, SCRUBBED, ROLLBACK, make_keyring_contents(9, added=[1])]

VALID_HISTORIES = {
    "a forget destroys the key": [WRITE, KEY_ADDED, SCRUBBED, KEY_DESTROYED],
    "an expiry destroys the key": [make_write(0, ttl=1), KEY_DESTROYED],
    "the key remains until the scrub": [
        WRITE,
        make_forget(4, status="erased"),
        make_keyring_contents(6, added=[1]),
    ],
    "an older copy is purged again": [*KEY_RESTORED, make_keyring_contents(13, removed=[1])],
    "a write that a restore removed keeps its key": [
        make_write(2),
        make_restore(4, backup_start=0),
        make_forget(6, status="scrubbed"),
        make_keyring_contents(8, added=[1]),
    ],
}
INVALID_HISTORIES = [
    ("key left after a scrub", [WRITE, KEY_ADDED, SCRUBBED, make_keyring_contents(6)]),
    ("key left after a scrub", [*KEY_RESTORED, make_keyring_contents(13)]),
    ("key left after a scrub", [*KEY_RESTORED, make_keyring_contents(10, "keyring-2", added=[1])]),
    (
        "key left after a scrub",
        [WRITE, make_restore(2.5, backup_start=2), SCRUBBED, make_keyring_contents(6, added=[1])],
    ),
    ("live key destroyed", [WRITE, KEY_DESTROYED, make_forget(8)]),
    ("live key destroyed", [WRITE, make_forget(2, BOB), KEY_DESTROYED]),
    ("live key destroyed", [WRITE, make_delete(2), KEY_DESTROYED]),
    ("live key destroyed", [make_write(0, ttl=60), KEY_DESTROYED]),
]


@pytest.mark.parametrize("name", VALID_HISTORIES)
def test_a_valid_history_passes(name):
    assert get_violation_kinds(VALID_HISTORIES[name]) == []


@pytest.mark.parametrize(("kind", "history"), INVALID_HISTORIES)
def test_an_invalid_history_is_reported(kind, history):
    assert get_violation_kinds(history) == [kind]


def test_every_instance_must_derive_the_keys_of_surviving_records():
    expected = ["surviving record missing from a keyring"]
    assert check_complete_run(has_key=False) == expected
    assert check_complete_run(make_keyring_contents(102, "keyring-2")) == expected


def test_only_a_damaged_keyring_permits_damaged_pages_and_only_until_the_repair():
    findings = [("keyring", "damaged_pages", 3)]
    fault = make_event(Fault, 4, kind="corrupt keyring", target="keyring")
    assert check_complete_run(fault, audit=findings) == []
    assert check_complete_run(audit=findings) == ["audit not clean"]
    assert check_complete_run(fault, audit_after_repair=findings) == ["audit not clean"]


def test_the_scan_finds_a_seed_in_a_page_outside_the_tree(tmp_path):
    def find_derivable_ids():
        ranges = scanner.scan_directory(tmp_path)
        return [id for id in (4999, 5000) if any(start <= id < end for start, end in ranges)]

    create_keyring(tmp_path)
    scanner, old_content = SeedScanner(tmp_path), (tmp_path / FILE_NAME).read_bytes()
    with KeyringWriter(tmp_path) as writer:
        writer.destroy([(5000, 5001)])
    assert find_derivable_ids() == [4999]
    with (tmp_path / FILE_NAME).open("ab") as file:
        file.write(old_content)
    assert find_derivable_ids() == [4999, 5000]
