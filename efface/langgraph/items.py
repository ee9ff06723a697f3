"""The stored format of an item: its value and LangGraph's metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, Self

from langgraph.store.base import Item, SearchItem
from langgraph.store.base.embed import get_text_at_path

from efface.langgraph.namespaces import Namespace, parse_namespace
from efface_registry.errors import InvalidInput, SetupError
from efface_registry.models import Hit, Record
from efface_registry.values import INDEXED, encode_value

type Index = Sequence[str] | Literal[False] | None

_FORMAT = "langgraph_item"
_VERSION = 1


def serialize_item(
    value: Mapping[str, Any], index: Index, ttl: float | None, created_at: datetime | None
) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput("value must be a mapping")
    if isinstance(index, str | bool) and index is not False:
        raise InvalidInput("index must be a list of paths, or False")
    now = datetime.now(UTC)
    document = {
        _FORMAT: _VERSION,
        "value": dict(value),
        "created_at": (created_at or now).isoformat(),
        "updated_at": now.isoformat(),
        "ttl": ttl,
    }
    if index is None:
        return document | {INDEXED: "value"}
    encode_value(document["value"])  # Reject invalid JSON before evaluating paths.
    texts = [text for path in index or () for text in get_text_at_path(document["value"], path)]
    return document | {INDEXED: "texts", "texts": texts}


def _is_item(document: Any) -> bool:
    if not isinstance(document, dict) or _FORMAT not in document:
        return False
    if document[_FORMAT] != _VERSION:
        raise SetupError("An item was written by a newer version of Efface: upgrade this one")
    return True


def is_indexed_item(document: Any) -> bool:
    """Return whether the record's value `document` is an item that a query can rank."""
    return _is_item(document) and bool(document[document[INDEXED]])


@dataclass(frozen=True, slots=True, repr=False)
class StoredItem:
    namespace: Namespace
    key: str
    generation: int
    document: dict[str, Any]
    score: float | None = None

    @classmethod
    def from_record(cls, record: Record | Hit) -> Self | None:
        """Return the item in `record`, or None if no EffaceStore wrote it."""
        if not _is_item(record.value):
            return None
        namespace = parse_namespace(record.scope) or ()
        score = record.score if isinstance(record, Hit) else None
        return cls(namespace, record.key, record.generation, record.value, score)

    def to_item(self) -> Item:
        return Item(**self._get_fields())

    def to_search_item(self) -> SearchItem:
        return SearchItem(**self._get_fields(), score=self.score)

    def _get_fields(self) -> dict[str, Any]:
        fields = {name: self.document[name] for name in ("value", "created_at", "updated_at")}
        return fields | {"namespace": self.namespace, "key": self.key}
