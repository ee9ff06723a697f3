"""Writing, reading, replicating and deleting records."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

from efface.client.replicas import ReplicaReader
from efface.client.session import DEFAULT_TIMEOUT, ClientBase, check_timeout
from efface.client.writes import UNSET, Unset, WriteBuilder
from efface_registry.digests import Digest, get_scope_number
from efface_registry.errors import (
    EffaceError,
    InvalidInput,
    Unavailable,
)
from efface_registry.identifiers import check_key
from efface_registry.models import Record
from efface_registry.repositories import ledger, records, retention, search
from efface_registry.repositories.writes import Write, write_records
from efface_registry.values import to_ttl_seconds

type Ttl = float | timedelta | Unset | None
type Source = Record | tuple[str, str] | tuple[str, str, int]

# A chunk's transaction holds a lock that blocks the tenant's forgets, so chunks are small.
_MAX_CHUNK_ROWS = 128
_MAX_CHUNK_BYTES = 1024 * 1024

_REQUIRED_FIELDS = ("scope", "key", "value")
_OPTIONAL_FIELDS = ("subjects", "ttl", "sources", "vector", "expect", "ticket")


@dataclass(frozen=True, slots=True)
class Refusal:
    row: int
    """Counted from 1."""
    error: EffaceError

    def __iter__(self) -> Iterator[int | EffaceError]:
        return iter((self.row, self.error))


@dataclass(frozen=True, slots=True)
class WriteResult:
    written: int
    refused: list[Refusal]


class MemoryOperations(ClientBase):
    @cached_property
    def _write_builder(self) -> WriteBuilder:
        return WriteBuilder(self._digests, self._resolver, self.session.settings.ttl)

    def write(
        self,
        scope: str,
        key: str,
        value: Any,
        *,
        subjects: Iterable[str] | None = None,
        ttl: Ttl = UNSET,
        sources: Iterable[Source] | None = None,
        vector: Sequence[float] | None = None,
        expect: int | None = None,
        ticket: int | None = None,
    ) -> int:
        """Store the JSON `value` at `key` in `scope`, and return its generation.

        `subjects` are the people that it is about, and `sources` the records that it was derived
        from: forgetting any of them also erases it. An overwrite that gives neither keeps those of
        the live record. `ttl` is seconds, a timedelta, or None for no expiry, and defaults to the
        scope's. `vector` replaces the computed embedding. With `expect`, the write commits only
        over that generation, and keeps its lineage and, without `ttl`, its expiry. `ticket`, from
        `ticket()`, is required after a reinstatement.

        Raises MemoryForgotten if the key, the scope, a subject or a source was forgotten,
        WriteConflict if `expect` is not the live generation, and MemoryExpired if it has expired.
        """
        return self._commit_write(
            self._write_builder.build_write(
                *(scope, key, value),
                subjects=subjects,
                ttl=ttl,
                sources=sources,
                vector=self.session.encode_vector(vector),
                expect=expect,
                ticket=ticket,
            )
        )

    def _commit_write(self, write: Write) -> int:
        [outcome] = write_records(self._database, self._digests.tenant, [write], set())
        if isinstance(outcome, EffaceError):
            raise outcome
        return outcome

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Raise InvalidInput if `row` is not valid for `write_many`. Nothing is written."""
        self._prepare_row(row)

    def _prepare_row(self, row: Mapping[str, Any]) -> Write:
        if not isinstance(row, Mapping):
            raise InvalidInput("a row must be a mapping of write's arguments")
        if missing := [name for name in _REQUIRED_FIELDS if name not in row]:
            raise InvalidInput(f"{missing[0]} is missing")
        # Dropping a misspelt `subject` would store a record that no forget reaches.
        if row.keys() - {*_REQUIRED_FIELDS, *_OPTIONAL_FIELDS}:
            raise InvalidInput(
                f"a field is not one of {', '.join(_REQUIRED_FIELDS + _OPTIONAL_FIELDS)}"
            )
        vector = self.session.encode_vector(row.get("vector"))
        return self._write_builder.build_write(**{**row, "vector": vector})

    def write_many(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        on_progress: Callable[[int], None] | None = None,
    ) -> WriteResult:
        """Write `rows`, which are mappings of the arguments of `write`, in order.

        Returns the number written, and the row number and error of each refused row. A refused row
        does not stop the others. `on_progress` is called with the number of rows processed.
        """
        written_count = 0
        refused: list[Refusal] = []
        forgotten_keys: set[Digest] = set()
        for chunk in self._iter_chunks(rows, refused):
            outcomes = write_records(
                self._database, self._digests.tenant, list(chunk.values()), forgotten_keys
            )
            for row_number, outcome in zip(chunk, outcomes, strict=True):
                if isinstance(outcome, EffaceError):
                    refused.append(Refusal(row_number, outcome))
                else:
                    written_count += 1
            if on_progress:
                on_progress(written_count + len(refused))
        return WriteResult(written_count, sorted(refused, key=lambda refusal: refusal.row))

    def _iter_chunks(
        self, rows: Iterable[Mapping[str, Any]], refused: list[Refusal]
    ) -> Iterator[dict[int, Write]]:
        chunk: dict[int, Write] = {}
        byte_count = 0
        for row_number, row in enumerate(rows, 1):
            try:
                chunk[row_number] = write = self._prepare_row(row)
            except InvalidInput as error:
                refused.append(Refusal(row_number, error.with_traceback(None)))
                continue
            byte_count += len(write.value_json) + 1024 * len(write.request.source_keys)
            if len(chunk) == _MAX_CHUNK_ROWS or byte_count > _MAX_CHUNK_BYTES:
                yield chunk
                chunk, byte_count = {}, 0
        if chunk:
            yield chunk

    def read(self, scope: str, key: str) -> Record:
        """Return the live record at `key` in `scope`.

        Raises MemoryForgotten if it was forgotten, MemoryExpired if it has expired, and
        MemoryNotFound if there is none.
        """
        return self._read_record(scope, key, self.session.replicas)[0]

    def _read_record(
        self,
        scope: str,
        key: str,
        replicas: ReplicaReader | None = None,
        *,
        with_vector: bool = False,
    ) -> tuple[Record, bytes | None]:
        raw_scope, scope, key = scope, self._resolver.resolve_scope(scope), check_key(key)
        address = self._digests.get_address(scope, key)
        address.lineage_digests.extend(self._resolver.get_legacy_scope_digests(raw_scope))
        read_replica = (
            partial(replicas.read_ciphertext, get_scope_number(address.scope)) if replicas else None
        )
        return records.read_record(
            self._database, address, with_vector=with_vector, read_replica=read_replica
        )

    def records(self, scope: str) -> Iterator[Record]:
        """Yield every live record in `scope`, from the oldest write to the newest."""
        yield from records.iter_records(
            self._database, self._digests.tenant, self._get_scope_number(scope)
        )

    def scopes(self) -> Iterator[str]:
        """Yield the name of every scope that has a live record, in no particular order."""
        return records.iter_scope_names(self._database, self._digests.tenant)

    def replicate(
        self,
        scope: str,
        key: str,
        *,
        to: str,
        as_key: str | None = None,
        ttl: Ttl = UNSET,
        ticket: int | None = None,
    ) -> int:
        """Copy the record at `key` in `scope` into the scope `to`. Returns the new generation.

        `as_key` is the replica's key, by default `key`. `ttl` and `ticket` are as for `write`. The
        replica outlives its origin's expiry, overwrite or delete, but not a forget.

        Raises the errors of `read` and `write`, and WriteConflict if the destination holds a record
        that is not a replica of this one.
        """
        to = self._resolver.resolve_scope(to, "to")
        as_key = key if as_key is None else check_key(as_key, "as_key")
        origin, vector = self._read_record(scope, key, with_vector=True)
        if (to, as_key) == (origin.scope, origin.key):
            raise InvalidInput("to and as_key name the record itself")
        return self._commit_write(
            self._write_builder.build_write(
                *(to, as_key, origin.value),
                subjects=origin.subjects,
                ttl=ttl,
                sources=[origin],
                vector=vector,
                ticket=ticket,
                kind="replica",
            )
        )

    def delete(self, scope: str, key: str) -> bool:
        """Remove the record at `key` in `scope`, and return whether there was one.

        This is not a forget: the key stays writable, and derived records remain.
        """
        digest = self._digests.digest_key(self._resolver.resolve_scope(scope), check_key(key))
        return retention.delete_key(self._database, self._digests.tenant, digest)

    def delete_scope(self, scope: str) -> int:
        """Remove the records of `scope`, as `delete` does, and return their count."""
        return retention.delete_scope(
            self._database, self._digests.tenant, self._get_scope_number(scope)
        )

    def set_ttl(self, scope: str, ttl: Ttl = UNSET) -> None:
        """Set the default `ttl` of later writes to `scope`.

        None means no expiry. Omit `ttl` to restore the default for the scope's kind.
        """
        digest = self._digests.digest_scope(self._resolver.resolve_scope(scope))
        setting = {} if ttl is UNSET else {"seconds": to_ttl_seconds(ttl)}
        self.session.try_write_journal(
            retention.set_scope_ttl(
                self._database, self._digests.tenant, digest, setting, self.actor
            )
        )

    def sync(
        self, timeout: float | None = DEFAULT_TIMEOUT, *, scopes: Iterable[str] | None = None
    ) -> None:
        """Wait until the derived stores have indexed every earlier write, so search finds them.

        With `scopes`, only writes to those scopes are awaited. Raises Unavailable, naming the
        lagging instances, after `timeout` seconds.
        """
        for delay in self._poll_until_indexed(timeout, scopes):
            time.sleep(delay)

    def _get_scope_numbers(self, scopes: Iterable[str]) -> list[int]:
        if isinstance(scopes, str) or not isinstance(scopes, Iterable):
            raise InvalidInput("scopes must be a list")
        return [self._get_scope_number(scope) for scope in scopes]

    def _poll_until_indexed(
        self, timeout: float | None, scopes: Iterable[str] | None
    ) -> Iterator[float]:
        """Yield the seconds to sleep between polls, until every earlier write is indexed."""
        started_at, seconds = time.monotonic(), check_timeout(timeout)
        generation = search.get_latest_generation(self._database)
        scope_numbers = None if scopes is None else self._get_scope_numbers(scopes)
        has_notified = False
        while lagging := search.find_lagging_instances(
            self._database, generation, self._digests.tenant, scope_numbers
        ):
            elapsed = time.monotonic() - started_at
            if elapsed > seconds:
                causes = (f"{name} ({error})" if error else name for name, error in lagging.items())
                raise Unavailable(f"Writes are still to be indexed by {', '.join(causes)}")
            has_notified = has_notified or self.session.notifier.notify_workers(list(lagging))
            yield min(0.05, 0.002 + elapsed / 20)

    def ticket(self) -> int:
        """Return the ledger's current position, for the `ticket` argument of a write.

        Take it when you obtain the data. A reinstated target accepts only tickets taken since its
        reinstatement.
        """
        return ledger.get_head(self._database)
