"""Every limit in a certificate's claims, in plain language."""

import re
from textwrap import shorten
from typing import Any

from efface.documents.stores import StoreResult
from efface.documents.wording import format_count, format_date, format_names

_MAX_CAUSE_CHARACTERS = 200
_RETENTION_END = re.compile(r"its retention ends on (\d{4}-\d\d-\d\d)")
_BATCH_LIMITS = {
    "held": (
        "request",
        "A legal hold applies to {}. The held data is kept until the hold is released.",
    ),
    "cancelled": ("request", "Nothing was erased for {} that had been cancelled."),
    "reinstated": (
        "request",
        "For {}, storing data was allowed again after an earlier erasure. Newer data remains.",
    ),
    "covered_with_data": (
        "request",
        "For {}, new data was stored after an earlier erasure. This batch did not erase it.",
    ),
    "errors": ("line", "Nothing was erased for {} of the request file that could not be read."),
    "left_out": ("line", "Nothing was erased for {} of the request file that had been left out."),
}
_METHOD_LIMITS = {
    "confirmed": "Removal from {} was reported by its operator. It was not checked independently.",
    "not_asked": "No search was made in {}, where people have another type of id than was given.",
    "unreached": "No confirmation came from part or all of {}, so data may remain there.",
}
_DATED_LIMITS = {
    "keyring_backup_at": (
        "A backup of the encryption keys, made on {}, still exists. Until it is replaced, it "
        "could be used to read the erased records in the database's files and backups."
    ),
    "plaintext_backups_before": (
        "Database backups and logs from before {} are not encrypted. Any that still exist may "
        "hold this data."
    ),
    "unknown_keys_until": (
        "The database was restarted or restored. If that undid any changes, their encryption keys "
        "are kept until {}, and backups of those changes stay readable until then."
    ),
    "mentions_scanned_at": (
        "Other records were searched for mentions on {}, before the erasure started. Mentions "
        "that were written after that search were not erased."
    ),
}


def list_limits(
    claims: dict[str, Any], stores: list[StoreResult], max_names: int | None
) -> list[str]:
    """Return a sentence for each limit. `max_names` is as for `build_statement`."""
    limits = [
        template.format(format_count(claims[name], noun))
        for name, (noun, template) in _BATCH_LIMITS.items()
        if claims.get(name)
    ]
    unscrubbed_names = claims.get("stores_not_scrubbed", ())
    unscrubbed_stores = {
        store.label: None
        for store in stores
        if store.method == "deleted"
        or (store.method in ("masked", "retained") and store.name in unscrubbed_names)
    }
    if unscrubbed_stores:
        limits.append(
            f"The files and backups of {format_names(list(unscrubbed_stores), max_names)} were "
            "not cleaned, or not completely. Traces of deleted or masked data may remain in them."
        )
    skipped_stores = [
        store.label
        for store in stores
        if store.method == "skipped" and store.name in unscrubbed_names
    ]
    if skipped_stores:
        limits.append(
            f"Only the current data of {format_names(skipped_stores, max_names)} was checked, "
            "not older files or backups."
        )
    for method, template in _METHOD_LIMITS.items():
        if labels := [store.label for store in stores if store.method == method]:
            limits.append(template.format(format_names(labels, max_names)))
    limits += _describe_residue(claims.get("residue", []), max_names)
    return limits + [
        template.format(format_date(claims[name]))
        for name, template in _DATED_LIMITS.items()
        if claims.get(name)
    ]


def _describe_residue(lines: list[str], max_names: int | None) -> list[str]:
    """State each line's store and cause, without the remedy that it has for an operator."""
    max_lines = len(lines) if max_names is None else max_names // 4
    sentences = []
    for line in lines[:max_lines]:
        store, _, description = line.partition(": ")
        cause = re.sub(r"\bWAL\b", "transaction log", description.split(". ")[0])
        cause = shorten(cause, _MAX_CAUSE_CHARACTERS, placeholder=" …")
        sentence = f"A copy of data from {store} may remain ({cause})."
        if match := _RETENTION_END.search(description):
            sentence += f" That copy is due to expire on {format_date(match[1])}."
        sentences.append(sentence)
    if other_lines := lines[max_lines:]:
        stores = sorted({line.partition(": ")[0] for line in other_lines})
        sentences.append(
            f"Copies of data from {format_names(stores, max_names)} may remain. The signed "
            f"statement gives the details ({format_count(len(other_lines), 'finding')})."
        )
    return sentences
