"""Keys in the application's Redis. An id is only ever compared with a key, never put in a glob."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched, compress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from efface_stores.connectors.key_patterns import KeyMatcher, KeyParse, KeyPattern
from efface_stores.connectors.redis_persistence import (
    Info,
    get_primary_info,
    get_rewrite_commands,
    rewrite_files,
    wait_for_replicas,
)
from efface_stores.connectors.redis_values import read_key
from efface_stores.connectors.shared_entries import find_held_entries, summarise_purge
from efface_stores.protocol import Connector, ExportedEntry, Purged, Residue, Selection, StoreError

_PAGE_SIZE = 2000
_ASCII_BLANKS = bytes(range(33))
_NEEDS_NORMALISING = re.compile(rb"[^\0-\x7f]|<|mailto:|user:", re.IGNORECASE)
_DENIED_COMMAND = re.compile(r"permissions to run the '([a-z|]+)' command")
# UNLINK itself gives only a total, and each request needs its own count.
_UNLINK_EACH = b"""
    local found = {}
    for i, key in ipairs(KEYS) do found[i] = redis.call('UNLINK', key) end
    return string.char(unpack(found))
"""

type Owners = dict[bytes, set[str]]
"""The ids to which each key belongs."""


@dataclass
class RedisKeys(Connector):
    url: str = field(repr=False)
    keys: list[str]
    separator: str = ":"
    ids_hold_separator: bool = False
    persist: bool = True
    """Whether a purge rewrites the server's snapshot and append-only file before it returns."""
    scrub: bool = True

    def __post_init__(self) -> None:
        self._matcher = KeyMatcher(self.keys, self.separator, self.ids_hold_separator)
        self._patterns = self._matcher.patterns
        try:
            self._redis = redis.Redis.from_url(
                self.url, socket_timeout=30, socket_connect_timeout=5, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise ValueError("`url` must start with redis://, rediss:// or unix://") from None
        # The application's URL may enable decoding, which fails on a binary key.
        self._redis.connection_pool.connection_kwargs["decode_responses"] = False

    @property
    def scrubs(self) -> bool:
        return self.scrub and self.persist

    def check(self) -> None:
        with self._open_session() as info:
            self._send_command(b"EVAL", _UNLINK_EACH, b"0")
            keys = [key for pattern in self._patterns for key in pattern.format_keys(["id"])]
            rewrites = get_rewrite_commands(self._redis, info) if self.persist else []
            self._check_permissions(
                [["SCAN", 0], ["EXISTS", *keys], ["UNLINK", *keys], *([name] for name in rewrites)]
            )

    def _check_permissions(self, commands: list[list[Any]]) -> None:
        """Queue `commands` in a transaction that is never executed. Redis validates each."""
        pool: Any = self._redis.connection_pool
        connection = pool.get_connection()
        try:
            for command in (["MULTI"], *commands):
                # A health check's PING would be queued too.
                connection.send_command(*command, check_health=False)
                try:
                    connection.read_response()
                except redis.ResponseError as error:
                    if "unknown command" not in str(error):
                        raise
                    raise StoreError(
                        f"this Redis has disabled {command[0]}. If its provider manages "
                        "persistence, set persist = false"
                    ) from None
        finally:
            connection.disconnect()  # Discards the transaction.
            pool.release(connection)

    def count(self, selection: Selection) -> int:
        with self._open_session():
            owners, errors, _ = self._find_keys(selection)
            return self._count_existing(list(owners.keys() - errors.keys()))

    def purge(self, selection: Selection) -> Purged:
        with self._open_session() as info:
            owners, errors, ambiguous_ids = self._find_keys(selection)
            removed = self._unlink([key for key in owners if key not in errors])
            # Also when nothing was removed: the files may have a key that has left the memory.
            if self.persist:
                rewrite_files(self._redis, info)
            wait_for_replicas(self._redis, info)
            if self._count_existing(removed):
                raise StoreError("keys are there again after their deletion")
        existing = {key: owners[key] for key in (*removed, *errors)}
        return {**summarise_purge(existing, errors), **ambiguous_ids}

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        with self._open_session():
            owners, _, ambiguous_ids = self._find_keys(selection)
            for key in sorted(owners):
                is_shared = any(
                    parse.is_exact and selection.match(parse.stored) is None
                    for parse in self._parse_key(key)
                )
                for data in read_key(self._redis, key):
                    yield ExportedEntry(None, data, is_shared)
        for error in ambiguous_ids.values():
            raise error

    def iter_ids(self) -> Iterator[list[str]]:
        with self._open_session():
            for pattern in self._patterns:
                for keys in batched(self._scan_keys(pattern), _PAGE_SIZE, strict=False):
                    yield [parse.stored for key in keys for parse in self._parse_key(key)]

    def find_scrub_obstacles(self) -> list[Residue]:
        with self._open_session() as info:
            if not self.scrubs or not info.get("connected_slaves"):
                return []
        text = "bytes may remain in the files of this Redis's replicas"
        return [Residue(text, external=True)]

    def remove_bytes(self, *, again: bool) -> list[Residue]:
        """The purge has already rewritten the primary's files."""
        return self.find_scrub_obstacles()

    def _unlink(self, keys: list[bytes]) -> list[bytes]:
        """Delete `keys`, and return those that existed."""
        removed: list[bytes] = []
        for page in batched(keys, _PAGE_SIZE, strict=False):
            removed += compress(
                page, self._send_command(b"EVAL", _UNLINK_EACH, b"%d" % len(page), *page)
            )
        return removed

    def _count_existing(self, keys: list[bytes]) -> int:
        return sum(
            self._send_command(b"EXISTS", *page) for page in batched(keys, _PAGE_SIZE, strict=False)
        )

    def _send_command(self, *arguments: bytes) -> Any:
        """Pack the command directly: redis-py packs thousands of keys slower than Redis deletes
        them.
        """
        packed = b"".join([b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in arguments])
        pool: Any = self._redis.connection_pool
        connection = pool.get_connection()
        try:
            connection.send_packed_command([b"*%d\r\n%b" % (len(arguments), packed)])
            return connection.read_response(disable_decoding=True)
        finally:
            pool.release(connection)

    def _find_keys(
        self, selection: Selection
    ) -> tuple[Owners, dict[bytes, StoreError], dict[str, StoreError]]:
        """Return the keys that the ids may have, the errors of held keys, and the ambiguous ids."""
        if not selection.ids:
            return {}, {}, {}
        if len(self._patterns) == 1 and self._patterns[0].is_literal:  # Each key has one parse.
            literal_keys = self._find_literal_keys(self._patterns[0], selection)
            return {key: {id} for key, id in literal_keys}, {}, {}
        keys: set[bytes] = set()
        for pattern in self._patterns:
            if pattern.is_literal:
                keys.update(key for key, _ in self._find_literal_keys(pattern, selection))
            else:
                keys.update(self._scan_keys(pattern))
        owners, stored_values, ambiguous_ids = self._classify_keys(keys, selection)
        held = find_held_entries(selection, stored_values)
        return owners, {key: held[key] for key in held if self._redis.exists(key)}, ambiguous_ids

    def _find_literal_keys(
        self, pattern: KeyPattern, selection: Selection
    ) -> Iterable[tuple[bytes, str]]:
        spellings = selection.spellings
        if selection.exact:
            return zip(pattern.format_keys(spellings), spellings.values(), strict=True)
        # Most keys are ASCII, and can be ruled out many times faster than by normalising them.
        folded = {spelling.encode().strip(_ASCII_BLANKS).lower() for spelling in spellings}
        return [
            (key, id)
            for key in self._scan_keys(pattern)
            if (stored := key[pattern.id_slice]).strip(_ASCII_BLANKS).lower() in folded
            or _NEEDS_NORMALISING.search(stored)
            if (id := selection.match(_decode_key(stored)))
        ]

    def _scan_keys(self, pattern: KeyPattern) -> Iterator[bytes]:
        return self._redis.scan_iter(match=pattern.glob, count=5 * _PAGE_SIZE)

    def _classify_keys(
        self, keys: Iterable[bytes], selection: Selection
    ) -> tuple[Owners, dict[bytes, list[str]], dict[str, StoreError]]:
        """Return the keys that match unambiguously, every id in each, and the ambiguous ids."""
        owners: Owners = {}
        stored_values: dict[bytes, list[str]] = {}
        ambiguous_ids: dict[str, StoreError] = {}
        for key in keys:
            match = self._matcher.match_key(_decode_key(key), selection)
            if match.ids:
                owners[key], stored_values[key] = match.ids, match.stored_values
            if match.errors and self._redis.exists(key):
                ambiguous_ids |= match.errors
        return owners, stored_values, ambiguous_ids

    def _parse_key(self, key: bytes) -> list[KeyParse]:
        return self._matcher.parse_key(_decode_key(key))

    @contextmanager
    def _open_session(self) -> Iterator[Info]:
        """Yield the server's INFO. Redis quotes keys in its errors, so none is passed on."""
        try:
            yield get_primary_info(self._redis)
        except redis.exceptions.NoPermissionError as error:
            denied = _DENIED_COMMAND.search(str(error))
            permission = f"+{denied[1]}" if denied else "read and write access to the keys"
            raise StoreError(f"the Redis user lacks a right: grant it {permission}") from None
        except redis.ConnectionError, redis.TimeoutError:
            raise StoreError("Redis cannot be reached, or refuses the login") from None
        except redis.RedisError as error:
            raise StoreError(f"Redis refused a command: {type(error).__name__}") from None

    def close(self) -> None:
        self._redis.close()


def _decode_key(key: bytes) -> str:
    return key.decode(errors="surrogateescape")
