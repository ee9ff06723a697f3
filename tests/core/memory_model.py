"""A reference model of one tenant. It follows lineage by recursion, and calls no product code.

An address is `(scope, key)`. A target is `("key", address)`, `("scope", scope)` or
`("subject", person)`. Each method applies an operation, or raises the error that the product must.
"""

from collections import Counter
from dataclasses import dataclass, field

from efface import InvalidInput, MemoryExpired, MemoryForgotten, MemoryNotFound, WriteConflict


def get_address_targets(address):
    """Return the targets whose forget covers `address`."""
    scope = address[0]
    kind, _, name = scope.partition(":")
    return {("key", address), ("scope", scope)} | ({("subject", name)} if kind == "user" else set())


def get_subject_targets(people):
    return {("subject", person) for person in people}


@dataclass(eq=False)
class Version:
    address: tuple
    value: str
    own_targets: set
    parents: list
    has_expiry: bool = False
    origin: tuple | None = None
    generation: int = 0
    state: str = "live"
    storage: str = "present"
    """`present`, `erased`, or `unknown` once a routine scrub is free to remove its bytes."""

    def get_targets(self):
        return self.own_targets.union(*(parent.get_targets() for parent in self.parents))


def get_stored_count_range(versions):
    """Return the possible counts of `versions` whose bytes still exist."""
    counts = Counter(version.storage for version in versions)
    return range(counts["present"], counts["present"] + counts["unknown"] + 1)


@dataclass
class ExpectedForget:
    is_repeat: bool
    record_count: int
    reason: str
    held_count_range: range
    is_on_hold: bool


@dataclass
class TenantModel:
    versions: list = field(default_factory=list)
    fenced: set = field(default_factory=set)
    reinstated: set = field(default_factory=set)
    alias_groups: dict = field(default_factory=dict)
    holds: set = field(default_factory=set)
    """Pairs of a person and a reason."""
    table_rows: Counter = field(default_factory=Counter)
    """Each person's rows in the connected table."""
    deferred_purges: set = field(default_factory=set)
    """People whose rows a hold has kept from a forget."""
    consumed_ids: set = field(default_factory=set)
    """People whose plain id an earlier purge has erased, so that it must be given again."""
    missing_ids: set = field(default_factory=set)
    """Those of them whose purge is requested. It may wait until they are forgotten by that id."""

    def get_latest(self, address):
        return next((v for v in reversed(self.versions) if v.address == address), None)

    def get_live(self, address):
        latest = self.get_latest(address)
        return latest if latest and latest.state == "live" else None

    def get_aliases(self, person):
        return self.alias_groups.get(person, {person})

    def expand_aliases(self, target):
        kind, name = target
        return get_subject_targets(self.get_aliases(name)) if kind == "subject" else {target}

    def find_versions(self, target):
        targets = self.expand_aliases(target)
        return [version for version in self.versions if version.get_targets() & targets]

    def count_live(self, target):
        return sum(version.state == "live" for version in self.find_versions(target))

    def is_held(self, targets):
        return any(("subject", person) in targets for person, _ in self.holds)

    def is_covered(self, person):
        """Return whether an earlier request covers a request file's row for `person`."""
        return ("subject", person) in self.fenced | self.reinstated

    def read(self, address):
        if get_address_targets(address) & self.fenced:
            raise MemoryForgotten("fenced")
        if live := self.get_live(address):
            return live
        latest = self.get_latest(address)
        raise (MemoryExpired if latest and latest.state == "expired" else MemoryNotFound)("absent")

    def write(self, address, value, *, subjects, sources, uses_expect, has_ttl, has_ticket):
        own_targets = get_address_targets(address) | get_subject_targets(subjects or ())
        parents = [self.get_latest(source) for source in sources or ()]
        previous = self.get_latest(address)
        if subjects is None and sources is None and self.get_live(address):
            own_targets |= previous.own_targets
            parents.append(previous)
        if uses_expect:
            parents.append(previous)
        has_expiry = has_ttl or (uses_expect and previous.has_expiry)
        version = Version(address, value, own_targets, parents, has_expiry)
        self._check_fences(version, set() if has_ticket else version.get_targets())
        if uses_expect and previous.state != "live":
            raise (MemoryExpired if previous.state == "expired" else WriteConflict)("not live")
        return self._add_version(version)

    def replicate(self, source, destination, *, has_ticket):
        origin = self.get_live(source)
        own_targets = get_address_targets(destination)
        version = Version(destination, origin.value, own_targets, [origin], origin=source)
        self._check_fences(version, set() if has_ticket else own_targets - origin.get_targets())
        if (occupant := self.get_live(destination)) and occupant.origin != source:
            raise WriteConflict("occupied")
        return self._add_version(version)

    def _check_fences(self, version, targets_without_ticket):
        if (
            version.get_targets() & self.fenced
            or targets_without_ticket & self.reinstated
            or any(parent.state == "forgotten" for parent in version.parents)
        ):
            raise MemoryForgotten("fenced")

    def _add_version(self, version):
        self.retire(version.address, "overwritten")
        self.versions.append(version)
        return version

    def retire(self, address, state):
        """End the live version at `address` with `state`, and return it, or None."""
        if version := self.get_live(address):
            version.state = state
            if not self.is_held(version.get_targets()):
                version.storage = "unknown"
        return version

    def forget(self, target):
        """Forget `target`. A repeat also purges the rows inserted since under the given id."""
        kind, name = target
        if kind == "subject":
            self.consumed_ids.discard(name)
            if target in self.fenced:
                self._request_purge(name)
        expected = self._fence(target)
        self.missing_ids.discard(name)
        return expected

    def _fence(self, target):
        targets, versions = self.expand_aliases(target), self.find_versions(target)
        held_versions = [version for version in versions if self.is_held(version.get_targets())]
        expected = ExpectedForget(
            is_repeat=targets <= self.fenced,
            record_count=self.count_live(target),
            reason=self._get_reason(target),
            held_count_range=get_stored_count_range(held_versions),
            is_on_hold=self.is_held(targets),
        )
        if target[0] == "subject":
            for _, person in targets - self.fenced:
                self._request_purge(person)
        elif target[0] == "scope" and not expected.is_repeat:
            # The scope's fence replaces those of its keys.
            for fences in (self.fenced, self.reinstated):
                fences -= {key for key in fences if key[0] == "key" and key[1][0] == target[1]}
        for version in versions:
            version.state = "forgotten"
            if version not in held_versions:
                version.storage = "erased"
        self.fenced |= targets
        self.reinstated -= targets
        return expected

    def _get_reason(self, target):
        """Describe the records that `target` names itself, or else those derived from them."""
        targets, versions = self.expand_aliases(target), self.find_versions(target)
        primary_versions = [
            version
            for version in versions
            if version.own_targets & targets and not (version.origin and target[0] == "subject")
        ]
        for candidates in (primary_versions, versions):
            for state, reason in (("live", "live"), ("expired", "ttl_expired")):
                if any(version.state == state for version in candidates):
                    return reason
        return "absent"

    def _request_purge(self, person):
        if self.is_held({("subject", person)}):
            self.deferred_purges.add(person)
        else:
            del self.table_rows[person]
            self.missing_ids |= {person} & self.consumed_ids
            self.consumed_ids.add(person)

    def reinstate(self, target):
        targets = self.expand_aliases(target)
        if not targets & self.fenced:
            raise InvalidInput("not forgotten")
        self.fenced -= targets
        self.reinstated |= targets

    def hold(self, person, reason):
        """Return the possible counts of the versions that the hold protects."""
        self.holds |= {(alias, reason) for alias in self.get_aliases(person)}
        return get_stored_count_range(self.find_versions(("subject", person)))

    def release(self, person, reason):
        """Return the possible counts of the forgotten versions that the release erases."""
        if (person, reason) not in self.holds:
            raise InvalidInput("no hold with that reason")
        self.holds -= {(alias, reason) for alias in self.get_aliases(person)}
        freed_versions = [
            version
            for version in self.find_versions(("subject", person))
            if version.state != "live" and not self.is_held(version.get_targets())
        ]
        count_range = get_stored_count_range(v for v in freed_versions if v.state == "forgotten")
        for version in freed_versions:
            version.storage = "erased" if version.state == "forgotten" else "unknown"
        for alias in self.get_aliases(person) & self.deferred_purges:
            if not self.is_held({("subject", alias)}):
                self.deferred_purges.remove(alias)
                if ("subject", alias) in self.fenced:
                    self._request_purge(alias)
                self.consumed_ids.add(alias)
        return count_range

    def link(self, person, alias, *, confirm):
        """Return the forget that the link causes, or None."""
        group = self.get_aliases(person) | self.get_aliases(alias)
        if group == self.get_aliases(person):
            return None
        targets = get_subject_targets(group)
        if targets & self.fenced and targets - self.fenced and not confirm:
            raise InvalidInput("needs confirm")
        self.alias_groups |= dict.fromkeys(group, group)
        reasons = {reason for member, reason in self.holds if member in group}
        self.holds |= {(member, reason) for member in group for reason in reasons}
        self.consumed_ids -= {id for id in (person, alias) if ("subject", id) not in self.fenced}
        return self._fence(("subject", person)) if targets & self.fenced else None

    def unlink(self, person):
        if not (others := self.get_aliases(person) - {person}):
            raise InvalidInput("not linked")
        self.alias_groups |= dict.fromkeys(others, others) | {person: {person}}
