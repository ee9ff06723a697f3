"""The installation's two secrets, which are kept outside Postgres."""

import os
import secrets
import tempfile
from pathlib import Path

from efface_registry.config.settings import Settings
from efface_registry.digests import Digest, Digests
from efface_registry.errors import SetupError
from efface_registry.filesystem import sync_directory

DIGEST_KEY = "digest.key"
SIGNING_KEY = "signing.pem"


def read_digest_secret(settings: Settings) -> bytes:
    path = settings.keys_directory / DIGEST_KEY
    try:
        secret = bytes.fromhex(_read_key_file(path).decode("ascii"))
    except ValueError:
        secret = b""
    if len(secret) < 32:
        raise SetupError(f"{path} must hold at least 64 hex digits")
    return secret


def derive_secret(secret: bytes, purpose: str) -> Digest:
    return Digests(secret, "").derive_secret(purpose)


def read_signing_key(settings: Settings) -> bytes:
    return _read_key_file(settings.keys_directory / SIGNING_KEY)


def create_digest_key(settings: Settings) -> None:
    _create_key_file(settings.keys_directory / DIGEST_KEY, f"{secrets.token_hex(32)}\n".encode())


def create_signing_key(settings: Settings) -> None:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _create_key_file(settings.keys_directory / SIGNING_KEY, pem)


def _read_key_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(
            f"{path} cannot be read ({error.strerror}). `efface up` or `efface migrate` makes the "
            "keys of a new installation; an existing one needs its own, from your backup"
        ) from None


def _create_key_file(path: Path, secret: bytes) -> None:
    """Write `secret` to `path` atomically, unless that file exists."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as temp_file:
        temp_file.write(secret)
        temp_file.flush()
        os.fsync(temp_file.fileno())
        path.hardlink_to(temp_file.name)
    sync_directory(path.parent)
