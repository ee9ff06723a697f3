"""Legal holds and aliases of subjects."""

from contextlib import suppress
from dataclasses import replace

from efface.client.counting import ConnectedView, open_view
from efface.client.erasures import ErasureOperations
from efface.client.session import DEFAULT_TIMEOUT, check_timeout
from efface.client.waiting import check_stage
from efface_registry.errors import InvalidInput, Unavailable
from efface_registry.identifiers import check_code, reject_personal_code
from efface_registry.models import Hold, Receipt, Stage
from efface_registry.repositories import aliases, holds, ledger, receipts
from efface_workers.instances.tenant_stores import Person


class SubjectOperations(ErasureOperations):
    def hold(self, subject: str, *, reason: str, id_type: str | None = None) -> Hold:
        """Keep the stored data of `subject` from every kind of removal, and return the hold.

        A forget still makes that data unreadable. `reason` is a code that identifies the hold.
        Raises InvalidInput if it contains the subject's id. `id_type` is as for `forget_subject`.

        The hold extends to the person's other ids in the emitting stores. If one cannot be asked,
        `unresolved` says why. A forget under such an id is still held. `stores` names the
        connected stores that have data of the person.
        """
        target = self._resolve_subject_target(subject, id_type)
        reject_personal_code(check_code(reason), "reason", [target.name])
        self._require_known_tenant()
        hold = holds.place_hold(
            self._database, self._digests.tenant, target.digest, reason, self.actor
        )
        self.session.try_write_journal(hold.position)
        if self._resolver.get_id_types().emitters:
            with open_view(self, [target]) as view:
                return _add_stores(self._extend_hold(hold, view.people[target.digest]), view)
        with suppress(Unavailable), open_view(self, [target]) as view:  # The hold is complete.
            hold = _add_stores(hold, view)
        return hold

    def _extend_hold(self, hold: Hold, person: Person) -> Hold:
        digests = {*map(self._digests.digest_subject, person.names | person.related_names)}
        record_count = holds.extend_holds(self._database, self._digests.tenant, digests, self.actor)
        self._sync_journal()
        return replace(hold, records=record_count, unresolved=person.error)

    def holds(self) -> list[Hold]:
        """Return this tenant's holds, oldest first."""
        ledger.get_head(self._database)  # Replays the holds that a restored database lacks.
        return holds.find_holds(self._database, self._digests.tenant)[::-1]

    def release(
        self,
        subject: str,
        *,
        reason: str,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        id_type: str | None = None,
    ) -> Receipt | None:
        """End the hold on `subject` that was placed with `reason`.

        If it kept data from a forget, that data is erased now, and the new request's receipt is
        returned. Otherwise returns None. `wait` and `timeout` are as for `forget`. Raises
        InvalidInput if there is no such hold, and CascadeIncomplete after `timeout` seconds.
        `id_type` is as for `forget_subject`.
        """
        stage, seconds = check_stage(wait), check_timeout(timeout)
        digest = self._resolve_subject_target(subject, id_type).digest
        self._require_known_tenant()
        self.session.require_registered_stores()
        position = holds.release_hold(
            self._database, self._digests.tenant, digest, check_code(reason), self.actor
        )
        return self._wait_for_opened_request(position, stage, seconds)

    def link(
        self,
        subject: str,
        alias: str,
        *,
        confirm: bool = False,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        id_type: str | None = None,
        alias_id_type: str | None = None,
    ) -> Receipt | None:
        """Declare `subject` and `alias` one person, so that a forget or hold covers both.

        If one is already forgotten, this erases the other and returns the new request's receipt, or
        raises InvalidInput unless `confirm` is True. Otherwise returns None. `wait` and `timeout`
        are as for `forget`. Raises CascadeIncomplete after `timeout` seconds.
        `id_type` and `alias_id_type` are the types of the two ids, as for `forget_subject`.
        """
        stage, seconds = check_stage(wait), check_timeout(timeout)
        targets = (
            self._resolve_subject_target(subject, id_type),
            self._resolve_subject_target(alias, alias_id_type, "alias"),
        )
        if targets[0].digest == targets[1].digest:
            raise InvalidInput("subject and alias are the same id")
        self._require_known_tenant()
        self.session.require_registered_stores()
        position = aliases.link_subjects(
            self._database, self._digests.tenant, targets, confirm is True, self.actor
        )
        if position is None:
            self._sync_journal()
            return None
        return self._wait_for_opened_request(position, stage, seconds)

    def unlink(self, subject: str, *, id_type: str | None = None) -> None:
        """Remove the id `subject`, of the type `id_type`, from its group of aliases."""
        digest = self._resolve_subject_target(subject, id_type).digest
        self._require_known_tenant()
        self.session.try_write_journal(
            aliases.unlink_subject(self._database, self._digests.tenant, digest, self.actor)
        )

    def _wait_for_opened_request(
        self, position: int, stage: Stage, seconds: float
    ) -> Receipt | None:
        """Wait for the request that the ledger entry at `position` opened, if there is one."""
        self.session.try_write_journal(position)
        if not (receipt := receipts.find_opened_receipt(self._database, position)):
            return None
        self.session.notify_stores(position)
        return self._wait_for_receipt(receipt, stage, seconds)


def _add_stores(hold: Hold, view: ConnectedView) -> Hold:
    counts = view.count_entries()
    stores = sorted(name for name, count in counts.items() if count.entries or count.tables)
    return replace(hold, stores=stores)
