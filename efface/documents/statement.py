"""A certificate's claims in plain language. The claims are its only input."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from efface.certificates import list_table_rows
from efface.documents.limits import list_limits
from efface.documents.stores import StoreResult, list_store_results
from efface.documents.wording import format_count, format_names, format_time
from efface_registry.models import TableRows

_TARGETS = {
    "forget_subject": "the data about one person",
    "forget_key": "one record and the data made from it",
    "forget_scope": "one collection of records and the data made from them",
    "forget_tenant": "all of one account's records",
    "release": "data that a legal hold had kept",
}
_TIMES = {
    "submitted_at": "Submitted",
    "fenced_at": "Access blocked",
    "erased_at": "Erased",
    "scrubbed_at": "Storage cleaned",
}
_TABLE_ACTIONS = {
    "deleted": ("Deleted", ""),
    "masked": ("Masked", "Fields were overwritten, and the rows remain. "),
    "retained": ("Retained", "Kept for the reason {}. "),
    "shared": ("Retained", "Kept because another person's data also uses them. "),
}
_METHODS = {
    "key_destroyed": ("Erased", "{}removed, and the encryption keys destroyed."),
    "overwritten": ("Erased", "{}removed, also from the system's files."),
    "deleted": ("Deleted", "{}deleted."),
    "masked": ("Masked", "{}masked or deleted. Masked rows remain, with fields overwritten."),
    "confirmed": ("Confirmed", "Removal was reported, but not checked."),
    "retained": ("Retained", "Data was kept, by a retention rule or after a reinstatement."),
    "unreached": ("Not confirmed", "It did not confirm the erasure."),
    "not_asked": ("Not searched", "It identifies people by another type of id."),
    "skipped": ("Nothing found", "Checked, and held no matching data."),
}
_SKIPPED_WITH_HOLD = "No match for the completed requests. Data under a hold may remain here."
_METHODS_BY_ACTION = {
    "deleted": ("overwritten", "deleted"),
    "masked": ("masked",),
    "retained": ("retained",),
    "shared": ("retained",),
}
_REMAINING_METHODS = frozenset({"masked", "retained", "unreached"})


@dataclass(frozen=True, slots=True)
class Action:
    location: str
    result: str
    detail: str


@dataclass(frozen=True, slots=True)
class Statement:
    headline: str
    is_qualified: bool
    """Whether the claims say that some data remains, or may remain."""
    summary: str
    references: list[tuple[str, str]]
    times: list[tuple[str, str]]
    actions: list[Action]
    limits: list[str]


def build_statement(claims: dict[str, Any], max_names: int | None = None) -> Statement:
    """Describe `claims`, which may be those of any release.

    With `max_names`, each list of tables, stores or causes names that many and counts the others.
    Every action and every kind of limit is still stated.
    """
    stores, tables = list_store_results(claims), list_table_rows(claims)
    limits = list_limits(claims, stores, max_names)
    has_remaining_data = bool(
        any(store.method in _REMAINING_METHODS for store in stores)
        or any(item.action != "deleted" for _, item in tables)
        or any(claims.get(name) for name in ("held", "cancelled", "covered_with_data"))
        or claims.get("reinstated")
    )
    is_batch = claims.get("kind") == "batch"
    qualification = ", within the limits below" if limits else ""
    if has_remaining_data:
        headline = "The data was erased, except as stated below"
    elif _has_no_matches(claims, stores) and not tables:
        headline = f"No matching data was found{qualification}"
    else:
        headline = f"The data was erased{qualification}"
    if is_batch and claims.get("held") and not claims.get("erased"):
        headline = "The data is blocked, and a legal hold delays its erasure"
    references = {
        "Case": claims.get("case"),
        "Batch" if is_batch else "Request": claims.get("id"),
        "Approved by": claims.get("approved_by"),
    }
    times = [
        (label, format_time(claims[name])) for name, label in _TIMES.items() if claims.get(name)
    ]
    if "iat" in claims:
        times.append(
            ("Certificate issued", format_time(datetime.fromtimestamp(claims["iat"], UTC)))
        )
    return Statement(
        headline,
        has_remaining_data or bool(limits),
        _summarize_batch(claims) if is_batch else _summarize_request(claims, stores),
        [(label, value) for label, value in references.items() if value],
        times,
        _list_actions(claims, stores, tables, max_names),
        limits,
    )


def _has_no_matches(claims: dict[str, Any], stores: list[StoreResult]) -> bool:
    if claims.get("kind") == "batch":
        return bool(claims.get("requests")) and claims.get("matched_nothing") == claims["requests"]
    return claims.get("reason") == "absent" and all(
        store.method in ("skipped", "unreached", "not_asked") or store.is_keyring
        for store in stores
    )


def _summarize_request(claims: dict[str, Any], stores: list[StoreResult]) -> str:
    target = _TARGETS.get(claims.get("kind", ""), "data")
    summary = f"This certificate concerns a request to erase {target}. "
    if _has_no_matches(claims, stores):
        summary += "It reports a search for the identifier given in that request. "
    return summary + (
        "It holds no name or address: the reference numbers link it to the request. "
        "It covers only the systems that it lists."
    )


def _summarize_batch(claims: dict[str, Any]) -> str:
    counts = {
        "erased": "completed",
        "held": "delayed by a legal hold",
        "cancelled": "cancelled",
    }
    parts = [f"{claims[name]:,} {text}" for name, text in counts.items() if claims.get(name)]
    summary = (
        f"This certificate concerns a batch of {format_count(claims.get('requests', 0), 'request')}"
        f" to erase data{': ' if parts else ''}{format_names(parts, None)}. "
    )
    if count := claims.get("matched_nothing"):
        summary += f"For {count:,} of them, no matching data was found. "
    if count := claims.get("replayed"):
        summary += f"{count:,} of them repeated an earlier request. "
    return summary + "It names nobody, and covers only the systems that it lists."


def _list_actions(
    claims: dict[str, Any],
    stores: list[StoreResult],
    tables: list[tuple[str, TableRows]],
    max_names: int | None,
) -> list[Action]:
    described_methods = {
        (store, method) for store, item in tables for method in _METHODS_BY_ACTION[item.action]
    }
    store_groups: defaultdict[str, list[StoreResult]] = defaultdict(list)
    for store in stores:
        is_described_by_tables = (store.name, store.method) in described_methods
        if not is_described_by_tables and (not store.is_keyring or store.method == "unreached"):
            store_groups[store.method].append(store)
    actions = [_describe_primary(claims, stores)]
    for method in sorted(store_groups, key=_get_method_order):
        group = store_groups[method]
        is_merged = method == "skipped" or (max_names is not None and len(group) > max_names // 4)
        for members in [group] if is_merged else [[store] for store in group]:
            action = _describe_stores(method, members, max_names)
            if method == "skipped" and claims.get("held"):  # No store searched for held data.
                action = replace(action, detail=_SKIPPED_WITH_HOLD)
            actions.append(action)
    insertion_index = len(actions) - ("skipped" in store_groups)
    actions[insertion_index:insertion_index] = _describe_tables(tables, max_names)
    return actions


def _get_method_order(method: str) -> int:
    return list(_METHODS).index(method) if method in _METHODS else 0


def _describe_primary(claims: dict[str, Any], stores: list[StoreResult]) -> Action:
    location, record_count = "Main database", claims.get("records", 0)
    keyring_methods = {store.method for store in stores if store.is_keyring}
    if not record_count and claims.get("replayed"):
        return Action(location, "Nothing new", "No records beyond those of the earlier requests.")
    if not record_count and claims.get("reason") != "ttl_expired":
        return Action(location, "Nothing found", "No current record was left to remove.")
    records = format_count(record_count, "record") if record_count else "Expired records"
    if claims.get("held"):
        return Action(location, "Blocked", f"{records} blocked, and removed unless under a hold.")
    if "key_destroyed" in keyring_methods and "unreached" not in keyring_methods:
        return Action(location, "Erased", f"{records} removed, and the encryption keys destroyed.")
    return Action(location, "Erased", f"{records} removed.")


def _describe_stores(method: str, stores: list[StoreResult], max_names: int | None) -> Action:
    result, template = _METHODS.get(method, (method, ""))
    entry_count = sum(store.entry_count for store in stores)
    entries = format_count(entry_count, "entry", "entries") if entry_count else "Entries"
    location = format_names([store.label for store in stores], max_names)
    return Action(location, result, template.format(f"{entries} "))


def _describe_tables(tables: list[tuple[str, TableRows]], max_names: int | None) -> list[Action]:
    """Return an Action for each store, action and reason, or for each action if those are many."""
    keys = {(store, item.action, item.reason) for store, item in tables}
    is_merged = max_names is not None and len(keys) > max_names // 2
    groups: defaultdict[tuple[str, int, str], list[tuple[str, TableRows]]] = defaultdict(list)
    for store, item in tables:
        order = list(_TABLE_ACTIONS).index(item.action)
        groups[("", order, "") if is_merged else (store, order, item.reason or "")].append(
            (store, item)
        )
    return [_describe_table_group(groups[key], max_names) for key in sorted(groups)]


def _describe_table_group(group: list[tuple[str, TableRows]], max_names: int | None) -> Action:
    stores = sorted({store for store, _ in group})
    reasons = sorted({item.reason or "not stated" for _, item in group})
    result, explanation = _TABLE_ACTIONS[group[0][1].action]
    names = [
        f"{store + '.' if len(stores) > 1 else ''}{item.table}"
        + (f"\N{NO-BREAK SPACE}({item.rows:,})" if len(group) > 1 else "")
        for store, item in group
    ]
    rows = format_count(sum(item.rows for _, item in group), "row")
    location = f"{len(names):,} tables:" if len(names) > 1 else "the table"
    return Action(
        format_names(stores, max_names),
        result,
        explanation.format(format_names(reasons, max_names))
        + f"{rows} in {location} {format_names(names, max_names)}.",
    )
