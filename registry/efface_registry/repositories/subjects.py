"""Resolving a caller's subject ids and scope names to the digests that the registry stores.

Schema 5 digested forms such as `Ana <ana@example.com>` literally. A digest cannot be normalised
afterwards, so in an upgraded installation each such legacy digest that is in use is linked to the
canonical one before the person is operated on.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import NamedTuple
from weakref import WeakKeyDictionary

from efface_registry.db.pool import Database
from efface_registry.digests import Digest, Digests, get_scope_number
from efface_registry.errors import InvalidInput
from efface_registry.id_types import FORM_TYPES, IdTypes, StoreTypes, get_form_type
from efface_registry.identifiers import (
    check_key,
    get_scope_subject,
    get_subject_spellings,
    ignores_case,
    normalise_schema_5_subject,
    normalise_scope,
    normalise_subject,
    qualify_subject,
    split_subject,
)
from efface_registry.repositories import records
from efface_registry.repositories.key_leases import call_with_encrypted_ids

_LINK_CHUNK_SIZE = 2000
_MAY_BE_LEGACY = re.compile(r"[<:%'`{ ]|xn--|[^ -~]|[0-9a-f]{32}", re.IGNORECASE)
"""Matches every stored id that the present normalisation may change."""


class _LegacyState(NamedTuple):
    has_legacy_subjects: bool
    qualified_type: str | None
    """`subject_id_type`, if its ids were digested with their type before it was set."""


_legacy_states: WeakKeyDictionary[Database, _LegacyState] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class SubjectResolver:
    """Normalises the subjects and scopes of one tenant."""

    database: Database
    digests: Digests = field(repr=False)
    id_types: IdTypes | None = None
    """A snapshot from `with_id_types`. Without one, each typed id costs a query."""

    def with_id_types(self) -> SubjectResolver:
        """Return a resolver that has the current id types, for an operation on many ids."""
        return replace(self, id_types=self.get_id_types())

    def with_named_type(self, id_type: object) -> SubjectResolver:
        """As `with_id_types` if a caller names `id_type`. Raises InvalidInput if it is unknown."""
        if id_type is None:
            return self
        resolver = self.with_id_types()
        resolver.get_id_types().check_type(id_type)
        return resolver

    def get_id_types(self) -> IdTypes:
        if self.id_types:
            return self.id_types
        [(default_type, rows)] = self.database.call_function("get_id_types", self.digests.tenant)
        stores = {name: StoreTypes(*map(frozenset, types)) for name, *types in rows}
        return IdTypes(default_type, stores)

    def resolve_typed_id(self, id_type: str, stored: str) -> str | None:
        """Return the subject's name for an id as a store holds it, or None if it is invalid."""
        try:
            return self.get_id_types().get_name(id_type, self.resolve_subject(stored))
        except InvalidInput:
            return None

    def list_typed_id_digests(self, id_type: str, stored: str) -> list[Digest]:
        """Return the digests under which a fence or a hold may know an id that a store holds.

        `id_type` is ANY_TYPE for a store without one. The canonical digest is first, and the list
        is empty if `stored` is not a valid id.
        """
        if (name := self.resolve_typed_id(id_type, stored)) is None:
            return []
        legacy_digests = [] if split_subject(name)[0] else self.get_legacy_digests(stored)
        return [self.digests.digest_subject(name), *legacy_digests]

    @property
    def has_legacy_subjects(self) -> bool:
        """Whether the installation had data under an earlier way of digesting subjects."""
        return self._get_legacy_state().has_legacy_subjects

    def _get_legacy_state(self) -> _LegacyState:
        if (state := _legacy_states.get(self.database)) is None:
            [row] = self.database.fetch_rows(
                """
                SELECT has_legacy_subjects, CASE WHEN was_id_type_qualified THEN subject_id_type END
                FROM efface.installation
                """
            )
            state = _legacy_states[self.database] = _LegacyState(*row)
        return state

    def resolve_subject(
        self, subject: object, field: str = "subject", id_type: object = None
    ) -> str:
        """Return the name of `subject`: its normal form, or its legacy form if that is in use.

        `id_type` is the type that the caller names. An e-mail address is always of type `email`.
        Raises InvalidInput if the type is unknown, or is `email` or `uuid` and the id is not one.
        """
        if id_type is not None:
            id_types, value = self.get_id_types(), self.resolve_subject(subject, field)
            named_type, form_type = id_types.check_type(id_type), get_form_type(value)
            if named_type in FORM_TYPES and named_type != form_type:
                raise InvalidInput(f"{field} does not have the form of the id_type {named_type}")
            return value if form_type == "email" else id_types.get_name(named_type, value)
        try:
            return normalise_subject(subject, field)
        except InvalidInput:
            legacy = normalise_schema_5_subject(check_key(subject, field))
            if self.has_legacy_subjects and self.database.call_function_value(
                "is_digest_in_use", self.digests.digest_subject(legacy)
            ):
                return legacy
            raise

    def resolve_scope(self, scope: object, field: str = "scope") -> str:
        """Return `normalise_scope(scope)`, or the legacy name of a `user` scope that is in use."""
        if isinstance(scope, str) and scope.startswith("user:") and self.has_legacy_subjects:
            legacy = f"user:{normalise_schema_5_subject(check_key(scope, field)[5:])}"
            with suppress(InvalidInput):
                if normalise_scope(scope, field) == legacy:
                    return legacy
            digest = self.digests.digest_scope(legacy)
            if self.database.call_function_value(
                "is_scope_in_use", self.digests.tenant, digest, get_scope_number(digest)
            ):
                return legacy
        return normalise_scope(scope, field)

    def get_legacy_digests(self, subject: str) -> list[Digest]:
        """Return the other digests under which schema 5 may know the caller's text `subject`.

        The first is that of the text itself, unless that is canonical.
        """
        if not self.has_legacy_subjects:
            return []
        name = self.resolve_subject(subject)
        forms = [normalise_schema_5_subject(subject)]
        for spelling in get_subject_spellings(name):
            if "@" in spelling:
                forms += (spelling, f"mailto:{spelling}", f"<{spelling}>", f"user:{spelling}")
            elif ignores_case(spelling):
                forms += (spelling, spelling.upper(), f"user:{spelling}")
        if not get_form_type(name) and (id_type := self._get_legacy_state().qualified_type):
            forms.append(qualify_subject(id_type, name))
        digests = dict.fromkeys(map(self.digests.digest_subject_literally, forms))
        digests.pop(self.digests.digest_subject(name), None)
        return list(digests)

    def get_legacy_scope_digests(self, scope: str) -> list[Digest]:
        """Return `get_legacy_digests` of the person whose scope the caller's text `scope` is."""
        if not self.has_legacy_subjects or get_scope_subject(scope) is None:
            return []
        with suppress(InvalidInput):
            return self.get_legacy_digests(scope.removeprefix("user:"))
        return []

    def link_legacy_digests(self, subjects: Iterable[str]) -> None:
        """Make the legacy digests of these ids, as the caller gave them, aliases of their own."""
        if not self.has_legacy_subjects:
            return
        self._link_stored_subjects()
        self._link_digests(
            (legacy, self.resolve_subject(subject))
            for subject in subjects
            for legacy in self.get_legacy_digests(subject)
        )

    def _link_stored_subjects(self) -> None:
        """Once for each tenant, link the stored forms that cannot be derived from a bare id."""
        query = "SELECT FROM efface.tenants WHERE digest = %s AND has_unscanned_subjects"
        if not self.database.fetch_rows(query, self.digests.tenant):
            return
        for stored_subjects in records.iter_stored_subjects(self.database, self.digests.tenant):
            pairs = []
            for stored in filter(_MAY_BE_LEGACY.search, stored_subjects):
                with suppress(InvalidInput):
                    name = normalise_subject(stored)
                    legacy = self.digests.digest_subject_literally(stored)
                    if legacy not in (
                        self.digests.digest_subject(name),
                        *self.get_legacy_digests(name),
                    ):
                        pairs.append((legacy, name))
            self._link_digests(pairs)
        self.database.fetch_rows(
            "UPDATE efface.tenants SET has_unscanned_subjects = false WHERE digest = %s",
            self.digests.tenant,
        )

    def _link_digests(self, pairs: Iterable[tuple[Digest, str]]) -> None:
        for chunk in batched(pairs, _LINK_CHUNK_SIZE, strict=False):
            legacy_digests, names = map(list, zip(*chunk, strict=True))
            canonical_digests = [self.digests.digest_subject(name) for name in names]
            link_subjects = partial(
                self.database.call_function,
                *("link_legacy_subjects", self.digests.tenant, legacy_digests, canonical_digests),
            )
            call_with_encrypted_ids(self.database, canonical_digests, names, link_subjects)
