"""Display formats for numbers, times and registry terms. Times are UTC."""

from collections.abc import Mapping
from datetime import UTC, date, datetime

from efface_registry.models import Count

KINDS = {
    "forget_subject": "Person",
    "forget_key": "Key",
    "forget_scope": "Scope",
    "forget_tenant": "Tenant",
    "release": "Hold released",
}
REASONS = {"live": "Live records", "ttl_expired": "Only expired", "absent": "Nothing"}
SOURCES = {"file": "File", "list": "List", "job": "Job", "transaction": "Transaction"}
STATUSES = {
    "awaiting_approval": "Nothing is touched until someone else approves it",
    "scheduled": "Nothing is touched until its delay ends",
    "queued": "Accepted, and still readable",
    "cancelled": "Stopped before it was fenced",
    "fenced": "Hidden in Efface. A connected store still has it until that store purges it",
    "erased": "Purged by every store. Bytes may remain in their files",
    "scrubbed": "No plaintext, and no key to decrypt it, is left in any file that Efface manages",
    "held": "Hidden in Efface, but a legal hold keeps some of it",
}
METHODS = {
    "deleted": "its entries were deleted, but its files may keep their bytes",
    "masked": "its rows were masked, and are still there",
    "confirmed": "the removal was confirmed, but Efface did not read it back",
    "retained": "its entries are still there: a plan retains them, or the person was reinstated",
}
STORE_METHODS = {
    "overwritten": "Deletes entries, and removes their bytes from its files",
    "deleted": "Deletes entries. Its files and backups may keep their bytes",
    "masked": "Masks or deletes rows, as its plan says. Masked rows remain",
}
BUILT_IN_STORES = {
    "primary": ("Postgres", "Holds only ciphertext. The scrub destroys its keys"),
    "embedding_cache": ("FAISS", "Purges vectors, then rewrites its files"),
    "inverted_index": ("Whoosh", "Purges words, then rewrites its files"),
    "scope_replica": ("Postgres", "Holds only ciphertext. The scrub destroys its keys"),
    "keyring": ("Keyring", "Destroys each erased record's key"),
}
"""The type and the scrub method, by store."""
WAITING_REASONS = {
    "awaiting_approval": "Approval",
    "scheduled": "Its delay",
    "queued": "Its turn",
    "held": "A legal hold",
}

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 0.001))


def format_number(value: int) -> str:
    return f"{value:,}"


def format_count(value: int, noun: str, plural: str | None = None) -> str:
    return f"{value:,} {noun if value == 1 else plural or noun + 's'}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    unit, size = next((candidate for candidate in _UNITS if seconds >= candidate[1]), _UNITS[-1])
    amount = max(seconds, 0) / size
    return f"{round(amount, 1 if amount < 10 else 0):g} {unit}"


def format_age(timestamp: datetime | None) -> str:
    if timestamp is None:
        return "never"
    seconds = (datetime.now(UTC) - timestamp).total_seconds()
    unit, size = next((candidate for candidate in _UNITS if seconds >= candidate[1]), _UNITS[-1])
    return "just now" if seconds < 2 else f"{seconds // size:.0f} {unit} ago"


def format_date(value: date) -> str:
    return f"{value.day} {value:%b %Y}"


def format_timestamp(value: datetime) -> str:
    value = value.astimezone(UTC)
    return f"{format_date(value)}, {value:%H:%M:%S} UTC"


def get_days_left(due: date) -> int:
    return (due - datetime.now(UTC).date()).days


def get_seconds_until(timestamp: datetime | None) -> float:
    return max(0, (timestamp - datetime.now(UTC)).total_seconds()) if timestamp else 0


def format_actor(actor: str | None, token_names: Mapping[str, str]) -> str:
    if actor is None:
        return "An application"
    if actor.startswith("console_"):
        return "Someone with a sign-in link"
    return token_names.get(actor, "A queued job" if actor == "job" else actor)


def format_erase_label(
    record_count: int, held_count: int, connected: Mapping[str, Count], has_hold: bool
) -> str:
    """Return a confirm button's text. `record_count` excludes the `held_count` that holds keep."""
    entry_counts = [count.entries for count in connected.values()]
    parts = [format_count(record_count, "record")] if record_count else []
    # A hold also defers its person's connected entries, which the preview does not count apart.
    if None in entry_counts or (has_hold and any(entry_counts)):
        parts.append("connected entries that no hold keeps" if has_hold else "connected entries")
    elif entry_count := sum(filter(None, entry_counts)):
        parts.append(format_count(entry_count, "connected entry", "connected entries"))
    if parts:
        return f"Erase {' and '.join(parts)}"
    return f"Hide {format_count(held_count, 'held record')}" if held_count else "Forget anyway"
