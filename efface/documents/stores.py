"""What a certificate's claims say of each store, in one form for requests and batches."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

_BUILT_IN_LABELS = {
    "embedding_cache": "Similarity search index",
    "inverted_index": "Keyword search index",
    "scope_replica": "Database copy",
    "keyring": "Encryption key store",
}


@dataclass(frozen=True, slots=True)
class StoreResult:
    name: str
    method: str
    """A `Method`, `skipped`, or `unreached` for an instance that did not ack."""
    entry_count: int
    """0 in a batch, whose claims do not count entries."""

    @property
    def label(self) -> str:
        return _BUILT_IN_LABELS.get(self.name, self.name)

    @property
    def is_keyring(self) -> bool:
        return self.name == "keyring"


def list_store_results(claims: dict[str, Any]) -> list[StoreResult]:
    """Return each store's methods. A store is `skipped` only if all of its instances were."""
    counts: Counter[tuple[str, str]] = Counter()
    for ack in (
        _list_batch_acks(claims) if claims.get("kind") == "batch" else claims.get("stores", [])
    ):
        counts[ack["store"], _get_method(ack, claims)] += ack.get("removed", 0)
    active_stores = {name for name, method in counts if method != "skipped"}
    return [
        StoreResult(name, method, entry_count)
        for (name, method), entry_count in counts.items()
        if method != "skipped" or name not in active_stores
    ]


def _list_batch_acks(claims: dict[str, Any]) -> list[dict[str, Any]]:
    acks = []
    for instance, outcomes in claims.get("stores", {}).items():
        prefix = instance.partition("-")[0]
        ack = {
            "store": prefix if prefix in _BUILT_IN_LABELS else instance,
            "instance": instance,
            "scrubs": instance not in claims.get("stores_not_scrubbed", ()),
        }
        for outcome in outcomes:
            methods = claims.get("methods", {}).get(instance) if outcome == "purged" else None
            acks += [ack | {"outcome": outcome, "method": method} for method in methods or [None]]
    return acks


def _get_method(ack: dict[str, Any], claims: dict[str, Any]) -> str:
    if ack["outcome"] in ("pending", "retired"):
        return "unreached"
    if ack["outcome"] != "purged":
        return str(ack["outcome"])
    # The certificates of version 0.1.0 have no methods.
    method: str = ack.get("method") or ("overwritten" if ack.get("scrubs") else "deleted")
    has_residue = any(line.startswith(f"{ack['instance']}: ") for line in claims.get("residue", ()))
    return "deleted" if method == "overwritten" and has_residue else method
