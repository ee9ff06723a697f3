"""One pass of a connected store over its pending requests. Each request has its own result."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from efface_registry.id_types import ANY_TYPE
from efface_registry.repositories import connectors, records
from efface_registry.repositories.cascade import PendingWork
from efface_registry.repositories.connectors import NOT_ASKED, PendingRequest, PurgeResult
from efface_stores.people import PersonConnector, TableCounts, TypedId
from efface_stores.protocol import Deferred, Purged, StoreError
from efface_workers.instances.purge_attempts import AttemptLog
from efface_workers.instances.tenant_stores import Person, TenantStores
from efface_workers.instances.typed_ids import create_people, find_held_ids, select_ids
from efface_workers.runtime.logs import describe_error

_MANUAL_STEP = "remove the data by hand and run `efface confirm {store} REQUEST`"
_BLOCKED_MESSAGES = {
    "tenant": f"a whole tenant was forgotten, and Efface has no list of its people: {_MANUAL_STEP}",
    "held": "a legal hold that was placed since keeps this until its release",
    "reinstated": f"the person was reinstated since, so new data may be there: {_MANUAL_STEP}",
    "lost": "the database was restored, and Efface lacks the text of a reference that this request "
    f"covers: {_MANUAL_STEP}",
    "unnamed": "Efface lacks the plain form of an id that this request covers. Forget the "
    f"person again under each of their ids, or {_MANUAL_STEP}",
    "reused": "an id that was emitted for this request now belongs to a row with other ids, so "
    f"that data may be someone else's: {_MANUAL_STEP}",
}


class StorePurge:
    """The `requests` of the store `name`. `people` are ready to purge; the rest have `results`."""

    def __init__(
        self, stores: TenantStores, name: str, work: PendingWork, requests: Sequence[PendingRequest]
    ) -> None:
        self._stores, self.name, self.requests = stores, name, requests
        self._config, self.connector = stores.open_store(name)
        self._database = stores.resolver.database
        self.attempt = AttemptLog(self._database, work, requests)
        self.results: dict[str, PurgeResult] = {}
        self.people: dict[str, Person] = {}
        """By request id. For a store that is purged by reference, `names` are the references."""
        self._read_ids()

    def _read_ids(self) -> None:
        references = (reference for request in self.requests for reference in request.references)
        texts = records.get_reference_texts(
            self._database, {item.generation for item in references}
        )
        # After a restore, a row's key may be destroyed. A repeated forget can then supply the id.
        unreadable = {generation for generation, text in texts.items() if text is None}
        by_subject = self._config.by == "subject"
        if unreadable and by_subject:
            connectors.drop_unreadable_identifiers(self._database, [*unreadable])
        for request in self.requests:
            # A reference without its text was untracked, or was purged for another request.
            plain_ids = defaultdict[str, set[str]](set)  # A UUID may be stored under two types.
            for reference in request.references:
                if (text := texts.get(reference.generation)) is not None:
                    plain_ids[reference.digest].add(text)
            if not by_subject and any(item.generation in unreadable for item in request.references):
                request.blocked_reason = request.blocked_reason or "lost"
            if any(
                subject not in plain_ids and self._needs_id(request, subject)
                for subject in request.subjects
            ):
                request.blocked_reason = request.blocked_reason or "unnamed"
            if request.blocked_reason in (None, "lost"):  # Its other references can be purged.
                digests = plain_ids.keys() & request.subjects if by_subject else plain_ids.keys()
                emitted = digests & request.emitted_types.keys()
                self.people[request.id] = Person(
                    {name for digest in digests for name in plain_ids[digest]},
                    {
                        name: request.emitted_types[digest]
                        for digest in emitted
                        for name in plain_ids[digest]
                    },
                )

    def _needs_id(self, request: PendingRequest, subject: str) -> bool:
        """Whether the purge must wait for the plain form of `subject`, which a restore has lost."""
        if (emitted_type := request.emitted_types.get(subject)) is None:
            return True
        id_types = self._stores.resolver.get_id_types()
        types = id_types.stores[self.name]
        return not (request.was_acked or emitted_type in types.emitted) and bool(
            types.accepted & id_types.expand_types({emitted_type})
        )

    def fail_requests(self, errors: Mapping[str, str]) -> None:
        for request_id, error in errors.items():
            self.results[request_id] = PurgeResult(error=error)
            self.people.pop(request_id, None)

    def select_people(self, just_resolved: Collection[str]) -> None:
        """Keep in `people` those whom the store can be asked about, and give the rest a result."""
        if self._config.by == "subject":
            self._check_types()
        id_types = self._stores.resolver.get_id_types()
        for request_id, person in [*self.people.items()]:
            if not person.names or (
                self._config.by == "subject" and not select_ids(id_types, self.name, person.names)
            ):
                is_unasked = self._config.by == "subject" and id_types.is_for_other_type(
                    self.name, person.given_names
                )
                self.results[request_id] = PurgeResult(method=NOT_ASKED if is_unasked else None)
                del self.people[request_id]
        delayed = {
            request_id: person
            for request_id, person in self.people.items()
            if person.emitted_types
            and request_id not in just_resolved
            and select_ids(id_types, self.name, person.emitted_types)
        }
        try:
            message = _BLOCKED_MESSAGES["reused"].format(store=self.name)
            self.fail_requests(dict.fromkeys(self._stores.find_reused_ids(delayed), message))
        except StoreError as error:
            self.fail_requests(dict.fromkeys(delayed, str(error)))

    def _check_types(self) -> None:
        id_types, people = self._stores.resolver.get_id_types(), {}
        for request in self.requests:
            if (person := self.people.get(request.id)) and not request.is_partial:
                emitted_types = map(id_types.get_types, person.emitted_types)
                reachable = set(request.resolved_types).union(*emitted_types)
                people[request.id] = person.given_names, reachable
        self.fail_requests(self._stores.find_type_errors(self.name, people))

    def purge_ids(self) -> None:
        """Purge `people` from a store that knows one kind of id, or references."""
        resolver, by_subject = self._stores.resolver, self._config.by == "subject"
        id_types, id_type = resolver.get_id_types(), self._config.id_type or ANY_TYPE
        ids = {
            request_id: sorted(
                {value for _, value in select_ids(id_types, self.name, person.names)}
                if by_subject
                else person.names
            )
            for request_id, person in self.people.items()
        }

        def find_held_values(stored_values: Collection[str]) -> set[str]:
            typed_ids = [TypedId(id_type, value) for value in stored_values]
            return {value for _, value in find_held_ids(resolver, typed_ids)}

        selection = self._config.create_selection(frozenset().union(*ids.values()), ids)
        if by_subject:
            selection = replace(selection, find_held=find_held_values)
        purged = selection.merge_spellings(self.connector.purge(selection))
        self.results |= {key: _merge_outcomes(values, purged) for key, values in ids.items()}

    def record_counts(self, outcomes: Mapping[str, TableCounts | StoreError]) -> None:
        for request_id in self.people:
            if isinstance(outcome := outcomes.get(request_id, ()), StoreError):
                self.results[request_id] = PurgeResult(error=str(outcome))
            else:
                self.results[request_id] = self.attempt.create_result(request_id, outcome)

    def verify_empty_results(self) -> None:
        """Fail the purges that found nothing, unless the connector passes its own check."""
        empty_result = PurgeResult()
        if not (empty := [key for key in self.people if self.results[key] == empty_result]):
            return
        try:
            self.connector.check()
        except Exception as error:
            self.connector.close()
            message = f"it found nothing, but fails its check: {describe_error(error)}"
            self.fail_requests(dict.fromkeys(empty, message))

    def mark_unknown_counts(self) -> None:
        """Report no skip after an attempt that was killed, and may have removed the entries."""
        for request_id in filter(self.attempt.has_earlier_attempt, self.people):
            result = self.results[request_id]
            if not (result.error or result.removed_count or result.tables):
                self.results[request_id] = PurgeResult(method=self.connector.method)

    def finish_results(self) -> dict[str, PurgeResult]:
        """Return the result of every request, with the reason of each blocked one."""
        for request in self.requests:
            if request.blocked_reason:
                message = _BLOCKED_MESSAGES[request.blocked_reason].format(store=self.name)
                removed_count = self.results.get(request.id, PurgeResult()).removed_count
                self.results[request.id] = PurgeResult(removed_count, error=message)
        return self.results


def run_purges(
    stores: TenantStores,
    purges: Sequence[StorePurge],
    just_resolved: Collection[str],
    report_error: Callable[[Exception], None],
) -> None:
    """Give every request of `purges` a result. Several are a group, and change in one call."""
    try:
        for purge in purges:
            purge.select_people(just_resolved)
        if active := [purge for purge in purges if purge.people]:
            _erase_people(stores, active)
        for purge in active:
            purge.verify_empty_results()
            purge.mark_unknown_counts()
        return
    except Deferred as deferral:
        result = PurgeResult(error=str(deferral), retry_seconds=float(deferral.resend_seconds))
    except Exception as error:
        report_error(error)
        stores.close()
        result = PurgeResult(error=describe_error(error))
    for purge in purges:
        purge.results |= dict.fromkeys(purge.people, result)


def _erase_people(stores: TenantStores, purges: Sequence[StorePurge]) -> None:
    members, people = {}, {}
    for purge in purges:
        config, connector = stores.open_store(purge.name)
        purge.attempt.record_start(purge.people)
        if isinstance(connector, PersonConnector) and config.by == "subject":
            names = {key: person.names for key, person in purge.people.items()}
            members[purge.name] = connector
            people[purge.name] = replace(
                create_people(stores.resolver, config, names),
                record_counts=purge.attempt.record_counts,
            )
        else:
            purge.purge_ids()
    if not members:
        return
    name, connector = next(iter(members.items()))
    outcomes = (
        connector.erase_together(members, people)
        if len(members) > 1
        else {name: connector.erase_people(people[name])}
    )
    for purge in purges:
        if purge.name in members:
            purge.record_counts(outcomes[purge.name])


def _merge_outcomes(ids: list[str], purged: Purged) -> PurgeResult:
    result = PurgeResult()
    for plain_id in ids:
        if isinstance(outcome := purged.get(plain_id, 0), StoreError):
            result.error = str(outcome)
        else:
            result.removed_count += outcome
    return result
