"""Keyed digests, by which the registry matches an identifier without storing it."""

import hmac
from enum import IntEnum
from typing import NamedTuple, NewType

from efface_registry.identifiers import get_canonical_subject, get_scope_subject

Digest = NewType("Digest", str)
"""32 hex digits, stored as a uuid: 120 bits of HMAC-SHA256, then a byte for the kind."""

SLOTS = 256
SLOT_SHIFT = 55
"""A scope's slot is the top 8 bits of its 63-bit number, so a slot is a range of scopes."""


class Kind(IntEnum):
    TENANT = 1
    SCOPE = 2
    KEY = 3
    SUBJECT = 4
    SECRET = 5


_LABELS_AND_SUFFIXES = {kind: (kind.name.lower(), f"{kind:02x}") for kind in Kind}


class Address(NamedTuple):
    key: Digest
    scope: Digest
    lineage_digests: list[Digest]
    """Every digest whose fence covers this key."""


class Digests:
    """Computes the digests of one tenant's identifiers, which must be normalised."""

    def __init__(self, secret: bytes, tenant: str) -> None:
        self._keyed_mac = hmac.new(secret, digestmod="sha256")
        self._tenant = tenant
        self.tenant = self._compute_digest(Kind.TENANT)

    def _compute_digest(self, kind: Kind, *names: str) -> Digest:
        # No identifier holds a NUL, so the joined parts are unambiguous.
        label, suffix = _LABELS_AND_SUFFIXES[kind]
        mac = self._keyed_mac.copy()
        mac.update("\0".join((self._tenant, label, *names)).encode())
        return Digest(mac.hexdigest()[:30] + suffix)

    def digest_subject(self, subject: str) -> Digest:
        return self._compute_digest(Kind.SUBJECT, get_canonical_subject(subject))

    def digest_subject_literally(self, text: str) -> Digest:
        return self._compute_digest(Kind.SUBJECT, text)

    def digest_scope(self, scope: str) -> Digest:
        return self._compute_digest(Kind.SCOPE, scope)

    def digest_key(self, scope: str, key: str) -> Digest:
        return self._compute_digest(Kind.KEY, scope, key)

    def derive_secret(self, purpose: str) -> Digest:
        return self._compute_digest(Kind.SECRET, purpose)

    def get_address(self, scope: str, key: str) -> Address:
        key_digest, scope_digest = self.digest_key(scope, key), self.digest_scope(scope)
        lineage_digests = [key_digest, scope_digest, self.tenant]
        if subject := get_scope_subject(scope):
            lineage_digests.append(self.digest_subject(subject))
        return Address(key_digest, scope_digest, lineage_digests)

    def get_reference_address(self, scope: str, key: str) -> Address:
        """Return the address of a tracked reference. No record's scope starts with `#`."""
        return self.get_address(f"#{scope}", key)


def get_scope_number(scope: Digest) -> int:
    """Return the 63-bit number by which derived stores identify `scope`."""
    return int(scope[:16], 16) >> 1


def get_slot_range(slot: int) -> tuple[int, int]:
    """Return the first and last scope numbers of `slot`."""
    return slot << SLOT_SHIFT, ((slot + 1) << SLOT_SHIFT) - 1
