"""Searching a connected store for forgotten people, by comparing its ids' digests with the fences.

Applications reuse integer ids, so a fenced integer alone does not identify a forgotten person. The
emitting stores are asked who has it now.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched, chain
from typing import Literal

from efface_registry.digests import Digests
from efface_registry.id_types import ANY_TYPE
from efface_registry.identifiers import is_integer_subject, split_subject
from efface_registry.repositories import reapply
from efface_registry.repositories.reapply import Fence, StoredSubject
from efface_registry.repositories.subjects import SubjectResolver
from efface_stores.people import PersonConnector, TypedId
from efface_stores.protocol import Connector
from efface_workers.instances.store_config import StoreConfig
from efface_workers.instances.tenant_stores import TenantStores
from efface_workers.instances.typed_ids import find_held_ids
from efface_workers.runtime.context import Context
from efface_workers.runtime.logs import describe_error

_IDS_PER_QUERY = 1000
_PEOPLE_PER_RESOLUTION = 10_000

type _Verdict = Literal["forgotten", "unverified", "reused", "exempt"]
type _NamesByStore = dict[str, set[str]]


class ForgottenPeopleScan:
    """One search of one store. The results are complete once `run_steps` is exhausted.

    Only the ids that have a fence stay in memory.
    """

    def __init__(self, context: Context, config: StoreConfig) -> None:
        self._database, self._config = context.database, config
        resolver = SubjectResolver(self._database, Digests(context.secret, config.tenant))
        # A worker's own connectors must stay free for the purges that run between steps.
        self._stores = TenantStores(context.settings, resolver)
        self._resolver = self._stores.resolver
        self._id_types = self._resolver.get_id_types()
        self.started_at = reapply.get_server_time(self._database)
        self.people: list[list[StoredSubject]] = []
        """The ids under which the store holds each forgotten person."""
        self.unverified: list[list[StoredSubject]] = []
        """As `people`, for those with only integer ids that may have been reused."""
        self.reused_count = 0
        self.unscanned_reason: str | None = None
        self.resolution_error: str | None = None
        """Why an emitting store could not say who has an id."""

    def run_steps(self) -> Iterator[None]:
        """Run the search, and yield after each page. It passes on the connector's errors."""
        if self._config.by != "subject":
            self.unscanned_reason = "it is connected by reference, and holds no people's ids"
            return
        matches: dict[str, tuple[StoredSubject, Fence]] = {}
        with closing(self._stores):
            pages = _iter_stored_ids(self._config, self._stores.add_store(self._config))
            if pages is None:
                self.unscanned_reason = "its connector cannot list its ids"
                return
            for ids in batched(chain.from_iterable(pages), _IDS_PER_QUERY, strict=False):
                for subject, fence in self._find_fences(ids).items():
                    if fence.person:
                        matches.setdefault(subject.digest, (subject, fence))
                yield
            yield from self._classify_matches(dict(matches.values()))

    def _find_fences(self, ids: Iterable[TypedId]) -> dict[StoredSubject, Fence]:
        resolver = self._resolver
        subjects = [
            StoredSubject(name, digests[0], digest)
            for typed_id in set(ids)
            if (name := resolver.resolve_typed_id(*typed_id))
            if (digests := resolver.list_typed_id_digests(*typed_id))
            for digest in digests
        ]
        tenant = resolver.digests.tenant
        return reapply.find_fenced_subjects(self._database, tenant, subjects, self.started_at)

    def _to_names(self, ids: Iterable[TypedId]) -> set[str]:
        return {name for typed_id in ids if (name := self._resolver.resolve_typed_id(*typed_id))}

    def _classify_matches(self, matches: dict[StoredSubject, Fence]) -> Iterator[None]:
        owners: dict[str, set[str]] = {}  # Every name of the person who now has each match.
        fenced: dict[str, Fence] = {}
        held_names: set[str] = set()
        for subjects in batched(matches, _PEOPLE_PER_RESOLUTION, strict=False):
            found = self._stores.resolve_people({item.name: [item.name] for item in subjects})
            for name, person in found.items():
                owners[name] = person.names | person.related_names
                self.resolution_error = self.resolution_error or person.error
            ids = [_to_typed_id(other) for name in found for other in owners[name]]
            fenced |= {subject.name: fence for subject, fence in self._find_fences(ids).items()}
            held_names |= self._to_names(find_held_ids(self._resolver, ids))
            yield
        verdicts = {
            name: _judge_by_fences(owner, fenced, held_names) for name, owner in owners.items()
        }
        live_names = yield from self._find_live_names(
            {other for name, verdict in verdicts.items() if not verdict for other in owners[name]}
        )
        people = defaultdict[_Verdict, defaultdict[str | None, list[StoredSubject]]](
            lambda: defaultdict(list)
        )
        for subject, fence in matches.items():
            verdict = verdicts[subject.name] or self._judge_integer(
                subject.name, fence, owners[subject.name], fenced, live_names
            )
            people[verdict][fence.person].append(subject)
        self.people = [*people["forgotten"].values()]
        self.unverified = [
            ids for person, ids in people["unverified"].items() if person not in people["forgotten"]
        ]
        self.reused_count = sum(map(len, people["reused"].values()))

    def _find_live_names(self, names: set[str]) -> Generator[None, None, _NamesByStore]:
        """Return those of `names` that each emitting store has in rows that are not masked."""
        live_names: _NamesByStore = {}
        for store in self._id_types.emitters if names else ():
            live_names[store] = set()
            try:
                for page in _iter_stored_ids(*self._stores.open_store(store)) or ():
                    live_names[store] |= self._to_names(page) & names
                    yield
            except Exception as error:  # A connector's library has errors of its own.
                self.resolution_error = f"{store} cannot list its ids: {describe_error(error)}"
        return live_names

    def _judge_integer(
        self,
        name: str,
        fence: Fence,
        owner: set[str],
        fenced: dict[str, Fence],
        live_names: _NamesByStore,
    ) -> _Verdict:
        """Decide the integer id `name`, whose `owner` has no fenced id other than integers."""
        if self.resolution_error:
            return "unverified"
        holders = {store: owner & names for store, names in live_names.items() if owner & names}
        if not holders:
            types = self._id_types.get_types(name)
            has_emitter = any(types & self._id_types.stores[store].emitted for store in live_names)
            return "forgotten" if has_emitter else "unverified"
        # An unfenced id is evidence only if the first owner's id of that type would be fenced: it
        # led to the integer, or the store emitted it when it purged them.
        is_reused = owner & fenced.keys() <= {name} and any(
            fence.has_other_ids
            or self._id_types.get_types(other) & self._id_types.stores[store].emitted
            for store in fence.purged_stores
            for other in holders.get(store, ())
            if not is_integer_subject(other)
        )
        return "reused" if is_reused else "unverified"


def _judge_by_fences(
    owner: set[str], fenced: dict[str, Fence], held_names: set[str]
) -> _Verdict | None:
    """Decide a person with the names `owner`. None if their only fenced ids are integers."""
    fences = [fenced[name] for name in owner & fenced.keys() if not is_integer_subject(name)]
    if owner & held_names or not all(fence.person for fence in fences):
        return "exempt"
    return "forgotten" if fences else None


def _iter_stored_ids(
    config: StoreConfig, connector: Connector
) -> Iterator[Sequence[TypedId]] | None:
    """Return the store's ids in pages, or None if it cannot list them."""
    if isinstance(connector, PersonConnector):
        return connector.iter_typed_ids()
    if (pages := connector.iter_ids()) is None:
        return None
    return ([TypedId(config.id_type or ANY_TYPE, value) for value in page] for page in pages)


def _to_typed_id(name: str) -> TypedId:
    id_type, value = split_subject(name)
    return TypedId(id_type or ANY_TYPE, value)
