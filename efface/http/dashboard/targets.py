"""The target of a look-up, which its follow-up forms carry encrypted.

No page echoes an id, and an action applies to exactly the target that was previewed.
"""

import base64
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from starlette.datastructures import FormData

from efface.http.dashboard.forms import get_form_text
from efface.http.state import Caller
from efface_registry.errors import InvalidInput
from efface_registry.id_types import FORM_TYPES

_TTL_SECONDS = 3600


@dataclass(frozen=True, repr=False)
class LookupTarget:
    subject: str | None
    scope: str | None
    key: str | None
    id_type: str | None
    terms: list[str] = field(default_factory=list)

    @property
    def selector(self) -> dict[str, Any]:
        """The keyword arguments of `preview`, `lookup`, `reinstate` and `submit_forget`."""
        return {name: getattr(self, name) for name in ("subject", "scope", "key", "id_type")}

    def require_subject(self) -> str:
        if self.subject is None:
            raise InvalidInput("This action needs a person, not a scope or a key")
        return self.subject


def parse_target(form: FormData) -> LookupTarget:
    subject, scope, key, id_type = (
        get_form_text(form, name) or None for name in ("subject", "scope", "key", "id_type")
    )
    terms = [term.strip() for term in get_form_text(form, "terms").split(",") if term.strip()]
    return LookupTarget(subject, scope, key, id_type, terms)


def encrypt_target(caller: Caller, target: LookupTarget) -> str:
    return _create_cipher(caller).encrypt(msgspec.json.encode(target)).decode()


def read_target(caller: Caller, form: FormData) -> LookupTarget:
    """Decrypt the form's `target`. Raises InvalidInput if it is expired or another session's."""
    try:
        content = _create_cipher(caller).decrypt(get_form_text(form, "target"), _TTL_SECONDS)
    except InvalidToken, ValueError:
        raise InvalidInput("This look-up has expired. Look it up again") from None
    return msgspec.json.decode(content, type=LookupTarget)


def _create_cipher(caller: Caller) -> Fernet:
    parts = caller.tenant, caller.grant.actor, caller.session_secret or ""
    key = "".join(caller.service.sign(f"target key {half}", *parts) for half in (1, 2))
    return Fernet(base64.urlsafe_b64encode(bytes.fromhex(key)))


def list_id_types(caller: Caller) -> list[str]:
    """Return the id types that a user must choose, since neither form nor setting implies them."""
    id_types = caller.client._resolver.get_id_types()
    implied = {*FORM_TYPES, id_types.subject_id_type}
    return [name for name in id_types.list_names() if name not in implied]
