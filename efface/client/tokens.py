"""Access to the HTTP service and its dashboard, for one tenant."""

from datetime import timedelta

from efface.client.session import ClientBase
from efface_registry.identifiers import check_code
from efface_registry.models import Role, Token
from efface_registry.repositories import tokens
from efface_registry.values import to_ttl_seconds


class TokenOperations(ClientBase):
    def create_token(
        self, role: Role, *, name: str | None = None, ttl: float | timedelta | None = None
    ) -> Token:
        """Create a bearer token with `role`, and return it. Only this result has its secret.

        `name` is a code for its purpose, such as `billing-api`. `ttl` is its lifetime, in seconds
        or as a timedelta, or None for no expiry.
        """
        self._require_known_tenant()
        return tokens.issue_token(
            self._database,
            "token",
            (self.tenant, self._digests.tenant),
            role,
            to_ttl_seconds(ttl),
            name=None if name is None else check_code(name, "name"),
        )

    def tokens(self) -> list[Token]:
        """Return this tenant's tokens, oldest first, with revoked ones, which the ledger names."""
        return tokens.list_tokens(self._database, self._digests.tenant)

    def revoke_token(self, id: str) -> None:
        """Revoke the token `id` immediately, and the dashboard sessions opened with it.

        Raises InvalidInput if this tenant has no such token.
        """
        position = tokens.revoke_token(
            self._database, self._digests.tenant, check_code(id, "id"), self.actor
        )
        self.session.try_write_journal(position)

    def sign_in_link(self, url: str, role: Role = "admin") -> str:
        """Return a link that signs one browser in to the dashboard at `url`, with `role`.

        It expires after 15 minutes. Its secret is in the URL fragment, which a browser sends to no
        server, proxy or log.
        """
        self._require_known_tenant()
        tenant = self.tenant, self._digests.tenant
        link = tokens.issue_token(self._database, "link", tenant, role, tokens.LINK_SECONDS)
        return f"{url.rstrip('/')}/sign-in#{link.token}"
