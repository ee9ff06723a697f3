"""Selecting the documents to purge from a Whoosh index, including child documents.

`writer.group()` stores children directly after their parent and records nothing else, so a child
that outlives its parent becomes a child of the preceding one.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from efface_stores.connectors.shared_entries import find_held_entries
from efface_stores.protocol import Selection, StoreError

_POSSIBLE_CHILD = (
    "a document is followed by one without an id, which may be its child, so it was left. Set "
    '`parents` to the term that marks parent documents, such as "kind:post", or to false if the '
    "index has no groups"
)


class Matches(NamedTuple):
    """Both mappings are keyed by document number."""

    ids: dict[int, set[str]]
    errors: dict[int, StoreError]
    """Why a matching document must stay."""

    @property
    def removable(self) -> set[int]:
        return self.ids.keys() - self.errors.keys()


def find_documents(
    reader: Any, field: str, parents: str | bool | None, selection: Selection
) -> Matches:
    """Return the documents that have one of the ids in `field`, and their children."""
    matches = Matches({}, {})
    groups: dict[int, list[int]] = {}
    stored_values: dict[int, list[str]] = {}
    for segment_reader, offset in reader.leaf_readers() if selection.ids else ():
        segment = _Segment(segment_reader, field, parents)
        for number, ids in segment.match_documents(selection).items():
            group = [number, *segment.get_children(number)]
            groups[offset + number] = [offset + member for member in group]
            stored_values[offset + number] = [
                value for member in group for value in segment.get_values(member)
            ]
            for member in group:
                matches.ids.setdefault(offset + member, set()).update(ids)
            if parents is None and segment.may_have_children(number):
                matches.errors[offset + number] = StoreError(_POSSIBLE_CHILD)
    for number, error in find_held_entries(selection, stored_values).items():
        matches.errors.update(dict.fromkeys(groups[number], error))
    return matches


def iter_live_ids(reader: Any, field: str) -> Iterator[str]:
    """Yield the values of `field` in the documents that are not deleted."""
    for segment_reader, _ in reader.leaf_readers():
        yield from _Segment(segment_reader, field, None).iter_live_terms()


class _Segment:
    """One segment's documents, by their numbers within it. A group never spans segments."""

    def __init__(self, reader: Any, field: str, parents: str | bool | None) -> None:
        self._reader, self._field, self._parents = reader, field, parents

    def match_documents(self, selection: Selection) -> dict[int, set[str]]:
        """Return the ids of each live document that matches."""
        terms = selection.spellings if selection.exact else self._read_lexicon()
        matches: dict[int, set[str]] = {}
        for term in terms:
            if id := selection.match(term):
                for number in self._read_postings(self._field, term):
                    if not self._reader.is_deleted(number):
                        matches.setdefault(number, set()).add(id)
        return matches

    def iter_live_terms(self) -> Iterator[str]:
        has_deletions = self._reader.has_deletions()
        for term in self._read_lexicon():
            if not has_deletions or not all(
                map(self._reader.is_deleted, self._read_postings(self._field, term))
            ):
                yield term

    def get_values(self, number: int) -> list[str]:
        """Return every value of the id field in a document, which may be deleted."""
        if not self._reader.schema[self._field].stored:
            return self._indexed_values.get(number, [])
        value = self._reader.stored_fields(number).get(self._field)
        values = value if isinstance(value, list | tuple) else [value]
        return [item.decode() if isinstance(item, bytes) else str(item) for item in values if item]

    def get_children(self, number: int) -> list[int]:
        """Return the live documents between a parent and the next one."""
        boundaries = self._group_boundaries
        index = bisect_right(boundaries, number)
        if index == 0 or boundaries[index - 1] != number:
            return []
        children = range(number + 1, boundaries[index])
        return [child for child in children if not self._reader.is_deleted(child)]

    def may_have_children(self, number: int) -> bool:
        """Return whether a live document without an id precedes the next one with an id."""
        for following in range(number + 1, self._reader.doc_count_all()):
            if self.get_values(following):
                return False
            if not self._reader.is_deleted(following):
                return True
        return False

    @cached_property
    def _group_boundaries(self) -> list[int]:
        if not isinstance(self._parents, str):
            return []
        field, _, term = self._parents.partition(":")
        return [*self._read_postings(field, term), self._reader.doc_count_all()]

    @cached_property
    def _indexed_values(self) -> dict[int, list[str]]:
        values: dict[int, list[str]] = {}
        for term in filter(None, self._read_lexicon()):
            for number in self._read_postings(self._field, term):
                values.setdefault(number, []).append(term)
        return values

    def _read_lexicon(self) -> Iterable[str]:
        return (term.decode() for term in self._reader.lexicon(self._field))

    def _read_postings(self, field: str, term: str) -> Iterable[int]:
        """Unlike `reader.postings`, this includes deleted documents, which still end a group."""
        if (field, term) not in self._reader:
            return ()
        field_type = self._reader.schema[field]
        return list(
            self._reader._terms.matcher(
                field, field_type.to_bytes(term), field_type.format
            ).all_ids()
        )
