"""The keyring's exceptions. None of them means that a key is destroyed."""

from efface_stores.protocol import StoreError


class KeyringMissing(StoreError):
    """The directory holds no keyring file, or the process cannot open it."""


class KeyringDamaged(StoreError):
    """The keyring file or an export of it fails verification. Import another copy."""


class KeyringLocked(StoreError):
    """A writer or an import holds the directory's lock."""
