"""Copies of a keyring, for backups, new instances and repair.

An export is a magic (8 bytes), the keyring id (16), the seed entries in ascending order, and the
SHA-256 digest of all of those. It is as secret as the keyring.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import chain
from pathlib import Path

from efface_stores.keyring import pages
from efface_stores.keyring.directory import create_directory, create_keyring_file, lock_directory
from efface_stores.keyring.errors import KeyringDamaged
from efface_stores.keyring.pages import StrPath
from efface_stores.keyring.reader import iterate_entries
from efface_stores.keyring.tree_file import TreeFile
from efface_stores.protocol import StoreError

EXPORT_MAGIC = b"EFFKEYX1"
PREFIX_SIZE = len(EXPORT_MAGIC) + 16
DIGEST_SIZE = 32


def export_entries(keyring_id: str, read_entries: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield a copy in chunks of up to 64,000 bytes, without blocking the writer.

    `read_entries` is that of a local or remote reader. The copy has every key that is live when the
    export ends, and no key that was destroyed before it began. It may have keys that were
    destroyed in between.
    """
    digest = sha256()
    prefix = EXPORT_MAGIC + uuid.UUID(keyring_id).bytes
    for chunk in chain([prefix], iterate_entries(read_entries)):
        digest.update(chunk)
        yield chunk
    yield digest.digest()


def import_keyring(chunks: Iterable[bytes], directory: StrPath) -> None:
    """Atomically create or replace the keyring in `directory`, and zero the replaced pages.

    `chunks` is an export, divided in any way. If it fails verification, nothing changes.
    """
    directory = Path(directory)
    batches = _verify_export(chunks)
    keyring_id = next(batches)
    create_directory(directory)
    with lock_directory(directory):
        if not os.path.lexists(directory / pages.FILE_NAME):
            create_keyring_file(directory, keyring_id, batches)
            return
        descriptor = pages.open_keyring_file(directory / pages.FILE_NAME, os.O_RDWR)
        try:
            existing_id = pages.find_keyring_id(pages.read_headers(descriptor))
            if existing_id not in (None, keyring_id):
                raise StoreError(
                    f"{directory} has keyring_id {uuid.UUID(bytes=existing_id)}, "
                    f"but the copy has keyring_id {uuid.UUID(bytes=keyring_id)}"
                )
            tree = TreeFile(descriptor, keyring_id)
            tree.replace_tree(batches)
            tree.compact_if_oversized()
        finally:
            os.close(descriptor)


def _verify_export(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the keyring id, then the entries' bytes. Raise at the end if the digest differs."""
    chunks = iter(chunks)
    buffer = b""
    for chunk in chunks:
        buffer += chunk
        if len(buffer) >= PREFIX_SIZE:
            break
    if len(buffer) < PREFIX_SIZE or not buffer.startswith(EXPORT_MAGIC):
        raise KeyringDamaged("The stream does not start with the prefix of a keyring export")
    yield buffer[len(EXPORT_MAGIC) : PREFIX_SIZE]
    digest = sha256(buffer[:PREFIX_SIZE])
    buffer = buffer[PREFIX_SIZE:]
    for chunk in chain([b""], chunks):
        buffer += chunk
        batch, buffer = buffer[:-DIGEST_SIZE], buffer[-DIGEST_SIZE:]
        digest.update(batch)
        yield batch
    if buffer != digest.digest():
        raise KeyringDamaged("The keyring export is truncated or fails its checksum")
