"""Copying and inspecting the keyring in a directory."""

from collections.abc import Iterator

from efface_stores.keyring import KeyringReader, export_entries, import_keyring
from efface_stores.keyring.derivation import SEED_ENTRY, KeyRange, get_key_range, merge_ranges
from efface_stores.keyring.pages import StrPath
from efface_stores.keyring.reader import iterate_entries


def export_keyring(directory: StrPath) -> Iterator[bytes]:
    reader = KeyringReader(directory)
    yield from export_entries(reader.keyring_id, reader.read_entries)


def copy_keyring(source: StrPath, target: StrPath) -> None:
    """Import an export of the directory `source` into the directory `target`."""
    import_keyring(export_keyring(source), target)


def list_live_ranges(directory: StrPath) -> Iterator[KeyRange]:
    """Yield the maximal half-open ranges of key ids that can be derived, in ascending order."""
    yield from merge_ranges(
        get_key_range(tag)
        for batch in iterate_entries(KeyringReader(directory).read_entries)
        for tag, _ in SEED_ENTRY.iter_unpack(batch)
    )
