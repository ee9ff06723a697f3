"""The encrypted ids and references that are stored for connected stores, and their keys."""

from harness import KEYRING

from efface_registry.encryption import RecordKey, decrypt_contents
from efface_stores.keyring import KeyringReader

_REFERENCES_SQL = """
    SELECT c.key_id, c.generation, c.digest, c.ciphertext
    FROM efface.contents c JOIN efface.generations g ON g.id = c.generation
    WHERE g.kind = 'reference'
"""


def read_keys(stack, key_ids):
    """Return the key of each of `key_ids`, or None for one that is destroyed."""
    return KeyringReader(stack.settings.get_keyring_directory(KEYRING)).get_keys(key_ids)


def find_key_ids(stack, *texts):
    """Return the ids of the keys that decrypt `texts`. Each text must be stored."""
    rows = stack.run_sql(_REFERENCES_SQL)
    secrets = read_keys(stack, [row[0] for row in rows])
    texts_by_key_id = {
        key_id: decrypt_contents(
            RecordKey(key_id, secret), digest.bytes, generation, ciphertext, None
        ).key
        for (key_id, generation, digest, ciphertext), secret in zip(rows, secrets, strict=True)
        if secret
    }
    assert set(texts) <= set(texts_by_key_id.values())
    return [key_id for key_id, text in texts_by_key_id.items() if text in texts]
