"""Writing, reading and searching."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from efface.client.filters import FILTER_DESCRIPTION
from efface.client.searching import MAX_LIMIT, MAX_SCOPES
from efface.http.api.strict import (
    FAIL_FAST,
    Body,
    Timeout,
    create_strict_router,
    make_example_config,
    make_validation_error,
)
from efface.http.idempotency import Idempotent
from efface.http.problems import Problem, make_problem
from efface.http.quotas import LARGE_RESPONSE_BYTES, SMALL_RESPONSE_BYTES
from efface.http.state import Caller, Writer
from efface_registry.errors import InvalidInput
from efface_registry.models import Hit, Record
from efface_registry.repositories.records import HitsTooLarge

MAX_ROWS = 1000

router = create_strict_router("Memories")

_DIET = {"scope": "user:ana@example.com", "key": "diet"}
_OVERWRITE_NOTE = (
    "An overwrite with neither `subjects` nor `sources` keeps those of the live record."
)
_CATERING = {"scope": "org:acme", "key": "catering", "value": {"text": "No peanuts on Friday"}}

Ttl = Annotated[
    float | None, Field(description="Seconds. Null is never; left out, it is the scope's.")
]
Pair = Annotated[list[str | int], Field(min_length=2, max_length=3, title="Scope, key, generation")]
Names = Annotated[list[str], FAIL_FAST]
Vector = Annotated[list[float], FAIL_FAST]


class Scope(Body):
    model_config = make_example_config({"scope": "session:4711"})

    scope: str


class ScopeTtl(Scope):
    model_config = make_example_config({"scope": "session:4711", "ttl": 3600})

    ttl: float | None = Field(None, description="Seconds. Null is never; left out, the kind's.")


class Address(Scope):
    model_config = make_example_config(_DIET)

    key: str


class Source(Address):
    generation: int | None = Field(None, description="Left out, it is the key's latest.")

    def as_tuple(self) -> tuple[str | int, ...]:
        address = self.scope, self.key
        return address if self.generation is None else (*address, self.generation)


def _validate_source(source: object, handler: ValidatorFunctionWrapHandler) -> object:
    """Report one error for an invalid `source`, instead of one for each member of the union."""
    try:
        return handler(source)
    except ValidationError:
        raise make_validation_error(
            "A source is a scope and a key, with or without a generation"
        ) from None


Sources = Annotated[list[Annotated[Source | Pair, WrapValidator(_validate_source)]], FAIL_FAST]


def to_source_tuples(sources: Sources | None) -> list[Any] | None:
    if sources is None:
        return None
    return [tuple(source) if isinstance(source, list) else source.as_tuple() for source in sources]


class Write(Address):
    model_config = make_example_config(
        _DIET | {"value": "Allergic to peanuts"}, _CATERING | {"sources": [_DIET]}
    )

    value: Any
    subjects: Names | None = Field(
        None, description=f"The people that it is about. {_OVERWRITE_NOTE}"
    )
    ttl: Ttl = None
    sources: Sources | None = Field(
        None, description=f"The records it was made from. {_OVERWRITE_NOTE}"
    )
    vector: Vector | None = Field(None, description="Used instead of an embedding.")
    expect: int | None = Field(None, description="Commit only over this generation.")
    ticket: int | None = Field(None, description="Needed after a reinstatement.")

    def to_arguments(self) -> dict[str, Any]:
        return self.get_sent_fields() | {"sources": to_source_tuples(self.sources)}


class WriteMany(Body):
    model_config = make_example_config(
        {"rows": [_DIET | {"value": "Allergic to peanuts"}, _CATERING]}
    )

    rows: Annotated[list[Write], FAIL_FAST] = Field(min_length=1, max_length=MAX_ROWS)


class Replicate(Address):
    model_config = make_example_config(_DIET | {"to": "team:kitchen", "as_key": "guest-diet"})

    to: str
    as_key: str | None = None
    ttl: Ttl = None
    ticket: int | None = None


class Search(Body):
    model_config = make_example_config({"scope": "user:ana@example.com", "query": "allergies"})

    scope: str | Annotated[list[str], FAIL_FAST, Field(min_length=1, max_length=MAX_SCOPES)] = (
        Field(description="One scope, or several that are ranked as one.")
    )
    query: str | None = None
    vector: Vector | None = None
    mode: Literal["hybrid", "keyword", "vector"] = "hybrid"
    limit: int = Field(10, ge=1, le=MAX_LIMIT)
    filter: dict[str, Any] | None = Field(None, description=FILTER_DESCRIPTION)

    @field_validator("scope", mode="wrap")
    @classmethod
    def _validate_scope(cls, value: object, validate: ValidatorFunctionWrapHandler) -> Any:
        """Report one error, instead of one for each member of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise make_validation_error(
                f"Input should be a string, or a list of 1 to {MAX_SCOPES:,} strings"
            ) from None


class Sync(Body):
    model_config = make_example_config({"timeout": 10})

    timeout: Timeout = 60
    scopes: Names | None = Field(None, description="Wait only for writes to these.")


class Written(BaseModel):
    generation: int


class RefusedRow(Problem):
    row: int = Field(description="Counted from 1.")


class WrittenMany(BaseModel):
    written: int
    refused: list[RefusedRow]


class Deleted(BaseModel):
    deleted: bool = Field(description="Whether there was a record.")


class DeletedMany(BaseModel):
    records: int


class Hits(BaseModel):
    hits: list[Hit]


class Ticket(BaseModel):
    ticket: int


@router.post("/memories", name="write")
async def write_record(caller: Writer, body: Write, idempotency: Idempotent) -> Written:
    """Store a JSON value. 409: `expect` did not match. 410: it was forgotten, so do not retry."""
    return Written(
        generation=await idempotency.run_once(
            lambda: caller.async_client.write(**body.to_arguments())
        )
    )


@router.post("/memories/batch")
async def write_many(caller: Writer, body: WriteMany, idempotency: Idempotent) -> WrittenMany:
    """Write rows in order. A refused row does not stop the rest."""

    async def write_rows() -> WrittenMany:
        result = await caller.async_client.write_many([row.to_arguments() for row in body.rows])
        refused = [
            RefusedRow(row=refusal.row, **dict(make_problem(refusal.error)))
            for refusal in result.refused
        ]
        return WrittenMany(written=result.written, refused=refused)

    return WrittenMany(**await idempotency.run_once(write_rows))


@router.post("/memories/read", name="read")
async def read_record(caller: Writer, body: Address) -> Record:
    """Read a record. 404: not found or expired. 410: forgotten."""
    await caller.exchange.reserve_response(SMALL_RESPONSE_BYTES)
    return await caller.async_client.read(body.scope, body.key)


@router.post("/memories/replicate", name="replicate")
async def replicate_record(caller: Writer, body: Replicate, idempotency: Idempotent) -> Written:
    """Copy a record into another scope. The copy outlives its origin, but not a forget."""
    return Written(
        generation=await idempotency.run_once(
            lambda: caller.async_client.replicate(**body.get_sent_fields())
        )
    )


@router.post("/memories/delete", name="delete")
async def delete_record(caller: Writer, body: Address, idempotency: Idempotent) -> Deleted:
    """Remove a record. This is not an erasure: the key stays writable, and derived records stay."""
    return Deleted(
        deleted=await idempotency.run_once(lambda: caller.async_client.delete(body.scope, body.key))
    )


@router.post("/scopes/delete")
async def delete_scope(caller: Writer, body: Scope, idempotency: Idempotent) -> DeletedMany:
    """Remove every record of a scope. This is not an erasure either."""
    return DeletedMany(
        records=await idempotency.run_once(lambda: caller.async_client.delete_scope(body.scope))
    )


@router.post("/scopes/ttl", status_code=204)
async def set_ttl(caller: Writer, body: ScopeTtl) -> None:
    """Set the TTL of later writes to a scope."""
    await caller.async_client.set_ttl(**body.get_sent_fields())


@router.post("/search", name="search")
async def search_records(caller: Writer, body: Search) -> Hits:
    """The best live records of one or more scopes."""
    with suppress(HitsTooLarge):  # Most searches fit in the smaller reservation.
        return await _search_within(caller, body, SMALL_RESPONSE_BYTES)
    try:
        return await _search_within(caller, body, LARGE_RESPONSE_BYTES)
    except HitsTooLarge as error:
        raise InvalidInput(str(error)) from None


async def _search_within(caller: Caller, body: Search, max_bytes: int) -> Hits:
    await caller.exchange.reserve_response(max_bytes)
    caller.client.limit_hits(max_bytes)
    return Hits(hits=await caller.async_client.search(**body.get_sent_fields()))


@router.post("/sync", status_code=204, name="sync")
async def wait_for_indexing(caller: Writer, body: Sync | None = None) -> None:
    """Wait until search finds every write so far."""
    await caller.exchange.cancel_on_disconnect(
        caller.async_client.sync(**(body.get_sent_fields() if body else {}))
    )


@router.get("/ticket", name="ticket")
async def get_ticket(caller: Writer) -> Ticket:
    """Take it when you obtain data, and pass it with the write."""
    return Ticket(ticket=await caller.async_client.ticket())
