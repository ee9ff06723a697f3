"""Example responses for the OpenAPI schema, which the client's dataclasses cannot declare."""

from typing import Any

_TIMESTAMP = "2027-02-01T09:30:00Z"
_TOKEN = "tok_5d0a4a579d0b"
_DIET = {"key": "diet", "value": "Allergic to peanuts"}
_RECORD = {"scope": "user:ana@example.com", **_DIET, "subjects": ["ana@example.com"]} | {
    "written_at": _TIMESTAMP,
    "expires_at": None,
    "replica": False,
}
_HOLD = {"position": 40, "reason": "LIT-2027-014", "placed_at": _TIMESTAMP, "actor": _TOKEN}
_METHODS = {
    "embedding_cache": "overwritten",
    "inverted_index": "overwritten",
    "keyring": "key_destroyed",
    "scope_replica": None,
}

EXPORT = {
    "subject": "ana@example.com",
    "exported_at": _TIMESTAMP,
    "aliases": ["customer-1042"],
    "records": [_RECORD | {"vector": None, "state": "live", "derived": False, "shared": False}],
    "references": [],
    "entries": [{"store": "shop", "table": "customer", "shared": False, "data": {"id": 1042}}],
    "incomplete_stores": [{"store": "crm", "reason": "its connector cannot export"}],
    "complete": False,
}

RESPONSE_EXAMPLES: dict[str, dict[str, Any]] = {
    "Record": _RECORD | {"generation": 5012},
    "Hit": _DIET | {"scope": "user:ana@example.com", "score": 0.033, "generation": 5012},
    "Hold": _HOLD | {"records": None},
    "PlacedHold": _HOLD | {"records": 3, "warning": None},
    "Clock": {"received": "2027-01-31", "law": "gdpr", "extended": False, "due": "2027-02-28"}
    | {"extended_late": False},
    "Preview": {"records": 3, "derived": 1, "replicas": 0, "shared": 1, "held": 0}
    | {"forgotten": False, "on_hold": False, "connected": {}},
    "KeyringStatus": {
        "instances": [{"name": "keyring", "verified": True}],
        "backups": [_TIMESTAMP],
        "has_second_copy": True,
    },
    "Receipt": {
        "id": "324b6794-d984-40f0-a049-f2d2a337aae3",
        "position": 41,
        "status": "scrubbed",
        "reason": "live",
        "records": 3,
        "held": 0,
        "replayed": False,
        "cascaded": ["embedding_cache", "inverted_index"],
        "skipped": ["scope_replica"],
        "pending": [],
        "residue": [],
        "stalled": False,
        "entries": 0,
        "matched_nothing": False,
        "not_scrubbed": {},
        "kind": "forget_subject",
        "case": "DSR-2041",
        "actor": _TOKEN,
        "hash": "9f2c41d7" * 8,
        "fenced_at": _TIMESTAMP,
        "erased_at": _TIMESTAMP,
        "scrubbed_at": _TIMESTAMP,
        "stores": [
            {"store": name, "instance": name, "outcome": "purged" if method else "skipped"}
            | {"removed": 3 if method else 0, "at": _TIMESTAMP, "scrubs": True, "error": None}
            | {"is_connected": False, "method": method}
            for name, method in _METHODS.items()
        ],
    },
}
