"""Tokens for the HTTP service, and the sign-in links and sessions of its dashboard.

Only a hash of each secret is stored. The secret itself carries its tenant's name, so the registry
stores only the tenant's digest.
"""

import base64
import hashlib
import secrets
from typing import Literal

from efface_registry.db.pool import Database
from efface_registry.digests import Digest
from efface_registry.errors import InvalidInput
from efface_registry.models import ROLES, Grant, Role, Token

type TokenKind = Literal["token", "link", "session"]

LINK_SECONDS = 15 * 60
SESSION_SECONDS = 12 * 3600

_PREFIX = "efface1_"
_RANDOM_BYTES = 32
_ID_PREFIXES = {"token": "tok", "link": "console", "session": "session"}


def issue_token(
    database: Database,
    kind: TokenKind,
    tenant: tuple[str, Digest],
    role: Role,
    ttl_seconds: float | None,
    *,
    name: str | None = None,
    parent: str | None = None,
) -> Token:
    """Create a secret of `kind` for `tenant`, which is a (name, digest) pair."""
    if role not in ROLES:
        raise InvalidInput(f"role must be one of {', '.join(ROLES)}")
    token_id, secret = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(6)}", _generate_secret(tenant[0])
    [(created_at, expires_at)] = database.call_function(
        "add_token",
        token_id,
        _hash_secret(secret),
        kind,
        tenant[1],
        role,
        name,
        parent,
        ttl_seconds,
    )
    return Token(token_id, role, name, created_at, expires_at, token=secret)


def authenticate(database: Database, secret: str, kind: TokenKind) -> Grant | None:
    """Return the grant of `secret`, or None. It is not cached, so revocation is immediate."""
    for actor, role in database.call_function("authenticate_token", _hash_secret(secret), kind):
        return Grant(actor, role, _extract_tenant(secret))
    return None


def redeem_link(database: Database, link: str) -> str | None:
    """Consume the sign-in `link`, and return its session's secret, or None if it is invalid."""
    if grant := authenticate(database, link, "link"):
        session = _generate_secret(grant.tenant)
        if database.call_function(
            "redeem_link", _hash_secret(link), _hash_secret(session), SESSION_SECONDS
        ):
            return session
    return None


def end_session(database: Database, secret: str) -> None:
    database.fetch_rows(
        "DELETE FROM efface.tokens WHERE hash = %s AND kind = 'session'", _hash_secret(secret)
    )


def list_tokens(database: Database, tenant: Digest) -> list[Token]:
    rows = database.fetch_rows(
        """
        SELECT id, role, name, created_at, expires_at, revoked_at FROM efface.tokens
        WHERE tenant = %s AND kind = 'token' ORDER BY created_at
        """,
        tenant,
    )
    return [Token(*row) for row in rows]


def _generate_secret(tenant: str) -> str:
    body = secrets.token_bytes(_RANDOM_BYTES) + tenant.encode()
    return _PREFIX + base64.urlsafe_b64encode(body).decode().rstrip("=")


def _extract_tenant(secret: str) -> str:
    return base64.urlsafe_b64decode(f"{secret.removeprefix(_PREFIX)}==")[_RANDOM_BYTES:].decode()


def _hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def revoke_token(database: Database, tenant: Digest, token_id: str, actor: str | None) -> int:
    """Revoke a token and its sessions, and return the ledger position of the revocation."""
    position: int | None = database.call_function_value("revoke_token", tenant, token_id, actor)
    if position is None:
        raise InvalidInput("This tenant has no token with that id: see `efface token list`")
    return position
