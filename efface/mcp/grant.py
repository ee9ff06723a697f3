"""An agent's permissions. A denial depends only on the grant, never on stored data."""

from collections.abc import Iterable

from efface_registry.errors import EffaceError, InvalidInput
from efface_registry.identifiers import normalise_scope, normalise_subject


class NotAllowed(EffaceError):
    """The server's grant does not permit the operation."""


class Grant:
    def __init__(
        self,
        scopes: Iterable[str] = (),
        read_scopes: Iterable[str] = (),
        *,
        forget_scopes: bool = False,
        forget_subjects: Iterable[str] = (),
        forget_anyone: bool = False,
    ) -> None:
        self.writable = {normalise_scope(value, "--scope") for value in scopes}
        read_only = {normalise_scope(value, "--read-scope") for value in read_scopes}
        self.readable = self.writable | read_only
        self.forget_scopes = forget_scopes
        self.subjects = {normalise_subject(value, "--may-forget") for value in forget_subjects}
        self.forget_anyone = forget_anyone
        if not self.readable:
            raise InvalidInput("Name the scopes that the agent may use: --scope or --read-scope")
        if self.writable & read_only:
            raise InvalidInput("A scope is named by both --scope and --read-scope")
        if any(scope.endswith(":*") for scope in self.readable):
            raise InvalidInput("Scopes are named one by one: * is not a pattern here")
        if forget_scopes and not self.writable:
            raise InvalidInput("--may-forget-scopes needs a --scope")

    def require_readable(self, scope: str, field: str = "scope") -> str:
        if (scope := normalise_scope(scope, field)) not in self.readable:
            raise NotAllowed(f"{field} is not one of the scopes that this server may read")
        return scope

    def require_writable(self, scope: str) -> str:
        if (scope := normalise_scope(scope)) not in self.writable:
            raise NotAllowed("scope is not one of the scopes that this server may change")
        return scope

    def require_erasable_scope(self, scope: str) -> str:
        if not self.forget_scopes:
            raise NotAllowed("This server may not forget a whole scope: name a key")
        return self.require_writable(scope)

    def require_erasable_subject(self, subject: str) -> str:
        subject = normalise_subject(subject)
        if not self.forget_anyone and subject not in self.subjects:
            raise NotAllowed("subject is not a person whom this server may forget")
        return subject
