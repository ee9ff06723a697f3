"""The tools. Their docstrings and the descriptions of their fields are what the agent reads."""

import asyncio
from collections.abc import Awaitable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from efface.client.asynchronous import AsyncClient
from efface.client.filters import FILTER_DESCRIPTION
from efface.client.searching import MAX_SCOPES
from efface.client.writes import UNSET
from efface.mcp.grant import Grant
from efface_registry.errors import CascadeIncomplete, InvalidInput
from efface_registry.models import Receipt
from efface_registry.repositories import erasures

MAX_HITS = 100
WAIT_SECONDS = 20.0
"""Less than MCP clients commonly wait for a tool."""


class Arguments(BaseModel):
    # A dropped `subject`, meant as `subjects`, would store a record that no forget reaches.
    model_config = ConfigDict(extra="forbid", strict=True)


class ScopeArguments(Arguments):
    scope: str = Field(description="One of this server's scopes.")


class KeyArguments(ScopeArguments):
    key: str = Field(description="The record's name within its scope.")


class Source(KeyArguments):
    generation: int | None = Field(None, description="The one that you read; else the latest.")


class Write(KeyArguments):
    value: Any = Field(description="Text, or any JSON value.")
    subjects: list[str] | None = Field(
        None, description="Ids of the people it is about, so that forgetting them erases it too."
    )
    sources: list[Source] | None = Field(
        None, description="Records that it was made from, so that forgetting them erases it too."
    )
    ttl: float | None = Field(None, description="Seconds until it expires; else the scope's.")
    expect: int | None = Field(
        None, description="To edit a record, its generation. Subjects, sources and expiry are kept."
    )


class Search(Arguments):
    scope: str | Annotated[list[str], Field(min_length=1, max_length=MAX_SCOPES)] = Field(
        description="One of this server's scopes, or a list of them to rank as one."
    )
    query: str
    mode: Literal["hybrid", "keyword", "vector"] = "hybrid"
    limit: Annotated[int, Field(ge=1, le=MAX_HITS)] = 10
    filter: dict[str, Any] | None = Field(None, description=FILTER_DESCRIPTION)


class Target(Arguments):
    scope: str | None = None
    key: str | None = None
    subject: str | None = Field(None, description="A person's id, instead of scope and key.")


class SubjectArguments(Arguments):
    subject: str = Field(description="The person's id.")


class Written(BaseModel):
    generation: int


class ReadResult(BaseModel):
    value: Any
    generation: int
    subjects: list[str]
    expires_at: datetime | None


class Hit(BaseModel):
    scope: str
    key: str
    value: Any
    score: float
    generation: int


class Hits(BaseModel):
    hits: list[Hit]


class PreviewResult(BaseModel):
    records: int = Field(description="How many would go, derived records and replicas included.")
    derived: int
    replicas: int
    connected: int | None = Field(
        default=None,
        description="Entries in the application's own stores. Null if they were not counted.",
    )
    counted: Literal["in this server's scopes", "everywhere"]


class Outcome(BaseModel):
    request: str = Field(description="The id under which an operator finds the receipt.")
    status: Literal["fenced", "erased"] = Field(
        description="fenced: gone from this memory permanently, but other stores may still have it."
    )


class Tools:
    def __init__(self, client: AsyncClient, grant: Grant, ticket: int | None = None) -> None:
        self._client = client
        self._grant = grant
        self._ticket = ticket

    async def write(self, arguments: Write) -> Written:
        """Remember a value, replacing what the key holds. Name everyone whom it is about in
        `subjects`, and every record that it derives from in `sources`. If you give neither, it
        keeps those of the record that it replaces."""
        scope = self._grant.require_writable(arguments.scope)
        sources: list[Any] = []
        for source in arguments.sources or ():
            address = self._grant.require_readable(source.scope, "a scope in sources"), source.key
            sources.append(address if source.generation is None else (*address, source.generation))
        generation = await self._client.write(
            *(scope, arguments.key, arguments.value),
            subjects=arguments.subjects,
            sources=None if arguments.sources is None else sources,
            ttl=UNSET if arguments.ttl is None else arguments.ttl,
            expect=arguments.expect,
            ticket=self._ticket,
        )
        return Written(generation=generation)

    async def read(self, arguments: KeyArguments) -> ReadResult:
        """Read one record. After MemoryExpired the key may be written again. MemoryForgotten is
        final: do not retry, and do not store the same facts under another key."""
        record = await self._client.read(
            self._grant.require_readable(arguments.scope), arguments.key
        )
        return ReadResult.model_validate(record, from_attributes=True)

    async def search(self, arguments: Search) -> Hits:
        """Find the records of one or more scopes that best match a query, by meaning and by
        keyword."""
        requested = [arguments.scope] if isinstance(arguments.scope, str) else arguments.scope
        scopes = [self._grant.require_readable(scope) for scope in requested]
        await self._client.sync(WAIT_SECONDS, scopes=scopes)
        hits = await self._client.search(
            scopes,
            arguments.query,
            mode=arguments.mode,
            limit=arguments.limit,
            filter=arguments.filter,
        )
        return Hits.model_validate({"hits": hits}, from_attributes=True)

    async def preview(self, arguments: Target) -> PreviewResult:
        """Count what a forget would erase, and change nothing. For a key or a scope, copies and
        derived records outside this server's scopes would go too, but are not counted."""
        if arguments.subject is not None and arguments.scope is None and arguments.key is None:
            preview = await self._client.preview(
                subject=self._grant.require_erasable_subject(arguments.subject)
            )
            counts = {name: getattr(preview, name) for name in ("records", "derived", "replicas")}
            entries = [count.entries for count in preview.connected.values()]
            connected = None if None in entries else sum(filter(None, entries))
            return PreviewResult(**counts, connected=connected, counted="everywhere")
        if arguments.subject is not None or arguments.scope is None:
            raise InvalidInput("Name either a subject, or a scope with or without a key")
        require_permission = (
            self._grant.require_erasable_scope
            if arguments.key is None
            else self._grant.require_writable
        )
        return await asyncio.to_thread(
            self._preview_within_grant, require_permission(arguments.scope), arguments.key
        )

    def _preview_within_grant(self, scope: str, key: str | None) -> PreviewResult:
        client = self._client.blocking
        records, derived, replicas = erasures.preview_in_scopes(
            client.session.database,
            client._resolve_target(None, scope, key).digest,
            client._get_scope_numbers(self._grant.readable),
        )
        return PreviewResult(
            records=records, derived=derived, replicas=replicas, counted="in this server's scopes"
        )

    async def forget(self, arguments: KeyArguments) -> Outcome:
        """Erase a record permanently, with its copies and all that was derived from it, wherever
        they are. The key can never be written again. To correct a record, use write instead."""
        scope = self._grant.require_writable(arguments.scope)
        return await _wait_for_outcome(
            self._client.forget(scope, arguments.key, timeout=WAIT_SECONDS)
        )

    async def forget_scope(self, arguments: ScopeArguments) -> Outcome:
        """Erase a whole scope permanently, with its copies and all that was derived from it,
        wherever they are. Nothing can be written to the scope again."""
        scope = self._grant.require_erasable_scope(arguments.scope)
        return await _wait_for_outcome(self._client.forget_scope(scope, timeout=WAIT_SECONDS))

    async def forget_subject(self, arguments: SubjectArguments) -> Outcome:
        """Erase everything about a person permanently, in every scope and connected store,
        including those that you cannot see. Nothing about them can be written again."""
        subject = self._grant.require_erasable_subject(arguments.subject)
        return await _wait_for_outcome(self._client.forget_subject(subject, timeout=WAIT_SECONDS))


async def _wait_for_outcome(pending_receipt: Awaitable[Receipt]) -> Outcome:
    """Return only the id and status: a receipt reveals other scopes, stores and legal holds."""
    try:
        receipt = await pending_receipt
    except CascadeIncomplete as error:
        receipt = error.receipt
    return Outcome(
        request=receipt.id, status="erased" if receipt.has_reached("erased") else "fenced"
    )
