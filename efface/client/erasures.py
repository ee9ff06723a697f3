"""Forgets, their receipts and previews, and reinstatement."""

import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING

from efface.client.counting import open_view
from efface.client.session import DEFAULT_TIMEOUT, ClientBase, check_timeout
from efface.client.waiting import StageWait, check_stage, is_reached_or_held, require_stage
from efface_registry.db.connection_timeout import time_limit
from efface_registry.deadlines import Clock, start_clock
from efface_registry.errors import InvalidInput, MemoryNotFound, Unavailable
from efface_registry.identifiers import (
    check_code,
    check_key,
    get_scope_subject,
    reject_personal_code,
)
from efface_registry.models import Forgotten, Preview, Receipt, Stage
from efface_registry.repositories import erasures, receipts
from efface_registry.repositories.erasures import Target

if TYPE_CHECKING:
    from efface.mentions.scan import MentionScan
    from efface_registry.repositories.batches import Item


class ErasureOperations(ClientBase):
    """The operations on one forget at a time."""

    def forget(
        self,
        scope: str,
        key: str,
        *,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
    ) -> Receipt:
        """Forget every generation of `key` in `scope`, its replicas, and its derived records.

        Returns the receipt once it has reached the stage `wait` (fenced, erased or scrubbed), or is
        held. `case` is a reference for the ledger. `received`, the day on which the request
        arrived, starts the clock of `law` (gdpr or ccpa).

        Raises CascadeIncomplete, which has the receipt, after `timeout` seconds (None for no
        limit). The forget is then still committed, and continues.
        """
        clock = start_clock(received, law)
        return self._forget_target(self._resolve_key_target(scope, key), wait, timeout, case, clock)

    def forget_subject(
        self,
        id: str,
        *,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
        include_mentions: bool = False,
        terms: Sequence[str] = (),
        id_type: str | None = None,
    ) -> Receipt:
        """Forget all data about the subject `id` and its aliases, in every scope.

        `wait`, `timeout`, `case`, `received`, `law`, the result and the errors are as for `forget`.
        With `include_mentions`, the request also erases what `find_mentions(id, terms)` finds.

        `id_type` is the type of an `id` that is not an e-mail address, a UUID or of the setting
        `subject_id_type`. Raises InvalidInput if no connected store has that type.
        """
        clock = start_clock(received, law)
        target = self._resolve_subject_target(id, id_type)
        if include_mentions is True:
            return self._scan_mentions([target], terms).forget_target(
                target,
                self.actor,
                lambda tagged: self._forget_target(tagged, wait, timeout, case, clock),
            )
        if terms or include_mentions:
            raise InvalidInput("To erase mentions, or to give terms, include_mentions must be True")
        return self._forget_target(target, wait, timeout, case, clock)

    def _scan_mentions(self, targets: Iterable[Target | Item], terms: object = ()) -> MentionScan:
        """Scan this tenant once for those of `targets` that are subjects with a plain id."""
        from efface.mentions.scan import MentionScan  # Slow to import.

        self._require_known_tenant()
        names = {target.digest: target.name for target in targets if target.name}
        return MentionScan(self._database, self._digests, names, terms)

    def forget_scope(
        self,
        scope: str,
        *,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
    ) -> Receipt:
        """Forget every record of `scope`, and all records derived from them.

        `wait`, `timeout`, `case`, `received`, `law`, the result and the errors are as for `forget`.
        """
        clock = start_clock(received, law)
        return self._forget_target(self._resolve_scope_target(scope), wait, timeout, case, clock)

    def forget_tenant(
        self,
        *,
        wait: Stage = "erased",
        timeout: float | None = DEFAULT_TIMEOUT,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
    ) -> Receipt:
        """Forget all data of this client's tenant.

        `wait`, `timeout`, `case`, `received`, `law`, the result and the errors are as for `forget`.
        """
        clock = start_clock(received, law)
        return self._forget_target(self._get_tenant_target(), wait, timeout, case, clock)

    def _forget_target(
        self, target: Target, wait: Stage, timeout: object, case: str | None, clock: Clock | None
    ) -> Receipt:
        stage, seconds = check_stage(wait), check_timeout(timeout)
        case = None if case is None else _check_ledger_code(case, "case", target)
        if self.session.settings.require_approval:  # The database refuses too, once it is told.
            raise InvalidInput("Nothing was erased: require_approval is set, so use submit_forget")
        self.session.require_registered_stores()
        seen_count = self.session.listener.notification_count
        receipt = erasures.forget_target(
            self._database,
            self._digests.tenant,
            self._is_tenant_named,
            target,
            case,
            self.actor,
            clock,
        )
        if (clock or case) and receipt.replayed:
            self._sync_journal()
        pending_instances = [ack.instance for ack in receipt.stores if ack.outcome == "pending"]
        self.session.notifier.notify_workers(pending_instances, receipt.position)
        return self._wait_for_receipt(
            receipt, stage, seconds, seen_count if pending_instances else None
        )

    def _wait_for_receipt(
        self, receipt: Receipt, stage: Stage, seconds: float, seen_count: int | None = None
    ) -> Receipt:
        """Wait up to `seconds` for `receipt` to reach `stage`, or raise CascadeIncomplete.

        If acks are pending, `seen_count` is the notification count from before `receipt` was read.
        """
        deadline = time.monotonic() + seconds
        with time_limit(seconds):
            if receipt.erased_at is None:
                self.session.try_write_journal(receipt.position)
            if seen_count is not None and not is_reached_or_held(receipt, stage):
                # The next notification is usually that of the last ack.
                self.session.listener.wait_for_notification(seen_count, seconds)
                receipt = self._refresh_receipt(receipt)
            if not is_reached_or_held(receipt, stage):
                StageWait(self.session, [receipt.position], stage).wait_for_completion(
                    deadline - time.monotonic()
                )
                receipt = self._refresh_receipt(receipt)
        return require_stage(receipt, stage)

    def _refresh_receipt(self, receipt: Receipt) -> Receipt:
        with suppress(Unavailable):
            [receipt] = receipts.fetch_receipts(
                self._database, [(receipt.position, receipt.replayed)]
            )
        return receipt

    def receipt(
        self, id: str, wait: Stage | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Receipt:
        """Return the receipt of the request `id`, now or once it has reached the stage `wait`.

        Raises MemoryNotFound if this tenant has no such request, and CascadeIncomplete after
        `timeout` seconds.
        """
        stage, seconds = check_stage(wait or "fenced"), check_timeout(timeout)
        if not (
            receipt := receipts.find_receipt(self._database, self._digests.tenant, check_id(id))
        ):
            raise MemoryNotFound("This tenant has no request with that id")
        return self._wait_for_receipt(receipt, stage, seconds)

    def preview(
        self,
        *,
        subject: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        id_type: str | None = None,
    ) -> Preview:
        """Return what a forget would erase, without erasing it.

        Give `subject`, or `scope` with or without `key`. `id_type` is as for `forget_subject`.
        """
        target = self._resolve_target(subject, scope, key, id_type)
        self._require_known_tenant()
        with open_view(self, [target]) as view:
            preview = erasures.preview_target(
                self._database, target.digest, view.get_emitted_digests()
            )
            on_hold = preview.on_hold or bool(view.find_held_people())
            return replace(preview, connected=view.count_entries(), on_hold=on_hold)

    def lookup(
        self,
        *,
        subject: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        id_type: str | None = None,
    ) -> Forgotten | None:
        """Return the forget that covers a target, or None if it was never forgotten.

        Give `subject`, or `scope` with or without `key`. A forget of the target's scope, subject or
        tenant also covers it. `id_type` is as for `forget_subject`.
        """
        target = self._resolve_target(subject, scope, key, id_type)
        self._require_known_tenant()
        return erasures.find_fence(self._database, target)

    def reinstate(
        self,
        *,
        subject: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        reason: str,
        id_type: str | None = None,
    ) -> int:
        """Allow writes to a forgotten target again. Erased data is not restored.

        Give `subject`, or `scope` with or without `key`. `reason` is a code for the ledger. Returns
        the oldest ticket that such writes may carry.

        The ids that were emitted for `subject` are reinstated too. `id_type` is as for
        `forget_subject`.
        """
        return self._reinstate_target(self._resolve_target(subject, scope, key, id_type), reason)

    def reinstate_tenant(self, *, reason: str) -> int:
        """Lift the fence of `forget_tenant`. Targets that were forgotten by name stay forgotten.

        `reason` and the result are as for `reinstate`.
        """
        return self._reinstate_target(self._get_tenant_target(), reason)

    def _reinstate_target(self, target: Target, reason: str) -> int:
        self._require_known_tenant()
        _check_ledger_code(reason, "reason", target)
        position = erasures.reinstate_target(
            self._database, self._digests.tenant, target, reason, self.actor
        )
        self.session.try_write_journal(position)
        return position

    def _resolve_target(
        self, subject: str | None, scope: str | None, key: str | None, id_type: str | None = None
    ) -> Target:
        if subject is not None and scope is None and key is None:
            return self._resolve_subject_target(subject, id_type)
        if id_type is not None:
            raise InvalidInput("id_type needs subject, and takes no scope or key")
        if subject is None and scope is not None:
            return (
                self._resolve_scope_target(scope)
                if key is None
                else self._resolve_key_target(scope, key)
            )
        raise InvalidInput("Name either a subject, or a scope with or without a key")

    def _resolve_subject_target(
        self, subject: str, id_type: str | None = None, field: str = "subject"
    ) -> Target:
        name = self._resolver.resolve_subject(subject, field, id_type)
        self._resolver.link_legacy_digests([subject])
        digest = self._digests.digest_subject(name)
        return Target("forget_subject", digest, [self._digests.tenant], name=name, owner=name)

    def _resolve_key_target(self, scope: str, key: str) -> Target:
        address = self._digests.get_address(self._resolver.resolve_scope(scope), check_key(key))
        covering = address.lineage_digests + self._resolver.get_legacy_scope_digests(scope)
        return Target(
            "forget_key", address.key, covering, address.scope, owner=get_scope_subject(scope)
        )

    def _resolve_scope_target(self, scope: str) -> Target:
        digest = self._digests.digest_scope(self._resolver.resolve_scope(scope))
        covering = [self._digests.tenant, *self._resolver.get_legacy_scope_digests(scope)]
        if owner := get_scope_subject(scope):
            covering.append(self._digests.digest_subject(owner))
        return Target("forget_scope", digest, covering, owner=owner)

    def _get_tenant_target(self) -> Target:
        return Target("forget_tenant", self._digests.tenant, [])


def _check_ledger_code(code: str, field: str, target: Target) -> str:
    reject_personal_code(check_code(code, field), field, [target.owner])
    return code


def check_id(id: object) -> uuid.UUID:
    with suppress(ValueError):
        return uuid.UUID(str(id).strip())
    raise InvalidInput("id must be the id of a request or batch, which is a UUID")
