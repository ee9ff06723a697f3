"""Operations on a whole connected store: its state, reapplying forgets, and its external copies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import batched

from efface.client.audits import describe_finding
from efface.client.erasures import ErasureOperations
from efface.client.session import check_timeout
from efface.client.waiting import StageWait, check_stage, require_stage
from efface.messages import format_mistyped_name
from efface.plans import PlanCheck, check_store_plan, list_plan_stores
from efface_registry.errors import EffaceError, InvalidInput, SetupError, Unavailable, WriteConflict
from efface_registry.identifiers import check_code, reject_personal_code
from efface_registry.models import MAX_POSITION, Stage
from efface_registry.repositories import audits, external_copies, instances, reapply, receipts
from efface_registry.repositories.status import read_status
from efface_registry.store_models import ConnectedStore, ReapplyPreview, ReapplyResult
from efface_workers.instances.forgotten_people import ForgottenPeopleScan
from efface_workers.instances.store_config import load_store_config
from efface_workers.runtime.logs import describe_error

_PEOPLE_PER_TRANSACTION = 100
_MAX_CONCURRENT_CHECKS = 8


class StoreOperations(ErasureOperations):
    def list_connected_stores(self) -> list[ConnectedStore]:
        """Return this tenant's connected stores, each with its check, method and last audit.

        The checks run now, from this process, which needs the stores' settings and variables.
        """
        states = audits.list_connector_states(self._database, self._digests.tenant)
        with ThreadPoolExecutor(_MAX_CONCURRENT_CHECKS) as executor:
            check_errors = list(executor.map(self._check_store, [state.name for state in states]))
        statuses = read_status(self._database).stores
        return [
            ConnectedStore(
                **state._asdict(),
                type=self.session.settings.stores.get(state.name, {}).get("type"),
                alive=status.alive,
                pending=status.pending,
                check_error=check_error,
                audited_at=status.audited_at,
                findings=[describe_finding(state.name, *item) for item in status.findings.items()],
                external_copies=external_copies.list_copies(self._database, state.name),
            )
            for state, check_error in zip(states, check_errors, strict=True)
            if (status := statuses.get(state.name))
        ]

    def _check_store(self, store: str) -> str | None:
        try:
            config = load_store_config(self.session.settings, store)
            with closing(config.create_store()) as connector:
                connector.check()
        except Exception as error:  # A connector's library has errors of its own.
            return describe_error(error)
        return None

    def check_plans(self, store: str | None = None) -> list[PlanCheck]:
        """Compare the plan of this tenant's `store`, or of each `sql` store, with its database.

        It changes nothing. Raises InvalidInput if the tenant has no such store.
        """
        configs = list_plan_stores(self.session.settings, store, self.tenant)
        return [check_store_plan(self.session.settings, config) for config in configs]

    def preview_reapply(self, store: str) -> ReapplyPreview:
        """Count the forgotten people whom the connected `store` holds, and erase nothing.

        Raises InvalidInput if `store` is not this tenant's or cannot list its ids, and Unavailable
        if it, or a store that resolves its ids, fails.
        """
        scan = self._scan_store(store)
        return ReapplyPreview(store, len(scan.people), len(scan.unverified), scan.reused_count)

    def reapply(
        self,
        store: str,
        *,
        include_unverified: bool = False,
        max_people: int | None = None,
        case: str | None = None,
        wait: Stage = "erased",
        timeout: float | None = 600,
    ) -> ReapplyResult:
        """Erase the forgotten people whom the connected `store` holds, and return their requests.

        Each person gets a new request, which goes to every store. Anyone who is reinstated or held,
        or whose request is open, is left. `include_unverified` also erases those who are found
        only by an integer id, which may have been reused. `wait`, `timeout` and `case` are as for
        `forget`.

        Raises WriteConflict, and erases nothing, if there are more than `max_people`;
        CascadeIncomplete, with the first unfinished receipt, after `timeout` seconds; and the
        errors of `preview_reapply`.
        """
        stage, seconds = check_stage(wait), check_timeout(timeout)
        if type(include_unverified) is not bool:
            raise InvalidInput("include_unverified must be True or False")
        if max_people is not None and (type(max_people) is not int or max_people < 0):
            raise InvalidInput("max_people must be a count of people, or None")
        case = None if case is None else check_code(case, "case")
        scan = self._scan_store(store)
        people = scan.people + scan.unverified * include_unverified
        if max_people is not None and len(people) > max_people:
            raise WriteConflict(
                f"Nothing was erased: {store} holds {len(people):,} forgotten people, and "
                f"max_people is {max_people:,}. Preview it again"
            )
        reject_personal_code(case, "case", (id.name for person in people for id in person))
        requests: dict[int, str] = {}
        for chunk in batched(people, _PEOPLE_PER_TRANSACTION, strict=False):
            requests |= reapply.reapply_forgets(
                *(self._database, self._digests.tenant, store, chunk),
                *(scan.started_at, case, self.actor),
            )
            self._sync_journal()
            self.session.notify_stores()
        audits.repeat_audit(self._database, store)
        stage_wait = StageWait(self.session, requests, stage)
        stage_wait.wait_for_completion(seconds)
        unfinished = [(position, False) for position in stage_wait.unfinished]
        for receipt in receipts.fetch_receipts(self._database, unfinished):
            require_stage(receipt, stage)
        unverified_count = 0 if include_unverified else len(scan.unverified)
        return ReapplyResult(store, [*requests.values()], unverified_count, scan.reused_count)

    def _scan_store(self, store: str) -> ForgottenPeopleScan:
        self.session.require_registered_stores()
        self._require_connected_store(store)
        config = load_store_config(self.session.settings, store)
        if config.tenant != self.tenant:
            raise SetupError(f"[stores.{store}] has another `tenant` than it was registered with")
        scan = ForgottenPeopleScan(self.session, config)
        try:
            for _ in scan.run_steps():
                pass
        except EffaceError:
            raise
        except Exception as error:  # A connector's library has errors of its own.
            raise Unavailable(f"{store} cannot be searched: {describe_error(error)}") from None
        if scan.unscanned_reason:
            raise InvalidInput(f"{store} cannot be searched: {scan.unscanned_reason}")
        if scan.resolution_error:
            raise Unavailable(f"{store} cannot be searched: {scan.resolution_error}")
        return scan

    def _require_connected_store(self, store: str) -> None:
        names = instances.list_connected_stores(self._database, self._digests.tenant)
        if check_code(store, "store") not in names:
            label = format_mistyped_name(store, " {}")
            raise InvalidInput(f"store{label} is not one of this tenant's connected stores")

    def confirm_removal(self, store: str, *, reason: str, copy_id: int | None = None) -> int:
        """Declare that the external copies of `store`, such as a WAL archive, have been removed.

        Receipts and new certificates of the requests so far then omit them. `copy_id` selects one
        of the `external_copies` in `list_connected_stores`. `reason` is a code for the ledger.
        Returns the ledger position. Raises InvalidInput if there is no such copy.
        """
        if copy_id is not None and (type(copy_id) is not int or not 0 < copy_id <= MAX_POSITION):
            raise InvalidInput("copy_id must be the id of an external copy, or None")
        position = external_copies.confirm_removal(
            *(self._database, self._digests.tenant, check_code(store, "store"), copy_id),
            *(check_code(reason), self.actor),
        )
        self.session.try_write_journal(position)
        return position
