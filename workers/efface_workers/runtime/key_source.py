"""Reading record keys: from an instance's files on this host, or else from the key service.

No key is cached. The service's responses are encrypted under a secret derived from the digest key.
"""

import http.client
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Protocol

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from efface_registry.config import keys
from efface_registry.config.settings import Settings
from efface_registry.db.pool import Database
from efface_registry.encryption import DecryptionFailed, decrypt_bytes
from efface_registry.errors import KeyringUnavailable
from efface_registry.repositories import keyring
from efface_registry.repositories.keyring import KeyringInstance
from efface_stores.keyring import (
    FILE_NAME,
    KeyringDamaged,
    KeyringMissing,
    KeyringReader,
    export_entries,
    import_keyring,
)
from efface_stores.protocol import StoreError
from efface_workers.runtime.service_client import ServiceClient

KEYS_PATH = "/keys"
_MAX_KEYS_PER_REQUEST = 20_000


class KeyRequest(msgspec.Struct):
    """Asks an instance for the keys `key_ids`, or for its seed entries from `first_key_id`."""

    instance: str
    keyring_id: str
    key_ids: Sequence[int] = ()
    first_key_id: int | None = None


class KeyReader(Protocol):
    """Both methods raise StoreError if the copy cannot be read."""

    @property
    def keyring_id(self) -> str: ...
    def get_keys(self, key_ids: Sequence[int]) -> list[bytes | None]: ...
    def read_entries(self, first_key_id: int) -> bytes: ...


def create_response_cipher(secret: bytes) -> AESGCM:
    halves = (keys.derive_secret(secret, f"key service {index}") for index in (1, 2))
    return AESGCM(bytes.fromhex("".join(halves)))


def read_keyring_id(directory: Path) -> str | None:
    """Return the id of the keyring in `directory`, or None if it is missing or damaged."""
    try:
        return KeyringReader(directory).keyring_id
    except KeyringMissing, KeyringDamaged:
        return None


def open_local_reader(directory: Path, keyring_id: str) -> KeyringReader:
    """Open the copy in `directory`. Raises StoreError unless it is the keyring `keyring_id`."""
    reader = KeyringReader(directory)
    if reader.keyring_id != keyring_id:
        raise StoreError(
            f"{directory} holds keyring {reader.keyring_id}, but the database needs {keyring_id}"
        )
    return reader


def write_copy(reader: KeyReader, directory: Path) -> None:
    """Create or replace the keyring in `directory` with a copy of the one that `reader` reads."""
    import_keyring(export_entries(reader.keyring_id, reader.read_entries), directory)


@dataclass(frozen=True)
class _RemoteReader:
    client: ServiceClient
    cipher: AESGCM
    url: str
    instance: str
    keyring_id: str

    def get_keys(self, key_ids: Sequence[int]) -> list[bytes | None]:
        return [
            key
            for chunk in batched(key_ids, _MAX_KEYS_PER_REQUEST, strict=False)
            for key in msgspec.msgpack.decode(
                self._send_request(KeyRequest(self.instance, self.keyring_id, chunk))
            )
        ]

    def read_entries(self, first_key_id: int) -> bytes:
        return self._send_request(KeyRequest(self.instance, self.keyring_id, (), first_key_id))

    def _send_request(self, request: KeyRequest) -> bytes:
        request_body = msgspec.msgpack.encode(request)
        try:
            status, body = self.client.post_request(self.url, KEYS_PATH, request_body)
            if status != 200:
                raise StoreError(body[:500].decode(errors="replace"))
            return decrypt_bytes(self.cipher, body, request_body)
        except (OSError, http.client.HTTPException, DecryptionFailed) as error:
            raise StoreError(f"its key service does not answer ({type(error).__name__})") from None


class KeySource:
    """Uses one copy of the keyring until it fails, and then the next. Thread-safe and fork-safe."""

    def __init__(self, settings: Settings, database: Database, secret: bytes) -> None:
        self.settings = settings
        self._database = database
        self._client = ServiceClient(secret)
        self._cipher = create_response_cipher(secret)
        self._reader: KeyReader | None = None

    def get_keys(self, key_ids: Sequence[int]) -> list[bytes | None]:
        """Return each key, or None for one that is destroyed. Raises KeyringUnavailable."""
        failed_reader, failure = self._reader, None
        if failed_reader is not None:
            try:
                return failed_reader.get_keys(key_ids)
            except StoreError as error:
                self._reader, failure = None, error

        def read_keys(reader: KeyReader) -> list[bytes | None]:
            if failure and reader == failed_reader:  # It would time out a second time.
                raise failure
            record_keys = reader.get_keys(key_ids)
            self._reader = reader
            return record_keys

        return self.call_with_reader(read_keys, keyring.list_instances(self._database))

    def call_with_reader[T](
        self,
        action: Callable[[KeyReader], T],
        instances: Sequence[KeyringInstance],
        backup_directories: Sequence[str] = (),
    ) -> T:
        """Call `action` with each copy in turn, until it raises no StoreError.

        Raises KeyringUnavailable, with every cause, if it does so for all of them.
        """
        causes: dict[str, str] = {}
        for name, open_reader in self._iter_copies(instances, backup_directories):
            try:
                return action(open_reader())
            except StoreError as error:
                causes.setdefault(name, f"{name}: {error}")
        for instance in instances:
            causes.setdefault(
                instance.name,
                f"{instance.name}: {self.settings.get_keyring_directory(instance.name)} holds no "
                "keyring, and its worker has advertised no key service (search_listen)",
            )
        raise KeyringUnavailable(
            f"No copy of the keyring can be read ({'; '.join(causes.values()) or 'none is known'})"
            ". Start a keyring instance, or copy the keyring's backup to its directory"
        )

    def _iter_copies(
        self, instances: Sequence[KeyringInstance], backup_directories: Sequence[str]
    ) -> Iterator[tuple[str, Callable[[], KeyReader]]]:
        keyring_id = keyring.get_keyring_id(self._database) or ""
        for name, _, _ in instances:
            directory = self.settings.get_keyring_directory(name)
            if (directory / FILE_NAME).exists():
                yield name, partial(open_local_reader, directory, keyring_id)
        for name, url, _ in instances:
            if url:
                yield (
                    name,
                    partial(_RemoteReader, self._client, self._cipher, url, name, keyring_id),
                )
        for backup in backup_directories:
            yield f"the backup in {backup}", partial(open_local_reader, Path(backup), keyring_id)

    def close(self) -> None:
        self._client.close()
