"""The key service: it answers other hosts from the keyring instances in this host's home."""

from pathlib import Path

import msgspec

from efface_registry.config.settings import Settings
from efface_registry.encryption import encrypt_bytes
from efface_stores.keyring import KEY_ID_LIMIT
from efface_stores.protocol import StoreError
from efface_workers.runtime.key_source import KeyRequest, create_response_cipher, open_local_reader


class KeyService:
    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings = settings
        self._cipher = create_response_cipher(secret)

    def process_request(self, body: bytes) -> tuple[int, bytes]:
        """Return the status and body of the response, which is bound to the request's `body`."""
        try:
            request = msgspec.msgpack.decode(body, type=KeyRequest)
        except msgspec.DecodeError, UnicodeDecodeError:
            return 400, b"The body is not a key request of this version of Efface"
        if not all(0 <= id <= KEY_ID_LIMIT for id in (*request.key_ids, request.first_key_id or 0)):
            return 400, b"A key id is outside [0, 2**56)"
        directory = self._settings.get_keyring_directory(Path(request.instance).name)
        try:
            reader = open_local_reader(directory, request.keyring_id)
            if request.first_key_id is None:
                plaintext = msgspec.msgpack.encode(reader.get_keys(request.key_ids))
            else:
                plaintext = reader.read_entries(request.first_key_id)
        except (StoreError, ValueError) as error:
            return 503, str(error).encode()
        return 200, encrypt_bytes(self._cipher, plaintext, body)
