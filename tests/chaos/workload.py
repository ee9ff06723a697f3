"""Clients that contend for the same few subjects, scopes and keys, and record every result."""

import contextlib
import random
import time
from collections import deque

import efface
from chaos.canaries import COMMON_WORD, build_value, build_vector, extract_word
from chaos.history import (
    Address,
    Batch,
    Delete,
    Forget,
    Found,
    LedgerChange,
    NotFound,
    Release,
    Version,
    Write,
    build_subject_selector,
)
from efface.request_files import read_requests

BULK_FORGET_COUNT = 250
_BULK_SURVIVOR_COUNT = 5
_SHORT_TTL_SECONDS = 0.05


def build_read_result(operation, start, records, are_live=True):
    """`records` yields (scope, key, value, generation)."""
    versions = [
        (Version(Address(scope, key), extract_word(value)), generation)
        for scope, key, value, generation in records
    ]
    end = time.monotonic()
    return Found(start=start, end=end, operation=operation, versions=versions, are_live=are_live)


class Client:
    """Runs random operations. `seed` fixes its choices, but not the interleaving of threads."""

    def __init__(self, state, library, seed, http_memory=None):
        """With `http_memory`, every operation that has an HTTP route uses it."""
        self.state, self.history = state, state.history
        self.library, self.memory = library, http_memory or library
        self.interface = "http" if http_memory else "library"
        self.random = random.Random(seed)

    def get_operation_weights(self):
        return {
            self.write_record: 22,
            self.overwrite_record: 14,
            self.update_record: 3,
            self.derive_record: 7,
            self.replicate_record: 7,
            self.delete_record: 3,
            self.read_record: 18,
            self.search_scope: 10,
            self.list_records: 1,
            self.export_subject: 2,
            self.forget_random_target: 7,
            self.rewrite_expired_key: 3,
            self.forget_expired_key: 3,
        }

    def run_step(self):
        weights = self.get_operation_weights()
        [operation] = self.random.choices([*weights], [*weights.values()])
        operation()

    @contextlib.contextmanager
    def record_call(self, *changes):
        """Record the times and outcome of one call. Only a refusal proves that it had no effect."""
        lock = self.state.ledger_lock.acquire_shared()
        with lock if isinstance(changes[0], LedgerChange) else contextlib.nullcontext():
            start, outcome = time.monotonic(), "unknown"
            try:
                yield
                outcome = "done"
            except efface.MemoryForgotten:
                outcome = "forgotten"
            except efface.MemoryNotFound, efface.WriteConflict:
                outcome = "refused"
            except efface.InvalidInput:
                if not isinstance(changes[0], Write | Release):  # Only those have a rule for it.
                    raise
                outcome = "invalid"
            finally:
                for change in changes:
                    change.start, change.end = start, time.monotonic()
                    change.interface = self.interface
                    if change.outcome == "unknown":
                        change.outcome = outcome
                self.history.extend(changes)

    def choose_subject(self):
        if self.random.random() < 0.4:
            self.state.subjects.append(self.state.canaries.create_name())
        return self.random.choice(self.state.subjects)

    def create_address(self):
        create_name = self.state.canaries.create_name
        if self.random.random() < 0.03:
            team_scope, user_scope = f"team:{create_name()}", f"user:{self.choose_subject()}"
            self.state.scopes.append(self.random.choice([team_scope, team_scope, user_scope]))
        return Address(self.random.choice(self.state.scopes), create_name())

    def choose_ttl(self):
        return self.random.uniform(0.05, 1.5) if self.random.random() < 0.3 else None

    def send_write(self, address, ttl, parents=(), subjects=None, **options):
        if subjects is None:
            subjects = [self.choose_subject() for _ in range(self.random.choice([0, 1, 1, 1, 2]))]
        own_selectors = address.selectors.union(map(build_subject_selector, subjects))
        write = Write(
            version=Version(address, word := self.state.canaries.create_word()),
            selectors=own_selectors.union(*(parent.selectors for parent in parents)),
            sources=[parent.version for parent in parents if "sources" in options],
            ttl=ttl,
            has_vector=self.random.random() < 0.6,
        )
        self.state.addresses.append(address)
        with self.record_call(write):
            write.generation = self.memory.write(
                *(address.scope, address.key, build_value(word)),
                subjects=subjects,
                ttl=write.ttl,
                vector=build_vector(word) if write.has_vector else None,
                **options,
            )
            self.state.recent_writes.append(write)
        return write

    def write_record(self):
        if (write := self.send_write(self.create_address(), self.choose_ttl())).outcome == "done":
            self.state.replication_origins.append(write)

    def overwrite_record(self):
        if self.random.random() < 0.3:
            self.state.contended_addresses.append(self.create_address())
        self.send_write(self.random.choice(self.state.contended_addresses), self.choose_ttl())

    def update_record(self):
        addresses = set(self.state.contended_addresses.copy())
        writes = self.state.recent_writes.copy()
        if candidates := [write for write in writes if write.version.address in addresses]:
            base = self.random.choice(candidates)
            self.send_write(base.version.address, self.choose_ttl(), [base], expect=base.generation)

    def derive_record(self):
        if writes := self.state.recent_writes.copy():
            parents = self.random.choices(writes, k=self.random.choice([1, 2]))
            sources = [
                (parent.version.address.scope, parent.version.address.key, parent.generation)
                for parent in parents
            ]
            self.send_write(self.create_address(), self.choose_ttl(), parents, sources=sources)

    def replicate_record(self):
        if not self.state.replication_origins:
            return
        origin, address = self.random.choice(self.state.replication_origins), self.create_address()
        replica = Write(
            version=Version(address, origin.version.word),
            selectors=origin.selectors | address.selectors,
            ttl=self.choose_ttl(),
            is_replica=True,
            has_vector=origin.has_vector,
        )
        self.state.addresses.append(address)
        with self.record_call(replica):
            replica.generation = self.memory.replicate(
                *(origin.version.address.scope, origin.version.address.key),
                to=address.scope,
                as_key=address.key,
                ttl=replica.ttl,
            )
            self.state.recent_writes.append(replica)

    def delete_record(self):
        address = self.random.choice(self.state.addresses)
        with self.record_call(Delete(address=address)):
            self.memory.delete(address.scope, address.key)

    def _record_results(self, operation, start, scope, records):
        rows = [(scope, record.key, record.value, record.generation) for record in records]
        self.history.append(build_read_result(operation, start, rows))

    def read_record(self, address=None):
        address, start = address or self.random.choice(self.state.addresses), time.monotonic()
        try:
            record = self.memory.read(address.scope, address.key)
        except (efface.MemoryNotFound, efface.MemoryForgotten) as error:
            is_forgotten, end = isinstance(error, efface.MemoryForgotten), time.monotonic()
            self.history.append(
                NotFound(start=start, end=end, address=address, is_forgotten=is_forgotten)
            )
        else:
            rows = [(address.scope, address.key, record.value, record.generation)]
            self.history.append(build_read_result("read", start, rows))

    def search_scope(self, scope=None):
        scope, start = scope or self.random.choice(self.state.scopes), time.monotonic()
        mode = self.random.choice(["keyword", "vector", "hybrid"])
        hits = self.memory.search(scope, COMMON_WORD, mode=mode, limit=20)
        self._record_results(mode, start, scope, hits)

    def list_records(self, scope=None):
        scope, start = scope or self.random.choice(self.state.scopes), time.monotonic()
        self._record_results("list", start, scope, list(self.library.records(scope)))

    def export_subject(self, subject=None):
        subject, start = subject or self.random.choice(self.state.subjects), time.monotonic()
        records = self.memory.export(subject)["records"]
        for are_live in {True, *(record["state"] == "live" for record in records)}:
            rows = [
                (record["scope"], record["key"], record["value"], None)
                for record in records
                if (record["state"] == "live") == are_live
            ]
            self.history.append(build_read_result("export", start, rows, are_live))

    def _create_expired_address(self):
        """Return the address of an expired record, which may or may not have been swept."""
        self.send_write(address := self.create_address(), _SHORT_TTL_SECONDS)
        time.sleep(self.random.uniform(1, 3) * _SHORT_TTL_SECONDS)
        return address

    def rewrite_expired_key(self):
        self.send_write(self._create_expired_address(), ttl=None)

    def forget_expired_key(self):
        address = self._create_expired_address()
        self._send_forget(self.memory.forget, "key", [address.scope, address.key])
        self.read_record(address)

    def forget_random_target(self):
        address, sample = self.random.choice(self.state.addresses), self.random.random()
        if sample < 0.04:
            self._send_forget(self.memory.forget_scope, "scope", [address.scope])
        elif sample < 0.5:
            self._send_forget(self.memory.forget, "key", [address.scope, address.key])
        else:
            self.forget_subject(self.choose_subject())
        self.read_record(address)

    def forget_subject(self, subject, stage=None):
        self._send_forget(self.memory.forget_subject, "subject", [subject], stage)

    def _send_forget(self, method, kind, names, stage=None):
        stage = stage or self.random.choice(["fenced"] * 2 + ["erased"] * 3 + ["scrubbed"])
        forget = Forget(selector=" ".join([kind, *names]), awaited_stage=stage)
        self.state.named_selectors.append(forget.selector)
        with self.record_call(forget):
            try:
                receipt = method(*names, wait=stage, timeout=0.5)
            except efface.CascadeIncomplete as incomplete:
                receipt = incomplete.receipt
            forget.receipt = receipt.position, receipt.id
            forget.status, forget.pending_stores = receipt.status, receipt.pending
            if self.interface == "http":
                forget.http_status = receipt.http_status

    def forget_batch(self, subjects, source):
        """`source` is "list", which fences before it returns, "transaction" or "file"."""
        batch, status = Batch(size=len(subjects)), "fenced" if source == "list" else "queued"
        selectors = list(map(build_subject_selector, subjects))
        forgets = [Forget(selector=selector, status=status) for selector in selectors]
        self.state.named_selectors.extend(selectors)
        with self.record_call(batch, *forgets):
            if source == "list":
                batch.id = self.memory.forget_subjects(subjects, wait="fenced").id
            elif source == "file":
                file = read_requests("\n".join(["user_id", *subjects]).encode(), "requests.csv")
                batch.id = self.library.submit_batch(file).id
            else:
                with self.library.session.database.connection() as connection:
                    batch.id = self.library.enqueue_forget(connection, subjects)


class BulkClient(Client):
    """Loads hundreds of subjects in one call, and forgets nearly all of an earlier load."""

    def __init__(self, state, library, seed):
        super().__init__(state, library, seed)
        self._loads = deque()
        self._is_scope_forgotten = False

    def run_step(self):
        if len(self._loads) > self.random.choice([0, 1, 3]):
            self._forget_load(self._loads.popleft())
        else:
            self._load_subjects()

    def _load_subjects(self):
        canaries = self.state.canaries
        if self._is_scope_forgotten or self.random.random() < 0.1:
            self.state.bulk_scope = f"bulk:{canaries.create_name()}"
        writes_by_subject, rows = {}, []
        for _ in range(BULK_FORGET_COUNT + _BULK_SURVIVOR_COUNT):
            address = Address(self.state.bulk_scope, canaries.create_name())
            subject, word = canaries.create_name(), canaries.create_word()
            writes_by_subject[subject] = Write(
                version=Version(address, word),
                selectors=address.selectors | {build_subject_selector(subject)},
                has_vector=True,
            )
            rows.append(
                {"scope": address.scope, "key": address.key, "value": build_value(word)}
                | {"subjects": [subject], "vector": build_vector(word)}
            )
        self._loads.append(writes_by_subject)
        writes = list(writes_by_subject.values())
        with self.record_call(*writes):
            for row_number, error in self.memory.write_many(rows).refused:
                is_forgotten = isinstance(error, efface.MemoryForgotten)
                writes[row_number - 1].outcome = "forgotten" if is_forgotten else "refused"
        self._is_scope_forgotten = writes[0].outcome == "forgotten"
        # write_many returns no generations, and the stores identify records only by generation.
        self.list_records(self.state.bulk_scope)

    def _forget_load(self, writes_by_subject):
        subjects = self.random.sample(list(writes_by_subject), BULK_FORGET_COUNT)
        self.forget_batch(subjects, self.random.choice(["transaction", "list", "list"]))
        address = writes_by_subject[subjects[0]].version.address
        self.read_record(address)
        self.search_scope(address.scope)
