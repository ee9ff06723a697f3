"""Decrypting a database dump with whatever the keyring's files contain."""

import re
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from efface.local.programs import find_postgres
from efface_registry.config.settings import load_settings
from efface_registry.encryption import Contents, DecryptionFailed, RecordKey, decrypt_contents
from efface_registry.errors import SetupError
from efface_stores.keyring.derivation import ROOT_LEVEL, SEED_ENTRY, derive_children, get_key_range

_DUMP_ROW = re.compile(r"^(\d+)\t(\d+)\t([0-9a-f-]{36})\t\\\\x([0-9a-f]+)\t", re.MULTILINE)


class DumpRow(NamedTuple):
    generation: int
    key_id: int
    digest: bytes
    ciphertext: bytes


def dump_contents(home: Path) -> list[DumpRow]:
    """Return the rows of a `pg_dump` of the table of ciphertext."""
    url = load_settings(home).database_url or ""
    command = [str(find_postgres() / "pg_dump"), "--data-only", "--table=efface.contents", url]
    try:
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"The demo could not run pg_dump: {error}") from None
    return [
        DumpRow(int(generation), int(key_id), uuid.UUID(digest).bytes, bytes.fromhex(ciphertext))
        for generation, key_id, digest, ciphertext in _DUMP_ROW.findall(dump)
    ]


def decrypt_dump(rows: list[DumpRow], home: Path) -> dict[int, Contents]:
    """Return, by generation, the contents of the `rows` that the keyring's files can decrypt.

    It ignores the tree's structure, so it would also find a seed in a freed page or a stray file.
    """
    directory = load_settings(home).get_keyring_directory()
    data = b"".join(path.read_bytes() for path in directory.iterdir())
    offsets = range(len(data) - SEED_ENTRY.size + 1)
    entries = {SEED_ENTRY.unpack_from(data, offset) for offset in offsets}
    seeds = [(tag, seed) for tag, seed in entries if tag & 0xFF <= ROOT_LEVEL]
    decrypted = {}
    for row in rows:
        for secret in _derive_candidate_keys(seeds, row.key_id):
            with suppress(DecryptionFailed):
                key = RecordKey(row.key_id, secret)
                decrypted[row.generation] = decrypt_contents(
                    key, row.digest, row.generation, row.ciphertext, None
                )
    return decrypted


def _derive_candidate_keys(seeds: list[tuple[int, bytes]], key_id: int) -> Iterator[bytes]:
    """Yield each seed as it is, and the key that it derives if its tag covers `key_id`."""
    for tag, seed in seeds:
        yield seed
        if key_id in range(*get_key_range(tag)):
            while level := tag & 0xFF:
                tag, seed = derive_children(tag, seed)[key_id >> 4 * (level - 1) & 15]
            yield seed
