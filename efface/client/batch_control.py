"""Erasures that wait: one target as a batch, and cancelling, approving or starting a batch."""

from collections.abc import Sequence
from datetime import date

from efface.client.batches import Batch, BatchOperations
from efface_registry.actors import get_os_actor
from efface_registry.deadlines import start_clock
from efface_registry.errors import InvalidInput
from efface_registry.grace_periods import GracePeriod
from efface_registry.identifiers import reject_personal_code
from efface_registry.models import BatchSummary
from efface_registry.repositories import batch_control
from efface_registry.repositories.batches import Item
from efface_workers.scheduler.batch_processor import control_batch


class BatchControlOperations(BatchOperations):
    def submit_forget(
        self,
        *,
        subject: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        whole_tenant: bool = False,
        grace_period: GracePeriod | None = None,
        case: str | None = None,
        received: date | str | None = None,
        law: str | None = None,
        include_mentions: bool = False,
        terms: Sequence[str] = (),
        id_type: str | None = None,
    ) -> Batch:
        """Accept one forget as a batch, which can have a grace period or await approval.

        Give `subject`, or `scope` with or without `key`, or `whole_tenant`. This does not wait.
        `include_mentions` and `terms` are as for `forget_subject`, and the scan runs now. The other
        parameters and the errors are as for `forget_subjects`.
        """
        if whole_tenant is False:
            target = self._resolve_target(subject, scope, key, id_type)
        elif whole_tenant is True and (subject, scope, key, id_type) == (None,) * 4:
            target = self._get_tenant_target()
        else:
            raise InvalidInput("whole_tenant must be True or False, and takes no other target")
        if (terms and not include_mentions) or (include_mentions and subject is None):
            raise InvalidInput("terms needs include_mentions, which needs subject")
        item = Item(1, target.digest, target.parent, target.name)
        item.set_clock(start_clock(received, law))
        batch = self._make_submission("list", case, [item], grace_period)
        reject_personal_code(batch.reason, "case", [target.owner])
        return self._stage_batch(batch, [item], include_mentions, terms)

    def cancel_batch(self, id: str) -> BatchSummary:
        """Stop every row of the batch `id` that is not fenced yet, and return its summary.

        `cancelled` counts those rows. The others cannot be stopped, and `Batch.iter_results` says
        which they are. A second call changes nothing. Raises MemoryNotFound if this tenant has no
        such batch, and InvalidInput for a refused job.
        """
        return self._control_batch(id, "cancel")

    def approve_batch(self, id: str) -> BatchSummary:
        """Approve the batch `id`, which starts once any grace period ends. Returns its summary.

        The approver is this client's actor, or else the operating-system user. Raises InvalidInput
        if that actor submitted the batch or it was cancelled, and MemoryNotFound if this tenant has
        no such batch.
        """
        return self._control_batch(id, "approve")

    def start_batch(self, id: str) -> BatchSummary:
        """End the grace period of the batch `id` now, and return its summary.

        A batch that awaits approval still does. Raises InvalidInput if it was cancelled, and
        MemoryNotFound if this tenant has no such batch.
        """
        return self._control_batch(id, "start")

    def is_approval_required(self) -> bool:
        """Return whether every erasure must be a batch that another actor approves."""
        is_set_locally = bool(self.session.settings.require_approval)
        return is_set_locally or batch_control.is_approval_required(self._database)

    def _control_batch(self, batch_id: str, action: batch_control.Action) -> BatchSummary:
        batch = self.batch(batch_id)
        control_batch(self.session, batch._number, action, self.actor or get_os_actor())
        return batch.summary()
