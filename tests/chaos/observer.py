"""Reads the state that clients cannot: acks, the contents of each store, and the bytes on disk."""

import contextlib
import itertools
import time
from collections import defaultdict
from dataclasses import astuple
from functools import cache

from harness import STORES, wait_until

import efface
from chaos import canaries
from chaos.history import (
    Address,
    AuditFinding,
    Batch,
    FinalState,
    LedgerEntry,
    MissingIds,
    PrimaryContents,
    Scan,
    StoreContents,
    TableContents,
    Version,
    Watermarks,
    Write,
    build_subject_selector,
)
from chaos.keyring_inspector import KeyringInspector
from chaos.workload import build_read_result
from efface.client.searching import MAX_LIMIT
from efface.diagnostics import residue
from efface_registry.digests import Digests, get_scope_number
from efface_stores.keyword.inverted_index import KeywordSearch
from efface_stores.protocol import StoreCorrupt
from efface_stores.replica.scope_replica import get_schema_name
from efface_stores.segments.catalog import CatalogCorrupt
from efface_stores.segments.reader import IndexRebuilding
from efface_stores.vector.embedding_cache import VectorSearch
from efface_workers.instances.directory import get_data_directory

_MAX_HITS = 1_000_000


class Observer:
    def __init__(self, state, memory, table=None):
        self._state, self._memory, self._table = state, memory, table
        self._history = state.history
        self._database, self._settings = memory.session.database, memory.session.settings
        self._digests = Digests(memory.session.secret, memory.tenant)
        self.keyrings = KeyringInspector(state, memory)
        self._counted_position = 0
        self._step_numbers = itertools.count()
        self._selectors_by_digest, self._indexed_selector_count = {}, 0
        self._open_keyword_search = cache(lambda name: KeywordSearch(self._get_directory(name)))
        self._open_vector_search = cache(
            lambda name: VectorSearch(self._get_directory(name), canaries.DIMENSION)
        )

    def _get_directory(self, instance):
        return get_data_directory(self._settings.get_store_directory(instance))

    def _record_event(self, event_type, start, **fields):
        self._history.append(event_type(start=start, end=time.monotonic(), **fields))

    def run_step(self):
        self.read_watermarks()
        self._count_new_forgets()
        scopes = [*self._state.scopes.copy(), self._state.bulk_scope]
        with contextlib.suppress(StoreCorrupt, CatalogCorrupt, IndexRebuilding):
            self.inspect_stores(scopes[next(self._step_numbers) % len(scopes)])

    def _count_new_forgets(self):
        """Clients cannot count them: a batch does not say which of its rows were replays."""
        [(forget_count, last_position)] = self._database.fetch_rows(
            "SELECT count(*), max(position) FROM efface.ledger WHERE position > %s AND kind ~ %s",
            *(self._counted_position, "^forget_"),
        )
        self._state.forget_count += forget_count
        self._counted_position = last_position or self._counted_position

    def read_watermarks(self):
        """Return whether every ledger entry is scrubbed."""
        start = time.monotonic()
        [(head, erased, scrubbed)] = self._database.call_function("get_watermarks")
        rows = self._database.fetch_rows(
            """
            SELECT position FROM efface.requests r WHERE position > %s AND position <= %s AND (
                EXISTS (SELECT FROM efface.outbox WHERE position = r.position)
                OR (SELECT count(DISTINCT store) FROM efface.acks
                    JOIN efface.instances i ON i.id = instance
                    WHERE position = r.position AND i.role IN ('index', 'replica')) < %s)
            """,
            *(self._state.watermark, erased, len(STORES)),
        )
        self._state.watermark, self._state.backlog_size = erased, head - erased
        positions = [position for (position,) in rows]
        self._record_event(
            Watermarks, start, erased=erased, scrubbed=scrubbed, unacked_positions=positions
        )
        return scrubbed == head

    def inspect_stores(self, scope):
        number = get_scope_number(self._digests.digest_scope(scope))
        instances = [(store, store) for store in STORES]
        for store, instance in filter(None, [*instances, self._state.extra_instance]):
            start = time.monotonic()
            generations = [row[0] for row in self._fetch_entries(store, instance, number)]
            self._record_event(
                StoreContents, start, store=instance, scope=scope, generations=generations
            )

    def _fetch_entries(self, store, instance, scope):
        if store == "inverted_index":
            search = self._open_keyword_search(instance)
            return search.search(scope, canaries.COMMON_WORD, _MAX_HITS)
        if store == "embedding_cache":
            search = self._open_vector_search(instance)
            return search.search(scope, bytes(4 * canaries.DIMENSION), _MAX_HITS)
        table = f"{get_schema_name(instance)}.replicas"
        if not self._database.fetch_value("SELECT to_regclass(%s) IS NOT NULL", table):
            return []
        return self._database.fetch_rows(
            f"SELECT generation FROM {table} WHERE scope_number = %s", scope
        )

    def inspect_primary(self, subject):
        start = time.monotonic()
        rows = self._database.fetch_rows(
            """
            SELECT c.generation, c.key_id
            FROM efface.generations g JOIN efface.contents c ON c.generation = g.id
            WHERE g.lineage_digests @> ARRAY[%s::uuid]
            """,
            self._digests.digest_subject(subject),
        )
        keys = self._database.read_keys([key_id for _, key_id in rows])
        generations = [generation for (generation, _), key in zip(rows, keys, strict=True) if key]
        selector = build_subject_selector(subject)
        self._record_event(PrimaryContents, start, selector=selector, generations=generations)

    def inspect_table(self):
        start = time.monotonic()
        self._record_event(TableContents, start, words=self._table.fetch_words())

    def find_missing_ids(self):
        """Return the subjects of the requests whose receipts say to forget the person again."""
        start = time.monotonic()
        rows = self._database.fetch_rows(
            """
            SELECT DISTINCT unnest(subjects)::text FROM efface.outbox
            WHERE subjects IS NOT NULL AND error ILIKE %s
            """,
            "%plain%again%",
        )
        if selectors := self._resolve_digests(digest for (digest,) in rows):
            self._record_event(MissingIds, start, selectors=selectors)
        return [selector.split()[1] for selector in selectors]

    def _resolve_digests(self, digests):
        """Return the selector of each of `digests`, or None for one that no client named."""
        new_selectors = self._state.named_selectors[self._indexed_selector_count :]
        self._indexed_selector_count += len(new_selectors)
        for selector in new_selectors:
            kind, *names = selector.split()
            self._selectors_by_digest[getattr(self._digests, f"digest_{kind}")(*names)] = selector
        return [self._selectors_by_digest.get(digest.replace("-", "")) for digest in digests]

    def scan_residue(self):
        """If a fault interrupts the scan, the partial result is still recorded."""
        start, matches = time.monotonic(), defaultdict(set)
        try:
            for location, data in residue.read_contents(self._settings, overlap=16):
                matches[location].update(map(bytes.decode, canaries.PATTERN.findall(data)))
        finally:
            canaries_by_location = {location: [*words] for location, words in matches.items()}
            self._record_event(Scan, start, canaries=canaries_by_location)

    def record_final_state(self, timeout, unblock_requests):
        """Wait for all pending work, then inspect everything. No fault may be active."""

        def is_finished():
            if not unblock_requests() or self._database.fetch_value(
                "SELECT count(*) FROM efface.staged_rows"
            ):
                return False
            return self.read_watermarks()

        wait_until(is_finished, timeout)
        wait_until(lambda: self._memory.sync(timeout=1) is None, timeout)
        audit = audit_after_repair = self._run_audit(timeout, repair=False)
        if audit:
            audit_after_repair = self._run_audit(timeout, repair=True)
        wait_until(is_finished, timeout)

        start = time.monotonic()
        records = [
            (Version(Address(scope, row.key), canaries.extract_word(row.value)), row.generation)
            for scope in self._memory.scopes()
            for row in self._memory.records(scope)
        ]
        self._record_event(
            FinalState,
            start,
            ledger=self._fetch_ledger(),
            records=records,
            batch_sizes=self._fetch_batch_sizes(),
            audit=audit,
            audit_after_repair=audit_after_repair,
        )
        writes = [event for event in self._history if isinstance(event, Write)]
        for scope in {write.version.address.scope for write in writes}:
            self.inspect_stores(scope)
        for scope in {version.address.scope for version, _ in records}:
            self._search_whole_scope(scope)
        if self._table:
            self.inspect_table()
        self.keyrings.inspect_instances(is_final=True)
        self._database.fetch_rows(
            f"CREATE TABLE IF NOT EXISTS public.scan_control AS SELECT '{canaries.CONTROL}' word"
        )
        wait_until(self._scan_between_scrubs, timeout)

    def _search_whole_scope(self, scope):
        for mode in ("keyword", "vector"):
            start = time.monotonic()
            hits = self._memory.search(scope, canaries.COMMON_WORD, mode=mode, limit=MAX_LIMIT)
            rows = [(scope, hit.key, hit.value, hit.generation) for hit in hits]
            self._history.append(build_read_result(mode, start, rows))

    def _scan_between_scrubs(self):
        """Return False if a scrub overlapped: a scan can miss a record that moves between files."""
        query = """
            SELECT min(scrubbed_epoch), max(scrub_epoch) FROM efface.instances, efface.installation
            WHERE retired_at IS NULL AND scrubs
        """
        [(finished_epoch, latest_epoch)] = self._database.fetch_rows(query)
        if finished_epoch < latest_epoch:
            return False
        self._database.fetch_rows("CHECKPOINT")  # Flush the control to its table's file.
        self.scan_residue()
        return self._database.fetch_rows(query) == [(finished_epoch, latest_epoch)]

    def _run_audit(self, timeout, repair):
        findings = self._memory.audit(repair=repair, timeout=timeout).findings
        return [AuditFinding(*astuple(finding)[:3]) for finding in findings]

    def _fetch_batch_sizes(self):
        sizes = {}
        for batch in [event for event in self._history if isinstance(event, Batch) and event.id]:
            with contextlib.suppress(efface.MemoryNotFound):
                sizes[batch.id] = sum(1 for _ in self._memory.batch(batch.id).outcomes())
        return sizes

    def _fetch_ledger(self):
        rows = self._database.fetch_rows(
            """
            SELECT position, id::text, split_part(kind, '_', 1), digests::text[], reason,
                EXISTS (SELECT FROM efface.requests r WHERE r.position = l.position)
            FROM efface.ledger l
            WHERE tenant = %s AND kind ~ '^(forget_.*|hold|release|link)$' ORDER BY position
            """,
            self._digests.tenant,
        )
        return [
            LedgerEntry(position, id, kind, self._resolve_digests(digests), reason, has_receipt)
            for position, id, kind, digests, reason, has_receipt in rows
        ]
