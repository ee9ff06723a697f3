"""Certificates of erasure: Ed25519 compact JWS, which verify offline and hold no personal data."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

import jwt
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from efface_registry.errors import (
    BatchIncomplete,
    CascadeIncomplete,
    CertificateAltered,
    EffaceError,
    InvalidInput,
)
from efface_registry.models import WAITING_STATUSES, BatchSummary, Receipt, RowOutcome, TableRows

FORMAT = 1
_ALGORITHM = "EdDSA"
_REQUEST_FIELDS = (
    *("id", "kind", "case", "position", "hash", "status", "not_scrubbed"),
    *("reason", "records", "entries", "matched_nothing"),
    *("fenced_at", "erased_at", "scrubbed_at", "residue"),
)
_BATCH_FIELDS = (
    *("id", "case", "status", "not_scrubbed", "covered_with_data", "submitted_at"),
    *("requests", "erased", "scrubbed", "held"),
    *("records", "matched_nothing", "replayed", "reinstated", "duplicates", "left_out", "errors"),
    "tables",
    *("cancelled", "approved_by"),
)
_MAX_LISTED_ROWS = 10_000


class _Batch(Protocol):
    """The members of `efface.Batch` that a certificate reads."""

    @property
    def id(self) -> str: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Receipt]: ...
    def outcomes(self) -> Iterator[RowOutcome]: ...
    def summary(self) -> BatchSummary: ...


def is_finished(receipt: Receipt) -> bool:
    """Return whether `receipt` is scrubbed, or erased with residue that needs an operator."""
    return receipt.status == "scrubbed" or (receipt.status == "erased" and receipt.stalled)


def build_request_claims(receipt: Receipt) -> dict[str, Any]:
    """Return the claims for `receipt`. Raise CascadeIncomplete if it is not finished."""
    if not is_finished(receipt):
        raise _build_unfinished_error(receipt)
    fields = msgspec.to_builtins(receipt)
    for store in fields["stores"]:
        del store["error"], store["is_connected"]
    unscrubbed = sorted({store.instance for store in receipt.stores if not store.scrubs})
    claims = {name: fields[name] for name in _REQUEST_FIELDS}
    return claims | {"stores_not_scrubbed": unscrubbed, "stores": fields["stores"]}


def build_batch_claims(batch: _Batch) -> dict[str, Any]:
    """Return the claims for `batch`. Above `_MAX_LISTED_ROWS`, only `rows_sha256` covers its rows.

    Raises InvalidInput if the batch was refused, and CascadeIncomplete if a request is unfinished.
    """
    if not batch:
        raise InvalidInput(f"Job {batch.id} was refused, so it erased nothing")
    if (summary := batch.summary()).status in WAITING_STATUSES or summary.cancelled == len(batch):
        raise BatchIncomplete(summary)
    rows, rows_digest = [], hashlib.sha256()
    stores: defaultdict[str, Counter[str]] = defaultdict(Counter)
    methods: defaultdict[str, set[str]] = defaultdict(set)
    residue: set[str] = set()
    unscrubbed: set[str] = set()
    # The receipts come first: reading them fences whatever is still queued.
    fenced_outcomes = (outcome for outcome in batch.outcomes() if outcome.request)
    for receipt, outcome in zip(iter(batch), fenced_outcomes, strict=True):
        if not is_finished(receipt) and receipt.status != "held":
            raise _build_unfinished_error(receipt)
        rows_digest.update(f"{outcome.row},{receipt.id},{receipt.status}\n".encode())
        residue.update(receipt.residue)
        for store in receipt.stores:
            stores[store.instance][store.outcome] += 1
            if store.method:
                methods[store.instance].add(store.method)
            if not store.scrubs:
                unscrubbed.add(store.instance)
        if len(batch) <= _MAX_LISTED_ROWS:
            flags = {name: True for name in ("reinstated", "has_data") if getattr(outcome, name)}
            rows.append({"row": outcome.row, "id": receipt.id, "status": receipt.status} | flags)
    fields = msgspec.to_builtins(batch.summary())
    claims = {"kind": "batch"} | {name: fields[name] for name in _BATCH_FIELDS}
    claims["erased"] += claims["scrubbed"]  # A scrubbed request is also erased.
    claims |= {"stores": stores, "stores_not_scrubbed": sorted(unscrubbed)}
    claims["methods"] = {instance: sorted(names) for instance, names in methods.items()}
    claims |= {"residue": sorted(residue), "rows_sha256": rows_digest.hexdigest()}
    return claims | {"rows": rows} if rows else claims


def list_methods(claims: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the (instance, method) pairs in the `claims` of a request or a batch."""
    if claims.get("kind") == "batch":
        methods = claims.get("methods", {})  # Absent from the certificates of earlier releases.
        return [(instance, method) for instance, names in methods.items() for method in names]
    acks = claims.get("stores", [])
    return [(ack["instance"], ack["method"]) for ack in acks if ack.get("method")]


def list_table_rows(claims: dict[str, Any]) -> list[tuple[str, TableRows]]:
    """Return each SQL store's rows by table and action in the `claims` of a request or a batch."""
    if claims.get("kind") == "batch":
        stores = claims.get("tables", {}).items()
    else:
        stores = [(ack["instance"], ack.get("tables", ())) for ack in claims.get("stores", [])]
    return [
        (store, msgspec.convert(item, TableRows)) for store, tables in stores for item in tables
    ]


def _build_unfinished_error(receipt: Receipt) -> CascadeIncomplete:
    return CascadeIncomplete(
        f"Request {receipt.id} is {receipt.status}. It gets a certificate when it is finished",
        receipt,
    )


def sign_claims(claims: dict[str, Any], private_pem: bytes) -> str:
    """Return `claims` as a compact JWS, signed with the Ed25519 key `private_pem`."""
    key_id = hashlib.sha256(get_public_pem(private_pem).encode()).hexdigest()[:16]
    payload = {"iss": "efface", "format": FORMAT, "iat": int(time.time())} | claims
    return jwt.encode(
        payload, jwt.Key.load(private_pem, _ALGORITHM), _ALGORITHM, headers={"kid": key_id}
    )


def get_public_pem(private_pem: bytes) -> str:
    public_key = serialization.load_pem_private_key(private_pem, password=None).public_key()
    encoding, key_format = (
        serialization.Encoding.PEM,
        serialization.PublicFormat.SubjectPublicKeyInfo,
    )
    return public_key.public_bytes(encoding, key_format).decode()


def verify(certificate: str | bytes, public_key: str) -> dict[str, Any]:
    """Return the claims of `certificate`, after checking its signature with `public_key` (PEM).

    `certificate` is a JWS, or the bytes of a JWS or PDF file. Raises InvalidInput if `public_key`
    is not an Ed25519 public key or a PDF exceeds 8 MiB, CertificateAltered if a PDF was changed
    after it was issued, and EffaceError if it is malformed or was signed with another key.
    """
    try:
        key = serialization.load_pem_public_key(public_key.encode())
    except ValueError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InvalidInput("key is not an Ed25519 public key in PEM: see `efface public-key`")
    if isinstance(certificate, str):
        return _verify_jws(certificate, key)
    if b"%PDF-" not in certificate[:1024]:
        return _verify_jws(decode_text(certificate), key)
    from efface import signed_pdf

    claims = _verify_jws(signed_pdf.extract_certificate(certificate), key)
    if not signed_pdf.is_unaltered(certificate, key):
        raise CertificateAltered(claims)
    return claims


def decode_text(data: bytes) -> str:
    """Decode a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _verify_jws(certificate: str, key: Ed25519PublicKey) -> dict[str, Any]:
    verification_key = jwt.Key.load(key, _ALGORITHM)
    unwrapped = "".join(certificate.split())  # Mail wraps long lines.
    try:
        return jwt.decode(
            unwrapped,
            verification_key,
            [_ALGORITHM],
            issuer="efface",
            options={"verify_iat": False},
        )
    except jwt.InvalidTokenError:
        raise EffaceError("The certificate is damaged, or was not signed with this key") from None
