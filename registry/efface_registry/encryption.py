"""Record encryption: AES-256-GCM, under a key that encrypts one generation.

A ciphertext is a random 12-byte nonce, the encrypted bytes and a 16-byte tag. The associated data
is the key id (8 bytes, big-endian), the digest (16 bytes), and a byte that tells the contents from
the vector. The nonce is random because a virtual machine's snapshot can repeat a leased key id.
"""

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from efface_registry.errors import EffaceError

_NONCE_SIZE = 12
_CONTENTS, _VECTOR = b"c", b"v"

_encode_fields = msgspec.msgpack.Encoder().encode
_decode_fields = msgspec.msgpack.Decoder(tuple[str, str, str, str]).decode


class DecryptionFailed(EffaceError):
    """A ciphertext fails authentication: it was altered, or it is not under this key."""


class RecordKey(NamedTuple):
    key_id: int
    secret: bytes

    def __repr__(self) -> str:
        return f"RecordKey(key_id={self.key_id})"


@dataclass(slots=True, repr=False)
class Contents:
    """The personal data of one generation. The JSON is decoded on demand."""

    generation: int
    scope: str
    key: str
    subjects_json: str
    value_json: str
    vector: bytes | None

    def decode_subjects(self) -> list[str]:
        subjects: list[str] = msgspec.json.decode(self.subjects_json)
        return subjects

    def decode_value(self) -> Any:
        return json.loads(self.value_json)


def encrypt_bytes(cipher: AESGCM, plaintext: bytes, associated_data: bytes) -> bytes:
    nonce = os.urandom(_NONCE_SIZE)
    return nonce + cipher.encrypt(nonce, plaintext, associated_data)


def decrypt_bytes(cipher: AESGCM, ciphertext: bytes, associated_data: bytes) -> bytes:
    """Invert `encrypt_bytes`. Raises DecryptionFailed."""
    view = memoryview(ciphertext)
    try:
        return cipher.decrypt(view[:_NONCE_SIZE], view[_NONCE_SIZE:], associated_data)
    except InvalidTag, ValueError:
        raise DecryptionFailed from None


def encrypt_contents(
    key: RecordKey, digest: bytes, fields: tuple[str, str, str, str], vector: bytes | None
) -> tuple[bytes, bytes | None]:
    """Return the ciphertexts of `fields` (scope, key, subjects, value) and of `vector`."""
    cipher, header = AESGCM(key.secret), key.key_id.to_bytes(8) + digest
    return (
        encrypt_bytes(cipher, _encode_fields(fields), header + _CONTENTS),
        vector and encrypt_bytes(cipher, vector, header + _VECTOR),
    )


def decrypt_contents(
    key: RecordKey, digest: bytes, generation: int, ciphertext: bytes, vector: bytes | None
) -> Contents:
    """Invert `encrypt_contents`. Raises DecryptionFailed."""
    cipher, header = AESGCM(key.secret), key.key_id.to_bytes(8) + digest
    try:
        return Contents(
            generation,
            *_decode_fields(decrypt_bytes(cipher, ciphertext, header + _CONTENTS)),
            vector and decrypt_bytes(cipher, vector, header + _VECTOR),
        )
    except DecryptionFailed:
        raise _make_alteration_error(generation) from None


def decrypt_fields(
    secret: bytes, header: bytes, generation: int, ciphertext: bytes
) -> tuple[str, str, str, str]:
    """Return only the `fields` of `encrypt_contents`. `header` is the key id, then the digest."""
    try:
        nonce, encrypted = ciphertext[:_NONCE_SIZE], ciphertext[_NONCE_SIZE:]
        return _decode_fields(AESGCM(secret).decrypt(nonce, encrypted, header + _CONTENTS))
    except InvalidTag, ValueError:
        raise _make_alteration_error(generation) from None


def _make_alteration_error(generation: int) -> DecryptionFailed:
    return DecryptionFailed(
        f"The ciphertext of generation {generation} fails authentication: it was altered"
    )
