"""Entries that name several people, any of whom may be under a legal hold."""

from collections import Counter
from collections.abc import Collection, Mapping

from efface_stores.protocol import Purged, Selection, StoreError

_HELD = (
    "an entry is also about another person who is under a legal hold, so it was left. It is "
    "purged after the hold's release"
)


def find_held_entries[K](
    selection: Selection, stored_values: Mapping[K, Collection[str]]
) -> dict[K, StoreError]:
    """Return an error for each entry that names a held person who is not in `selection`."""
    other_values = {
        value
        for values in stored_values.values()
        for value in values
        if selection.match(value) is None
    }
    held_values = selection.find_held(other_values) if other_values else set()
    return {
        entry: StoreError(_HELD)
        for entry, values in stored_values.items()
        if not held_values.isdisjoint(values)
    }


def summarise_purge[K](
    ids_by_entry: Mapping[K, Collection[str]], errors: Mapping[K, StoreError]
) -> Purged:
    """Return each id's number of entries, or the error of one of its entries that was left."""
    counts = Counter(id for ids in ids_by_entry.values() for id in ids)
    return {**counts, **{id: error for key, error in errors.items() for id in ids_by_entry[key]}}
