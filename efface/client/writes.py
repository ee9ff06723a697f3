"""Validating the arguments of a write, and converting them to a `Write`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import msgspec

from efface_registry import values
from efface_registry.digests import Digests, get_scope_number
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import check_key, get_scope_subject, normalise_schema_5_subject
from efface_registry.models import Record
from efface_registry.repositories.subjects import SubjectResolver
from efface_registry.repositories.writes import Write, WriteRequest

MAX_SUBJECTS = 1000
MAX_SOURCES = 5000
DEFAULT_TTLS: Mapping[str, float] = {"session": 24 * 3600}


class Unset(Enum):
    """The default of an argument for which None has a meaning of its own."""

    UNSET = "UNSET"


UNSET = Unset.UNSET


@dataclass(frozen=True)
class WriteBuilder:
    """Builds the writes of one tenant. `ttls` maps a scope kind to its default TTL in seconds."""

    digests: Digests
    resolver: SubjectResolver
    ttls: Mapping[str, float]

    def build_write(
        self,
        scope: object,
        key: object,
        value: object,
        *,
        subjects: object = None,
        ttl: object = UNSET,
        sources: object = None,
        vector: bytes | None = None,
        expect: object = None,
        ticket: object = None,
        kind: Literal["record", "replica", "reference"] = "record",
    ) -> Write:
        """Validate the arguments of `Client.write`. Raises InvalidInput, naming the argument."""
        raw_scope, scope, key = scope, self.resolver.resolve_scope(scope), check_key(key)
        get_address = (
            self.digests.get_reference_address if kind == "reference" else self.digests.get_address
        )
        address = get_address(scope, key)
        named_subjects = _check_list(subjects, "subjects", MAX_SUBJECTS)
        candidates = [
            get_scope_subject(scope),
            *(self.resolver.resolve_subject(subject, "subjects") for subject in named_subjects),
        ]
        all_subjects = list(dict.fromkeys(filter(None, candidates)))
        resolved_sources = [
            self._resolve_source(source) for source in _check_list(sources, "sources", MAX_SOURCES)
        ]
        addresses = [self.digests.get_address(scope, key) for scope, key, _ in resolved_sources]
        default_ttl = {**DEFAULT_TTLS, **self.ttls}.get(scope.partition(":")[0])
        request = WriteRequest(
            kind=kind,
            key=address.key,
            scope=address.scope,
            scope_number=get_scope_number(address.scope),
            lineage_digests=list(
                dict.fromkeys(
                    [*address.lineage_digests, *map(self.digests.digest_subject, all_subjects)]
                )
            ),
            source_digests=list(
                {digest for source in addresses for digest in source.lineage_digests}
            ),
            source_keys=[source.key for source in addresses],
            source_generations=[generation for _, _, generation in resolved_sources],
            expect=None if expect is None else values.check_count(expect, "expect"),
            ticket=None if ticket is None else values.check_count(ticket, "ticket"),
            ttl=_convert_infinite_ttl(default_ttl) if ttl is UNSET else values.to_ttl_seconds(ttl),
            has_ttl=ttl is not UNSET,
            keeps_lineage=subjects is None and sources is None,
            legacy_digests=[],
        )
        if self.resolver.has_legacy_subjects:
            self._add_legacy_digests(
                request, str(raw_scope), [str(subject) for subject in named_subjects]
            )
        # Forgets find a reference by its lineage digests, so it stores no plain subject ids.
        subjects_json = msgspec.json.encode([] if kind == "reference" else all_subjects).decode()
        return Write(request, scope, key, subjects_json, values.encode_value(value), vector)

    def _add_legacy_digests(self, request: WriteRequest, scope: str, subjects: list[str]) -> None:
        """Add the schema 5 digests of these subjects, which a hold, fence or job may still use."""
        request.legacy_digests = self.resolver.get_legacy_scope_digests(scope)
        for subject in subjects:
            request.legacy_digests += self.resolver.get_legacy_digests(subject)
        if scope.startswith("user:"):
            subjects = [scope.removeprefix("user:"), *subjects]
        literals = map(normalise_schema_5_subject, subjects)
        digests = [*request.lineage_digests, *map(self.digests.digest_subject_literally, literals)]
        request.lineage_digests = list(dict.fromkeys(digests))

    def _resolve_source(self, source: object) -> tuple[str, str, int | None]:
        match source:
            case Record(scope=scope, key=key, generation=generation):
                return scope, key, generation
            case [scope, key]:
                source_generation = None
            case [scope, key, generation]:
                source_generation = values.check_count(generation, "a generation in sources")
            case _:
                raise InvalidInput("sources must be Records or (scope, key) pairs")
        scope = self.resolver.resolve_scope(scope, "a scope in sources")
        return scope, check_key(key, "a key in sources"), source_generation


def _convert_infinite_ttl(seconds: float | None) -> float | None:
    """Return None for `inf`, which the settings use for no expiry because TOML has no null."""
    return None if seconds is None or seconds > values.MAX_TTL_SECONDS else seconds


def _check_list(items: object, field: str, max_length: int) -> list[object]:
    if items is None:
        return []
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidInput(f"{field} must be a list")
    item_list = list(items)
    if len(item_list) > max_length:
        raise InvalidInput(f"{field} has more than {max_length:,} items")
    return item_list
