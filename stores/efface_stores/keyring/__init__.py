"""The keyring's storage: a puncturable PRF from key ids in [0, 2**56) to 32-byte record keys.

Seeds form a tree with 16 children for each node. The root, at level 14, is 32 random bytes. A
seed at level L covers 16**L consecutive key ids, and the seeds at level 0 are the record keys:

    seed = root
    for level in range(13, -1, -1):
        index = (key_id >> (4 * level)) & 15
        seed = HMAC-SHA256(key=seed, message=bytes([index]))
    record_key = seed

The keyring stores only seeds whose key ids are all live. To destroy a key, it replaces the seed
that covers it with the descendants that do not, and overwrites the old seed with zeros. Any
copy, however old, therefore derives every key that is live now. `pages` has the file format, and
`tree_file` the commit protocol.
"""

from efface_stores.keyring.derivation import KEY_ID_LIMIT
from efface_stores.keyring.directory import erase_keyring
from efface_stores.keyring.errors import KeyringDamaged, KeyringLocked, KeyringMissing
from efface_stores.keyring.pages import FILE_NAME
from efface_stores.keyring.reader import KeyringReader
from efface_stores.keyring.transfer import export_entries, import_keyring
from efface_stores.keyring.writer import KeyringWriter, create_keyring

__all__ = [
    "FILE_NAME",
    "KEY_ID_LIMIT",
    "KeyringDamaged",
    "KeyringLocked",
    "KeyringMissing",
    "KeyringReader",
    "KeyringWriter",
    "create_keyring",
    "erase_keyring",
    "export_entries",
    "import_keyring",
]
