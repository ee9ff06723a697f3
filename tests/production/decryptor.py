"""Decryption of a Postgres backup by trial, written without any of the product's code."""

import hmac
import struct
from contextlib import suppress
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

ROOT_LEVEL = 14
_HEAP_PAGE_SIZE = 8192


class Ciphertext(NamedTuple):
    key_id: int
    digest: bytes
    data: bytes

    def try_decrypt(self, key):
        """Return the plaintext, or None if `key` is wrong."""
        associated_data = self.key_id.to_bytes(8) + self.digest + b"c"
        with suppress(InvalidTag):
            return AESGCM(key).decrypt(self.data[:12], self.data[12:], associated_data)


def read_heap(path):
    """Return the ciphertexts in a file of efface.contents, whether or not a row is visible."""
    heap, ciphertexts = path.read_bytes(), set()
    for start in range(0, len(heap), _HEAP_PAGE_SIZE):
        page = heap[start : start + _HEAP_PAGE_SIZE]
        [pointers_end] = struct.unpack_from("=H", page, 12)
        for (pointer,) in struct.iter_unpack("=I", page[24:pointers_end]):
            if pointer >> 15 & 3 == 1:  # LP_NORMAL
                row = page[pointer & 0x7FFF :]
                row = row[row[22] :]  # t_hoff
                key_id, digest, header = struct.unpack_from("=8xq16sI", row)
                is_short = header & 1
                size = (header & 0xFF) >> 1 if is_short else header >> 2
                ciphertexts.add(Ciphertext(key_id, digest, row[33 if is_short else 36 : 32 + size]))
    return ciphertexts


def decrypt_by_trial(ciphertexts, candidates):
    """Try each of `candidates` as a seed at each level, where level 0 is a key.

    Returns the plaintext of each ciphertext that opens.
    """
    plaintexts = {}
    for level in range(ROOT_LEVEL + 1):
        if not (remaining := ciphertexts - plaintexts.keys()):
            break
        steps, key_indexes = _plan_derivation({item.key_id for item in remaining}, level)
        for candidate in candidates:
            seeds = [candidate]
            for parent_index, message in steps:
                seeds.append(hmac.digest(seeds[parent_index], message, "sha256"))
            for item in remaining:
                if plaintext := item.try_decrypt(seeds[key_indexes[item.key_id]]):
                    plaintexts[item] = plaintext
    return plaintexts


def _plan_derivation(key_ids, seed_level):
    """Return the HMACs that derive `key_ids` from one seed, and the index of each key's result."""
    steps, key_indexes = {}, {}
    for key_id in key_ids:
        index = 0
        for level in reversed(range(seed_level)):
            index = steps.setdefault((index, bytes([key_id >> 4 * level & 15])), len(steps) + 1)
        key_indexes[key_id] = index
    return list(steps), key_indexes


def derive_secrets(keyring_file, ciphertext):
    """Return the key of `ciphertext`, and its ancestors from the seed in `keyring_file`."""
    for tag, seed in (
        struct.unpack_from("<Q32s", keyring_file, offset)
        for offset in range(0, len(keyring_file) - 39, 8)
    ):
        level = tag & 0xFF
        if level <= ROOT_LEVEL and (tag >> 8) >> 4 * level == ciphertext.key_id >> 4 * level:
            seeds = [seed]
            for _, message in _plan_derivation([ciphertext.key_id], level)[0]:
                seeds.append(hmac.digest(seeds[-1], message, "sha256"))
            if ciphertext.try_decrypt(seeds[-1]):
                return seeds
    raise AssertionError(f"keyring_file cannot derive key {ciphertext.key_id}")
