"""The worker of a connected store. Each request has its own result, so none blocks another."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import msgspec

from efface_registry.digests import Digests
from efface_registry.identifiers import split_subject
from efface_registry.repositories import connectors, ledger
from efface_registry.repositories.cascade import PendingWork
from efface_registry.repositories.connectors import EmittedId, PendingRequest, ResolvedRequest
from efface_registry.repositories.subjects import SubjectResolver
from efface_stores.people import PersonConnector
from efface_stores.protocol import Residue, StoreError
from efface_workers.instances.connector_audit import audit_connector
from efface_workers.instances.connector_purge import StorePurge, run_purges
from efface_workers.instances.store_config import StoreConfig
from efface_workers.instances.tenant_stores import Person, TenantStores
from efface_workers.runtime.batch_size import AdaptiveBatchSize
from efface_workers.runtime.context import Context
from efface_workers.runtime.worker import Worker


class ConnectorWorker(Worker):
    def __init__(self, context: Context, config: StoreConfig) -> None:
        super().__init__(context, config.name)
        self._config = config
        resolver = SubjectResolver(self.database, Digests(context.secret, config.tenant))
        self._stores = TenantStores(context.settings, resolver)
        self._connector = self._stores.add_store(config)
        # A scan costs the same for one id as for thousands, so small batches would only repeat it.
        self._batch_size = AdaptiveBatchSize(self._connector.batch_size, target_seconds=2**20)
        self._batch_size.size = self._connector.batch_size

    def process_requests(self, work: PendingWork) -> None:
        self._stores.refresh_types()
        self._require_registered_types()
        ledger_head = ledger.get_head(self.database)
        requests = connectors.list_pending_requests(self.database, work)
        just_resolved: set[str] = set()
        if unresolved := [request for request in requests if request.waits_for == "resolution"]:
            just_resolved = self._resolve_requests(work, unresolved)
            requests = connectors.list_pending_requests(self.database, work)
        if waiting := [
            request.position
            for request in requests
            if request.waits_for not in (None, "resolution")
        ]:
            connectors.postpone_requests(self.database, work, waiting)
        if ready := [request for request in requests if request.waits_for is None]:
            purges = self._create_purges(work, ready)
            run_purges(self._stores, [*purges.values()], just_resolved, self.report_error)
            self._record_results(work, purges, ledger_head)

    def _require_registered_types(self) -> None:
        """A plan is read again when it changes, but the other stores rely on the registry."""
        registered = self._stores.resolver.get_id_types().stores.get(self.name)
        if registered and registered != self._config.get_types(self._connector):
            raise StoreError("its id types have changed: run `efface up` (or `efface migrate`)")

    def _resolve_requests(self, work: PendingWork, requests: list[PendingRequest]) -> set[str]:
        """Find and record the other ids of `requests`. Returns those with no earlier emitted id."""
        for request in requests:
            if request.blocked_reason == "held":  # The resolution extends the hold.
                request.blocked_reason = None
        purge = StorePurge(self._stores, self.name, work, requests)
        people = self._stores.resolve_people(
            {request_id: person.names for request_id, person in purge.people.items()}
        )
        purge.fail_requests({key: person.error for key, person in people.items() if person.error})
        resolved = [request for request in requests if request.id in purge.people]
        if resolved:
            self._record_resolutions(work, resolved, people)
        purge.requests = [request for request in requests if request.id not in purge.people]
        if purge.requests:
            self._record_results(work, {work.instance_id: purge}, 0)
        return {request.id for request in resolved if not request.emitted_types}

    def _record_resolutions(
        self, work: PendingWork, requests: list[PendingRequest], people: dict[str, Person]
    ) -> None:
        resolver = self._stores.resolver
        id_types, digest_subject = resolver.get_id_types(), resolver.digests.digest_subject
        resolver.link_legacy_digests(
            name
            for request in requests
            for name in people[request.id].related_names
            if not split_subject(name)[0]
        )
        resolved = []
        for request in requests:
            person = people[request.id]
            digests = {name: digest_subject(name) for name in person.related_names}
            types = id_types.find_reachable_types(person.names)
            emitted_ids = [
                EmittedId(digests[name], id_type, name)
                for name, id_type in person.emitted_types.items()
            ]
            related = [*{*request.subjects, *digests.values()}]
            resolved.append(ResolvedRequest(request.position, sorted(types), related, emitted_ids))
        connectors.record_resolutions(self.database, work, resolved)
        # The emitted ids cannot be found again once their rows are erased.
        self.context.journal.sync_to(ledger.get_head(self.database))
        self.context.notify_stores()

    def _create_purges(
        self, work: PendingWork, requests: list[PendingRequest]
    ) -> dict[int, StorePurge]:
        """Return the purge of `requests` from this store and its group, by instance id."""
        purges = {work.instance_id: StorePurge(self._stores, self.name, work, requests)}
        if not isinstance(self._connector, PersonConnector):
            return purges
        positions = [request.position for request in requests]
        for name, instance_id in connectors.list_group_members(self.database, work).items():
            member_work = msgspec.structs.replace(
                work, instance_id=instance_id, positions=positions
            )
            pending = connectors.list_pending_requests(self.database, member_work)
            if ready := [request for request in pending if request.waits_for in (None, "group")]:
                purges[instance_id] = StorePurge(self._stores, name, member_work, ready)
        return purges

    def _record_results(
        self, work: PendingWork, purges: dict[int, StorePurge], ledger_head: int
    ) -> None:
        with self.database.transaction() if len(purges) > 1 else nullcontext():
            for instance_id, purge in purges.items():
                member_work = msgspec.structs.replace(work, instance_id=instance_id)
                connectors.record_results(
                    self.database,
                    member_work,
                    purge.requests,
                    purge.finish_results(),
                    ledger_head,
                    purge.attempt.id,
                )
        self.context.try_write_journal(ledger.get_head(self.database))  # The acks' ledger entries.
        for result in purges[work.instance_id].results.values():
            if result.error and not result.retry_seconds:
                self.report_error(StoreError(result.error))
                break

    def scrub_store(self, work: PendingWork) -> Iterable[Residue | None]:
        if not connectors.has_acked_since(self.database, work, work.scrubbed_epoch):
            return ()
        is_retry = not connectors.has_acked_since(self.database, work, work.rewritten_epoch)
        return self._connector.remove_bytes(again=is_retry)

    def audit_store(self, work: PendingWork, findings: dict[str, int]) -> Iterator[None]:
        return audit_connector(self, self._config, work, findings)

    def close(self) -> None:
        self._stores.close()
