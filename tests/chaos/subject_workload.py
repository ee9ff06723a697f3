"""Clients that place and release holds, link aliases, and insert rows in the connected table."""

import itertools
import time

from chaos.checker.model import CLOCK_TOLERANCE_SECONDS
from chaos.history import (
    ActiveHolds,
    Batch,
    Forget,
    Hold,
    Link,
    Release,
    RowInsert,
    build_subject_selector,
)
from chaos.workload import Client

_MAX_ACTIVE_HOLDS = 4
_MAX_SINGLE_FORGETS = 20
_GRACE_SECONDS = 1


class SubjectClient(Client):
    def __init__(self, state, library, seed, observer, table=None, http_memory=None):
        super().__init__(state, library, seed, http_memory)
        self._observer, self._table = observer, table
        self._should_cancel = itertools.cycle([True, False])

    def get_operation_weights(self):
        return {
            self.hold_random_subject: 2,
            self.release_oldest_holds: 6,
            self.link_random_subjects: 1,
            self.forget_under_two_holds: 2,
            self.forget_through_alias: 2,
            self.forget_small_batch: 2,
            self.insert_random_row: 2,
            self.schedule_batch: 2 if self.interface == "library" else 0,
        }

    def _create_subject(self):
        """Return a new subject that has one record and one row, and the record's address."""
        subject, address = self.state.canaries.create_name(), self.create_address()
        self.send_write(address, self.choose_ttl(), subjects=[subject])
        self._insert_row(subject)
        return subject, address

    def _insert_row(self, subject):
        if self._table:
            word = self.state.canaries.create_word()
            row = RowInsert(selector=build_subject_selector(subject), word=word)
            with self.record_call(row):
                self._table.insert_row(subject, word)

    def insert_random_row(self):
        self._insert_row(self.choose_subject())

    def _place_hold(self, subject):
        reason = f"CASE-{next(self.state.hold_numbers)}"
        hold = Hold(selector=build_subject_selector(subject), reason=reason)
        self.state.held_subjects[reason] = subject
        self.state.named_selectors.append(hold.selector)
        with self.record_call(hold):
            self.memory.hold(subject, reason=reason)
        return reason

    def _release_hold(self, subject, reason):
        release = Release(reason=reason)
        with self.record_call(release):
            if receipt := self.memory.release(subject, reason=reason, wait="fenced"):
                release.receipt = receipt.position, receipt.id

    def _link_subjects(self, subject, alias):
        link = Link(selectors=(build_subject_selector(subject), build_subject_selector(alias)))
        self.state.named_selectors.extend(link.selectors)
        with self.record_call(link):
            if receipt := self.memory.link(subject, alias, confirm=True, wait="fenced"):
                link.receipt = receipt.position, receipt.id

    def hold_random_subject(self):
        self._place_hold(self.choose_subject())

    def release_oldest_holds(self, max_remaining=None):
        """Return whether any hold was active. Each is inspected just before its release."""
        if max_remaining is None:
            max_remaining = self.random.randrange(_MAX_ACTIVE_HOLDS)
        start, reasons = time.monotonic(), [hold.reason for hold in self.memory.holds()]
        self.history.append(ActiveHolds(start=start, end=time.monotonic(), reasons=reasons))
        newest_first = sorted(set(reasons), key=lambda reason: -int(reason.partition("-")[2]))
        for reason in reversed(newest_first[max_remaining:]):
            subject = self.state.held_subjects[reason]
            self._observer.inspect_primary(subject)
            self.export_subject(subject)
            self._release_hold(subject, reason)
        return bool(reasons)

    def link_random_subjects(self):
        """Either subject may be forgotten or held already."""
        subject, alias = self.choose_subject(), self.choose_subject()
        if subject != alias:
            self._link_subjects(subject, alias)

    def forget_under_two_holds(self):
        """Release the first hold twice. The second must retain the data until its own release."""
        subject, address = self._create_subject()
        held_subject = subject
        if self.random.random() < 0.5:
            held_subject, _ = self._create_subject()
            self._link_subjects(subject, held_subject)
        first_reason = self._place_hold(subject)
        self._place_hold(held_subject)
        self.forget_subject(subject)
        self.read_record(address)
        self._release_hold(held_subject, first_reason)
        self._release_hold(subject, first_reason)
        self._observer.inspect_primary(subject)

    def forget_through_alias(self):
        (subject, _), (alias, address) = self._create_subject(), self._create_subject()
        steps = [lambda: self._link_subjects(subject, alias), lambda: self.forget_subject(subject)]
        for step in self.random.sample(steps, len(steps)):
            step()
        self.read_record(address)
        self.send_write(self.create_address(), ttl=None, subjects=[alias])

    def forget_small_batch(self):
        """A file's rows stay queued for about two seconds, so restores often meet queued rows."""
        subjects = [self._create_subject()[0] for _ in range(2)]
        sources = ["list"] if self.interface == "http" else ["file", "file", "transaction"]
        self.forget_batch(subjects, self.random.choice(sources))

    def schedule_batch(self):
        """Submit a batch with a grace period. Every second one is cancelled immediately."""
        subjects = [self._create_subject()[0] for _ in range(2)]
        selectors = list(map(build_subject_selector, subjects))
        self.state.named_selectors.extend(selectors)
        batch = Batch(size=len(subjects), has_grace_period=True)
        should_cancel = next(self._should_cancel)
        try:
            with self.record_call(batch):
                batch.id = self.library.forget_subjects(subjects, grace_period=_GRACE_SECONDS).id
                if should_cancel:
                    batch.is_cancelled = self.library.cancel_batch(batch.id).cancelled == batch.size
        finally:
            # The checker reports any erasure that precedes the start of its `Forget` event.
            start = batch.start + _GRACE_SECONDS - CLOCK_TOLERANCE_SECONDS
            end, outcome = max(start, batch.end), "unknown" if should_cancel else batch.outcome
            self.history.extend(
                Forget(start=start, end=end, outcome=outcome, selector=selector, status="queued")
                for selector in selectors
                if not batch.is_cancelled
            )

    def supply_missing_ids(self):
        """Forget again each subject whose request lacks its plain id, as the receipt instructs."""
        subjects = self._observer.find_missing_ids()
        if len(subjects) > _MAX_SINGLE_FORGETS:
            self.forget_batch(subjects, "list")
        else:
            for subject in subjects:
                self.forget_subject(subject, stage="fenced")

    def unblock_requests(self):
        """Supply missing ids and release all holds. Return True if no hold was active."""
        self.supply_missing_ids()
        return not self.release_oldest_holds(max_remaining=0)
