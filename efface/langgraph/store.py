"""LangGraph's BaseStore, on a client."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from efface.client import Client
from efface.client.asynchronous import AsyncClient
from efface.client.filters import compile_filter
from efface.client.writes import UNSET
from efface.langgraph.items import Index, StoredItem, serialize_item
from efface.langgraph.namespaces import Namespace, matches_condition, scope_of
from efface.langgraph.subjects import SubjectMapping, get_subjects
from efface.langgraph.tree import NamespaceTree
from efface_registry.errors import InvalidInput, MemoryForgotten, MemoryNotFound
from efface_registry.values import check_count, to_ttl_seconds

_MAX_COUNT = 2**31


class EffaceStore(BaseStore):
    """A LangGraph store whose items a forget reaches.

    `subject` says whom an item is about: the position of a label in its namespace, or a function
    of its namespace and key that returns ids. Left out, the subjects are the labels that are
    e-mail addresses or UUIDs, and a `put` raises InvalidInput if another label may be a person.
    `index` and `ttl` are the defaults for a `put`. `ticket` goes with every write.
    """

    supports_ttl = True

    def __init__(
        self,
        mem: Client | AsyncClient,
        *,
        subject: SubjectMapping = None,
        index: Index = None,
        ttl: TTLConfig | None = None,
        ticket: int | None = None,
    ) -> None:
        if not (subject is None or callable(subject) or type(subject) is int):
            raise InvalidInput("subject must be the position of a label, or a function")
        if not (index is None or index is False or isinstance(index, list | tuple)):
            raise InvalidInput(
                "index must be a list of paths, or False. The embedder is set in efface.toml"
            )
        self._client = mem.blocking if isinstance(mem, AsyncClient) else mem
        self._tree = NamespaceTree(mem.session, mem.tenant)
        self._subject = subject
        self._index = index
        self._ticket = ticket
        self.ttl_config = ttl

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `ops` and return one result for each.

        Reads see the state before the batch's puts, and the last put to a key wins. Raises
        InvalidInput or InvalidNamespaceError for an invalid operation, and MemoryForgotten for a
        put that a forget has fenced.
        """
        ops = [_validate_op(op) for op in ops]
        results = [None if isinstance(op, PutOp) else self._run_read_op(op) for op in ops]
        self._apply_puts({(tuple(op.namespace), op.key): op for op in ops if isinstance(op, PutOp)})
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `batch(ops)` in a thread, with the same results and errors."""
        return await asyncio.to_thread(self.batch, ops)

    def _run_read_op(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, GetOp):
            stored = self._read_item(op.namespace, op.key)
            self._refresh_ttls(op, [stored] if stored else [])
            return stored.to_item() if stored else None
        check_count(op.limit, "limit", 0, _MAX_COUNT)
        check_count(op.offset, "offset", 0, _MAX_COUNT)
        if isinstance(op, ListNamespacesOp):
            return self._list_namespaces(op)[op.offset : op.offset + op.limit]
        items = self._search_items(op)[op.offset :] if op.limit else []
        self._refresh_ttls(op, items)
        return [stored.to_search_item() for stored in items]

    def _read_item(self, namespace: Namespace, key: str) -> StoredItem | None:
        if not namespace:
            return None
        try:
            record = self._client.read(scope_of(namespace), key)
        except MemoryNotFound, MemoryForgotten:
            return None
        return StoredItem.from_record(record)

    def _refresh_ttls(self, op: GetOp | SearchOp, items: Sequence[StoredItem]) -> None:
        if op.refresh_ttl:
            self._tree.extend_ttls(
                {item.generation: ttl for item in items if (ttl := item.document["ttl"])}
            )

    def _apply_puts(self, puts: dict[tuple[Namespace, str], PutOp]) -> None:
        rows = [self._build_row(op) for op in puts.values() if op.value is not None]
        refused = self._tree.write_many(rows).refused
        for (namespace, key), op in puts.items():
            if op.value is None and namespace:
                self._client.delete(scope_of(namespace), key)
        if refused:
            raise refused[0].error

    def _build_row(self, op: PutOp) -> dict[str, Any]:
        assert op.value is not None
        # LangGraph's TTLs are in minutes.
        ttl = None if op.ttl is None else float(60 * (to_ttl_seconds(op.ttl) or 0))
        previous = self._read_item(op.namespace, op.key)
        created_at = previous.to_item().created_at if previous else None
        return {
            "scope": scope_of(op.namespace),
            "key": op.key,
            "value": serialize_item(
                op.value, self._index if op.index is None else op.index, ttl, created_at
            ),
            # Always a list: None would keep the subjects of the item that this one replaces.
            "subjects": get_subjects(self._subject, tuple(op.namespace), op.key),
            "ttl": ttl or UNSET,
            "ticket": self._ticket,
        }

    def _list_namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        conditions = op.match_conditions or ()
        prefix = next(
            (condition.path for condition in conditions if condition.match_type == "prefix"), ()
        )
        namespaces = self._tree.list_namespaces(
            tuple(takewhile(lambda label: label != "*", prefix))
        )
        matches = (
            namespace
            for namespace in namespaces
            if all(matches_condition(namespace, condition) for condition in conditions)
        )
        return sorted({namespace[: op.max_depth] for namespace in matches})

    def _search_items(self, op: SearchOp) -> list[StoredItem]:
        """Return the ranked matches, followed by the unscored ones, newest first."""
        max_count, predicate = op.offset + op.limit, compile_filter(op.filter)
        scopes = [
            scope_of(namespace)
            for namespace in self._tree.list_namespaces(tuple(op.namespace_prefix))
        ]
        ranked = (
            self._tree.rank_items(scopes, op.query, predicate, max_count)
            if scopes and op.query and op.query.strip()
            else []
        )
        seen = {(item.namespace, item.key) for item in ranked}
        unranked = (
            item
            for record in self._tree.iter_newest(scopes, max_count)
            if (item := StoredItem.from_record(record))
            if (item.namespace, item.key) not in seen
            if predicate is None or predicate(item.document["value"])
        )
        return [*ranked, *islice(unranked, max_count - len(ranked))]


def _validate_op(op: Op) -> Op:
    if not isinstance(op, GetOp | PutOp | SearchOp | ListNamespacesOp):
        raise InvalidInput("An operation is none of GetOp, PutOp, SearchOp and ListNamespacesOp")
    try:
        validate_op_namespace(op)
    except InvalidNamespaceError:
        pass  # LangGraph's message quotes the label, so it must not become __context__.
    else:
        return op
    raise InvalidNamespaceError(
        "A label is empty, is not a string, or holds a dot or NUL. For an id with dots, "
        "use efface.langgraph.label()"
    )
