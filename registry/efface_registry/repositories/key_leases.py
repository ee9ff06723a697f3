"""Running a statement with unused record keys, whose ids this process has leased.

Every scrub closes all leases, so that the keyring can destroy the keys of rolled-back writes. A
statement whose lease was closed is repeated with other keys. One that is too slow to finish between
two scrubs pins its lease instead, and scrubs then wait for its transaction.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched, chain, islice

from efface_registry.db.pool import Database, EncryptionRequired, LeaseClosed
from efface_registry.digests import Digest
from efface_registry.encryption import RecordKey, encrypt_contents
from efface_registry.repositories import ledger

type EncryptedIds = list[str | None]
"""For each subject, a key id, a colon and its id's ciphertext in base64. None if it has no id."""

PIN_SQL = "SELECT efface.pin_key_leases()::text"
_MAX_UNPINNED_KEYS = 256
_UNPINNED_ATTEMPTS = 3
_CALLS_PER_LEASE = 8
"""A lease costs a commit, so it is sized for this many calls."""
_KEYS_PER_READ = 10_000


def call_with_new_keys[T](
    database: Database, key_count: int, action: Callable[[Iterator[RecordKey]], T]
) -> T:
    """Call `action` with `key_count` unused keys, again with others if their lease is closed."""
    if key_count <= _MAX_UNPINNED_KEYS:
        for _ in range(_UNPINNED_ATTEMPTS):
            try:
                return action(_iter_keys(database, _take_key_ids(database, key_count)))
            except LeaseClosed:
                database.leased_key_ids.get().clear()
    ledger.get_head(database.direct)  # Verifies the database, which a transaction cannot do.
    with database.direct.transaction():
        database.direct.fetch_rows(PIN_SQL)
        return action(lease_new_keys(database, key_count))


def lease_new_keys(database: Database, key_count: int) -> Iterator[RecordKey]:
    """Return `key_count` keys from a new lease, for a transaction that has run PIN_SQL."""
    return _iter_keys(database, islice(_lease_key_ids(database, key_count), key_count))


def _lease_key_ids(database: Database, min_count: int) -> Iterator[int]:
    blocks = database.direct.call_function("lease_key_ids", min_count)
    return chain.from_iterable(range(*block) for block in blocks)


def _take_key_ids(database: Database, key_count: int) -> list[int]:
    unused_ids, key_ids = database.leased_key_ids.get(), list[int]()
    while len(key_ids) < key_count:
        try:
            key_ids.append(unused_ids.popleft())
        except IndexError:
            unused_ids.extend([*_lease_key_ids(database, _CALLS_PER_LEASE * key_count)])
    return key_ids


def _iter_keys(database: Database, key_ids: Iterable[int]) -> Iterator[RecordKey]:
    for chunk in batched(key_ids, _KEYS_PER_READ, strict=False):
        for key_id, secret in zip(chunk, database.read_keys(chunk), strict=True):
            if secret is None:
                raise LeaseClosed
            yield RecordKey(key_id, secret)


def encrypt_ids(
    keys: Iterator[RecordKey], digests: Iterable[Digest], names: Iterable[str | None]
) -> EncryptedIds:
    """Encrypt each of `names` that is not None, with the next of `keys`."""

    def encrypt_id(digest: Digest, name: str) -> str:
        key = next(keys)
        ciphertext, _ = encrypt_contents(key, bytes.fromhex(digest), ("", name, "[]", "null"), None)
        return f"{key.key_id}:{b64encode(ciphertext).decode()}"

    return [name and encrypt_id(digest, name) for digest, name in zip(digests, names, strict=True)]


def call_with_encrypted_ids[T](
    database: Database,
    digests: Sequence[Digest],
    names: Sequence[str | None],
    action: Callable[[EncryptedIds], T],
) -> T:
    """Call `action` with empty ids, and again with encrypted `names` if a store needs them.

    So without connected stores, a forget sends no id and needs no keyring.
    """
    with suppress(EncryptionRequired):
        return action([name and "" for name in names])
    return call_with_new_keys(
        database,
        sum(name is not None for name in names),
        lambda keys: action(encrypt_ids(keys, digests, names)),
    )
